"""Running a recompute plan inside a model's own forward pass.

`recompute.code()` hands out the text of `repeats`, `tape` and `installed`. So those need only
torch, touch torch's private names themselves, and begin their own names with an underscore, to
leave a notebook's names alone.
"""

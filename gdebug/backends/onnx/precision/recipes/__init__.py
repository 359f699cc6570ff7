"""One module for each precision. A worker runs its `convert`, and `Tuning.code` is its text.

So a recipe imports nothing of gdebug, and the two cannot drift apart.
"""

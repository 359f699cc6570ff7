"""The messages between the kernel and the page. `make protocol` generates their TypeScript.

A `str` is free text, which a shared page cleans of paths. Only a `Name` goes out as it is.
"""

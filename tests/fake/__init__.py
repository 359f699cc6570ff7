"""A whole backend on numpy. It takes a tuple of op names, such as ("sin", "negative", "negative").

It needs one line: `registry.BACKENDS["fake", False] = "tests.fake"`.
"""

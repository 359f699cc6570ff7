"""Compare and blame: whether a model is right and, if not, what broke it."""

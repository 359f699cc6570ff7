"""`session.tune()`: the fastest model of a precision that stays within an error."""

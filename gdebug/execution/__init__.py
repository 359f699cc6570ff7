"""Stepping, profile, compare and blame, written against the protocols alone."""

"""Comparing two graphs one node at a time."""

"""Figures about numpy arrays. Light enough for the worker process to import."""

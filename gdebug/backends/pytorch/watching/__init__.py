"""Catching the training step that goes wrong, and having it again."""

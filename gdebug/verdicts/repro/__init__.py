"""A small model that still fails, in a folder to attach to a bug report."""

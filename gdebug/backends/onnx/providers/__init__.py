"""Providers that take parts of a model, and run them out of sight."""

"""Stepping and profiling, written against the backend protocol alone."""

"""Graphs as files that need only PyTorch."""

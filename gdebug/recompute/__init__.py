"""Choosing what a training step computes again instead of keeping."""

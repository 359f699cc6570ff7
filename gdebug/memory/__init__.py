"""Liveness, storage clusters and arena packing."""

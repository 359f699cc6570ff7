"""Holding a provider to the CPU, and finding where it goes wrong."""

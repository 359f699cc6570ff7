"""Checking a model on many inputs: samples, sweeps over sizes, and calls in a row."""

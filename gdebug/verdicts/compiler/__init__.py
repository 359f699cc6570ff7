"""Verdicts on a compiler that traces Python and generates its own kernels."""

"""Pages and pictures that stand without a kernel."""

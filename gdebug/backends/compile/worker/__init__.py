"""What runs in the worker. Nothing here is imported by the kernel."""

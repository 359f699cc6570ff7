"""One training step of a module: recorded, planned, and run in the user's own loop."""

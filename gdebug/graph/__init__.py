"""The graph model, and what can be said of two graphs. Knows no framework."""

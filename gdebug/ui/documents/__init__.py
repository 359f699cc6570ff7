"""What the page shows, built from the engine's state."""

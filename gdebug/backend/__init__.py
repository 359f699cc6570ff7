"""What the engine may ask of a backend, and the plain data that crosses that line."""

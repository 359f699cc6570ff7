"""Finding where an export parts from eager mode."""

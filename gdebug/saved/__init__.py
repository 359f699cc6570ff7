"""Sessions in files. docs/sharing.md describes the format."""

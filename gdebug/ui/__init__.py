"""The widget, the magic and the static pictures."""

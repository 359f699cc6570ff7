"""The `gdebug` command."""

from gdebug.cli.commands import command, main

__all__ = ["command", "main"]

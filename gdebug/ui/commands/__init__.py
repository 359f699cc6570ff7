"""What the page can ask of the kernel. A method's signature is the type of its request."""

from gdebug.ui.commands.base import COMMANDS
from gdebug.ui.commands.dispatch import Commands

__all__ = ["COMMANDS", "Commands"]

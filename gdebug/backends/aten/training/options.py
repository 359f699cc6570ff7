"""The settings of a training step on the torch target. It casts as autocast does."""

from gdebug.backends.aten.options import AtenOptions

OPTIONS = AtenOptions

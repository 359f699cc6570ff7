from dataclasses import dataclass

from gdebug.backend.options import Options, option


@dataclass(frozen=True)
class FakeOptions(Options):
    copies: int = option(1, "Copies", "how often the chain is repeated", choices=("1", "2", "3"))

    @classmethod
    def accepts(cls, request):
        return isinstance(request.model, tuple)


OPTIONS = FakeOptions

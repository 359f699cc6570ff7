"""PyTorch's random generators: borrowing them, and their state as a tensor."""

import contextlib
import secrets
from collections.abc import Iterator

import torch

from gdebug.backends.pytorch.private import plain_dispatch


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class OwnGenerator(torch.Generator):
    """A copy of a model's generator, which each run begins with anew."""

    first_state: torch.Tensor

    @staticmethod
    def like(generator: torch.Generator) -> "OwnGenerator":
        own = OwnGenerator(generator.device)
        with plain_dispatch():
            own.first_state = generator.get_state()
            own.rewind()
        return own

    def rewind(self) -> None:
        self.set_state(self.first_state)


@contextlib.contextmanager
def own_randomness(
    device: torch.device, is_needed: bool = True, seed: int | None = 0
) -> Iterator[None]:
    """Draw numbers without moving the user's generators. A seed of None is a new one each time."""
    if not is_needed:
        yield
        return
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        seed = secrets.randbits(63) if seed is None else seed
        torch.default_generator.manual_seed(seed)
        for other in others:
            set_random_state(other, torch.Generator(other).manual_seed(seed).get_state())
        yield

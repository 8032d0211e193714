"""The random number generators that a call can reach."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from retape._torch.custom_function import state_bytes
from retape.custom.skeleton import Skeleton, walk


def _generators(arguments: Iterable[Skeleton]) -> list[torch.Generator]:
    """Return the default generators, and any among `arguments`."""
    parts = [part for skeleton in arguments for _, part in walk(skeleton, "")]
    constants = [part[0] for part in parts if isinstance(part, tuple)]
    generators = [value for value in constants if isinstance(value, torch.Generator)]
    generators.append(torch.default_generator)
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    return generators


def random_states(arguments: Iterable[Skeleton]) -> list[bytes]:
    """Return the state of each generator, to compare with a later one."""
    return [state_bytes(generator) for generator in _generators(arguments)]


@contextlib.contextmanager
def random_state_kept(arguments: Iterable[Skeleton]) -> Iterator[None]:
    """Rewind the generators on exit."""
    generators = _generators(arguments)
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

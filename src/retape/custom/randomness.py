"""Run a forward again without advancing any random number generator."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from retape.custom.skeleton import Skeleton, walk


@contextlib.contextmanager
def random_state_kept(arguments: Iterable[Skeleton]) -> Iterator[None]:
    """Rewind, on exit, the default generators and any among `arguments`."""
    parts = [part for skeleton in arguments for _, part in walk(skeleton, "")]
    constants = [part[0] for part in parts if isinstance(part, tuple)]
    generators = [value for value in constants if isinstance(value, torch.Generator)]
    generators.append(torch.default_generator)
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

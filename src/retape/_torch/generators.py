"""States of the CPU's random generator, in a few bytes each.

A state is 5 kB, nearly all of it the Mersenne Twister's table of 624 words. Each table follows from
the one before, so a run of states can share one, and count the steps from it.
"""

from typing import NamedTuple

import torch

from retape._torch.storage import memory_at

_WORDS = 624
_TABLE = slice(24, 24 + 8 * _WORDS)
"""Where the table lies in `Generator.get_state()`, which widens each word to 64 bits."""
_LONGEST_SEARCH = 16
_LONGEST_RUN = 256
"""Bounds the time to restore a state, at about half a millisecond."""


class State(NamedTuple):
    anchor: bytes
    steps: int
    head: bytes
    tail: bytes

    def expand(self) -> torch.Tensor:
        generator = _generator(self.anchor)
        _advance(generator, self.steps)
        return _as_tensor(self.head + _read(generator.get_state())[_TABLE] + self.tail)


class Follower:
    """Shortens the successive states of a generator. It finds the steps by trying them."""

    def __init__(self) -> None:
        self._latest: tuple[bytes, int, bytes] | None = None
        """The anchor, the steps from it, and the whole state that they lead to."""

    def shorten(self, state: torch.Tensor) -> State:
        whole = _read(state)
        anchor, steps = self._find(whole[_TABLE]) or (whole, 0)
        self._latest = anchor, steps, whole
        return State(anchor, steps, whole[: _TABLE.start], whole[_TABLE.stop :])

    def _find(self, table: bytes) -> tuple[bytes, int] | None:
        if self._latest is None:
            return None
        anchor, first, whole = self._latest
        if whole[_TABLE] == table:
            return anchor, first
        generator = _generator(whole)
        for steps in range(first + 1, min(first + _LONGEST_SEARCH, _LONGEST_RUN) + 1):
            _advance(generator, 1)
            if _read(generator.get_state())[_TABLE] == table:
                return anchor, steps
        return None


def _generator(state: bytes) -> torch.Generator:
    return torch.Generator().set_state(_as_tensor(state))


def _advance(generator: torch.Generator, steps: int) -> None:
    # Each element takes one word, and any 624 words in a row renew the table once.
    if steps:
        torch.empty(steps * _WORDS, dtype=torch.int32, device="cpu").random_(generator=generator)


def _read(state: torch.Tensor) -> bytes:
    return memory_at(state.data_ptr(), state.nbytes).tobytes()


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)

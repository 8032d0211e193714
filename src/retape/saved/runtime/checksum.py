"""The last line of defence: what comes back must equal what was dropped.

It catches what no recorder or version counter sees: writes through `.data`, NumPy or a raw pointer,
and kernels that are not repeatable. It is meant for accidents, not for adversaries.

An engine hashes host memory itself. This file has the checksum for accelerators, which stays on the
device so that nothing waits for it.
"""

import math
from collections.abc import Callable

import torch

from retape._core.layout import Layout, flat
from retape.saved.errors import RestoreError

HOST = "cpu"
"""The type of device whose memory an engine can hash directly."""


def on_device(storage: torch.UntypedStorage) -> torch.Tensor:
    """Lay the words out as a square, and return the sums of its rows and of its columns.

    Each word has its own pair of sums, so moving it shows as changing it does. The sides are odd
    and the width is prime, so that the square lines up with no tensor's shape, and sign flips do
    not cancel in pairs. It takes at most three kernels, and no scratch memory.
    """
    nbytes = storage.nbytes()
    dtype = next(t for t in (torch.int64, torch.int32, torch.uint8) if nbytes % t.itemsize == 0)
    words = flat(nbytes, dtype).on(storage)
    width = _prime_from(math.isqrt(len(words)))
    height = max(len(words) // width - 1 | 1, 0) if len(words) >= width else 0
    rest = words[height * width :]
    sums = words.new_empty(height + width * bool(height) + len(rest))
    if height:
        square = Layout(dtype, (height, width), (width, 1)).on(storage)
        torch.sum(square, 1, dtype=dtype, out=sums[:height])
        torch.sum(square, 0, dtype=dtype, out=sums[height : height + width])
    if len(rest):
        sums[-len(rest) :] = rest
    return sums


def _prime_from(start: int) -> int:
    candidate = max(start, 37) | 1
    while any(candidate % factor == 0 for factor in range(3, math.isqrt(candidate) + 1, 2)):
        candidate += 2
    return candidate


def is_same(a: int | torch.Tensor, b: int | torch.Tensor) -> bool:
    both = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return bool(torch.equal(a, b) if both else a == b)  # type: ignore[arg-type]


class Checker:
    """Compares checksums. On an accelerator it reads the answers once per backward pass."""

    def __init__(self) -> None:
        self._deferred: list[tuple[torch.Tensor, torch.Tensor, Callable[[], str]]] = []

    def check(
        self, found: int | torch.Tensor, expected: int | torch.Tensor, why: Callable[[], str]
    ) -> None:
        if isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor):
            if found.shape != expected.shape:
                raise RestoreError(why())
            self._deferred.append((found, expected, why))
        elif found != expected:
            raise RestoreError(why())

    def is_waiting(self) -> bool:
        return bool(self._deferred)

    def finish(self) -> None:
        deferred, self._deferred = self._deferred, []
        groups: dict[object, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for found, expected, _ in deferred:
            groups.setdefault((found.device, found.dtype), []).append((found, expected))
        for pairs in groups.values():
            if not torch.equal(*(torch.cat(side) for side in zip(*pairs, strict=True))):
                why = next(why for found, expected, why in deferred if not found.equal(expected))
                raise RestoreError(f"{why()} Discard the gradients of this backward pass.")

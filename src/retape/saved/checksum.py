"""The last line of defence: what comes back must equal what was dropped.

It catches what no dispatch mode or version counter sees: writes through `.data`, NumPy or a raw
pointer, and kernels that are not repeatable. It is meant for accidents, not for adversaries.
"""

import functools
from collections.abc import Callable

import torch

from retape._core.layout import flat
from retape.saved.errors import RestoreError

_SAMPLES = 1021


def checksum(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a 0-d tensor on the device of `storage`, without waiting for that device.

    A sum over all the words sees any local change at the speed of memory. A weighted sum over a
    sample sees what a plain sum cannot: permutations and an even number of sign flips.
    """
    nbytes = storage.nbytes()
    if nbytes % 4:
        small = wide = flat(nbytes).on(storage)
    else:
        small = flat(nbytes, torch.int32).on(storage)
        wide = small if nbytes % 8 else small.view(torch.int64)
    count = small.shape[0]
    if count <= _SAMPLES:
        return (small * _weights(storage.device)[:count]).sum()
    sample = small[:: -(-count // _SAMPLES) | 1]
    total = wide.sum(dtype=wide.dtype)
    return (sample * _weights(storage.device)[: sample.shape[0]]).sum().add_(total)


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(_SAMPLES)
    with torch.inference_mode(False):
        return (torch.randint(2**62, (_SAMPLES,), generator=generator, device="cpu") | 1).to(device)


class Checker:
    """Compares checksums. On an accelerator it reads the answers once per backward pass."""

    def __init__(self) -> None:
        self._deferred: list[tuple[torch.Tensor, Callable[[], str]]] = []

    def check(self, found: torch.Tensor, expected: torch.Tensor, why: Callable[[], str]) -> None:
        if not self.is_immediate(found.device):
            self._deferred.append((found != expected, why))
        elif not torch.equal(found, expected):
            raise RestoreError(why())

    @staticmethod
    def is_immediate(device: torch.device) -> bool:
        return device.type == "cpu"

    def finish(self) -> None:
        deferred, self._deferred = self._deferred, []
        if deferred:
            device = deferred[0][0].device
            failed = torch.stack([flag.to(device) for flag, _ in deferred]).tolist()
            if any(failed):
                message = deferred[failed.index(True)][1]()
                raise RestoreError(f"{message} Discard the gradients of this backward pass.")

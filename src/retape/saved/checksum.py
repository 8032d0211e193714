"""The last line of defence: what comes back must equal what was dropped.

It catches what no dispatch mode or version counter sees: writes through `.data`, NumPy or a raw
pointer, and kernels that are not repeatable. It is meant for accidents, not for adversaries.

A sum over all the words sees any local change, at the speed of memory and on all cores. A sample
whose order counts sees what a sum cannot: permutations, and an even number of sign flips.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from xxhash import xxh3_64_intdigest

from retape._core.layout import flat
from retape.saved.errors import RestoreError

Checksum = int | torch.Tensor
"""On an accelerator it stays there, as a 0-d tensor, so that nothing has to wait for it."""

_SAMPLES = 1021
_LARGEST_HASHED = 2**20
"""Up to here, one core hashes all the bytes in the time that calling torch takes."""


def checksum(storage: torch.UntypedStorage) -> Checksum:
    return _on_host(storage) if storage.device.type == "cpu" else _on_device(storage)


def memory_at(address: int, nbytes: int) -> memoryview:
    """View host memory, which the caller has to keep alive."""
    return _view(address, nbytes, _WRITABLE)


# A ctypes array would make a new class for each length.
_view: Callable[[int, int, int], memoryview] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_WRITABLE = 0x200


def _on_host(storage: torch.UntypedStorage) -> int:
    nbytes = storage.nbytes()
    if not nbytes:
        return 0
    memory = memory_at(storage.data_ptr(), nbytes)
    if nbytes <= _LARGEST_HASHED or nbytes % 8:
        return xxh3_64_intdigest(memory)
    total = int(flat(nbytes, torch.int64).on(storage).sum())
    sample = memory.cast("I")[:: _stride(nbytes // 4)].tobytes()
    return xxh3_64_intdigest(sample, total % 2**64)


def _on_device(storage: torch.UntypedStorage) -> torch.Tensor:
    nbytes = storage.nbytes()
    if nbytes % 4:
        small = wide = flat(nbytes).on(storage)
    else:
        small = flat(nbytes, torch.int32).on(storage)
        wide = small if nbytes % 8 else small.view(torch.int64)
    count = small.shape[0]
    if count <= _SAMPLES:
        return (small * _weights(storage.device)[:count]).sum()
    sample = small[:: _stride(count)]
    total = wide.sum(dtype=wide.dtype)
    return (sample * _weights(storage.device)[: sample.shape[0]]).sum().add_(total)


def _stride(count: int) -> int:
    return -(-count // _SAMPLES) | 1  # odd, so as to move across the columns


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(_SAMPLES)
    with torch.inference_mode(False):
        return (torch.randint(2**62, (_SAMPLES,), generator=generator, device="cpu") | 1).to(device)


class Checker:
    """Compares checksums. On an accelerator it reads the answers once per backward pass."""

    def __init__(self) -> None:
        self._deferred: list[tuple[torch.Tensor, Callable[[], str]]] = []

    def check(self, found: Checksum, expected: Checksum, why: Callable[[], str]) -> None:
        if isinstance(found, torch.Tensor):
            self._deferred.append((found != expected, why))
        elif found != expected:
            raise RestoreError(why())

    def finish(self) -> None:
        deferred, self._deferred = self._deferred, []
        if deferred:
            device = deferred[0][0].device
            failed = torch.stack([flag.to(device) for flag, _ in deferred]).tolist()
            if any(failed):
                message = deferred[failed.index(True)][1]()
                raise RestoreError(f"{message} Discard the gradients of this backward pass.")

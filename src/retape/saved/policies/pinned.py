"""Pinned host memory, and copies between it and an accelerator on a stream of their own.

The rule throughout: memory that one stream has used passes to another only behind an event. The
host waits only when an arena gives memory back.
"""

import bisect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from retape._core.errors import RetapeError
from retape._core.layout import Layout
from retape._core.sizes import format_size
from retape._torch import modes
from retape._torch.storage import release_cached_pinned_memory

_ALIGNMENT = 512
_SMALLEST_SLAB, _LARGEST_SLAB = 2**20, 2**30
_BLOCKS_PER_SLAB = 6
_HOST_RESERVE = 2**29
"""Pinned memory cannot be swapped out, so this much is left to the system."""


class HostMemoryError(RetapeError):
    """The host has no room for more pinned memory."""


@dataclass(eq=False)
class _Slab:
    memory: torch.Tensor
    gaps: list[tuple[int, int]] = field(default_factory=list)
    """The start and the end of each free range, in order."""

    def is_unused(self) -> bool:
        return self.gaps == [(0, len(self.memory))]

    def give_back(self, start: int, end: int) -> None:
        place = bisect.bisect(self.gaps, (start, end))
        if place < len(self.gaps) and self.gaps[place][0] == end:
            end = self.gaps.pop(place)[1]
        if place and self.gaps[place - 1][1] == start:
            place -= 1
            start = self.gaps.pop(place)[0]
        self.gaps.insert(place, (start, end))


class Arena:
    """Blocks of any size, cut from slabs. torch would round each one up to a power of two."""

    def __init__(self, device: torch.device, free_memory: Callable[[], int]) -> None:
        self._device, self._free_memory = device, free_memory
        self._slabs: list[_Slab] = []
        self._lent: dict[int, tuple[object, _Slab, int, int]] = {}
        """By the id of a weak reference to each block."""
        self._returned: deque[object] = deque()
        """A block may be freed on any thread, at any moment, so it is only queued then."""
        self._lock = threading.RLock()

    def take(self, nbytes: int) -> torch.Tensor:
        """Return pinned bytes, which are free again once that very tensor is gone."""
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        with self._lock, modes.inference_mode(False):
            while self._returned:
                _, slab, start, end = self._lent.pop(id(self._returned.popleft()))
                slab.give_back(start, end)
            slab, place = self._tightest_gap(size) or (self._new_slab(size), 0)
            start, end = slab.gaps.pop(place)
            if start + size < end:
                slab.gaps.insert(place, (start + size, end))
            block = slab.memory[start : start + nbytes]
            reference = weakref.ref(block, self._returned.append)
            self._lent[id(reference)] = reference, slab, start, start + size
        return block

    def _tightest_gap(self, size: int) -> tuple[_Slab, int] | None:
        best, least = None, 0
        for slab in self._slabs:
            for place, (start, end) in enumerate(slab.gaps):
                if size <= end - start and (best is None or end - start < least):
                    best, least = (slab, place), end - start
        return best

    def _new_slab(self, size: int) -> _Slab:
        if any(slab.is_unused() for slab in self._slabs):  # and too small
            torch.accelerator.synchronize(self._device)
            self._slabs = [slab for slab in self._slabs if not slab.is_unused()]
            release_cached_pinned_memory()
        usual = min(max(_BLOCKS_PER_SLAB * size, _SMALLEST_SLAB), _LARGEST_SLAB)
        room, least = self._free_memory() - _HOST_RESERVE, _power_of_two(size)
        nbytes = max(least, _power_of_two(usual + 1) // 2)
        nbytes = nbytes if nbytes <= room else least
        if nbytes > room:
            raise HostMemoryError(f"the host has no room to pin {format_size(nbytes)} more")
        memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._slabs.append(_Slab(memory, [(0, nbytes)]))
        return self._slabs[-1]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Channel:
    """The transfers of one device. Only its side stream touches their blocks, in order."""

    def __init__(self, device: torch.device, free_memory: Callable[[], int]) -> None:
        self.device, self._side = device, torch.Stream(device)
        self._arena = Arena(device, free_memory)
        self._outgoing: deque[tuple[torch.Event, torch.Stream, torch.Tensor]] = deque()
        self.outgoing_bytes = 0
        self._lock = threading.RLock()

    def compute(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.device)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Event:
        """Queue a copy after the kernels so far, which may use either. Return its end."""
        self._side.wait_stream(self.compute())
        with self._side:
            target.copy_(source, non_blocking=True)
        return self._side.record_event()

    def send(self, tensor: torch.Tensor) -> "Parcel":
        if not Layout(tensor.dtype, tensor.shape, tensor.stride()).is_dense():
            tensor = tensor.contiguous()
        with self._lock:
            block = self._arena.take(tensor.nbytes)
            host = block.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
            self._outgoing.append((self.copy(host, tensor), self.compute(), tensor))
            self.outgoing_bytes += tensor.nbytes
        return Parcel(self, block, host)

    def wait(self, limit: int) -> None:
        """Release sources. The allocator may hand one out again at once, so its stream waits."""
        with self._lock:
            while self._outgoing and (self.outgoing_bytes > limit or self._outgoing[0][0].query()):
                event, stream, _ = self._outgoing[0]
                stream.wait_event(event)
                self.outgoing_bytes -= self._outgoing.popleft()[2].nbytes

    def __del__(self) -> None:
        self.wait(0)
        self._side.synchronize()  # its slabs go back to torch


class Parcel:
    """One tensor in host memory."""

    def __init__(self, channel: Channel, block: torch.Tensor, host: torch.Tensor) -> None:
        self._channel, self._block, self._host = channel, block, host
        self._incoming: tuple[torch.Event, torch.Stream, torch.Tensor] | None = None

    def prefetch(self) -> None:
        if self._incoming is None:
            target = torch.empty_like(self._host, device=self._channel.device)
            self._incoming = self._channel.copy(target, self._host), self._channel.compute(), target

    def receive(self) -> torch.Tensor:
        self.prefetch()
        assert self._incoming is not None
        (event, _, target), self._incoming = self._incoming, None
        self._channel.compute().wait_event(event)
        return target

    def __del__(self) -> None:
        if self._incoming is not None:
            # The copy may still be writing to memory that the allocator is about to get back.
            self._incoming[1].wait_event(self._incoming[0])

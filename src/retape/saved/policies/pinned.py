"""Pinned host memory, and copies between it and an accelerator on a stream of their own.

The rule throughout: memory that one stream has used passes to another only behind an event. The
host waits only when an arena gives memory back.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable

import torch

from retape._core.errors import RetapeError
from retape._core.layout import Layout
from retape._core.sizes import format_size
from retape._torch import modes
from retape._torch.storage import release_cached_pinned_memory
from retape.saved.policies.ranges import Ranges

_ALIGNMENT = 512
_SMALLEST_SLAB, _LARGEST_SLAB = 2**20, 2**30
_BLOCKS_PER_SLAB = 6
_HOST_RESERVE = 2**29
"""Pinned memory cannot be swapped out, so this much is left to the system."""


class HostMemoryError(RetapeError):
    """The host has no room for more pinned memory."""


class Arena:
    """Blocks of any size, cut from slabs. torch would round each one up to a power of two.

    Slabs only grow. A smaller one would be filled poorly, so it goes once it is unused.
    """

    def __init__(self, device: torch.device, free_memory: Callable[[], int]) -> None:
        self._device, self._free_memory = device, free_memory
        self._slabs: dict[Ranges, torch.Tensor] = {}
        self._slab_size = _SMALLEST_SLAB
        self._lock = threading.RLock()

    def take(self, nbytes: int) -> torch.Tensor:
        """Return pinned bytes, which are free again once that very tensor is gone."""
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        with self._lock, modes.inference_mode(False):
            slab, start = self._find_room(size)
            block = self._slabs[slab][start : start + nbytes]
            weakref.finalize(block, slab.give_back, start, size).atexit = False
        return block

    def _find_room(self, size: int) -> tuple[Ranges, int]:
        self._release([slab for slab in self._slabs if slab.size < self._slab_size])
        for slab in self._slabs:
            start = slab.take(size)
            if start is not None:
                return slab, start
        self._release(list(self._slabs))
        usual = _power_of_two(min(_BLOCKS_PER_SLAB * size, _LARGEST_SLAB) + 1) // 2
        room, least = self._free_memory() - _HOST_RESERVE, _power_of_two(size)
        if least > room:
            raise HostMemoryError(f"the host has no room to pin {format_size(least)} more")
        wanted = max(self._slab_size, usual)
        self._slab_size = wanted if wanted <= room else _SMALLEST_SLAB
        slab = Ranges(max(self._slab_size, least))
        self._slabs[slab] = torch.empty(slab.size, dtype=torch.uint8, device="cpu", pin_memory=True)
        slab.take(size)
        return slab, 0

    def _release(self, slabs: list[Ranges]) -> None:
        """Give back those of `slabs` that are unused."""
        unused = [slab for slab in slabs if slab.is_unused()]
        if unused:
            torch.accelerator.synchronize(self._device)
            for slab in unused:
                del self._slabs[slab]
            release_cached_pinned_memory()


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

    def send(self, tensor: torch.Tensor) -> "OnHost":
        if not Layout(tensor.dtype, tensor.shape, tensor.stride()).is_dense():
            tensor = tensor.contiguous()
        with self._lock:
            block = self._arena.take(tensor.nbytes)
            host = block.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
            self._outgoing.append((self.copy(host, tensor), self.compute(), tensor))
            self.outgoing_bytes += tensor.nbytes
        return OnHost(self, block, host)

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


class OnHost:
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

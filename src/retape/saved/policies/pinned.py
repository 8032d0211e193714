"""Copies between an accelerator and pinned host memory, on a stream of their own.

The rule throughout: memory that one stream has used passes to another only behind an event. The
host never waits.
"""

import threading
from collections import defaultdict, deque
from typing import Any

import torch

from retape._core.layout import Layout


class Streams:
    """The few things that `Channel` asks of a device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module = torch.get_device_module(device)
        self.side = self.module.Stream(device)

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def on_device(self, layout: Layout) -> torch.Tensor:
        dtype, size, stride = layout[:3]
        return torch.empty_strided(size, stride, dtype=dtype, device=self.device)

    def side_waits_for_compute(self) -> None:
        self.side.wait_stream(self.module.current_stream(self.device))

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> Any:
        """Queue a copy on the side stream, and return an event for its end."""
        with self.module.stream(self.side):
            target.copy_(source, non_blocking=True)
        return self.side.record_event()

    def compute(self) -> Any:
        return self.module.current_stream(self.device)


class Channel:
    """The transfers of one device, and their pool of pinned buffers by size."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.pool: defaultdict[int, deque[torch.Tensor]] = defaultdict(deque)
        self.outgoing: deque[tuple[Any, Any, torch.Tensor]] = deque()
        self.outgoing_bytes = 0
        self.guard = threading.RLock()

    def send(self, tensor: torch.Tensor) -> "Parcel":
        layout = Layout(tensor.dtype, tensor.shape, tensor.stride())
        if not layout.is_dense():
            tensor = tensor.contiguous()
            layout = layout._replace(stride=tensor.stride())
        with self.guard:
            # Only the side stream touches these buffers, so its own order makes reuse safe.
            size = 1 << (layout.nbytes - 1).bit_length()
            buffer = self.pool[size].pop() if self.pool[size] else self.streams.pinned(size)
            self.streams.side_waits_for_compute()
            event = self.streams.copy(layout.on(buffer.untyped_storage()), tensor)
            self.outgoing.append((event, self.streams.compute(), tensor))
            self.outgoing_bytes += layout.nbytes
        return Parcel(self, buffer, layout)

    def wait(self, limit: int) -> None:
        """Release sources. The allocator may hand one out again at once, so its stream waits."""
        with self.guard:
            while self.outgoing and (self.outgoing_bytes > limit or self.outgoing[0][0].query()):
                event, stream, _ = self.outgoing[0]
                stream.wait_event(event)
                self.outgoing_bytes -= self.outgoing.popleft()[2].nbytes

    def __del__(self) -> None:
        self.wait(0)


class Parcel:
    """One tensor in host memory."""

    def __init__(self, channel: Channel, buffer: torch.Tensor, layout: Layout) -> None:
        self.channel, self.buffer, self.layout = channel, buffer, layout
        self.incoming: tuple[Any, Any, torch.Tensor] | None = None

    def prefetch(self) -> None:
        if self.incoming is None:
            streams = self.channel.streams
            target = streams.on_device(self.layout)
            streams.side_waits_for_compute()  # queued kernels may still use this memory
            event = streams.copy(target, self.layout.on(self.buffer.untyped_storage()))
            self.incoming = event, streams.compute(), target

    def receive(self) -> torch.Tensor:
        self.prefetch()
        assert self.incoming is not None
        (event, _, target), self.incoming = self.incoming, None
        self.channel.streams.compute().wait_event(event)
        return target

    def __del__(self) -> None:
        if self.incoming is not None:
            # The copy may still be writing to memory that the allocator is about to get back.
            self.incoming[1].wait_event(self.incoming[0])
        self.channel.pool[self.buffer.numel()].append(self.buffer)

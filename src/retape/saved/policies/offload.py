"""Moving saved tensors to slower memory, in the background."""

import os
import weakref
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from retape._core.errors import UsageError
from retape._torch.storage import DEVICES
from retape.saved.info import SavedInfo
from retape.saved.policies.disk import Folder
from retape.saved.policies.pinned import Channel, Streams

_LONGEST_QUEUE = 64 * 2**20
"""Bounds the bytes waiting to go out even where no tape calls `wait`, as in a user's hooks."""


class Offload:
    """Move the tensor to pinned host memory ("cpu") or to a file ("disk"). Lossless.

    Transfers run beside the computation, and backward prefetches. Files go in a private folder
    under `directory`, by default the system's temporary one, and last only as long as their graph.
    "cpu" leaves alone what is on the CPU already.
    """

    lossless: ClassVar[bool] = True

    def __init__(
        self, to: Literal["cpu", "disk"], *, directory: str | os.PathLike[str] | None = None
    ) -> None:
        if to not in ("cpu", "disk"):
            raise UsageError(f'Tensors can be moved to "cpu" or "disk", not {to!r}.')
        if directory is not None and to != "disk":
            raise UsageError('directory= goes with Offload("disk").')
        if not isinstance(directory, str | os.PathLike | None):
            raise UsageError(f"directory= takes a path, not {type(directory).__name__}.")
        self.to = to
        self.directory = None if directory is None else Path(directory).expanduser().absolute()
        if self.directory is not None and not self.directory.is_dir():
            raise UsageError(
                f"Cannot offload to {self.directory}: no such folder. Create it first."
            )
        self._folder: weakref.ref[Folder] | None = None
        self._channels: dict[torch.device, Channel] = {}

    def _accepts(self, device: torch.device) -> bool:
        return self.to == "disk" or device.type in ("cuda", "xpu")

    def _sources(self) -> frozenset[str]:
        return frozenset(kind for kind in DEVICES if self._accepts(torch.device(kind)))

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> Any:
        if not self._accepts(tensor.device) or not tensor.numel():
            return NotImplemented
        self.wait(_LONGEST_QUEUE)
        if self.to == "cpu":
            if tensor.device not in self._channels:
                self._channels[tensor.device] = Channel(Streams(tensor.device))
            return self._channels[tensor.device].send(tensor)
        folder = self._open_folder()
        if folder is None:
            folder = Folder(self.directory)
            self._folder = weakref.ref(folder)
        return folder.send(tensor)

    def unpack(self, packed: Any, /) -> torch.Tensor:
        return packed.receive()  # type: ignore[no-any-return]

    def prefetch(self, packed: Any, /) -> None:
        packed.prefetch()

    def nbytes(self, packed: Any, /) -> int:
        return 0

    def wait(self, limit: int, /) -> None:
        """Return once at most `limit` bytes are still held for outgoing transfers."""
        for route in (self._open_folder(), *self._channels.values()):
            if route is not None:
                route.wait(limit)

    def _open_folder(self) -> Folder | None:
        folder = None if self._folder is None else self._folder()
        # After a fork, the folder and its thread are the parent's.
        return folder if folder is not None and folder.pid == os.getpid() else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_folder": None, "_channels": {}}

    def __repr__(self) -> str:
        where = "" if self.directory is None else f", directory={str(self.directory)!r}"
        return f"Offload({self.to!r}{where})"

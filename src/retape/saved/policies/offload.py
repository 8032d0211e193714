"""Moving saved tensors to slower memory, in the background."""

import os
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from retape._core.errors import RetapeWarning, UsageError
from retape.saved import process
from retape.saved.info import SavedInfo
from retape.saved.policies.disk import File, OnDisk, is_in_memory
from retape.saved.policies.pinned import Channel, OnHost

_LONGEST_QUEUE = 64 * 2**20
"""Bounds the bytes waiting to go out even where no tape calls `wait`, as in a user's hooks. There
is always room for one tensor like the next, or a large one would never be overlapped."""


class Offload:
    """Move the tensor to slower memory until backward. Gradients keep their bits.

    Transfers run beside the computation, and backward prefetches. Views of one storage move once.
    The copy from a GPU on its way to disk is not overlapped.

    Args:
        to: "disk" writes a file, with a hash that backward checks. "cpu" copies from an accelerator
            to pinned host memory, which is reused for as long as this object lives, and leaves
            alone what is on the CPU already.
        directory: Where "disk" makes its file, which has no name, and lasts only as long as the
            graphs that need it. The default is the system's temporary folder.

    Example:
        ```python
        x = torch.randn(512, 512, requires_grad=True)
        with retape.Tape(retape.Rule(retape.Offload("disk"), min_bytes="64KiB")):
            loss = x.exp().sum()
        loss.backward()
        ```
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
        self._file: weakref.ref[File] | None = None
        self._channels: dict[torch.device, Channel] = {}

    def _accepts(self, device: torch.device) -> bool:
        return self.to == "disk" or device.type not in ("cpu", "meta")

    def _outgoing_bytes(self) -> int:
        return sum(route.outgoing_bytes for route in self._routes())

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> Any:
        if not self._accepts(tensor.device) or not tensor.numel():
            return NotImplemented
        self.wait(max(_LONGEST_QUEUE, tensor.nbytes))
        if self.to == "cpu":
            if tensor.device not in self._channels:
                self._channels[tensor.device] = Channel(tensor.device, process.free_memory)
            return self._channels[tensor.device].send(tensor)
        file = self._open_file()
        if file is None:
            file = File(self.directory or Path(tempfile.gettempdir()))
            if self._file is None and tensor.is_cpu and is_in_memory(file.folder):
                message = (
                    f"{file.folder} is a file system in memory, so moving tensors there frees "
                    'none. Choose a disk with Offload("disk", directory=...).'
                )
                warnings.warn(message, RetapeWarning, stacklevel=2)
            self._file = weakref.ref(file)
        return file.send(tensor)

    def unpack(self, packed: OnDisk | OnHost, /) -> torch.Tensor:
        return packed.receive()

    def prefetch(self, packed: OnDisk | OnHost, /) -> None:
        packed.prefetch()

    def nbytes(self, packed: OnDisk | OnHost, /) -> int:
        return 0

    def wait(self, limit: int, /) -> None:
        """Return once at most `limit` bytes are still held for outgoing transfers."""
        for route in self._routes():
            route.wait(limit)

    def _routes(self) -> list[File | Channel]:
        file = self._open_file()
        return list(self._channels.values()) if file is None else [file]

    def _open_file(self) -> File | None:
        file = None if self._file is None else self._file()
        # After a fork, the file and its thread are the parent's.
        return file if file is not None and file.pid == os.getpid() else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None, "_channels": {}}

    def __repr__(self) -> str:
        where = "" if self.directory is None else f", directory={str(self.directory)!r}"
        return f"Offload({self.to!r}{where})"

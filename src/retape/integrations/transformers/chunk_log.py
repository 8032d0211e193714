"""Keeps what each chunk leaves for backward, off the device."""

import io
import tempfile
import weakref
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import RetapeError
from retape.saved import Offload
from retape.saved.memory.far import CannotMove, folder_on_disk


class ChunkLog:
    """A list of nested tensors: in host memory, in a file that has no name, or where they were.

    The file holds the containers too, so that the process keeps only an offset for each entry.
    """

    def __init__(self, spill: Any, device: torch.device) -> None:
        self._entries: list[Any] = []
        self._file = None
        self._device = None if spill is False else "cpu"
        if spill is False:
            return
        if spill is None:
            spill = "disk" if device.type == "cpu" else "cpu"
        place = spill if isinstance(spill, Offload) else Offload(spill)
        self._folder = place.directory
        if place.to == "disk":
            try:
                self._folder = self._folder or folder_on_disk()
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            except (OSError, CannotMove) as error:
                raise self._cannot_write(error) from error
            weakref.finalize(self, self._file.close)

    def append(self, entry: Any) -> None:
        entry = pytree.map_tensors(lambda x: x.detach().to(self._device, copy=True), entry)
        if self._file is None:
            self._entries.append(entry)
            return
        buffer = io.BytesIO()
        torch.save(entry, buffer)
        try:
            start = self._file.seek(0, io.SEEK_END)
            self._entries.append((start, self._file.write(buffer.getbuffer())))
            self._file.flush()
        except OSError as error:
            raise self._cannot_write(error) from error

    def __getitem__(self, index: int) -> Any:
        if self._file is None:
            return self._entries[index]
        offset, size = self._entries[index]
        self._file.seek(offset)
        return torch.load(io.BytesIO(self._file.read(size)))

    def _cannot_write(self, error: Exception) -> RetapeError:
        return RetapeError(
            f"Cannot write evicted keys and values to {self._folder or 'disk'}: {error}. Free some "
            'space, or choose another place with spill=Offload("disk", directory=...).'
        )

"""Where far memory comes from: an unnamed file for the CPU, and pinned memory for an accelerator.

The engine's pager decides what moves. This gives it the room, or says why there is none.
"""

import functools
import gc
import logging
import sys
import tempfile
from pathlib import Path

import torch

from retape._core.layout import flat
from retape._torch import exports
from retape.saved import process
from retape.saved.policies.disk import is_in_memory
from retape.saved.policies.pinned import Arena, HostMemoryError
from retape.saved.store import SwapFile, engine

_ADDRESS_THE_HOST = ("cuda", "xpu")
"""The accelerators on which a pointer into pinned memory is valid in a kernel."""
_log = logging.getLogger("retape")


class CannotMove(Exception):
    """The message says why."""


def can_use(device: torch.device) -> bool:
    if device.type == "cpu":
        # A mapped file still takes addresses.
        return sys.platform == "linux" and not process.has_address_limit()
    return device.type in _ADDRESS_THE_HOST


@functools.cache
def _arena(device: torch.device) -> Arena:
    """Far storages outlive any tape, so each device has one."""
    arena = Arena(device, process.free_memory)
    block = arena.take(4096)
    probe = flat(4096).on(engine().far_storage(block, device))
    if probe.fill_(1).add_(2).sum().item() != 3 * 4096 or not block.eq(3).all():
        raise CannotMove(f"kernels on {device} cannot address pinned memory")
    return arena


def host_block(device: torch.device, nbytes: int) -> torch.Tensor:
    try:
        return _arena(device).take(nbytes)
    except HostMemoryError as error:
        raise CannotMove(str(error)) from error


def keep_exported_addresses() -> None:
    """Another library may hold on to the address of a tensor that was exported to it."""
    exports.on_export(_fix_address)


def _fix_address(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        engine().fix_address(tensor.untyped_storage())


class FarMemory:
    """One tape's way to far memory."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self._file: SwapFile | None = None
        self.has_announced = False
        self._has_cuda_graph: bool | None = None

    def swap_file(self) -> SwapFile:
        if self._file is None or self._file.is_retired:
            self.directory = self.directory or folder_on_disk()
            try:
                with tempfile.TemporaryFile(dir=self.directory) as file:
                    self._file = engine().new_swap_file(file.fileno())
            except OSError as error:
                raise CannotMove(error.strerror) from error
        return self._file

    def host_block(self, device: torch.device, nbytes: int) -> torch.Tensor:
        if self._has_cuda_graph is None:
            graph = torch.cuda.CUDAGraph
            self._has_cuda_graph = any(type(item) is graph for item in gc.get_objects())
        if self._has_cuda_graph:
            raise CannotMove("a CUDA graph exists, which may hold their addresses")
        return host_block(device, nbytes)

    def describe(self, device: torch.device) -> str:
        folder = self.directory or tempfile.gettempdir()
        return f"a file in {folder}" if device.type == "cpu" else "pinned host memory"

    def announce(self, device: torch.device) -> None:
        self.has_announced = True
        _log_once(device, self.describe(device))


@functools.cache
def _log_once(device: torch.device, destination: str) -> None:
    _log.warning(
        "retape: to meet the peak on %s, the tape is moving the weights, gradients, state or saves "
        "that are needed latest to %s. Results keep their bits. Give spill=False to forbid this.",
        *(device, destination),
    )


def folder_on_disk() -> Path:
    """The temporary folder is often in memory, where a file would free nothing."""
    folders = Path(tempfile.gettempdir()), Path("/var/tmp")
    for folder in folders:
        if folder.is_dir() and not is_in_memory(folder):
            return folder
    raise CannotMove(f"{folders[0]} is a file system in memory")

"""A private folder of tensors, written and read by one background thread.

That thread only moves bytes. Tensors are allocated and released by the caller, so that memory
stays bounded by `wait` and visible to the profiler.
"""

import contextlib
import functools
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from xxhash import xxh3_64

from retape._core.errors import RetapeError
from retape._core.layout import Layout
from retape._torch.storage import memory_at
from retape.saved.errors import RestoreError

_PREFIX = "retape-offload-"
_LOCK = "owner.lock"
_PIECE = 2**20
"""Bytes moved at a time, so that the hash reads them from the cache."""

_Loan = list[torch.Tensor]
"""One tensor, which a job takes out as it starts. It is thus alive for as long as the job runs,
and the job has let go of it by the time that its future is done."""


class Folder:
    """Exists while a file in it is needed. Its lock tells later runs that the owner is alive."""

    def __init__(self, parent: Path | None) -> None:
        parent = parent or Path(tempfile.gettempdir())
        self.worker = ThreadPoolExecutor(1, thread_name_prefix="retape-offload")
        self.outgoing: deque[tuple[Future[int], torch.Tensor]] = deque()
        self.outgoing_bytes = 0
        self.guard = threading.RLock()
        self.names = itertools.count()
        self.pid = os.getpid()
        self.failed = False
        """A file was lost or could not be written. Old graphs keep the folder, new ones do not."""
        try:
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            lock = _lock(self.path)
            weakref.finalize(self, _remove, self.path, lock, self.worker, self.pid)
            _sweep(parent, self.path.stat().st_uid)
            lock.acquire()
            (self.path / "ready").touch()
        except OSError as error:
            raise _write_error(parent, error) from error

    def send(self, tensor: torch.Tensor) -> "File":
        host = _dense_on_host(tensor)
        path = self.path / str(next(self.names))
        with self.guard:
            written = self.worker.submit(_write, path, [host])
            self.outgoing.append((written, host))
            self.outgoing_bytes += host.nbytes
        layout = Layout(host.dtype, host.shape, host.stride())
        return File(self, path, layout, tensor.device, written)

    def wait(self, limit: int) -> None:
        failure = None
        with self.guard:
            while self.outgoing and (self.outgoing_bytes > limit or self.outgoing[0][0].done()):
                if (error := self.outgoing[0][0].exception()) is not None:
                    # Empty the queue, or this step's failures would be reported to the next.
                    failure, limit = failure or error, 0
                self.outgoing_bytes -= self.outgoing.popleft()[1].nbytes
        if failure is not None:
            self.failed = True
            raise _write_error(self.path.parent, failure) from failure


class File:
    """One tensor on disk. `written` gives its hash."""

    def __init__(
        self, folder: Folder, path: Path, layout: Layout, device: torch.device, written: Future[int]
    ) -> None:
        self.folder, self.path, self.written = folder, path, written
        self.layout, self.device = layout, device
        self.incoming: tuple[Future[int], torch.Tensor] | None = None
        self.loan: _Loan = []

    def prefetch(self) -> None:
        if self.incoming is None:
            buffer = self._buffer()
            self.loan = [buffer]
            self.incoming = self.folder.worker.submit(_read, self.path, self.loan), buffer

    def _withdraw(self, read: Future[int]) -> bool:
        """Cancel `read` if it has not started. It stays queued, so take its buffer back."""
        if cancelled := read.cancel():
            self.loan.clear()
        return cancelled

    def receive(self) -> torch.Tensor:
        if (failure := self.written.exception()) is not None:
            self.folder.wait(0)  # or the next step would be told of the same failure
            raise _write_error(self.path.parent.parent, failure) from failure
        self.folder.wait(self.folder.outgoing_bytes)
        (read, buffer), self.incoming = self.incoming or (None, self._buffer()), None
        try:
            # A read that has not started would have to wait for those queued before it.
            if read is None or self._withdraw(read):
                digest = _read(self.path, [buffer])
            else:
                digest = read.result()
            if digest != self.written.result():
                raise OSError("its contents have changed")
        except OSError as error:
            self.folder.failed = True
            raise RestoreError(
                f"Its file {self.path} is missing or damaged ({error}). Offload to a folder on a "
                "sound disk that nothing else cleans, and do not write to a saved tensor through "
                "NumPy or .data while it is on its way there."
            ) from None
        finally:
            del read  # it holds the error, whose traceback holds this frame
        return buffer.to(self.device)

    def _buffer(self) -> torch.Tensor:
        dtype, size, stride = self.layout[:3]
        return torch.empty_strided(size, stride, dtype=dtype, device="cpu")

    def __del__(self) -> None:
        if self.folder.pid != os.getpid():
            return  # a forked worker, such as a DataLoader's
        if self.incoming is not None:
            self._withdraw(self.incoming[0])
        self.written.add_done_callback(functools.partial(_unlink, self.path))


def is_in_memory(path: Path) -> bool:
    """Whether files under `path` take the host's memory."""
    path, mounts = path.resolve(), psutil.disk_partitions(all=True)
    above = [mount for mount in reversed(mounts) if path.is_relative_to(mount.mountpoint)]
    nearest = max(above, key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")


def _dense_on_host(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg().cpu()
    dense = Layout(tensor.dtype, tensor.shape, tensor.stride()).is_dense()
    return tensor if dense else tensor.contiguous()


def _pieces(tensor: torch.Tensor) -> list[memoryview]:
    memory = memory_at(tensor.data_ptr(), tensor.nbytes)
    return [memory[start : start + _PIECE] for start in range(0, tensor.nbytes, _PIECE)]


def _write(path: Path, loan: _Loan) -> int:
    tensor, digest = loan.pop(), xxh3_64()
    with open(path, "wb") as file:
        for piece in _pieces(tensor):
            digest.update(piece)
            file.write(piece)
    return digest.intdigest()


def _read(path: Path, loan: _Loan) -> int:
    tensor, digest = loan.pop(), xxh3_64()
    with open(path, "rb") as file:
        for piece in _pieces(tensor):
            if file.readinto(piece) != piece.nbytes:
                raise OSError(f"it has fewer than {tensor.nbytes} bytes")
            digest.update(piece)
    return digest.intdigest()


def _unlink(path: Path, _: object) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _write_error(parent: Path, error: BaseException) -> RetapeError:
    removed = isinstance(error, FileNotFoundError)
    fix = "Something removed the folder. Keep cleaners away" if removed else "Free some space"
    return RetapeError(
        f"Cannot write saved tensors to {parent}: {error}. {fix}, or choose another place with "
        'Offload("disk", directory=...).'
    )


def _lock(folder: Path) -> Any:
    from filelock import FileLock  # slow to import

    return FileLock(folder / _LOCK, timeout=0, thread_local=False)


def _remove(path: Path, lock: Any, worker: ThreadPoolExecutor, pid: int) -> None:
    if pid == os.getpid():
        with contextlib.suppress(RuntimeError):  # the collector may run this on that very thread
            worker.shutdown(cancel_futures=True)
        lock.release()
        shutil.rmtree(path, ignore_errors=True)


def _sweep(parent: Path, user: int) -> None:
    """Remove the folders of this user's killed runs: the system has released their locks."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # including the timeout on a lock that is held
            ours = not folder.is_symlink() and folder.stat().st_uid == user
            if ours and (folder / "ready").exists():
                with _lock(folder):
                    pass
                shutil.rmtree(folder)

"""A private folder of tensors, written and read by one background thread.

That thread only moves bytes. Tensors are allocated and released by the caller, so that memory
stays bounded by `wait` and visible to the profiler.
"""

import contextlib
import ctypes
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from retape._core.errors import RetapeError
from retape._core.layout import Layout
from retape.saved.errors import RestoreError

_PREFIX = "retape-offload-"
_LOCK = "owner.lock"


class Folder:
    """Exists while a file in it is needed. Its lock tells later runs that the owner is alive."""

    def __init__(self, parent: Path | None) -> None:
        parent = parent or Path(tempfile.gettempdir())
        try:
            _sweep(parent)
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            lock = FileLock(self.path / _LOCK, thread_local=False)
            lock.acquire()
            (self.path / "ready").touch()
        except OSError as error:
            raise _write_error(parent, error) from error
        self.worker = ThreadPoolExecutor(1, thread_name_prefix="retape-offload")
        self.outgoing: deque[tuple[Future[None], torch.Tensor]] = deque()
        self.outgoing_bytes = 0
        self.guard = threading.RLock()
        self.names = itertools.count()
        self.pid = os.getpid()
        weakref.finalize(self, _remove, self.path, lock, self.worker, self.outgoing, self.pid)

    def send(self, tensor: torch.Tensor) -> "File":
        host = _dense_on_host(tensor)
        path = self.path / str(next(self.names))
        with self.guard:
            written = self.worker.submit(_write, path, _memory(host))
            self.outgoing.append((written, host))
            self.outgoing_bytes += host.nbytes
        return File(self, path, host, tensor.device, written)

    def wait(self, limit: int) -> None:
        with self.guard:
            while self.outgoing and (self.outgoing_bytes > limit or self.outgoing[0][0].done()):
                error = self.outgoing[0][0].exception()
                self.outgoing_bytes -= self.outgoing.popleft()[1].nbytes
                if error is not None:
                    raise _write_error(self.path.parent, error) from error


class File:
    def __init__(
        self,
        folder: Folder,
        path: Path,
        like: torch.Tensor,
        device: torch.device,
        written: Future[None],
    ) -> None:
        self.folder, self.path, self.device, self.written = folder, path, device, written
        self.layout = Layout(like.dtype, like.shape, like.stride())
        self.incoming: tuple[Future[None], torch.Tensor] | None = None

    def prefetch(self) -> None:
        if self.incoming is None:
            buffer = self._buffer()
            self.incoming = self.folder.worker.submit(_read, self.path, _memory(buffer)), buffer

    def receive(self) -> torch.Tensor:
        try:
            self.written.result()
            if self.incoming is None:
                buffer = self._buffer()
                _read(self.path, _memory(buffer))
            else:
                self.incoming[0].result()
                (_, buffer), self.incoming = self.incoming, None
        except OSError as error:
            raise RestoreError(
                f"Its file {self.path} is missing or damaged ({error}). Offload to a folder that "
                "has room and that nothing else cleans."
            ) from error
        return buffer.to(self.device)

    def _buffer(self) -> torch.Tensor:
        dtype, size, stride = self.layout[:3]
        return torch.empty_strided(size, stride, dtype=dtype, device="cpu")

    def __del__(self) -> None:
        if self.folder.pid != os.getpid():
            return  # a forked worker, such as a DataLoader's
        if self.incoming is not None and not self.incoming[0].cancel():
            # The buffer has to outlive the read, and this may be the worker's own thread.
            self.incoming[0].add_done_callback(lambda _, buffer=self.incoming[1]: None)  # type: ignore[misc]
        self.written.add_done_callback(lambda _, path=self.path: _unlink(path))  # type: ignore[misc]


def _dense_on_host(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg().cpu()
    dense = Layout(tensor.dtype, tensor.shape, tensor.stride()).is_dense()
    return tensor if dense else tensor.contiguous()


def _memory(tensor: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _write(path: Path, data: memoryview) -> None:
    with open(path, "wb") as file:
        file.write(data)


def _read(path: Path, into: memoryview) -> None:
    with open(path, "rb") as file:
        if file.readinto(into) != into.nbytes or file.read(1):
            raise OSError(f"it no longer has {into.nbytes} bytes")


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _write_error(parent: Path, error: BaseException) -> RetapeError:
    return RetapeError(
        f"Cannot write saved tensors to {parent}: {error}. Free some space, or choose another "
        'place with Offload("disk", directory=...).'
    )


def _remove(path: Path, lock: FileLock, worker: ThreadPoolExecutor, _: object, pid: int) -> None:
    """The unused argument keeps the tensors of unfinished writes alive until the thread ends."""
    if pid == os.getpid():
        with contextlib.suppress(RuntimeError):  # the collector may run this on that very thread
            worker.shutdown(cancel_futures=True)
        lock.release()
        shutil.rmtree(path, ignore_errors=True)


def _sweep(parent: Path) -> None:
    """Remove the folders of runs that were killed: the system has released their locks."""
    for ready in parent.glob(f"{_PREFIX}*/ready"):
        with contextlib.suppress(Timeout, OSError):
            with FileLock(ready.parent / _LOCK, timeout=0):
                pass
            shutil.rmtree(ready.parent)

"""Tensors in a file that has no name, written and read by one background thread.

Nothing else can open or remove such a file, and the system frees it however the process ends. The
thread only moves bytes. The caller allocates and releases the tensors, so that memory stays bounded
by `wait`, and visible to the profiler.
"""

import contextlib
import os
import tempfile
import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from xxhash import xxh3_64

from retape._core.errors import RetapeError
from retape._core.layout import Layout
from retape._torch.storage import memory_at
from retape.saved.errors import RestoreError
from retape.saved.policies.ranges import Ranges

_PIECE = 2**20
"""Bytes moved at a time, so that the hash reads them from the cache."""

_Loan = list[torch.Tensor]
"""One tensor, which a job takes out as it starts. It is thus alive for as long as the job runs,
and the job has let go of it by the time that its future is done."""


class _Stream:
    """What the background thread uses. It does not keep the `File` alive."""

    def __init__(self, folder: Path) -> None:
        self.raw = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()

    def transfer(self, start: int, loan: _Loan, writes: bool) -> int:
        """Write or read a dense tensor at `start`, and return its hash."""
        tensor, digest, done = loan.pop(), xxh3_64(), 0
        memory = memory_at(tensor.data_ptr(), tensor.nbytes)
        while done < tensor.nbytes:
            piece = memory[done : done + _PIECE]
            with self._lock:
                self.raw.seek(start + done)
                count = self.raw.write(piece) if writes else self.raw.readinto(piece)
            if not count:
                raise OSError("it ends too soon")
            digest.update(piece[:count])
            done += count
        return digest.intdigest()


class File:
    """Stays open while a tensor in it is needed. The range of one that is not is used again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.pid = folder, os.getpid()
        try:
            self.stream = _Stream(folder)
        except OSError as error:
            raise _write_error(folder, error) from error
        self.worker = ThreadPoolExecutor(1, thread_name_prefix="retape-offload")
        weakref.finalize(self, _close, self.stream, self.worker, self.pid)
        self.ranges = Ranges(2**62)
        self._outgoing: deque[tuple[Future[int], torch.Tensor]] = deque()
        self.outgoing_bytes = 0
        self._lock = threading.RLock()

    def send(self, tensor: torch.Tensor) -> "OnDisk":
        host = tensor.resolve_conj().resolve_neg().cpu()
        if not Layout(host.dtype, host.shape, host.stride()).is_dense():
            host = host.contiguous()
        with self._lock:
            start = self.ranges.take(host.nbytes)
            assert start is not None
            written = self.worker.submit(self.stream.transfer, start, [host], True)
            self._outgoing.append((written, host))
            self.outgoing_bytes += host.nbytes
        layout = Layout(host.dtype, host.shape, host.stride())
        return OnDisk(self, start, layout, tensor.device, written)

    def wait(self, limit: int) -> None:
        failure, outgoing = None, self._outgoing
        with self._lock:
            # After a failure, empty the queue, or the next step would be told of this one's.
            while outgoing and (failure or self.outgoing_bytes > limit or outgoing[0][0].done()):
                failure = outgoing[0][0].exception() or failure
                self.outgoing_bytes -= outgoing.popleft()[1].nbytes
        if failure is not None:
            raise _write_error(self.folder, failure) from failure


class OnDisk:
    """One tensor in a `File`. `written` gives its hash."""

    def __init__(
        self, file: File, start: int, layout: Layout, device: torch.device, written: Future[int]
    ) -> None:
        self.file, self.start, self._written = file, start, written
        self._layout, self._device = layout, device
        self._incoming: tuple[Future[int], torch.Tensor, _Loan] | None = None

    def _new_buffer(self) -> torch.Tensor:
        if self.file.pid != os.getpid():  # a read would move the parent's position in the file
            raise RestoreError("It was offloaded before a fork. Run backward in the parent.")
        dtype, size, stride = self._layout[:3]
        return torch.empty_strided(size, stride, dtype=dtype, device="cpu")

    def prefetch(self) -> None:
        if self._incoming is None:
            buffer = self._new_buffer()
            loan = [buffer]
            read = self.file.worker.submit(self.file.stream.transfer, self.start, loan, False)
            self._incoming = read, buffer, loan

    def _cancel_prefetch(self) -> None:
        """Cancel a read that has not started. It stays queued, so take its buffer back."""
        if self._incoming is not None and self._incoming[0].cancel():
            self._incoming[2].clear()
            self._incoming = None

    def receive(self) -> torch.Tensor:
        failure = self._written.exception()
        self.file.wait(self.file.outgoing_bytes)
        if failure is not None:
            raise _write_error(self.file.folder, failure) from failure
        self._cancel_prefetch()  # it would have to wait for the reads queued before it
        read, buffer, _ = self._incoming or (None, self._new_buffer(), None)
        self._incoming = None
        try:
            digest = (
                read.result() if read else self.file.stream.transfer(self.start, [buffer], False)
            )
            if digest != self._written.result():
                raise OSError("its contents have changed")
        except OSError as error:
            raise RestoreError(
                f"Its file in {self.file.folder} is damaged ({error}). Offload to a sound disk, "
                "and do not write to a saved tensor through NumPy or .data while it is on its way."
            ) from None
        finally:
            del read  # it holds the error, whose traceback holds this frame
        return buffer.to(self._device)

    def __del__(self) -> None:
        if self.file.pid == os.getpid():
            self._cancel_prefetch()
            # The one thread takes jobs in order, so a new write here follows any old one.
            self.file.ranges.give_back(self.start, self._layout.nbytes)


def is_in_memory(path: Path) -> bool:
    """Whether files under `path` take the host's memory."""
    path, mounts = path.resolve(), psutil.disk_partitions(all=True)
    above = [mount for mount in reversed(mounts) if path.is_relative_to(mount.mountpoint)]
    nearest = max(above, key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")


def _write_error(folder: Path, error: BaseException) -> RetapeError:
    fix = "Create the folder again" if isinstance(error, FileNotFoundError) else "Free some space"
    return RetapeError(
        f"Cannot write saved tensors to {folder}: {error}. {fix}, or choose another place with "
        'Offload("disk", directory=...).'
    )


def _close(stream: _Stream, worker: ThreadPoolExecutor, pid: int) -> None:
    if pid == os.getpid():
        with contextlib.suppress(RuntimeError):  # the collector may run this on that very thread
            worker.shutdown(cancel_futures=True)
    stream.raw.close()

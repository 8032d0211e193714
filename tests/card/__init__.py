"""A simulated card: two CUDA devices for a torch that was built without any. See README.md here.

Call `install()` before torch is imported. After that torch is used as on a real card, and the other
functions here do what no real card allows.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.card import library

MiB, GiB = 2**20, 2**30
DEFAULT_CAPACITY = 4 * GiB
_installed = False


def install(name: str = "cuda") -> None:
    """Plug the card in. Under any other `name` it is an out-of-tree backend of that name."""
    global _installed
    if "torch" in sys.modules:
        raise RuntimeError("torch has already looked for devices. Install the card before it.")
    if library.obstacle():
        raise RuntimeError(f"Cannot install the card: {library.obstacle()}.")
    reset()
    library.load().card_plug_in(name == "cuda")

    from tests.card import disguise

    disguise.apply(name)
    library.load().card_register_operators()
    _installed = True


def is_installed() -> bool:
    return _installed


def reset() -> None:
    """Undo every setting."""
    settings = library.settings()
    for device in range(library.DEVICES):
        settings.capacity[device] = DEFAULT_CAPACITY
        settings.taken_by_others[device] = 0
        settings.fraction[device] = 1.0
    settings.until_failure = settings.until_host_failure = -1
    settings.convolution_workspace = 0
    settings.dry = settings.malloc_async_statistics = False
    settings.capturing = settings.ignores_stream_waits = False


def set_capacity(nbytes: int, device: int = 0) -> None:
    library.settings().capacity[device] = int(nbytes)


def set_taken_by_others(nbytes: int, device: int = 0) -> None:
    """Let another process hold this much. What torch has reserved already, it keeps."""
    library.settings().taken_by_others[device] = int(nbytes)


def set_dry(dry: bool = True) -> None:
    """Allocate as usual, but compute only small tensors of integers. See native/dry.h."""
    library.settings().dry = dry


def set_malloc_async_statistics(enabled: bool = True) -> None:
    """Report only levels and peaks, as the cudaMallocAsync backend does."""
    library.settings().malloc_async_statistics = enabled


def set_convolution_workspace(nbytes: int) -> None:
    """Make convolutions ask for this much. One that does not get it gives other bits."""
    library.settings().convolution_workspace = nbytes


def set_capturing(capturing: bool = True) -> None:
    """Say that a CUDA graph is being captured. Nothing is."""
    library.settings().capturing = capturing


def set_ignoring_stream_waits(ignoring: bool = True) -> None:
    """Plant a fault: no stream waits for an event."""
    library.settings().ignores_stream_waits = ignoring


@dataclass
class Failure:
    happened: bool = False


@contextmanager
def failing_allocation(index: int, *, on_host: bool = False) -> Iterator[Failure]:
    """Fail one allocation in the block, counting from 0. The result is filled in at its end."""
    name = "until_host_failure" if on_host else "until_failure"
    settings, failure = library.settings(), Failure()
    setattr(settings, name, index)
    try:
        yield failure
    finally:
        failure.happened = getattr(settings, name) < 0
        setattr(settings, name, -1)


@dataclass
class Counts:
    """What both devices did, on all threads."""

    kernels: Counter[str] = field(default_factory=Counter)
    """Launches by name, copies included."""
    waits: Counter[str] = field(default_factory=Counter)
    """The times that the host waited, by cause."""
    allocations: int = 0
    host_allocations: int = 0
    flushes: int = 0
    """The times that the cache was emptied, on request or for want of room."""


@contextmanager
def counting() -> Iterator[Counts]:
    """Count what happens in the block. The result is filled in at its end."""
    counts, before = Counts(), json.loads(library.load().card_counters())
    try:
        yield counts
    finally:
        for name, value in json.loads(library.load().card_counters()).items():
            kind = Counter if isinstance(value, dict) else int
            setattr(counts, name, kind(value) - kind(before[name]))


def pinned_bytes() -> int:
    """Return all the host memory that is pinned, whether in use or cached."""
    return library.load().card_pinned_bytes()


def take_races() -> list[str]:
    """Describe the first few races since the last call."""
    return library.load().card_take_races().decode().splitlines()

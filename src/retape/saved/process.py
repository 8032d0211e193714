"""The memory of this process: what it may take, and what its allocator keeps to itself."""

import ctypes
import functools
import math
import platform
import sys
from pathlib import Path
from typing import Any

import psutil

_MOST_GROWTH = 1.06
"""Of the process, over that of its tensors, before freed memory is handed back to the system."""
_UNTAPED_GROWTH = 2**28
_SLACK = 16 * 2**20
_ALWAYS_MAPPED = 32 * 2**20
"""The highest that glibc raises its threshold for mapping a block."""
_M_MMAP_THRESHOLD = -3
_CGROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""For versions 2 and 1: the folder, the limit, the usage, and the cache that can be reclaimed."""
_NO_LIMIT = 2**62
_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


@functools.cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def resident() -> int:
    return int(psutil.Process().memory_info().rss)


@functools.cache
def _control_groups(root: Path, membership: Path) -> list[tuple[Path, Path, str]]:
    """Return the files of each control group that this process is inside, and its key for cache."""
    found = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        for name, limit, usage, cache in _CGROUPS:
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents) if name in controllers.split(",") else ():
                files = root / name / folder
                if (files / limit).exists():
                    found.append((files / limit, files / usage, cache))
    return found


def _container_limits() -> list[tuple[int, int]]:
    """Return the limit and the usage of each control group that has a limit."""
    found = []
    for limit, usage, cache in _control_groups(_ROOT, _MEMBERSHIP):
        text = limit.read_text().strip()
        if text != "max" and int(text) < _NO_LIMIT:
            lines = limit.with_name("memory.stat").read_text().splitlines()
            reclaimable = int(dict(map(str.split, lines)).get(cache, 0))
            found.append((int(text), int(usage.read_text()) - reclaimable))
    return found


def _ulimits() -> dict[str, int]:
    """Return the limits on address space that `ulimit` sets, by psutil's name for their usage."""
    if sys.platform != "linux":
        return {}
    import resource

    kinds = {"vms": resource.RLIMIT_AS, "data": resource.RLIMIT_DATA}
    limits = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    return {name: limit for name, limit in limits.items() if limit != resource.RLIM_INFINITY}


def has_address_limit() -> bool:
    return "vms" in _ulimits()


def total_memory() -> int:
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _container_limits())])


def free_memory() -> int:
    left = [limit - usage for limit, usage in _container_limits()]
    for name, limit in _ulimits().items():
        left.append(limit - getattr(psutil.Process().memory_info(), name))
    return max(min([int(psutil.virtual_memory().available), *left]), 0)


class Heap:
    """glibc keeps freed blocks for reuse, and tensors of changing sizes seldom fit them."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._overhead: int | None = None
        """The size of the process, less its tensors, before the first step."""

    def start(self, tensors: int) -> None:
        if self._overhead is not None:
            return
        self._overhead, self._first = resident() - tensors, tensors
        if _glibc() is not None and _ulimits():
            # Trimming frees memory but no addresses. A block of its own mapping frees both.
            _glibc().mallopt(_M_MMAP_THRESHOLD, 2**17)

    def idle(self, tensors: int) -> int:
        """Estimate what the process has taken for tensors, and is not using now."""
        if self._overhead is None or _ulimits():
            return 0
        return max(int(self._process.memory_info().rss) - self._overhead - tensors, 0)

    def trim(self, most: int, coming: int) -> None:
        """Hand freed memory back if the process has outgrown the `most` that its tensors took."""
        if _glibc() is None or self._overhead is None:
            return
        allowed = self._overhead + self._first + _MOST_GROWTH * (most - self._first) + _SLACK
        # A very large block gets a mapping of its own, on top of what the heap keeps.
        if self._process.memory_info().rss + coming * (coming >= _ALWAYS_MAPPED) > allowed:
            _glibc().malloc_trim(0)
            # What is still too much is not the heap's, and must not cause a trim at every call.
            self._overhead += max(self._process.memory_info().rss + _SLACK - int(allowed), 0)


class Growth:
    """Hands freed memory back whenever the process has grown by much, with no tape.

    Small allocations land in the space of a freed block of logits, so the next does not fit there.
    """

    def __init__(self) -> None:
        self._lowest = math.inf

    def bound(self) -> None:
        if _glibc() is None:
            return
        now = resident()
        self._lowest = min(self._lowest, now)
        if now > self._lowest + _UNTAPED_GROWTH:
            _glibc().malloc_trim(0)
            self._lowest = resident()

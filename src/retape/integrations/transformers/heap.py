"""Hands freed memory back to the system, where glibc would keep it."""

import ctypes
import math
import platform

import psutil

_GROWTH = 2**28
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if platform.system() == "Linux" else None


class Heap:
    """What a block of logits leaves behind splits the memory that it had, so no later one fits."""

    def __init__(self) -> None:
        self._lowest = math.inf

    def bound(self) -> None:
        """Trim the heap if the process has grown by much since it was at its smallest."""
        if _trim is None:
            return
        process = psutil.Process()
        size = process.memory_info().rss
        self._lowest = min(self._lowest, size)
        if size > self._lowest + _GROWTH:
            _trim(0)
            self._lowest = process.memory_info().rss

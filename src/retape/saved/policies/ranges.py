"""Lending ranges of one span of bytes: a slab of pinned memory, or a file."""

import bisect
from collections import deque


class Ranges:
    """`take` needs a lock around it. `give_back` is safe on any thread, even in a finalizer."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._gaps = [(0, size)]
        """The start and the end of each free range, in order. Each change is one assignment, so
        that Ctrl-C cannot lose a gap."""
        self._returned: deque[tuple[int, int]] = deque()

    def give_back(self, start: int, size: int) -> None:
        self._returned.append((start, start + size))

    def take(self, size: int) -> int | None:
        """Return the start of the tightest gap that has room, or None."""
        self._collect()
        fitting = [
            (end - start, i) for i, (start, end) in enumerate(self._gaps) if end - start >= size
        ]
        if not fitting:
            return None
        room, place = min(fitting)
        start, end = self._gaps[place]
        self._gaps[place : place + 1] = [(start + size, end)] if room > size else []
        return start

    def is_unused(self) -> bool:
        self._collect()
        return self._gaps == [(0, self.size)]

    def _collect(self) -> None:
        gaps = self._gaps
        while self._returned:
            start, end = self._returned.popleft()
            first = last = bisect.bisect(gaps, (start, end))
            if last < len(gaps) and gaps[last][0] == end:
                end, last = gaps[last][1], last + 1
            if first and gaps[first - 1][1] == start:
                start, first = gaps[first - 1][0], first - 1
            gaps[first:last] = [(start, end)]

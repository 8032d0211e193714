"""Buffers through which all of the forward pass flows, such as a residual stream.

One of them is a checkpoint by itself. Any other buffer is bypassed, and closes no segment. So
whatever else is dropped, now or later, no replay reaches across a cut that is in memory.
"""

import bisect
import math
from collections.abc import Container
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from retape.saved.plan.segments import SHALLOW
from retape.saved.trace import Changes, Trace

_LONGEST_BYPASS = 400
"""In ids. A longer one is a mask, an encoder's output or a skip connection: one more input."""


@dataclass(slots=True)
class _Cut:
    op: int
    offset: int
    """The bytes that were written up to here."""
    buffer: int = -1


class Stretch(NamedTuple):
    """A part of the forward pass between two checkpoints, measured in bytes written."""

    before: int
    size: int
    after: int


class Cuts:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._cuts: list[_Cut] = []
        """The operators that nothing has bypassed so far, in order."""
        self._first = 0
        """The offset at which the oldest live graph starts."""
        self.written = 0

    def learn(self, changes: Changes) -> None:
        ops = self._trace.ops
        if changes.gone and self._cuts and self._cuts[0].op not in ops:
            self._cuts = [cut for cut in self._cuts if cut.op in ops]
            self._first = self._cuts[0].offset if self._cuts else self.written
        cuts = self._cuts
        for name, op in changes.ops.items():
            earliest: float = name
            for source in op.inputs:
                origin = self._origin(source)
                if name - _LONGEST_BYPASS < origin < earliest:
                    earliest = origin
            while cuts and cuts[-1].op > earliest:
                cuts.pop()
            self.written += op.written
            cuts.append(_Cut(name, self.written))
        for name, buffer in changes.buffers.items():
            place = self._place(buffer.maker) if buffer.readers else None
            if place is not None:
                cuts[place].buffer = name
        if len(cuts) > 2 * len(ops) + 64:
            self._cuts = [cut for cut in cuts if cut.op in ops]

    def stretch(self, buffer: int, leaving: Container[int]) -> Stretch | None:
        """Return the stretch that `buffer` divides in two, or None if it is no cut."""
        found, cuts = self._trace.buffers[buffer], self._cuts
        place = self._place(found.maker) if found.readers else None
        if place is None:
            return None
        earlier = (cuts[i] for i in range(place - 1, -1, -1))
        later = (cuts[i] for i in range(place + 1, len(cuts)))
        start = next((cut.offset for cut in earlier if self._stays(cut, leaving)), self._first)
        end = next((cut.offset for cut in later if self._stays(cut, leaving)), None)
        if end is None:
            # What follows a cut is likely to be as large again as what leads to it.
            here = cuts[place].offset
            end = max(self.written, 2 * here - (cuts[place - 1].offset if place else start))
        return Stretch(start - self._first, end - start, max(self.written - end, 0))

    def _stays(self, cut: _Cut, leaving: Container[int]) -> bool:
        found = self._trace.buffers.get(cut.buffer)
        kept = found is not None and (found.resident or found.packed)
        return kept and cut.buffer not in leaving

    def _place(self, op: int) -> int | None:
        place = bisect.bisect_left(self._cuts, op, key=attrgetter("op"))
        return place if place < len(self._cuts) and self._cuts[place].op == op else None

    def _origin(self, buffer: int) -> float:
        """Return where it was made, unless that took as little work as a position table does."""
        found = self._trace.buffers.get(buffer)
        if found is None:
            return math.inf
        maker = self._trace.ops.get(found.maker)
        if maker is None:
            return buffer
        return found.maker if maker.depth > SHALLOW else math.inf

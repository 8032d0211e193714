"""Buffers through which all of the forward pass flows, such as a residual stream.

One of them is a checkpoint by itself. Any other buffer is bypassed, and closes no segment.
"""

import math

from retape.saved.plan.segments import SHALLOW
from retape.saved.trace import News, Trace

_LONGEST_BYPASS = 400
"""In ids. A longer one is a mask, an encoder's output or a skip connection: one more input."""


class Cuts:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._gaps: dict[int, int] = {}
        """The operators that nothing has bypassed so far, in order, and how far apart they are."""

    def learn(self, news: News) -> None:
        gaps = self._gaps
        for name, op in news.ops.items():
            earliest: float = name
            for source in op.inputs:
                if name - _LONGEST_BYPASS < (origin := self._origin(source)) < earliest:
                    earliest = origin
            while (last := next(reversed(gaps), -1)) > earliest:
                gaps.popitem()
            gaps[name] = min(name - last, _LONGEST_BYPASS)
        if len(gaps) > 2 * len(self._trace.ops) + 64:
            self._gaps = {name: gap for name, gap in gaps.items() if name in self._trace.ops}

    def gap(self, buffer: int) -> int:
        """Return how many ids lie between `buffer` and the cut before it, or 0 if it is no cut."""
        found = self._trace.buffers[buffer]
        return self._gaps.get(found.maker, 0) if found.readers else 0

    def _origin(self, buffer: int) -> float:
        """Return where it was made, unless that took as little work as a position table does."""
        if (found := self._trace.buffers.get(buffer)) is None:
            return math.inf
        maker = self._trace.ops.get(found.maker)
        return buffer if maker is None else found.maker if maker.depth > SHALLOW else math.inf

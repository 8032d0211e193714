"""Connected stretches of dropped buffers, which one replay brings back together.

Union-find keeps their totals, as in Dynamic Tensor Rematerialization (Kirisame et al. 2021,
arXiv 2006.09616), so that scoring a buffer looks at its neighbours and no further.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from retape.saved.plan import costs
from retape.saved.trace import Trace

# Masks, position tables and casts of weights feed every layer, and are quick to remake. Letting
# them join all their readers would turn the whole model into one segment.
SHALLOW = 24
_MOST_READERS_JOINED = 3
_MOST_SEGMENTS_FED = 16


@dataclass(slots=True, eq=False)
class Segment:
    cost: float
    nbytes: int
    first: int
    last: int
    """The ids of its earliest and latest operators."""
    parent: Segment | None = None
    replayed: bool = False
    """A replay has run through it, so its totals no longer mean anything."""

    def root(self) -> Segment:
        node = self
        while node.parent is not None:
            node.parent = node.parent.parent or node.parent
            node = node.parent
        return node


class Survey(NamedTuple):
    """What dropping a buffer would add to the backward pass."""

    ops: list[int]
    """Those that nothing else needs so far."""
    cost: float
    neighbours: set[Segment]
    """The segments that it would join."""
    sources: list[int]
    """The buffers in memory that its replay would start from."""


class Segments:
    def __init__(self, trace: Trace) -> None:
        self._ops, self._buffers = trace.ops, trace.buffers
        self._of_op: dict[int, Segment] = {}
        self._fed_by: dict[int, list[Segment]] = {}
        self._costs: dict[int, float] = {}

    def cost(self, op: int) -> float:
        if op not in self._costs:
            self._costs[op] = costs.cost(self._ops[op])
        return self._costs[op]

    def is_due(self, op: int) -> bool:
        segment = self._of_op.get(op)
        return segment is not None and not segment.root().replayed

    def survey(self, buffer: int, limit: float = float("inf")) -> Survey:
        """Look upstream through at most `limit` operators, and one step downstream."""
        ops, buffers, of_op = self._ops, self._buffers, self._of_op
        start = buffers[buffer]
        found: list[int] = []
        sources: list[int] = []
        neighbours: set[Segment] = set()
        cost = 0.0
        seen, stack = {start.maker}, [start]
        while stack and len(found) < limit:
            made = stack.pop()
            op = ops.get(made.maker)
            if op is None or op.inverse:
                continue
            segment = of_op[made.maker].root() if made.maker in of_op else None
            if segment is not None and not segment.replayed:
                if op.depth > SHALLOW or made.readers <= _MOST_READERS_JOINED:
                    neighbours.add(segment)
                continue
            found.append(made.maker)
            cost += self.cost(made.maker)
            for name in op.inputs:
                source = buffers.get(name)
                if source is None or source.packed:
                    continue
                if source.resident:
                    sources.append(name)
                elif source.maker not in seen:
                    seen.add(source.maker)
                    stack.append(source)
        fed = self._fed_by.get(buffer)
        if fed and (start.readers <= _MOST_READERS_JOINED or ops[start.maker].depth > SHALLOW):
            neighbours.update(root for root in map(Segment.root, fed) if not root.replayed)
        return Survey(found, cost, neighbours, sources)

    def span(self, buffer: int, found: Survey) -> tuple[int, int]:
        """Return the first and last operator of the segment that dropping `buffer` would make."""
        first = last = self._buffers[buffer].maker
        if found.ops:
            first = min(found.ops)
        for segment in found.neighbours:
            first, last = min(first, segment.first), max(last, segment.last)
        return first, last

    def dropped(self, buffer: int) -> None:
        """Note that `buffer` is out of memory, and will be replayed."""
        found = self.survey(buffer)
        merged = Segment(found.cost, self._buffers[buffer].nbytes, *self.span(buffer, found))
        for segment in found.neighbours:
            segment.parent = merged
            merged.cost += segment.cost
            merged.nbytes += segment.nbytes
        for op in found.ops:
            self._of_op[op] = merged
        for source in found.sources:
            fed = self._fed_by.setdefault(source, [])
            fed.append(merged)
            del fed[:-_MOST_SEGMENTS_FED]

    def replayed(self, op: int) -> None:
        if op in self._of_op:
            self._of_op.pop(op).root().replayed = True

    def forget(self, names: tuple[int, ...]) -> None:
        for table in (self._of_op, self._fed_by, self._costs):
            for name in names if table else ():
                table.pop(name, None)

"""Meeting a limit: which buffer goes next, and how.

The choice is greedy and online: the least added work per byte freed. An operator that some dropped
buffer needs anyway adds nothing. Joining segments is penalised as they approach the size of the
limit, because backward must then run parts of them more than once; this is what leaves checkpoints
standing at even distances.

The moves depend only on the changes and the demands that a planner is given. Its heap and segments
are indexes into the trace, so that the work for one choice does not grow with the graph. A move is
only advice: the runtime checks it, and no gradient depends on it.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Container
from typing import Literal, NamedTuple

from retape.saved.plan import costs
from retape.saved.plan.cuts import Cuts
from retape.saved.plan.segments import Segments, Survey
from retape.saved.trace import Buffer, Changes, Trace

_LONGEST_SURVEY = 48
_BEYOND_SURVEY = 8
"""Multiplies the cost of a replay that is longer than a survey looks."""
_TOLERANCE = 1.05
"""A score may be this much above the next in the heap and still win, which saves rescoring."""
_NEARNESS = 0.5
"""In backward, a score falls with this power of the distance to the buffer's use."""
_FAR, _REACH_PENALTY, _CHECKPOINTS = 0.35, 8, 32
"""A stretch counts from this share of the limit on, for a buffer of which this many would fit.
Chosen on scans, recurrent nets and the architectures of tests/saved/test_plan_quality.py."""
_READERS_PER_RETURN = 4
_WITHIN_A_LAYER = 8
"""How far a segment may outgrow the room where no cut offers to end it."""
_LAUNCHES_PER_EVICTION = 8
"""The fixed cost of checksums and bookkeeping."""
_LOSS_PENALTY, _LOSS_NODES, _LOSS_SHARES = 8.0, 8, (0.2, 0.92)
"""A save by the last few nodes, of this share of the limit, is taken to be the loss's."""
_MANY_READERS, _SHARED_AT_ONCE = 8, 4
"""A buffer with more readers is shared, and a replay needs up to this many of those."""

Way = Literal["drop", "bits", "spill"]


class Move(NamedTuple):
    buffer: int
    way: Way


class Demand(NamedTuple):
    """What has to be freed, and the state of the step at that time."""

    needed: float
    """The bytes to free."""
    limit: float
    position: int = 0
    """The number of the newest autograd node or, in backward, of the running one."""
    backward: int = -1
    """Identifies the backward pass; -1 in a forward pass."""
    bits_held: int = 0
    """Bytes taken by masks that are packed to bits."""
    room: float = math.inf
    """What backward will have for checkpoints and one segment.

    Give it to have nothing replayed twice, at the price of missing the limit.
    """
    again: bool = False
    """What has been replayed may go a second time all the same. The checkpoints still stay."""
    window: float = math.inf
    """The largest transfer that can run behind computation."""
    device: str | None = None
    """The device that is short of memory, or None if any will do."""
    only_if_cheap: bool = False
    """Stop at the first buffer that would cost less to move to far memory."""


class _Choice(NamedTuple):
    score: float
    way: Way = "drop"
    survey: Survey | None = None
    cost: float = 0.0


class Planner:
    """`spill` says where buffers can be moved to: "cpu", "disk", or nowhere."""

    def __init__(self, spill: str | None = None) -> None:
        self.trace, self.spill = Trace(), spill
        self._segments, self._cuts = Segments(self.trace), Cuts(self.trace)
        self._heap: list[tuple[float, int]] = []
        self._queued: set[int] = set()
        self._dropped: set[int] = set()
        self._results: dict[int, list[int]] = {}
        """The saved buffers that each Function or custom operator made."""
        self._scored_for = -1
        self._work, self._saved_bytes, self._ids = 0.0, 0, 1
        """Totals over the trace, of which only the ratios are used."""
        self._overlap = 0.0
        """Work in the forward pass that no transfer is yet hidden behind."""

    def learn(self, changes: Changes) -> None:
        """Bring the trace and its indexes up to date."""
        known = self.trace.buffers
        newly_saved = [
            (name, buffer)
            for name, buffer in changes.buffers.items()
            if buffer.position >= 0 and (name not in known or known[name].position < 0)
        ]
        self.trace.extend(changes)
        for name, buffer in newly_saved:
            self._saved_bytes += buffer.nbytes
            maker = self.trace.ops.get(buffer.maker)
            if maker is not None and not maker.name.startswith("aten."):
                self._results.setdefault(buffer.maker, []).append(name)
        self._cuts.learn(changes)
        segments, queued, dropped = self._segments, self._queued, self._dropped
        if changes.gone:
            segments.forget(changes.gone)
            for name in changes.gone if self._results else ():
                self._results.pop(name, None)
            dropped.difference_update(changes.gone)
            queued.difference_update(changes.gone)
            if len(self._heap) > 2 * len(queued) + 64:
                self._heap = sorted(entry for entry in self._heap if entry[1] in queued)
        work = sum(map(segments.cost, changes.ops))
        self._overlap += work
        self._work += work
        self._ids += 2 * len(changes.ops)  # each has about one result
        for name, buffer in changes.buffers.items():
            if buffer.evictable and name not in queued:
                queued.add(name)
                heapq.heappush(self._heap, (0.0, name))
            if name in dropped and (buffer.resident or not buffer.due):
                dropped.remove(name)
                segments.replayed(buffer.maker)
        for name, buffer in changes.buffers.items():
            if not buffer.due or buffer.resident or buffer.packed or name in dropped:
                continue
            if buffer.position >= 0 or not segments.is_due(buffer.maker):
                dropped.add(name)
                segments.dropped(name)

    def choose(self, demand: Demand) -> list[Move]:
        """Return moves toward `demand.needed`, or none if nothing can go. Ask again for more."""
        if self._scored_for != demand.backward:
            # Scores mostly rise within a pass, which is what lets the heap hold stale ones.
            self._scored_for = demand.backward
            self._heap = [(0.0, name) for name in sorted(self._queued)]
        chosen, freed = self._cheapest(demand)
        # One large victim can make the small ones before it unnecessary.
        buffers, victims = self.trace.buffers, []
        for name, choice in reversed(chosen.items()):
            if freed - buffers[name].nbytes >= demand.needed:
                freed -= buffers[name].nbytes
                heapq.heappush(self._heap, (choice.score, name))
            else:
                victims.append((name, choice))
        # A victim changes the score of those beside it, so they wait for the next choice.
        moves: list[Move] = []
        taken: set[object] = set()
        beside: set[int] = set()
        overlap = self._overlap
        for name, (score, way, survey, _) in reversed(victims):
            around = [*survey.sources, *survey.neighbours] if survey and len(victims) > 1 else []
            # So does a transfer that was priced as hidden, if others have used up the overlap.
            transfer = costs.machine(buffers[name].device).transfer * buffers[name].nbytes
            exposed = way == "spill" and self._overlap < transfer <= overlap
            if name in beside or not taken.isdisjoint(around) or exposed:
                heapq.heappush(self._heap, (score, name))
                continue
            if survey is not None:
                taken.update((name, *survey.neighbours))
                beside.update(survey.sources)
            elif way == "spill":
                self._overlap = max(0.0, self._overlap - transfer)
            self._queued.discard(name)
            moves.append(Move(name, way))
        dropped = [name for name, way in moves if way == "drop"]
        return moves + [Move(other, "drop") for name in dropped for other in self._siblings(name)]

    def _siblings(self, name: int) -> list[int]:
        """A replay makes all of a call's results, so those that the same node saved go together.

        Otherwise that node would hold them twice over.
        """
        buffers, victim = self.trace.buffers, self.trace.buffers[name]
        found = [
            other
            for other in self._results.get(victim.maker, ())
            if other in self._queued and buffers[other].position == victim.position
        ]
        self._queued.difference_update(found)
        return found

    def _cheapest(self, demand: Demand) -> tuple[dict[int, _Choice], int]:
        heap, buffers, queued = self._heap, self.trace.buffers, self._queued
        chosen: dict[int, _Choice] = {}
        spared: list[tuple[float, int]] = []
        freed = 0
        while heap and freed < demand.needed:
            score, name = heapq.heappop(heap)
            buffer = buffers.get(name)
            if buffer is None or not buffer.evictable or not buffer.nbytes:
                queued.discard(name)
                continue
            if demand.device not in (None, buffer.device):
                spared.append((score, name))
                continue
            choice = self._best(name, buffer, demand)
            spills = self._can_spill(buffer)
            if spills and choice.survey and self._would_thrash(name, choice.survey, demand, chosen):
                # On disk it is as good a checkpoint as in memory.
                choice = self._best(name, buffer, demand, may_drop=False)
            if choice.score == math.inf:
                queued.discard(name)
            elif heap and choice.score > heap[0][0] * _TOLERANCE:
                heapq.heappush(heap, (choice.score, name))
            elif demand.only_if_cheap and choice.cost > _moving_cost(buffer):
                spared.append((choice.score, name))
                break
            elif choice.survey and self._would_thrash(name, choice.survey, demand, chosen):
                spared.append((choice.score, name))
            else:
                chosen[name] = choice
                freed += buffer.nbytes
        for entry in spared:
            heapq.heappush(heap, entry)
        return chosen, freed

    def _can_spill(self, buffer: Buffer) -> bool:
        return self.spill == "disk" or (self.spill == "cpu" and buffer.device != "cpu")

    def _best(self, name: int, buffer: Buffer, demand: Demand, may_drop: bool = True) -> _Choice:
        model, nbytes = costs.machine(buffer.device), buffer.nbytes
        way: Way = "drop"
        cost, survey, maker = math.inf, None, self.trace.ops.get(buffer.maker)
        if buffer.packed:
            cost = model.transfer / 2 * nbytes
        elif maker is not None and maker.inverse:
            cost = 1e3 * (nbytes + model.launch)  # the way back may be the whole chain
        elif maker is not None and may_drop:
            survey = self._segments.survey(name, _LONGEST_SURVEY)
            cost = _replay_cost(nbytes, survey, demand.limit)
            cost += self._reach_cost(name, survey, demand)
        spills = self._can_spill(buffer)
        if not buffer.packed and (buffer.mask or spills):
            # Bits stay in memory, so where spilling is possible they may take only part of it.
            crowded = spills and demand.bits_held + nbytes // 8 > demand.limit // 4
            bits = 6 * nbytes + 12 * model.launch
            if buffer.mask and not crowded and bits < cost:
                cost, way, survey = bits, "bits", None
            elif spills:
                # The host waits for a copy from an accelerator that is on its way to disk.
                blocks = self.spill == "disk" and buffer.device != "cpu"
                overlaps = nbytes <= demand.window and not blocks
                hidden = overlaps and self._overlap >= model.transfer * nbytes
                rate = model.hidden_transfer if hidden else model.transfer
                moved = rate * nbytes + 10 * model.launch
                if moved < cost:
                    cost, way, survey = moved, "spill", None
        score = (cost + _LAUNCHES_PER_EVICTION * model.launch) / nbytes
        return _Choice(score * _urgency(buffer, demand), way, survey, cost)

    def _would_thrash(
        self, name: int, survey: Survey, demand: Demand, leaving: Container[int]
    ) -> bool:
        buffer, room = self.trace.buffers[name], demand.room
        if room == math.inf:
            return False
        if demand.backward != -1 and buffer.position == demand.position:
            return True  # the running node is about to ask for it
        if buffer.restored:
            return not demand.again
        stretch = self._cuts.stretch(name, leaving)
        if stretch is None:
            joined = sum(segment.nbytes for segment in survey.neighbours)
            return bool(survey.ops) and joined > _WITHIN_A_LAYER * room
        # All of the stretch may be dropped in the end. Backward then holds it at once, beside the
        # checkpoints before it. Where that cannot fit, the sum is least if the two are about equal.
        saved = self._saved_bytes / max(self._cuts.written, 1)
        before, size, after = (saved * part for part in stretch)
        fits = size + buffer.nbytes * before / max(size, 1) <= room
        return not fits and size**2 > 2 * buffer.nbytes * (before + size + after)

    def _reach_cost(self, name: int, survey: Survey, demand: Demand) -> float:
        """Price the stretch of the forward pass that a segment would reach across.

        What lies in that stretch may be dropped later. A residual stream is cheap to drop while its
        branches are in memory, but once they have gone too, it was the only checkpoint.
        """
        buffer = self.trace.buffers[name]
        affordable = buffer.nbytes * _CHECKPOINTS <= demand.limit
        if not (survey.neighbours and buffer.readers > 1 and affordable):
            return 0.0
        first, last = self._segments.span(name, survey)
        share = (last - first) * self._saved_bytes / self._ids / (demand.limit or 1)
        if share < _FAR:
            return 0.0
        growth = last - first - max(segment.last - segment.first for segment in survey.neighbours)
        return growth * self._work / self._ids * share**2 * _REACH_PENALTY


def _moving_cost(buffer: Buffer) -> float:
    """Return the cost of moving as many bytes to far memory and back."""
    model = costs.machine(buffer.device)
    return model.transfer * buffer.nbytes + 10 * model.launch


def _replay_cost(nbytes: int, survey: Survey, limit: float) -> float:
    own = survey.cost * (1 if len(survey.ops) < _LONGEST_SURVEY else _BEYOND_SURVEY)
    joined = 0.0
    for segment in survey.neighbours:
        nbytes += segment.nbytes
        joined += segment.cost
    share = nbytes / (limit or 1)
    return own + joined * min(share * share, share)


def _urgency(buffer: Buffer, demand: Demand) -> float:
    """Weigh a score by how soon backward wants the buffer: evicting it frees memory until then."""
    if demand.backward != -1:
        distance = demand.position - buffer.position
        if buffer.position >= 0 and distance > 0:
            return float((distance + 8) ** -_NEARNESS)
        # Backward is among its readers now. Each of those that are left could ask for it again.
        return float(9**-_NEARNESS * max(buffer.readers / _READERS_PER_RETURN, 1))
    # The forward pass may end here, and then the loss's tensor would be rebuilt at once, on top of
    # a full budget.
    recent = buffer.position >= 0 and demand.position - buffer.position <= _LOSS_NODES
    least, most = _LOSS_SHARES
    return _LOSS_PENALTY if recent and least < buffer.nbytes / max(demand.limit, 1) < most else 1.0


def comfortable_room(trace: Trace) -> int:
    """Return bytes for the checkpoints, for one segment, and for what many operators read.

    With n bytes saved and checkpoints of c bytes, the first two take 2 * sqrt(n * c) at the least
    (Chen et al. 2016, arXiv 1604.06174). A greedy plan wants half as much again.
    """
    remade = [buffer for buffer in trace.buffers.values() if buffer.maker >= 0]
    sizes = sorted(buffer.nbytes for buffer in remade if buffer.position >= 0)
    total = sum(sizes)
    middle = bisect.bisect_left(list(itertools.accumulate(sizes)), total / 2)
    typical = sizes[middle] if sizes else 0  # the median, weighted by size
    shared = sorted(buffer.nbytes for buffer in remade if buffer.readers > _MANY_READERS)
    return min(int(3 * math.sqrt(total * typical)), total) + sum(shared[-_SHARED_AT_ONCE:])

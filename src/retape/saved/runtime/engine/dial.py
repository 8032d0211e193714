"""The part of the peak gauge that runs for each call.

Before each operator, each step of a replay and each backward node that unpacks, the dial reads the
memory in use, adds what that call is expected to take, and asks for the excess to be evicted. So
nothing goes until its room is wanted, and the room that gradients will take is used till they come.

Shapes give an estimate of what a call takes. Kernels differ in their workspace, so what they really
take is measured, and kept as a ratio to the estimate. That carries over to another length of batch.

A node that saved nothing gives the tape no chance to act. Its need is added to that of the node
before it in backward that did save something.
"""

import weakref
from dataclasses import dataclass
from typing import Any, Protocol

from retape._torch import modes
from retape.saved.runtime.engine.timeline import Timeline

Kind = tuple[str, str, str]
"""The pass, the name of the call, and for a backward node the name of the one that follows it."""

THE_LOSS = "the loss"
"""Whatever runs from the end of the block until backward first unpacks."""

_UNMEASURED = 1.5
"""The ratio to assume until one has been measured."""
_UNMEASURED_OPAQUE = 4.0
"""The same for convolutions and Functions, which hold large temporaries."""
_MARGIN = 0.25
"""Added to a measured ratio during its first step, when a worse call may be yet to come."""
_TIDY_EVERY = 2**25
_MOST_NODES = 2**18


class Counter(Protocol):
    sees_peaks: bool
    """If not, it misses the temporaries of a call, and the ratios stay cautious."""

    def read(self) -> tuple[int, int]:
        """Return the bytes now, and the most since the last call."""


@dataclass(slots=True)
class _Ratio:
    """What one kind of call took, over its estimate."""

    kind: Kind
    expected: float
    margin: float
    seen: float = -1.0


@dataclass(slots=True)
class _Call:
    ratio: _Ratio
    estimate: int
    level: int
    node: int | None
    taken: int = 0

    def reached(self, high: int, finished: bool) -> None:
        """What an unfinished call has taken so far can raise a guess, but not replace it."""
        self.taken = max(self.taken, high - self.level)
        ratio, found = self.ratio, self.taken / self.estimate
        if found > (ratio.seen if finished else ratio.expected):
            ratio.seen, ratio.expected = found, found + ratio.margin


class Dial:
    counter: Counter

    def __init__(self, store: Any) -> None:
        self._store = weakref.proxy(store)
        self.lasting = 0
        """The bytes in use that the counter does not see."""
        self.ceiling = 0
        self._ratios: dict[tuple[Kind, int], _Ratio] = {}
        """By kind of call, and by the power of two of its estimate."""
        self._nodes: dict[int, tuple[Kind, int]] = {}
        self._latest, self._saves, self._untidy = ("", 0), 0, 0
        self.begin_block()

    def begin_block(self) -> None:
        if not len(self._store) or len(self._nodes) > _MOST_NODES:
            self._nodes.clear()
        self._running: _Call | None = None
        self._function: _Call | None = None
        """The call of a Function, which may go on through many operators."""
        self._trailing, self._timeline, self.in_backward = 0, Timeline(), False
        self.highest = self.held_then = 0
        """The most that was measured in this step, and what the tape held at that time."""
        self.during: tuple[str, str] | None = None
        """The pass and the call that took that much."""

    @property
    def timeline(self) -> list[tuple[int, bool]]:
        return self._timeline.points

    def before_operator(self, name: str, forward: int, backward: int) -> None:
        if backward:
            self._note_node(name, backward)
        self._expect(("forward", name, ""), forward, self._measure())

    def before_function(self, name: str, forward: int) -> None:
        self._expect(("forward", name, ""), forward, self._measure())
        self._function, self._running = self._running, None

    def after_function(self, name: str, backward: int) -> None:
        self._measure()
        self._note_node(name, backward)

    def end_forward(self) -> None:
        kind, need = ("backward", THE_LOSS, ""), self._latest[1] + self._trailing
        ratio = self._ratio(kind, need)
        if ratio.seen < 0 and self._store.saves_made != self._saves:
            ratio.expected = 0  # The last node will announce itself, and the rest is unknown.
        self._expect(kind, need, self._measure())

    def before_node(self, position: int) -> None:
        nodes = self._nodes
        if node := nodes.get(position) or nodes.get(position - 1) or nodes.get(position + 1):
            self._expect(*node, self._measure(position), position)

    def before_replay(self, name: str, written: int) -> None:
        self._expect(("replay", name, ""), 2 * written, self._measure(self._store.node))

    def end_backward(self) -> None:
        """A whole step has shown the worst call of each kind, so the margins can go."""
        self._measure()
        for ratio in self._ratios.values() if self.counter.sees_peaks else ():
            if ratio.seen >= 0:
                ratio.expected, ratio.margin = ratio.seen, 0

    def _note_node(self, name: str, need: int) -> None:
        saves, (latest, its_need) = self._store.saves_made, self._latest
        # Whether the latest node saved, or this one, is not known yet, so its need counts anyway.
        self._trailing = its_need + (0 if saves != self._saves else self._trailing)
        self._nodes[modes.sequence_number()] = ("backward", name, latest), need + self._trailing
        self._latest, self._saves = (name, need), saves

    def _measure(self, node: int | None = None) -> int:
        """Learn what the last call took, and return the bytes now. `node` is still unpacking."""
        level, high = (self.lasting + figure for figure in self.counter.read())
        running, function, self._running = self._running, self._function, None
        if running is not None:
            running.reached(high, node is None or node != running.node)
        if function is not None:
            function.reached(high, not self._store.function_depth)
            self._function = function if self._store.function_depth else None
        if high > self.highest:
            call = function or running
            self.highest, self.held_then = high, self._store.held
            self.during = None if call is None else call.ratio.kind[:2]
        self._timeline.add(high, self.in_backward)
        return level

    def _expect(self, kind: Kind, estimate: int, level: int, node: int | None = None) -> None:
        if not estimate:
            return
        ratio, owner, before = self._ratio(kind, estimate), self._store.owner, level
        wanted = int(estimate * ratio.expected) - self.ceiling
        # A tensor that the caller still holds frees nothing when it goes, so look again.
        while level + wanted > 0 and owner.free(level + wanted):
            level = self.lasting + self.counter.read()[0]
        if self._function is not None:
            self._function.level -= before - level
        self._untidy += estimate
        if self._untidy > _TIDY_EVERY:
            self._untidy = 0
            owner.tidy(int(estimate * ratio.expected))
        self._running = _Call(ratio, estimate, level, node)

    def _ratio(self, kind: Kind, estimate: int) -> _Ratio:
        if (found := self._ratios.get(key := (kind, estimate.bit_length()))) is None:
            opaque = not kind[1].startswith("aten.") or "conv" in kind[1]
            guess = _UNMEASURED_OPAQUE if opaque else _UNMEASURED
            priors = (guess, _MARGIN) if self.counter.sees_peaks else (2 * guess, 2 * guess)
            found = self._ratios[key] = _Ratio(kind, *priors)
        return found

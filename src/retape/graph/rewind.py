"""Puts old weights back while backward passes through nodes that read the weights themselves.

Copies of saved weights do not help such a node: `checkpoint` runs the module again, a Tape replays
operators, and a Function may keep a weight as an attribute.

The invariants:

- Such a node has one pre-hook, which holds the snapshot of the weights that it ran
  with. A snapshot therefore lives as long as its nodes do.
- The hook restores bytes in place, so that views follow, and version counters, so that no check
  for writes can tell. Backward runs on one thread, newest node first, so each snapshot is put in
  once a pass.
- The present weights are back before an optimizer steps, and when backward ends or fails.
"""

import weakref
from collections import deque
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from retape._core.errors import RetapeError
from retape._torch import aliases, edges, modes
from retape._torch.edges import Node
from retape._torch.saved_slots import node_number
from retape._torch.storage import version
from retape.graph.hooks import has_other_hooks
from retape.graph.module_log import Interval, ModuleLog
from retape.graph.weights import Weights

_MARK = "retape.rewinders"
_READS_AGAIN = (
    "reads the weights themselves, as a step does under checkpoint, or in a Tape block or other "
    "saved-tensor hooks of its own"
)


class _Value(NamedTuple):
    """A weight at one time."""

    data: torch.Tensor  # Its place in memory, which `weight.data = ...` changes.
    version: int
    memory: torch.Tensor | None  # The bytes of that storage, unless the weight is no plain tensor.

    def is_held_by(self, weight: torch.Tensor) -> bool:
        if version(weight) != self.version:
            return False
        if self.memory is None:
            return True
        return weight.is_set_to(self.data) and aliases.has_bytes(weight, self.memory)

    def put_into(self, weight: torch.Tensor, written: set[int | None]) -> None:
        assert self.memory is not None
        if not weight.is_set_to(self.data):
            weight.data = self.data
        key = aliases.memory_key(weight)
        if key not in written:  # Weights may share a buffer.
            written.add(key)
            aliases.all_bytes(weight).copy_(self.memory)
        aliases.set_version(weight, self.version)


@dataclass(eq=False)
class _Snapshot:
    """The weights that the nodes numbered from `start` up to `stop` ran with."""

    start: int
    stop: int
    step: int  # The steps that had been taken by `stop`.
    values: Any = field(default_factory=WeakIdKeyDictionary)  # A _Value for each weight.


class Rewinder:
    """Keeps snapshots of the weights, from when a node that reads them is first seen."""

    def __init__(self, weights: Weights, modules: ModuleLog) -> None:
        self._weights, self._modules = weights, modules
        self._recent: deque[_Snapshot] = deque()  # For nodes that no walk has reached yet.
        self._alive: weakref.WeakSet[_Snapshot] = weakref.WeakSet()
        self._is_rewinding = False
        self._in_place: object = None  # What the last hook was called with, and in which pass.
        self._displaced: dict[torch.Tensor, tuple[_Value, _Value]] = {}  # Present and stand-in.

    @property
    def has_snapshots(self) -> bool:
        """Whether some node reads the weights themselves."""
        return bool(self._alive)

    def freeze(
        self, starts: list[Node], stops: list[Node], since: int, step: int, always: bool
    ) -> None:
        """Hook the nodes from `starts` back to `stops` that read the weights themselves.

        The weights have been as they are now for the nodes numbered from `since`. With `always`, a
        snapshot is taken even if there is no such node.
        """
        nodes = list(edges.walk(starts, set(stops).__contains__))
        self._weights.add(edges.leaves(nodes))
        storages = self._weights.by_storage()
        found = [node for node in nodes if _reads_weights(node, storages)]
        if found or self._recent or always:
            self._take(since, step)
        self._modules.expects_checkpoints |= any(map(edges.is_checkpointed, found))
        for node in found:
            marks = node.metadata.setdefault(_MARK, [])
            if weakref.ref(self) not in marks:
                marks.append(weakref.ref(self))
                number = node_number(node)
                snapshot = next((s for s in self._recent if s.start <= number < s.stop), None)
                interval = self._modules.interval_of(number)
                node.register_prehook(partial(self._enter, snapshot, interval, node.name()))

    def _take(self, since: int, step: int) -> None:
        self.complete()
        now = modes.sequence_number()
        last = self._recent[-1] if self._recent else None
        if last is not None and all(v.is_held_by(w) for w, v in last.values.items()):
            last.stop, last.step = now, step
            return
        self._recent.append(_Snapshot(since if last is None else max(since, last.stop), now, step))
        self._alive.add(self._recent[-1])
        self.complete()

    def complete(self) -> None:
        """Add to every snapshot the weights that were not known when it was taken."""
        for weight in self._weights.all():
            lacking = [snapshot for snapshot in self._alive if weight not in snapshot.values]
            if lacking:
                value = self._value_of(weight)
                for snapshot in lacking:
                    snapshot.values[weight] = value

    def _value_of(self, weight: torch.Tensor) -> _Value:
        memory = None if aliases.memory_key(weight) is None else self._weights.copy(weight)
        return _Value(weight.data, version(weight), memory)

    def drop_before(self, step: int) -> None:
        """Stop keeping the snapshots that only steps before `step` ran with."""
        while len(self._recent) > 1 and self._recent[0].step < step:
            self._recent.popleft()

    def forget_numbers(self) -> None:
        """Forget node numbers, which another thread counts anew."""
        self._recent.clear()

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """Let the backward pass in this block change the weights, and put them back after it."""
        with ExitStack() as stack:
            if self._alive:
                if edges.is_backward_compiled():
                    raise RetapeError(
                        "Compiled autograd cannot put old weights back, which steps under "
                        "checkpoint or a Tape block of their own need. Turn it off for this pass."
                    )
                # Each device would otherwise have a thread, and each want other weights in place.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            try:
                self._is_rewinding = True
                yield
                self._check_untouched()
            finally:
                self._is_rewinding = False
                self.restore()

    def restore(self) -> None:
        """Put the present weights back, and the modules' other state."""
        self._modules.restore()
        self._in_place = None
        if self._displaced:
            self._put({weight: present for weight, (present, _) in self._displaced.items()})
            self._displaced.clear()

    def _enter(
        self, snapshot: _Snapshot | None, interval: Interval | None, name: str, grads: edges.Grads
    ) -> None:
        if all(grad is None for grad in grads) and snapshot is None:
            return
        if snapshot is None:
            raise RetapeError(
                f"Backward reached {name}, which {_READS_AGAIN}. Those that it ran with were not "
                "kept. Update weights by hand only straight after a backward pass, and keep no "
                "such loss beyond the window."
            )
        self._modules.enter(interval)
        if self._in_place == (modes.backward_id(), snapshot):
            return
        self._check_untouched()
        wanted = {
            weight: value
            for weight, value in snapshot.values.items()
            if weight in self._displaced or not value.is_held_by(weight)
        }
        if wanted and not self._is_rewinding:
            raise RetapeError(
                f"Backward reached {name}, which {_READS_AGAIN}. They have been updated since it "
                "ran. Use window.backward(loss), which puts the old ones back."
            )
        if any(value.memory is None for value in wanted.values()):
            raise RetapeError(
                f"Backward reached {name}, which {_READS_AGAIN}. They have been updated since it "
                "ran, and cannot be put back, as some are sparse, sharded or of a tensor subclass. "
                "Run the step with no checkpoint, Tape block or hooks of its own."
            )
        with aliases.untracked():
            for weight, value in wanted.items():
                held = self._displaced.get(weight)
                self._displaced[weight] = held[0] if held else self._value_of(weight), value
        self._put(wanted)
        self._in_place = modes.backward_id(), snapshot

    def _put(self, values: dict[torch.Tensor, _Value]) -> None:
        written: set[int | None] = set()
        with aliases.untracked():
            for weight, value in values.items():
                value.put_into(weight, written)
        if values:
            torch.clear_autocast_cache()

    def _check_untouched(self) -> None:
        with aliases.untracked():
            if all(value.is_held_by(weight) for weight, (_, value) in self._displaced.items()):
                return
        raise RetapeError(
            "A hook changed a weight during backward, while an old value stood in for it, so the "
            "change is lost. Update weights with a torch.optim.Optimizer, or after backward."
        )


def _reads_weights(node: Node, storages: Container[int | None]) -> bool:
    if edges.hides_saves(node) or edges.is_write_to_view(node):
        return True
    if any(map(has_other_hooks, edges.saved_slots(node))):
        return True
    return any(_may_hold_weight(item, storages) for item in edges.attributes(node))


def _may_hold_weight(item: object, storages: Container[int | None]) -> bool:
    if not isinstance(item, torch.Tensor):
        return True  # It is a module or a function.
    if not aliases.is_plain(item):
        return aliases.trainable_leaf(item) is not None
    return aliases.memory_key(item) in storages

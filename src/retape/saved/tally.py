"""The raw material of a report, gathered as one block and its backward passes run."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from retape._core.layout import Layout
from retape.saved.info import Names, place
from retape.saved.policies.base import Keep, Recompute, Undo, policy_name
from retape.saved.policies.bits import BITS

if TYPE_CHECKING:
    from retape.saved.handles import Handle
    from retape.saved.values import Packed, Value

_TIMELINE = 512


class Key(NamedTuple):
    module: str | None
    producer: str | None
    tag: str | None
    action: str
    reason: str
    lossy: bool


class Record:
    """One storage's line in the report. It keeps no data alive."""

    def __init__(self, value: Value, module: str | None, saved_bytes: int) -> None:
        self.module, self.producer, self.saved_bytes = module, value.producer, saved_bytes
        self.reason: str | None = None
        self.packed_by: tuple[str, str, bool] | None = None
        self.packed_bytes = 0
        self.unread = self.folded = False
        self.views: list[tuple[Names, Layout]] = []
        self.follow(value)

    def follow(self, value: Value) -> None:
        self.value = weakref.ref(value)
        value.record = self

    def tags(self) -> list[str]:
        inherited: list[str] = []
        direct: list[str] = []
        for names, layout in self.views:
            if names.source is not None:
                inherited += names.inherited()
            if names.entries:
                direct += names.on(layout)
        return inherited + direct

    def place(self) -> str:
        return place(self.module, self.producer, next(reversed(self.tags()), None))


class Tally:
    def __init__(self, budget: int | None) -> None:
        self.budget = budget
        self.module: str | None = None
        """Where the latest save happened."""
        self.open: list[Record] = []
        self.rows: dict[Key, tuple[int, int, int]] = {}
        """Count, bytes saved and bytes held."""
        self.floor = 0
        """The most that could not be evicted, if that was over the budget."""
        self.released = 0
        """Roots given up to avoid that. A larger budget would have held on to them for longer."""
        self.mask_bytes = 0
        self.matched: set[int] = set()
        self.tags_set: set[str] = set()
        self.tags_used: set[str] = set()
        self.foreign: Counter[str] = Counter()
        self.replays = self.replay_flops = self.forward_ops = self.peak = 0
        self.replay_seconds = 0.0
        self.timeline: list[tuple[int, bool]] = []
        self._stride, self._ticks = 1, 0

    def note_save(self, handle: Handle, value: Value) -> None:
        record = value.record
        if record is None or record.folded:
            record = Record(value, handle.module, value.nbytes)
            self.open.append(record)
        record.saved_bytes = value.nbytes
        if handle.names is not None and handle.layout is not None and len(record.views) < 8:
            record.views.append((handle.names, handle.layout))
        handle.record, self.module = record, handle.module

    def note_extra(self, value: Value, reason: str, named_as: Value | None = None) -> None:
        """List a value that is held although autograd did not save it."""
        if value.record is None:
            record = Record(value, self.module, 0)
            record.reason = reason
            if (names := (named_as or value).names) is not None and names.entries:
                record.views.append((names, names.entries[-1][0]))
            self.open.append(record)

    def note_packed(self, handle: Handle, packed: Packed | None) -> None:
        if packed is not None and (record := handle.record) is not None:
            by = "rule" if handle.hooks is None else "hooks"
            lossy = getattr(packed.policy, "lossless", None) is False
            record.packed_by = policy_name(packed.policy), by, lossy
            record.packed_bytes += packed.charge.nbytes

    def explain(self, value: Value, reason: str) -> None:
        if value.record is not None:
            value.record.reason = reason

    def replayed(self, flops: int) -> None:
        self.replays += 1
        self.replay_flops += flops

    def sample(self, held: int, backward: bool) -> None:
        """Extend the timeline. When it is full, halve its resolution and keep the peaks."""
        if held > self.peak:
            self.peak = held
        points = self.timeline
        if self._ticks % self._stride == 0:
            points.append((held, backward))
            if len(points) > _TIMELINE:
                pairs = zip(points[:-1:2], points[1::2], strict=True)
                points[:] = [*(max(pair) for pair in pairs), points[-1]]
                self._stride, self._ticks = self._stride * 2, 0
        elif held > points[-1][0]:
            points[-1] = held, backward
        self._ticks += 1

    def totals(self) -> dict[Key, tuple[int, int, int]]:
        """Return the rows, with the open records added as they stand."""
        rows: dict[Any, tuple[int, int, int]] = dict(self.rows)
        for record in self.open:
            tags = record.tags()
            self.tags_used.update(tags)
            action, reason, lossy, held = _outcome(record)
            if record.saved_bytes or held:
                tag = tags[-1] if tags else None
                key = record.module, record.producer, tag, action, reason, lossy
                count, saved, before = rows.get(key, (0, 0, 0))
                rows[key] = count + 1, saved + record.saved_bytes, before + held
        return {Key(*key): row for key, row in rows.items()}

    def fold(self) -> None:
        """Close the open records. Called when a forward pass ends."""
        self.rows = self.totals()
        for record in self.open:
            record.folded = True
        self.open = []


def _outcome(record: Record) -> tuple[str, str, bool, int]:
    value = record.value()
    held = record.packed_bytes
    if value is not None:
        held += value.charge.nbytes if value.charge else 0
        held += value.packed.charge.nbytes if value.packed else 0
    if record.packed_by is not None:
        return *record.packed_by, held
    if value is None or (record.saved_bytes and value.saved() is None and not held):
        why = "backward reads only its shape" if record.unread else "its graph was dropped"
        return "Released", why, False, 0
    action, reason = _treatment(value)
    return action, record.reason or reason, value.inexact, held


def _treatment(value: Value) -> tuple[str, str]:
    why = "budget" if value.policy is None else "rule"
    if value.packed is not None:
        return policy_name(value.packed.policy), "mask" if value.packed.policy is BITS else why
    if value.storage is None and value.recipe is not None:
        if value.recipe.inverse:
            return value.recipe.action, "rule" if value.recipe.action == "Undo" else "rebuild()"
        return "Recompute", why
    if value.pending:
        return "Keep", "owned by the caller"
    if isinstance(value.policy, Keep):
        return "Keep", "rule"
    if isinstance(value.policy, Undo) or value.lineage is not None:
        return "Keep", "newest of its chain"
    if value.recipe is None and (value.opaque or isinstance(value.policy, Recompute)):
        return "Keep", "cannot be recomputed"
    return "Keep", "fits"

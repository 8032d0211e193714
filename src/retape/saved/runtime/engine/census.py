"""What an engine tells the planner and the report. It writes rows, and reads none of them back."""

import weakref

from retape.saved.runtime.engine.graph import Link, Record, Value
from retape.saved.runtime.engine.journal import Journal
from retape.saved.runtime.engine.timeline import Timeline
from retape.saved.trace import Buffer, Entry, Op
from retape.saved.trace.facts import Fate


class Census:
    def __init__(self) -> None:
        self.journal: Journal[Value, Link] = Journal()
        self.saves_made = 0
        self._records: list[Record] = []
        self.begin_block()

    def begin_block(self) -> None:
        for record in self._records:
            record.closed = True
        self._records = []
        self.module: str | None = None
        """Where the latest save happened."""
        self.forward_ops = self.replays = self.replay_flops = self.peak = 0
        self.replay_seconds = 0.0
        self._timeline = Timeline()
        journal = self.journal
        journal.audit()
        journal.first_id, journal.fingerprint = journal.next_id, journal.held

    @property
    def held(self) -> int:
        return self.journal.held

    @property
    def fingerprint(self) -> int:
        return self.journal.fingerprint

    @property
    def first_id(self) -> int:
        return self.journal.first_id

    @property
    def next_id(self) -> int:
        return self.journal.next_id

    @property
    def eager(self) -> bool:
        return self.journal.eager

    def __len__(self) -> int:
        return len(self.journal.values)

    def value(self, name: int) -> Value | None:
        reference = self.journal.values.get(name)
        return None if reference is None else reference()

    def evictable(self, name: int) -> Value | None:
        value = self.value(name)
        return value if value is not None and _is_evictable(value) else None

    def news(self) -> tuple[dict[int, Op], dict[int, Buffer], tuple[int, ...]]:
        journal, ops, buffers = self.journal, {}, {}
        changed, journal.changed = journal.changed, set()
        for value in filter(None, [self.value(name) for name in sorted(changed)]):
            recipe, saves, device = value.recipe, value.saved(), value.device.type
            if recipe is None and not value.charged and not value.told:
                continue
            if recipe is not None and not recipe.told:
                recipe.told, inputs = True, tuple(parent.id for parent in recipe.parents)
                flops, read, written = recipe.action.work
                facts = device, value.layout.dtype.itemsize, recipe.depth, recipe.inverse
                ops[recipe.id] = Op(recipe.name, inputs, flops, read, written, *facts)
            value.told = True
            buffers[value.id] = Buffer(
                value.nbytes,
                -1 if recipe is None else recipe.id,
                device,
                -1 if saves is None else saves.position,
                value.storage is not None,
                _is_evictable(value),
                value.packed is not None,
                recipe is not None and recipe.due,
                value.mask,
                len(value.readers or ()),
                value.restored,
            )
        gone, journal.gone = journal.gone, []
        return ops, buffers, tuple(gone)

    def open_record(self, value: Value, module: str | None) -> Record:
        record = value.record = Record(weakref.ref(value), module, value.producer)
        self._records.append(record)
        return record

    def entries(self, close: bool) -> list[Entry]:
        """Describe the storages of this forward pass. With `close`, for the last time."""
        found = [_entry(record) for record in self._records]
        if close:
            for record in self._records:
                record.closed = True
            self._records = []
        return found

    def sample(self, held: int, backward: bool) -> None:
        self.peak = max(self.peak, held)
        self._timeline.add(held, backward)

    @property
    def timeline(self) -> list[tuple[int, bool]]:
        return self._timeline.points


def _is_evictable(value: Value) -> bool:
    return value.charged and not (value.pins or value.in_use or value.fixed)


def _entry(record: Record) -> Entry:
    value, held = record.value(), record.packed_bytes
    fate: Fate = "unread" if record.unread else "released"
    policy = codec = inverse = cause = None
    if value is not None:
        held += value.nbytes if value.charged else 0
        policy, cause = value.policy, value.cause
        if value.packed is not None:
            held, codec = held + value.packed.charge.nbytes, value.packed.policy
        if value.recipe is not None and value.recipe.inverse:
            inverse = value.recipe.name
        if held or not record.saved_bytes or value.saved() is not None:
            fate = _fate(value)
    return Entry(
        record.module,
        record.producer,
        record.saved_bytes,
        held,
        fate,
        policy,
        codec,
        inverse,
        cause,
        record.reason,
        record.packed_by,
        value is not None and value.inexact,
        record.tagged_views(),
    )


def _fate(value: Value) -> Fate:
    if value.packed is not None:
        return "packed"
    if value.storage is None and value.recipe is not None:
        return "dropped"
    if value.pending:
        return "lent"
    if value.lineage is not None:
        return "chained"
    suspect = value.opaque or value.latent is not None or value.policy is not None
    return "opaque" if value.recipe is None and suspect else "kept"

"""The rows of a report, gathered from the entries of one block."""

from collections import Counter
from collections.abc import Collection, Iterable

from retape.saved.info import tags_of_views
from retape.saved.policies.base import Keep, Recompute, Undo, policy_name
from retape.saved.report.data import Row
from retape.saved.trace import Entry

UNDECLARED = "is not declared repeatable"
"""The end of the cause of a row that an undeclared Function made."""
_MOST_UNFOLDED = 8
"""Forward passes, of which a block around a whole loop has many."""

_WITHOUT_RECIPE = ("Keep", "opaque"), ("Offload", "far")
"""The actions and fates whose row names what stands in the way of a replay."""
_Key = tuple[str | None, str | None, str | None, str, str, bool, str | None]
_Totals = dict[_Key, tuple[int, int, int]]


class Tally:
    """Entries are added up only when somebody asks, which most steps never do."""

    def __init__(self) -> None:
        self.unmanaged: Counter[str] = Counter()
        self.checkpoints = 0
        """Calls of reentrant checkpointing."""
        self._delegating: set[str] = set()
        self._batches: list[Collection[Entry]] = []
        self._totals: _Totals = {}
        self._tags: set[str] = set()

    def count_other_hooks(self, name: str, delegates: bool) -> None:
        """Count an operator under other hooks, unless they pass their saves on to the tape."""
        if delegates:
            self._delegating.add(name)
            self.unmanaged.pop(name, None)
        elif name not in self._delegating:
            self.unmanaged[name] += 1

    def add(self, entries: Collection[Entry]) -> None:
        self._batches.append(entries)
        if len(self._batches) > _MOST_UNFOLDED:
            self._fold()

    def rows(self, unfinished: Iterable[Entry] = ()) -> tuple[Row, ...]:
        self._fold()
        totals = _added(dict(self._totals), unfinished, set())
        return tuple(Row(*key[:6], *total, key[6]) for key, total in totals.items())

    def tags(self) -> set[str]:
        """Return the tags that were on any saved tensor."""
        self._fold()
        return self._tags

    def _fold(self) -> None:
        batches, self._batches = self._batches, []
        for entries in batches:
            _added(self._totals, entries, self._tags)


def _added(totals: _Totals, entries: Iterable[Entry], seen: set[str]) -> _Totals:
    for entry in entries:
        tags = tags_of_views(entry.views)
        seen.update(tags)
        if entry.saved_bytes or entry.held_bytes:
            action, reason, lossy = _outcome(entry)
            cause = entry.cause if (action, entry.fate) in _WITHOUT_RECIPE else None
            tag = tags[-1] if tags else None
            key = entry.module, entry.producer, tag, action, reason, lossy, cause
            count, saved, held = totals.get(key, (0, 0, 0))
            totals[key] = count + 1, saved + entry.saved_bytes, held + entry.held_bytes
    return totals


def _outcome(entry: Entry) -> tuple[str, str, bool]:
    if entry.packed_by is not None:
        return entry.packed_by
    if entry.fate == "unread":
        return "Released", "backward reads only its shape", False
    if entry.fate == "released":
        return "Released", "its graph was dropped", False
    action, reason = _treatment(entry)
    return action, entry.reason or reason, entry.inexact


def _treatment(entry: Entry) -> tuple[str, str]:
    why = "budget" if entry.policy is None else "rule"
    if entry.fate == "packed":
        return policy_name(entry.codec), "mask" if policy_name(entry.codec) == "Bits" else why
    if entry.fate == "far":
        return "Offload", "far memory"
    if entry.fate == "dropped" and entry.inverse is not None:
        return entry.inverse, "rule" if entry.inverse == "Undo" else "rebuild()"
    if entry.fate == "dropped":
        return "Recompute", why
    if entry.fate == "lent":
        return "Keep", "owned by the caller"
    if isinstance(entry.policy, Keep):
        return "Keep", "rule"
    if isinstance(entry.policy, Undo) or entry.fate == "chained":
        return "Keep", "newest of its chain"
    if entry.fate == "opaque" and isinstance(entry.policy, Recompute | None):
        return "Keep", "cannot be recomputed"
    return "Keep", "fits"

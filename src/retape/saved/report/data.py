"""The figures of a report, and their stored format."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, TypeVar

import msgspec

from retape._core.errors import UsageError

FORMAT_VERSION = 3
_ADDED = {"memory_limit": 2, "memory_timeline": 2, "residents": 3, "moves": 3}
F = TypeVar("F", bound="Figures")
Field = Literal["module", "producer", "tag", "action", "reason"]
Count = Annotated[int, msgspec.Meta(ge=0, le=sys.maxsize)]
Limit = Annotated[int, msgspec.Meta(ge=0)]  # a user's, which need not fit into 64 bits
Seconds = Annotated[float, msgspec.Meta(ge=0, le=sys.maxsize)]


@dataclass(frozen=True)
class Row:
    """The storages that share a module, producer, tag and fate. Each storage counts once."""

    module: str | None
    producer: str | None
    tag: str | None
    action: str
    """How they were kept: the name of a policy, such as "Recompute"."""
    reason: str
    """Why, such as "rule" or "cannot be recomputed"."""
    lossy: bool
    """Whether they come back changed."""
    count: Count
    """How many storages."""
    saved_bytes: Count
    """What plain autograd would hold. 0 for a tensor that is held only for rebuilding others."""
    held_bytes: Count
    """What the tape held when the forward pass ended."""
    cause: str | None = None
    """For a tensor that cannot be recomputed, what is at the origin of that, if not `producer`."""


@dataclass(frozen=True)
class Resident:
    """Where the tensors of one kind are."""

    kind: str
    """One of "weights", "gradients", "optimizer state" and "activations"."""
    near_bytes: Count
    """On the device."""
    far_bytes: Count
    """In far memory."""


@dataclass(frozen=True)
class Moves:
    """The traffic between a device and far memory, since the step began."""

    destination: str
    """What far memory is, such as "pinned host memory"."""
    out_bytes: Count
    """Left the device. On an accelerator, a tensor whose far copy is still good is not counted."""
    back_bytes: Count
    """Came back."""
    prefetched_bytes: Count
    """Of those, the bytes that were asked for ahead of their use."""


class Total(NamedTuple):
    saved_bytes: int
    held_bytes: int


@dataclass(frozen=True, repr=False)
class Figures:
    """The data of a report."""

    rows: tuple[Row, ...]
    """What was saved, and what became of it."""
    budget: Limit | None
    """The tape's budget in bytes."""
    peak_bytes: Count
    """The most that the tape held between operators, forward or backward."""
    forward_ops: Count
    """Operator calls in the block, not counting views."""
    replayed_ops: Count
    """Operator calls that were run again."""
    replayed_flops: Count
    """Of the replayed matrix products, convolutions and attention."""
    replay_seconds: Seconds
    """Host time spent restoring tensors. An accelerator may still have been working."""
    unmanaged: Mapping[str, Count]
    """Operators that ran under other saved-tensor hooks, and saves that no budget covers."""
    timeline: tuple[tuple[Count, bool], ...]
    """Bytes held, and whether backward was running, at up to 512 evenly spaced events."""
    memory_limit: Limit | None = None
    """What `peak=` came to, in bytes."""
    memory_timeline: tuple[tuple[Count, bool], ...] = ()
    """Under `peak=`, the same for all tensor memory on the device."""
    residents: tuple[Resident, ...] = ()
    """Under `peak=`: activations at the end of forward, and the rest at the end of the step."""
    moves: Moves | None = None
    """Under `peak=`, if anything has moved."""

    @property
    def memory_peak(self) -> int | None:
        """Under `peak=`, the most that all tensors on the device took."""
        return max((nbytes for nbytes, _ in self.memory_timeline), default=None)

    @property
    def saved_bytes(self) -> int:
        """What plain autograd would hold when the forward pass ended."""
        return sum(row.saved_bytes for row in self.rows)

    @property
    def held_bytes(self) -> int:
        """What the tape held at that time."""
        return sum(row.held_bytes for row in self.rows)

    @property
    def lossy(self) -> bool:
        """Whether any row is, so that gradients are approximate."""
        return any(row.lossy for row in self.rows)

    def by(self, field: Field) -> dict[str | None, Total]:
        """Return `(saved_bytes, held_bytes)` for each value of a field, most bytes saved first.

        Args:
            field: "module", "producer", "tag", "action" or "reason".
        """
        if field not in ("module", "producer", "tag", "action", "reason"):
            raise UsageError(f"Group by module, producer, tag, action or reason, not {field!r}.")
        totals: dict[str | None, Total] = {}
        for row in self.rows:
            key = getattr(row, field)
            saved, held = totals.get(key, (0, 0))
            totals[key] = Total(saved + row.saved_bytes, held + row.held_bytes)
        return dict(sorted(totals.items(), key=lambda item: item[1], reverse=True))

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-ready data, with the version of its format."""
        totals = {"saved_bytes": self.saved_bytes, "held_bytes": self.held_bytes}
        data = {"version": FORMAT_VERSION, **totals, **asdict(self)}
        return dict(json.loads(json.dumps(data)))

    @classmethod
    def from_dict(cls: type[F], data: Mapping[str, Any]) -> F:
        """Read what `to_dict` wrote, in this release or an earlier one. Refuse damaged data."""
        found = data.get("version") if isinstance(data, Mapping) else None
        if type(found) is not int or not 1 <= found <= FORMAT_VERSION:
            raise UsageError(
                f"This is not a report in a format up to {FORMAT_VERSION} (its version is "
                f"{found!r}). If a newer retape wrote it, upgrade."
            )
        try:
            report = msgspec.convert(dict(data), cls)
        except (msgspec.ValidationError, UnicodeError) as error:
            _refuse(str(error))
        # Later fields have defaults only for the sake of earlier formats.
        missing = [name for name, since in _ADDED.items() if found >= since and name not in data]
        missing += ["a row's cause" for row in data["rows"] if found > 1 and "cause" not in row]
        if missing:
            _refuse(f"{missing[0]} is missing")
        if max(report.budget or 0, report.memory_limit or 0) > sys.float_info.max:
            _refuse("its budget or memory_limit is out of range")
        for name in Total._fields:
            total, expected = data.get(name), getattr(report, name)
            if type(total) is not int or total != expected:
                what = f"{total!r:.40}" if name in data else "missing"
                _refuse(f"report.{name} is {what}, but its rows add up to {expected}")
        return report


def _refuse(problem: str) -> NoReturn:
    raise UsageError(f"The report is incomplete or damaged: {problem}.") from None

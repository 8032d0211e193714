"""What a tape saved, what it did with it, and why."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from retape._core.errors import UsageError

FORMAT_VERSION = 2
F = TypeVar("F", bound="Figures")
Field = Literal["module", "producer", "tag", "action", "reason"]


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
    count: int
    """How many storages."""
    saved_bytes: int
    """What plain autograd would hold. 0 for a tensor that is held only for rebuilding others."""
    held_bytes: int
    """What the tape held when the forward pass ended."""
    cause: str | None = None
    """For a tensor that cannot be recomputed, what is at the origin of that, if not `producer`."""


class Total(NamedTuple):
    saved_bytes: int
    held_bytes: int


@dataclass(frozen=True, repr=False)
class Figures:
    """The data of a report."""

    rows: tuple[Row, ...]
    """What was saved, and what became of it."""
    budget: int | None
    """The tape's budget in bytes."""
    peak_bytes: int
    """The most that the tape held between operators, forward or backward."""
    forward_ops: int
    """Operator calls in the block, not counting views."""
    replayed_ops: int
    """Operator calls that were run again."""
    replayed_flops: int
    """Of the replayed matrix products, convolutions and attention."""
    replay_seconds: float
    """Host time spent restoring tensors. An accelerator may still have been working."""
    unmanaged: Mapping[str, int]
    """Operators that ran under other saved-tensor hooks, and saves that no budget covers."""
    timeline: tuple[tuple[int, bool], ...]
    """Bytes held, and whether backward was running, at up to 512 evenly spaced events."""
    memory_limit: int | None = None
    """What `peak=` came to, in bytes."""
    memory_timeline: tuple[tuple[int, bool], ...] = ()
    """Under `peak=`, the same for all tensor memory on the device."""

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
            saved, held = totals.get(key := getattr(row, field), (0, 0))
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
        report: F = _read(cls, data, "report", _ADDED_IN_2 if found == 1 else ())
        for name in Total._fields:
            if type(total := data.get(name)) is not int or total != getattr(report, name):
                what = f"{total!r:.40}" if name in data else "missing"
                raise UsageError(
                    f"The report is incomplete or damaged: report.{name} is {what}, but its rows "
                    f"add up to {getattr(report, name)}."
                )
        return report


_ADDED_IN_2 = ("cause", "memory_limit", "memory_timeline")


def _read(kind: Any, value: Any, where: str, optional: tuple[str, ...]) -> Any:
    """Return JSON data as the type `kind`, or say where it does not fit."""
    origin, parts = get_origin(kind), get_args(kind)
    if is_dataclass(kind) and isinstance(value, Mapping):
        hints = get_type_hints(kind)
        names = [field.name for field in fields(kind) if field.name not in optional]
        found = {n: _read(hints[n], value.get(n, ...), f"{where}.{n}", optional) for n in names}
        return kind(**found)  # type: ignore[operator]
    if origin is tuple and isinstance(value, list | tuple):
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        if len(kinds) == len(value):
            items = enumerate(zip(kinds, value, strict=True))
            return tuple(_read(k, item, f"{where}[{i}]", optional) for i, (k, item) in items)
    elif origin is Mapping and isinstance(value, Mapping):
        return {
            _read(str, k, where, ()): _read(int, n, f"{where}[{k!r}]", ()) for k, n in value.items()
        }
    else:
        allowed = parts if origin is UnionType else (int, float) if kind is float else (kind,)
        if type(value) in allowed and (not isinstance(value, int | float) or 0 <= value < 2**80):
            return value
    what = "missing" if value is ... else f"{value!r:.40}"
    raise UsageError(f"The report is incomplete or damaged: {where} is {what}.")

"""What a tape saved, what it did with it, and why."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from retape._core.errors import UsageError

if TYPE_CHECKING:
    from retape.saved.tally import Tally

FORMAT_VERSION = 1
Field = Literal["module", "producer", "tag", "action", "reason"]


@dataclass(frozen=True)
class Row:
    """The storages that share a module, producer, tag and fate. Each storage counts once."""

    module: str | None
    producer: str | None
    tag: str | None
    action: str
    reason: str
    lossy: bool
    count: int
    saved_bytes: int
    """What plain autograd would hold. 0 for a tensor that is held only for rebuilding others."""
    held_bytes: int
    """What the tape held when the forward pass ended."""


class Total(NamedTuple):
    saved_bytes: int
    held_bytes: int


@dataclass(frozen=True, repr=False)
class Report:
    """One block of a `Tape`. Printing it gives tables; `to_dict` gives plain data."""

    rows: tuple[Row, ...]
    budget: int | None
    peak_bytes: int
    """The most that the tape held between operators, forward or backward."""
    forward_ops: int
    replayed_ops: int
    replayed_flops: int
    replay_seconds: float
    """Host time spent restoring tensors. An accelerator may still have been working."""
    unmanaged: Mapping[str, int]
    """Operators that ran under other saved-tensor hooks, and saves that no budget covers."""
    timeline: tuple[tuple[int, bool], ...]
    """Bytes held, and whether backward was running, at evenly spaced events."""

    @property
    def saved_bytes(self) -> int:
        return sum(row.saved_bytes for row in self.rows)

    @property
    def held_bytes(self) -> int:
        return sum(row.held_bytes for row in self.rows)

    @property
    def lossy(self) -> bool:
        return any(row.lossy for row in self.rows)

    def by(self, field: Field) -> dict[str | None, Total]:
        """Add up the rows by one field, most bytes saved first."""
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
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """Read what `to_dict` wrote, in this release or an earlier one."""
        found = data.get("version") if isinstance(data, Mapping) else None
        if found != FORMAT_VERSION:
            raise UsageError(
                f"This is not a report in format {FORMAT_VERSION} (its version is {found!r}). "
                "If a newer retape wrote it, upgrade."
            )
        try:
            values = {field.name: data[field.name] for field in fields(cls)}
            values["rows"] = tuple(Row(**row) for row in values["rows"])
            values["timeline"] = tuple((held, back) for held, back in values["timeline"])
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"The report is incomplete or damaged: {error!r}.") from error
        return cls(**values)

    def to_html(self) -> str:
        """Return one self-contained page, with a treemap and a timeline."""
        from retape.saved.views import page

        return page.render(self)

    def _repr_html_(self) -> str:
        from retape.saved.views import page

        return page.render_frame(self)

    def __rich__(self) -> Any:
        from retape.saved.views import terminal

        return terminal.render(self)

    def __str__(self) -> str:
        from retape.saved.views import terminal

        return terminal.as_text(self)

    def __repr__(self) -> str:
        return f"<Report: {self.saved_bytes} bytes saved, {self.held_bytes} held>"


def build_report(tally: Tally) -> Report:
    return Report(
        rows=tuple(Row(*key, *totals) for key, totals in tally.totals().items()),
        budget=tally.budget,
        peak_bytes=tally.peak,
        forward_ops=tally.forward_ops,
        replayed_ops=tally.replays,
        replayed_flops=tally.replay_flops,
        replay_seconds=tally.replay_seconds,
        unmanaged=dict(tally.foreign),
        timeline=tuple(tally.timeline),
    )

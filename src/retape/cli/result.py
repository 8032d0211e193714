"""What a profile measured, and its JSON."""

import statistics
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from retape.cli.measure import Workload
from retape.saved import Report

FORMAT_VERSION = 2


@dataclass(eq=False)
class Run:
    """One way to take the step. Plain PyTorch and checkpointing have no `budget` or `limit`."""

    budget: int | None = None
    limit: int | None = None
    """What `peak=` came to, in bytes."""
    peak_bytes: int = 0
    """How far the step raised memory."""
    times: list[float] = field(default_factory=list)
    identical: bool | None = None
    report: Report | None = None
    error: str | None = None
    minimum: int | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.times) if self.times else None


@dataclass(frozen=True)
class Result:
    workload: Workload
    spill: str | None
    recorder: str
    saved: Report
    fixed: dict[str, int]
    """The memory that is there before a step, by kind."""
    plain: Run
    checkpointing: Run
    blocks: int
    """How many blocks were checkpointed."""
    peaks: list[Run]
    budgets: list[Run]
    asked_peaks: bool
    """Whether the limits of `peaks` are the user's."""

    @property
    def repeatable(self) -> bool:
        """Whether plain PyTorch gave the same gradients twice."""
        return bool(self.plain.identical)

    @property
    def taped(self) -> list[Run]:
        return [run for run in (*self.peaks, *self.budgets) if run.error is None]

    def total(self, run: Run) -> int:
        """Return all tensor memory at the peak of `run`."""
        return sum(self.fixed.values()) + run.peak_bytes

    def fits(self, run: Run) -> bool:
        return run.limit is None or self.total(run) <= run.limit

    def relative_time(self, run: Run) -> float:
        """Compare each step with the plain one beside it, which cancels a drift in speed."""
        return statistics.median(a / b for a, b in zip(run.times, self.plain.times, strict=True))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "model": self.workload.name,
            "batch": self.workload.batch,
            "device": str(self.workload.device),
            "torch": version("torch"),
            "spill": self.spill,
            "recorder": self.recorder,
            "fixed_bytes": self.fixed,
            "saved": self.saved.to_dict(),
            "runs": [self._describe(run) for run in (self.plain, *self.budgets)],
            "checkpointing": self._describe(self.checkpointing),
            "peaks": [self._describe(run) for run in self.peaks],
        }

    def _describe(self, run: Run) -> dict[str, Any]:
        ran = run.error is None
        return {
            "budget": run.budget,
            "limit": run.limit,
            "peak_bytes": run.peak_bytes if ran else None,
            "total_bytes": self.total(run) if ran else None,
            "seconds": run.seconds,
            "relative_time": self.relative_time(run) if ran and self.plain.times else None,
            "identical": run.identical,
            "error": run.error,
            "warnings": run.warnings,
            "report": run.report and run.report.to_dict(),
        }

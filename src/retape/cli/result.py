"""What a profile found, and its JSON."""

import statistics
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

from retape.cli.dry import Step
from retape.cli.timing import Ratio, ratio
from retape.cli.workloads import Job, Shape
from retape.saved import Report

FORMAT_VERSION = 3
CARD_SHARE = 0.9
"""Of a card, what tensors can use. Its context and fragmentation take the rest."""
OUT_OF_MEMORY = "out of memory"


@dataclass(eq=False)
class Run:
    """One way to take the step. Plain PyTorch and checkpointing have no `budget` or `limit`."""

    budget: int | None = None
    limit: int | None = None
    """What `peak=` came to, in bytes."""
    peak_bytes: int = 0
    """How far the step rose above the weights, gradients and state. Moves can make it negative."""
    times: list[float] = field(default_factory=list)
    identical: bool | None = None
    report: Report | None = None
    error: str | None = None
    minimum: int | None = None
    warnings: list[str] = field(default_factory=list)
    dry: Step | None = None

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.times) if self.times else None

    @property
    def far_bytes(self) -> int:
        return sum(resident.far_bytes for resident in self.report.residents) if self.report else 0

    @property
    def moved_bytes(self) -> int:
        moves = self.report.moves if self.report else None
        return moves.out_bytes + moves.back_bytes if moves else 0


class Cost(NamedTuple):
    """What the tape does at its largest size, by a dry run."""

    shape: Shape
    replayed_share: float
    """Of plain PyTorch's arithmetic."""
    moved_bytes: int
    far_bytes: int
    time: Ratio


@dataclass
class Reach:
    """What fits within a limit, by dry runs."""

    limit: int
    shape: Shape
    """While one of its two sizes grows, the other stays."""
    longest: int | None
    """No longer length was tried."""
    largest: dict[str, Shape] = field(default_factory=dict)
    """For "plain", "checkpointing" and "tape". 0 means that nothing fits."""
    cost: Cost | None = None


@dataclass
class Result:
    job: Job
    batch: str
    device: str
    """A torch device, or "card" for a dry run that stands in for any."""
    limit: int | None
    """The memory that the answer is about: the first `--peak`, or what is free."""
    spill: str | None
    has_engine: bool
    saved: Report
    fixed: dict[str, int]
    """The memory that is there before a step, by kind."""
    plain: Run
    checkpointing: Run
    blocks: int
    """How many blocks were checkpointed."""
    peaks: list[Run]
    budgets: list[Run]
    dtype: str = ""
    """That of most of the weights."""
    card: int | None = None
    """The size of the card that a dry run stands in for. `limit` is the part for tensors."""
    assumptions: str | None = None
    """The machine that estimated times are for."""
    reach: Reach | None = None
    forecast: "Result | None" = None
    """The dry run that came before the measurements."""
    small_batch: tuple[str, bool] | None = None
    """Where plain PyTorch does not fit: a batch that does, and whether the gradients were equal."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_dry(self) -> bool:
        return self.plain.dry is not None

    @property
    def taped(self) -> list[Run]:
        return [run for run in (*self.peaks, *self.budgets) if run.error is None]

    @property
    def has_other_gradients(self) -> bool:
        """Whether a tape changed them, where plain PyTorch repeats its own."""
        if self.small_batch is not None:
            return not self.small_batch[1]
        return bool(self.plain.identical) and not all(run.identical for run in self.taped)

    def total(self, run: Run) -> int:
        """Return all tensor memory at the peak of `run`."""
        return sum(self.fixed.values()) + run.peak_bytes

    def fits(self, run: Run, limit: int | None) -> bool:
        return run.error is None and (limit is None or self.total(run) <= limit)

    def time(self, run: Run, baseline: Run) -> Ratio | None:
        """Return the measured ratio, or in a dry run the estimated one."""
        if run.dry is not None and baseline.dry is not None:
            return run.dry.estimate_time(baseline.dry)
        return ratio(run.times, baseline.times) if run.times and baseline.times else None

    def replayed_flops(self, run: Run) -> int | None:
        if run.dry is not None and self.plain.dry is not None:
            return run.dry.flops - self.plain.dry.flops
        return run.report.replayed_flops if run.report else None

    def to_dict(self) -> dict[str, Any]:
        job, small = self.job, self.small_batch
        return {
            "version": FORMAT_VERSION,
            "model": job.name,
            "batch": self.batch,
            "device": self.device,
            "torch": version("torch"),
            "spill": self.spill,
            "dtype": job.dtype,
            "lora": job.lora,
            "four_bit": job.four_bit,
            "optimizer": job.optimizer,
            "dry_run": self.is_dry,
            "recorder": "native" if self.has_engine else "python",
            "limit": self.limit,
            "fixed_bytes": self.fixed,
            "saved": self.saved.to_dict(),
            "runs": [self._describe(run) for run in (self.plain, *self.budgets)],
            "checkpointing": self._describe(self.checkpointing),
            "peaks": [self._describe(run) for run in self.peaks],
            "largest": self.reach and {k: v._asdict() for k, v in self.reach.largest.items()},
            "small_batch": small and {"batch": small[0], "identical": small[1]},
            "assumptions": self.assumptions,
        }

    def _describe(self, run: Run) -> dict[str, Any]:
        has_run, time = run.error is None, self.time(run, self.plain)
        interval = [time.low, time.high] if time and time.is_bounded else None
        return {
            "budget": run.budget,
            "limit": run.limit,
            "peak_bytes": run.peak_bytes if has_run else None,
            "total_bytes": self.total(run) if has_run else None,
            "seconds": run.seconds,
            "relative_time": time.middle if time and not self.is_dry else None,
            "time_interval": None if self.is_dry else interval,
            "estimated_time": interval if self.is_dry else None,
            "replayed_flops": self.replayed_flops(run),
            "moved_bytes": run.moved_bytes,
            "identical": run.identical,
            "error": run.error,
            "warnings": run.warnings,
            "report": run.report and run.report.to_dict(),
        }

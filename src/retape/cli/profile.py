"""Plain PyTorch and several budgets, side by side on one workload."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Literal

from retape._core.errors import UsageError
from retape.cli.measure import Workload, peak_bytes, seconds
from retape.saved import BudgetError, Report, Tape

FORMAT_VERSION = 1


@dataclass
class Run:
    """One budget, or plain PyTorch if `budget` is None."""

    budget: int | None
    peak_bytes: int | None = None
    times: list[float] = field(default_factory=list)
    identical: bool | None = None
    report: Report | None = None
    error: str | None = None
    minimum: int | None = None

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.times) if self.times else None


@dataclass(frozen=True)
class Result:
    workload: Workload
    spill: str | None
    saved: Report
    runs: list[Run]
    repeatable: bool
    """Whether plain PyTorch gave the same gradients twice."""

    @property
    def budgeted(self) -> list[Run]:
        return [run for run in self.runs[1:] if run.error is None]

    def relative_time(self, run: Run) -> float | None:
        ratios = [a / b for a, b in zip(run.times, self.runs[0].times, strict=False)]
        return statistics.median(ratios) if ratios else None

    def to_dict(self) -> dict[str, Any]:
        runs = [
            {
                "budget": run.budget,
                "peak_bytes": run.peak_bytes,
                "seconds": run.seconds,
                "relative_time": self.relative_time(run),
                "identical": run.identical,
                "error": run.error,
                "report": run.report and run.report.to_dict(),
            }
            for run in self.runs
        ]
        return {
            "version": FORMAT_VERSION,
            "model": self.workload.name,
            "batch": self.workload.batch,
            "device": str(self.workload.device),
            "torch": version("torch"),
            "spill": self.spill,
            "saved": self.saved.to_dict(),
            "runs": runs,
        }


def run(
    workload: Workload,
    budgets: Sequence[int | float],
    spill: Literal["cpu", "disk"] | None,
    steps: int,
    advance: Callable[[str, int], None],
) -> Result:
    """Measure each budget: an int is bytes, and a float is a share of what the step saves."""
    total = 3 + (1 + len(budgets)) * (1 + steps)
    # The first step is no reference. It initializes lazy modules, and it assigns the gradients that
    # later steps add to zeros, which turns -0.0 into 0.0.
    for _ in range(2):
        advance("warming up", total)
        workload.step()
    expected = [gradient.clone() for gradient in workload.gradients()]
    if not expected:
        raise UsageError(f"No parameter of {workload.name} got a gradient. Is it frozen?")
    advance("finding what is saved", total)
    survey = Tape(model=workload.model)
    workload.step(survey)
    saved = survey.report()

    sizes = [int(b * saved.saved_bytes) if isinstance(b, float) else b for b in budgets]
    runs = [Run(None), *map(Run, sizes)]
    contenders = []
    for entry in runs:
        advance("measuring memory", total)
        tape = None
        if entry.budget is not None:
            tape = Tape(budget=entry.budget, model=workload.model, spill=spill)
        step = functools.partial(workload.step, tape)
        try:
            entry.peak_bytes = peak_bytes(step, workload.device)
        except BudgetError as error:
            entry.error, entry.minimum = str(error), error.minimum
            continue
        entry.identical = workload.has_gradients(expected)
        entry.report = None if tape is None else tape.report()
        contenders.append((entry, step))
    for _ in range(steps if len(contenders) > 1 else 1):
        for entry, step in contenders:
            advance("timing", total)
            entry.times.append(seconds(step, workload.device))
    return Result(workload, spill, saved, runs, bool(runs[0].identical))

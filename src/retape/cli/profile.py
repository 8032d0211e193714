"""Plain PyTorch, checkpointing and several tapes, side by side on one workload."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch

from retape._core.errors import RetapeWarning, UsageError
from retape.cli import checkpointing
from retape.cli.measure import Workload, fixed_bytes, seconds, step_peak
from retape.cli.result import Result, Run
from retape.saved import BudgetError, Report, Tape
from retape.saved.backends import has_engine

_OUT_OF_MEMORY = "out of memory"


def run(
    workload: Workload,
    budgets: Sequence[int | float],
    peaks: Sequence[int | str] | None,
    spill: Literal["cpu", "disk"] | None,
    steps: int,
    advance: Callable[[str, int], None],
) -> Result:
    """Measure each setting.

    Args:
        budgets: An int is bytes, and a float is a share of what the step saves.
        peaks: As `Tape` takes them. None is checkpointing's peak, or else half of the step's.
    """
    count = 1 if peaks is None else len(peaks)
    total = 3 + count + (2 + count + len(budgets)) * (1 + steps)
    model = workload.model

    def announce(activity: str) -> None:
        advance(activity, total)

    bench, saved, fits = _survey(workload, announce)
    fixed, blocks = fixed_bytes(workload), checkpointing.blocks_of(model)
    plain = bench.measure(Run(), workload.step) if fits else Run(error=_OUT_OF_MEMORY)
    baseline = bench.checkpointed(blocks)
    rise = plain.peak_bytes // 2 if baseline.error else min(baseline.peak_bytes, plain.peak_bytes)
    limits = peaks
    if limits is None:
        limits = [f"{sum(fixed.values()) + rise}B" if fits else "auto"]
    # Moved weights would slow the other contenders too, since all share one model.
    moves = spill or (False if fits else None)
    sizes = [int(b * saved.saved_bytes) if isinstance(b, float) else b for b in budgets]
    result = Result(
        workload,
        spill,
        recorder="native" if has_engine() else "python",
        saved=saved,
        fixed=fixed,
        plain=plain,
        checkpointing=baseline,
        blocks=len(blocks),
        # A tape corrects its estimates after its first step, and either step may be the higher.
        peaks=[bench.taped(Tape(peak=peak, model=model, spill=moves), 2) for peak in limits],
        budgets=[bench.taped(Tape(budget=size, model=model, spill=spill), 1) for size in sizes],
        asked_peaks=bool(peaks),
    )
    bench.time(steps)
    return result


def _survey(workload: Workload, announce: Callable[[str], None]) -> tuple["_Bench", Report, bool]:
    """Return the bench, what a step saves, and whether plain PyTorch has room for that."""

    def attempt(peak: str | None) -> tuple[_Bench, Report, bool]:
        # The first step is no reference. It initializes lazy modules, and it assigns the gradients
        # that later steps add to zeros, which turns -0.0 into 0.0.
        tape = Tape(peak=peak, model=workload.model)
        for _ in range(2):
            announce("warming up")
            workload.step(tape if peak else None)
        bench = _Bench(workload, announce)
        announce("finding what is saved")
        workload.step(tape)
        return bench, tape.report(), peak is None

    try:
        return attempt(None)
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
    return attempt("auto")


def _is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


class _Bench:
    """Measures memory for each contender as it comes, and at the end times them all in turns."""

    def __init__(self, workload: Workload, announce: Callable[[str], None]) -> None:
        self._workload, self._announce = workload, announce
        self._contenders: list[tuple[Run, Callable[[], None]]] = []
        # On the host, where an accelerator's peak does not count them.
        self._expected = [gradient.to("cpu", copy=True) for gradient in workload.gradients()]
        if not self._expected:
            raise UsageError(f"No parameter of {workload.name} got a gradient. Is it frozen?")

    def measure(self, run: Run, step: Callable[[], None], repeats: int = 1) -> Run:
        for _ in range(repeats):
            self._announce("measuring memory")
            with _noting_warnings(run):
                run.peak_bytes = max(run.peak_bytes, step_peak(self._workload, step))
            same = self._workload.has_gradients(self._expected)
            run.identical = same and run.identical is not False
        self._contenders.append((run, step))
        return run

    def checkpointed(self, blocks: list[torch.nn.Module]) -> Run:
        if not blocks:
            return Run(error="the model has no list of repeated blocks")
        try:
            return self.measure(Run(), lambda: self._workload.step(checkpointing.applied(blocks)))
        except Exception as error:  # such as a block with state, which cannot run twice
            first_line = str(error).strip().partition("\n")[0].rstrip(".")
            return Run(error=f"it failed with {type(error).__name__}: {first_line}")

    def taped(self, tape: Tape, repeats: int) -> Run:
        run = Run(budget=tape.budget)
        try:
            self.measure(run, functools.partial(self._workload.step, tape), repeats)
        except BudgetError as error:
            run.error, run.minimum = str(error), error.minimum
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            run.error, run.limit = _OUT_OF_MEMORY, tape.report().memory_limit
        else:
            run.report = tape.report()
            run.limit = run.report.memory_limit
        return run

    def time(self, steps: int) -> None:
        for _ in range(steps):
            for run, step in self._contenders:
                self._announce("timing")
                with _noting_warnings(run):
                    run.times.append(seconds(step, self._workload.device))


@contextmanager
def _noting_warnings(run: Run) -> Iterator[None]:
    """A tape's warnings are findings about one setting. The model's showed during the warm-up."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RetapeWarning)
        yield
    run.warnings += [str(w.message) for w in caught if issubclass(w.category, RetapeWarning)]

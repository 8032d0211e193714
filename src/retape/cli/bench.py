"""Taking the step of one workload in several ways, for real or in a dry run."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from retape._core.errors import RetapeWarning, UsageError
from retape.cli import checkpointing, timing
from retape.cli.dry import DryMeter
from retape.cli.measure import Workload, bring_back, is_out_of_memory, step_peak
from retape.cli.result import OUT_OF_MEMORY, Run
from retape.saved import BudgetError, Report, Tape

Announce = Callable[[str], None]


class Bench:
    """Measures memory for each contender as it comes, and at the end times them all in turns.

    Plain PyTorch and checkpointing come first, while no tape has moved anything.
    """

    def __init__(self, workload: Workload, announce: Announce, meter: DryMeter | None = None):
        self._workload, self._announce, self._meter = workload, announce, meter
        self._steps: dict[Run, Callable[[], None]] = {}
        self._expected: list[torch.Tensor] | None = None
        self._is_warm = False
        self.draws = False
        """Whether a dry run records the memory of each kind through its steps."""

    def plain(self) -> Run:
        run = Run()
        with _noting_failure(run):
            self._warm_up(self._workload.step)
            if self._meter is None:
                # The first step is no reference. It assigns the gradients that later steps add to
                # zeros, which turns -0.0 into 0.0.
                self._workload.step()
                # On the host, where an accelerator's peak does not count them.
                self._expected = [g.to("cpu", copy=True) for g in self._workload.gradients()]
            self._measure(run, self._workload.step, "plain PyTorch")
        return run

    def checkpointed(self, blocks: list[torch.nn.Module]) -> Run:
        if not blocks:
            return Run(error="the model has no list of repeated blocks")

        def step() -> None:
            self._workload.step(checkpointing.applied(blocks))

        run = Run()
        try:
            with _noting_failure(run):
                self._warm_up(step)
                self._measure(run, step, "checkpointing")
        except Exception as error:  # such as a block with state, which cannot run twice
            first_line = str(error).strip().partition("\n")[0].rstrip(".")
            run.error = f"it failed with {type(error).__name__}: {first_line}"
        return run

    def survey(self, tape: Tape) -> None:
        """Take one step, for the sake of the tape's report."""
        self._announce("finding what is saved")
        with _noting_warnings(Run()):
            self._warm_up(functools.partial(self._workload.step, tape))
            self._workload.step(tape)

    def taped(self, tape: Tape) -> Run:
        run = Run(budget=tape.budget)
        step = functools.partial(self._workload.step, tape)
        with _noting_failure(run), _noting_warnings(run):
            if tape.budget is None:
                self._announce("letting the tape learn the step")
                step()
            self._measure(run, step, "the tape")
            run.report = tape.report() if self._meter is None else _as_dry(tape.report())
        run.limit = tape.report().memory_limit
        return run

    def _warm_up(self, step: Callable[[], None]) -> None:
        """The first step makes the gradients, the optimizer's state and any lazy module."""
        if self._is_warm:
            return
        self._announce("warming up")
        step()
        self._is_warm = True
        if all(weight.grad is None for weight in self._workload.model.parameters()):
            raise UsageError(f"No parameter of {self._workload.name} got a gradient. Is it frozen?")

    def _measure(self, run: Run, step: Callable[[], None], name: str) -> None:
        self._announce(f"measuring {name}")
        if self._meter is not None:
            run.dry = self._meter.measure(self._workload, step, self.draws)
            run.peak_bytes = run.dry.peak_bytes
            return
        run.peak_bytes = step_peak(self._workload, step)
        if self._expected is not None:
            run.identical = self._workload.has_gradients(self._expected)
        self._steps[run] = step

    def time(self, rounds: int) -> None:
        """A tape that moves tensors is timed in its second step, and then they come back."""
        moving = {run for run in self._steps if run.report and run.report.moves}
        has_baseline = any(run.report is None for run in self._steps)
        has_moved, count = bool(moving), 0

        def prepare(run: Run) -> None:
            nonlocal has_moved, count
            self._announce(f"timing, round {count // len(self._steps) + 1} of {rounds}")
            count += 1
            if run in moving and len(self._steps) > 1:
                self._steps[run]()
            elif has_moved and has_baseline:
                bring_back(self._workload)
            has_moved = run in moving

        with _noting_warnings(Run()):  # each has been noted already
            times = timing.interleave(self._steps, rounds, warmup=0, prepare=prepare)
        for run in self._steps:
            run.times = times[run]


def _as_dry(report: Report) -> Report:
    """A dry run writes no file, and its replays take no real time."""
    moves = report.moves and dataclasses.replace(report.moves, destination="far memory")
    return dataclasses.replace(report, moves=moves, replay_seconds=0.0)


@contextmanager
def _noting_failure(run: Run) -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        run.error, run.minimum = str(error), error.minimum
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        run.error = OUT_OF_MEMORY


@contextmanager
def _noting_warnings(run: Run) -> Iterator[None]:
    """A tape's warnings are findings about one setting. The model's showed during the warm-up."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RetapeWarning)
        yield
    run.warnings += [str(w.message) for w in caught if issubclass(w.category, RetapeWarning)]

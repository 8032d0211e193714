"""The largest batch and the longest length that fit within a limit, by dry runs."""

import functools
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from retape._core.errors import RetapeWarning
from retape.cli import checkpointing, search
from retape.cli.bench import Announce
from retape.cli.dry import DryMeter, Step
from retape.cli.measure import Workload, fixed_bytes
from retape.cli.result import Cost, Reach, Run
from retape.cli.workloads import Shape, Source
from retape.saved import Tape

_TOKENS = 64
"""Lengths are tried in multiples of this."""
_LONGEST = 2**20
_MOST_SECONDS = 120


class Prober:
    def __init__(self, source: Source, meter: DryMeter, limit: int, announce: Announce) -> None:
        self._source, self._meter, self._announce = source, meter, announce
        longest = max(source.longest or _LONGEST, source.shape.seq_len or 0)
        self._deadline = time.monotonic() + _MOST_SECONDS
        self.reach = Reach(limit, source.shape, longest)

    def baseline(self, name: str, fixed: int, total: int) -> None:
        """Search for "plain" or "checkpointing", which takes `total` at the job's own shape."""

        def peak_at(shape: Shape) -> int:
            workload = self._workload(name, shape)
            blocks = [] if name == "plain" else checkpointing.blocks_of(workload.model)
            return self._measure(workload, checkpointing.applied(blocks))[0]

        self.reach.largest[name] = self._largest(peak_at, fixed, total)

    def tape(self, total: int, step: Step) -> None:
        """Search for the tape, which takes `total` in `step` at the job's own shape."""
        reach = self.reach

        def need(total: int, step: Step) -> int:
            """A tape fills any limit that it meets, so its largest call shows the room left."""
            if total > reach.limit:
                return total
            # Views and writes in place are counted too high, and then the call shows nothing.
            return step.largest_call if step.largest_call < reach.limit else reach.limit // 2

        def need_at(shape: Shape) -> int:
            workload = self._workload("tape", shape)
            return need(*self._measure(workload, self._new_tape(workload)))

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RetapeWarning)
            found = reach.largest["tape"] = self._largest(need_at, 0, need(total, step))
            if found.batch_size:
                reach.cost = self._cost(reach.shape._replace(batch_size=found.batch_size))
            elif found.seq_len:
                reach.cost = self._cost(reach.shape._replace(seq_len=found.seq_len))

    def _largest(self, peak_at: Callable[[Shape], int], fixed: int, total: int) -> Shape:
        shape, limit = self.reach.shape, self.reach.limit
        if fixed > limit:
            return Shape(shape.batch_size and 0, shape.seq_len and 0)

        def along(axis: str, unit: int, most: int | None) -> int | None:
            size = getattr(shape, axis)
            if size is None:
                return None
            unit = unit if size % unit == 0 else 1

            def peak_of(units: int) -> int:
                return peak_at(shape._replace(**{axis: units * unit}))

            known = {0: fixed, size // unit: total}
            return unit * search.largest(peak_of, known, limit, most and most // unit)

        return Shape(along("batch_size", 1, None), along("seq_len", _TOKENS, self.reach.longest))

    def _workload(self, name: str, shape: Shape) -> Workload:
        """Return a workload whose gradients and state exist."""
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"the search was stopped after {_MOST_SECONDS} s")
        self._announce(f"trying {name} at {' x '.join(str(size) for size in shape if size)}")
        workload = self._source.workload(shape)
        if all(weight.grad is None for weight in workload.model.parameters()):
            workload.step()
        return workload

    def _new_tape(self, workload: Workload) -> Tape:
        tape = Tape(peak=f"{self.reach.limit}B", model=workload.model)
        with tape:
            pass  # which moves out what does not fit, as an earlier step would have
        return tape

    def _measure(self, workload: Workload, around: AbstractContextManager[Any]) -> tuple[int, Step]:
        step = self._meter.measure(workload, functools.partial(workload.step, around))
        return sum(fixed_bytes(workload).values()) + step.peak_bytes, step

    def _cost(self, shape: Shape) -> Cost:
        workload = self._workload("the tape's largest size", shape)
        plain = self._meter.measure(workload, workload.step)
        tape = self._new_tape(workload)
        workload.step(tape)
        _, step = self._measure(workload, tape)
        far = Run(report=tape.report()).far_bytes
        share = step.flops / plain.flops - 1 if plain.flops else 0.0
        return Cost(shape, share, step.moved_bytes, far, step.estimate_time(plain))

"""Dry runs: real steps, under the real tape, on tensors that have sizes and no data."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn import functional as F

from retape._torch.dry import SkipLargeKernels, Work
from retape._torch.modes import backward_id
from retape.cli.measure import Workload, far_bytes, fixed_bytes
from retape.cli.timing import Ratio
from retape.saved.memory.checksum import Checker
from retape.saved.memory.meters import lasting_storages
from retape.saved.plan import costs
from retape.saved.store import engine
from retape.saved.trace import Op

_SAMPLES = 160
_CARD_BYTES_A_SECOND = 1e12
"""The planner's costs are in bytes of memory traffic. This only puts them into words."""


class Sample(NamedTuple):
    """The fullest moment of a stretch of calls."""

    phase: str
    near: dict[str, int]
    """The bytes on the device, by kind."""


@dataclass
class Step:
    """What one dry step took."""

    peak_bytes: int = 0
    """How far it rose above the weights, gradients and state."""
    calls: int = 0
    largest_call: int = 0
    """The bytes of its arguments and results. Calls on lists do not count, as they can be split."""
    flops: int = 0
    cost: float = 0.0
    moved_bytes: int = 0
    timeline: list[Sample] = field(default_factory=list)

    def estimate_time(self, plain: "Step") -> Ratio:
        """Return the time over plain's, from transfers that all hide to those that none do."""
        transfers = self.moved_bytes * costs.machine("cpu").transfer / 2
        low, high = max(self.cost, transfers) / plain.cost, (self.cost + transfers) / plain.cost
        return Ratio((low + high) / 2, low, high)


def assumptions() -> str:
    """Describe the machine that an estimate is for."""
    machine = costs.machine("cpu")
    if machine is not costs.ACCELERATOR:
        return (
            f"a CPU that does {machine.flops_per_byte:g} FLOP while it reads a byte, and moves "
            f"one to or from a file {machine.transfer / 2:g} times as slowly"
        )
    teraflops = machine.flops_per_byte * _CARD_BYTES_A_SECOND / 1e12
    return (
        f"a card with {teraflops * machine.half_speedup:g} TFLOP/s in 16 bits and {teraflops:g} in "
        f"32, {_CARD_BYTES_A_SECOND / 1e12:g} TB/s of memory, and "
        f"{2 * _CARD_BYTES_A_SECOND / machine.transfer / 1e9:.0f} GB/s to the host"
    )


class DryMeter:
    """Measures the steps of one dry run."""

    def __init__(self) -> None:
        self._counter = engine().new_host_counter()
        self._step = Step()
        self._sample: Callable[[], None] | None = None

    def after_call(self, work: Work) -> None:
        step = self._step
        step.calls += 1
        if not work.name.startswith(("aten._foreach", "aten._fused")):
            step.largest_call = max(step.largest_call, work.read + work.written)
        step.flops += work.flops
        step.cost += costs.cost(
            Op(work.name, (), work.flops, work.read, work.written, itemsize=work.itemsize)
        )
        if self._sample is not None:
            self._sample()

    def measure(self, workload: Workload, run: Callable[[], object], draw: bool = False) -> Step:
        """Measure `run`, which takes a step. With `draw`, it must be like the step before it."""
        stride = self._step.calls // _SAMPLES + 1
        self._step = step = Step()
        fixed = sum(fixed_bytes(workload).values())
        # The counter's level when all of the fixed tensors, and no others, are on the device.
        base = self._counter.read()[0] + far_bytes(workload)
        traffic = sum(engine().traffic(workload.device)[:2])
        highs = []

        def sample(is_last: bool = False) -> None:
            if is_last or step.calls % stride == 0:
                highs.append(self._counter.read()[1])
                step.timeline.append(_sample(workload, fixed + highs[-1] - base, step.timeline))

        self._sample = sample if draw else None
        try:
            run()
        finally:
            self._sample = None
        if draw:
            sample(is_last=True)  # an optimizer's step may be just a few calls
        step.peak_bytes = max([*highs, self._counter.read()[1]]) - base
        step.moved_bytes = sum(engine().traffic(workload.device)[:2]) - traffic
        self._step = Step(calls=step.calls)
        return step


def _sample(workload: Workload, total: int, earlier: list[Sample]) -> Sample:
    near = {
        kind: sum(storage.nbytes() - engine().far_bytes(storage) for storage in storages)
        for kind, storages in lasting_storages(workload.model, workload.device).items()
    }
    near["activations"] = max(total - sum(near.values()), 0)
    if backward_id() != -1:
        return Sample("backward", near)
    return Sample("optimizer" if earlier and earlier[-1].phase != "forward" else "forward", near)


@contextmanager
def dry_run(as_card: bool) -> Iterator[DryMeter]:
    """Tensors that are made inside have no data, so none of them may be used afterwards."""
    gc.collect()  # a tape counts the state of every optimizer that is alive
    meter = DryMeter()
    with ExitStack() as stack:
        engine().set_dry_run(True)
        stack.callback(engine().set_dry_run, False)
        stack.enter_context(SkipLargeKernels(meter.after_call))
        # The tape's checks would compare values that were never computed.
        stack.enter_context(mock.patch.object(Checker, "check", lambda *_: None))
        if as_card:
            stack.enter_context(costs.cpu_as_accelerator())
            stack.enter_context(_saving_what_a_card_saves())
        yield meter


@contextmanager
def _saving_what_a_card_saves() -> Iterator[None]:
    """On a card, dropout saves a byte an element, and attention with dropout saves no scores."""
    cpu_attention, cpu_dropout = F.scaled_dot_product_attention, F.dropout

    def attention(
        query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        kwargs.pop("dropout_p", None)
        return cpu_attention(query, key, value, attn_mask, 0.0, *args[1:], **kwargs)

    def dropout(
        input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> torch.Tensor:
        if training and 0 < p < 1 and not inplace:
            return torch.native_dropout(input, p, True)[0]
        return cpu_dropout(input, p, training, inplace)

    with mock.patch.multiple(F, scaled_dot_product_attention=attention, dropout=dropout):
        yield

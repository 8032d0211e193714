"""What dry and measured profiles have in common."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import torch

from retape._core.errors import UsageError
from retape._core.sizes import format_size, parse_peak
from retape.cli.bench import Bench
from retape.cli.measure import Workload
from retape.cli.result import Run
from retape.saved import Report, Tape
from retape.saved.memory import meters

_MOST_UNUSED = 0.1


@dataclasses.dataclass(frozen=True)
class Settings:
    """What to try on a job."""

    peaks: Sequence[str] = ()
    budgets: Sequence[int | float] = ()
    """An int is bytes, and a float is a share of what the step saves."""
    is_default: bool = False
    """The user chose neither, so the limit is what is free."""
    spill: Literal["cpu", "disk"] | None = None
    rounds: int = 5
    draws: bool = False


def bytes_of(peak: str, device: torch.device | None, in_use: int = 0) -> int:
    parsed = parse_peak(peak)
    if isinstance(parsed, int):
        return parsed
    if device is None:
        raise UsageError(
            "A dry run needs the size of the card, as in --peak 24GiB. Or give --device, to size "
            "the model for a device that is here."
        )
    return meters.limit_for(parsed, meters.meter_of(device), in_use, most=0)


def dtype_of(workload: Workload) -> str:
    weights = [weight for weight in workload.model.parameters() if weight.is_floating_point()]
    return str(max(weights, key=torch.numel).dtype).removeprefix("torch.") if weights else ""


def remarks_on_gradients(workload: Workload, is_dry: bool) -> list[str]:
    trained = [weight for weight in workload.model.parameters() if weight.requires_grad]
    unused = sum(weight.nbytes for weight in trained if weight.grad is None)
    remarks = []
    if unused > _MOST_UNUSED * sum(weight.nbytes for weight in trained):
        remarks.append(
            f"This batch leaves {format_size(unused)} of trainable weights without a gradient. "
            "One that reaches them takes more memory."
        )
    gradients = (weight.grad for weight in trained if weight.grad is not None)
    if not is_dry and not all(gradient.sum().isfinite() for gradient in gradients):
        remarks.append("Some gradients are not finite, so comparing them shows little.")
    return remarks


def survey(workload: Workload, bench: Bench, plain: Run) -> Report:
    """Return what a step saves. Where plain PyTorch has no room for that, a limit makes some."""
    tape = Tape(peak="auto" if plain.error else None, model=workload.model)
    bench.survey(tape)
    return tape.report()


def run_tapes(
    workload: Workload, bench: Bench, saved: Report, limits: list[int], settings: Settings
) -> tuple[list[Run], list[Run]]:
    """Return the runs of the budgets and of the peaks. Those that may move weights come last."""
    model, spill = workload.model, settings.spill
    sizes = [int(b * saved.saved_bytes) if isinstance(b, float) else b for b in settings.budgets]
    budgets = [bench.taped(Tape(budget=size, model=model, spill=spill)) for size in sizes]
    return budgets, [
        bench.taped(Tape(peak=f"{limit}B", model=model, spill=spill)) for limit in limits
    ]

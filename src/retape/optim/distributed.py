"""Collectives over data-parallel processes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from retape.optim.blocks import Curvature
from retape.optim.form import Form, Sums


def group_of(model: nn.Module) -> Any:
    """Return the group that holds replicas of `model`, or None if there is only this process."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
    return dist.group.WORLD


def gathered(own: Any, group: Any, device: torch.device) -> list[Any]:
    """Return every process's object. NCCL sends them through the current device."""
    found = [None] * dist.get_world_size(group)
    with torch.accelerator.device_index(None if device.type == "cpu" else device.index):
        dist.all_gather_object(found, own, group)
    return found


def all_reduce(tensors: Iterable[Tensor], group: Any) -> None:
    """Sum each tensor over the processes, in place."""
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]:
        work.wait()


def sum_over(group: Any, curvature: Curvature, parameters: Sequence[Tensor]) -> Curvature:
    """Add up the pending sums. Processes may have run different layers, or no batch at all."""
    outline = {
        form: ({name: (t.shape, t.dtype) for name, t in s.tensors.items()}, s.counts, s.note)
        for form, s in curvature.pending.items()
    }
    found = gathered((outline, curvature.examples, curvature.unit), group, parameters[0].device)
    largest = max(unit for *_, unit in found) or 1.0
    totals: dict[Form, Sums] = {}
    for outline, _, unit in found:
        for form, (layout, counts, note) in outline.items():
            if form not in totals:
                home = parameters[form.first].device
                zeros = {n: torch.zeros(s, dtype=d, device=home) for n, (s, d) in layout.items()}
                totals[form] = Sums(zeros, dict.fromkeys(counts, 0.0), note)
            totals[form].add_(Sums({}, counts, note).times(unit / largest))
    for form, sums in curvature.pending.items():
        totals[form].add_(Sums(sums.tensors, {}, "").times(curvature.unit / largest))
    all_reduce((tensor for sums in totals.values() for tensor in sums.tensors.values()), group)
    total = sum(examples * (unit / largest) for _, examples, unit in found)
    return Curvature(curvature.estimates, totals, total, largest, curvature.updates)

"""Add up curvature sums over data-parallel processes."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from retape.optim.form import Form
from retape.optim.statistics import Sums


def group_of(model: nn.Module) -> Any:
    """Return the group that holds replicas of `model`, or None if there is only this process."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
    return dist.group.WORLD


def sum_over(
    group: Any, pending: Mapping[Form, Sums], examples: int, parameters: Sequence[Tensor]
) -> tuple[dict[Form, Sums], int]:
    """Return the sums of all processes. They may have run different layers, or no batch at all."""
    device = parameters[0].device
    outline = {
        form: (
            {n: (t.shape, t.dtype) for n, t in sums.tensors.items()},
            sorted(sums.counts),
            sums.note,
        )
        for form, sums in pending.items()
    }
    digest = zlib.crc32(repr(sorted(outline)).encode())
    extremes = torch.tensor([digest, -digest], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes[0] != -extremes[1]:
        outlines: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(outlines, outline, group)
        outline = {form: entry for other in outlines for form, entry in other.items()}

    totals: dict[Form, Sums] = {}
    for form, (layout, names, note) in sorted(outline.items()):
        home = parameters[form.members[0]].device
        zeros = {n: torch.zeros(s, dtype=d, device=home) for n, (s, d) in sorted(layout.items())}
        totals[form] = Sums(zeros, dict.fromkeys(names, 0), note)
        if form in pending:
            for name, tensor in pending[form].tensors.items():
                zeros[name].copy_(tensor)
            totals[form].counts.update(pending[form].counts)
    local = [examples, *(count for sums in totals.values() for count in sums.counts.values())]
    counts = torch.tensor(local, device=device)
    tensors = [counts, *(tensor for sums in totals.values() for tensor in sums.tensors.values())]
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]:
        work.wait()
    summed = iter(counts.tolist())
    examples = next(summed)
    for sums in totals.values():
        sums.counts = {name: next(summed) for name in sums.counts}
    return totals, examples

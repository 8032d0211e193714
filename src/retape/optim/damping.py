"""Adapt the damping to how well the curvature predicted a step (Levenberg and Marquardt).

The rule is that of Martens and Grosse (arXiv 1503.05671, section 6.5). A step that raises the loss
is also taken back, so a damping that is far too small costs steps but does no harm.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from retape._core.errors import RetapeWarning, UsageError
from retape.optim.options import described

_FACTOR = 2.0
_LOWEST, _HIGHEST = 1e-8, 1e8
_ROUNDING = 16  # units in the last place of the loss, below which a change says nothing


def evaluate(
    loss: Callable[[], Tensor], model: nn.Module, parameters: Sequence[Tensor], group: Any
) -> Tensor:
    """Return the mean of `loss()` over the processes, leaving generators and buffers as they were.

    Two evaluations in a row therefore draw the same dropout masks.
    """
    devices = list({p.device for p in parameters if not p.is_cpu})
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        torch.clear_autocast_cache()  # an enclosing autocast block keeps casts of the old weights
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"):
            value = loss()
    finally:
        torch.clear_autocast_cache()
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.copy_(before)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        raise UsageError(f"`adapt_to` must return the loss as a scalar; got {described(value)}.")
    value = value.detach().reshape(())
    if group is not None:
        value = value / dist.get_world_size(group)
        dist.all_reduce(value, group=group)
    return value


def judge(before: Tensor, after: Tensor, predicted: float) -> tuple[bool, float]:
    """Return whether to keep the step, and the factor for the damping."""
    change = float(after) - float(before)
    noise = _ROUNDING * torch.finfo(before.dtype).eps * abs(float(before))
    if not math.isfinite(change) or change > noise:
        return False, _FACTOR
    if not change and abs(predicted) > noise:
        warnings.warn(
            "`adapt_to` returned the very same loss before and after the update, so the damping "
            "was left as it is. The function must run the model again each time that it is called. "
            "If it does, the update was lost in the rounding of the forward pass.",
            RetapeWarning,
            stacklevel=5,
        )
        return True, 1.0
    if abs(predicted) <= noise or change < 0.75 * predicted < 0:
        return True, 1 / _FACTOR
    return True, _FACTOR if predicted < 0 and change > 0.25 * predicted else 1.0


def adapted(damping: float, factor: float) -> float:
    """Return the new damping. One that was set beyond the limits only moves toward them."""
    return min(max(damping * factor, min(damping, _LOWEST)), max(damping, _HIGHEST))

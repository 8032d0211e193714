"""Cross-entropy over large logits, a few rows at a time, with the bits of the stock kernels.

The stock loss holds three buffers the size of the logits: the log-probabilities, their gradient,
and that of the logits. Its kernels work row by row, so running them on slices changes no bit. Only
the logits are saved, and the gradient is written over them if nothing else holds them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from retape._torch import function_calls
from retape._torch.storage import is_sole_user, kind_of
from retape.saved.errors import RestoreError
from retape.saved.record.declarations import repeatable
from retape.saved.store import Origin

Tensor = torch.Tensor
_LEAST_BYTES = 2**22
_STOCK_BUFFERS = 3
_ALIGNMENT = 64
"""Slices start at multiples of this many bytes, so that each row keeps its alignment."""
_SLICES, _LEAST_SLICE = 64, 2**18
_REDUCTIONS = "none", "mean", "sum"
_NO_CLASS = -(2**63)
_READ_AGAIN = "Under peak= its backward reads them again. Change a clone, or do it after backward."


def in_slices(
    fits: Callable[[torch.device, int], bool], logits: Any, target: Any, *options: Any
) -> Tensor | None:
    """Return the loss, or None if the stock one `fits`, or this call cannot be sliced."""
    if not function_calls.is_cross_entropy_torchs_own():
        return None
    if len(options) != 4 or type(logits) is not Tensor or type(target) is not Tensor:
        return None
    weight, reduction, ignored, smoothing = options
    usual = weight is None and not smoothing and target.dtype is torch.int64
    if not (usual and logits.dim() == 2 and target.shape == logits.shape[:1]):
        return None
    plain = kind_of(logits) and kind_of(target) and logits.is_contiguous()
    if not (plain and logits.nbytes >= _LEAST_BYTES):
        return None
    if fits(logits.device, _STOCK_BUFFERS * logits.numel() * max(logits.itemsize, 4)):
        return None
    if len(_slices(logits)) < 3 or forward_ad.unpack_dual(logits).tangent is not None:
        return None
    if torch.is_autocast_enabled(logits.device.type) and logits.itemsize < 4:
        if not logits.is_cpu:
            return None  # there, autocast leaves the softmax narrow and widens its result
        logits = logits.float()
    classes = target.masked_fill(target == ignored, 0)
    # Made out here, or its recipe would keep the logits from being overwritten.
    zero = torch.zeros((), dtype=logits.dtype, device=logits.device)
    picked, _ = SlicedCrossEntropy.apply(logits, classes, zero, [target])  # type: ignore[no-untyped-call]
    # The stock reduction, over one column: the same sum in the same order.
    column = torch.where(target == ignored, -1, 0)
    return F.nll_loss(picked, column, ignore_index=-1, reduction=_REDUCTIONS[reduction])


def _slices(logits: Tensor) -> list[slice]:
    row = logits.nbytes // len(logits)
    aligned = _ALIGNMENT // math.gcd(row, _ALIGNMENT)
    step = math.ceil(max(logits.nbytes / _SLICES, _LEAST_SLICE) / (aligned * row)) * aligned
    return [slice(start, start + step) for start in range(0, len(logits), step)]


@repeatable
class SlicedCrossEntropy(torch.autograd.Function):
    """Returns the log-probability of each row's class, as one column, and a stand-in for them all.

    The stand-in takes no memory. A second derivative sends its gradient there, so that the two are
    added before the softmax's backward, as they are for the stock loss.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, classes: Tensor, zero: Tensor, box: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        ctx.target, ctx.shape = box[0], logits.shape
        ctx.first_target = box[0].clone()
        with function_calls.unwatched():
            # A result kept from each slice would split the heap block that the next can reuse.
            losses = logits.new_empty(len(logits))
            for rows in _slices(logits):
                losses[rows] = F.nll_loss(
                    logits[rows].log_softmax(1),
                    classes[rows],
                    ignore_index=_NO_CLASS,
                    reduction="none",
                )
        ctx.picked = picked = losses.neg().unsqueeze(1)
        stand_in = zero.expand(logits.shape)
        ctx.save_for_backward(logits, classes, stand_in)
        ctx.set_materialize_grads(False)
        return picked.clone(), stand_in

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, stand_in_grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None and stand_in_grad is None:
            return None, None, None, None
        try:
            logits, classes, stand_in = function_calls.unpacked_tensors(ctx)
        except RestoreError as error:
            raise RestoreError(f"{error} They are cross_entropy's logits. {_READ_AGAIN}") from None
        if logits.shape != ctx.shape:
            raise RestoreError(_changed())
        classes = classes.unsqueeze(1)
        runtime = getattr(function_calls.packed_in(ctx, 0), "listener", None)
        picked = torch.empty_like(ctx.picked)

        def of_rows(rows: slice) -> Tensor:
            spread: Any = None if stand_in_grad is None else stand_in_grad[rows]
            if grad is not None:
                own = grad.new_zeros(logits[rows].shape).scatter_(1, classes[rows], grad[rows])
                spread = own if spread is None else spread + own
            log_probabilities = logits.detach()[rows].log_softmax(1)
            picked[rows] = log_probabilities.gather(1, classes[rows])
            if torch.is_grad_enabled():
                log_probabilities = _WithHistory.apply(stand_in, [log_probabilities])  # type: ignore[no-untyped-call]
            return function_calls.cross_entropy_backward(spread, log_probabilities)

        if torch.is_grad_enabled() or any(
            g is not None and not kind_of(g) for g in (grad, stand_in_grad)
        ):
            result = of_rows(slice(None))
        else:
            result = logits.data if _may_overwrite(ctx, logits) else torch.empty_like(logits)
            for rows in _slices(logits):
                result[rows] = of_rows(rows)
        if runtime is not None:
            # The stock loss does not read the logits again, so a write to them must not go unseen.
            pair = (x.view(torch.uint8) for x in (picked, ctx.picked))
            runtime.checker.check(*pair, _changed)
            runtime.checker.check(ctx.target, ctx.first_target, _changed)
        return result, None, None, None


class _WithHistory(torch.autograd.Function):
    """Gives a tensor the history of its stand-in."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, box: list[Tensor]) -> Tensor:
        return box[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _changed() -> str:
    return (
        "The logits or targets were changed, through .data or NumPy, after cross_entropy had read "
        f"them. {_READ_AGAIN}"
    )


def _may_overwrite(ctx: Any, logits: Tensor) -> bool:
    """Whether `logits` is the only tensor on its memory, and no later unpacking will give that."""
    handle = function_calls.packed_in(ctx, 0)
    value = getattr(handle, "value", None)
    if function_calls.keeps_graph() or value is None or value.save_count > 1:
        return False
    if value.origin is Origin.OUTSIDE:
        return False
    del value
    with handle.listener.store.locked():
        handle.listener.store.hand_over(handle, None, None, 0)
    return is_sole_user(logits) and logits.untyped_storage().resizable()

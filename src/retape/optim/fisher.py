"""Per-example losses whose curvature is the true Fisher, not the empirical one.

Each draws targets from the model's own distribution. In expectation, the second moment of the
gradients is then the Gauss-Newton matrix of the ordinary loss.
"""

import torch
from torch import Tensor

from retape._core.errors import UsageError


def sampled_cross_entropy(
    logits: Tensor,
    *,
    dim: int = -1,
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Return each example's cross-entropy against labels drawn from `softmax(logits, dim)`.

    `logits` has the batch first and the classes in `dim`. Other dimensions are summed over, except
    where `mask` (the shape of `logits` without `dim`) is False.

    Args:
        logits: the model's unnormalized log-probabilities.
        dim: the dimension of the classes.
        mask: which positions count.
        generator: draws the labels. By default, the global one.

    Examples:
        >>> sampled_cross_entropy(torch.randn(8, 5, 10)).shape
        torch.Size([8])
    """
    _check(logits, "logits", 2)
    if not -logits.dim() < dim < logits.dim() or dim == 0:
        raise UsageError(
            f"dim={dim} is not a class dimension of logits {tuple(logits.shape)}, whose first "
            "dimension is the batch."
        )
    dtype = torch.promote_types(logits.dtype, torch.float32)
    log_p = logits.movedim(dim, -1).log_softmax(-1, dtype=dtype)
    # Unlike multinomial, this draws one number for each row, and lets NaN through to the
    # optimizer, which refuses the batch.
    cumulative = log_p.detach().exp().cumsum(-1)
    draws = torch.rand(
        (*log_p.shape[:-1], 1), generator=generator, dtype=dtype, device=log_p.device
    )
    labels = (cumulative <= draws * cumulative[..., -1:]).sum(-1, keepdim=True)
    labels.clamp_(max=log_p.shape[-1] - 1)
    return _sum_positions(-log_p.gather(-1, labels).squeeze(-1), mask)


def sampled_squared_error(
    prediction: Tensor, *, mask: Tensor | None = None, generator: torch.Generator | None = None
) -> Tensor:
    """Return each example's `sum((prediction - target)**2) / 2`, for targets with unit noise.

    The curvature matches that same loss on real targets. For `c` times that loss, multiply the
    result by `sqrt(c)`.

    Args:
        prediction: the model's output, batch first.
        mask: which entries count, in the shape of `prediction`.
        generator: draws the targets. By default, the global one.

    Examples:
        >>> sampled_squared_error(torch.randn(8, 3)).shape
        torch.Size([8])
    """
    _check(prediction, "prediction", 1)
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    noise = torch.randn(
        prediction.shape, generator=generator, dtype=dtype, device=prediction.device
    )
    # In this order a large prediction cannot round the noise away.
    residual = (prediction - prediction.detach()) - noise
    return _sum_positions(residual.square() / 2, mask)


def _check(tensor: object, name: str, rank: int) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.dim() < rank:
        got = (
            f"{tensor.dtype} {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor)
        )
        raise UsageError(
            f"`{name}` must be a floating-point tensor with at least {rank} dimension(s), batch "
            f"first; got {got}."
        )


def _sum_positions(losses: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != losses.shape:
            got = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise UsageError(
                "`mask` must be a tensor with one entry for each loss term, "
                f"{tuple(losses.shape)}; got {got}."
            )
        losses = losses.where(mask.bool(), 0)
    return losses.flatten(1).sum(1) if losses.dim() > 1 else losses

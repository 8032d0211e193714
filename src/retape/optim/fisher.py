"""Per-example losses whose curvature is the true Fisher, not the empirical one.

Each draws targets from the model's own distribution. In expectation, the second moment of the
gradients is then the Gauss-Newton matrix of the ordinary loss.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from retape._core.errors import UsageError
from retape._torch.backward_nodes import features_are_last
from retape.optim.options import described


def sampled_cross_entropy(
    logits: Tensor,
    *,
    dim: int | None = None,
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Return each example's cross-entropy against labels drawn from `softmax(logits, dim)`.

    `logits` has the batch first. Dimensions other than the classes' are summed over, except where
    `mask` (the shape of `logits` without the classes) is False. Labels are drawn only for positions
    that count, so padding does not change them.

    A single logit, in a shape `(B,)` or a class dimension of size 1, is that of a sigmoid, as in
    `binary_cross_entropy_with_logits`. For several such labels, pass `logits[..., None]`.

    Args:
        logits: the model's unnormalized log-probabilities.
        dim: the dimension of the classes. It can be left out for `(B, C)` and a language model's
            `(B, T, V)`. It is needed for more dimensions, and for three that come from a
            convolution, a transpose or a reshape, and may be `F.cross_entropy`'s `(B, C, T)`.
        mask: which positions count.
        generator: draws the labels. By default, the global one.

    Examples:
        >>> sampled_cross_entropy(torch.randn(8, 5, 10)).shape
        torch.Size([8])
    """
    _check(logits, "logits")
    logits = logits[:, None] if logits.dim() == 1 else logits
    if dim is None:
        if logits.dim() > 3 or (logits.dim() == 3 and not features_are_last(logits)):
            raise UsageError(
                f"The classes of logits {tuple(logits.shape)} could be in dimension 1, as for "
                "F.cross_entropy, or in the last, as in a language model. The wrong one would give "
                "a wrong curvature. Pass dim=1 or dim=-1."
            )
        dim = -1
    if type(dim) is not int or not -logits.dim() < dim < logits.dim() or dim == 0:
        raise UsageError(
            f"dim={dim!r} is not a class dimension of logits {tuple(logits.shape)}, whose first "
            "dimension is the batch."
        )
    logits = logits.movedim(dim, -1)
    mask = _checked_mask(mask, logits.shape[:-1], logits.device)
    counted = logits if mask is None else logits[mask]
    if counted.shape[-1] == 1:
        counted = F.pad(counted, (1, 0))  # a sigmoid is a softmax whose other logit is zero
    dtype = torch.promote_types(logits.dtype, torch.float32)
    log_p = counted.log_softmax(-1, dtype=dtype)
    # Unlike multinomial, this draws one number for each row, and lets NaN through to the
    # optimizer, which refuses the batch.
    cumulative = log_p.detach().exp().cumsum(-1)
    draws = torch.rand(log_p.shape[:-1], generator=generator, dtype=dtype, device=log_p.device)
    labels = (cumulative <= draws[..., None] * cumulative[..., -1:]).sum(-1, keepdim=True)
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
    _check(prediction, "prediction")
    mask = _checked_mask(mask, prediction.shape, prediction.device)
    counted = prediction if mask is None else prediction[mask]
    dtype = torch.promote_types(counted.dtype, torch.float32)
    noise = torch.randn(counted.shape, generator=generator, dtype=dtype, device=counted.device)
    # In this order a large prediction cannot round the noise away.
    residual = (counted - counted.detach()) - noise
    return _sum_positions(residual.square() / 2, mask)


def _check(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or not tensor.dim():
        raise UsageError(
            f"`{name}` must be a floating-point tensor, batch first; got {described(tensor)}."
        )


def _checked_mask(mask: object, shape: torch.Size, device: torch.device) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise UsageError(
            f"`mask` must be a tensor with one entry for each loss term, {tuple(shape)}; got "
            f"{described(mask)}."
        )
    return mask.to(device, torch.bool)


def _sum_positions(losses: Tensor, mask: Tensor | None) -> Tensor:
    """Sum by example. With a mask, `losses` has an entry for each position that counts."""
    if mask is not None:
        losses = losses.new_zeros(mask.shape).index_put((mask,), losses)
    return losses.flatten(1).sum(1) if losses.dim() > 1 else losses

"""Restarts some rows of a batched state."""

from typing import Any

import torch

from retape._core.errors import UsageError


def row_mask(rows: Any) -> torch.Tensor:
    """Return `rows` as a vector of bools."""
    try:
        mask = torch.as_tensor(rows)
    except (RuntimeError, TypeError, ValueError):
        found = type(rows).__name__
    else:
        if mask.dtype == torch.bool and mask.ndim == 1:
            return mask
        found = f"{mask.dtype} of shape {tuple(mask.shape)}"
    raise UsageError(f"`rows` must hold one bool for each row of the batch; got {found}.")


def reset_rows(state: list[Any], rows: torch.Tensor, initial: list[Any], dim: int) -> list[Any]:
    """Return the leaves of `state`, with `rows` of each tensor taken from its `initial` leaf."""
    pairs = list(zip(state, initial, strict=True))
    caches = [(leaf, start) for leaf, start in pairs if hasattr(leaf, "reset_rows")]
    if any(isinstance(start, torch.Tensor) or start not in (0, None) for _, start in caches):
        raise UsageError("The rows of a cache restart empty, so leave its `initial` at 0.")
    leaves = [
        _reset(leaf, rows, start, dim) if isinstance(leaf, torch.Tensor) else leaf
        for leaf, start in pairs
    ]
    for cache, _ in caches:  # Last, since a cache changes in place and the rest may be refused.
        cache.reset_rows(rows)
    return leaves


def _reset(tensor: torch.Tensor, rows: torch.Tensor, start: Any, dim: int) -> torch.Tensor:
    if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != len(rows):
        raise UsageError(
            f"The state holds a tensor of shape {tuple(tensor.shape)}, whose dimension {dim} is "
            f"not the {len(rows)} rows of the batch. Every tensor of the state needs one entry "
            "for each row."
        )
    shape = [1] * tensor.ndim
    shape[dim] = len(rows)
    # A copy, because backward needs the mask long after the caller has reused it.
    mask = rows.to(tensor.device, copy=True).view(shape)
    try:
        start = torch.as_tensor(start, dtype=tensor.dtype, device=tensor.device).expand_as(tensor)
    except (RuntimeError, TypeError, ValueError) as error:
        found = f"shape {tuple(start.shape)}" if isinstance(start, torch.Tensor) else repr(start)
        raise UsageError(
            f"An initial value ({found}) does not fit the state's tensor of shape "
            f"{tuple(tensor.shape)}. Pass a number, or a tensor that broadcasts to that shape."
        ) from error
    # Selecting, unlike multiplying by the mask, lets no NaN or infinity into the next sequence.
    return torch.where(mask, start, tensor)

"""Restarts some rows of a batched state."""

from typing import Any

import torch

from retape._core.errors import UsageError


def reset_rows(state: list[Any], rows: torch.Tensor, initial: list[Any], dim: int) -> list[Any]:
    """Return the leaves of `state`, with `rows` of each tensor taken from its `initial` leaf."""
    return [
        _reset(leaf, rows, start, dim) if isinstance(leaf, torch.Tensor) else leaf
        for leaf, start in zip(state, initial, strict=True)
    ]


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

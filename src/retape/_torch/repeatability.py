"""Whether one call of an operator would give the same bits again, on its device and flags."""

from typing import Any

import torch

from retape._torch import modes
from retape._torch.operators import INDEX_WRITES, MATMUL, Operator

_ORDERED_IF_ASKED = frozenset(
    {"cumsum", "scatter", "scatter_add", "index_add", "index_copy", "index_put", "_index_put_impl"}
)
"""What `torch.use_deterministic_algorithms` gives a fixed order on an accelerator."""


def is_repeatable(op: Operator, device: torch.device, args: Any, kwargs: dict[str, Any]) -> bool:
    if op.lowered_inside and modes.was_autocasting():
        return False
    if device.type == "cpu":
        return op.base not in INDEX_WRITES or _is_serial() or _writes_once(op, args)
    if not op.asks_off_cpu and op.base not in INDEX_WRITES:
        return True
    is_half = args[0].dtype is torch.float16 if isinstance(args[0], torch.Tensor) else False
    if torch.version.hip is not None and is_half:
        return False  # ROCm takes other kernels for these during backward
    if op.base == "convolution":
        # Benchmarking picks a plan for each thread, and backward has a thread of its own.
        ordered = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        transposed = op.argument("transposed", args, kwargs)
        return not torch.backends.cudnn.benchmark and (ordered or not transposed)
    if op.base in MATMUL or (op.base == "sort" and kwargs.get("stable")):
        return True
    return op.base in _ORDERED_IF_ASKED and torch.are_deterministic_algorithms_enabled()


def fills(op: Operator, args: Any) -> bool:
    """Whether the call is meant to write every element of its first argument, and read none.

    `empty_like(x).index_copy_(0, order, x)` is how a permutation is undone. Were an index to occur
    twice, the program itself would go on with undefined rows.
    """
    if op.base == "index_copy" and args[0].dim():
        return bool(args[2].numel() == args[0].shape[args[1]])
    return op.fills


def _is_serial() -> bool:
    return torch.get_num_threads() == 1 or torch.are_deterministic_algorithms_enabled()


def _writes_once(op: Operator, args: Any) -> bool:
    """Whether the call has one index, with no place in it twice."""
    target = args[0]
    if op.base == "index_copy":
        indices, size = [args[2]], target.shape[args[1]] if target.dim() else 1
    elif op.base == "put":
        indices, size = [args[1]], target.numel()
    else:
        given = [(dim, index) for dim, index in enumerate(args[1]) if index is not None]
        indices = [index for _, index in given]
        size = target.shape[given[0][0]] if given and given[0][0] < target.dim() else 1
    if len(indices) != 1:
        return False
    (index,) = indices
    if index.dtype in (torch.bool, torch.uint8):
        return True
    return bool(index.remainder(max(size, 1)).unique().numel() == index.numel())

"""Estimates, from shapes alone, of the memory that an operator or its backward node takes."""

from typing import Any, NamedTuple

import torch

from retape._torch.operators import Operator
from retape._torch.storage import inner_tensors, parameter_of
from retape.saved.runtime.reruns import with_tensors

Tensor = torch.Tensor


class Need(NamedTuple):
    """Estimates for one call, in bytes."""

    name: str
    forward: int
    backward: int


def of_tensors(name: str, inputs: list[Tensor], written: int, has_node: bool) -> Need:
    """A kernel may copy its inputs, and its node makes a gradient for each that needs one."""
    read = gradients = 0
    for tensor in inputs:
        is_weight = parameter_of(tensor) is not None
        for part in inner_tensors(tensor):
            read += 0 if is_weight and "conv" not in name else part.nbytes
            if tensor.requires_grad and has_node:
                # The gradient of a slice is padded out to its base.
                gradients += max(part.nbytes, 0 if is_weight else part.untyped_storage().nbytes())
    return Need(name, read + written, gradients and gradients + written)


def of_operator(op: Operator, args: Any, kwargs: dict[str, Any]) -> Need:
    """Find the size of the results by running the operator on tensors that have no data."""
    inputs: list[Tensor] = []

    def hollow(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return torch.device("meta") if isinstance(item, torch.device) else item
        inputs.append(item)
        return torch.empty(() if item.is_nested else item.shape, dtype=item.dtype, device="meta")

    stand_ins, options = with_tensors((args, kwargs), hollow)
    written = 0
    if op.only_reads:
        written = sum(tensor.nbytes for tensor in inputs if tensor.layout is torch.strided)
    if (op.only_reads and op.base and not op.seeded) or op.base in ("rand", "randn", "randint"):
        if "device" in op.arguments:
            options["device"] = torch.device("meta")
        options.pop("generator", None)
        try:
            out = op.call(*stand_ins, **options)
        except Exception:  # its shape depends on the data, or it has no such kernel
            pass
        else:
            results = out if isinstance(out, tuple | list) else (out,)
            written = sum(item.nbytes for item in results if isinstance(item, Tensor))
    return of_tensors(op.name, inputs, written, torch.is_grad_enabled() or not op.base)

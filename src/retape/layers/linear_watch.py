"""Record the `F.linear` calls inside a layer, without changing what the layer computes.

The layer must run exactly the ops that it runs uncaptured, because a checkpoint recomputes it
after the capture has ended.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from retape._torch.module_calls import attention_body, root_of
from retape.layers.pieces import Affine, LayerCall, Operands


class LinearWatch(TorchFunctionMode):
    """Passes each `F.linear` on `parameters` to `report(input, pieces, output)`."""

    def __init__(
        self, parameters: Sequence[Tensor], report: Callable[[Tensor, list[Affine], Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.watched = {id(parameter) for parameter in parameters}
        self.report = report

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return attention_body()(*args, **kwargs)
        output = func(*args, **kwargs)
        if func is F.linear and torch.is_grad_enabled() and output.requires_grad:
            named = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
            if named["weight"].dim() == 2 and (pieces := self._pieces(named)):
                return self.report(named["input"], pieces, output)
        return output

    def _pieces(self, named: dict[str, Any]) -> list[Affine]:
        weight, weight_margins = self._locate(named["weight"])
        bias, bias_margins = self._locate(named.get("bias"))
        if weight is not None and weight_margins == bias_margins:
            return [Affine(weight, bias, _widened(weight_margins))]
        pieces = [Affine(weight, None, _widened(weight_margins))] if weight is not None else []
        return pieces + ([Affine(None, bias, _widened(bias_margins))] if bias is not None else [])

    def _locate(self, part: Tensor | None) -> tuple[Tensor | None, tuple[int, int]]:
        """Return the parameter that `part` is some rows of, and how many come before and after."""
        if part is not None and id(whole := root_of(part)) in self.watched and part.dim():
            offset = int(part.storage_offset() - whole.storage_offset())
            before, within = divmod(offset, whole.stride(0))
            if not within and part.shape[1:] == whole.shape[1:] and part.stride() == whole.stride():
                return whole, (before, len(whole) - before - len(part))
        return None, (0, 0)


def _widened(margins: tuple[int, int]) -> Operands:
    """Using some rows of a parameter is using all of them, with no gradient on the others."""

    def operands(call: LayerCall) -> tuple[Tensor, Tensor]:
        return call.input, F.pad(call.grad_output, margins) if any(margins) else call.grad_output

    return operands

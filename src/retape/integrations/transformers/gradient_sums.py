"""Sums the gradients of many calls of a module in float32, whatever the precision of its weights.

Autograd adds up a weight's gradients in the weight's own type. In bfloat16, a term that is 500
times smaller than the sum so far is lost altogether.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from retape._torch import edges, module_watch
from retape.graph.isolation import Patch

Tensor = torch.Tensor


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Float32Sums:
    """Gives each call its own aliases of the weights, whose gradients meet in a float32 node."""

    def __init__(self, module: nn.Module) -> None:
        self._places: list[tuple[dict[str, Any], str, Tensor]] = []
        self._sums: dict[Tensor, Tensor] = {}
        for part in module.modules() if torch.is_grad_enabled() else ():
            table = module_watch.parameter_table(part)
            for name, weight in table.items():
                # Subclasses and sharded weights are managed by their owners.
                is_plain = type(weight) in (nn.Parameter, Tensor) and weight.numel()
                if is_plain and weight.requires_grad and weight.itemsize < 4:
                    self._places.append((table, name, weight))
                    if weight not in self._sums:
                        self._sums[weight] = cast(Any, _Float32Sum).apply(weight)

    @contextmanager
    def call(self) -> Iterator[None]:
        """Within the block, the module uses new aliases."""
        alias: Any = _Alias.apply
        aliases = {weight: alias(total, weight) for weight, total in self._sums.items()}
        with ExitStack() as stack:
            for table, name, weight in self._places:
                stack.enter_context(Patch(table, name, aliases[weight]))
            yield


class _Float32Sum(torch.autograd.Function):
    """Stands for a float32 copy of a weight, and takes no memory. Autograd casts the gradients."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return weight.new_zeros((), dtype=torch.float32).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


@contextmanager
def diverted(weights: Sequence[Tensor], receive: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Have `autograd.grad` hand each weight's gradient to `receive`, with its index, and keep none.

    The user's hooks on the weights do not run. They are for the whole gradient, and this is a part.
    """

    def divert(index: int, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        receive(index, grad)
        return None if grad.is_sparse else grad.new_zeros(()).expand_as(grad)

    with edges.hooks_paused(weights), ExitStack() as stack:
        for index, weight in enumerate(weights):
            stack.enter_context(weight.register_hook(partial(divert, index)))
        yield

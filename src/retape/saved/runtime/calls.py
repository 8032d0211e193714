"""Recipes that repeat an operator call, with the ambient state that it ran in."""

from collections.abc import Sequence
from typing import Any

import torch

from retape._core.layout import Layout
from retape._torch.arithmetic import flops
from retape._torch.interrupts import grad_mode
from retape._torch.operators import Operator
from retape.saved.runtime.actions import Action, Read
from retape.saved.runtime.ambient import Ambient
from retape.saved.runtime.draws import Draw
from retape.saved.runtime.engine import Value, View


class Shape:
    """Stands for a tensor whose elements the operator does not read."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device

    def tensor(self) -> torch.Tensor:
        dtype, size, stride = self.layout[:3]
        return torch.empty_strided(size, stride, dtype=dtype, device=self.device)


class Constant:
    """A small tensor that a recipe keeps its own copy of."""

    def __init__(self, copy: torch.Tensor) -> None:
        self.copy = copy

    def tensor(self) -> torch.Tensor:
        return self.copy


class Call(Action):
    """One operator call. It was recorded below autocast, so any casts are recipes of their own."""

    op: Operator
    draw: Draw | None = None
    ambient: Ambient | None = None
    """For a custom operator."""

    def __init__(
        self, op: Operator, args: list[Any], kwargs: dict[str, Any], views: list[View]
    ) -> None:
        """Among the arguments, each tensor is one of `views`."""
        self.op, self.name, self.args, self.kwargs, self.views = op, op.name, args, kwargs, views
        self.default_dtype = torch.get_default_dtype()

    def count_work(self, result: Layout) -> None:
        arithmetic = 0
        if self.op.product:
            shapes = [view.layout.size for view in self.views]
            transposed = bool(self.op.argument("transposed", self.args, self.kwargs))
            arithmetic = flops(self.op.product, shapes, result.size, transposed)
        # A broadcast input is read from cache.
        read = sum([min(layout.nbytes, value.nbytes) for value, layout in self.views])
        self.work = arithmetic, read, result.nbytes

    def run(self, read: Read) -> Sequence[torch.Tensor]:
        args = [_decode(arg, read) for arg in self.args]
        kwargs = self.kwargs and {name: _decode(arg, read) for name, arg in self.kwargs.items()}
        if self.ambient is not None:
            with self.ambient.restored(), grad_mode(False):
                out = self.op.call(*args, **kwargs)
            return (out,) if isinstance(out, torch.Tensor) else out
        ambient = torch.get_default_dtype()
        try:
            if ambient != self.default_dtype:
                torch.set_default_dtype(self.default_dtype)
            out = self.draw.repeat(args, kwargs) if self.draw else self.op.call(*args, **kwargs)
        finally:
            if ambient != self.default_dtype:
                torch.set_default_dtype(ambient)
        return (out,) if isinstance(out, torch.Tensor) else out


class Allocation(Action):
    """Uninitialised memory, for an operator that goes on to fill all of it."""

    name = "aten.empty"

    def __init__(self, value: Value) -> None:
        self.nbytes, self.device = value.nbytes, value.device

    def run(self, read: Read) -> Sequence[torch.Tensor]:
        return (torch.empty(self.nbytes, dtype=torch.uint8, device=self.device),)


def _decode(arg: Any, read: Read) -> Any:
    kind = type(arg)
    if kind is View:
        return read(arg)
    if kind is list:
        return [_decode(item, read) for item in arg]
    return arg.tensor() if kind is Shape or kind is Constant else arg

"""Recipes that repeat an operator call, with the ambient state that it ran in."""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from retape._core.layout import Layout
from retape._torch.operators import Operator, with_generator
from retape.saved import costs
from retape.saved.values import Recipe, Value, View

_HEAVY = 100
_value_of = operator.itemgetter(0)


class Shape:
    """Stands for a tensor whose elements the operator does not read."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device

    def tensor(self) -> torch.Tensor:
        dtype, size, stride = self.layout[:3]
        return torch.empty_strided(size, stride, dtype=dtype, device=self.device)


class Draw:
    """The state of a random generator just before an operator used it."""

    def __init__(self, op: Operator, device: torch.device, state: torch.Tensor) -> None:
        self.op, self.device, self.state = op, device, state

    @staticmethod
    def before(op: Operator, device: torch.device, generator: Any) -> "Draw | None":
        """Return None if the draw could not be repeated for certain."""
        twin = with_generator(op)
        if device.type == "cpu":
            # Another thread could draw between this read and the operator. And a mask is far
            # quicker to unpack from bits than to sample again.
            if twin is None or op.base == "bernoulli" or threading.active_count() > 1:
                return None
            generator = generator or torch.default_generator
        if generator is not None:
            return Draw(twin or op, device, generator.get_state())
        return Draw(twin or op, device, torch.get_device_module(device).get_rng_state(device))

    def repeat(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if "generator" not in self.op.arguments:
            with self._rewound():
                return self.op.call(*args, **kwargs)
        private = torch.Generator(self.device)
        private.set_state(self.state)
        return self.op.call(*args, **{**kwargs, "generator": private})

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        module = torch.get_device_module(self.device)
        current = module.get_rng_state(self.device)
        try:
            module.set_rng_state(self.state, self.device)
            yield
        finally:
            module.set_rng_state(current, self.device)


class Call(Recipe):
    """One operator call. It was recorded below autocast, so any casts are recipes of their own.

    Among its arguments a tensor is a `View`, or just the `Value` if it has that value's layout.
    """

    __slots__ = (
        "_cost",
        "args",
        "default_dtype",
        "device",
        "draw",
        "kwargs",
        "op",
        "overwrites",
        "result",
    )
    result: Layout
    device: torch.device

    def __init__(
        self, op: Operator, args: list[Any], kwargs: dict[str, Any], views: list[View]
    ) -> None:
        Recipe.__init__(self, map(_value_of, views), _HEAVY if op.heavy else 1)
        self.op, self.args, self.kwargs = op, args, kwargs
        self.default_dtype = torch.get_default_dtype()
        self.draw: Draw | None = None
        self.overwrites = None
        self._cost = 0.0

    @property
    def views(self) -> list[View]:
        return _views_in([*self.args, *self.kwargs.values()] if self.kwargs else self.args)

    def run(self, read: Callable[[View], torch.Tensor]) -> Sequence[torch.Tensor]:
        args = [_decode(arg, read) for arg in self.args]
        kwargs = self.kwargs and {name: _decode(arg, read) for name, arg in self.kwargs.items()}
        ambient = torch.get_default_dtype()
        try:
            if ambient != self.default_dtype:
                torch.set_default_dtype(self.default_dtype)
            out = self.draw.repeat(args, kwargs) if self.draw else self.op.call(*args, **kwargs)
        finally:
            if ambient != self.default_dtype:
                torch.set_default_dtype(ambient)
        return (out,) if isinstance(out, torch.Tensor) else out

    def flops(self) -> int:
        if not self.op.heavy:
            return 0
        shapes = [view.layout.size for view in self.views]
        transposed = bool(self.op.argument("transposed", self.args, self.kwargs))
        return costs.flops(self.op.base, shapes, self.result.size, transposed)

    def cost(self) -> float:
        if not self._cost:
            # A broadcast input is read from cache, and a lookup reads only what it returns.
            written = self.result.nbytes
            lookup = self.op.base in ("embedding", "index", "index_select", "gather")
            read = 0
            for value, layout in self.views:
                read += value.nbytes if layout is value.layout else min(layout.nbytes, value.nbytes)
            traffic = (written if lookup else read) + written * (3 if self.op.slow else 1)
            if self.op.base.startswith("max_pool") and self.device.type == "cpu":
                traffic *= 12  # that kernel is not vectorised
            self._cost = costs.estimate(self.device, self.result.dtype, traffic, self.flops())
        return self._cost


class Allocation(Recipe):
    """Uninitialised memory, for an operator that goes on to fill all of it."""

    def __init__(self, value: Value) -> None:
        super().__init__(())
        self.nbytes, self.device = value.nbytes, value.device

    def run(self, read: Callable[[View], torch.Tensor]) -> Sequence[torch.Tensor]:
        return (torch.empty(self.nbytes, dtype=torch.uint8, device=self.device),)

    def cost(self) -> float:
        return 0.0


def _views_in(args: list[Any]) -> list[View]:
    views = []
    for arg in args:
        if (kind := type(arg)) is Value:
            views.append(View(arg, arg.layout))
        elif kind is View:
            views.append(arg)
        elif kind is list:
            views += _views_in(arg)
    return views


def _decode(arg: Any, read: Callable[[View], torch.Tensor]) -> Any:
    kind = type(arg)
    if kind is Value:
        return read(View(arg, arg.layout))
    if kind is View:
        return read(arg)
    if kind is list:
        return [_decode(item, read) for item in arg]
    return arg.tensor() if kind is Shape else arg

"""Find out whether autograd sees all of how some results depend on their operands.

It does unless a value left its sight: through `detach`, `no_grad`, a Python number, NumPy, or a
decision such as bisection's. `Trace` notices that. It is often harmless, as with a mask, so finite
differences then decide, and only once a derivative really reaches the results.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from retape._core import pytree
from retape._torch.custom_function import carries_derivative, plain, unwrap_if_dead
from retape._torch.modes import forward_grad_enabled
from retape.custom.closures import SHAPE_ONLY
from retape.custom.derivatives import Flat, Tensors, deferred, vjp
from retape.custom.skeleton import is_continuous

_ESCAPES = ("detach", "item", "tolist", "numpy", "data_ptr", "__float__", "__array__", "__dlpack__")
_STEPS = ("sign", "sgn", "round", "floor", "ceil", "trunc", "heaviside", "__bool__")
_SMALLEST_STEP = 1e-4  # of a difference, which must be far above a solver's tolerance


class _Muted(threading.local):
    on = False


_muted = _Muted()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hide the insides of a custom function from `Trace`: its derivative is its rule."""
    before = _muted.on
    try:
        _muted.on = True
        yield
    finally:
        _muted.on = before


class Trace(TorchFunctionMode):
    """Notes how tensors are computed from one another, outside of any Function's forward."""

    def __init__(self) -> None:
        super().__init__()
        self.escaped = False  # a value left autograd's sight
        self.decided = False  # or a comparison or a rounding was made of one
        self.eps = 0.0  # of the coarsest precision that was used
        self._outside = forward_grad_enabled()
        self._parents: dict[Tensor, list[Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if func in SHAPE_ONLY or _muted.on or (self._outside and not forward_grad_enabled()):
            return result
        operands = pytree.tensors((args, kwargs))
        results = pytree.tensors(result) if isinstance(result, (Tensor, tuple)) else []
        smooth = [tensor for tensor in results if is_continuous(tensor)]
        for tensor in smooth:
            self._parents.setdefault(tensor, []).extend(operands)
            self.eps = max(self.eps, torch.finfo(tensor.dtype).eps)
        if any(map(is_tracked, operands)):
            self.escaped |= name in _ESCAPES or not all(map(is_tracked, smooth))
            self.decided |= name in _STEPS or len(smooth) < len(results)
        return result

    def ancestors(self, tensors: Tensors) -> set[Tensor]:
        """Return `tensors`, and all that they were computed from, with or without history."""
        found, queue = set(tensors), list(tensors)
        for tensor in queue:
            new = set(self._parents.get(tensor, ())) - found
            found |= new
            queue += new
        return found


def is_tracked(tensor: Tensor) -> bool:
    """Return whether any derivative may pass through `tensor`."""
    return carries_derivative(unwrap_if_dead(tensor), True)


def audited(
    results: Any, fn: Flat, point: Tensors, eps: float, error: Callable[[], Exception]
) -> list[Any]:
    """Return `results`, such that a derivative of them raises if it would be wrong for `fn`."""

    def check(values: Tensors, used: Any) -> Tensors:
        if unseen_dependence(fn, values[:-1], eps) is not None:
            raise error()
        return [torch.zeros(())]

    (zero,) = deferred(check, point, [torch.zeros(())])
    return [x + zero if x is not None and x.layout == torch.strided else x for x in results]


def unseen_dependence(fn: Flat, point: Tensors, eps: float) -> int | None:
    """Return a result whose derivative by autograd is not its slope, along two directions.

    The tensors of `point` that require a gradient are moved: all upwards, and then outwards.
    """
    varied = [k for k, x in enumerate(point) if x.requires_grad and x.layout == torch.strided]
    point = [x.detach() for x in point]
    upwards = {k: uneven(point[k]) * (point[k].abs() + _typical(point[k])) for k in varied}
    with torch.no_grad():
        for direction in (upwards, {k: way * point[k].sgn() for k, way in upwards.items()}):
            if (position := _unseen_along(fn, point, direction, eps)) is not None:
                return position
    return None


def _unseen_along(fn: Flat, point: Tensors, direction: dict[int, Tensor], eps: float) -> int | None:
    """Only elements whose slope is the same over four steps count, which leaves out kinks, jumps
    and rounding noise."""

    def at(h: float) -> Tensors:
        return fn(
            [x + h * direction[k] if k in direction else x.clone() for k, x in enumerate(point)]
        )

    centre = at(0)
    eps = max([eps, *[torch.finfo(x.dtype).eps for x in (*direction.values(), *centre)]])
    step = max(_SMALLEST_STEP, eps**0.5)
    moved = {h: at(h) for h in (-2 * step, -step, step, 2 * step)}
    for position, value in enumerate(centre):
        if any(results[position].shape != value.shape for results in moved.values()):
            continue
        slopes = torch.stack([(results[position] - value) / h for h, results in moved.items()])
        slope = slopes.mean(0)
        doubt = 2 * (slopes - slope).abs().amax(0) + 2 * eps * value.abs() / step
        smooth = slope.abs() > 2 * doubt
        if not plain(smooth).any():
            continue
        weights = (uneven(value) * slope.sgn()).where(smooth, 0)
        found = vjp(lambda xs, k=position: [fn(xs)[k]], point, list(direction), [weights])  # type: ignore[misc]
        seen = sum(map(_dot, found, direction.values()))
        true = _dot(weights, slope.where(smooth, 0))
        allowed = 10 * step * true + _dot(weights.abs(), doubt.where(smooth, 0))
        if plain((seen - true).abs() > allowed).any():
            return position
    return None


def uneven(like: Tensor) -> Tensor:
    """Return fixed weights between 1/2 and 3/2, since many functions ignore a shift or a scale."""
    weights = 1 + torch.arange(like.numel(), device=like.device).cos().view(like.shape) / 2
    return weights.to(like.dtype)


def _typical(tensor: Tensor) -> Tensor:
    size = tensor.abs().nan_to_num(0, 0, 0).mean()
    return size + (size == 0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    product = (a.conj() * b).real
    return product.sum(dtype=torch.promote_types(product.dtype, torch.float32))


def differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether any element is off by more than `tolerance` of its own or the usual size."""
    if found.shape != expected.shape:
        return True
    size = expected.abs()
    return bool(plain((found - expected).abs() > tolerance * (size + size.nanmean())).any())

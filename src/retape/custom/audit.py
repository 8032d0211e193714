"""Find out whether autograd sees all of how some results depend on their operands.

It does unless a value left its sight: through `detach`, `no_grad`, a Python number, NumPy, or a
decision such as bisection's; or came in from out of its sight, as a C++ kernel's result does.
`Trace` notices that. It is often harmless, as with a mask, so finite differences then decide, for
each order of derivative that really reaches the results. Where they cannot, there is a warning.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from retape._core import pytree
from retape._core.errors import RetapeWarning
from retape._torch.custom_function import carries_derivative, plain, unwrap_if_dead
from retape._torch.modes import forward_grad_enabled
from retape.custom.closures import operands
from retape.custom.derivatives import Flat, Tensors, deferred, linearize, vjp
from retape.custom.skeleton import is_continuous

_EXPORTS = ("item", "tolist", "numpy", "data_ptr", "__float__", "__array__", "__dlpack__")
_ESCAPES = (*_EXPORTS, "detach", "tensor", "new_tensor")
_ROUNDINGS = ("round", "floor", "ceil", "trunc", "round_", "floor_", "ceil_", "trunc_")
_STEPS = (*_ROUNDINGS, "sign", "sgn", "heaviside", "__bool__")
_SMALLEST_STEP = 1e-4  # of a difference, which must be far above a solver's tolerance
_COARSE_STEPS = (1e-3, 4e-3, 1.5e-2, 4e-2)  # for a solver whose tolerance is not that small
_STAIRS = 0.05  # the share by which a difference must miss the rule to show such a solver
_MANY_DECISIONS = 6  # more than a few masks take, and fewer than any bisection
_HALF_PRECISION = 1e-4  # an eps above this leaves differences too few digits

Direction = dict[int, Tensor]
Check = Callable[[Tensors, int], None]
"""Takes a point, and the order of the derivative there that is about to be used."""


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hide the insides of a custom function from any `Trace` around it: it has its own rule."""
    before = _nesting.depth
    try:
        _nesting.depth += 1
        yield
    finally:
        _nesting.depth = before


class Trace(TorchFunctionMode):
    """Notes how tensors are computed from one another, outside of any Function's forward."""

    def __init__(self) -> None:
        super().__init__()
        self.escaped: list[Tensor] = []  # the values that left autograd's sight
        self.decisions = 0  # comparisons and roundings
        self._nested = False  # whether a Function ran, whose rule need not be its slope
        self.names: set[str] = set()  # of the operations
        self.eps = 0.0  # of the coarsest precision that was used
        self._outside, self._depth = forward_grad_enabled(), _nesting.depth
        self._parents: dict[Tensor, list[Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if _nesting.depth > self._depth or (self._outside and not forward_grad_enabled()):
            self._nested = True
            return result
        self.names.add(name)
        read = operands(func, args, kwargs)
        results = pytree.tensors(result) if isinstance(result, (Tensor, tuple)) else []
        smooth = [tensor for tensor in results if is_continuous(tensor)]
        for tensor in smooth if "empty" not in name else ():  # which only a kernel can fill
            self._parents.setdefault(tensor, []).extend(read)
            self.eps = max(self.eps, torch.finfo(tensor.dtype).eps)
        if any(map(is_tracked, read)):
            # Under torch.func, a result may look tracked by one transform and be lost to another.
            cut = not torch.is_grad_enabled() and any(unwrap_if_dead(x).requires_grad for x in read)
            if name in _ESCAPES or (smooth and cut) or not all(map(is_tracked, smooth)):
                self.escaped += read
        if any(map(is_continuous, read)):
            self.decisions += name in _STEPS or len(smooth) < len(results)
        return result

    def has_read(self, tensor: Tensor | None) -> bool:
        """Return whether a floating-point result was computed from `tensor`."""
        return any(x is tensor for read in self._parents.values() for x in read)

    def has_strangers(self, given: Tensors) -> bool:
        """Return whether a constant was read that is not `given`, and that no operation made."""
        known = {*self._parents, *given}
        read = (x for parents in self._parents.values() for x in parents if x not in known)
        return not self._nested and any(is_continuous(x) and not is_tracked(x) for x in read)

    def may_have_solved(self) -> bool:
        """Return whether values went to Python, NumPy or many decisions, and none was quantized."""
        iterated = self.names & {*_EXPORTS, "__bool__"} or self.decisions >= _MANY_DECISIONS
        return bool(iterated) and self.names.isdisjoint(_ROUNDINGS)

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


def audited(results: Any, point: Tensors, check: Check, order: int = 1) -> list[Any]:
    """Return `results`, such that each further derivative of them first calls `check`."""
    (zero,) = deferred(_Tripwire(check, order), point, [torch.zeros(())])
    return [x + zero if x is not None and x.layout == torch.strided else x for x in results]


class _Tripwire:
    """Zero, as a function for `deferred`."""

    def __init__(self, check: Check, order: int) -> None:
        self.check, self.order = check, order

    def __call__(self, values: Tensors, used: Any) -> Tensors:
        self.check(values[:-1], self.order)
        return [torch.zeros(())]

    def audited(self, results: Tensors, operands: Tensors, used: Any) -> Tensors:
        return audited(results, operands[:-1], self.check, self.order + 1)


def warn_if_blind(subject: str, escaped: bool, eps: float, rough: bool = False) -> None:
    """Warn if `unseen_dependence` could have found nothing, whether or not there is something."""
    if rough or (escaped and eps > _HALF_PRECISION):
        stairs = "where the forward does not move as its rule says, as in a rough solver"
        why = stairs if rough else "in half precision"
        warnings.warn(
            f"{subject} is wrong if it depends on a value that left autograd's sight, through "
            "detach, no_grad, Python, NumPy or a comparison. Finite differences cannot check that "
            f"{why}. Compute such a value in PyTorch operations, from arguments and the output.",
            RetapeWarning,
            stacklevel=2,
        )


def unseen_dependence(
    fn: Flat, point: Tensors, eps: float, coarse: bool = False, order: int = 1
) -> int | None:
    """Return a result whose derivative by autograd is not its slope, along two directions.

    The tensors of `point` that require a gradient are moved: all upwards, and then outwards.
    With `coarse`, by long steps too. Above the first `order`, the results are gradients.
    """
    for _ in range(1, order):
        fn = functools.partial(_some_gradients, fn, list(_upwards(point)))
    upwards, point = _upwards(point), [x.detach() for x in point]
    outwards = {k: way * point[k].sgn() for k, way in upwards.items()}
    steps = (_SMALLEST_STEP, *_COARSE_STEPS) if coarse else (_SMALLEST_STEP,)
    for step in steps if upwards else ():
        for direction in (upwards, outwards):
            # A long step may leave the forward's domain, which says nothing about this point.
            excused = (Exception,) if step in _COARSE_STEPS else ()
            with torch.no_grad(), contextlib.suppress(*excused):
                if (position := _unseen_along(fn, point, direction, step, eps)) is not None:
                    return position
    return None


def _some_gradients(fn: Flat, varied: list[int], point: Tensors) -> Tensors:
    results, pull = linearize(fn, point, varied)
    return pull([uneven(result) for result in results])


def is_staircase(fn: Flat, pull: Callable[[Tensors], Any], point: Tensors, eps: float) -> bool:
    """Return whether short differences of `fn` miss the slope that its rule, `pull`, gives.

    A solver of low accuracy stands still, and then jumps. So does what is computed from it, and
    short differences would take that for a constant.
    """
    direction, point = _upwards(point), [x.detach() for x in point]
    with torch.no_grad():
        centre, slopes, _ = _slopes(fn, point, direction, _SMALLEST_STEP, eps)
        weights = [uneven(value) - 1 for value in centre]  # of both signs, or jumps average out
        grads = pull(weights)
        ruled = sum(_dot(grads[k], way) for k, way in direction.items() if grads[k] is not None)
        terms = [(weights[k].conj() * s).real.reshape(len(s), -1) for k, s in slopes.items()]
        found = torch.cat(terms, dim=1) if terms else torch.zeros(1, 0)
        return bool(plain((found.sum(1) - ruled).abs() > _STAIRS * found.norm(dim=1)).any())


def _upwards(point: Tensors) -> Direction:
    varied = {k: x.detach() for k, x in enumerate(point) if x.requires_grad}
    strided = {k: x for k, x in varied.items() if x.layout == torch.strided}
    return {k: uneven(x, k) * (x.abs() + _typical(x)) for k, x in strided.items()}


def _slopes(
    fn: Flat, point: Tensors, direction: Direction, step: float, eps: float
) -> tuple[Tensors, dict[int, Tensor], float]:
    """Return the results, four differences of each that keeps its shape, and the precision."""

    def at(h: float) -> Tensors:  # with autograd on, which `fn` may use
        moved = [x + h * direction[k] if k in direction else x.clone() for k, x in enumerate(point)]
        return [y.detach() for y in linearize(fn, moved, list(direction))[0]]

    centre = at(0)
    floats = filter(is_continuous, (*direction.values(), *centre))
    eps = max([eps, *[torch.finfo(x.dtype).eps for x in floats]])
    step = max(step, eps**0.5)
    moved = {h: at(h) for h in (-2 * step, -step, step, 2 * step)}
    slopes = {
        k: torch.stack([(results[k] - value) / h for h, results in moved.items()])
        for k, value in enumerate(centre)
        if is_continuous(value) and all(found[k].shape == value.shape for found in moved.values())
    }
    return centre, slopes, eps


def _unseen_along(fn: Flat, point: Tensors, way: Direction, step: float, eps: float) -> int | None:
    """Only elements whose slope is the same over four steps count, which leaves out kinks, jumps
    and rounding noise."""
    centre, differences, eps = _slopes(fn, point, way, step, eps)
    step = max(step, eps**0.5)
    for position, slopes in differences.items():
        value, slope = centre[position], slopes.mean(0)
        doubt = 2 * (slopes - slope).abs().amax(0) + 2 * eps * value.abs() / step
        smooth = slope.abs() > 2 * doubt
        if not plain(smooth).any():
            continue
        weights = (uneven(value) * slope.sgn()).where(smooth, 0)
        found = vjp(lambda xs, k=position: [fn(xs)[k]], point, list(way), [weights])  # type: ignore[misc]
        seen = sum(map(_dot, found, way.values()))
        true = _dot(weights, slope.where(smooth, 0))
        allowed = 10 * step * true + _dot(weights.abs(), doubt.where(smooth, 0))
        if plain((seen - true).abs() > allowed).any():
            return position
    return None


def uneven(like: Tensor, phase: int = 0) -> Tensor:
    """Return fixed weights between 1/2 and 3/2, since many functions ignore a shift or a scale."""
    angles = torch.arange(phase, phase + like.numel(), device=like.device)
    return (1 + angles.cos().view(like.shape) / 2).to(like.dtype)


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

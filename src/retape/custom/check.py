"""`check_gradients`: compare a function's gradients with finite differences, input by input."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from retape._core.errors import RetapeError, UsageError
from retape.custom.ambient import random_state_kept
from retape.custom.closures import UsesUnderNoGrad, closure_error, leaves_behind, trainable
from retape.custom.decorator import Function
from retape.custom.derivatives import gradients, uneven
from retape.custom.module import CustomModule
from retape.custom.outside import StateFinder
from retape.custom.skeleton import Flattener, Opaque, Skeleton, is_continuous, paths, unflatten

_STEP = 1e-6
_RELATIVE = 1e-4
_NOISE = 1e-8  # of a central difference in float64, relative to the size of the outputs
_WEIGHT = -1.5  # not 1, to catch a rule that forgets to multiply by what it is given, or squares it

Evaluate = Callable[[list[Tensor]], dict[str, Tensor]]


def check_gradients(f: Any = ..., /, *args: Any, **kwargs: Any) -> Any:
    """Raise a `RetapeError` unless the gradients of `f(*args, **kwargs)` match finite differences.

    The check runs in float64, on copies, and every evaluation starts from the same random state.
    The error names each input that is wrong, and by how much. An entry passes within a relative
    1e-4, plus an allowance for rounding. It takes two forwards for each input element, and one
    backward for each output element. A rule that is meant to differ from the derivative, such as a
    straight-through estimator, fails it.

    Args:
        f: Any function or module. Leave it out to get a check with options.
        *args: Every tensor that requires a gradient is checked, in containers and modules too,
            against every element of the output, so keep them small.
        **kwargs: More arguments of `f`. Without `f`, the options: `order=2` also checks second
            derivatives, and so on; `forward=True` also checks forward mode.

    Example:
        ```python
        x = torch.randn(3, requires_grad=True)
        retape.check_gradients(torch.sin, x)
        retape.check_gradients(order=2, forward=True)(torch.sin, x)
        ```
    """
    if f is not ...:
        try:
            return _check(1, False, f, *args, **kwargs)
        except TypeError as error:
            if not str(error).endswith(("keyword argument 'order'", "keyword argument 'forward'")):
                raise
            raise UsageError(
                f"{error}. Keywords go to the function. Options go in a call of their own, as in "
                "check_gradients(order=2)(f, x)."
            ) from None
    order, forward = kwargs.pop("order", 1), kwargs.pop("forward", False)
    if kwargs or type(order) is not int or order < 1 or type(forward) is not bool:
        raise UsageError(
            "Without a function, check_gradients() takes the options order=1, 2, ... and "
            f"forward=True or False; got {dict(kwargs, order=order, forward=forward)}."
        )
    return functools.partial(_check, order, forward)


def _check(order: int, forward: bool, f: Any, /, *args: Any, **kwargs: Any) -> None:
    if not callable(f):
        raise UsageError(f"check_gradients() takes a function or module first; got {f!r}.")
    problem, name = _Problem(f, args, kwargs), getattr(f, "__name__", type(f).__name__)
    with torch.inference_mode(False), torch.enable_grad():
        problem.refuse_hidden(name)
        if not problem.checked:
            raise UsageError(
                "No argument requires a gradient, so there is nothing to check. Call "
                ".requires_grad_() on the tensors to check."
            )
        first, second = (_flat(problem.evaluate(problem.copies())) for _ in range(2))
        if not first.isfinite().all():
            raise UsageError("The output is not finite at these arguments. Check at others.")
        if not torch.allclose(first, second, 1e-12, 1e-14):
            raise UsageError(
                "Two calls with the same arguments gave different outputs, so finite differences "
                "would mean nothing. Remove the state or the source of randomness."
            )
        evaluate: Evaluate = problem.evaluate
        for level in range(1, order + 1):
            what = "gradients" if level == 1 else f"derivatives of order {level}"
            _check_level(problem, evaluate, f"{what} of {name}", forward and level == 1)
            evaluate = functools.partial(_gradients, problem, evaluate)


def _check_level(problem: "_Problem", evaluate: Evaluate, what: str, forward: bool) -> None:
    pool, checked = problem.copies(), problem.checked
    outputs = evaluate(pool)
    values = _flat(outputs)
    computed = {what: _by_autograd(values, [pool[index] for index in checked])}
    if forward:
        computed[f"forward-mode {what}"] = [_by_tangents(problem, index) for index in checked]
    differences = [_by_differences(problem, evaluate, index) for index in checked]
    for title, jacobians in computed.items():
        failures = []
        for index, jacobian, expected in zip(checked, jacobians, differences, strict=True):
            floor = _NOISE * torch.cat([values.detach(), 10 * expected.flatten()]).abs().max()
            inputs = {checked[index]: pool[index]}
            failure = _compare(jacobian, expected, floor, inputs, outputs)
            if failure:
                failures.append(failure)
        if failures:
            raise RetapeError(
                f"The {title} differ from finite differences for {len(failures)} of "
                f"{len(checked)} inputs:\n" + "\n".join(failures)
            )


def _gradients(problem: "_Problem", evaluate: Evaluate, pool: list[Tensor]) -> dict[str, Tensor]:
    """Return the gradients of a loss that is not linear, so that a rule's `grad` varies too."""
    values = _flat(evaluate(pool))
    weights = uneven(values) * (1 + values.tanh() / 2)
    found = gradients([values], [pool[index] for index in problem.checked], [weights], True)
    return {f"grad({name})": g for name, g in zip(problem.checked.values(), found, strict=True)}


class _Problem:
    """A call, as a function of the tensors in its arguments."""

    def __init__(self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.pool: list[Tensor] = []
        flatten = Flattener(self.pool).flatten
        self.method = f.__func__ if inspect.ismethod(f) else type(f).__call__
        target = f.__self__ if inspect.ismethod(f) else f
        self.target = flatten(target) if isinstance(target, nn.Module) else (target,)
        self.args = [flatten(value) for value in args]
        self.kwargs = {name: flatten(value) for name, value in kwargs.items()}
        self.has_aux = _has_aux(f, target)

        named: list[tuple[str, Skeleton]] = list(self.kwargs.items())
        named += zip(_positional_names(f, len(args)), self.args, strict=True)
        inputs = [found for name, skeleton in named for found in paths(skeleton, name)]
        inputs += [(path[1:], index) for path, index in paths(self.target, "")]
        names = {index: name for name, index in reversed(inputs) if self.pool[index].requires_grad}
        self.checked = dict(sorted(names.items()))
        self.callbacks = {
            n: s.value for n, s in named if isinstance(s, Opaque) and callable(s.value)
        }

    def refuse_hidden(self, name: str) -> None:
        """Raise if a callback computes with a trainable tensor that gets no gradient."""
        uses = UsesUnderNoGrad(trainable(StateFinder(None).find(self.callbacks), self.pool))
        if uses.suspects:
            # Not in float64, which the callback's own tensors may not be.
            pool = [x.detach().clone().requires_grad_(x.requires_grad) for x in self.pool]
            with uses:
                outputs = [y for y in self.call(pool).values() if y.requires_grad]
            reached = {id(leaf()) for leaf in leaves_behind(outputs, set())}
            for path, tensor in uses.found.items():
                if id(tensor) not in reached:
                    raise closure_error(name, f"`{path}`")

    def copies(self) -> list[Tensor]:
        return [_widen(tensor).requires_grad_(tensor.requires_grad) for tensor in self.pool]

    def call(self, pool: list[Tensor]) -> dict[str, Tensor]:
        """Return the differentiable outputs by path."""
        target, *args = [unflatten(skeleton, pool, {}) for skeleton in (self.target, *self.args)]
        kwargs = {name: unflatten(skeleton, pool, {}) for name, skeleton in self.kwargs.items()}
        with random_state_kept([self.target, *self.args, *self.kwargs.values()]):
            result = self.method(target, *args, **kwargs)
        tensors: list[Tensor] = []
        skeleton = Flattener(tensors).flatten(result[0] if self.has_aux else result)
        return {p: tensors[i] for p, i in paths(skeleton, "output") if is_continuous(tensors[i])}

    def evaluate(self, pool: list[Tensor]) -> dict[str, Tensor]:
        """Like `call`, for a pool in float64."""
        outputs = self.call(pool)
        if not any(output.numel() for output in outputs.values()):
            raise UsageError("The output has no floating-point element to differentiate.")
        for path, output in outputs.items():
            if output.dtype not in (torch.float64, torch.complex128):
                raise UsageError(
                    f"`{path}` is {output.dtype} although the arguments were cast to float64, "
                    "which is too coarse for finite differences. Keep the arguments' dtype."
                )
        return outputs


def _has_aux(f: Any, target: Any) -> bool:
    function = getattr(f, "__func__", getattr(f, "func", f))
    if isinstance(function, Function):
        return function._operation.forward.has_aux
    return isinstance(target, CustomModule) and target._has_aux


def _positional_names(f: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(f.forward if isinstance(f, nn.Module) else f).parameters
    except (TypeError, ValueError):
        return [f"args.{position}" for position in range(count)]
    names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters.values() if p.kind is p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}.{position}" for position in range(count)])[:count]


def _widen(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float64) if is_continuous(tensor) else None
    return tensor.detach().to(dtype=dtype, copy=True)


def _real(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of reals, for which autograd's convention is the plain one."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _flat(outputs: dict[str, Tensor]) -> Tensor:
    return torch.cat([_real(output.to_dense()).flatten().cpu() for output in outputs.values()])


def _by_autograd(values: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    jacobians = [values.new_zeros(len(values), _real(x).numel()) for x in inputs]
    for row in range(len(values)):
        grads = gradients([values[row]], inputs, [values.new_tensor(_WEIGHT)], False)
        for jacobian, grad in zip(jacobians, grads, strict=True):
            jacobian[row] = _flat({"": grad}) / _WEIGHT
    return jacobians


def _by_tangents(problem: _Problem, index: int) -> Tensor:
    columns = []
    for position in _positions(_real(problem.pool[index])):
        pool = [x.detach() for x in problem.copies()]
        tangent = torch.zeros_like(pool[index])
        _real(tangent)[position] = _WEIGHT
        with forward_ad.dual_level():
            pool[index] = forward_ad.make_dual(pool[index], tangent)
            values, found = forward_ad.unpack_dual(_flat(problem.evaluate(pool)))
        columns.append(torch.zeros_like(values) if found is None else found.detach() / _WEIGHT)
    return torch.stack(columns, dim=1) if columns else torch.zeros(1, 0)


def _by_differences(problem: _Problem, evaluate: Evaluate, index: int) -> Tensor:
    columns = []
    for position in _positions(_real(problem.pool[index])):
        sides = []
        for sign in (1, -1):
            pool = problem.copies()
            _real(pool[index].detach())[position] += sign * _STEP
            sides.append(_flat(evaluate(pool)).detach())
        columns.append((sides[0] - sides[1]) / (2 * _STEP))
    return torch.stack(columns, dim=1) if columns else torch.zeros(1, 0)


def _positions(tensor: Tensor) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, tensor.shape)))


def _compare(
    computed: Tensor,
    expected: Tensor,
    floor: Tensor,
    inputs: dict[str, Tensor],
    outputs: dict[str, Tensor],
) -> str | None:
    error = (computed - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    wrong = ~(error <= _RELATIVE * expected.abs() + floor)
    if not wrong.any():
        return None
    row, column = divmod(int(error.where(wrong, 0).argmax()), error.shape[1])
    line = (
        f"  `{next(iter(inputs))}`: off by up to {error[row, column]:.3g}, in {int(wrong.sum())} "
        f"of {wrong.numel()} entries. d {_element(outputs, row)} / d {_element(inputs, column)} "
        f"is {computed[row, column]:.6g}, and should be {expected[row, column]:.6g}."
    )
    factor = (computed * expected).sum() / expected.square().sum()
    if torch.allclose(computed, factor * expected, _RELATIVE, float(floor)):
        line += f" Every entry is {factor:.6g} times what it should be."
    return line


def _element(tensors: dict[str, Tensor], offset: int) -> str:
    """Name the element at `offset` of the flattened `tensors`."""
    labels = [
        f"{name}{list(position) or ''}{part}"
        for name, tensor in tensors.items()
        for position in _positions(tensor)
        for part in ((".real", ".imag") if tensor.is_complex() else ("",))
    ]
    return labels[offset]

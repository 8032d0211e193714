"""`check_gradients`: compare a function's gradients with finite differences, input by input."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from retape._core.errors import RetapeError, UsageError
from retape.custom.call import is_continuous
from retape.custom.decorator import Function
from retape.custom.module import CustomModule
from retape.custom.randomness import random_state_kept
from retape.custom.skeleton import Skeleton, Taker, fill, paths

_STEP = 1e-6
_RELATIVE = 1e-4
_NOISE = 1e-8  # of a central difference in float64, relative to the size of the outputs


def check_gradients(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raise a `RetapeError` unless the gradients of `f(*args, **kwargs)` match finite differences.

    `f` is any function or module. Every tensor that requires a gradient is checked, in containers
    and modules too, against every element of the output, so keep them small. The check runs in
    float64, on copies, and every evaluation starts from the same random state. The error names
    each input that is wrong, and by how much.
    """
    if not callable(f):
        raise UsageError(f"check_gradients() takes a function or module first; got {f!r}.")
    problem = _Problem(f, args, kwargs)
    checked = {i: name for name, i in reversed(problem.inputs) if problem.pool[i].requires_grad}
    if not checked:
        raise UsageError(
            "No argument requires a gradient, so there is nothing to check. Call "
            ".requires_grad_() on the tensors to check."
        )
    indices = sorted(checked)
    with torch.inference_mode(False), torch.enable_grad():
        pool = problem.copies()
        outputs = problem.evaluate(pool)
        values = _flat(outputs)
        if not values.isfinite().all():
            raise UsageError("The output is not finite at these arguments. Check at others.")
        if not torch.allclose(values, _flat(problem.evaluate(problem.copies())), 1e-12, 1e-14):
            raise UsageError(
                "Two calls with the same arguments gave different outputs, so finite differences "
                "would mean nothing. Remove the state or the source of randomness."
            )
        computed = _by_autograd(values, [pool[index] for index in indices])
        failures = []
        for index, jacobian in zip(indices, computed, strict=True):
            expected = _by_differences(problem, index)
            floor = _NOISE * torch.cat([values.detach(), 10 * expected.flatten()]).abs().max()
            if failure := _compare(
                jacobian, expected, floor, {checked[index]: pool[index]}, outputs
            ):
                failures.append(failure)
    if failures:
        name = getattr(f, "__name__", type(f).__name__)
        raise RetapeError(
            f"The gradients of {name} differ from finite differences for {len(failures)} of "
            f"{len(indices)} inputs:\n" + "\n".join(failures)
        )


class _Problem:
    """A call, as a function of the tensors in its arguments."""

    def __init__(self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.pool: list[Tensor] = []
        take = Taker(self.pool).take
        self.method = f.__func__ if inspect.ismethod(f) else None
        target = f.__self__ if self.method else f
        self.target = take(target) if isinstance(target, nn.Module) else (target,)
        self.args = [take(value) for value in args]
        self.kwargs = {name: take(value) for name, value in kwargs.items()}
        self.has_aux = _has_aux(f, target)

        named: list[tuple[str, Skeleton]] = list(self.kwargs.items())
        named += zip(_positional_names(f, len(args)), self.args, strict=True)
        self.inputs = [found for name, skeleton in named for found in paths(skeleton, name)]
        self.inputs += [(path[1:], index) for path, index in paths(self.target, "")]

    def copies(self) -> list[Tensor]:
        return [_widen(tensor).requires_grad_(tensor.requires_grad) for tensor in self.pool]

    def evaluate(self, pool: list[Tensor]) -> dict[str, Tensor]:
        """Return the differentiable outputs by path."""
        target, *args = [fill(skeleton, pool, {}) for skeleton in (self.target, *self.args)]
        kwargs = {name: fill(skeleton, pool, {}) for name, skeleton in self.kwargs.items()}
        with random_state_kept([self.target, *self.args, *self.kwargs.values()]):
            result = (
                self.method(target, *args, **kwargs) if self.method else target(*args, **kwargs)
            )
        tensors: list[Tensor] = []
        skeleton = Taker(tensors).take(result[0] if self.has_aux else result)
        outputs = {p: tensors[i] for p, i in paths(skeleton, "output") if is_continuous(tensors[i])}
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
    if isinstance(function := getattr(f, "__func__", getattr(f, "func", f)), Function):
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
    # Not 1, so that a rule that forgets to multiply by its gradient, or squares it, is caught.
    weight = -1.5
    for row in range(len(values) if values.requires_grad else 0):
        grads = torch.autograd.grad(
            weight * values[row], inputs, retain_graph=True, allow_unused=True
        )
        for jacobian, grad in zip(jacobians, grads, strict=True):
            if grad is not None:
                jacobian[row] = _flat({"": grad}) / weight
    return jacobians


def _by_differences(problem: _Problem, index: int) -> Tensor:
    columns = []
    for position in _positions(_real(problem.pool[index])):
        sides = []
        for sign in (1, -1):
            pool = problem.copies()
            _real(pool[index].detach())[position] += sign * _STEP
            sides.append(_flat(problem.evaluate(pool)).detach())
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

"""Derivatives of the root `z` of `residual(z, parameters) = 0`, by the implicit function theorem.

Each derivative takes a linear solve with the Jacobian of the residual. That solution is itself a
root, of `jacobian @ u - b`, so the same two rules give derivatives of every order.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape._torch.custom_function import forward_grad_on, is_legacy_batched, transforms_active
from retape._torch.modes import forward_grad_enabled
from retape.custom.ambient import with_autocast
from retape.custom.derivatives import Tensors, as_tangents, jvp, uneven, vjp
from retape.custom.skeleton import is_continuous
from retape.custom.trace import Trace
from retape.solvers.jacobian import Jacobian, System, are_adjoint, no_second_backward, unflatten


def pullback(system: System, point: Tensors, varied: Sequence[int], grads: Tensors) -> Tensors:
    """Return the gradients of the `varied` parameters, given those of the root."""
    adjoint = _Linear.apply(system, True, *grads, *point)  # type: ignore[no-untyped-call]
    # The root must be tracked too, for `traced` to notice it. In plain autograd it is already.
    root = [k for k in range(system.count) if transforms_active() or not point[k].requires_grad]
    residual = traced(system).residual
    return vjp(residual, point, [*root, *varied], [-u for u in adjoint])[len(root) :]


def pushforward(system: System, point: Tensors, tangents: dict[int, Tensor]) -> Tensors:
    """Return the tangents of the root, given those of some parameters."""
    root = point[: system.count]
    tangents = dict(enumerate(map(torch.zeros_like, root))) | tangents  # for `traced`
    moved = jvp(traced(system).residual, point, list(tangents), [*tangents.values()], root)
    with torch.no_grad():
        weights = [uneven(z.detach()) - 1 for z in root]
        pulled = vjp(system.residual, point, list(tangents), weights)
        if not are_adjoint([*tangents.values()], moved, weights, pulled, system.precision.eps):
            raise no_second_backward(system.settings.name)
    return _Linear.apply(system, False, *[-t for t in moved], *point)  # type: ignore[no-any-return, no-untyped-call]


def traced(system: System) -> System:
    """Return a system whose residual raises if it hides a watched tensor from autograd."""
    if not system.watched:
        return system
    return dataclasses.replace(system, residual=functools.partial(_traced_residual, system))


def _traced_residual(system: System, point: Tensors) -> Tensors:
    if not (forward_grad_enabled() or transforms_active()):
        # A trace knows the inside of a Function by forward mode being off there.
        with forward_grad_on():
            _traced_residual(system, [x.detach().requires_grad_(x.requires_grad) for x in point])
        return system.residual(point)
    with Trace() as trace:
        results = system.residual(point)
    rerun = functools.partial(system.residual, point)
    uses_kernel = trace.unexplained(results, point) and trace.uses_kernel(rerun, point)
    if uses_kernel or trace.hides(results, [point[k] for k in system.watched]):
        raise RetapeError(
            f"The residual of {system.settings.name} uses the solution or an argument in a way "
            "that autograd cannot see, so the derivative could be wrong. Write it without "
            "detach, no_grad, item, NumPy or C, and give an inner autograd.grad the solution "
            "itself and create_graph=True. Detach a constant argument before the call, and "
            "make a surrogate gradient a retape.function."
        )
    return results


class _Linear(torch.autograd.Function):
    """Solves `jacobian @ u = b`, or with the transpose. The operands are `b` and then a point."""

    @staticmethod
    def forward(system: System, transposed: bool, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(with_autocast({}, lambda: _solve(system, transposed, operands)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        system, transposed, *operands = inputs
        count = system.count

        def residual(values: Tensors) -> Tensors:
            u, b, point = values[:count], values[count : 2 * count], values[2 * count :]
            if transposed:
                products = vjp(system.residual, point, range(count), u)
            else:
                products = jvp(system.residual, point, range(count), u, u)
            return [product - right for product, right in zip(products, b, strict=True)]

        ctx.system = dataclasses.replace(system, residual=residual, watched=())
        ctx.save_for_backward(*output, *operands)
        ctx.save_for_forward(*output, *operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        count, flags = ctx.system.count, ctx.needs_input_grad[2:]
        varied = [count + k for k, flag in enumerate(flags) if flag]
        found = dict(
            zip(varied, pullback(ctx.system, ctx.saved_tensors, varied, grads), strict=True)
        )
        return None, None, *[found.get(count + k) for k in range(len(flags))]

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        system, point = ctx.system, ctx.saved_tensors
        given = {k: t for k, t in enumerate(tangents, system.count) if is_continuous(point[k])}

        def moved(values: Tensors) -> Tensors:
            return pushforward(system, values[len(given) :], dict(zip(given, values, strict=False)))

        return tuple(as_tangents(moved, [*given.values(), *point]))

    @staticmethod
    def vmap(info: Any, dims: Any, system: System, transposed: bool, *operands: Tensor) -> Any:
        """The mapped dimension becomes one more batch dimension, so methods see plain tensors."""
        count, dims = system.count, list(dims[2:])
        moved = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(operands[: 2 * count], dims, strict=False)
        ]
        mapped = torch.func.vmap(
            lambda *point: tuple(system.residual(point)), (*[0] * count, *dims[2 * count :])
        )
        batched = dataclasses.replace(
            system, residual=lambda point: mapped(*point), mapped=system.mapped + 1
        )
        return _Linear.apply(batched, transposed, *moved, *operands[2 * count :]), 0  # type: ignore[no-untyped-call]


def _solve(system: System, transposed: bool, operands: Tensors) -> Tensors:
    b, point = operands[: system.count], [x.detach() for x in operands[system.count :]]
    settings = system.settings
    if any(map(is_legacy_batched, b)):
        raise RetapeError(
            f"A derivative of {settings.name} cannot be taken with is_grads_batched=True or "
            "vectorize=True, under which no solve can test for convergence. Use torch.func.jacrev."
        )
    if not any(x.numel() for x in b):
        return [torch.zeros_like(x) for x in b]
    jacobian = Jacobian(system, point)
    product = jacobian.pullback if transposed else jacobian.pushforward
    if product is None:
        raise no_second_backward(settings.name)
    found, _ = jacobian.solve(b, product, transposed, settings.linear_tolerance)
    # The solution is known only to its own tolerance, and so is the range of the Jacobian.
    inexact = min(settings.tolerance or 0, 0.1)
    limit = max(system.precision.eps**0.5, settings.linear_tolerance or 0, inexact)
    if not found.unreachable.max() <= limit:
        cause = (
            "the loss depends on a part of the solution that the equation leaves open"
            if transposed
            else "no smooth change of the solution makes up for the change of the arguments"
        )
        raise RetapeError(
            f"A derivative of {settings.name} does not exist at this precision: the residual's "
            f"Jacobian is singular, and {cause} ({_worst(found.unreachable, limit)}). Add an "
            "equation or a regularizer that fixes the solution, or use float64."
        )
    if found.unsolved.any():
        raise RetapeError(
            f"The linear solve for a derivative of {settings.name} did not converge "
            f"({_worst(found.unsolved, 0)}), so the derivative could be off by that times the "
            "Jacobian's condition number. Or batch_dims may join problems that are not "
            "independent. Pass linear_solve='direct' or a solver of your own, or use float64. "
            "For an inexact gradient, pass a linear_tolerance above that residual."
        )
    return unflatten(found.x, b)


def _worst(shares: Tensor, limit: float) -> str:
    count = int((~(shares <= limit)).sum())
    return f"a relative residual of {shares.max():.3g}, in {count} of {len(shares)} problems"

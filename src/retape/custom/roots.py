"""Derivatives of the root `z` of `residual(z, parameters) = 0`, by the implicit function theorem.

Each derivative takes a linear solve with the Jacobian of the residual. That solution is itself a
root, of `jacobian @ u - b`, so the same two rules give derivatives of every order.

A point is a flat list of tensors: those of the root, and then the parameters.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeError, UsageError
from retape._torch.custom_function import is_legacy_batched, run_engine, transforms_active
from retape.custom import autocast, linear
from retape.custom.audit import Trace, uneven, unseen_dependence, warn_if_blind
from retape.custom.derivatives import Flat, Tensors, as_tangents, gradients, jvp, vjp
from retape.custom.skeleton import is_continuous


@dataclasses.dataclass(frozen=True)
class System:
    """A residual of flat tensors, which returns one tensor like each of the root's."""

    name: str
    residual: Flat
    count: int  # of the tensors in the root
    precision: torch.finfo  # in which the residual is computed
    watched: Sequence[int]  # where in a point no tensor may escape autograd
    batch_dims: int | None
    method: str | linear.Method
    tolerance: float | None
    known: dict[tuple[Any, ...], int]  # the batch dimensions found for the latest shapes
    audited: set[tuple[int, ...]]  # the positions that moved in each audit that it has passed
    mapped: int = 0  # leading dimensions that vmap has added


def pull(system: System, point: Tensors, varied: Sequence[int], grads: Tensors) -> Tensors:
    """Return the gradients of the `varied` parameters, given those of the root."""
    adjoint = _Linear.apply(system, True, *grads, *point)  # type: ignore[no-untyped-call]
    # The root must be tracked too, for `_watched` to notice it. In plain autograd it is already.
    root = [k for k in range(system.count) if transforms_active() or not point[k].requires_grad]
    return vjp(_watched(system), point, [*root, *varied], [-u for u in adjoint])[len(root) :]


def push(system: System, point: Tensors, tangents: dict[int, Tensor]) -> Tensors:
    """Return the tangents of the root, given those of some parameters."""
    root = point[: system.count]
    tangents = {**dict(enumerate(map(torch.zeros_like, root))), **tangents}  # for `_watched`
    moved = jvp(_watched(system), point, list(tangents), [*tangents.values()], root)
    return _Linear.apply(system, False, *[-t for t in moved], *point)  # type: ignore[no-any-return, no-untyped-call]


def _watched(system: System) -> Flat:
    """Return the residual, which raises unless autograd sees how the watched tensors move it."""

    def residual(point: Tensors) -> Tensors:
        with Trace() as trace:
            results = system.residual(point)
        escaped = not trace.ancestors(trace.escaped).isdisjoint(point[k] for k in system.watched)
        # Most strangers are closed-over constants, which are not worth an audit at every step.
        moving = tuple(k for k in system.watched if point[k].requires_grad)
        if not (escaped or (moving not in system.audited and trace.has_strangers(point))):
            return results
        point = [x if k in system.watched else x.detach() for k, x in enumerate(point)]
        if unseen_dependence(system.residual, point, trace.eps) is not None:
            raise RetapeError(
                f"The residual of {system.name} changes with the solution or an argument in a way "
                "that autograd cannot see, so the derivative would be wrong. Write it without "
                "detach, no_grad, item, NumPy or C, and give an inner autograd.grad the solution "
                "itself and create_graph=True. Detach a constant argument before the call, and "
                "make a surrogate gradient a retape.function."
            )
        warn_if_blind(f"The derivative of {system.name}", escaped, trace.eps)
        system.audited.add(moving)
        return results

    return residual if system.watched else system.residual


class _Linear(torch.autograd.Function):
    """Solves `jacobian @ u = b`, or with the transpose. The operands are `b` and then a point."""

    @staticmethod
    def forward(system: System, transposed: bool, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(autocast.run_under({}, lambda: _solve(system, transposed, operands)))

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
        found = dict(zip(varied, pull(ctx.system, ctx.saved_tensors, varied, grads), strict=True))
        return None, None, *[found.get(count + k) for k in range(len(flags))]

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        system, point = ctx.system, ctx.saved_tensors
        given = {k: t for k, t in enumerate(tangents, system.count) if is_continuous(point[k])}

        def moved(values: Tensors) -> Tensors:
            return push(system, values[len(given) :], dict(zip(given, values, strict=False)))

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
    count = system.count
    b, point = list(operands[:count]), [x.detach() for x in operands[count:]]
    if any(map(is_legacy_batched, b)):
        raise RetapeError(
            f"A derivative of {system.name} cannot be taken with is_grads_batched=True or "
            "vectorize=True, under which no solve can test for convergence. Use torch.func.jacrev."
        )
    if not any(x.numel() for x in b):
        return [torch.zeros_like(x) for x in b]
    with torch.enable_grad():  # one graph serves all the products
        variables = [z.requires_grad_() for z in point[:count]]
        results = system.residual(point)
        if not transposed:
            given = [torch.zeros_like(z).requires_grad_() for z in variables]
            results, variables = gradients(results, variables, given, True), given
        # A result that is not connected has no part in a product, but the engine needs a history.
        results = [y if y.requires_grad else y.clone().requires_grad_() for y in results]

    def apply(vectors: Tensors) -> list[Tensor]:
        found = run_engine(results, vectors, variables)
        return [torch.zeros_like(b[k]) if x is None else x for k, x in enumerate(found)]

    shape, key = _shared_shape(b), (system.mapped, *[x.shape for x in b])
    eps, tiny = system.precision.eps, system.precision.tiny
    # By default aim for two thirds of the digits, and accept half of them.
    goal, limit = system.tolerance or min(eps ** (2 / 3), 1e-2), system.tolerance or eps**0.5

    def attempt(dims: int) -> tuple[Tensor, Tensor]:
        right = linear.flatten(b, dims)
        # The usual case. On a small layer, even a reshape for each product shows in the time.
        as_is = count == 1 and (right.shape, right.dtype) == (b[0].shape, b[0].dtype)

        def product(rows: Tensor) -> Tensor:
            if as_is:
                return apply([rows])[0]
            return linear.flatten(apply(linear.unflatten(rows, b)), dims)

        return linear.solve(product, right, system.method, goal, tiny / eps)

    dims = system.known.get(key) if system.batch_dims is None else system.mapped + system.batch_dims
    if dims is not None and dims > len(shape):
        raise UsageError(
            f"{system.name} has batch_dims={system.batch_dims}, but the tensors of its solution "
            f"have only the leading dimensions {shape[system.mapped :]} in common."
        )
    if dims is not None:
        rows, errors = attempt(dims)
    if dims is None or (system.batch_dims is None and not errors.max() <= limit):
        dims = _batch_dims(apply, b, system.mapped, len(shape), eps)
        system.known.clear()
        system.known.update({key: dims} if dims > system.mapped else {})
        rows, errors = attempt(dims)
    if not (worst := float(errors.max())) <= limit:
        raise RetapeError(
            f"The linear solve for a derivative of {system.name} did not converge: its relative "
            f"residual is {worst:.3g}, above {limit:.3g}, in {int((errors > limit).sum())} of "
            f"{len(errors)} problems. The residual's Jacobian may be singular or badly conditioned "
            "at the solution, or batch_dims may join problems that are not independent. Otherwise "
            "use float64, or pass another linear_solve or linear_tolerance."
        )
    return linear.unflatten(rows, b)


def _shared_shape(tensors: Tensors) -> tuple[int, ...]:
    sizes = list(zip(*[x.shape for x in tensors], strict=False))
    count = next((k for k, size in enumerate(sizes) if len(set(size)) > 1), len(sizes))
    return tuple(tensors[0].shape[:count])


def _batch_dims(apply: Flat, like: list[Tensor], least: int, most: int, eps: float) -> int:
    """Return how many leading dimensions index independent problems.

    Scaling each problem by its own factor commutes with the Jacobian just if they are independent.
    """
    if most == least:
        return least
    probe = [uneven(x) - 1 for x in like]
    image = list(apply(probe))
    for dims in range(most, least, -1):
        rows, expected = linear.flatten(probe, dims), linear.flatten(image, dims)
        factors = 2 + torch.arange(len(rows), device=rows.device)[:, None].mul(2.4).sin()
        found = linear.flatten(list(apply(linear.unflatten(rows * factors, like))), dims) / factors
        size = expected.abs().amax(1)
        if ((found - expected).abs().amax(1) <= 16 * eps * (size + size.median())).all():
            return dims
    return least

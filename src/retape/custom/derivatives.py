"""Derivatives of functions of flat tensors, that work alike under autograd and `torch.func`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from retape._torch import custom_function as engine
from retape.custom.skeleton import is_continuous

Tensors = Sequence[Tensor]
Flat = Callable[[Tensors], Tensors]


def linearize(fn: Flat, point: Tensors, varied: Sequence[int]) -> tuple[Tensors, Flat]:
    """Return `fn(point)`, and the map from its cotangents to gradients of the `varied` tensors.

    The gradients are partial ones, and differentiable. `fn` runs with autograd on.
    """

    def partial(*values: Tensor) -> Tensors:
        replaced = dict(zip(varied, values, strict=True))
        return tuple(fn([replaced.get(k, x) for k, x in enumerate(point)]))

    point = [engine.unwrap_if_dead(x) for x in point]  # saved under a transform that has ended
    if engine.transforms_active():
        results, pull, *_ = torch.func.vjp(partial, *[point[k] for k in varied])
        return results, lambda cotangents: pull(tuple(cotangents))
    create_graph = torch.is_grad_enabled()
    copy = torch.clone if create_graph or engine.forward_mode_active() else torch.detach
    with torch.enable_grad():  # torch.func would refuse to run under saved-tensor hooks
        variables = [copy(point[k]).requires_grad_() for k in varied]
        results = partial(*variables)
    return results, lambda cotangents: gradients(results, variables, cotangents, create_graph)


def vjp(fn: Flat, point: Tensors, varied: Sequence[int], cotangents: Tensors) -> Tensors:
    """Return the gradients of the `varied` tensors in `point`, as `linearize` gives them."""
    return linearize(fn, point, varied)[1](cotangents) if varied else ()


def gradients(results: Tensors, variables: Tensors, given: Tensors, create_graph: bool) -> Tensors:
    """Like `autograd.grad`, with zeros for whatever is not connected, and keeping the graph."""
    pairs = [(y, g) for y, g in zip(results, given, strict=True) if y.requires_grad]
    if not pairs:
        return tuple(torch.zeros_like(variable) for variable in variables)
    outputs, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(
        outputs, variables, grads, True, create_graph, materialize_grads=True
    )


def jvp(fn: Flat, point: Tensors, varied: Sequence[int], tangents: Tensors, like: Any) -> Tensors:
    """Return the tangents of the results of `fn`, which have the shapes of `like`.

    Forward mode cannot nest inside a jvp rule. But a vjp is linear, so its own vjp is the jvp.
    """
    zeros = [torch.zeros_like(result) for result in like]
    if not varied:
        return zeros
    return vjp(lambda given: vjp(fn, point, varied, given), zeros, range(len(zeros)), tangents)


def uneven(like: Tensor, phase: int = 0) -> Tensor:
    """Return fixed weights between 1/2 and 3/2, since many functions ignore a shift or a scale."""
    angles = torch.arange(phase, phase + like.numel(), device=like.device)
    return (1 + angles.cos().view(like.shape) / 2).to(like.dtype)


def differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether any element is off by more than `tolerance` of its own or the usual size."""
    if found.shape != expected.shape:
        return True
    size = expected.abs()
    wrong = (found - expected).abs() > tolerance * (size + size.nanmean())
    return bool(engine.plain(wrong).any())


def as_tangents(fn: Flat, operands: Tensors) -> Tensors:
    """Return `fn(operands)` from a Function's `jvp`, visibly to enclosing forward transforms.

    PyTorch runs a `jvp` with forward mode off at every level, and would take its derivative to be
    zero. It turns the outer levels on again for a Function that is applied there.
    """
    if engine.forward_mode_depth() < 2:
        return fn(operands)
    results = deferred(lambda values, used: _pick(fn(values), used), operands, ())
    # For the dimensions that vmap moves next. The caller of `jvp` restores the setting.
    engine.set_forward_grad_enabled(True)
    return results


def _pick(results: Tensors, used: Sequence[int] | None) -> Tensors:
    return results if used is None else [results[k] for k in used]


def deferred(fn: Callable[[Tensors, Any], Tensors], operands: Tensors, known: Tensors) -> Tensors:
    """Return the `known` results of `fn`, which runs only when a derivative reaches them.

    `fn([*operands, *known], used)` returns the results at the positions `used`, or all for None.
    If none are known, it is run at once.
    """
    return _Deferred.apply(fn, len(operands), *operands, *[x.detach() for x in known])  # type: ignore[no-any-return, no-untyped-call]


class _Deferred(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(fn: Any, count: int, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in operands[count:] or fn(operands, None))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.fn, _, *operands = inputs
        ctx.like = [(x.shape, x.dtype, x.device) for x in output]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, flags, fn = ctx.saved_tensors, ctx.needs_input_grad[2:], ctx.fn
        count = len(operands)
        varied = [k for k in range(count) if flags[k]]
        given = {k: grad for k, grad in enumerate(grads) if grad is not None}
        used = list(given)
        results = vjp(lambda xs: fn(xs, used), operands, varied, [*given.values()]) if used else ()
        found = dict(zip(varied, results, strict=False))
        return None, None, *[found.get(k) for k in range(count)]

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        operands, fn, shapes = ctx.saved_tensors, ctx.fn, ctx.like
        count = len(operands)
        given = {k: t for k, t in enumerate(tangents) if t is not None}
        varied = [k for k in given if is_continuous(operands[k])]

        def derivative(values: Tensors) -> Tensors:
            like = [torch.empty(size, dtype=dtype, device=at) for size, dtype, at in shapes]
            return jvp(lambda xs: fn(xs, None), values[:count], varied, values[count:], like)

        return tuple(as_tangents(derivative, [*operands, *[given[k] for k in varied]]))

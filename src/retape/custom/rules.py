"""Run a call's backward or jvp rule on given tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from retape._core.errors import RetapeError
from retape._torch.custom_function import transforms_active, versions
from retape.custom import ambient, writes
from retape.custom.call import Call
from retape.custom.gradients import LEFT_OUT, Matcher, Needs, input_gradients, wanted_inputs
from retape.custom.signature import Rule
from retape.custom.skeleton import (
    Container,
    Made,
    ModuleSkeleton,
    Skeleton,
    fill,
    is_continuous,
    paths,
)

Pool = dict[int, Any]


def pull(call: Call, pool: Pool, grads: Sequence[Tensor], ctx: Any) -> list[Tensor | None]:
    """Return the gradient of each input, given those of the outputs."""
    rule = call.backward
    if rule is None:
        raise _no_rule(call, "backward")
    if rule.flat:
        return rule.fn(call, pool, grads, wanted_inputs(ctx))  # type: ignore[no-any-return]
    if type(call.output) is int:
        grad = grads[0]
    else:
        grad = _derivative(call.output, dict(zip(call.outputs, grads, strict=True)))
    named = {"needs": Needs(call, wanted_inputs(ctx))} if rule.asks_needs else {}
    if call.watch is None:
        result = _invoke(call, rule, pool, grads, grad, named, {})
    else:
        invoke = functools.partial(_invoke, call, rule, pool, grads, grad, named)
        result = call.watch.guard(rule.title, invoke)
    return input_gradients(call, result, ctx)


def push(call: Call, pool: Pool, given: Pool, blanks: Any) -> list[Tensor | None]:
    """Return the tangent of each output, given those of some inputs."""
    rule = call.jvp
    if rule is None:
        raise _no_rule(call, "jvp")
    if rule.flat:
        found = rule.fn(call, pool, given)
        return [blanks[index].tangent(found.get(index)) for index in call.outputs]
    tangents = [given[i] if i in given else blanks[i].zeros() for i in range(len(call.shapes))]
    by_name = {}
    for position, name in enumerate(call.forward.names):
        by_name[name] = _derivative(call.arguments[position], tangents)
        if position in call.forward.spread:
            by_name = {**(by_name[name] or {}), **by_name}
    result = _invoke(call, rule, pool, tangents, by_name, {}, {})
    found = dict.fromkeys(call.outputs, LEFT_OUT)
    shapes = {index: blanks[index].shape for index in call.outputs}
    Matcher(rule.title, "tangent", shapes, found).put(call.output, result, "output")
    for path, index in paths(call.output, "output"):
        if found[index] is LEFT_OUT and blanks[index].continuous:
            raise RetapeError(
                f"{rule.title} returned no tangent for `{path}`. Return it, or None for zero."
            )
    return [blanks[index].tangent(found[index]) for index in call.outputs]


def _invoke(
    call: Call, rule: Rule, pool: Pool, given: Any, first: Any, named: Any, made: Made
) -> Any:
    """Call `rule` with `first`, which holds the tensors `given`, and with what it names."""
    if len(pool) > 1 and _is_eager(call):
        pool = independent(pool)
    kept = call.kept
    for name in rule.names:
        if name in kept:
            part = kept[name]
            named[name] = pool[part] if type(part) is int else fill(part, pool, made)
    buffers = writes.copied_buffers(made) if call.successors and _is_eager(call) else []
    leading = (named.pop(rule.owner), first) if rule.owner else (first,)
    before = versions(given)
    if call.precision or ambient.autocast_enabled():
        run = functools.partial(rule.fn, *leading, **named)
        result = ambient.with_autocast(call.precision or {}, run)
    else:
        result = rule.fn(*leading, **named)
    if versions(given) != before:
        raise write_error(rule, "gradient" if rule is call.backward else "tangents")
    if made and not call.is_rerun:
        containers = [name for name in call.forward.names if type(kept.get(name)) is Container]
        arguments = {name: kept[name] for name in containers if name != call.forward.keywords}
        writes.refuse_lost_edits(rule.title, arguments, made)
        writes.pass_on_statistics(buffers)
        writes.write_back(made, writes.assignments(made))
    return result


def write_error(rule: Rule, what: str) -> RetapeError:
    return RetapeError(
        f"{rule.title} wrote in place to the {what} that it was given, which other operations "
        "may share. Use an out-of-place operation, or work on a clone."
    )


def _is_eager(call: Call) -> bool:
    return not (is_dynamo_compiling() or call.transformed or transforms_active())


def independent(pool: Pool) -> Pool:
    """Return aliases of which none is computed from another, if that could matter.

    A rule may call `autograd.grad` on its arguments. If `x` came from `weight`, that would count
    the path through `x` as well, and the outer backward pass would then count it again.
    """
    tracked = {i: x for i, x in pool.items() if isinstance(x, Tensor) and x.requires_grad}
    if len(tracked) < 2 or len({id(x) for x in tracked.values() if x.is_leaf}) == len(tracked):
        return pool
    with torch.enable_grad():
        return {**pool, **{index: _alias(tensor) for index, tensor in tracked.items()}}


def _alias(tensor: Tensor) -> Tensor:
    has_views = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.view_as(tensor) if has_views else tensor.clone()


class Blank:
    """What it takes to make a derivative for a tensor, without keeping the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.continuous = is_continuous(tensor)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def tangent(self, given: Any) -> Tensor | None:
        if not self.continuous:
            return None
        if not isinstance(given, Tensor):
            return self.zeros()
        # A copy, since a later write to the output would also reach an input's tangent.
        return given.to(self.dtype, copy=True)


def _derivative(skeleton: Skeleton, pool: Any) -> Any:
    """Like `fill`, but with None for constants, and a dict by parameter name for a module."""
    if isinstance(skeleton, int):
        return pool[skeleton]
    if isinstance(skeleton, Container):
        parts = [_derivative(child, pool) for child in skeleton.children.values()]
        return skeleton.rebuild(parts, skeleton.context)
    if isinstance(skeleton, ModuleSkeleton):
        return {path[1:]: pool[index] for path, index in paths(skeleton, "")}
    return None


def _no_rule(call: Call, kind: str) -> RetapeError:
    name = call.forward.name
    mode = "Forward-mode differentiation" if kind == "jvp" else "A backward pass"
    fix = f"a `{kind}` method" if call.forward.owner else f"one with @{name.split('.')[-1]}.{kind}"
    return RetapeError(
        f"{mode} reached {name}, which had no {kind} rule when called. Define {fix}."
    )

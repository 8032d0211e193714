"""Call a backward or jvp rule on given tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from retape._core.errors import RetapeError
from retape._torch.custom_function import transforms_active, version, versions
from retape.custom import ambient, snapshot
from retape.custom.call import Call
from retape.custom.gradients import LEFT_OUT, Matcher, Needs, input_gradients, wanted_inputs
from retape.custom.signature import Rule
from retape.custom.skeleton import (
    Container,
    Copies,
    ModuleSkeleton,
    Skeleton,
    is_continuous,
    paths,
    unflatten,
)

Pool = dict[int, Any]
"""Some of the tensors of a call, by their indices in its pool."""


def call_backward(call: Call, pool: Pool, grads: Sequence[Tensor], ctx: Any) -> list[Tensor | None]:
    """Return the gradient of each input, given those of the outputs."""
    rule = call.backward
    if rule is None:
        raise _no_rule(call, "backward")
    if rule.is_raw:
        return rule.fn(call, pool, grads, wanted_inputs(ctx))  # type: ignore[no-any-return]
    if type(call.output) is int:
        grad = grads[0]
    else:
        grad = _derivative(call.output, dict(enumerate(grads, call.outputs.start)))
    named = {"needs": Needs(call, wanted_inputs(ctx))} if rule.asks_needs else {}
    if call.watch is None:
        result = _invoke(call, rule, pool, grads, grad, named, {})
    else:
        invoke = functools.partial(_invoke, call, rule, pool, grads, grad, named)
        result = call.watch.guard(rule.title, invoke)
    return input_gradients(call, result, ctx)


def call_jvp(call: Call, pool: Pool, given: Pool, metas: Any) -> list[Tensor | None]:
    """Return the tangent of each output, given those of some inputs."""
    rule = call.jvp
    if rule is None:
        raise _no_rule(call, "jvp")
    if rule.is_raw:
        found = rule.fn(call, pool, given)
        return [metas[index].tangent(found.get(index)) for index in call.outputs]
    tangents = [given[i] if i in given else metas[i].zeros() for i in range(len(call.shapes))]
    by_name = {name: _derivative(part, tangents) for name, part in call.arguments.items()}
    for name in call.forward.spread:
        by_name = {**(by_name[name] or {}), **by_name}
    result = _invoke(call, rule, pool, tangents, by_name, {}, {})
    matcher = Matcher(rule.title, "tangent", [meta.shape for meta in metas])
    matcher.put(call.output, result, "output")
    for path, index in paths(call.output, "output"):
        if matcher.found[index] is LEFT_OUT and metas[index].is_continuous:
            raise RetapeError(
                f"{rule.title} returned no tangent for `{path}`. Return it, or None for zero."
            )
    return [metas[index].tangent(matcher.found[index]) for index in call.outputs]


def _invoke(
    call: Call, rule: Rule, pool: Pool, given: Any, first: Any, named: Any, copies: Copies
) -> Any:
    """Call `rule` with `first`, which holds the tensors `given`, and with the values it names."""
    forward = call.forward
    if len(pool) > 1 and _is_eager(call):
        pool = _independent(pool)
    for name in rule.names:
        if name in call.kept:
            part = call.kept[name]
            named[name] = pool[part] if type(part) is int else unflatten(part, pool, copies)
    buffers = snapshot.copied_buffers(copies) if call.successors and _is_eager(call) else []
    leading = (named.pop(forward.owner), first) if forward.owner else (first,)
    before = versions(given)
    if call.autocast or ambient.autocast_settings():
        result = ambient.with_autocast(call.autocast, functools.partial(rule.fn, *leading, **named))
    else:
        result = rule.fn(*leading, **named)
    if versions(given) != before:
        raise RetapeError(
            f"{rule.title} wrote in place to the "
            f"{'gradient' if rule is call.backward else 'tangents'} that it was given, which other "
            "operations may share. Use an out-of-place operation, or work on a clone."
        )
    if copies and not call.is_rerun:
        # Its stash, its output and its dict of keywords are the rule's own to edit.
        named = {n: x for n, x in call.kept.items() if n in forward.index and n != forward.keywords}
        snapshot.refuse_edits(rule.title, named, copies)
        snapshot.write_back(copies, snapshot.assignments(copies))
        for copied, real, old_version in buffers:
            if version(copied) != old_version:
                real.detach().copy_(copied.detach())
    return result


def _is_eager(call: Call) -> bool:
    return not (is_dynamo_compiling() or call.transformed or transforms_active())


def _independent(pool: Pool) -> Pool:
    """Return aliases of which none is computed from another, if that could matter.

    A rule may call `autograd.grad` on its arguments. If `x` came from `weight`, that would count
    the path through `x` as well, and the outer backward pass would then count it again.
    """
    tracked = {i: x for i, x in pool.items() if isinstance(x, Tensor) and x.requires_grad}
    if len(tracked) < 2 or len({id(x) for x in tracked.values() if x.is_leaf}) == len(tracked):
        return pool
    with torch.enable_grad():
        for index, x in tracked.items():
            has_views = x.layout == torch.strided and not x.is_nested
            tracked[index] = x.view_as(x) if has_views else x.clone()
    return pool | tracked


class TensorMeta:
    """What it takes to make a derivative for a tensor, without keeping the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.is_continuous = is_continuous(tensor)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def tangent(self, given: Any) -> Tensor | None:
        if not self.is_continuous:
            return None
        # A copy, since a later write to the output would also reach an input's tangent.
        return given.to(self.dtype, copy=True) if isinstance(given, Tensor) else self.zeros()


def _derivative(skeleton: Skeleton, pool: Any) -> Any:
    """Like `unflatten`, but with None for constants, and a dict by parameter name for a module."""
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

"""Run a call's backward or jvp rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from retape._core import tags
from retape._core.errors import RetapeError
from retape._torch import custom_function as engine
from retape._torch.custom_function import versions
from retape._torch.modes import never_compile
from retape.custom import autocast, history
from retape.custom.call import Call, is_continuous
from retape.custom.gradients import LEFT_OUT, Matcher, Needs, input_gradients, wanted_inputs
from retape.custom.signature import Rule
from retape.custom.skeleton import Container, ModuleSkeleton, Skeleton, StandIn, fill, paths
from retape.custom.snapshot import INTERMEDIATES, Records, withhold_ambiguous


def tag_saved(call: Call, pool: Sequence[Tensor], listener: tags.Listener) -> None:
    """Give each tensor that is about to be saved the name that the rule knows it by."""
    for name, skeleton in call.kept.items():
        for path, index in paths(skeleton, name):
            label = path[len(name) + 1 :] if name == call.forward.owner else name
            listener.tag(pool[index], label, {}, True)


@never_compile
def run_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """Return None, for `ctx.call` itself, and then the gradient of each of its inputs."""
    call: Call = ctx.call
    rule = call.backward
    if rule is None:
        raise _no_rule(call, "backward")
    named = {}
    if rule.asks_needs:
        named["needs"] = Needs(call, wanted_inputs(ctx, call.input_count))
    # Under torch.func every backward builds a graph, whether or not anything will use it.
    higher_order = torch.is_grad_enabled() and not (call.transformed or engine.transforms_active())
    given = history.tracked(grads) if higher_order else grads
    if type(call.output) is int:
        grad = given[0]
    else:
        grad = _derivative(call.output, dict(enumerate(given, call.first_output)))
    stamp = versions(given)
    result = _invoke(call, rule, ctx, grad, named)
    if versions(given) != stamp:
        raise edited_error(rule, "gradient")
    gradients = input_gradients(call, result, ctx, call.shapes)
    if higher_order:
        history.refuse_untracked(call, gradients)
    return None, *gradients


def run_jvp(ctx: Any, tangents: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Return the tangents of the outputs of `ctx.call`, given those of its inputs."""
    call: Call = ctx.call
    rule = call.jvp
    if rule is None:
        raise _no_rule(call, "jvp")
    if engine.forward_mode_depth() > 1:
        raise RetapeError(
            f"{call.forward.name} is under two forward-mode transforms, and PyTorch would take "
            "the derivative of a custom jvp rule to be zero. Use reverse mode for one of them: "
            "jacfwd(jacrev(f)), or hessian(f)."
        )
    by_name = {}
    for position, name in enumerate(call.forward.names):
        by_name[name] = _derivative(call.arguments[position], tangents)
        if position in call.forward.spread:
            by_name = {**by_name[name], **by_name}
    stamp = versions(tangents)
    result = _invoke(call, rule, ctx, by_name, {})
    if versions(tangents) != stamp:
        raise edited_error(rule, "tangents")

    outputs = dict(enumerate(ctx.blanks[call.first_output :], call.first_output))
    found = dict.fromkeys(outputs, LEFT_OUT)
    shapes = {index: blank.shape for index, blank in outputs.items()}
    Matcher(rule.title, "tangent", shapes, found).put(call.output, result, "output")
    for path, index in paths(call.output, "output"):
        if found[index] is LEFT_OUT and outputs[index].continuous:
            raise RetapeError(
                f"{rule.title} returned no tangent for `{path}`. Return it, or None for zero."
            )
    return tuple(blank.tangent(found[index]) for index, blank in outputs.items())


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


def saved_tensors(call: Call, rule: Rule, ctx: Any) -> Sequence[Tensor]:
    """Return `ctx.saved_tensors`, or say by name what was changed since it was saved."""
    try:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    except RuntimeError as error:
        if isinstance(error, RetapeError) or "modified by an inplace" not in str(error):
            raise
        names = ", ".join(dict.fromkeys(f"`{call.path(index)}`" for index in call.saved))
        raise RetapeError(
            f"{rule.title} needs {names}, and one was changed in place after the forward, so the "
            f"gradient would be wrong. Change a clone, or wait until after backward. ({error})"
        ) from error


def independent(saved: Sequence[Any]) -> Sequence[Any]:
    """Return aliases of which none is computed from another, if that could matter.

    A rule may call `autograd.grad` on its arguments. If `x` came from `weight`, that would count
    the path through `x` as well, and the outer backward pass would then count it again.
    """
    tracked = [x for x in saved if isinstance(x, Tensor) and x.requires_grad]
    if len(tracked) < 2 or len({id(x) for x in tracked if x.is_leaf}) == len(tracked):
        return saved
    with torch.enable_grad():
        return [_alias(x) if isinstance(x, Tensor) and x.requires_grad else x for x in saved]


def _alias(tensor: Tensor) -> Tensor:
    has_views = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.view_as(tensor) if has_views else tensor.clone()


def _invoke(call: Call, rule: Rule, ctx: Any, first: Any, named: dict[str, Any]) -> Any:
    pool = dict(zip(call.saved, saved_tensors(call, rule, ctx), strict=True))
    if rule is call.backward and call.variables and (name := rule.shared.changed(call.variables)):
        raise RetapeError(
            f"{rule.title} uses the outside variable `{name}`, which has changed since the forward "
            "used it. Pass it as an argument, or stash it, and name it in the rule."
        )
    eager = not (is_dynamo_compiling() or call.transformed or engine.transforms_active())
    if torch.is_grad_enabled() or engine.forward_mode_active():
        if eager:
            history.refuse_varying_numbers(call, pool, ctx)
        if call.derived:
            history.restore(call, pool, ctx)
    if eager:
        pool = dict(zip(pool, independent(list(pool.values())), strict=True))
    stand_ins: dict[Any, StandIn] = {}
    for name in rule.names:
        if name in call.kept:
            named[name] = fill(call.kept[name], pool, stand_ins)
    records = []
    if stand_ins:
        withhold_ambiguous(stand_ins)
        if eager:
            records = [Records(s) for s in stand_ins.values() if INTERMEDIATES in vars(s.real)]
    leading = (named.pop(rule.owner), first) if rule.owner else (first,)
    if call.precision or autocast.any_enabled():
        result = autocast.run_under(call.precision or {}, lambda: rule.fn(*leading, **named))
    else:
        result = rule.fn(*leading, **named)
    for record in records:
        record.write_back()
    for stand_in in stand_ins.values():
        stand_in.write_back()
    return result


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


def edited_error(rule: Rule, what: str) -> RetapeError:
    return RetapeError(
        f"{rule.title} wrote in place to the {what} that it was given, which other operations "
        "may share. Use an out-of-place operation, or work on a clone."
    )

"""Join a call to autograd.

Under the compiler or a transform the forward runs first, as ordinary code, and a Function then
gives history to its outputs. Other calls take eager.py, or if they are simple enough, shortcut.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from retape._core.errors import RetapeError
from retape._torch import custom_function as engine
from retape._torch.modes import never_compile
from retape._torch.tracing import call_untraced, leave_transform, traced_for_export
from retape.custom import forward as forwards
from retape.custom.call import Call
from retape.custom.closures import closure_error
from retape.custom.eager import Eager
from retape.custom.history import run_backward, run_jvp
from retape.custom.rules import Blank
from retape.custom.shortcut import Shortcut
from retape.custom.signature import Forward, Rule
from retape.custom.trace import nested


class Operation:
    """A forward and its rules."""

    def __init__(self, forward: Forward, node_name: str) -> None:
        self.forward = forward
        self.backward: Rule | None = None
        self.jvp: Rule | None = None
        self._eager = engine.unwrapped(Eager, node_name)
        self._shortcut = engine.unwrapped(Shortcut, node_name)

    def function_classes(self) -> list[type]:
        return [self._eager.__self__, self._shortcut.__self__]

    @never_compile
    def call(self, values: Sequence[Any]) -> Any:
        """Call the forward with a value for each of its parameters."""
        transformed = engine.transforms_active() or engine.forward_mode_active()
        call = Call(self.forward, self.backward, self.jvp, values, transformed)
        if is_dynamo_compiling():
            return call.finish(_call_compiled(call))
        if transformed:
            with nested():
                return call.finish(_call_transformed(call))
        if is_exporting() and call.recording:
            raise export_error("torch.export", self.forward.name)
        rule, inputs = self.backward, map(engine.unwrap_if_dead, call.inputs)
        is_simple = rule and rule.is_simple and () in rule.reader.stateless
        if is_simple and call.is_flat and call.recording and () in self.forward.reader.stateless:
            outputs = self._shortcut.apply(call, *inputs)
            return call.finish(outputs) if call.outputs else outputs[0]
        return call.finish(self._eager.apply(call, *inputs))


def export_error(tool: str, name: str) -> RetapeError:
    """Return the error for a tool that keeps only the operations of a forward."""
    return RetapeError(
        f"{tool} would record the forward of {name} without its rule, so the result would have "
        "other gradients. For inference, run it under torch.no_grad(). To train, use torch.compile."
    )


def _call_compiled(call: Call) -> Sequence[Tensor]:
    if call.transformed:
        leave_transform(
            "A retape.function or CustomModule cannot be compiled under torch.func or forward-mode "
            "differentiation, where the compiler drops custom rules."
        )
        return _call_transformed(call)
    if call.recording and traced_for_export():
        raise export_error("torch.export", call.forward.name)
    inputs = call.inputs
    pool = forwards.run(call, inputs)
    outputs = pool[len(inputs) : call.outputs.stop]
    if call.recording and any(output.requires_grad for output in outputs):
        raise closure_error(call.forward.name)
    if not (outputs and call.recording and any(x.requires_grad for x in inputs)):
        return outputs
    pool = [*inputs, *[tensor.detach() for tensor in pool[len(inputs) :]]]
    # The compiler does not notice a write to what a Function saved, but does for a product. These
    # products are never used, so they are checked while tracing and then dropped.
    zero = next(x for x in inputs if x.requires_grad).sum() * 0
    witnesses = [zero.to(pool[index].device) * pool[index] for index in call.saved]
    # Views, since the compiler refuses a Function that gets one tensor twice.
    operands = [tensor.view_as(tensor) for tensor in pool]
    outputs = _Compiled.apply(call, *operands, *witnesses)  # type: ignore[no-untyped-call]
    return [call_untraced(_first_order, y) if y.requires_grad else y for y in outputs]


def _first_order(output: Tensor) -> Tensor:
    """The compiler traces a rule with autograd off, and `backend="eager"` then runs it so."""
    output.register_hook(_refuse_higher_order)
    return output


def _refuse_higher_order(grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RetapeError(
            "A compiled retape.function or CustomModule was differentiated with create_graph=True, "
            "and the compiler would leave its rule out of a higher derivative. Do not compile it."
        )


class _Compiled(torch.autograd.Function):
    """Gives history to outputs that are already computed. The compiler refuses any with a `jvp`."""

    @staticmethod
    def forward(ctx: Any, call: Call, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*[operands[index] for index in call.saved])
        return tuple([operands[index].clone() for index in call.outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _padded(ctx, run_backward(ctx, *grads))


def _call_transformed(call: Call) -> Sequence[Tensor]:
    inputs = call.inputs
    with engine.memory_access_allowed():
        pool = forwards.run(call, inputs)
    outputs = pool[len(inputs) : call.outputs.stop]
    if call.recording and any(map(engine.requires_grad_at_any_level, outputs)):
        raise closure_error(call.forward.name)
    if call.derived or call.numbers or call.hidden:  # `grad` always builds a graph of its backward
        call.saved += [i for i in range(len(inputs)) if i not in (*call.saved, *call.edited)]
    extras = [extra.detach() for extra in pool[call.outputs.stop :]]
    return _Transformed.apply(call, *inputs, *outputs, *extras)  # type: ignore[no-any-return, no-untyped-call]


class _Transformed(torch.autograd.Function):
    """Like `_Compiled`, for `torch.func` and forward mode.

    Inside a Function the transforms are suspended, and would take a closed-over tensor for a
    constant. Outside, its derivative reaches the outputs, where it can be refused.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(operands[index].clone() for index in call.outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call, *pool = inputs
        pool[call.outputs.start : call.outputs.stop] = output
        ctx.call = call
        ctx.blanks = [Blank(tensor) for tensor in pool]
        ctx.set_materialize_grads(False)  # so that `jvp` can tell no tangent from a zero one
        ctx.save_for_backward(*[pool[index] for index in call.saved])
        ctx.save_for_forward(*[pool[index] for index in call.saved])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.call.outputs, grads, strict=True)
        found = run_backward(ctx, *[ctx.blanks[i].zeros() if g is None else g for i, g in pairs])
        return _padded(ctx, found)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        if any(tangents[index] is not None for index in call.outputs):
            raise closure_error(call.forward.name)
        return run_jvp(ctx, tangents[: len(call.shapes)])


def _padded(ctx: Any, found: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    flags = ctx.needs_input_grad
    return tuple([found[k] if k < len(found) and flags[k] else None for k in range(len(flags))])

"""A faster way through the commonest eager call: tensors and atoms in, and one tensor out.

On small tensors it saves a third of what a custom function adds to a hand-written Function, and so
it is written in plain loops. Whatever is out of the ordinary, it hands over to the general code.
"""

from typing import Any

import torch
from torch import Tensor

from retape._core import tags
from retape._torch import custom_function as engine
from retape._torch.custom_function import mark
from retape._torch.modes import never_compile
from retape.custom import ambient, eager, forward, rules
from retape.custom.frame import Frame
from retape.custom.gradients import input_gradients
from retape.custom.history import run_backward


class Shortcut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        if call.has_run or call.precision or tags.active.listener is not None:
            return eager.Eager.forward(ctx, call, *inputs)
        values, pool, marks = [], [], []
        call.shapes = shapes = []
        for part in call.arguments:
            if type(part) is int:
                tensor = inputs[part]
                shapes.append(tensor.shape)
                marks.append(mark(tensor))
                pool.append(tensor.detach() if tensor.requires_grad else tensor)
            values.append(pool[part] if type(part) is int else part[0])
        frame = Frame(call.forward, values, ())
        engine.set_grad_enabled(True)  # see closures.py
        result = frame.run()
        if type(result) is not Tensor or result.requires_grad or list(map(mark, pool)) != marks:
            frame.wanted, before = call.backward.names, [version for version, _ in marks]
            forward.record(call, frame, result, inputs, pool, before, {})
            return eager.attach(ctx, call, inputs, pool)
        output, storage, saved = result.detach(), engine.storage_id(result), []
        for _, other in marks:
            if other == storage:
                output = output.clone()
        for _, position in call.backward.sources:
            if position is None:
                saved.append(output)
            elif type(call.arguments[position]) is int:
                saved.append(inputs[call.arguments[position]])
        ctx.save_for_backward(*saved)
        call.values = call.inputs = ()
        call.has_run, call.output, ctx.call = True, len(inputs), call
        return (output,)

    @staticmethod
    @never_compile
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call
        is_special = torch.is_grad_enabled() or engine.forward_mode_active()
        if call.outputs or is_special or ambient.autocast_enabled():
            return run_backward(_completed(ctx), *grads)
        try:
            saved = ctx.saved_tensors
        except RuntimeError:  # which the general code explains
            return run_backward(_completed(ctx), *grads)
        if len(saved) > 1:
            saved = [*rules.independent(dict(enumerate(saved))).values()]
        rule, named, tensors = call.backward, {}, iter(saved)
        for name, position in rule.sources:
            part: Any = 0 if position is None else call.arguments[position]
            named[name] = next(tensors) if type(part) is int else part[0]
        before = mark(grads[0])
        if rule.owner:
            result = rule.fn(named.pop(rule.owner), grads[0], **named)
        else:
            result = rule.fn(grads[0], **named)
        if mark(grads[0]) != before:
            raise rules.write_error(rule, "gradient")
        return None, *input_gradients(call, result, ctx)


def _completed(ctx: Any) -> Any:
    """Fill in what the shortcut left out of the call."""
    call = ctx.call
    if not call.outputs:
        call.outputs = range(call.output, call.output + 1)
        sources = call.backward.sources
        call.kept = {n: call.output if k is None else call.arguments[k] for n, k in sources}
        call.saved = [part for part in call.kept.values() if type(part) is int]
    return ctx

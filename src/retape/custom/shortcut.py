"""A short route for the commonest kind of call, where the general code's overhead would show most.

Such a call takes tensors and atoms, returns one tensor, and stashes nothing. The first one goes
the general way, and its `Call` then serves as a template for all with the same argument types.
This route decides nothing: on anything out of the ordinary it hands over to the general code.
"""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from retape._torch.custom_function import (
    never_compiled_alone,
    set_grad_enabled,
    storage_id_of,
    transforms_active,
    version_of,
)
from retape.custom import autocast
from retape.custom.call import Call
from retape.custom.frame import Frame, running
from retape.custom.gradients import input_gradients
from retape.custom.rules import edited_error, run_backward, saved_tensors
from retape.custom.skeleton import ATOMS


class Unusual(Exception):
    """Hands a call over, with the version stamp and the result of its forward if that has run."""


class Shortcut:
    """Where the values that a forward and its rule need are, among the arguments of a call."""

    def __init__(self, template: Call) -> None:
        assert template.backward is not None
        self.template = template
        self.rule = template.backward
        forward, kept = template.forward, template.kept
        self.fn, self.invoke = forward.fn, forward.invoke
        self.positions = [i for i, s in enumerate(template.arguments) if isinstance(s, int)]
        first, last = self.positions[0], self.positions[-1]
        adjacent = last - first == len(self.positions) - 1  # as a lone tensor is
        self.inputs_of = operator.itemgetter(
            *([slice(first, last + 1)] if adjacent else self.positions)
        )
        self.inputs = [(forward.names[at], index) for index, at in enumerate(self.positions)]
        saved = {name: s for name, s in kept.items() if isinstance(s, int)}
        self.saved = list(saved.values())
        self.unpacked = [(name, index) for index, name in enumerate(saved)]
        self.options = [(n, forward.index[n]) for n in kept if n not in saved]
        self.frame = Frame((), forward.taken, ())

    def as_call(self, options: dict[str, Any], shapes: list[torch.Size]) -> Call:
        """Return the `Call` that the general code would have made."""
        call = copy.copy(self.template)
        call.kept = {**call.kept, **{name: (value,) for name, value in options.items()}}
        call.shapes, call.precision = shapes, None
        return call

    @staticmethod
    def fits(call: Call, types: Sequence[type]) -> bool:
        """Return whether a finished call can be the template for others."""
        forward, rule = call.forward, call.backward
        return (
            rule is not None
            and call.differentiated
            and isinstance(call.output, int)
            and not (forward.has_aux or rule.asks_needs or rule.shared.places)
            and forward.taken.issuperset(rule.names)
            and all(kind in ATOMS or issubclass(kind, Tensor) for kind in types)
        )


class Short(torch.autograd.Function):
    """Loops, not comprehensions or `map`: over a few items they are measurably faster."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Shortcut, Sequence[Any]], *inputs: Tensor) -> Tensor:
        shortcut, values = job
        passed = [*values]
        stamp, storages, shapes = [], [], []
        for position in shortcut.positions:
            tensor = values[position]
            try:
                stamp.append(version_of(tensor))
                storages.append(storage_id_of(tensor))
            except RuntimeError:  # an inference tensor, or one without storage
                raise Unusual from None
            shapes.append(tensor.shape)
            if tensor.requires_grad:
                passed[position] = tensor.detach()

        set_grad_enabled(True)
        frames = running.frames
        frames.append(shortcut.frame)
        try:
            output = shortcut.invoke(shortcut.fn, *passed)
        finally:
            frames.pop()
        now = []
        for tensor in inputs:
            now.append(version_of(tensor))
        if now != stamp or type(output) is not Tensor or output.requires_grad:
            raise Unusual(stamp, output)
        try:
            shared = storage_id_of(output) in storages
        except RuntimeError:
            raise Unusual(stamp, output) from None
        output = output.clone() if shared else output.detach()

        options, saved, pool = {}, [], (*inputs, output)
        for name, position in shortcut.options:
            options[name] = values[position]
        for index in shortcut.saved:
            saved.append(pool[index])
        ctx.state = shortcut, options, shapes
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shortcut, options, shapes = ctx.state
        if (
            torch.is_grad_enabled()
            or transforms_active()
            or autocast.any_enabled()
            or grad.is_inference()
        ):
            ctx.call = shortcut.as_call(options, shapes)
            return run_backward(ctx, grad)
        rule, named = shortcut.rule, {**options}
        saved = saved_tensors(shortcut.template, rule, ctx)
        for name, index in shortcut.unpacked:
            named[name] = saved[index]
        stamp = version_of(grad)
        result = rule.fn(grad, **named)
        if version_of(grad) != stamp:
            raise edited_error(rule, "gradient")

        if type(result) is dict and len(result) == len(shapes):
            gradients = []
            for name, index in shortcut.inputs:
                gradient = result.get(name)
                if type(gradient) is not Tensor or gradient.shape != shapes[index]:
                    break
                gradients.append(gradient)
            else:
                return None, *gradients
        return None, *input_gradients(shortcut.template, result, ctx, shapes)

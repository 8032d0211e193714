"""A short route for the commonest kind of call, where the general code's overhead would show most.

Such a call takes tensors and atoms, stashes only tensors, and returns one tensor, perhaps with aux.
The first goes the general way, and its `Call` is the template for all with the same argument types.
This route decides nothing: on anything out of the ordinary it hands over to the general code.
"""

import copy
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from retape._torch.custom_function import (
    set_grad_enabled,
    storage_id_of,
    transforms_active,
    version_of,
)
from retape._torch.modes import never_compile
from retape.custom import autocast
from retape.custom.call import Call, without_history
from retape.custom.frame import Frame, running
from retape.custom.gradients import input_gradients
from retape.custom.rules import edited_error, independent, run_backward, saved_tensors
from retape.custom.skeleton import ATOMS
from retape.custom.variables import may_use_autograd


class Unusual(Exception):
    """Hands a call over, with the frame, stamp and result of its forward if that has run."""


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
        self.has_aux, self.taken = forward.has_aux, forward.taken
        self.stashed = [name for name in kept if name not in forward.taken]
        self.unsaved = [index for _, index in self.inputs if index not in self.saved]
        self.separates = len(saved) > 1 and may_use_autograd(self.rule.fn)
        self.idle_frame = Frame((), forward.taken, ())

    def as_call(self, atoms: list[Any], shapes: list[torch.Size], unsaved: Any) -> Call:
        """Return the `Call` that the general code would have made."""
        call = copy.copy(self.template)
        pairs = zip(call.arguments, atoms, strict=True)
        call.arguments = [old if isinstance(old, int) else (atom,) for old, atom in pairs]
        call.kept = {**call.kept, **{name: call.arguments[at] for name, at in self.options}}
        call.shapes, call.precision, call.unsaved = shapes, None, unsaved
        call.derived = range(call.input_count, call.first_output)
        return call

    @staticmethod
    def fits(call: Call, types: Sequence[type]) -> bool:
        """Return whether a finished call can be the template for others."""
        forward, rule = call.forward, call.backward
        return (
            rule is not None
            and call.differentiated
            and isinstance(call.output, int)
            and not (rule.asks_needs or rule.shared.places)
            and [call.kept.get(name) for name in rule.names if name not in forward.taken]
            == list(range(call.input_count, call.first_output))
            and all(kind in ATOMS or issubclass(kind, Tensor) for kind in types)
        )


class Short(torch.autograd.Function):
    """Loops, not comprehensions or `map`: over a few items they are measurably faster."""

    @staticmethod
    def forward(ctx: Any, job: list[Any], *inputs: Tensor) -> Tensor:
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
        stashed = shortcut.stashed
        frame = Frame(stashed, shortcut.taken, ()) if stashed else shortcut.idle_frame
        depth = len(frames)
        try:
            frames.append(frame)
            output = result = shortcut.invoke(shortcut.fn, *passed)
        finally:
            del frames[depth:]
        if shortcut.has_aux:
            if type(result) is not tuple or len(result) != 2:
                raise Unusual(frame, stamp, result)
            output, aux = result
            for part in aux.values() if type(aux) is dict else (aux,):
                if type(part) not in ATOMS and (type(part) is not Tensor or part.requires_grad):
                    aux = without_history(aux)
                    break
            job.append(aux)
        now: list[int] = []
        for position in shortcut.positions:
            tensor, alias = values[position], passed[position]
            if alias is not tensor and storage_id_of(alias) != storages[len(now)]:
                shortcut.template.refuse_new_data(len(now), tensor)
            now.append(version_of(tensor))
        if now != stamp or type(output) is not Tensor or output.requires_grad:
            raise Unusual(frame, stamp, result)
        pool, unsaved = [*inputs], []
        try:
            shared = storage_id_of(output) in storages
            if stashed:
                for name in stashed:
                    extra = frame.stashed.get(name)
                    if (
                        type(extra) is not Tensor
                        or extra.requires_grad
                        or version_of(extra) != frame.stamps[name][1][0]
                    ):
                        raise Unusual(frame, stamp, result)
                    pool.append(extra)
                for index in shortcut.unsaved:
                    unsaved.append((index, weakref.ref(inputs[index]), stamp[index]))
        except RuntimeError:
            raise Unusual(frame, stamp, result) from None
        output = output.clone() if shared else output.detach()
        pool.append(output)

        saved = []
        for position in shortcut.positions:
            passed[position] = None
        for index in shortcut.saved:
            saved.append(pool[index])
        ctx.state = shortcut, passed, shapes, unsaved
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    @never_compile
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shortcut, atoms, shapes, unsaved = ctx.state
        if (
            torch.is_grad_enabled()
            or transforms_active()
            or autocast.any_enabled()
            or grad.is_inference()
        ):
            ctx.call = shortcut.as_call(atoms, shapes, unsaved)
            return run_backward(ctx, grad)
        rule, named = shortcut.rule, {}
        for name, position in shortcut.options:
            named[name] = atoms[position]
        saved = saved_tensors(shortcut.template, rule, ctx)
        if shortcut.separates:
            saved = independent(saved)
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

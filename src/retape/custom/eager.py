"""An eager call. Its forward runs inside a Function, so that a Tape sees it as one step."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core import tags
from retape._core.errors import RetapeError
from retape._torch import custom_function as engine
from retape.custom import forward
from retape.custom.call import Call
from retape.custom.closures import closure_error, describe_leaf, leaves_behind
from retape.custom.history import run_backward
from retape.custom.skeleton import paths


class Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        if call.has_run:  # a Tape is remaking what was saved
            call = call.again()
        engine.set_grad_enabled(call.recording)  # see closures.py; `apply` restores the mode
        return attach(ctx, call, inputs, forward.run(call, inputs))

    backward = staticmethod(run_backward)


def attach(ctx: Any, call: Call, inputs: Sequence[Tensor], pool: Any) -> tuple[Tensor, ...]:
    """Save what the rules of a call need, and return its outputs."""
    count, storages = len(inputs), list(map(engine.storage_id, inputs))
    for index, tensor in enumerate(inputs):
        if pool[index] is not tensor and engine.storage_id(pool[index]) != storages[index]:
            _refuse_new_data(call, index, tensor)
    for index in range(count, len(pool)):
        if pool[index].requires_grad and call.recording:
            _refuse_closed_over(call, inputs, pool)
    for index in call.outputs:
        # A new tensor object, since the old one may be held elsewhere and must get no history.
        # And new memory if it is shared: autograd would not know that a write changes both.
        storage, tensor = engine.storage_id(pool[index]), pool[index].detach()
        pool[index] = tensor.clone() if storage in storages else tensor
        storages.append(storage)
    pool[:count] = inputs
    if tags.active.listener is not None:
        _tag_saved(call, pool, tags.active.listener)
    ctx.call = call
    ctx.save_for_backward(*map(pool.__getitem__, call.saved))
    if call.derived or call.numbers or call.hidden:
        # Only a higher derivative would need these (see history.py), so do not keep them alive.
        unsaved = [(k, x) for k, x in enumerate(inputs) if k not in call.saved]
        call.unsaved = [(k, weakref.ref(x), engine.version(x)) for k, x in unsaved]
    return tuple(pool[count : call.outputs.stop])


def _refuse_closed_over(call: Call, inputs: Sequence[Tensor], pool: list[Tensor]) -> None:
    """Detach what the forward made, and raise if a tensor from outside was behind the outputs.

    A leaf that dies with the forward's history, as the variable of an inner optimization does,
    cannot be waiting for a gradient.
    """
    own = {id(alias) for alias, tensor in zip(pool, inputs, strict=False) if alias is not tensor}
    suspects = leaves_behind([pool[index] for index in call.outputs], own)
    pool[len(inputs) :] = [tensor.detach() for tensor in pool[len(inputs) :]]
    for leaf in (suspect() for suspect in suspects):
        if leaf is None:
            continue
        culprit = describe_leaf(leaf, call.forward.reader)
        for index in [index for index, tensor in enumerate(inputs) if tensor is leaf]:
            raise RetapeError(
                f"The output of {call.forward.name} depends on {culprit}, which is passed as "
                f"`{call.path(index)}` but was reached by another way, which no rule could know "
                "of: a closure, or a compiled or scripted module. Use the argument itself, and "
                "pass modules uncompiled."
            )
        raise closure_error(call.forward.name, culprit)


def _refuse_new_data(call: Call, index: int, tensor: Tensor) -> None:
    """Raise for an input whose alias ended on another storage, as a subclass's always may."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and engine.storage_id(tensor) > 0
    if plain and not call.is_rerun:
        raise RetapeError(
            f"{call.forward.name} assigned to `{call.path(index)}.data`. The forward has only "
            "an alias of it, so the caller and the rule would keep the old value. Compute a "
            "new tensor, or make the assignment before the call."
        )


def _tag_saved(call: Call, pool: list[Tensor], listener: tags.Listener) -> None:
    """Give each tensor that is about to be saved the name that the rule knows it by."""
    for name, skeleton in call.kept.items():
        if type(skeleton) is int:
            listener.tag(pool[skeleton], name, {}, True)
        elif type(skeleton) is not tuple:
            for path, index in paths(skeleton, name):
                label = path[len(name) + 1 :] if name == call.forward.owner else name
                listener.tag(pool[index], label, {}, True)

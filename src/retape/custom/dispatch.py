"""Join a call to autograd. Each of PyTorch's modes needs a differently shaped Function."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from retape._core import tags
from retape._torch import custom_function as engine
from retape._torch.modes import never_compile
from retape._torch.tracing import leave_transform
from retape.custom import autocast
from retape.custom.call import Call
from retape.custom.closures import closure_error, refuse_closed_over
from retape.custom.rules import Blank, run_backward, run_jvp, tag_saved
from retape.custom.shortcut import Short, Shortcut, Unusual
from retape.custom.signature import Forward, Rule


class Operation:
    """A forward and its rules."""

    def __init__(self, forward: Forward, node_name: str) -> None:
        self.forward = forward
        self.backward: Rule | None = None
        self.jvp: Rule | None = None
        self._shortcuts: dict[tuple[type, ...], Shortcut] = {}
        self._apply = _named_apply(_Eager, node_name)
        self._apply_short = _named_apply(Short, node_name)

    @never_compile
    def call(self, values: Sequence[Any]) -> Any:
        """Call the forward with a value for each of its parameters."""
        transformed = engine.transforms_active() or engine.forward_mode_active()
        if transformed or is_dynamo_compiling():
            call = Call(self.forward, self.backward, self.jvp, values, transformed)
            return call.finish(
                (_call_compiled if is_dynamo_compiling() else _call_transformed)(call)
            )

        types = tuple(map(type, values))
        shortcut, outcome = self._shortcuts.get(types), None
        if (
            shortcut is not None
            and shortcut.rule is self.backward
            and torch.is_grad_enabled()
            and tags.active.listener is None
            and not autocast.any_enabled()
        ):
            job = [shortcut, values]  # to which the forward appends aux
            try:
                output = self._apply_short(job, *shortcut.inputs_of(values))
                return (output, job[2]) if shortcut.has_aux else output
            except Unusual as unusual:
                outcome = unusual.args or None

        call = Call(self.forward, self.backward, self.jvp, values, False)
        call.outcome, outcome = outcome, None
        result = call.finish(self._apply(call, *map(engine.unwrap_if_dead, call.inputs)))
        known = shortcut is not None and shortcut.rule is self.backward
        if not known and Shortcut.fits(call, types):
            self._shortcuts[types] = Shortcut(call)
        return result


class _Eager(torch.autograd.Function):
    """The usual case. The forward runs inside, so a Tape knows not to replay it op by op."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        engine.set_grad_enabled(call.recording)  # see closures.py; `apply` restores the mode
        pool = call.run()
        count, first = call.input_count, call.first_output
        for index in range(count, len(pool)):
            if pool[index].requires_grad and call.recording:
                refuse_closed_over(call, inputs, pool)
            # A new tensor object, since the old one may be held elsewhere and must get no history.
            pool[index] = pool[index].detach()
        storages = engine.storage_ids(pool)
        _refuse_new_data(call, inputs, storages)
        if len(set(storages)) < len(storages):
            _separate_outputs(call, pool, storages)
        pool[:count] = inputs
        ctx.call = call
        if call.saved:
            if tags.active.listener is not None:
                tag_saved(call, pool, tags.active.listener)
            ctx.save_for_backward(*map(pool.__getitem__, call.saved))
        if call.derived or call.stashed:
            _remember_unsaved(call, inputs)
        return tuple(pool[first:])

    backward = staticmethod(run_backward)


@functools.lru_cache(maxsize=1024)
def _named_apply(function: type[torch.autograd.Function], name: str) -> Callable[..., Any]:
    """The class only lends its name to graph nodes, so functions with one name share it."""
    return engine.direct_apply(type(name, (function,), {}))


def _refuse_new_data(call: Call, inputs: Sequence[Tensor], storages: list[int]) -> None:
    for index, storage in enumerate(engine.storage_ids(inputs)):
        if 0 < storage != storages[index]:
            call.refuse_new_data(index, inputs[index])


def _separate_outputs(call: Call, pool: list[Tensor], storages: list[int]) -> None:
    """Copy each output that shares memory: autograd would not know that a write changes both."""
    used = set(storages[: call.input_count])
    for index in range(call.first_output, len(pool)):
        if storages[index] in used:
            pool[index] = pool[index].clone()
        used.add(storages[index])


def _remember_unsaved(call: Call, inputs: Sequence[Tensor]) -> None:
    """Only a higher derivative would need these (see history.py), so do not keep them alive."""
    call.unsaved = [
        (index, weakref.ref(inputs[index]), version)
        for index, version in enumerate(engine.versions(inputs))
        if index not in call.saved
    ]


def _call_compiled(call: Call) -> Sequence[Tensor]:
    if call.transformed:
        leave_transform(
            "A retape.function or CustomModule cannot be compiled under torch.func or forward-mode "
            "differentiation, where the compiler drops custom rules."
        )
        return _call_transformed(call)
    inputs = call.inputs
    pool = call.run()
    outputs = pool[call.first_output :]
    if call.recording and any(output.requires_grad for output in outputs):
        raise closure_error(call.forward, None)
    if not (outputs and call.differentiated):
        return outputs
    pool = [*inputs, *[tensor.detach() for tensor in pool[len(inputs) :]]]
    # The compiler does not notice a write to what a Function saved, but does for a product. These
    # products are never used, so they are checked while tracing and then dropped.
    zero = next(x for x in inputs if x.requires_grad).sum() * 0
    witnesses = [zero.to(pool[index].device) * pool[index] for index in call.saved]
    # Views, since the compiler refuses a Function that gets one tensor twice.
    operands = [tensor.view_as(tensor) for tensor in pool]
    return _Compiled.apply(call, *operands, *witnesses)  # type: ignore[no-any-return, no-untyped-call]


class _Compiled(torch.autograd.Function):
    """Gives history to outputs that are already computed.

    The forward is traced as ordinary code, where it may have side effects and return anything.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*[operands[index] for index in call.saved])
        outputs = operands[call.first_output : len(operands) - len(call.saved)]
        return tuple([output.clone() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _padded(ctx, run_backward(ctx, *grads))


def _call_transformed(call: Call) -> Sequence[Tensor]:
    inputs = call.inputs
    with engine.memory_access_allowed():
        pool = call.run()
    outputs = pool[call.first_output :]
    if call.recording and any(map(engine.requires_grad_at_any_level, outputs)):
        raise closure_error(call.forward, None)
    if call.derived:  # `grad` always builds a graph of its backward, so see history.py
        call.saved += [index for index in range(len(inputs)) if index not in call.saved]
    extras = [extra.detach() for extra in pool[len(inputs) : call.first_output]]
    return _Transformed.apply(call, *inputs, *extras, *outputs)  # type: ignore[no-any-return, no-untyped-call]


class _Transformed(torch.autograd.Function):
    """Like `_Compiled`, for `torch.func` and forward mode.

    Inside a Function the transforms are suspended, and would take a closed-over tensor for a
    constant. Outside, its derivative reaches the outputs, where it can be refused.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.clone() for output in operands[call.first_output :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call, *operands = inputs
        pool = [*operands[: call.first_output], *output]
        ctx.call = call
        ctx.blanks = [Blank(tensor) for tensor in pool]
        ctx.set_materialize_grads(False)  # so that `jvp` can tell no tangent from a zero one
        ctx.save_for_backward(*[pool[index] for index in call.saved])
        ctx.save_for_forward(*[pool[index] for index in call.saved])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        blanks = ctx.blanks[ctx.call.first_output :]
        given = [b.zeros() if g is None else g for b, g in zip(blanks, grads, strict=True)]
        return _padded(ctx, run_backward(ctx, *given))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        if any(tangent is not None for tangent in tangents[call.first_output :]):
            raise closure_error(call.forward, None)
        pairs = zip(ctx.blanks, tangents[: call.input_count], strict=False)
        return run_jvp(ctx, [b.zeros() if t is None else t for b, t in pairs])


def _padded(ctx: Any, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

"""Join a call to autograd, by one of three Functions.

An eager call runs its forward inside the Function, so that a Tape sees it as one step. Under the
compiler or a transform the forward runs first, as ordinary code, and a Function then gives history
to its outputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from retape._core import tags
from retape._core.errors import RetapeError
from retape._torch import custom_function as engine
from retape._torch.modes import never_compile
from retape._torch.tracing import call_untraced, leave_transform, traced_for_export
from retape.custom import forward
from retape.custom.call import Call
from retape.custom.closures import closure_error, describe_leaf, leaves_behind
from retape.custom.higher_order import run_backward, run_jvp
from retape.custom.rules import TensorMeta
from retape.custom.signature import Forward, Rule
from retape.custom.skeleton import paths
from retape.custom.trace import inside_function


class Operation:
    """A forward and its rules."""

    def __init__(self, forward: Forward, node_name: str) -> None:
        self.forward = forward
        self.backward: Rule | None = None
        self.jvp: Rule | None = None
        self._eager = engine.unwrapped(_Eager, node_name)

    def function_classes(self) -> list[type]:
        return [self._eager.__self__]

    @never_compile
    def call(self, values: Sequence[Any]) -> Any:
        """Call the forward with a value for each of its parameters."""
        call = Call(self.forward, self.backward, self.jvp, values)
        if is_dynamo_compiling():
            return call.result(_call_compiled(call))
        if call.transformed:
            with inside_function():
                return call.result(_call_transformed(call))
        if is_exporting() and call.grad_enabled:
            raise export_error("torch.export", self.forward.name)
        return call.result(self._eager.apply(call, *map(engine.unwrap_if_dead, call.inputs)))


def export_error(tool: str, name: str) -> RetapeError:
    """Return the error for a tool that keeps only the operations of a forward."""
    return RetapeError(
        f"{tool} would record the forward of {name} without its rule, so the result would have "
        "other gradients. For inference, run it under torch.no_grad(). To train, use torch.compile."
    )


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        if call.has_run:  # a Tape is recomputing what was saved
            call = call.for_rerun()
        engine.set_grad_enabled(call.grad_enabled)  # see closures.py; `apply` restores the mode
        pool = forward.run(call, inputs)
        count, storages = len(inputs), []
        for index, tensor in enumerate(inputs):
            storages.append(engine.storage_id(tensor))
            if pool[index] is not tensor and engine.storage_id(pool[index]) != storages[-1]:
                _refuse_new_data(call, index, tensor)
        for index in range(count, len(pool)):
            if pool[index].requires_grad and call.grad_enabled:
                _refuse_closed_over(call, inputs, pool)
        for index in call.outputs:
            # A new tensor object, since the old one may be held elsewhere and must get no history.
            # And new memory if it is shared: autograd would not know that a write changes both.
            output = pool[index].detach()
            storage = engine.storage_id(pool[index])
            pool[index] = output.clone() if storage in storages else output
            storages.append(storage)
        pool[:count] = inputs
        if tags.active.listener is not None:
            _tag_saved(call, pool, tags.active.listener)
        ctx.call = call
        ctx.save_for_backward(*map(pool.__getitem__, call.saved))
        return tuple(pool[count : call.outputs.stop])

    backward = staticmethod(run_backward)


def _refuse_closed_over(call: Call, inputs: Sequence[Tensor], pool: list[Tensor]) -> None:
    """Detach what the forward made, and raise if a tensor from outside was behind the outputs."""
    own = {id(alias) for alias, tensor in zip(pool, inputs, strict=False) if alias is not tensor}
    references = leaves_behind([pool[index] for index in call.outputs], own)
    pool[len(inputs) :] = [tensor.detach() for tensor in pool[len(inputs) :]]
    for reference in references:
        leaf = reference()
        if leaf is None:
            continue
        culprit = describe_leaf(leaf, call.forward.finder)
        for index, tensor in enumerate(inputs):
            if tensor is leaf:
                raise RetapeError(
                    f"The output of {call.forward.name} depends on {culprit}, which is passed as "
                    f"`{call.path(index)}` but was reached by another way, which no rule could "
                    "know of: a closure, or a compiled or scripted module. Use the argument "
                    "itself, and pass modules uncompiled."
                )
        raise closure_error(call.forward.name, culprit)


def _refuse_new_data(call: Call, index: int, tensor: Tensor) -> None:
    """Raise for an input whose alias ended on another storage, unless a subclass explains that."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and engine.storage_id(tensor) > 0
    if is_plain and not call.is_rerun:
        raise RetapeError(
            f"{call.forward.name} assigned to `{call.path(index)}.data`. The forward has only "
            "an alias of it, so the caller and the rule would keep the old value. Compute a "
            "new tensor, or make the assignment before the call."
        )


def _tag_saved(call: Call, pool: list[Tensor], listener: tags.Listener) -> None:
    """Give each tensor that is about to be saved the name that the rule knows it by."""
    for name, skeleton in call.kept.items():
        for path, index in paths(skeleton, name):
            label = path[len(name) + 1 :] if name == call.forward.owner else name
            listener.tag(pool[index], label, {}, True)


def _call_compiled(call: Call) -> Sequence[Tensor]:
    if call.transformed:
        leave_transform(
            "A retape.function or CustomModule cannot be compiled under torch.func or forward-mode "
            "differentiation, where the compiler drops custom rules."
        )
        return _call_transformed(call)
    if call.grad_enabled and traced_for_export():
        raise export_error("torch.export", call.forward.name)
    inputs = call.inputs
    pool = forward.run(call, inputs)
    outputs = pool[call.outputs.start : call.outputs.stop]
    if call.grad_enabled and any(output.requires_grad for output in outputs):
        raise closure_error(call.forward.name)
    if not (outputs and call.grad_enabled and any(x.requires_grad for x in inputs)):
        return outputs
    pool = [*inputs, *[tensor.detach() for tensor in pool[len(inputs) :]]]
    # The compiler does not notice a write to what a Function saved, but does for a product. These
    # products are never used, so they are checked while tracing and then dropped.
    zero = next(x for x in inputs if x.requires_grad).sum() * 0
    products = [zero.to(pool[index].device) * pool[index] for index in call.saved]
    # Views, since the compiler refuses a Function that gets one tensor twice.
    views = [tensor.view_as(tensor) for tensor in pool]
    outputs = _Compiled.apply(call, *views, *products)  # type: ignore[no-untyped-call]
    return [call_untraced(_first_order_only, y) if y.requires_grad else y for y in outputs]


def _first_order_only(output: Tensor) -> Tensor:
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
    def forward(ctx: Any, call: Call, *pool: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*[pool[index] for index in call.saved])
        return tuple([pool[index].clone() for index in call.outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _padded(ctx, run_backward(ctx, *grads))


def _call_transformed(call: Call) -> Sequence[Tensor]:
    inputs = call.inputs
    with engine.memory_access_allowed():
        pool = forward.run(call, inputs)
    outputs = pool[call.outputs.start : call.outputs.stop]
    if call.grad_enabled and any(map(engine.requires_grad_at_any_level, outputs)):
        raise closure_error(call.forward.name)
    # `torch.func.grad` always builds a graph of its backward, which takes all the inputs.
    if call.derived or call.loose_number or call.loose_tensor:
        call.saved += [i for i in range(len(inputs)) if i not in (*call.saved, *call.edited)]
    others = [tensor.detach() for tensor in pool[call.outputs.stop :]]
    return _Transformed.apply(call, *inputs, *outputs, *others)  # type: ignore[no-any-return, no-untyped-call]


class _Transformed(torch.autograd.Function):
    """Like `_Compiled`, for `torch.func` and forward mode.

    Inside a Function the transforms are suspended, and would take a closed-over tensor for a
    constant. Outside, its derivative reaches the outputs, where it can be refused.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *pool: Tensor) -> tuple[Tensor, ...]:
        return tuple(pool[index].clone() for index in call.outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call, *pool = inputs
        pool[call.outputs.start : call.outputs.stop] = output
        ctx.call = call
        ctx.metas = [TensorMeta(tensor) for tensor in pool]
        ctx.set_materialize_grads(False)  # so that `jvp` can tell no tangent from a zero one
        ctx.save_for_backward(*[pool[index] for index in call.saved])
        ctx.save_for_forward(*[pool[index] for index in call.saved])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.call.outputs, grads, strict=True)
        dense = [ctx.metas[index].zeros() if grad is None else grad for index, grad in pairs]
        return _padded(ctx, run_backward(ctx, *dense))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        if any(tangents[index] is not None for index in call.outputs):
            raise closure_error(call.forward.name)
        return run_jvp(ctx, tangents[: len(call.shapes)])


def _padded(ctx: Any, found: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    flags = ctx.needs_input_grad
    return tuple([found[k] if k < len(found) and flags[k] else None for k in range(len(flags))])

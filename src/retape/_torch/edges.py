"""Reads an autograd graph, and makes those edits to it that need no C++."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from retape._torch.aliases import current_hooks
from retape._torch.modes import backward_id, forward_grad_enabled
from retape._torch.saved_slots import saved_fields

# torch.autograd.graph.Node is abstract, and describes only part of what real nodes offer.
Node = Any
Grads = tuple[torch.Tensor | None, ...]


def nodes_of(tensors: Iterable[torch.Tensor]) -> list[Node]:
    """Return the nodes that made those of `tensors` that have a history."""
    return [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]


def any_nonzero(grads: Iterable[torch.Tensor | None]) -> bool:
    return any(grad is not None and grad.any() for grad in grads)


def walk(starts: Iterable[Node], skip: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Yield each reachable node once. Its edges are read after it has been yielded."""
    # Holding the nodes matters: a node's Python object, and so its hash, may not outlive its use.
    stack = list(dict.fromkeys(starts))
    seen = set(stack)
    while stack:
        node = stack.pop()
        yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen and not skip(child):
                seen.add(child)
                stack.append(child)


def is_accumulator(node: Node) -> bool:
    """Tell whether `node` stands for a leaf, which is then `node.variable`."""
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def is_python_function(node: Node) -> bool:
    """Tell whether `node` is the `ctx` of a `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def leaves(nodes: Iterable[Node]) -> list[torch.Tensor]:
    """Return the tensors that the accumulators among `nodes` stand for."""
    return [node.variable for node in nodes if is_accumulator(node)]


def saved_slots(node: Node) -> list[Any]:
    """Return the node's saved tensors, still packed. They are valid only while `node` lives."""
    return describe_saved(node)[0]


def describe_saved(node: Node) -> tuple[list[Any], bool, bool]:
    """Return `saved_slots`, whether none is kept in a list, and whether it may keep more."""
    found = list(saved_fields(node).values())
    slots = [slot for item in found for slot in (item if isinstance(item, tuple) else [item])]
    hides = hides_saves(node) or bool(attributes(node))
    are_members = not hides and not any(item is None or isinstance(item, tuple) for item in found)
    return [slot for slot in slots if slot is not None], are_members, hides


def hides_saves(node: Node) -> bool:
    """Tell whether `node` is of a kind whose slots do not show all that its backward reads."""
    # `use_reentrant=True` and its copies run a forward pass again. torch does not show Python what
    # C++ Functions and `_foreach` ops have saved.
    name: str = node.name()
    return "Checkpoint" in name or "CppNode" in name or name.startswith("Foreach")


def is_checkpointed(node: Node) -> bool:
    """Tell whether backward calls a function of the user's again on behalf of `node`."""
    hooks = (slot.unpack_hook for slot in saved_slots(node))
    return "Checkpoint" in node.name() or any(map(_belongs_to_checkpoint, hooks))


def in_checkpoint() -> bool:
    """Tell whether the caller may be inside a checkpoint, of either kind."""
    if not forward_grad_enabled():  # In the forward of a Function, or in inference mode.
        return not torch.is_inference_mode_enabled()
    hooks = current_hooks()
    return hooks is not None and _belongs_to_checkpoint(hooks[1])


def _belongs_to_checkpoint(hook: object) -> bool:
    return "checkpoint" in getattr(hook, "__qualname__", "")


def is_whole_call(node: Node) -> bool:
    """Tell whether `node` stands for many operators, so that one output may come from another."""
    return any(kind in node.name() for kind in ("Checkpoint", "Compiled", "DifferentiableGraph"))


def edges_with_gradient(node: Node) -> list[Node]:
    """Return the nodes that `node` leads to, except for what a `copy_` has overwritten."""
    first = int(type(node).__name__ == "CopyBackwards")
    return [child for child, _ in node.next_functions[first:] if child is not None]


def attributes(node: Node) -> list[object]:
    """Return the tensors, modules and functions that a Python Function has set on its `ctx`."""
    if not is_python_function(node):
        return []
    kinds = (torch.Tensor, torch.nn.Module, partial, FunctionType, MethodType)
    return [value for value in tree_leaves(vars(node)) if isinstance(value, kinds)]


def is_write_to_view(node: Node) -> bool:
    """Tell whether `node` is a write to a view, whose saved tensors only C++ can see."""
    return type(node).__name__ == "CopySlices"


def stub_backward(node: Node) -> None:
    """If `node` belongs to a Python Function, drop its attributes and its backward."""
    if is_python_function(node):
        context: Any = node
        nothing = partial(_no_gradients, len(context.needs_input_grad))
        vars(context).clear()
        context.set_materialize_grads(False)
        context.apply = context.apply_boxed = nothing


def _no_gradients(count: int, *grads: object) -> tuple[None, ...]:
    return (None,) * count


def drop_hooks(tensor: torch.Tensor) -> None:
    """Remove every hook that was added with `tensor.register_hook`."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks.clear()  # Its node holds this same dict.
        tensor._backward_hooks = None


@contextmanager
def hooks_paused(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within the block, run none of the hooks that `register_hook` has added to `tensors`."""
    with ExitStack() as stack:
        for tensor in tensors:
            if tensor._backward_hooks:
                stack.callback(tensor._backward_hooks.update, dict(tensor._backward_hooks))
                tensor._backward_hooks.clear()
        yield


class Cut(torch.autograd.Function):
    """The grad_fn of a cut tensor when there is no C++ extension."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, *leaves: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: object) -> tuple[None, ...]:
        return _no_gradients(len(ctx.needs_input_grad))


def seat_on_stub(tensor: torch.Tensor, accumulators: list[Node]) -> None:
    """Keep later uses of `tensor` away from its history, as far as Python can."""
    if tensor._is_view():
        # After a write, a view takes a new grad_fn from its base, which would bypass the cut.
        # torch refuses to do so for views of this kind.
        private: Any = torch._C._autograd
        private._set_creation_meta(tensor, private.CreationMeta.NO_GRAD_MODE)
    elif not tensor.retains_grad:  # torch asserts that such a tensor never loses its grad_fn.
        # The tensor must end up with some grad_fn, or every node that saved it fails to unpack it.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor),
        ):
            leaves = [node.variable for node in accumulators]
            anchor = torch.zeros((), requires_grad=True)
            Cut.apply(tensor.detach_(), anchor, *leaves)  # type: ignore[no-untyped-call]


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that autograd regards `tensor` as a view of, if any."""
    return tensor._base


def in_backward() -> bool:
    """Tell whether this thread is inside a backward pass."""
    return backward_id() != -1


def keeps_graph() -> bool:
    """Tell whether the running backward pass has `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_backward_compiled() -> bool:
    """Tell whether compiled autograd would trace a backward pass that began now."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(module.compiled_autograd_enabled)


def will_run(node: Node) -> bool:
    """Tell whether `node` is part of the backward pass that is running."""
    return bool(torch._C._will_engine_execute_node(node))


def is_transformed(tensor: torch.Tensor) -> bool:
    """Tell whether `tensor` is a wrapper made by a `torch.func` transform."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))

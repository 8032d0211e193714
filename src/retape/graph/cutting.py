"""`cut`: no gradient passes a tensor from now on.

Edges point from consumers to producers, so a tensor's past consumers cannot be found from it.
The cut is therefore made at the producer, in up to three steps:

1. The tensor gets a stub for its grad_fn, so that later uses never meet its history.
2. The producer masks the gradient of that one output.
3. Once all its outputs are cut, the producer is emptied of edges, hooks and saved tensors.

A producer with an uncut output must stay whole, and a saved view holds its base's history. Both
can be mended only from downstream, which is what `_prune` does.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from retape._core.errors import RetapeError, UsageError
from retape._torch import aliases, edges
from retape._torch.edges import Grads, Node
from retape._torch.storage import version, version_watch
from retape.graph import checks, native
from retape.graph.state import flatten_state, tensors_in


@dataclass
class _Barrier:
    """What a cut does with a gradient. Hooks hold it, so it must not refer to any node."""

    place: str
    check: bool

    def inspect(self, grad: torch.Tensor | None) -> None:
        if self.check and grad is not None and grad.any():
            raise RetapeError(
                f"A non-zero gradient reached {self.place} with check=True. The loss depends on "
                "that tensor, so the cut changes its gradient. Cut once no loss depends on the "
                "tensor any more, or drop check=True to accept the truncation."
            )


@dataclass(frozen=True)
class _CutOutput:
    barrier: _Barrier
    stub: Node | None  # Where `_prune` sends the edges that lead to this output.


def cut(*tensors: Any, check: bool = False, roots: Any = ()) -> None:
    """Stop gradients at `tensors`, for past uses as well as later ones, and free their history.

    Gradients are those of the same forward pass with `.detach()` on each of these tensors. Other
    outputs of the same op, and tensors upstream, keep their own gradients. A view stays cut even if
    it or its base is written to later. Uses from before an in-place write were of another value,
    and are not cut. A cut tensor keeps `requires_grad`, loses its hooks and gets no gradient.

    A call during backward, or inside `torch.compile` or `torch.func`, is an error. A compiled or
    reentrant call is one node, so if only some of its results are cut, a gradient that reaches
    another is an error. So is a write to the base of a cut view that has other views, and compiled
    autograd through a cut.

    Args:
        tensors: Tensors, transformers caches, or nested containers of them. Tensors that need no
            gradient are skipped, and a leaf that needs one is an error. If any is refused, nothing
            is cut.
        check: Raise during backward if a non-zero gradient, or NaN, ever reaches the cut. This
            keeps a path to the leaves behind it, whose hooks may then be called with None.
        roots: Tensors computed from the cut ones, such as the newest state. With them, history
            is dropped at once even behind a view, or behind one of an op's several outputs.
            Without them backward still walks that history, and fails if it has been freed.
            A freed `_foreach`, cuDNN RNN or C++ Function node needs them too.

    Example:
        ```python
        w = torch.tensor(2.0, requires_grad=True)
        h = w * 3
        loss = h + w
        retape.cut(h)
        assert torch.autograd.grad(loss, w)[0] == 1
        ```
    """
    checks.refuse_compilation("cut()")
    if not isinstance(check, bool):
        raise UsageError(f"`check` must be True or False; got {check!r}.")
    targets = _with_history(tensors_in(flatten_state(tensors, "The argument of cut()")[0]))
    downstream = edges.nodes_of(tensors_in(flatten_state(roots, "`roots`")[0]))
    if not targets:
        return
    cpp = native.extension()
    caller = sys._getframe(1)
    line = f"{caller.f_code.co_filename}:{caller.f_lineno}"

    # In older versions of torch, a Python Function's `ctx` does not keep its node alive.
    _alive = [cpp.hold(tensor.grad_fn) for tensor in targets] if cpp else []
    bases = Counter(base for base in map(edges.base_of, targets) if base is not None)
    producers: dict[Node, bool] = {}  # Whether a view was among the node's cut outputs.
    for tensor in targets:
        node, is_view = tensor.grad_fn, edges.base_of(tensor) is not None
        _guard_whole_call(tensor, line)
        if _mask_output(tensor, line, check, cpp):
            producers[node] = producers.get(node, False) or is_view
    for base, count in bases.items():
        _watch_other_views(base, 0 if cpp else count, line)  # C++ makes a cut view no view.
    if cpp is None:
        return

    whole = [n for n in producers if len(_cuts(n)) < cpp.differentiable_outputs(n)]
    if not edges.in_backward():
        # What lies behind this cut lies downstream of earlier ones. Pruning it keeps a loop that
        # cuts at every step bounded, with no `roots`.
        _prune([*downstream, *whole, *(n for n, is_view in producers.items() if is_view)], cpp)
    for node in producers.keys() - whole:
        _empty(node, cpp)


def _with_history(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors to cut. All are checked before any is touched."""
    if any(edges.is_transformed(tensor) for tensor in tensors):
        raise RetapeError(
            "cut() was called inside a torch.func transform, whose graph it cannot edit. "
            "Use .detach() there."
        )
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    for tensor in tensors:
        if tensor.grad_fn is None:
            raise UsageError(
                f"cut() was given a leaf that needs a gradient (shape {tuple(tensor.shape)}). A "
                "leaf has no history to cut. To freeze it, call requires_grad_(False); to cut a "
                "learned initial state, use and cut a clone of it."
            )
        # A checkpointed function runs again during backward, with grad on, and builds a new graph.
        if edges.in_backward() and (
            not torch.is_grad_enabled()
            or (edges.will_run(tensor.grad_fn) and tensor.output_nr not in _cuts(tensor.grad_fn))
        ):
            raise RetapeError(
                "cut() was called during backward, when the engine has already planned its walk "
                "of the graph. Call it before or after backward."
            )
    return tensors


def _cuts(node: Node) -> dict[int, _CutOutput]:
    """Return the cut outputs of `node`, by index."""
    cuts: dict[int, _CutOutput] = node.metadata.get("retape.cuts", {})
    return cuts


def _guard_whole_call(tensor: torch.Tensor, line: str) -> None:
    """If one node stands for the call that made `tensor`, refuse gradients of its other outputs."""
    base = edges.base_of(tensor)
    # The compiler returns a view by way of its base.
    output = tensor if base is None or edges.is_whole_call(tensor.grad_fn) else base
    node: Node = output.grad_fn
    if node is None or not edges.is_whole_call(node):
        return
    if "retape.call_cuts" not in node.metadata:
        node.metadata["retape.call_cuts"] = set()
        node.register_prehook(partial(_refuse_siblings, node.metadata["retape.call_cuts"], line))
    node.metadata["retape.call_cuts"].add(output.output_nr)


def _refuse_siblings(cut_outputs: set[int], line: str, grads: Grads) -> None:
    if edges.any_nonzero(grad for index, grad in enumerate(grads) if index not in cut_outputs):
        raise RetapeError(
            f"The tensor that was cut at {line} came from a compiled or reentrant call, and a "
            "gradient has reached another result of that call. If that was computed from the cut "
            "tensor, the gradient bypasses the cut. Compute it outside the call, or cut it too."
        )


def _mask_output(tensor: torch.Tensor, line: str, check: bool, cpp: ModuleType | None) -> bool:
    """Mask `tensor` at its producer and give it a stub. Return False if it was cut already."""
    node: Node = tensor.grad_fn
    index = tensor.output_nr
    cuts = node.metadata.setdefault("retape.cuts", {})
    if index in cuts:
        cuts[index].barrier.check |= check
        return False
    shape = "" if tensor.is_nested else f", shape {tuple(tensor.shape)}"
    barrier = _Barrier(f"output {index} of {node.name()}{shape}, which was cut at {line}", check)

    # autograd.grad skips nodes with no path to its inputs, and would skip the check with them.
    leaves = [n for n in edges.walk([node]) if edges.is_accumulator(n)] if check else []
    if not cuts:
        node.register_prehook(partial(_mask, cuts))
        node.register_hook(_keep_none)
    edges.drop_hooks(tensor)
    (cpp or edges).seat_on_stub(tensor, leaves)
    stub: Node = tensor.grad_fn
    if stub is not node:
        stub.metadata["retape.cuts"] = {0: _CutOutput(barrier, None)}
    tensor.register_hook(unserializable_hook(partial(_zero, barrier)))
    cuts[index] = _CutOutput(barrier, stub if cpp else None)
    return True


def _watch_other_views(base: torch.Tensor, cut_views: int, line: str) -> None:
    """Raise in backward if a view that was taken from a cut one may have found a way around it.

    After a write, torch derives every view anew from its base. Views cannot be found from their
    base, so all that can be known is that some exist.
    """
    accumulators = int(base.is_leaf)
    others = aliases.count_holders(base) - cut_views - accumulators
    if others <= 0 or not (base.requires_grad and aliases.is_plain(base)):
        return
    watch = version_watch(base)
    before = version(watch)

    @unserializable_hook  # type: ignore[untyped-decorator, unused-ignore]
    def refuse_if_written(grad: torch.Tensor | None) -> None:
        if grad is not None and version(watch) != before:
            raise RetapeError(
                f"The base of the view that was cut at {line} had other views, and has since been "
                "written to in place. If one of them was taken from the cut view, its gradient "
                "bypasses the cut. Cut a clone of the view, or write to a clone."
            )

    base.register_hook(refuse_if_written)


def _zero(barrier: _Barrier, grad: torch.Tensor | None) -> torch.Tensor | None:
    # Otherwise the gradient with respect to a cut tensor would count later uses but not past ones.
    barrier.inspect(grad)
    return None if grad is None else torch.zeros_like(grad)


def _mask(cuts: dict[int, _CutOutput], grads: Grads) -> Grads:
    for index, output in cuts.items():
        output.barrier.inspect(grads[index])
    return tuple(None if index in cuts else grad for index, grad in enumerate(grads))


def _keep_none(results: Grads, grads: Grads) -> Grads | None:
    # Some nodes turn missing gradients into zeros, and zero times infinity is NaN.
    return (None,) * len(results) if all(grad is None for grad in grads) else None


def _empty(node: Node, cpp: ModuleType) -> None:
    for slot in edges.saved_slots(node):
        cpp.blank(slot)
    cpp.empty(node)
    edges.stub_backward(node)
    cuts = _cuts(node)
    node.register_prehook(partial(_mask, cuts))
    cpp.seal(node, next((output.stub for output in cuts.values() if output.barrier.check), None))


def _prune(starts: list[Node], cpp: ModuleType) -> None:
    """Remove whatever, at or behind `starts`, still refers to history across a cut."""
    for node in edges.walk(starts):
        for slot in edges.saved_slots(node):
            saved = slot.data
            if isinstance(saved, torch.Tensor) and _is_view_across_cut(saved):
                cpp.forget_base(saved)
        for position, (child, index) in enumerate(node.next_functions):
            output = None if child is None else _cuts(child).get(index)
            if output is not None and output.stub is not None:
                cpp.redirect(node, position, output.stub)


def _is_view_across_cut(tensor: torch.Tensor) -> bool:
    base = edges.base_of(tensor)
    if base is None or base.grad_fn is None:
        return False
    try:
        node: Node = tensor.grad_fn
    except RuntimeError:  # torch refuses some views whose base has been written to.
        return False
    index = tensor.output_nr
    while node is not None and node is not base.grad_fn:
        if index in _cuts(node):
            return True
        node, index = node.next_functions[0] if node.next_functions else (None, 0)
    return False

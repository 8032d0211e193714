"""A chain of time steps, any prefix of which can be dropped: the core of both stream trainers.

Each step's state passes through a gate, which is a clone. A clone saves nothing, has one output
and is no view, so resetting its one edge drops all that is behind it, with none of the awkward
cases of `cut`.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from retape._core.errors import RetapeError
from retape._torch import edges
from retape._torch.edges import Node
from retape.graph import native
from retape.graph.weights import Hooks, Weights


@dataclass(frozen=True)
class Gate:
    """The nodes through which the state left step number `step`."""

    step: int
    nodes: list[Node]


class History:
    """The open gates of a recurrent computation, and the weights that its steps ran with."""

    def __init__(self) -> None:
        self.steps = 0
        self._gates: deque[Gate] = deque()
        self._last_closed: list[Node] = []
        self._weights = Weights()
        self._frozen = 0  # Steps taken when the weights were last frozen,
        self._outdated = 0  # when they were last known to change,
        self._audited = 0  # and when `_audit` last passed.
        self._searches_left = 2

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep the weights that are saved inside this block as they were."""
        hooks = Hooks(self._weights)
        with ExitStack() as stack:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack))
            stack.callback(self._freeze)
            stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
            yield

    def push(self, leaves: list[Any]) -> tuple[list[Any], Gate]:
        """End a step. Return `leaves`, with each tensor that needs a gradient behind a gate."""
        gate = Gate(self.steps, [])
        gated = list(leaves)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                gated[index] = clone = leaf.clone()
                if clone.grad_fn is not None:
                    gate.nodes.append(clone.grad_fn)
        if gate.nodes and not self._weights.complete:
            self._find_weights(gate.nodes)
        self._gates.append(gate)
        self.steps += 1
        return gated, gate

    def drop_before(self, step: int) -> None:
        """Close the gates of all steps before `step`, for good."""
        while self._gates and self._gates[0].step < step:
            nodes = self._gates[0].nodes
            cpp = native.extension() if nodes else None
            for node in nodes:
                if cpp is None:
                    node.register_hook(_block)
                else:
                    cpp.take_edges(node)
            self._last_closed = nodes or self._last_closed
            self._gates.popleft()

    def backward(self, loss: torch.Tensor, gradient: torch.Tensor | None = None) -> None:
        """Run backward, keeping the graph, and then make it safe to update the weights."""
        self._note_writes()
        self._audit()
        loss.backward(gradient, retain_graph=True)
        if self._searches_left and loss.grad_fn is not None:
            self._find_weights([loss.grad_fn])
        self._freeze()

    def _find_weights(self, starts: list[Node]) -> None:
        # Pack hooks miss a weight that is saved only detached, or only under other hooks.
        nodes = edges.walk(starts)
        self._weights.add(node.variable for node in nodes if edges.is_accumulator(node))
        self._weights.complete = True
        self._searches_left = max(self._searches_left - 1, 0)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # Fused optimizers leave version counters alone, so this is the only sign of their writes.
        self._weights.add(p for group in optimizer.param_groups for p in group["params"])
        self._freeze(updating=True)
        self._outdated = self.steps

    def _freeze(self, updating: bool = False) -> None:
        self._note_writes()
        self._weights.freeze(updating)
        self._frozen = self.steps

    def _note_writes(self) -> None:
        if self._weights.written():
            self._outdated = max(self._outdated, self._frozen)

    def _audit(self) -> None:
        """Refuse open steps from before an update if other hooks saved for them. Once a step."""
        starts = [
            n for g in self._gates if self._audited <= g.step < self._outdated for n in g.nodes
        ]
        if starts:
            older = [n for g in self._gates if g.step < self._audited for n in g.nodes]
            for node in edges.walk(starts, {*older, *self._last_closed}.__contains__):
                if edges.is_reentrant_checkpoint(node) or any(
                    _is_foreign(slot) for slot in edges.saved_slots(node)
                ):
                    raise RetapeError(
                        f"Backward would pass through {node.name()}, which ran before the last "
                        "weight update and under saved-tensor hooks of its own (checkpoint, or a "
                        "Tape block for each step). Its gradient would use the new weights. Put "
                        "one Tape around the whole loop instead, or keep steps from before an "
                        "update out of later backward passes."
                    )
        self._audited = self._outdated


def _is_foreign(slot: Any) -> bool:
    hook = slot.unpack_hook
    return hook is not None and not isinstance(getattr(hook, "__self__", None), Hooks)


def _block(results: tuple[Any, ...], grads: tuple[Any, ...]) -> tuple[None, ...]:
    return (None,) * len(results)

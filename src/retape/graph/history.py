"""A chain of time steps, any prefix of which can be dropped: the core of both stream trainers.

Each step's state passes through a gate, which is a clone. A clone saves nothing, has one output
and is no view, so resetting its one edge drops all that is behind it, with none of the awkward
cases of `cut`.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from retape._core.errors import RetapeError
from retape._torch import aliases, edges, modes
from retape._torch.edges import Node
from retape._torch.saved_slots import node_number
from retape.graph.hooks import Hooks, is_foreign
from retape.graph.sweep import Sweeper
from retape.graph.weights import Weights


class _Moment(NamedTuple):
    """A point in time, by the steps taken and the nodes made so far."""

    steps: int = 0
    nodes: int = 0


class History:
    """The open gates of a recurrent computation, and the weights that its steps ran with."""

    def __init__(self) -> None:
        self.steps = 0
        self._gates: deque[list[Node]] = deque()  # One for each of the newest steps.
        self._last_closed: list[Node] = []
        self._weights = Weights()
        self._hooks, self._sweeper = Hooks(self._weights), Sweeper(self._weights)
        self._cpp: ModuleType | None = None
        self._hooked = False  # Whether `_hooks` find the weights, and not `_sweeper`.
        self._opaque = False  # Whether some step may have saved weights where neither can see.
        self._has_run_backward = False
        self._frozen = _Moment()  # When the weights were last frozen.
        self._outdated = _Moment()  # What ran before this had other weights than the present ones.
        self._audited = 0  # Steps that `_audit` has passed.
        self._thread = threading.get_ident()

    @contextmanager
    def recording(self, cpp: ModuleType | None) -> Iterator[None]:
        """Keep the weights that are saved inside this block as they were."""
        if self._thread != threading.get_ident():  # Each thread numbers its nodes by itself.
            self._thread, self._sweeper = threading.get_ident(), Sweeper(self._weights)
        self._cpp = cpp
        self._hooked = cpp is None or aliases.current_hooks() is not None
        with ExitStack() as stack:
            if self._hooked:
                self._opaque = True
                stack.enter_context(self._hooks.install())
            stack.callback(self._freeze, [])
            stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
            yield

    def push(self, leaves: list[Any]) -> tuple[list[Any], list[Node]]:
        """End a step. Return `leaves` behind a gate, and the nodes of that gate."""
        gated, gate = list(leaves), []
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                gated[index] = clone = leaf.clone()
                if (node := clone.grad_fn) is not None:
                    gate.append(node)
        if self._hooked and gate and not self._hooks.has_searched:
            self._hooks.search(gate)
        self._gates.append(gate)
        self.steps += 1
        return gated, gate

    def drop_before(self, step: int) -> None:
        """Close the gates of all steps before `step`, for good."""
        while self._gates and self.steps - len(self._gates) < step:
            gate = self._gates.popleft()
            for node in gate:
                if self._cpp is None:
                    node.register_hook(_block)
                else:
                    self._cpp.take_edges(node)
            self._last_closed = gate or self._last_closed
        self._sweeper.drop_before(step)

    def backward(
        self, loss: torch.Tensor, gradient: torch.Tensor | None, stop: Sequence[Node] = ()
    ) -> None:
        """Make it safe to update the weights, and run backward, keeping the graph.

        The gate `stop` is closed for this pass alone.
        """
        roots = [] if loss.grad_fn is None else [loss.grad_fn]
        if self._hooked and not self._has_run_backward:
            self._hooks.search(roots)
        self._has_run_backward = True
        self._freeze(roots)
        if self._opaque:
            self._audit(roots)
        with ExitStack() as stack:
            if self._opaque and not self._hooked:
                # The weights of a reentrant checkpoint show only when its forward runs again.
                stack.enter_context(self._hooks.install())
            if self._cpp is not None:
                for node in stop:
                    stack.callback(self._cpp.restore_edges, node, self._cpp.take_edges(node))
            loss.backward(gradient, retain_graph=True)
        if self._opaque:
            self._note_writes()

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._before_update)(optimizer)
            return
        if edges.in_backward():  # A step for each parameter, from a hook. All is frozen already.
            self._outdated = self._frozen
            return
        if threading.get_ident() != self._thread:
            return
        groups = optimizer.param_groups
        self._freeze([], again=self._weights.add(p for group in groups for p in group["params"]))
        self._weights.expect_change()
        self._outdated = self._frozen
        if not self._hooked:
            # Fused optimizers leave versions alone, so a save that no walk finds would go stale
            # unnoticed.
            fused = [p for group in groups if group.get("fused") for p in group["params"]]
            torch.autograd.graph.increment_version([p for p in fused if p.grad is not None])

    def _freeze(self, roots: list[Node], again: bool = False) -> None:
        """Freeze the new steps and all behind `roots`, or, with `again`, every open step."""
        self._note_writes()
        now = _Moment(self.steps, modes.sequence_number())
        if roots or again or now != self._frozen:
            # Copies outlive this call, so they must not be inference tensors. A Tape would take
            # the making of them for a write to the weight.
            with torch.inference_mode(False), torch.no_grad(), aliases.without_modes():
                self._hooks.freeze()
                if self._cpp is not None and not self._hooked:
                    old, new = self._split(0 if again else self._frozen.steps, self.steps)
                    self._opaque |= self._sweeper.freeze(self._cpp, roots + new, old, self.steps)
        self._weights.note_versions()
        self._frozen = now

    def _note_writes(self) -> None:
        if self._weights.written():
            self._outdated = self._frozen
        if self._opaque:
            self._weights.note_versions()

    def _split(self, start: int, stop: int) -> tuple[list[Node], list[Node]]:
        """Return the nodes of the open gates before step `start`, and from there up to `stop`."""
        gates, first = list(self._gates), self.steps - len(self._gates)
        start, stop = max(start - first, 0), max(stop - first, 0)
        return [n for g in gates[:start] for n in g], [n for g in gates[start:stop] for n in g]

    def _audit(self, roots: list[Node]) -> None:
        """Refuse nodes from before an update if other hooks saved for them. Once for each step."""
        done, starts = self._split(self._audited, self._outdated.steps)
        for node in edges.walk(roots + starts, {*done, *self._last_closed}.__contains__):
            if node_number(node) >= self._outdated.nodes:
                continue
            hooks = (slot.unpack_hook for slot in edges.saved_slots(node))
            if edges.is_reentrant_checkpoint(node) or any(map(is_foreign, hooks)):
                raise RetapeError(
                    f"Backward would pass through {node.name()}, which ran before the last weight "
                    "update and under saved-tensor hooks of its own (checkpoint, or a Tape block "
                    "for each step). Its gradient would use the new weights. Put one Tape around "
                    "the whole loop instead, or keep steps from before an update out of later "
                    "backward passes."
                )
        self._audited = self._outdated.steps


def _block(results: tuple[Any, ...], grads: tuple[Any, ...]) -> tuple[None, ...]:
    return (None,) * len(results)

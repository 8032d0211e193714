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

from retape._core.errors import RetapeError
from retape._torch import aliases, edges, modes
from retape._torch.edges import Node
from retape.graph import updates
from retape.graph.constants import Constants
from retape.graph.hooks import Hooks
from retape.graph.overwrites import Overwrites
from retape.graph.rewind import Rewinder
from retape.graph.sweep import Sweeper
from retape.graph.weights import Weights, copying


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
        self._constants = Constants(self._weights)
        self._rewinder = Rewinder(self._weights, self._constants)
        self._overwrites = Overwrites()
        self._cpp: ModuleType | None = None
        self._is_recording = False
        self._hooked = False  # Whether `_hooks` find the weights, and not `_sweeper`.
        self._opaque = False  # Whether some step may have saved weights where neither can see.
        self._has_run_backward = False
        self._frozen = _Moment()  # When the weights were last frozen.
        self._unchanged_since = 0  # Nodes numbered below this may have had other weights.
        self._spoiled_before = 0  # Steps before this one may have lost their weights.
        self._thread = threading.get_ident()
        updates.listen(self)

    @contextmanager
    def recording(self, cpp: ModuleType | None) -> Iterator[None]:
        """Keep the weights that are saved inside this block as they were."""
        if self._thread != threading.get_ident():  # Each thread numbers its nodes by itself.
            self._thread, self._sweeper = threading.get_ident(), Sweeper(self._weights)
            self._rewinder.renumber()
            self._frozen, self._unchanged_since = _Moment(self._frozen.steps), 0
        self._cpp = cpp
        self._hooked = cpp is None or aliases.current_hooks() is not None
        with ExitStack() as stack:
            if self._hooked:
                self._opaque = True
                stack.enter_context(self._hooks.install())
            stack.enter_context(self._constants.watching())
            stack.callback(self._freeze, [])
            stack.callback(setattr, self, "_is_recording", False)
            self._is_recording = True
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
        elif not self.steps:  # So that a write is noticed even before the first freeze.
            self._weights.add(edges.leaves(edges.walk(gate)))
        if self.steps == self._frozen.steps:
            # A write before this step came straight after the freeze, where it is allowed.
            self._note_writes(self._frozen.nodes)
            if gate:
                hidden = self._constants.has_seen_checkpoint or self._rewinder.has_snapshots
                self._weights.pin(hidden)  # A write from here to the next freeze is too early.
        self._constants.end_span(self.steps)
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
            if gate:
                for node in self._last_closed:
                    node.register_prehook(_refuse_old_step)
                self._last_closed = gate
        self._constants.drop_before(step)
        self._sweeper.drop_before(step)
        self._rewinder.drop_before(step)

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
        if self.steps - len(self._gates) < self._spoiled_before:
            raise RetapeError(
                "A weight was changed through `.data` or a pointer, after a step and before the "
                "backward pass that follows it, so the value that the step ran with is lost. "
                "Update weights with a torch.optim.Optimizer, or straight after a backward pass."
            )
        with ExitStack() as stack:
            if self._opaque:
                stack.callback(self._complete_snapshots)
                stack.enter_context(self._rewinder.rewinding())
                if not self._hooked:
                    # The weights of a reentrant checkpoint show only when its forward runs again.
                    stack.enter_context(self._hooks.install())
            if self._cpp is not None:
                for node in stop:
                    stack.callback(self._cpp.restore_edges, node, self._cpp.take_edges(node))
            stack.enter_context(self._overwrites.watching(roots))
            loss.backward(gradient, retain_graph=True)

    def _complete_snapshots(self) -> None:
        with copying():
            self._rewinder.complete()
        self._note_writes(self._frozen.nodes)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep what `optimizer` is about to overwrite."""
        if not (self._is_recording or self._gates):
            return
        stepped = [p for group in optimizer.param_groups for p in group["params"]]
        at_home = threading.get_ident() == self._thread
        if edges.in_backward():  # A step for each parameter, from a hook. All is frozen already.
            # An accelerator's backward has a thread of its own, but so may another model's.
            if self._is_recording and (at_home or any(p in self._weights for p in stepped)):
                self._rewinder.restore()
                if self._opaque and self._weights.add(stepped):
                    self._complete_snapshots()
                self._unchanged_since = self._frozen.nodes
        elif at_home and self._is_recording:
            self._freeze([], again=self._weights.add(stepped))
            self._weights.expect_change()
            self._unchanged_since = self._frozen.nodes
        elif at_home:
            # The end of the block froze all that was known. To copy more at each update would make
            # a window that is merely still alive grow without bound.
            if self._rewinder.has_snapshots and self._weights.add(stepped):
                self._freeze([], again=True)
            self._unchanged_since = modes.sequence_number()

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Make sure that nothing takes the new weights for the old, or the old for the new."""
        torch.clear_autocast_cache()  # An autocast block around the whole loop keeps its casts.
        # Fused optimizers leave versions alone. A save that no walk finds would go stale unnoticed,
        # and so would a snapshot of a weight whose bytes cannot be compared.
        groups = optimizer.param_groups
        fused = [p for g in groups if g.get("fused") for p in g["params"] if p.grad is not None]
        if threading.get_ident() != self._thread or not (self._is_recording or self._gates):
            fused = [p for p in fused if p in self._weights]
        torch.autograd.graph.increment_version(fused)

    def _freeze(self, roots: list[Node], again: bool = False) -> None:
        """Freeze the new steps and all behind `roots`, or, with `again`, every open step."""
        now = _Moment(self.steps, modes.sequence_number())
        self._constants.end_span(self.steps)
        if self._weights.written_unseen():
            self._spoiled_before = self.steps
        # After a push, there is no telling which of the new steps ran before a write.
        self._note_writes(self._frozen.nodes if now.steps == self._frozen.steps else now.nodes)
        if roots or again or now != self._frozen:
            old, new = self._split(0 if again else self._frozen.steps)
            with copying():
                self._hooks.freeze()
                if self._cpp is not None and not self._hooked:
                    self._opaque |= self._sweeper.freeze(self._cpp, roots + new, old, self.steps)
                if self.steps and not self._frozen.steps:  # From now on, the walks will tell.
                    self._constants.expects_checkpoints = False
                if self._opaque:
                    stops = old + self._last_closed
                    self._rewinder.freeze(roots + new, stops, self._unchanged_since, self.steps)
            self._weights.note_versions()
        self._weights.unpin()  # Not earlier, so that the saves could share the pinned copies.
        self._frozen = now

    def _note_writes(self, nodes: int) -> None:
        """If a weight has been written to, take it that the first `nodes` nodes ran before that."""
        if self._weights.written():
            self._unchanged_since = nodes
        self._weights.note_versions()

    def _split(self, step: int) -> tuple[list[Node], list[Node]]:
        """Return the nodes of the open gates before `step`, and of those from there on."""
        gates = list(self._gates)
        split = max(step - (self.steps - len(gates)), 0)
        return [n for g in gates[:split] for n in g], [n for g in gates[split:] for n in g]


def _refuse_old_step(grads: tuple[torch.Tensor | None, ...]) -> None:
    """Guard a gate that lies behind a closed one, and so can be reached only by going around."""
    if any(grad is not None and grad.any() for grad in grads):
        raise RetapeError(
            "Backward reached a step that is older than the window, where its gradient would stop "
            "short. Either a term of the loss is that old: run backward at least every `steps` "
            "pushes. Or some state went around the window: push all of it in one call, and use "
            "what push returns."
        )


def _block(results: tuple[Any, ...], grads: tuple[Any, ...]) -> tuple[None, ...]:
    return (None,) * len(results)

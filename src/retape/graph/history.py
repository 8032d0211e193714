"""A chain of time steps, any prefix of which can be dropped: the core of both stream trainers.

Each step's state passes through a *gate*, which is a clone. A clone saves nothing, has one output
and is no view, so removing its one edge drops all that is behind it, with none of the awkward
cases of `cut`.

Before the weights can change, the graph is *frozen*, so that each step keeps those that it ran
with. weights.py or hooks.py moves saved weights onto copies. For the nodes that this cannot help,
rewind.py puts the old values back during backward.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from retape._core.errors import RetapeError
from retape._torch import aliases, edges, modes, module_watch
from retape._torch.edges import Node
from retape.graph import updates
from retape.graph.hooks import WeightHooks, under_other_hooks
from retape.graph.module_log import ModuleLog
from retape.graph.overwrites import watch_for_overwrites
from retape.graph.rewind import Rewinder
from retape.graph.state import is_cache, map_cache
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
        self._weight_hooks = WeightHooks(self._weights)
        self._modules = ModuleLog()
        self._rewinder = Rewinder(self._weights, self._modules)
        self._cpp: ModuleType | None = None
        self._is_recording = False
        self._uses_hooks = False  # Whether saved weights are found by hooks, and not by a walk.
        self._has_run_backward = False
        self._has_hidden_call = False  # Whether a module has run under a checkpoint or other hooks.
        self._needs_rewind = False  # Whether some node may read the weights themselves.
        self._may_overwrite: bool | None = None  # Whether the first pass met such a Function.
        self._frozen = _Moment()  # When the graph was last frozen.
        self._unchanged_since = 0  # Nodes numbered below this may have had other weights.
        self._spoiled_before = 0  # Steps before this one may have lost their weights.
        self._module_hooks = ExitStack()  # On the modules that are running.
        self._thread = threading.get_ident()
        updates.listen(self)

    @contextmanager
    def recording(self, cpp: ModuleType | None) -> Iterator[None]:
        """Keep the weights that are used inside this block as they were."""
        if self._thread != threading.get_ident():  # Each thread numbers its nodes by itself.
            self._thread = threading.get_ident()
            self._frozen, self._unchanged_since = _Moment(self._frozen.steps), 0
            self._weights.drop_before(self.steps + 1)
            self._modules.drop_before(self.steps + 1)
            self._rewinder.forget_numbers()
        self._cpp = cpp
        self._uses_hooks = cpp is None or aliases.current_hooks() is not None
        self._needs_rewind |= self._uses_hooks  # No C++ walk will tell.
        weight_hooks = self._weight_hooks.installed() if self._uses_hooks else nullcontext()
        self._modules.end_interval(self.steps)
        with weight_hooks, module_watch.watching(self._on_module_call):
            try:
                self._is_recording = True
                yield
            finally:
                self._is_recording = False
                self._freeze([])

    def push(self, leaves: list[Any]) -> tuple[list[Any], list[Node]]:
        """End a step. Return `leaves` behind a gate, and the nodes of that gate."""
        gate: list[Node] = []
        gated = [_through_gate(gate, leaf) for leaf in leaves]
        if self._uses_hooks and gate and not self._weight_hooks.has_searched:
            self._weight_hooks.search(gate)
        elif not self.steps:  # So that a write is noticed even before the first freeze.
            self._weights.add(edges.leaves(edges.walk(gate)))
        if self.steps == self._frozen.steps:
            self._note_writes(self._frozen.nodes)
            if gate:
                self._mark_in_use(self._weights.all())
        self._modules.end_interval(self.steps)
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
        self._modules.drop_before(step)
        self._weights.drop_before(step)
        self._rewinder.drop_before(step)

    def backward(
        self, loss: torch.Tensor, gradient: torch.Tensor | None, stop: Sequence[Node] = ()
    ) -> None:
        """Make it safe to update the weights, and run backward, keeping the graph.

        The gate `stop` is closed for this pass alone.
        """
        roots = edges.nodes_of([loss])
        if self._uses_hooks and not self._has_run_backward:
            self._weight_hooks.search(roots)
        self._has_run_backward = True
        self._freeze(roots)
        if self.steps - len(self._gates) < self._spoiled_before:
            raise RetapeError(
                "A weight was changed through `.data` or a pointer, after a step and before the "
                "backward pass that follows it, so the value that the step ran with is lost. "
                "Update weights with a torch.optim.Optimizer, or straight after a backward pass."
            )
        with ExitStack() as stack:
            if self._needs_rewind:
                stack.callback(self._complete_snapshots)
                stack.enter_context(self._rewinder.rewinding())
                # The weights of a reentrant checkpoint show only when its forward runs again.
                stack.enter_context(self._weight_hooks.installed())
            if self._cpp is not None:
                for node in stop:
                    stack.callback(self._cpp.restore_edges, node, self._cpp.take_edges(node))
            watched = [] if self._may_overwrite is False else roots
            overwriters = watch_for_overwrites(watched, stack)
            loss.backward(gradient, retain_graph=True)
        self._may_overwrite = self._may_overwrite or bool(overwriters)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep what `optimizer` is about to overwrite."""
        if not (self._is_recording or self._gates):
            return
        stepped = [p for group in optimizer.param_groups for p in group["params"]]
        is_own_thread = threading.get_ident() == self._thread
        if edges.in_backward():  # A step for each parameter, from a hook. All is frozen already.
            # An accelerator's backward has a thread of its own, but so may another model's.
            is_ours = is_own_thread or any(p in self._weights for p in stepped)
            if self._is_recording and is_ours:
                self._rewinder.restore()
                if self._needs_rewind and self._weights.add(stepped):
                    self._complete_snapshots()
                self._unchanged_since = self._frozen.nodes
        elif is_own_thread and self._is_recording:
            self._freeze([], again=self._weights.add(stepped))
            self._weights.expect_change()
            self._unchanged_since = self._frozen.nodes
        elif is_own_thread:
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
        groups = [group for group in optimizer.param_groups if group.get("fused")]
        fused = [p for group in groups for p in group["params"] if p.grad is not None]
        if threading.get_ident() != self._thread or not (self._is_recording or self._gates):
            fused = [p for p in fused if p in self._weights]
        torch.autograd.graph.increment_version(fused)

    def _on_module_call(self, module: torch.nn.Module, is_compiled: bool) -> None:
        if edges.in_backward():
            self._modules.replay_call(module)
            return
        if threading.get_ident() != self._thread:
            return
        in_checkpoint = edges.in_checkpoint()
        self._modules.record_call(module, in_checkpoint)
        if in_checkpoint or (torch.is_grad_enabled() and under_other_hooks()):
            self._has_hidden_call = True
            # A walk may not reach these in time, and never does those used under no_grad.
            self._weights.add(_trained_weights(module, recurse=False))
        # An update is allowed between a freeze and the next step, which begins with this call. The
        # values are noted after it, since a module may first write to its own weights.
        if self.steps == self._frozen.steps and (in_checkpoint or torch.is_grad_enabled()):
            weights = _trained_weights(module, recurse=not is_compiled)
            if is_compiled:  # It would run no hook, and its submodules are reported too.
                self._weights.mark_in_use(weights, even_unsaved=True)
            elif weights:
                mark = partial(self._mark_in_use, weights)
                module_watch.after_call(module, mark, self._module_hooks)

    def _mark_in_use(self, leaves: list[torch.Tensor]) -> None:
        even_unsaved = self._has_hidden_call or self._rewinder.has_snapshots
        self._weights.mark_in_use(leaves, even_unsaved)

    def _freeze(self, roots: list[Node], again: bool = False) -> None:
        """Freeze the new steps and all behind `roots`, or, with `again`, every open step."""
        now = _Moment(self.steps, modes.sequence_number())
        self._modules.end_interval(self.steps)
        # After a push, there is no telling which of the new steps ran before a write.
        self._note_writes(self._frozen.nodes if now.steps == self._frozen.steps else now.nodes)
        if roots or again or now != self._frozen:
            old, new = self._split(0 if again else self._frozen.steps)
            starts = roots + new
            with aliases.untracked():
                self._weight_hooks.move_saves()
                if self._cpp is not None and not self._uses_hooks:
                    is_opaque = self._weights.move_saves(self._cpp, starts, old, now.steps)
                    self._needs_rewind |= is_opaque
                if now.steps and not self._frozen.steps:  # From now on, the walks will tell.
                    self._modules.expects_checkpoints = False
                # After a hidden call, even a loss that no walk has reached yet may need a snapshot.
                self._needs_rewind |= self._has_hidden_call
                if self._needs_rewind:
                    stops, since = old + self._last_closed, self._unchanged_since
                    self._rewinder.freeze(starts, stops, since, now.steps, self._has_hidden_call)
        self._module_hooks.close()
        if self._weights.end_use():
            self._spoiled_before = max(now.steps, self._frozen.steps + 1)
        self._frozen = now

    def _complete_snapshots(self) -> None:
        with aliases.untracked():
            self._rewinder.complete()
        self._note_writes(self._frozen.nodes)

    def _note_writes(self, nodes: int) -> None:
        """If a weight has been written to, take it that the first `nodes` nodes ran before that."""
        if self._weights.poll_writes():
            self._unchanged_since = nodes
        if self._weights.is_written_in_use():
            self._unchanged_since = modes.sequence_number()

    def _split(self, step: int) -> tuple[list[Node], list[Node]]:
        """Return the nodes of the open gates before `step`, and of those from there on."""
        gates = list(self._gates)
        split = max(step - (self.steps - len(gates)), 0)
        old = [node for gate in gates[:split] for node in gate]
        new = [node for gate in gates[split:] for node in gate]
        return old, new


def _through_gate(gate: list[Node], leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
        leaf = leaf.clone()
        if leaf.grad_fn is not None:
            gate.append(leaf.grad_fn)
    elif is_cache(leaf):
        map_cache(partial(_through_gate, gate), leaf)
    return leaf


def _trained_weights(module: torch.nn.Module, recurse: bool) -> list[torch.Tensor]:
    return [p for p in module.parameters(recurse) if p.requires_grad and p.is_leaf]


def _refuse_old_step(grads: edges.Grads) -> None:
    """Guard a gate that lies behind a closed one, and so can be reached only by going around."""
    if edges.any_nonzero(grads):
        raise RetapeError(
            "Backward reached a step that is older than the window, where its gradient would stop "
            "short. Either a term of the loss is that old: run backward at least every `steps` "
            "pushes. Or some state went around the window: push all of it in one call, and use "
            "what push returns."
        )


def _block(results: edges.Grads, grads: edges.Grads) -> edges.Grads:
    return (None,) * len(results)

"""One `with` block: the hooks, the recorder and the tag listener, on and off together."""

import weakref
from typing import Any

import torch

from retape._core.errors import UsageError
from retape._core.layout import layout_of
from retape._core.tags import active
from retape._torch import function_calls, modes
from retape._torch.interrupts import Scope, Steps, finally_, scope
from retape._torch.storage import inner_tensors, kind_of
from retape.saved import advice
from retape.saved.inverse.undo import Buffers
from retape.saved.policies.base import Keep, Recompute, Undo, is_lossless
from retape.saved.report.tally import Tally
from retape.saved.rules import any_matches, asks_for_consumer
from retape.saved.runtime.consumers import Consumers
from retape.saved.runtime.engine import Handle
from retape.saved.runtime.notes import Hooks, Notes
from retape.saved.runtime.owner import Runtime
from retape.saved.runtime.placement import explain, set_policy
from retape.saved.runtime.recorder import Recorder
from retape.saved.runtime.regions import Regions


def module_names(model: torch.nn.Module | None) -> dict[int, str]:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(f"model= takes a torch.nn.Module, not {type(model).__name__}.")
    return {} if model is None else {id(module): name for name, module in model.named_modules()}


def hooks_name(hook: object) -> str:
    return f"hooks of {getattr(hook, '__module__', None) or type(hook).__name__}"


class Session:
    def __init__(self, runtime: Runtime, model: torch.nn.Module | None, is_tape: bool) -> None:
        self.runtime, self.store, self.is_tape = runtime, runtime.store, is_tape
        self.pack = runtime.store.hook()
        self.tally = Tally()
        self.outer = active.listener
        self.regions = Regions(runtime, self.pack, self.tally.unmanaged)
        self._model, self._names, self._rules = model, module_names(model), runtime.matcher.rules
        self._hooks: Hooks | None = None
        self._consumers = Consumers(runtime.store, runtime)
        self._held: list[weakref.ref[Handle]] = []
        """Saves of parameters and special tensors that hooks or rules have yet to see."""
        self._offers_parameters = any(rule.parameters for rule in self._rules)
        self._anchors = [r.tag for r in self._rules if r.tag and is_lossless(r.policy)]
        self._delegates: set[str] = set()
        self._second_order = self._open = False

    def autograd_hooks(self) -> Scope:
        return function_calls.hooked(self.pack, self.runtime.engine.unpack)

    @scope
    def running(self) -> Steps:
        runtime, store, rules = self.runtime, self.store, self._rules
        runtime.refuse_capture()
        runtime.model = (lambda: None) if self._model is None else weakref.ref(self._model)
        policies = [rule.policy for rule in rules]
        store.records = runtime.is_limited or any(isinstance(p, Recompute) for p in policies)
        store.undoes = any(isinstance(policy, Undo) for policy in policies)
        store.detailed, store.notifies = any(map(asks_for_consumer, rules)), bool(rules)
        store.module_names, store.function_depth = self._names, 0
        store.begin_block()
        runtime.matcher.begin_block()
        runtime.evictor.begin_block()
        if runtime.gauge is not None:
            runtime.gauge.begin_block(self._model)
        updates = Buffers(runtime) if store.undoes else None
        recorder = Recorder(runtime, self._consumers, self.regions, updates)
        with finally_(self._close), self.autograd_hooks():
            active.listener, runtime.block, self._open = self, self, True
            function_calls.install(self.regions, runtime.gauge is not None)
            store.start(modes.Observer(recorder.observe), self.pack)
            yield
            store.stop()
            self._end_forward()

    def _close(self) -> None:
        if not self._open:
            return
        store = self.store
        store.stop()
        function_calls.uninstall(self.regions)
        if isinstance(self.outer, Session):
            function_calls.install(self.outer.regions, False)
        with store.lock:
            self._consumers.results = []
            self.regions.end_block()
            store.end_epoch()
            for name in self._delegates:
                self.tally.unmanaged.pop(name, None)
            active.listener, self.runtime.block = self.outer, None
            self._open, self.outer = False, None

    @scope
    def hooked(self, hooks: Hooks, names: dict[int, str]) -> Steps:
        """Give the saves of a part of the block to a user's hooks."""
        store = self.store
        previous = self._hooks, store.module_names, store.detailed, store.notifies
        try:
            self._hooks, store.module_names = hooks, names or store.module_names
            store.detailed = store.notifies = True
            yield
            with self.runtime.working():
                self._flush()
        finally:
            self._hooks, store.module_names, store.detailed, store.notifies = previous

    def wants_weights(self) -> bool:
        """Whether a hook or a rule asks to see saved weights."""
        return self._hooks is not None or self._offers_parameters

    def begin_backward(self) -> None:
        if self.store.differentiable:
            self._second_order = True  # that pass is one more part of the forward pass
        else:
            self._end_forward()

    def _end_forward(self) -> None:
        """Settle everything. Called when the block ends, and when backward starts inside it."""
        runtime, store = self.runtime, self.store
        with runtime.working():
            self._flush(everything=True)
            store.end_epoch()
            store.settle_all()
            if runtime.gauge is not None:
                runtime.gauge.dial.end_forward()
            runtime.packer.end_forward()
            store.sample(store.held, False)
            self.tally.add(store.entries(True))
        floor, runtime.evictor.floor = runtime.evictor.floor, 0
        if floor:
            advice.refuse_budget(runtime, self.tally, floor, self._second_order)

    def _flush(self, everything: bool = False) -> None:
        """Let hooks and rules see the saves that are waiting under the current hooks, or all."""
        placement = self.runtime.placement
        self._consumers.attribute([])
        held, self._held = self._held, []
        for reference in held:
            if (handle := reference()) is None:
                continue
            if not everything and handle.notes.hooks is not self._hooks:
                self._held.append(reference)
            elif handle.saves is None:
                self._offer(handle)
            elif not handle.notes.resolved:
                placement.run_hooks(handle, placement.describe(handle))

    def _offer(self, handle: Handle) -> None:
        if not self.runtime.placement.resolve_held(handle):
            self.runtime.warn_once(
                "A saved weight was not offered to pack hooks or to rules with parameters=True, "
                "because its storage had been freed, as FSDP2 does. It takes no memory meanwhile."
            )

    @modes.never_compile
    def saved(self, handle: Handle) -> None:
        """Queue a save for the rules and hooks."""
        if self.store.busy:
            return
        handle.notes, reference = Notes(self._hooks), weakref.ref(handle)
        if (saves := handle.saves) is not None:
            saves.unresolved = saves.unresolved or []
            saves.unresolved.append(reference)
        if self._hooks is not None or (handle.is_parameter and self._offers_parameters):
            self._held.append(reference)

    @modes.never_compile
    def saved_as_is(self, handle: Handle, managed: bool) -> None:
        """Account for a special tensor, or for a save that no budget covers."""
        handle.notes, tensor = Notes(self._hooks), handle.tensor
        if not managed:
            if not self.store.busy:
                self.tally.unmanaged["saves made during backward"] += 1
            with self.runtime.working():
                self.runtime.placement.resolve_held(handle)
            return
        self.saved(handle)
        with self.runtime.working():
            parts = () if handle.is_parameter or tensor is None else list(inner_tensors(tensor))
        store, notifies = self.store, self.store.notifies
        try:
            store.notifies = False
            handle.notes.parts = tuple(store.pack(part, True) for part in parts)
        finally:
            store.notifies = notifies
        for part in handle.notes.parts:
            if part.saves is not None:
                set_policy(part.saves.value, Keep())
                explain(part.saves.value, "not a plain tensor")

    def meet(self, hook: object, delegates: bool) -> None:
        """Count an operator under other hooks. Those that pass their saves on are no loss."""
        name = hooks_name(hook)
        if delegates:
            self._delegates.add(name)
        else:
            self.tally.unmanaged[name] += 1

    def tag(self, tensor: torch.Tensor, name: str, fields: dict[str, Any], quiet: bool) -> None:
        store, matcher, kind = self.store, self.runtime.matcher, kind_of(tensor)
        with store.lock, modes.unobserved():
            if store.busy or modes.backward_id() != -1:
                return
            if not quiet and torch.is_grad_enabled():
                matcher.tags_set.add(name)
            if kind is None:
                return
            value, layout = store.identify(tensor), layout_of(tensor, kind)
            names = value.named()
            others = (entry for entry in names.entries if entry[:2] != (layout, name))
            names.entries = (*others, (layout, name, fields))
            if value.parameter:
                matcher.tags_used.add(name)
            elif any(any_matches(pattern, [name]) for pattern in self._anchors):
                value.anchor = True
                store.hold(value, tensor.untyped_storage())

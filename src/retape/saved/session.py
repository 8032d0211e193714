"""One `with` block on the engine: the hooks, the recorder and the tags, on and off together."""

import weakref
from typing import Any

import torch

from retape._core.layout import Layout
from retape._core.tags import active
from retape._torch import function_calls, modes
from retape._torch.interrupts import Steps, finally_, scope
from retape._torch.operators import Operator
from retape._torch.storage import inner_tensors, kind_of
from retape.saved import advice
from retape.saved.backend import Block, Inverse
from retape.saved.info import Hooks, hooks_name
from retape.saved.inverse import declared
from retape.saved.inverse.undo import Buffers
from retape.saved.memory import peak
from retape.saved.memory.notes import notes_of
from retape.saved.policies.base import Recompute, Undo, is_lossless
from retape.saved.record import consumers
from retape.saved.record.regions import Regions
from retape.saved.rules import any_matches, asks_for_consumer
from retape.saved.runtime import Runtime
from retape.saved.store import Arguments, Handle, Notes, Options, Origin, Value, engine


class Session(Block):
    def __init__(self, runtime: Runtime, model: torch.nn.Module | None, is_tape: bool) -> None:
        super().__init__(runtime, is_tape)
        self.runtime, self.store = runtime, runtime.store
        self.pack, self.unpack = runtime.store.hooks()
        self._regions = Regions(runtime, self.pack, self.tally)
        self._buffers = Buffers(runtime)
        self._model = model
        rules = runtime.settings.rules
        policies = [rule.policy for rule in rules]
        self._options = Options(
            records=runtime.settings.is_limited or any(isinstance(p, Recompute) for p in policies),
            undoes=any(isinstance(policy, Undo) for policy in policies),
            describes_saves=bool(rules),
            finds_consumers=any(map(asks_for_consumer, rules)),
            model=None if model is None else engine().index_model(model),
        )
        self._hooks: Hooks | None = None
        self._held: list[weakref.ref[Handle]] = []
        """Saves that hooks have yet to see, and parameters that rules have."""
        self._offers_parameters = any(rule.parameters for rule in rules)
        self._anchors = [rule.tag for rule in rules if rule.tag and is_lossless(rule.policy)]
        self._delegates: set[str] = set()
        self._second_order = self._open = False

    @scope
    def running(self) -> Steps:
        runtime, store, settings = self.runtime, self.store, self.runtime.settings
        runtime.refuse_capture()
        runtime.model = (lambda: None) if self._model is None else weakref.ref(self._model)
        with store.working():
            store.begin_block()
            runtime.matcher.begin_block()
            runtime.evictor.begin_block()
            if runtime.peak is not None:
                runtime.peak.begin_block(self._model, self._options.model)
            elif self.is_tape:
                peak.end_earlier_step()
            if runtime.peak is not None and not settings.rules and settings.budget is None:
                beyond = runtime.peak.never_evicted()
                self._options = self._options._replace(records=not beyond, records_beyond=beyond)
            store.set_options(self._options)
        with finally_(self._close), self.autograd_hooks():
            active.listener, runtime.block, self._open = self, self, True
            self.patch_functions()
            store.open(self.pack, modes.started_accelerator())
            yield
            store.close(runtime.needs_every_call())
            self._end_forward()

    def patch_functions(self) -> None:
        function_calls.install(self._regions, self.runtime.peak is not None)

    def _close(self) -> None:
        if not self._open:
            return
        store = self.store
        store.close(False)
        function_calls.uninstall(self._regions)
        if isinstance(self.outer, Block):
            self.outer.patch_functions()
        with store.locked():
            store.end_epoch()
            for name in self._delegates:
                self.tally.unmanaged.pop(name, None)
            active.listener, self.runtime.block = self.outer, None
            self._open, self.outer = False, None

    @scope
    def hooked(self, hooks: Hooks, model: torch.nn.Module | None) -> Steps:
        previous = self._hooks, self._options
        indexed = self._options.model if model is None else engine().index_model(model)
        wanted = self._options._replace(describes_saves=True, finds_consumers=True, model=indexed)
        with finally_(lambda: self._use(*previous)):
            self._use(hooks, wanted)
            yield
            with self.store.working():
                self._flush()

    def _use(self, hooks: Hooks | None, options: Options) -> None:
        self._hooks, self._options = hooks, options
        self.store.set_options(options)

    def is_recording(self) -> bool:
        return self._options.records or bool(self._options.records_beyond)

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
        with store.working():
            self._flush(everything=True)
            store.end_forward()
            runtime.packer.end_forward()
            self.tally.add(store.entries(True))
        floor = runtime.evictor.take_floor()
        if floor:
            advice.refuse_budget(runtime, self.tally, floor, self._second_order)

    def _flush(self, everything: bool = False) -> None:
        """Let hooks and rules see the saves that are waiting under the current hooks, or all."""
        placement = self.runtime.placement
        held, self._held = self._held, []
        for reference in held:
            handle = reference()
            if handle is None:
                continue
            notes = notes_of(handle)
            if not everything and notes.hooks is not self._hooks:
                self._held.append(reference)
            elif handle.value is None:
                self._offer(handle)
            elif not notes.resolved:
                placement.run_hooks(handle, placement.describe(handle))

    def _offer(self, handle: Handle) -> None:
        if not self.runtime.placement.resolve_held(handle):
            self.runtime.warn_once(
                "A saved weight was not offered to pack hooks or to rules with parameters=True, "
                "because its storage had been freed, as FSDP2 does. It takes no memory meanwhile."
            )

    @modes.never_compile
    def saved(self, handle: Handle) -> Notes:
        if self._hooks is not None or (handle.is_parameter and self._offers_parameters):
            self._held.append(weakref.ref(handle))
        return Notes(self._hooks)

    @modes.never_compile
    def saved_special(self, handle: Handle, managed: bool) -> None:
        with self.store.working():
            if not managed:
                self.tally.unmanaged["saves made during backward"] += 1
                self.runtime.placement.resolve_held(handle)
            elif not handle.is_parameter and handle.tensor is not None:
                parts = inner_tensors(handle.tensor)
                notes_of(handle).parts = tuple(map(self.store.hold_part, parts))

    @modes.never_compile
    def node_made(self, results: list[torch.Tensor]) -> None:
        if self._options.finds_consumers:
            consumers.attribute(self.runtime, results)

    def other_hooks(self, hook: object, delegates: bool) -> None:
        """Count an operator under other hooks. Those that pass their saves on are no loss."""
        name = hooks_name(hook)
        if delegates:
            self._delegates.add(name)
        else:
            self.tally.unmanaged[name] += 1

    @modes.never_compile
    def prepare_update(
        self, op: Operator, args: Arguments, written: list[tuple[Value, Layout]]
    ) -> list[Value]:
        with self.store.working():
            return self._buffers.prepare(op, args, written)

    @modes.never_compile
    def finish_update(self, result: object) -> None:
        with self.store.working():
            self._buffers.finish(result)

    def tag(self, tensor: torch.Tensor, name: str, fields: dict[str, Any], quiet: bool) -> None:
        store, matcher = self.store, self.runtime.matcher
        with store.locked():
            if store.is_busy or modes.backward_id() != -1:
                return
            if not quiet and torch.is_grad_enabled():
                matcher.tags_set.add(name)
            if kind_of(tensor) is None:
                return
            anchor = any(any_matches(pattern, [name]) for pattern in self._anchors)
            if store.tag(tensor, name, fields, anchor).origin is Origin.PARAMETER:
                matcher.tags_used.add(name)

    def rebuild(self, tensor: torch.Tensor, inverse: Inverse) -> None:
        declared.declare(self.runtime, tensor, inverse)

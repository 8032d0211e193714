"""The fallback's back end, and its blocks."""

import functools
import math
import threading
import weakref
from dataclasses import replace
from typing import Any

import torch

from retape._core.layout import Layout, layout_of
from retape._core.sizes import format_size, size_at_least
from retape._core.tags import active
from retape._torch import function_calls, modes
from retape._torch.aliases import trainable_leaf
from retape._torch.call_stack import current_module, is_checkpoint_saving, weights_of
from retape._torch.interrupts import Steps, finally_, scope
from retape._torch.saved_slots import node_number, node_of, packed_objects
from retape._torch.storage import kind_of, parameter_of, version, version_watch
from retape._torch.wrappers import compile_callees_only
from retape.saved.backend import Backend, Block, Inverse, Settings
from retape.saved.errors import BudgetError
from retape.saved.fallback import nodes, shelf
from retape.saved.fallback.saves import Save, Storage, Stored, Tagged
from retape.saved.info import Hooks, SavedInfo, tags_on
from retape.saved.memory import meters
from retape.saved.policies.base import Keep, Recompute, Undo, is_lossy, policy_name
from retape.saved.report import Report
from retape.saved.report.tally import Tally
from retape.saved.rules import asks_for_consumer
from retape.saved.trace import Entry

Tensor = torch.Tensor
_POLLED = 16
_WORKING_SET = 4
"""Room for this many tensors like the largest save is left for the running operator."""


class Fallback(Backend):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.lock = threading.RLock()
        self.shelf = shelf.Shelf(settings, self.matcher)
        self.timeline: list[tuple[int, bool]] = []
        self._meter: meters.Meter | None = None
        self._limit = self._fixed = self._largest = 0

    def new_block(self, model: torch.nn.Module | None, is_tape: bool) -> Block:
        return FallbackBlock(self, model, is_tape)

    def after_block(self, tally: Tally) -> None:
        held = max((held for held, _ in self.timeline), default=0)
        if self.settings.peak is not None and self._fixed + held > self._limit:
            self.warn_once(
                f"The peak of {format_size(self._limit)} cannot be met: weights, gradients and "
                f"state take {format_size(self._fixed)}, which cannot move without the C++ engine, "
                f"and saved tensors {format_size(held)}. Training goes on.",
                "peak",
            )

    def held_bytes(self) -> int:
        return self.shelf.held

    def begin_step(self, model: torch.nn.Module | None) -> None:
        self.matcher.begin_block()
        self.shelf.forget_freed()
        self.timeline, peak = [], self.settings.peak
        if peak is None:
            return
        weights = [] if model is None else weights_of(model)
        device = meters.device_of(weights)
        if device.type == "cpu":
            meters.check_host_peak(peak, has_model=model is not None)
            level = sum(meters.lasting_bytes(model, device).values())
        else:
            level = torch.accelerator.memory_allocated(device) - self.shelf.held
        self._meter = self._meter or meters.meter_of(device)
        self._limit = meters.limit_for(peak, self._meter, level, level)
        trained = {weight for weight in weights if weight.requires_grad and weight.is_leaf}
        self._fixed = level + sum(w.numel() * w.itemsize for w in trained if w.grad is None)

    def make_room(self, newest: int = 0) -> None:
        """Nothing measures the operators, so saves get only half of what a peak leaves."""
        self._largest = max(self._largest, newest)
        budget = self.settings.budget
        self.shelf.limit = math.inf if budget is None else budget
        if self.settings.peak is not None:
            room = (self._limit - self._fixed) // 2 - _WORKING_SET * self._largest
            self.shelf.limit = min(self.shelf.limit, room)
        self.shelf.make_room()
        self.timeline.append((self.shelf.held, False))

    def report(self, tally: Tally) -> Report:
        points = self.timeline[:: len(self.timeline) // 512 + 1]
        has_peak = self.settings.peak is not None
        around = self._fixed + _WORKING_SET * self._largest
        return Report(
            rows=tally.rows(),
            budget=self.settings.budget,
            peak_bytes=max((held for held, _ in self.timeline), default=0),
            forward_ops=0,
            replayed_ops=0,
            replayed_flops=0,
            replay_seconds=0.0,
            unmanaged=dict(tally.unmanaged),
            timeline=tuple(points),
            memory_limit=self._limit if has_peak else None,
            memory_timeline=tuple((around + held, False) for held, _ in points if has_peak),
        )


class FallbackBlock(Block):
    def __init__(self, fallback: Fallback, model: torch.nn.Module | None, is_tape: bool) -> None:
        super().__init__(fallback, is_tape)
        self._fallback, self._shelf, self._model = fallback, fallback.shelf, model
        self.pack, self.unpack = self._pack, modes.never_compile(shelf.unpack)
        rules = fallback.settings.rules
        self._undoes = any(isinstance(rule.policy, Undo) for rule in rules)
        self._finds_consumers = any(map(asks_for_consumer, rules))
        self._names = _module_names(model)
        self._hooks: Hooks | None = None
        self._walker = nodes.NodeWalker(modes.sequence_number(), _attribute)
        self._tags: weakref.WeakKeyDictionary[Storage, Tagged] = weakref.WeakKeyDictionary()
        self._stored: weakref.WeakValueDictionary[int, Stored] = weakref.WeakValueDictionary()
        """By the id of its `Tagged`, which stands for a storage at one version."""
        self._buffers: weakref.WeakSet[Storage] = weakref.WeakSet()
        """The storages that may be overwritten after they were saved."""
        self._pending: list[weakref.ref[Stored]] = []
        self._held: list[weakref.ref[Save]] = []
        """Saves of weights and special tensors."""
        self._lines: list[tuple[weakref.ref[Stored], int, list[weakref.ref[Save]]]] = []

    @scope
    def running(self) -> Steps:
        self._fallback.begin_step(self._model)
        with finally_(self._close), self.autograd_hooks():
            active.listener = self
            self.patch_functions()
            yield
            self._end()

    def patch_functions(self) -> None:
        function_calls.install(self, False)

    def _close(self) -> None:
        if active.listener is self:
            function_calls.uninstall(self)
            if isinstance(self.outer, Block):
                self.outer.patch_functions()
            active.listener, self.outer = self.outer, None
            del self.pack  # it refers to this block

    @scope
    def hooked(self, hooks: Hooks, model: torch.nn.Module | None) -> Steps:
        previous = self._hooks, self._names, self._finds_consumers
        with finally_(lambda: self._use(*previous)):
            self._use(hooks, _module_names(model) or self._names, True)
            yield
            self._find_last_nodes()
            for save in self._saves():
                if save.hooks is hooks and save.parcel is None:
                    self._shelf.describe(save)
                    self._shelf.run_hooks(save)

    def _use(self, hooks: Hooks | None, names: dict[int, str], finds_consumers: bool) -> None:
        self._hooks, self._names, self._finds_consumers = hooks, names, finds_consumers

    # Custom Functions run with the hooks off, as under the engine, and for the same reasons.

    @compile_callees_only
    def apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.owns_hooks() or function_calls.transforms_active():
            return function_calls.real_apply(function, args, kwargs)
        with function_calls.unhooked():
            out = function_calls.real_apply(function, args, kwargs)
        outputs = out if isinstance(out, tuple) else (out,)
        self._take_saves(function_calls.node_among(function, outputs))
        return out

    @modes.never_compile
    def _take_saves(self, node: Any) -> None:
        for slot in function_calls.saved_by(node):
            tensor = slot.data
            is_weight = parameter_of(tensor) is not None or trainable_leaf(tensor) is not None
            wanted = self._hooks is not None or not is_weight
            if wanted and not function_calls.has_attributes(tensor):
                save = self._pack(tensor)
                save.for_function = True
                slot.register_hooks(functools.partial(_given, [save]), self.unpack)
                function_calls.give_back_originals(node)

    def owns_hooks(self) -> bool:
        return modes.top_pack_hook() is self.pack

    def cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor:
        return function_calls.stock_cross_entropy(*args, **kwargs)

    def before_accumulating(self) -> None:
        return None

    @modes.never_compile
    def _pack(self, tensor: Tensor) -> Save:
        with self._fallback.lock, function_calls.unhooked():
            save = self._new_save(tensor)
            if self._finds_consumers and not _is_output(tensor):
                self._walker.walk([tensor])
            self._poll()
            if save.layout is None or save.info.is_parameter:
                save.tensor = tensor if tensor.is_leaf else tensor.detach()
                self._held.append(weakref.ref(save))
            else:
                self._bind(save, tensor, save.layout)
            self._fallback.make_room(0 if save.stored is None else save.stored.nbytes)
            return save

    def _new_save(self, tensor: Tensor) -> Save:
        kind = kind_of(tensor)
        layout = None if kind is None else layout_of(tensor, kind)
        info = SavedInfo(
            tags={} if kind is None else tags_on(self._tagged(tensor), layout),
            derived_from=nodes.inherited_tags(node_of(tensor)),
            module=current_module(self._names) if self._names else None,
            is_parameter=parameter_of(tensor) is not None,
            is_mask=tensor.dtype is torch.bool,
            producer=nodes.producer_of(tensor),
            shape=() if tensor.is_nested else tuple(tensor.shape),
            dtype=tensor.dtype,
            device=tensor.device,
            nbytes=tensor.numel() * tensor.itemsize,
        )
        counter = None
        if not tensor.is_inference():
            counter = tensor.detach() if kind is None else version_watch(tensor)
        count = 0 if counter is None else version(counter)
        return Save(info, layout, self._hooks, counter, count, trainable_leaf(tensor) is not None)

    def _tagged(self, tensor: Tensor) -> Tagged:
        storage, count = tensor.untyped_storage(), 0 if tensor.is_inference() else version(tensor)
        if storage not in self._tags or self._tags[storage].version != count:
            self._tags[storage] = Tagged(count)
        return self._tags[storage]

    def _bind(self, save: Save, tensor: Tensor, layout: Layout) -> None:
        storage, tagged = tensor.untyped_storage(), self._tagged(tensor)
        stored = self._stored.get(id(tagged))
        if stored is None:
            stored = Stored(storage, layout, storage.nbytes(), tensor.device, tagged)
            self._stored[id(tagged)] = stored
            self._pending.append(weakref.ref(stored))
            self._lines.append((weakref.ref(stored), stored.nbytes, stored.saves))
        save.stored = stored
        stored.saves.append(weakref.ref(save))
        if not _is_output(tensor) and not stored.is_snapshot:
            save.follow(tensor)
        self._snapshot_if_buffer(stored, storage)

    def _snapshot_if_buffer(self, stored: Stored | None, storage: Storage) -> None:
        """No write can be seen coming, so what `Undo` or `rebuild` covers is copied at once."""
        saves = [] if stored is None or stored.storage is None else stored.live_saves()
        if stored is None or not saves or not (self._undoes or storage in self._buffers):
            return
        match = self.backend.matcher.first(self._shelf.describe(saves[-1]))
        if match is not None and isinstance(match.policy, Undo) and not match.as_copy:
            self._buffers.add(storage)
            stored.policy = match.policy
        if storage in self._buffers and storage.resizable():
            self._shelf.put_away(stored, None, saves[-1].info)
            stored.is_snapshot = stored.storage is None

    def _poll(self) -> None:
        """Settle what the forward code has let go of, among the newest and the oldest saves."""
        pending = self._pending
        newest, oldest = pending[-_POLLED:], pending[:-_POLLED][:2]
        del pending[-_POLLED:], pending[: len(oldest)]
        pending += filter(self._stays_pending, [*oldest, *newest])

    def _stays_pending(self, reference: weakref.ref[Stored]) -> bool:
        stored = reference()
        if stored is None:
            return False
        unknown = any(save.info.consumer is None for save in stored.live_saves())
        if stored.is_shared() or (self._finds_consumers and unknown):
            return True
        self._shelf.settle(stored, False)
        return False

    def _saves(self) -> list[Save]:
        waiting = filter(None, (reference() for reference in self._pending))
        held = filter(None, (reference() for reference in self._held))
        return [*(save for stored in waiting for save in stored.live_saves()), *held]

    def _find_last_nodes(self) -> None:
        for generation in range(3):
            if self._finds_consumers and any(save.info.node is None for save in self._saves()):
                self._walker.walk(nodes.live_tensors(generation))

    def _end(self) -> None:
        with self._fallback.lock, function_calls.unhooked():
            self._find_last_nodes()
            for save in filter(None, (reference() for reference in self._held)):
                self._offer(save)
            for stored in filter(None, (reference() for reference in self._pending)):
                for save in stored.live_saves():
                    save.loosen(even_if_used=True)
                self._shelf.settle(stored, stored.is_shared())
            self._fallback.make_room()
            self.tally.add([entry for line in self._lines for entry in self._entries(*line)])
        budget, held = self.backend.settings.budget, self._shelf.held
        if budget is not None and held > budget:
            why = "a rule keeps or packs, or that are too small to be worth moving"
            if not self.backend.settings.may_move:
                why = "only the C++ engine could recompute, and spill=False forbids moving"
            raise BudgetError(
                f"The budget of {format_size(budget)} cannot be met: {format_size(held)} is in "
                f"tensors that {why}. "
                f'Use budget="{size_at_least(held)}" or more, or spill="disk".',
                held,
                held,
            )

    def _offer(self, save: Save) -> None:
        """Pack a weight, if a rule asks for weights and its data is there."""
        tensor = save.tensor
        if tensor is None or save.layout is None or not tensor.untyped_storage().nbytes():
            return
        match = self.backend.matcher.first(self._shelf.describe(save))
        if match is not None and not isinstance(match.policy, Keep | Recompute | Undo):
            save.parcel = self._shelf.pack_view(save, match.policy, save.info)
            save.tensor = tensor if save.parcel is None else None

    def _entries(
        self, reference: weakref.ref[Stored], nbytes: int, references: list[weakref.ref[Save]]
    ) -> list[Entry]:
        """Return the report's line for one storage, unless its graph is gone."""
        stored, saves = reference(), list(filter(None, (save() for save in references)))
        if not saves:
            return []
        parcels = {save.parcel for save in saves if save.parcel is not None}
        held = sum(map(self._shelf.charged, parcels)) + (
            self._shelf.charged(stored) if stored else 0
        )
        info, packed_by = saves[0].info, None
        for parcel in parcels:
            by = "hooks" if isinstance(parcel.policy, Hooks) else "rule"
            packed_by = policy_name(parcel.policy), by, is_lossy(parcel.policy)
        policy, codec = stored and stored.policy, stored and stored.parcel and stored.parcel.policy
        layout, tags = saves[0].layout, {**info.derived_from, **info.tags}
        assert layout is not None
        views = ((Tagged(0, tuple((layout, *tag) for tag in tags.items())), layout),)
        fate: Any = "packed" if codec else "kept" if held else "lent"
        origin = info.module, info.producer, nbytes, held
        return [Entry(*origin, fate, policy, codec, None, None, None, packed_by, False, views)]

    def tag(self, tensor: Tensor, name: str, fields: dict[str, Any], quiet: bool) -> None:
        kind, matcher = kind_of(tensor), self.backend.matcher
        if modes.backward_id() != -1:
            return
        if not quiet and torch.is_grad_enabled():
            matcher.tags_set.add(name)
        if kind is None:
            return
        with self._fallback.lock, function_calls.unhooked():
            tagged, layout = self._tagged(tensor), layout_of(tensor, kind)
            others = (entry for entry in tagged.entries if entry[:2] != (layout, name))
            tagged.entries = (*others, (layout, name, fields))
            nodes.note_tag(tensor, name, fields)
            if parameter_of(tensor) is not None:
                matcher.tags_used.add(name)
            self._snapshot_if_buffer(self._stored.get(id(tagged)), tensor.untyped_storage())

    def rebuild(self, tensor: Tensor, inverse: Inverse) -> None:
        with self._fallback.lock, function_calls.unhooked():
            tagged, storage = self._tagged(tensor), tensor.untyped_storage()
            self.backend.matcher.tags_used.update(name for _, name, _ in tagged.entries)
            self._buffers.add(storage)
            self._snapshot_if_buffer(self._stored.get(id(tagged)), storage)


def _module_names(model: torch.nn.Module | None) -> dict[int, str]:
    return {} if model is None else {id(module): name for name, module in model.named_modules()}


def _is_output(tensor: Tensor) -> bool:
    """Whether the node that is being made has made `tensor`, and so must not hold it."""
    node = node_of(tensor)
    is_newest = node is not None and node_number(node) + 1 >= modes.sequence_number()
    return is_newest and not is_checkpoint_saving()


def _attribute(node: Any) -> None:
    for slot, save in packed_objects(node):
        if isinstance(save, Save):
            consumer, number = type(node).__name__, node_number(node)
            save.info = replace(save.info, consumer=consumer, slot=slot, node=number)
            save.result_tags = node.metadata


@modes.never_compile
def _given(box: list[Save], _: Tensor) -> Save:
    return box.pop()

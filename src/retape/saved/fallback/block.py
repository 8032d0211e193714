"""One `with` block on the fallback: its pack hook, and when each save is settled."""

import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from retape._core.layout import Layout, layout_of, plain_layout
from retape._torch import function_calls, modes
from retape._torch.aliases import trainable_leaf
from retape._torch.call_stack import current_module
from retape._torch.interrupts import Steps, finally_, scope
from retape._torch.storage import kind_of, parameter_of, version, version_watch
from retape.saved.backend import Block
from retape.saved.fallback import nodes
from retape.saved.fallback.backend import Fallback
from retape.saved.fallback.saves import Contents, Save, Storage, Stored
from retape.saved.info import Hooks, Inverse, SavedInfo, tags_on
from retape.saved.policies.base import Undo, is_lossy, policy_name
from retape.saved.policies.calling import whole_storage
from retape.saved.trace import Entry

Tensor = torch.Tensor
T = TypeVar("T")
_POLLED = 16


class FallbackBlock(Block):
    def __init__(self, fallback: Fallback, model: torch.nn.Module | None, is_tape: bool) -> None:
        super().__init__(fallback, is_tape)
        self._fallback, self._model = fallback, model
        self.pack, self.unpack = self._pack, Save.unpack
        self._undoes = fallback.matcher.has_policy(Undo)
        self._finds_consumers = fallback.matcher.needs_consumers()
        self._names = _module_names(model)
        self._hooks: Hooks | None = None
        self._consumers = nodes.ConsumerSearch()
        self._contents: weakref.WeakKeyDictionary[Storage, Contents] = weakref.WeakKeyDictionary()
        self._buffers: weakref.WeakSet[Storage] = weakref.WeakSet()
        """The storages that may be overwritten after they were saved."""
        self._pending: list[weakref.ref[Stored]] = []
        """The storages that are not settled yet."""
        self._weights: list[weakref.ref[Save]] = []
        """Saves of weights and special tensors, which are held as they are."""
        self._saves: dict[Contents, list[weakref.ref[Save]]] = {}
        """All other saves, for the report."""

    def _begin(self) -> None:
        self._fallback.begin_block(self._model)

    def _close(self) -> None:
        vars(self).pop("pack", None)  # it refers to this block

    @scope
    def hooked(self, hooks: Hooks, model: torch.nn.Module | None) -> Steps:
        previous = self._hooks, self._names, self._finds_consumers
        with finally_(lambda: self._use(*previous)):
            self._use(hooks, _module_names(model) or self._names, True)
            yield
            for save in self._unsettled_saves():
                if save.hooks is hooks and save.packed is None:
                    self._fallback.run_hooks(save)

    def _use(self, hooks: Hooks | None, names: dict[int, str], finds_consumers: bool) -> None:
        self._hooks, self._names, self._finds_consumers = hooks, names, finds_consumers

    @modes.compile_callees_only
    def apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a Function with the hooks off, for the reasons given in `record/regions.py`."""
        if not self.owns_hooks() or function_calls.transforms_active():
            return function_calls.real_apply(function, args, kwargs)
        with function_calls.unhooked():
            out = function_calls.real_apply(function, args, kwargs)
        self._take_saves(function, out)
        return out

    @modes.never_compile
    def _take_saves(self, function: Any, out: Any) -> None:
        _, node, slots = function_calls.inspect_call(function, out)
        for slot in slots:
            wanted = self._hooks is not None or not function_calls.is_weight(slot.data)
            if wanted and not function_calls.has_attributes(slot.data):
                function_calls.hook_slot(slot, self._pack, Save.unpack).for_function = True
                function_calls.give_back_originals(node)

    @modes.never_compile
    def _pack(self, tensor: Tensor) -> Save:
        with self._fallback.lock, function_calls.unhooked():
            save, is_output = self._new_save(tensor), nodes.is_being_made(tensor)
            if self._finds_consumers and not is_output:
                self._consumers.search_from([tensor])
            self._poll()
            if save.layout is None or save.info.is_parameter:
                save.tensor = tensor if tensor.is_leaf else tensor.detach()
                self._weights.append(weakref.ref(save))
            else:
                self._store(save, tensor, save.layout, is_output)
            self._fallback.make_room(0 if save.stored is None else save.stored.nbytes)
            return save

    def _new_save(self, tensor: Tensor) -> Save:
        kind = kind_of(tensor)
        layout = None if kind is None else layout_of(tensor, kind)
        info = SavedInfo(
            tags={} if kind is None else tags_on(self._contents_of(tensor), layout),
            derived_from=nodes.inherited_tags(tensor),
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

    def _contents_of(self, tensor: Tensor) -> Contents:
        storage, count = tensor.untyped_storage(), 0 if tensor.is_inference() else version(tensor)
        if storage not in self._contents or self._contents[storage].version != count:
            self._contents[storage] = Contents(count, storage.nbytes())
        return self._contents[storage]

    def _store(self, save: Save, tensor: Tensor, layout: Layout, is_output: bool) -> None:
        storage, contents = tensor.untyped_storage(), self._contents_of(tensor)
        stored = None if contents.stored is None else contents.stored()
        if stored is None:
            stored = Stored(storage, whole_storage(layout, storage.nbytes()), storage.nbytes())
            contents.stored = weakref.ref(stored)
            self._pending.append(contents.stored)
        save.contents, save.stored = contents, stored
        stored.saves.append(weakref.ref(save))
        self._saves.setdefault(contents, []).append(weakref.ref(save))
        if not is_output and not stored.is_snapshot:  # a node must not hold its own output
            save.follow(tensor)
        self._snapshot_if_buffer(contents, storage)

    def _snapshot_if_buffer(self, contents: Contents, storage: Storage) -> None:
        """No write can be seen coming, so what `Undo` or `rebuild` covers is copied at once."""
        stored = None if contents.stored is None else contents.stored()
        if stored is None or stored.storage is None:
            return
        saves = stored.live_saves()
        if not saves or not (self._undoes or storage in self._buffers):
            return
        match = self.backend.matcher.first(self._fallback.describe(saves[-1]))
        if match is not None and isinstance(match.policy, Undo) and not match.as_copy:
            self._buffers.add(storage)
            stored.policy = match.policy
        if storage in self._buffers and storage.resizable():
            self._fallback.pack_storage(stored, None, saves[-1].info)
            stored.is_snapshot = stored.storage is None

    def _poll(self) -> None:
        """Settle what the forward code has let go of, among the newest and the oldest saves."""
        pending = self._pending
        newest, oldest = pending[-_POLLED:], pending[:-_POLLED][:2]
        del pending[-_POLLED:], pending[: len(oldest)]
        for stored in _alive(oldest + newest):
            is_unknown = any(save.info.consumer is None for save in stored.live_saves())
            if stored.is_shared() or (self._finds_consumers and is_unknown):
                pending.append(weakref.ref(stored))
            else:
                self._fallback.settle(stored, is_shared=False)

    def _unsettled_saves(self) -> list[Save]:
        """Return them with their consumers filled in, if anything asks for those."""
        saves = [save for stored in _alive(self._pending) for save in stored.live_saves()]
        saves += _alive(self._weights)
        if self._finds_consumers:
            self._consumers.search_for(saves)
        return saves

    def _end(self) -> None:
        fallback = self._fallback
        with fallback.lock, function_calls.unhooked():
            for save in self._unsettled_saves():
                if save.stored is None:
                    fallback.offer_weight(save)
                save.release_original(force=True)
            for stored in _alive(self._pending):
                fallback.settle(stored, stored.is_shared())
            fallback.make_room()
            groups = [(contents, _alive(saves)) for contents, saves in self._saves.items()]
            fallback.tally.add([_entry(contents, saves) for contents, saves in groups if saves])
        fallback.check_budget()

    def _tag(self, tensor: Tensor, name: str, fields: dict[str, Any]) -> None:
        with self._fallback.lock, function_calls.unhooked():
            contents, layout = self._contents_of(tensor), plain_layout(tensor)
            others = (entry for entry in contents.entries if entry[:2] != (layout, name))
            contents.entries = (*others, (layout, name, fields))
            nodes.note_tag(tensor, name, fields)
            if parameter_of(tensor) is not None:
                self.backend.matcher.tags_used.add(name)
            self._snapshot_if_buffer(contents, tensor.untyped_storage())

    def rebuild(self, tensor: Tensor, inverse: Inverse) -> None:
        with self._fallback.lock, function_calls.unhooked():
            contents, storage = self._contents_of(tensor), tensor.untyped_storage()
            self.backend.matcher.tags_used.update(name for _, name, _ in contents.entries)
            self._buffers.add(storage)
            self._snapshot_if_buffer(contents, storage)


def _alive(references: Iterable[weakref.ref[T]]) -> list[T]:
    found = (reference() for reference in references)
    return [item for item in found if item is not None]


def _module_names(model: torch.nn.Module | None) -> dict[int, str]:
    return {} if model is None else {id(module): name for name, module in model.named_modules()}


def _entry(contents: Contents, saves: list[Save]) -> Entry:
    """Describe one storage for the report, as the engine would."""
    stored = None if contents.stored is None else contents.stored()
    singles = {save.packed for save in saves if save.packed is not None}
    held = sum(packed.charge.nbytes for packed in singles)
    packed_by = policy = codec = None
    for packed in singles:
        by = "hooks" if isinstance(packed.policy, Hooks) else "rule"
        packed_by = policy_name(packed.policy), by, is_lossy(packed.policy)
    if stored is not None:
        held += stored.charge.nbytes if stored.charge else 0
        policy, codec = stored.policy, stored.packed and stored.packed.policy
    info, layout = saves[0].info, saves[0].layout
    assert layout is not None
    tags = tuple((layout, *tag) for tag in (info.derived_from | info.tags).items())
    fate: Any = "packed" if codec else "kept" if held else "lent"
    entry = Entry(info.module, info.producer, contents.nbytes, held, fate, policy, codec)
    return entry._replace(packed_by=packed_by, views=((Contents(0, 0, tags), layout),))

"""The pack and unpack hooks: taking a tensor from autograd, and giving it back."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from retape._core.layout import layout_of
from retape._torch import modes
from retape._torch.aliases import trainable_leaf
from retape._torch.call_stack import current_module, is_checkpoint_saving
from retape._torch.saved_slots import node_number, node_of
from retape._torch.storage import kind_of, version, version_watch, with_counter_of
from retape.saved.runtime.engine.graph import Saves, Storage, Value
from retape.saved.runtime.engine.handles import Handle
from retape.saved.runtime.engine.originals import Original
from retape.saved.runtime.engine.replay import Replay, is_awaited
from retape.saved.runtime.engine.store import Values

_VIEWS_REPORTED = 8
_ORIGINALS_SEARCHED = 4


class Store(Values):
    """The engine's side of one tape."""

    def __init__(self, owner: object, host: str) -> None:
        super().__init__(owner, host)
        self._owner = weakref.ref(owner)
        self.mode: modes.Observer | None = None

    def hook(self) -> Callable[[torch.Tensor], object]:
        """Return the pack hook. What that returns need not be a `Handle`, unless `notifies`."""
        return self.pack

    def start(self, mode: modes.Observer, hook: object) -> None:
        """Watch this thread's operators. `hook` is the pack hook that leads to `pack`."""
        self.mode, self.own_hook, self.open, self.met_foreign = mode, hook, True, False
        mode.start()

    def stop(self) -> None:
        if self.mode is not None:
            self.mode.stop()
        self.mode, self.own_hook, self.open = None, None, False

    def fetch(self, value: Value) -> Storage:
        """Return the data of `value`. If it had to be restored, the tape now holds it."""
        storage = value.live_storage()
        return Replay(self, value).run() if storage is None else storage

    @modes.never_compile
    def pack(self, tensor: torch.Tensor, is_output: bool = False) -> Handle:
        with self.lock:
            # Gradients are off inside this hook, so only the pass can tell if it builds a graph.
            quiet = modes.backward_id() == self.backward != -1 and not self.differentiable
            managed = self.open and not self.busy and not quiet
            if not managed or kind_of(tensor) is None:
                with self.working():
                    handle = self._handle(tensor, held=True)
                handle.is_parameter = isinstance(tensor, torch.nn.Parameter)
                self.owner.saved_as_is(handle, managed)
                return handle
            with modes.unobserved():
                handle = self._bind(tensor, is_output)
            if self.notifies:
                self.owner.saved(handle)
            hook = modes.top_pack_hook() if self.met_foreign else self.own_hook
            if hook is not self.own_hook and not self.function_depth:
                self.owner.meet(hook, True)
            return handle

    def _handle(self, tensor: torch.Tensor, held: bool) -> Handle:
        # A node that held its own output would never be freed.
        kept = (tensor if tensor.is_leaf else tensor.detach()) if held else None
        watch = None if tensor.is_inference() else version_watch(tensor) if kept is None else kept
        count = 0 if watch is None else version(watch)
        handle = Handle(self._owner(), watch, count, modes.sequence_number(), tensor.device)
        handle.tensor = kept
        if self.module_names:
            handle.module = current_module(self.module_names)
        return handle

    def _bind(self, tensor: torch.Tensor, is_output: bool) -> Handle:
        value, kind = self.identify(tensor), kind_of(tensor)
        assert kind is not None
        handle = self._handle(tensor, held=value.parameter)
        handle.layout, handle.names = layout, names = layout_of(tensor, kind), value.named()
        handle.producer, handle.is_mask = value.producer, value.mask
        handle.is_leaf = trainable_leaf(tensor) is not None
        self.saves_made += 1
        if value.parameter:
            handle.is_parameter = True
            return handle
        if (saves := value.saved()) is None:
            saves = Saves(value)
            value.saves = weakref.ref(saves)
        saves.count += 1
        handle.saves, saves.position, handle.writes = saves, handle.position, saves.writes
        self.hold(value, tensor.untyped_storage())
        record = value.record
        if record is None or record.closed:
            record = self.open_record(value, handle.module)
        record.saved_bytes = value.nbytes
        if len(record.views) < _VIEWS_REPORTED:
            record.add_view(names, layout)
        handle.record, self.module = record, handle.module
        self._latest.append(weakref.ref(handle))
        node = node_of(tensor)
        is_newest = node is not None and node_number(node) + 1 >= handle.position
        if not is_output and (not is_newest or is_checkpoint_saving()):
            handle.original = _original(saves, tensor, layout, handle.version)
            if value.outside:
                # It may be pending since an earlier block. The original must be let go of when
                # this one ends, or another tape would take the reference for its owner's.
                self._recent.append(weakref.ref(value))
        return handle

    def restore(self, handle: Handle, saves: Saves, backward: int) -> Storage:
        value = saves.value
        if backward != -1 and self.node != handle.position:
            self.enter_node(handle.position)
        if (storage := value.storage) is None:
            start = time.perf_counter()
            storage = self.fetch(value)
            self.replay_seconds += time.perf_counter() - start
        if storage.nbytes() < value.nbytes:
            self.owner.refuse("freed", value)
        if backward != -1:
            if saves.last_pass != backward:
                saves.last_pass, saves.unpacked = backward, 0
            if handle.last_pass != backward:
                handle.last_pass = backward
                saves.unpacked += 1
        if backward != -1 and self.differentiable and self.open and not saves.frozen:
            # What the node computes from it is being recorded.
            if not self.sharded:
                value.epoch = self.epoch
            if not value.is_linked():
                self.link(value, storage)
            if value.storage is not None:
                self.hold(value, storage)
        elif value.restored and (backward == -1 or saves.is_spent(backward)):
            remade = value.packed is not None or (value.recipe and value.lineage is None)
            if remade and not is_awaited(value):
                self.drop(value)
        if backward != -1:
            self.lend(value)
        if self.excess() > 0:
            self.owner.make_room()
        if self.prefetches:
            self.owner.prefetch(handle.position)
        self.sample(self.held - self.in_use, True)
        return storage


def _original(saves: Saves, tensor: torch.Tensor, layout: Any, count: int) -> Original:
    for reference in saves.originals[-_ORIGINALS_SEARCHED:]:
        known = reference()
        if known and known.strong is tensor and known.version == count and not known.is_swapped():
            return known
    original = Original(tensor, layout, count)
    saves.originals += (weakref.ref(original),)
    return original


@modes.never_compile
def unpack(handle: Handle) -> torch.Tensor:
    owner = handle.owner
    store: Store = owner.store
    backward = modes.backward_id()
    with store.lock:
        if backward != -1 and not store.busy:
            if backward != store.backward:
                store.backward, store.differentiable = backward, torch.is_grad_enabled()
                store.enter_node(None)
                owner.begin_backward()
            if store.mode is not None and not store.differentiable:
                store.mode.stop()  # a few first-order formulas change under any dispatch mode
        saves, watch = handle.saves, handle.watch
        frozen = saves is not None and saves.frozen and saves.writes == handle.writes
        if not frozen and watch is not None and version(watch) != handle.version:
            owner.refuse_written(handle, version(watch))
        if not frozen and handle.original is not None and handle.original.is_swapped():
            tensor = handle.original.strong
        elif (tensor := handle.tensor) is None:
            with store.working():
                tensor = _restored(store, handle, backward)
                if not frozen and watch is not None and _is_bare(tensor):
                    # So that autograd notices if a backward formula writes to it.
                    tensor = with_counter_of(watch, tensor)
        if backward != -1 and store.dial is not None and not store.busy:
            store.dial.before_node(handle.position)
        assert tensor is not None
        return tensor


def _is_bare(tensor: torch.Tensor) -> bool:
    return kind_of(tensor) is not None and not tensor.is_inference() and not tensor.requires_grad


def _restored(store: Store, handle: Handle, backward: int) -> torch.Tensor:
    try:
        if handle.saves is None or handle.layout is None:
            tensor: torch.Tensor = store.owner.restore(handle)
        else:
            tensor = handle.layout.on(store.restore(handle, handle.saves, backward))
        if backward == -1:
            store.owner.finish_checks()
    except Exception as error:
        store.owner.explain(handle, error)
        raise
    return tensor

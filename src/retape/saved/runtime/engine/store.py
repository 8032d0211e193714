"""Which value each live storage holds, and how many bytes the tape is responsible for.

A storage that the tape holds is *pending* while the forward code holds it too: evicting it would
free nothing. The store looks for those that have been let go of before each operator, and starts
to pay for them. When that takes it over its limit, it calls its owner, which asks the planner.

An *epoch* is a stretch of recording. No recipe leads into an earlier one, or a carried `h.detach()`
would chain up every old batch.
"""

import math
import threading
import weakref
from collections import deque
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from retape._core.layout import Layout, layout_of
from retape._torch import modes
from retape._torch.interrupts import Steps, scope
from retape._torch.storage import (
    kind_of,
    memory_at,
    parameter_of,
    tensors_using,
    version,
    version_watch,
)
from retape.saved.runtime.engine.census import Census
from retape.saved.runtime.engine.dial import Dial
from retape.saved.runtime.engine.graph import Link, Recipe, Storage, Value
from retape.saved.runtime.engine.handles import Handle
from retape.saved.runtime.engine.journal import Charge

_YOUNG = 12
_OLD_PER_POLL = 4
_WEIGHTS = 4096


class Values(Census):
    def __init__(self, owner: object, host: str) -> None:
        """Storages on the type of device `host` are hashed here, and others by the owner."""
        super().__init__()
        self.owner: Any = weakref.proxy(owner)
        self.host = host
        self.lock = threading.RLock()

        # Settings, which the owner writes.
        self.limit = math.inf
        self.busy = False
        """The tape's own code is running, and is not to be recorded."""
        self.records = False
        """Without this, only copies of tagged tensors get recipes."""
        self.detailed = False
        """The Python recorder has to see every operator."""
        self.undoes = self.prefetches = self.sharded = False
        self.notifies = False
        """The owner is told of each save."""
        self.function_depth = 0
        """How many custom Functions are running with the hooks off."""
        self.module_names: dict[int, str] = {}
        self.dial: Dial | None = None

        self.open = self.met_foreign = False
        self.own_hook: object = None
        self.epoch = 0
        self.backward = -1
        self.differentiable = False
        """That backward pass builds a graph."""
        self.node: int | None = None
        self.in_use = 0
        """The held bytes that the running node has unpacked. They come on top of the limit."""

        self._young: list[weakref.ref[Value]] = []
        self._old: deque[weakref.ref[Value]] = deque()
        self._recent: list[weakref.ref[Value]] = []
        """Pending since the last forward pass ended."""
        self._lent: list[weakref.ref[Value]] = []
        self._weights: deque[weakref.ref[Value]] = deque(maxlen=_WEIGHTS)
        """The parameters that recipes have read, newest last."""
        self._latest: list[weakref.ref[Handle]] = []

    def make_dial(self) -> Dial:
        self.dial = Dial(self)
        return self.dial

    @scope
    def working(self) -> Steps:
        """Run the tape's own tensor code: unrecorded, and free of the caller's autocast or vmap."""
        with self.lock:
            if self.busy:
                yield
                return
            try:
                self.busy = True
                with modes.neutral_dispatch():
                    yield
            finally:
                self.busy = False

    def excess(self) -> float:
        return self.journal.held - self.in_use - self.limit

    def is_quiet(self) -> bool:
        """Whether operators and saves belong to a backward pass that builds no graph for us."""
        backward = modes.backward_id()
        builds = backward != self.backward or self.differentiable
        return backward != -1 and not (builds and torch.is_grad_enabled())

    def recipe(self, action: Any) -> Recipe:
        return Recipe(self.journal, action)

    def reserve(self, nbytes: int) -> Charge:
        return Charge(self.journal, nbytes)

    def find(self, storage: Storage) -> Value | None:
        link = self.journal.links.get(id(storage))
        value = None if link is None else link.value()
        if link is not None and value is not None and link() is not storage:
            value.unlink()  # Ctrl-C cut the link's callback short, and the id has been reused.
            return None
        return value

    def link(self, value: Value, storage: Storage) -> None:
        if (previous := self.find(storage)) is not None:
            previous.unlink()
        value.unlink()
        link = Link(storage, Link.cut)
        link.key, link.value = id(storage), weakref.ref(value)
        link.owned = value if self.open else None
        value.link = self.journal.links[link.key] = link
        self.journal.loose.append(link.value)

    def begin(self, storage: Storage, layout: Layout) -> Value:
        """Begin a new generation of `storage`."""
        journal = self.journal
        name = journal.new_id()
        value = Value(journal, name, layout, storage.nbytes(), storage.device, self.epoch)
        journal.values[name] = weakref.ref(value)
        self.link(value, storage)
        return value

    def succeed(self, old: Value, storage: Storage, layout: Layout) -> Value:
        """Note a write to `storage`. Its saves move to the new generation; recipes do not."""
        new = self.begin(storage, layout)
        new.version, new.outside, new.parameter = old.version, old.outside, old.parameter
        saves = old.saved()
        if saves is not None and old.is_inverted():
            saves.weaken(True)
            saves.frozen = True
        elif saves is not None:
            saves.follow(new)
            saves.writes += 1
            old.saves = old.checksum = None
            new.policy, new.fixed, old.policy, old.fixed = old.policy, old.fixed, None, False
            if old.record is not None:
                new.record, old.record.value = old.record, weakref.ref(new)
            self.hold(new, storage)
            old.touch()
        spoilt = old.latent is not None and old.storage is storage
        if old.recipe is not None or (spoilt and not old.any_reader(lambda r: not r.is_latent)):
            old.release()
        return new

    def identify(self, tensor: torch.Tensor) -> Value:
        """Return the value that the plain `tensor` views."""
        storage, kind = tensor.untyped_storage(), kind_of(tensor)
        assert kind is not None
        value = self.find(storage)
        current = version(tensor) if kind.versioned else 0
        if value is None:
            value = self.begin(storage, layout_of(tensor, kind))
            value.outside, value.version = True, current
        elif not value.gathered:
            if value.watch is not None:
                written = value.is_stale()
            elif not (written := current > value.version) and (value.recipe or value.latent):
                # `numpy()` marks a storage as not resizable, and may then write at any time.
                written = not storage.resizable()
            if written:
                value = self.succeed(value, storage, layout_of(tensor, kind))
                value.version = max(value.version, current)
        if value.recipe is None and value.latent is None:
            if not value.parameter and parameter_of(tensor) is not None:
                value.parameter = True
                value.uncharge()
        elif parameter_of(tensor) is not None and not value.is_read() and value.saved() is None:
            value.sever()
            value.parameter = True  # made in this block, as FSDP's may be
        elif value.epoch != self.epoch and not value.is_inverted():
            value.sever()
            value.outside = True
            if value.is_read() or value.saved() is not None:
                self.depend_on(value, tensor)
        return value

    def hold(self, value: Value, storage: Storage) -> None:
        """Keep `storage` alive, and decide what to do with it once its owner lets go."""
        value.storage = storage
        if value.parameter:
            return
        if not value.pending:
            value.pending = True
            self._recent.append(weakref.ref(value))
        value.uncharge()
        if not value.watched:
            self._young.append(weakref.ref(value))
            value.watched = True

    def depend_on(self, root: Value, tensor: torch.Tensor) -> None:
        """Make `root` available to recipes."""
        if root.storage is None and not root.swapped:
            self.hold(root, tensor.untyped_storage())
        if root.parameter:
            root.owner = parameter_of(tensor) if root.owner is None else root.owner
            self._weights.append(weakref.ref(root))
        if root.watch is None and not root.gathered and not tensor.is_inference():
            root.watch = version_watch(tensor) if root.owner is None else root.owner

    def checksum(self, storage: Storage) -> Any:
        if storage.device.type != self.host:
            return self.owner.device_checksum(storage)
        nbytes = storage.nbytes()
        return xxh3_64_intdigest(memory_at(storage.data_ptr(), nbytes) if nbytes else b"")

    def drop(self, value: Value) -> None:
        """Let go of the data of `value`, if it has a recipe or a packed form."""
        storage, recipe = value.storage, value.recipe
        if storage is None or (recipe is None and value.packed is None):
            return
        if recipe is not None and value.packed is None:
            saved = value.saved() is not None
            if value.checksum is None and (saved or recipe.inverse):
                value.checksum = self.checksum(storage)
            if not recipe.inverse and (saved or value.any_reader(lambda r: r.inverse or r.due)):
                self.schedule(value)
        value.release()

    def schedule(self, value: Value) -> None:
        """Mark the recipes that have to run to bring `value` back."""
        stack = [value]
        while stack:
            recipe = stack.pop().recipe
            if recipe is not None and not recipe.due and not recipe.inverse:
                recipe.due = True
                stack += [p for p in recipe.parents if p.storage is None and p.packed is None]
        value.touch()

    def make_eager(self) -> list[Value]:
        """From now on use latent recipes like any other. Return the values that had one."""
        self.journal.eager = True
        values = (self.value(name) for name in list(self.journal.values))
        found = [value for value in values if value is not None and value.latent is not None]
        for value in found:
            value.recipe, value.latent = value.latent, None
            value.touch()
        return found

    def _settle(self, value: Value, storage: Storage, final: bool) -> None:
        """With `final`, the forward code still holds the storage, but there is no time left."""
        if not storage.resizable() and not value.is_inverted():
            if value.recipe or value.latent:
                value.cause = "numpy()"  # which may have written to it since
            value.sever()
            value.mask, value.opaque = False, True
        saves = value.saved()
        undecided = value.is_read() if saves is None else saves.unresolved is not None
        if undecided or value.policy is not None or value.lineage is not None:
            self.owner.settle(value, final)
        elif not (final and value.outside):
            value.release() if saves is None else value.charge()

    def _stays_watched(self, value: Value | None) -> bool:
        if value is None:
            return False
        if value.pending and value.storage is not None and not value.parameter:
            saves = value.saved()
            if saves is not None and saves.originals:
                saves.weaken(False)
            if tensors_using(value.storage):
                return True
            awaits_node = self.open and self.detailed and saves and saves.unresolved
            if awaits_node and saves and saves.position == modes.sequence_number():
                return True  # its node is still being built
            value.unlink()
            self._settle(value, value.storage, False)
        value.watched = value.pending and not value.parameter
        return value.watched

    def sweep(self, everything: bool) -> None:
        """Settle what only the tape still holds. Sampling the old bounds the work per call."""
        young, old = self._young, self._old
        for _ in range(len(old) if everything else min(len(old), _OLD_PER_POLL)):
            if old and self._stays_watched(old[0]()):
                old.rotate(-1)
            elif old:
                old.popleft()
        young[:] = [reference for reference in young if self._stays_watched(reference())]
        if len(young) > _YOUNG:
            old.extend(young[:-_YOUNG])
            del young[:-_YOUNG]

    def poll(self, everything: bool) -> None:
        self.sweep(everything)
        if self.excess() > 0:
            self.owner.enforce()

    def settle_all(self) -> None:
        """Stop waiting. Only tensors from outside that no rule claims are left to their owners."""
        self.sweep(False)
        while self._recent:
            recent, self._recent = self._recent, []
            for reference in recent:
                if (value := reference()) is None:
                    continue
                if (saves := value.saved()) is not None:
                    saves.weaken(True)
                if value.pending and value.storage is not None and not value.parameter:
                    if not (used := tensors_using(value.storage) > 0):
                        value.unlink()
                    self._settle(value, value.storage, used)
        self.poll(False)

    def end_epoch(self) -> None:
        """Forget the recipes that only live tensors kept, and the storages that are not held."""
        self.epoch += 1
        self._weights.clear()
        loose, self.journal.loose = self.journal.loose, []
        for reference in loose:
            if (value := reference()) is not None and value.link is not None:
                value.link.owned = None
                if value.storage is None:
                    value.unlink()

    def tick(self) -> None:
        """Called before each recorded operator."""
        self._latest = []
        if self.node is not None and modes.backward_id() == -1:
            self.enter_node(None)
        self.poll(False)
        self.sample(self.journal.held, False)
        self.forward_ops += 1
        if not self.function_depth and (hook := modes.top_pack_hook()) is not self.own_hook:
            self.met_foreign = True
            self.owner.meet(hook, False)
        self._check_weights()

    def _check_weights(self) -> None:
        """When a unit's weights are freed, no later recipe may lead back into that unit.

        FSDP empties their storages, and offloading code replaces the `.data` of frozen ones. Units
        nest, so the weights read last are freed first.
        """
        weights = self._weights
        while weights:
            value = weights[-1]()
            if value is not None and value.storage is not None and value.nbytes:
                owner = value.owner
                swapped = (
                    owner is not None
                    and not owner.requires_grad
                    and owner.untyped_storage() is not value.storage
                    and (not owner.numel() or owner.device != value.device)
                )
                if value.storage.nbytes() and not swapped:
                    return
                value.gathered = self.sharded = True
                self.epoch += 1
                if swapped:
                    value.swapped = True
                    value.release()
            weights.pop()

    def enter_node(self, position: int | None) -> None:
        self.node, self.in_use = position, 0
        lent, self._lent = self._lent, []
        for reference in lent:
            if (value := reference()) is not None:
                value.in_use = False
                value.touch()

    def lend(self, value: Value) -> None:
        if value.charged and not value.in_use:
            self._lent.append(weakref.ref(value))
            value.in_use = True
            self.in_use += value.nbytes
            value.touch()

    def latest_saves(self) -> list[Handle]:
        """Return the saves since the last operator."""
        return [handle for reference in self._latest if (handle := reference()) is not None]

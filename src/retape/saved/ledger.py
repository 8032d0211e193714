"""Which value each live storage holds, and how many bytes the tape is responsible for."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from retape._core.layout import Layout, layout_of
from retape._torch.storage import Kind, kind_of, parameter_of, version, version_watch
from retape.saved.checksum import Checker
from retape.saved.tally import Tally
from retape.saved.values import Storage, Value, View

if TYPE_CHECKING:
    from retape._torch.modes import Observer
    from retape.saved.policies.base import Policy
    from retape.saved.policies.offload import Offload
    from retape.saved.rules import Rule

_Parameter = torch.nn.Parameter
_LARGEST_WINDOW = 64 * 2**20


class Account:
    """A byte count that charges can refer to without keeping the ledger alive."""

    total = 0


class Charge:
    """Bytes that count for as long as this object lives."""

    __slots__ = ("account", "nbytes")

    def __init__(self, account: Account, nbytes: int) -> None:
        self.account, self.nbytes = account, nbytes
        account.total += nbytes

    def __del__(self) -> None:
        self.account.total -= self.nbytes


class _Table(dict[int, "Link"]):
    pass


class Link(weakref.ref[Storage]):
    """A weak reference to a storage, which leaves the table when the storage dies.

    torch keeps a storage's Python object for as long as the storage lives, so its id is a key.
    """

    __slots__ = ("key", "owned", "table", "value")
    key: int
    table: weakref.ref[_Table]
    value: weakref.ref[Value]
    owned: Value | None
    """Keeps the recipe of a tensor that the forward code may yet use."""

    def cut(self) -> None:
        table, value = self.table(), self.value()
        if table is not None and table.get(self.key) is self:
            del table[self.key]
        if value is not None:
            value.link = None
        self.owned = None


class Ledger:
    """The state of one tape, over all of its live graphs."""

    def __init__(
        self, rules: tuple[Rule, ...] = (), budget: int | None = None, spill: Offload | None = None
    ) -> None:
        self.rules, self.budget, self.spill = rules, budget, spill
        self.packs = bool(rules)
        """Rules or hooks want each save as soon as the forward code lets go of it."""
        self.window = _LARGEST_WINDOW if budget is None else min(_LARGEST_WINDOW, budget // 8)
        """How many bytes may be on their way to or from slower memory."""
        self.limit = math.inf if budget is None else budget - (self.window if spill else 0)
        """The budget, less that window once anything may be moved."""
        self.movers: dict[int, Policy] = {}
        """The policies that have moved something in the background."""

        self.lock = threading.RLock()
        self.busy = False
        """The tape's own code is running, and is not to be recorded."""
        self.observer: Observer | None = None
        """Set while a block is open."""
        self.end_forward: Callable[[], None] | None = None
        self.epoch = 0
        """Recipes never lead from one epoch into an earlier one."""

        self.links = _Table()
        self._table = weakref.ref(self.links)
        self.held = Account()
        self.prefetched = Account()
        self.young: list[weakref.ref[Value]] = []
        self.pending_bytes = 0
        """At most this much is among the young values."""
        self.old: deque[weakref.ref[Value]] = deque()
        self.candidates: list[tuple[float, int, weakref.ref[Value]]] = []
        self.unscored: list[weakref.ref[Value]] = []
        self.scored_for = -1
        self.spare: weakref.WeakSet[Value] = weakref.WeakSet()
        """Roots that only recipes need."""
        self.masks: weakref.WeakSet[Value] = weakref.WeakSet()
        """Packed to bits."""
        self.stored: list[tuple[int, int, weakref.ref[Value]]] = []
        """Values that can be prefetched, in the order of their saves."""
        self.sharded = False
        self.overlap = 0.0
        """Work done in the forward pass that no transfer is yet hidden behind."""

        self.backward = -1
        self.node: tuple[int, int] | None = None
        """The running backward pass and the position of its running node."""
        self.in_use = 0
        """The held bytes that this node has unpacked."""

        self.checker = Checker()
        self.tally = Tally(budget)

    def excess(self) -> float:
        """Return how far the tape is over its limit, apart from what the running node uses."""
        return self.held.total - self.in_use - self.limit

    def note_mover(self, policy: Policy) -> None:
        self.movers[id(policy)] = policy
        if self.budget is not None:
            self.limit = self.budget - self.window

    def find(self, storage: Storage) -> Value | None:
        link = self.links.get(id(storage))
        return None if link is None else link.value()

    def add(self, storage: Storage, layout: Layout) -> Value:
        """Begin a new generation of `storage`."""
        value = Value(layout, storage.nbytes(), storage.device, self.epoch)
        key, links = id(storage), self.links
        if key in links:
            links[key].cut()
        link = value.link = links[key] = Link(storage, Link.cut)
        link.key, link.table = key, self._table
        link.value, link.owned = weakref.ref(value), value
        return value

    def succeed(self, old: Value, storage: Storage, layout: Layout) -> Value:
        """Note a write to `storage`. Its saves move to the new generation; recipes do not."""
        new = self.add(storage, layout)
        new.version, new.outside, new.parameter = old.version, old.outside, old.parameter
        saves = old.saved()
        if saves is not None and old.recipe is not None and old.recipe.inverse:
            saves.frozen = True
        elif saves is not None:
            saves.follow(new)
            saves.writes += 1
            old.saves = old.checksum = None
            new.policy, old.policy = old.policy, None
            if old.record is not None:
                old.record.follow(new)
            self.hold(new, storage)
        if old.recipe is not None:
            old.release()
        return new

    def identify(self, tensor: torch.Tensor, kind: Kind) -> Value:
        """Return the value that `tensor` views."""
        storage = tensor.untyped_storage()
        link = self.links.get(id(storage))
        value = None if link is None else link.value()
        current = version(tensor) if kind.versioned else 0
        if value is None:
            value = self.add(storage, layout_of(tensor, kind))
            value.outside, value.version = True, current
        else:
            if value.watch is not None:
                written = version(value.watch) > value.version
            elif not (written := current > value.version) and value.recipe is not None:
                # `numpy()` marks a storage as not resizable, and may then write at any time.
                written = not storage.resizable()
            if written and not value.gathered:
                value = self.succeed(value, storage, layout_of(tensor, kind))
                value.version = max(value.version, current)
        if value.recipe is None:
            if not value.parameter and parameter_of(tensor) is not None:
                value.parameter = True
                value.charge = None
        elif type(tensor) is _Parameter and not value.is_read() and value.saved() is None:
            value.recipe, value.parameter = None, True  # made in this block, as FSDP's may be
        elif value.epoch != self.epoch and not value.recipe.inverse:
            value.recipe, value.outside = None, True
            if value.is_read() or value.saved() is not None:
                self.depend_on(value, tensor, kind)
        return value

    def view(self, tensor: torch.Tensor) -> View | None:
        """Return what stands for `tensor` in a recipe, or None if it is not a plain tensor."""
        kind = kind_of(tensor)
        return None if kind is None else View(self.identify(tensor, kind), layout_of(tensor, kind))

    def hold(self, value: Value, storage: Storage) -> None:
        """Keep `storage` alive, and decide what to do with it once its owner lets go."""
        value.storage = storage
        if not value.pending and not value.parameter:
            value.pending, value.charge = True, None
            self.young.append(weakref.ref(value))
            self.pending_bytes += value.nbytes

    def depend_on(self, root: Value, tensor: torch.Tensor, kind: Kind) -> None:
        """Make `root` available to recipes."""
        if root.storage is None:
            self.hold(root, tensor.untyped_storage())
        if root.watch is None and kind.versioned and not root.gathered:
            parameter = parameter_of(tensor) if root.parameter else None
            root.watch = version_watch(tensor) if parameter is None else parameter

    def charge(self, value: Value) -> None:
        if value.charge is None and not value.parameter:
            value.charge = Charge(self.held, value.nbytes)

    def offer(self, value: Value) -> None:
        """Let the budget evict `value`."""
        if self.budget is not None and not value.queued and value.charge is not None:
            value.queued = True
            self.unscored.append(weakref.ref(value))

    def end_epoch(self) -> None:
        """Forget the recipes that only live tensors kept, and the storages that are not held."""
        self.epoch += 1
        for link in list(self.links.values()):
            value, link.owned = link.value(), None
            if value is None or value.storage is None:
                link.cut()
        self.candidates = [entry for entry in self.candidates if entry[2]() is not None]
        self.candidates.sort()
        self.unscored = [reference for reference in self.unscored if reference() is not None]
        self.stored = [entry for entry in self.stored if entry[2]() is not None]

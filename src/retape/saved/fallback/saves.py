"""What the fallback holds: each saved storage once, and one handle for each save."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from retape._core.layout import Layout, layout_of
from retape._torch import modes
from retape._torch.function_calls import has_attributes
from retape._torch.storage import kind_of, tensors_using, version, with_counter_of
from retape.saved import store
from retape.saved.errors import RestoreError
from retape.saved.info import Hooks, SavedInfo, Tags, place, tags_on
from retape.saved.memory import refusals
from retape.saved.policies import calling
from retape.saved.policies.base import Policy

Tensor = torch.Tensor
Storage = torch.UntypedStorage


class Held:
    """The sum of the live charges."""

    nbytes = 0


class Charge:
    """Bytes that count as held for as long as this object lives."""

    def __init__(self, held: Held, nbytes: int) -> None:
        self._held, self.nbytes = held, nbytes
        held.nbytes += nbytes

    def __del__(self) -> None:
        self._held.nbytes -= self.nbytes


@dataclass(eq=False)
class Contents:
    """One storage at one version, with its tags. It does not keep the data alive."""

    version: int
    nbytes: int
    entries: tuple[tuple[Layout, str, dict[str, Any]], ...] = ()
    source: None = None
    stored: "weakref.ref[Stored] | None" = None


@dataclass(eq=False)
class Stored:
    """The data of a `Contents`: in memory, or packed as a whole."""

    storage: Storage | None
    layout: Layout
    """Covers the whole storage."""
    nbytes: int
    saves: list["weakref.ref[Save]"] = field(default_factory=list)
    packed: store.Packed | None = None
    charge: store.Charge | None = None
    policy: Policy | None = None
    """What a rule asked for."""
    is_snapshot: bool = False
    """It was copied when it was saved, so later writes to the storage do not concern it."""
    restored: "weakref.ref[Storage] | None" = None

    def live_saves(self) -> list["Save"]:
        saves = (reference() for reference in self.saves)
        return [save for save in saves if save is not None and save.stored is self]

    def is_shared(self) -> bool:
        """Whether the user's code, or NumPy, may still read or write the storage."""
        for save in self.live_saves():
            save.release_original(force=False)
        storage = self.storage
        return storage is not None and (tensors_using(storage) > 0 or not storage.resizable())

    def read(self, device: torch.device) -> Storage:
        """Return the storage. An unpacked one is shared for as long as somebody uses it."""
        storage = self.storage
        if storage is None and self.restored is not None:
            storage = self.restored()
        if storage is None:
            assert self.packed is not None
            tensor = calling.call_unpack(self.packed.policy, self.packed.payload, self.layout)
            storage = calling.as_storage(tensor, self.layout, device)
            self.restored = weakref.ref(storage)
        return storage


@dataclass(eq=False)
class Save:
    """What autograd holds for one save. The data is in `stored`, `packed` or `tensor`."""

    info: SavedInfo
    layout: Layout | None
    hooks: Hooks | None
    counter: Tensor | None
    """Shares the version counter. Any saved-tensor hook switches off autograd's own check."""
    version: int
    is_leaf: bool
    contents: Contents | None = None
    stored: Stored | None = None
    packed: store.Packed | None = None
    tensor: Tensor | None = None
    """The tensor as it is: a weight, a special one, or one whose `.data` was replaced."""
    consumer_tags: Tags = field(default_factory=dict)
    """Shared with its node, where a tag on that node's result is put."""
    for_function: bool = False
    _strong: Tensor | None = None
    """The object that was saved, while the forward code holds it too."""
    _weak: "weakref.ref[Tensor] | None" = None
    _source: "weakref.ref[Storage] | None" = None

    @property
    def original(self) -> Tensor | None:
        if self._weak is None or self.stored is None or self.stored.is_snapshot:
            return None
        return self._weak()

    def update_tags(self) -> SavedInfo:
        """Add the tags that have come after the save to its `info`, and return that."""
        tags = self.info.tags if self.stored is None else tags_on(self.contents, self.layout)
        self.info = replace(self.info, tags=tags, consumer_tags=dict(self.consumer_tags))
        return self.info

    def follow(self, original: Tensor) -> None:
        """Autograd reads the `.data` of an input anew, should that be replaced."""
        self._strong, self._weak = original, weakref.ref(original)
        self._source = weakref.ref(original.untyped_storage())

    def _notice_new_data(self) -> None:
        original = None if self._weak is None else self._weak()
        if original is None or self._source is None or version(original) != self.version:
            return
        kind = kind_of(original)
        is_same = kind is not None and layout_of(original, kind) == self.layout
        if not is_same or original.untyped_storage() is not self._source():
            self.tensor, self.stored, self.packed = original, None, None

    def release_original(self, force: bool) -> None:
        """Let go of the saved object if nothing else holds it, or with `force` in any case."""
        if self._strong is None:
            return
        self._notice_new_data()
        if self.for_function and has_attributes(self._strong):
            return  # backward may read them
        # Once it is written, its history may lead back to the node that saved it.
        is_written = version(self._strong) != self.version
        self._strong = None
        if not (force or is_written) and self._weak is not None:
            self._strong = self._weak()

    def replace_by(self, packed: store.Packed | None) -> None:
        """Hold `packed` in place of the data, unless the policy has declined."""
        if packed is not None:
            self.release_original(force=True)
            self.packed, self.stored, self.tensor = packed, None, None

    def read(self) -> Tensor:
        packed, device = self.packed, self.info.device
        if packed is not None:
            policy, payload = packed.policy, packed.payload
            return calling.unpack_view(policy, payload, packed.layout, self.layout, device)
        if self.tensor is not None:
            return self.tensor
        assert self.stored is not None and self.layout is not None
        return self.layout.on(self.stored.read(device))

    @modes.never_compile
    def unpack(self) -> Tensor:
        where = place(self.info.module, self.info.producer, self.info.tag)
        is_snapshot = self.stored is not None and self.stored.is_snapshot
        counter = None if is_snapshot else self.counter
        if counter is not None and version(counter) != self.version:
            raise refusals.written(where, version(counter), self.version)
        if not is_snapshot:
            self._notice_new_data()
        try:
            tensor = self.read()
        except RestoreError as error:
            raise RestoreError(f"Cannot restore {where}. {error}") from None
        if counter is None or self.layout is None or tensor is self.tensor:
            return tensor
        # A backward pass that builds a graph saves it again, and has to notice later writes too.
        return with_counter_of(counter, tensor)

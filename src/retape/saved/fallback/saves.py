"""What the fallback holds: each saved storage once, and one handle for each save."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from retape._core.layout import Layout, layout_of
from retape._torch.function_calls import has_attributes
from retape._torch.storage import kind_of, tensors_using, version
from retape.saved.info import Hooks, SavedInfo
from retape.saved.policies import calling
from retape.saved.policies.base import Policy

Tensor = torch.Tensor
Storage = torch.UntypedStorage


@dataclass(eq=False)
class Tagged:
    """The tags on a storage at one version."""

    version: int
    entries: tuple[tuple[Layout, str, dict[str, Any]], ...] = ()
    source: None = None


@dataclass(eq=False)
class Parcel:
    """What a policy or a hook made of a tensor."""

    policy: Policy
    payload: object
    layout: Layout
    nbytes: int = 0


@dataclass(eq=False)
class Stored:
    """One storage at one version: in memory, or packed as a whole."""

    storage: Storage | None
    layout: Layout
    nbytes: int
    device: torch.device
    tagged: Tagged
    saves: list["weakref.ref[Save]"] = field(default_factory=list)
    parcel: Parcel | None = None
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
            save.loosen(even_if_used=False)
        storage = self.storage
        return storage is not None and (tensors_using(storage) > 0 or not storage.resizable())

    def pack(self, policy: Policy, info: SavedInfo) -> bool:
        """Replace the storage by what `policy` makes of it, unless that declines."""
        assert self.storage is not None
        layout = calling.whole_storage(self.layout, self.nbytes)
        payload = calling.call_pack(policy, layout.on(self.storage), info)
        if payload is NotImplemented:
            return False
        if hasattr(policy, "wait"):
            policy.wait(0)
        nbytes = calling.packed_bytes(policy, payload, self.device)
        self.parcel, self.storage = Parcel(policy, payload, layout, nbytes), None
        for save in self.live_saves():
            save.loosen(even_if_used=True)
        return True

    def data(self) -> Storage:
        """Return the storage. An unpacked one is shared for as long as somebody uses it."""
        storage = self.storage
        if storage is None and self.restored is not None:
            storage = self.restored()
        if storage is None:
            parcel = self.parcel
            assert parcel is not None
            tensor = calling.call_unpack(parcel.policy, parcel.payload, parcel.layout)
            storage = calling.as_storage(tensor, parcel.layout, self.device)
            self.restored = weakref.ref(storage)
        return storage


@dataclass(eq=False)
class Save:
    """What autograd holds for one save. The data is in `stored`, `parcel` or `tensor`."""

    info: SavedInfo
    layout: Layout | None
    hooks: Hooks | None
    counter: Tensor | None
    """Shares the version counter. Any saved-tensor hook switches off autograd's own check."""
    version: int
    is_leaf: bool = False
    stored: Stored | None = None
    parcel: Parcel | None = None
    tensor: Tensor | None = None
    """The tensor as it is: a weight, a special one, or one whose `.data` was replaced."""
    held: Tensor | None = None
    """The object that was saved, while the forward code holds it too."""
    weak_original: "weakref.ref[Tensor] | None" = None
    source: "weakref.ref[Storage] | None" = None
    result_tags: dict[str, Any] | None = None
    """The metadata of its node, where a tag on that node's result is put."""
    for_function: bool = False

    @property
    def original(self) -> Tensor | None:
        if self.weak_original is None or self.stored is None or self.stored.is_snapshot:
            return None
        return self.weak_original()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    def follow(self, original: Tensor) -> None:
        """Autograd reads the `.data` of an input anew, should that be replaced."""
        self.held, self.weak_original = original, weakref.ref(original)
        self.source = weakref.ref(original.untyped_storage())

    def notice_new_data(self) -> None:
        original = None if self.weak_original is None else self.weak_original()
        if original is None or self.source is None or version(original) != self.version:
            return
        kind = kind_of(original)
        moved = kind is None or original.untyped_storage() is not self.source()
        if moved or (kind is not None and layout_of(original, kind) != self.layout):
            self.tensor, self.stored, self.parcel = original, None, None

    def loosen(self, even_if_used: bool) -> None:
        if self.held is None:
            return
        self.notice_new_data()
        if self.for_function and has_attributes(self.held):
            return  # backward may read them
        # Once it is written, its history may lead back to the node that saved it.
        written, self.held = version(self.held) != self.version, None
        if not (even_if_used or written) and self.weak_original is not None:
            self.held = self.weak_original()

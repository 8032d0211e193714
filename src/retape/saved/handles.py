"""What autograd holds in place of a saved tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from retape._core.layout import Layout
from retape._torch.storage import empty_out
from retape.saved.info import Names, SavedInfo, place
from retape.saved.values import Packed, Referable, Value

if TYPE_CHECKING:
    from retape.saved.ledger import Ledger
    from retape.saved.tally import Record


class Hooks(NamedTuple):
    """A user's pair of hooks."""

    pack: Callable[[torch.Tensor, SavedInfo], Any]
    unpack: Callable[[Any], torch.Tensor]


@dataclass(slots=True, eq=False, repr=False)
class Handle(Referable):
    """One save. Its data is in `saves`, `packed` or `tensor`, or is not needed at all."""

    ledger: Ledger
    watch: torch.Tensor
    version: int
    position: int

    saves: Saves | None = None
    packed: Packed | None = None
    tensor: torch.Tensor | None = None
    """A parameter or a special tensor, held as it is."""
    parts: tuple[Saves, ...] = ()
    """Accounts for the memory inside a special tensor."""

    aliased: bool = False
    """`watch` is among `saves.aliases`."""

    hooks: Hooks | None = None
    resolved: bool = False
    """Rules and hooks have had their say."""
    writes: int = 0
    """`Saves.writes` when this save was made."""
    last_pass: int = -1
    record: Record | None = None

    layout: Layout | None = None
    names: Names | None = None
    output: tuple[Names, Layout] | None = None
    module: str | None = None
    producer: str | None = None
    consumer: str | None = None
    slot: str | None = None
    node: int | None = None
    is_parameter: bool = False
    is_mask: bool = False

    def info(self) -> SavedInfo:
        names, layout = self.names, self.layout
        shape: tuple[int, ...]
        if layout is None:
            assert self.tensor is not None
            dtype, shape = self.tensor.dtype, () if self.tensor.is_nested else self.tensor.shape
            nbytes = self.tensor.numel() * dtype.itemsize
        else:
            dtype, shape, nbytes = layout.dtype, layout.size, layout.nbytes
        consumer_tags = self.output[0].on(self.output[1]) if self.output else {}
        self.ledger.tally.tags_used.update(consumer_tags)
        return SavedInfo(
            tags=names.on(layout) if names and layout else {},
            derived_from=names.inherited() if names else {},
            module=self.module,
            is_parameter=self.is_parameter,
            is_mask=self.is_mask,
            producer=self.producer,
            consumer=self.consumer,
            slot=self.slot,
            node=self.node,
            consumer_tags=consumer_tags,
            shape=tuple(shape),
            dtype=dtype,
            device=self.watch.device,
            nbytes=nbytes,
        )

    def place(self) -> str:
        tags = self.names.on(self.layout) if self.names and self.layout else {}
        return place(self.module, self.producer, next(reversed(tags), None))


@dataclass(slots=True, eq=False, repr=False)
class Saves(Referable):
    """All the saves of one storage.

    Like autograd's own, they follow the storage through writes, and leave it to the version
    counter to object. Only a value that can be undone or rebuilt keeps them at its generation.
    """

    value: Value
    frozen: bool = False
    """The storage has moved on, and its version counter no longer speaks for these saves."""
    writes: int = 0
    """How many writes they have followed. Freezing excuses no save that was already overwritten."""
    count: int = 0
    position: int = 0
    """The number of the last node that saved it. Backward reaches high numbers first."""
    last_pass: int = -1
    unpacked: int = 0
    unresolved: list[weakref.ref[Handle]] | None = None
    aliases: tuple[torch.Tensor, ...] = ()
    """Watches that still view the storage. Until it is first evicted, they are ready to unpack."""
    evicted: bool = False

    def __post_init__(self) -> None:
        self.value.saves = weakref.ref(self)

    def follow(self, value: Value) -> None:
        self.value = value
        value.saves = weakref.ref(self)

    def drop_aliases(self) -> None:
        self.evicted = True
        for alias in self.aliases:
            empty_out(alias)
        self.aliases = ()

    def waiting(self) -> list[Handle]:
        """Return the live handles that no rule has been tried on."""
        handles = (reference() for reference in self.unresolved or ())
        return [h for h in handles if h is not None and h.saves is self and not h.resolved]

    def count_use(self, handle: Handle, backward: int) -> None:
        """Note that backward pass number `backward` has unpacked `handle`."""
        if self.last_pass != backward:
            self.last_pass, self.unpacked = backward, 0
        if handle.last_pass != backward:
            handle.last_pass = backward
            self.unpacked += 1

    def is_spent(self, backward: int) -> bool:
        """Whether backward pass number `backward` has unpacked each of these saves."""
        return self.last_pass == backward and self.unpacked >= self.count

"""What autograd holds in place of a saved tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from retape._core.layout import Layout
from retape._torch.storage import empty_out
from retape.saved.info import Names, SavedInfo, place
from retape.saved.values import Packed, Value

if TYPE_CHECKING:
    from retape.saved.ledger import Ledger
    from retape.saved.tally import Record


class Hooks(NamedTuple):
    """A user's pair of hooks."""

    pack: Callable[[torch.Tensor, SavedInfo], Any]
    unpack: Callable[[Any], torch.Tensor]


class Handle:
    """One save. Its data is in `saves`, `packed` or `tensor`, or is not needed at all."""

    saves: Saves | None = None
    packed: Packed | None = None
    tensor: torch.Tensor | None = None
    """A parameter or a special tensor, held as it is."""
    parts: tuple[Saves, ...] = ()
    """Accounts for the memory inside a special tensor."""

    aliased = False
    """`watch` is among `saves.aliases`."""

    hooks: Hooks | None = None
    resolved = False
    """Rules and hooks have had their say."""
    writes = 0
    """`Saves.writes` when this save was made."""
    last_pass = -1
    record: Record | None = None

    layout: Layout | None = None
    names: Names | None = None
    output: tuple[Names, Layout] | None = None
    module: str | None = None
    producer: str | None = None
    consumer: str | None = None
    slot: str | None = None
    node: int | None = None
    is_parameter = False
    is_mask = False

    def __init__(self, ledger: Ledger, watch: torch.Tensor, version: int, position: int) -> None:
        self.ledger = ledger
        self.watch = watch
        self.version = version
        self.position = position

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


class Saves:
    """All the saves of one storage.

    Like autograd's own, they follow the storage through writes, and leave it to the version
    counter to object. Only a value that can be undone or rebuilt keeps them at its generation.
    """

    frozen = False
    """The storage has moved on, and its version counter no longer speaks for these saves."""
    writes = 0
    """How many writes they have followed. Freezing excuses no save that was already overwritten."""
    count = 0
    position = 0
    """The number of the last node that saved it. Backward reaches high numbers first."""
    last_pass = -1
    unpacked = 0
    unresolved: list[weakref.ref[Handle]] | None = None
    aliases: tuple[torch.Tensor, ...] = ()
    """Watches that still view the storage. Until it is first evicted, they are ready to unpack."""
    evicted = False

    def __init__(self, value: Value) -> None:
        self.value = value
        value.saves = weakref.ref(self)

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

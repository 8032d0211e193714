"""What rules and hooks know about a save, beyond what the engine keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from retape._core.layout import Layout
from retape.saved.info import Names, SavedInfo, inherited_tags, place, tags_on
from retape.saved.runtime.engine import Handle, Saves


class Hooks(NamedTuple):
    """A user's pair of hooks."""

    pack: Callable[[torch.Tensor, SavedInfo], Any]
    unpack: Callable[[Any], torch.Tensor]


@dataclass(slots=True)
class Notes:
    hooks: Hooks | None = None
    resolved: bool = False
    """Rules and hooks have had their say."""
    parts: tuple[Handle, ...] = ()
    """Accounts for the memory inside a special tensor."""
    consumer: str | None = None
    slot: str | None = None
    node: int | None = None
    output: tuple[Names, Layout] | None = None


def notes_of(handle: Handle) -> Notes:
    if handle.notes is None:
        handle.notes = Notes()
    notes: Notes = handle.notes
    return notes


def waiting(saves: Saves) -> list[Handle]:
    """Return the live handles that no rule has been tried on."""
    handles = (reference() for reference in saves.unresolved or ())
    return [h for h in handles if h is not None and h.saves is not None and not h.notes.resolved]


def describe(handle: Handle) -> SavedInfo:
    names, layout, notes = handle.names, handle.layout, notes_of(handle)
    shape: tuple[int, ...]
    if layout is None:
        tensor = handle.tensor
        assert tensor is not None
        dtype, shape = tensor.dtype, () if tensor.is_nested else tensor.shape
        nbytes = tensor.numel() * dtype.itemsize
    else:
        dtype, shape, nbytes = layout.dtype, layout.size, layout.nbytes
    return SavedInfo(
        tags=tags_on(names, layout),
        derived_from=inherited_tags(names),
        module=handle.module,
        is_parameter=handle.is_parameter,
        is_mask=handle.is_mask,
        producer=handle.producer,
        consumer=notes.consumer,
        slot=notes.slot,
        node=notes.node,
        consumer_tags=tags_on(*notes.output) if notes.output else {},
        shape=tuple(shape),
        dtype=dtype,
        device=handle.device,
        nbytes=nbytes,
    )


def place_of(handle: Handle) -> str:
    tag = next(reversed(tags_on(handle.names, handle.layout)), None)
    return place(handle.module, handle.producer, tag)

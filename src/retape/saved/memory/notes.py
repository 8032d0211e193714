"""Describing a save to rules, hooks and the reader of an error."""

from retape.saved.info import SavedInfo, inherited_tags, place, tags_on
from retape.saved.store import Handle, Notes, Store, Value


def notes_of(handle: Handle) -> Notes:
    """A save has notes if any rule or hook could ask about it."""
    assert handle.notes is not None
    return handle.notes


def waiting(store: Store, value: Value) -> list[Handle]:
    """Return the saves of `value` that no rule has been tried on."""
    return [handle for handle in store.waiting_saves(value) if not notes_of(handle).resolved]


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

"""Finding out which autograd node each save belongs to."""

import torch

from retape._core.layout import layout_of
from retape._torch.saved_slots import node_number, node_of, packed_objects
from retape._torch.storage import kind_of
from retape.saved.runtime import Runtime
from retape.saved.store import Notes


def attribute(runtime: Runtime, results: list[torch.Tensor]) -> None:
    """Fill in consumer and slot on the saves of the nodes that have just made `results`."""
    for tensor in results:
        node, kind = node_of(tensor), kind_of(tensor)
        for slot, handle in () if node is None else packed_objects(node):
            notes = getattr(handle, "notes", None)
            if type(notes) is not Notes or getattr(handle, "listener", None) is not runtime:
                continue
            if notes.consumer is not None:
                break
            notes.consumer, notes.slot, notes.node = type(node).__name__, slot, node_number(node)
            if kind is not None:
                notes.output = runtime.store.identify(tensor).names, layout_of(tensor, kind)

"""Finding out which autograd node each save belongs to, and whether it reads the data at all."""

import weakref
from typing import Any

import torch

from retape._core.layout import layout_of
from retape._torch import modes
from retape._torch.operators import Operator
from retape._torch.saved_slots import node_number, node_of, packed_objects
from retape._torch.storage import kind_of
from retape.saved.runtime.engine import Store
from retape.saved.runtime.notes import Notes, notes_of

_MOST_WAITING = 256


class Consumers:
    """A node exists only after its saves, so it is looked for on the tensors seen next."""

    def __init__(self, store: Store, owner: object) -> None:
        self.store, self.owner = store, owner
        self.results: list[torch.Tensor] = []
        self.inside_function: list[weakref.ref[torch.Tensor]] = []
        """Any of these may become the output of a custom Function."""

    def before(self, args: Any) -> None:
        if modes.forward_grad_enabled():
            self.attribute([arg for arg in args if isinstance(arg, torch.Tensor)])

    def after(self, out: Any) -> None:
        results = out if isinstance(out, tuple | list) else (out,)
        tensors = [item for item in results if isinstance(item, torch.Tensor)]
        if modes.forward_grad_enabled():
            self.results = tensors
        else:
            self.inside_function += map(weakref.ref, tensors)
            del self.inside_function[:-_MOST_WAITING]

    def attribute(self, others: list[torch.Tensor]) -> None:
        """Fill in consumer and slot on the saves of the nodes behind recent results."""
        late = (reference() for reference in self.inside_function)
        tensors = [*self.results, *(t for t in late if t is not None), *others]
        self.results, self.inside_function = [], []
        for tensor in tensors:
            node = node_of(tensor)
            for slot, handle in () if node is None else packed_objects(node):
                notes = getattr(handle, "notes", None)
                if type(notes) is not Notes or getattr(handle, "owner", None) is not self.owner:
                    continue
                if notes.consumer is not None:
                    break
                notes.consumer, notes.slot = type(node).__name__, slot
                notes.node = node_number(node)
                if (kind := kind_of(tensor)) is not None:
                    notes.output = self.store.identify(tensor).named(), layout_of(tensor, kind)


def forget_unread(store: Store, op: Operator, args: Any) -> None:
    """Let go of a tensor that the coming node saves only for its shape."""
    if op.base == "index_copy":
        tensor = args[3]
    elif not args[1].requires_grad:
        tensor = args[0]  # a frozen convolution
    else:
        return
    if not tensor.requires_grad or (kind := kind_of(tensor)) is None:
        return
    value, layout = store.find(tensor.untyped_storage()), layout_of(tensor, kind)
    for handle in store.latest_saves():
        if handle.saves is None or notes_of(handle).hooks is not None:
            continue
        same = handle.saves.value is value and handle.layout == layout
        if same and handle.position == modes.sequence_number():
            handle.hand_over(None)
            if handle.record is not None:
                handle.record.unread = True
            return

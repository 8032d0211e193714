"""Noticing that the `.data` of a saved tensor was replaced."""

import weakref

import torch

from retape._core.layout import Layout, layout_of
from retape._torch.storage import kind_of, version


class Original:
    """The tensor object that was saved. Autograd reads its `.data` anew, should that be replaced.

    It is held strongly only while the forward code holds it too. Once its version has risen,
    autograd refuses it anyway, and its history may lead back to the node that saved it.
    """

    __slots__ = ("__weakref__", "layout", "storage", "strong", "swapped", "version", "weak")

    def __init__(self, tensor: torch.Tensor, layout: Layout, count: int) -> None:
        self.strong: torch.Tensor | None = tensor
        self.weak, self.storage = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        self.layout, self.version, self.swapped = layout, count, False

    def is_swapped(self) -> bool:
        if not self.swapped and (tensor := self.weak()) is not None:
            kind = kind_of(tensor)
            moved = kind is None or tensor.untyped_storage() is not self.storage()
            moved = moved or (kind is not None and layout_of(tensor, kind) != self.layout)
            if moved and version(tensor) == self.version:
                self.strong, self.swapped = tensor, True
        return self.swapped

    def weaken(self, even_if_used: bool) -> None:
        if self.strong is not None and not self.is_swapped():
            written, self.strong = version(self.strong) != self.version, None
            if not (even_if_used or written):
                self.strong = self.weak()

"""What autograd holds in place of a saved tensor."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from retape._core.layout import Layout
from retape.saved.info import Names
from retape.saved.runtime.engine.graph import Record, Referable, Saves
from retape.saved.runtime.engine.originals import Original


@dataclass(slots=True, eq=False, repr=False)
class Handle(Referable):
    """What autograd holds for one save. The data is in `saves`, `packed` or `tensor`, if at all."""

    owner: Any
    watch: torch.Tensor | None
    """Shares the version counter. Any saved-tensor hook switches off autograd's own check."""
    version: int
    position: int
    device: torch.device

    saves: Saves | None = None
    original: Original | None = None
    packed: Any = None
    tensor: torch.Tensor | None = None
    """A parameter or a special tensor, held as it is."""
    notes: Any = None
    writes: int = 0
    """`Saves.writes` when this save was made."""
    last_pass: int = -1

    record: Record | None = None
    layout: Layout | None = None
    names: Names | None = None
    module: str | None = None
    producer: str | None = None
    is_parameter: bool = False
    is_leaf: bool = False
    """It is, or views, a leaf that needs a gradient, which autograd keeps alive anyway."""
    is_mask: bool = False

    def __del__(self) -> None:
        if (saves := self.saves) is not None:
            saves.count -= 1
            saves.unpacked -= self.last_pass == saves.last_pass != -1
            self.saves = None

    def hand_over(self, packed: Any) -> None:
        """Keep `packed` in place of the data, or with None nothing but the shape."""
        if self.original is not None:
            self.original = copy.copy(self.original)  # other saves may share it
            self.original.weaken(True)
        self.__del__()
        self.tensor, self.packed = None, packed

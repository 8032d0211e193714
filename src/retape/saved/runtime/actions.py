"""What a recipe does when it runs, for the recipes that are written in Python."""

from collections.abc import Callable, Mapping, Sequence

import torch

from retape._torch.operators import Operator
from retape.saved.runtime.engine import Storage, Value, View

Read = Callable[[View], torch.Tensor]


class Action:
    """`Store.recipe` reads these attributes once, so set them before that."""

    name: str
    views: Sequence[View] = ()
    """Its inputs."""
    work = 0, 0, 0
    """Arithmetic, bytes read and bytes written."""
    op: Operator | None = None
    inverse = False
    """Runs against the direction of the forward pass."""
    exact = True
    latent = False
    """Running it again may surprise a user, so a budget does that only as a last resort."""
    overwrites: Value | None = None
    """The input whose storage becomes the result. `run` is given a private copy of it."""

    def __call__(self, inputs: Mapping[int, Storage]) -> Sequence[torch.Tensor]:
        return self.run(lambda view: view.layout.on(inputs[view.value.id]))

    def run(self, read: Read) -> Sequence[torch.Tensor]:
        """Return tensors whose storages are the outputs. `read` gives the inputs."""
        raise NotImplementedError

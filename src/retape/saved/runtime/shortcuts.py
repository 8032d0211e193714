"""Recipes for operators that are better not just repeated."""

import weakref
from collections.abc import Sequence

import torch

from retape._torch.interrupts import grad_mode
from retape.saved.errors import RestoreError
from retape.saved.runtime.actions import Action, Read
from retape.saved.runtime.calls import Call
from retape.saved.runtime.checksum import is_same
from retape.saved.runtime.engine import Store, Value, View


class _Normalization(Action):
    """Batch norm's output from the statistics that it saved, without measuring them again.

    In training and in evaluation the CPU kernel computes `x * scale + shift`, with `scale = invstd
    * weight`. Evaluating with that scale as the weight, and unit variance, is the same arithmetic.
    """

    name = "aten.native_batch_norm"

    def __init__(self, views: list[View]) -> None:
        self.views, self.work = views, (0, views[0].layout.nbytes, views[0].layout.nbytes)

    def run(self, read: Read) -> Sequence[torch.Tensor]:
        x, weight, bias, mean, invstd = map(read, self.views)
        variance = torch.ones_like(mean)
        return torch.native_batch_norm(x, invstd * weight, bias, mean, variance, False, 0.0, 0.0)


def shorten_batch_norm(store: Store, call: Call, results: list[Value], x: torch.Tensor) -> None:
    """Give the output of a recorded `native_batch_norm` the quicker recipe, where that is exact."""
    views = call.views
    if len(results) != 3 or len(views) != 3 or not call.args[5] or not x.is_cpu or call.latent:
        return  # evaluation, no affine part, or another kernel
    dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    plain = all(view.layout.stride == (1,) for view in views[1:])
    if dense and plain and all(view.layout.dtype is torch.float32 for view in views):
        statistics = [View(value, value.layout) for value in results[1:]]
        store.recipe(_Normalization([*views, *statistics])).makes(results[0], 0)


class _Recurrence(Action):
    """The CPU's fused LSTM. Its workspace has undefined gaps, so its output vouches for it."""

    latent = True

    def __init__(self, store: Store, call: Call, output: torch.Tensor) -> None:
        self.name, self.views, self.work, self._call = call.name, call.views, call.work, call
        self._store, self._checksum = weakref.proxy(store), store.checksum(output.untyped_storage())

    def run(self, read: Read) -> Sequence[torch.Tensor]:
        with grad_mode(True):  # or it takes the inference kernel, which has no workspace
            results = self._call.run(read)
        if not is_same(self._store.checksum(results[0].untyped_storage()), self._checksum):
            raise RestoreError(
                f"The checksum of the output of {self.name} differs from the original's. Its "
                "input or a weight was changed behind autograd's back, through .data or NumPy."
            )
        return results


def check_by_output(store: Store, call: Call, results: list[Value], output: torch.Tensor) -> None:
    if len(results) != 4 or not torch.is_grad_enabled():
        for value in results:
            value.sever()
        return
    with store.working():
        recipe = store.recipe(_Recurrence(store, call, output))
    for position, value in enumerate(results):
        recipe.makes(value, position)
    results[3].unchecked = True

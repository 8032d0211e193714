"""Quicker recipes than repeating the operator, with the same bits."""

from collections.abc import Callable, Sequence

import torch

from retape.saved import costs
from retape.saved.calls import Call
from retape.saved.values import Recipe, View


class _Normalization(Recipe):
    """Batch norm's output from the statistics that it saved, without measuring them again.

    In training and in evaluation the CPU kernel computes `x * scale + shift`, with `scale = invstd
    * weight`. Evaluating with that scale as the weight, and unit variance, is the same arithmetic.
    """

    def __init__(self, views: list[View]) -> None:
        super().__init__([view.value for view in views])
        self.views = views

    def run(self, read: Callable[[View], torch.Tensor]) -> Sequence[torch.Tensor]:
        x, weight, bias, mean, invstd = map(read, self.views)
        variance = torch.ones_like(mean)
        return torch.native_batch_norm(x, invstd * weight, bias, mean, variance, False, 0.0, 0.0)

    def cost(self) -> float:
        value, layout = self.views[0]
        return costs.estimate(value.device, layout.dtype, 2 * layout.nbytes, 0)


def shorten_batch_norm(call: Call, x: torch.Tensor) -> None:
    """Give the output of a recorded `native_batch_norm` the quicker recipe, where that is exact."""
    results, views = list(call.results()), call.views
    if len(results) != 3 or len(views) != 3 or call.device.type != "cpu":
        return  # evaluation, no affine part, or another kernel
    dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    plain = all(view.layout.stride == (1,) for view in views[1:])
    if dense and plain and all(view.layout.dtype is torch.float32 for view in views):
        statistics = [View(value, value.layout) for value in results[1:]]
        _Normalization([*views, *statistics]).makes(results[0])

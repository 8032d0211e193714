"""The loss of a text as a sum over its chunks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from transformers.cache_utils import Cache

from retape._core import pytree
from retape.integrations.transformers import probe, router
from retape.integrations.transformers.feeding import CallStyle, feeding, probing
from retape.integrations.transformers.gradient_sums import Float32Sums
from retape.integrations.transformers.head_call import HeadCall
from retape.integrations.transformers.head_loss import HeadLoss, per_label
from retape.integrations.transformers.model import is_sharded

Tensor = torch.Tensor
_CHUNKS_PER_CAST = 8
"""Chunks that share autocast's copy of a weight have their gradients summed in half precision."""


class ChunkReader:
    """One text, as one model reads it.

    Each chunk gives a vector of sums: the loss of its labels, the extra term over its tokens, and
    a router's statistics. The loss is a function of the total of those vectors.
    """

    def __init__(
        self,
        causal: Any,
        forward: Callable[..., Any],
        text: tuple[Tensor, Tensor, Tensor | None],
        sizes: list[int],
        style: CallStyle,
        is_probe: bool = False,
    ) -> None:
        self.causal, self.sizes = causal, sizes
        self.ids, self._targets, self._mask = text
        self._forward, self._style = forward, style
        self._head = HeadLoss(causal, probe.ROWS if is_probe else None)
        self._is_probe = is_probe
        self.has_extra: bool | None = None  # Unknown until a chunk has been read.

    def read(self, index: int, cache: Cache) -> tuple[Tensor, HeadCall]:
        """Read the chunk `index`, which must be the next for `cache`. Return its sums."""
        start = sum(self.sizes[:index])
        stop = start + self.sizes[index]
        ids, targets = self.ids[:, start:stop], self._targets[:, start:stop]
        causal, head = self.causal, self._head
        with (
            probing(causal, cache) if self._is_probe else nullcontext(),
            _whole_text_rotary(causal, self.ids.shape[1]),
            feeding(causal, ids, cache, self._style) as arguments,
        ):
            if self._mask is not None:
                arguments["attention_mask"] = self._mask[:, :stop]
            call = HeadCall(causal, self._forward, arguments | {"return_dict": True})
            out = call.run()
        with call.autocast():
            if self.has_extra is None:
                last = head.extra_of_last(call, targets)
                head.require_sum(call, targets, last)
                self.has_extra = last is not None
            labels = head.labels_total(call, targets)
            extra = head.extra_total(call, targets) if self.has_extra else torch.zeros_like(labels)
        routing = []
        if hasattr(out, "aux_loss"):
            real = torch.ones_like(ids) if self._mask is None else self._mask[:, start:stop]
            routing = router.router_sums(causal, call.router_logits, real.to(labels.device))
        return torch.cat([labels[None], extra[None], *routing]), call

    def read_all(self, cache: Cache) -> Tensor:
        """Return the total of all chunks, with one graph for the whole text."""
        sums = None if is_sharded(self.causal) else Float32Sums(self.causal)
        totals = []
        with ExitStack() as stack:
            for index in range(len(self.sizes)):
                with nullcontext() if sums is None else sums.call():
                    total, call = self.read(index, cache)
                totals.append(total)
                if index == 0:  # Accelerate would leave autocast after each chunk, and cast anew.
                    stack.enter_context(call.autocast())
                if (index + 1) % _CHUNKS_PER_CAST == 0:
                    torch.clear_autocast_cache()
        return torch.stack(totals).sum(0)

    def loss(self, total: Tensor, count: Tensor | int | None = None) -> Tensor:
        """Return the model's loss. `count` stands for the number of labels."""
        loss = per_label(total[0], self._targets, count) + total[1] / self._targets.numel()
        return loss + router.router_loss(self.causal, total[2:]) if len(total) > 2 else loss


@contextmanager
def _whole_text_rotary(causal: Any, length: int) -> Iterator[None]:
    """Have rotary scaling that depends on the highest position see that of the whole text."""

    def add_last(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        longer = torch.nn.functional.pad(positions, (0, 1), value=length - 1)
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": longer}
        return (args[0], longer, *args[2:]), kwargs

    def drop_last(module: Any, args: object, out: Any) -> Any:
        return pytree.map_tensors(lambda table: table[..., :-1, :], out)

    with ExitStack() as stack:
        for module in causal.modules():
            kinds = str(vars(module).get("rope_type"))  # One name, or one for each type of layer.
            if "dynamic" in kinds or "longrope" in kinds:
                stack.enter_context(module.register_forward_pre_hook(add_last, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(drop_last, prepend=True))
        yield

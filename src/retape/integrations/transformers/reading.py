"""The loss of a text as a sum over its chunks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from transformers.cache_utils import Cache

from retape._core import pytree
from retape.integrations.transformers import experts
from retape.integrations.transformers.feeding import Way, feeding, probing
from retape.integrations.transformers.head import Head, per_label
from retape.integrations.transformers.model import is_sharded
from retape.integrations.transformers.sums import WideSums
from retape.integrations.transformers.tail import Tail

Tensor = torch.Tensor
_CHUNKS_PER_CAST = 8
"""Chunks that share autocast's copy of a weight have their gradients summed in half precision."""


class Reading:
    """One text, as one model reads it.

    Each chunk gives a vector of sums: the loss of its labels, the rest of the model's loss over
    its tokens, and a router's statistics. The loss is a function of the total of those vectors.
    """

    def __init__(
        self,
        causal: Any,
        forward: Callable[..., Any],
        text: tuple[Tensor, Tensor, Tensor | None],
        sizes: list[int],
        *,
        way: Way,
        probe_rows: int | None = None,
    ) -> None:
        self.causal, self.sizes = causal, sizes
        self.ids, self._targets, self._mask = text
        self._forward, self._way = forward, way
        self._head, self._is_probe = Head(causal, probe_rows), probe_rows is not None
        self.has_rest: bool | None = None  # Unknown until a chunk has been read.

    def read(self, index: int, cache: Cache) -> tuple[Tensor, Tail]:
        """Read the chunk `index`, which must be the next for `cache`. Return its sums."""
        start = sum(self.sizes[:index])
        stop = start + self.sizes[index]
        ids, targets = self.ids[:, start:stop], self._targets[:, start:stop]
        causal, head = self.causal, self._head
        with (
            probing(causal, cache) if self._is_probe else nullcontext(),
            _whole_text_rotary(causal, self.ids.shape[1]),
            feeding(causal, ids, cache, self._way) as arguments,
        ):
            if self._mask is not None:
                arguments["attention_mask"] = self._mask[:, :stop]
            tail = Tail(causal, self._forward, arguments | {"return_dict": True})
            out = tail.run()
        with tail.autocast():
            if self.has_rest is None:
                last = head.rest_of_last(tail, targets)
                head.require_sum(tail, targets, last)
                self.has_rest = last is not None
            labels = head.labels_total(tail, targets)
            rest = head.rest_total(tail, targets) if self.has_rest else torch.zeros_like(labels)
        router = []
        if hasattr(out, "aux_loss"):
            real = torch.ones_like(ids) if self._mask is None else self._mask[:, start:stop]
            router = experts.router_sums(causal, tail.router_logits, real.to(labels.device))
        return torch.cat([labels[None], rest[None], *router]), tail

    def read_all(self, cache: Cache) -> Tensor:
        """Return the total of all chunks, with one graph for the whole text."""
        sums = None if is_sharded(self.causal) else WideSums(self.causal)
        totals = []
        with ExitStack() as stack:
            for index in range(len(self.sizes)):
                with nullcontext() if sums is None else sums.call():
                    total, tail = self.read(index, cache)
                totals.append(total)
                if index == 0:  # Accelerate would leave autocast after each chunk, and cast anew.
                    stack.enter_context(tail.autocast())
                if (index + 1) % _CHUNKS_PER_CAST == 0:
                    torch.clear_autocast_cache()
        return torch.stack(totals).sum(0)

    def loss(self, total: Tensor, count: Tensor | int | None = None) -> Tensor:
        """Return the model's loss. `count` stands for the number of labels."""
        loss = per_label(total[0], self._targets, count) + total[1] / self._targets.numel()
        return loss + experts.router_loss(self.causal, total[2:]) if len(total) > 2 else loss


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

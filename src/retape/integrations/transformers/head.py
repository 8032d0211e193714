"""The language-model head and its cross-entropy, a few rows of logits at a time."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from retape._core.errors import UsageError
from retape._torch.module_hooks import runs_class_forward_only

Tensor = torch.Tensor
IGNORED = -100
_LOGITS_AT_ONCE = 2**23


class Head:
    """What a causal model does to its decoder's output in order to get logits."""

    def __init__(self, model: Any) -> None:
        self.name = type(model).__name__
        self.layer: Callable[[Tensor], Tensor] = model.get_output_embeddings()
        config = model.config.get_text_config(decoder=True)
        self.rows = max(_LOGITS_AT_ONCE // config.vocab_size, 64)
        self.factor = getattr(config, "logit_scale", None) or 1
        self.divisor = getattr(config, "logits_scaling", None) or 1
        self.cap = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.layer(hidden)
        if self.factor != 1:
            logits = logits * self.factor
        if self.divisor != 1:
            logits = logits / self.divisor
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    @torch.no_grad()
    def probe(self, hidden: Tensor) -> Tensor:
        """Return the logits of the last token, for `verify`."""
        return self.logits(hidden[:, -1:])

    def verify(self, ours: Tensor, logits: Tensor) -> None:
        """Refuse a model whose own `logits` for the last token are not those from `probe`."""
        theirs = logits[:, -1:].detach().to(ours.device)
        if ours.shape == theirs.shape:
            tolerance = max(4 * torch.finfo(ours.dtype).eps, 1e-5) * theirs.abs().max()
            if not ((ours - theirs).abs() > tolerance).any():
                return
        raise UsageError(
            f"The logits of {self.name} are not its output embedding applied to its decoder's "
            "output, so a loss in slices would train on other logits than the model's. If the head "
            "has dropout, turn it off. Otherwise compute the loss from the model's own logits."
        )

    def total_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy of the tokens of `hidden`."""
        layer, hidden = self.layer, hidden.flatten(0, -2)
        targets = targets.flatten().to(hidden.device)
        if (
            hasattr(F, "linear_cross_entropy")
            and type(layer) is torch.nn.Linear
            and runs_class_forward_only(layer)
            and (self.factor, self.divisor, self.cap) == (1, 1, None)
            and layer.weight.device == hidden.device
            # In half precision torch's version would round each token's loss.
            and hidden.dtype == layer.weight.dtype in (torch.float32, torch.float64)
            and not torch.is_autocast_enabled(hidden.device.type)
        ):
            options = torch.nn.LinearCrossEntropyOptions(
                batch_chunk_size=min(self.rows, len(hidden)), chunking_method=None
            )
            # A scalar reduction would hold a weight-sized gradient from now on, out of any
            # budget's sight, and by default refuse a second backward.
            losses = F.linear_cross_entropy(
                hidden,
                layer.weight,
                targets,
                linear_bias=layer.bias,
                reduction="none",
                options=options,
            )
            total: Tensor = _Sum.apply(losses, targets, hidden, layer.weight, layer.bias)
            return total
        blocks = zip(hidden.split(self.rows), targets.split(self.rows), strict=True)
        # Blocks that shared one cast of the weight would sum its gradient in half precision.
        with present_autocast(hidden.device, cache_enabled=False):
            losses = [checkpoint(self._block_loss, *block, use_reentrant=False) for block in blocks]
        return torch.stack(losses).sum()

    def _block_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.logits(hidden)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, targets.to(logits.device), reduction="sum")


class _Sum(torch.autograd.Function):
    """Adds up the losses of torch's chunked kernel, and gives them a second derivative.

    That kernel's gradient has no history, and torch does not say so. A backward pass that builds a
    graph therefore goes around it, through the ordinary operators.
    """

    @staticmethod
    def forward(ctx: Any, losses: Tensor, targets: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(targets, *inputs)
        ctx.shape = losses.shape
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad.expand(ctx.shape), None, None, None, None
        targets, *saved = ctx.saved_tensors
        # Aliases, because a tied weight is also in the history of the hidden states.
        inputs = [x if x is None else x.view_as(x) for x in saved]
        needed = ctx.needs_input_grad[2:]
        total = F.cross_entropy(F.linear(*inputs), targets, reduction="sum")
        wanted = list(itertools.compress(inputs, needed))
        found = iter(torch.autograd.grad(total, wanted, grad, create_graph=True))
        return None, None, *(next(found) if need else None for need in needed)


def next_tokens(labels: Tensor, ignored: int = IGNORED) -> Tensor:
    """Return the label that each position is to predict."""
    return F.pad(labels[..., 1:], (0, 1), value=ignored)


def per_label(total: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
    """Return `total` over `count`, by default the number of targets that are not ignored."""
    count = (targets != IGNORED).sum() if count is None else count
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


def present_autocast(device: torch.device, **options: Any) -> AbstractContextManager[Any]:
    """Return a context that turns autocast on as it is now for `device`, if it is on."""
    kind = device.type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return nullcontext()
    options.setdefault("cache_enabled", torch.is_autocast_cache_enabled())
    return torch.autocast(kind, torch.get_autocast_dtype(kind), **options)

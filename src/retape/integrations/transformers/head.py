"""The language-model head and its cross-entropy, a few rows of logits at a time."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from retape._core.errors import UsageError
from retape._torch.module_hooks import runs_class_forward_only
from retape.saved import process

Tensor = torch.Tensor
IGNORED = -100
_LOGITS_AT_ONCE = 2**23
_HEAP_GROWTH = 2**28
_SUMMED_AT_ONCE = 8
"""Half-precision gradients of the blocks are added in a tree this wide, to bound the rounding."""


class Head:
    """What a causal model does to its decoder's output in order to get logits."""

    def __init__(self, model: Any) -> None:
        self.name = type(model).__name__
        self.layer: Any = model.get_output_embeddings()
        config = model.config.get_text_config(decoder=True)
        self.rows = max(_LOGITS_AT_ONCE // config.vocab_size, 64)
        self.factor = getattr(config, "logit_scale", None) or 1
        self.divisor = getattr(config, "logits_scaling", None) or 1
        self.cap = getattr(config, "final_logit_softcapping", None)
        self._growth = process.Growth(_HEAP_GROWTH)

    def logits(self, hidden: Tensor, *weights: Tensor) -> Tensor:
        """`weights` stand for those of a plain linear layer."""
        if hidden.shape[-1] != getattr(self.layer, "in_features", hidden.shape[-1]):
            raise self._other_logits()
        logits = F.linear(hidden, *weights) if weights else self.layer(hidden)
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
            # A logit that one side masks must not widen the tolerance.
            scale = torch.minimum(ours.abs(), theirs.abs()).nan_to_num(0, 0).max()
            tolerance = max(4 * torch.finfo(ours.dtype).eps, 1e-5) * scale
            if not ((ours - theirs).abs() > tolerance).any():
                return
        raise self._other_logits()

    def _other_logits(self) -> UsageError:
        return UsageError(
            f"The logits of {self.name} are not its output embedding applied to its decoder's "
            "output, so a loss in slices would train on other logits than the model's. If the head "
            "has dropout, turn it off. Otherwise compute the loss from the model's own logits."
        )

    def total_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy of the tokens of `hidden`."""
        layer, hidden = self.layer, hidden.flatten(0, -2)
        targets = targets.flatten().to(hidden.device)
        plain = (
            type(layer) is torch.nn.Linear
            and runs_class_forward_only(layer)
            and (layer.weight.device, layer.in_features) == (hidden.device, hidden.shape[1])
        )
        if (
            plain
            and hasattr(F, "linear_cross_entropy")
            and (self.factor, self.divisor, self.cap) == (1, 1, None)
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
            inputs = hidden, layer.weight, layer.bias
            return cast(Tensor, _Sum.apply(losses, targets, *inputs))  # type: ignore[no-untyped-call]
        blocks = list(zip(hidden.split(self.rows), targets.split(self.rows), strict=True))
        narrow = plain and layer.weight.itemsize < 4
        # Blocks that shared one cast of the weight would sum its gradient in half precision.
        with present_autocast(hidden.device, cache_enabled=False):
            return self._sum(blocks, list(layer.parameters()) if narrow else [])

    def _sum(self, blocks: list[tuple[Tensor, Tensor]], weights: list[Tensor]) -> Tensor:
        if len(blocks) == 1:
            loss: Tensor = checkpoint(self._block_loss, *blocks[0], *weights, use_reentrant=False)
            return loss
        size = -(-len(blocks) // _SUMMED_AT_ONCE) if weights else 1
        aliases = [weight.view_as(weight) for weight in weights]
        parts = (blocks[start : start + size] for start in range(0, len(blocks), size))
        return torch.stack([self._sum(part, aliases) for part in parts]).sum()

    def _block_loss(self, hidden: Tensor, targets: Tensor, *weights: Tensor) -> Tensor:
        if hidden.is_cpu and not torch.compiler.is_compiling():
            # What a block leaves behind splits the heap that its logits had, so no later ones fit.
            self._growth.bound()
        logits = self.logits(hidden, *weights)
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
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in saved]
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
    if count is None:
        # With no label the stock loss is NaN, and its gradient zero.
        found = (targets != IGNORED).sum().to(total.device)
        return total / found.clamp(min=1) + torch.where(found == 0, torch.nan, 0).to(total.dtype)
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


def present_autocast(device: torch.device, **options: Any) -> AbstractContextManager[Any]:
    """Return a context that turns autocast on as it is now for `device`, if it is on."""
    kind = device.type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return nullcontext()
    options.setdefault("cache_enabled", torch.is_autocast_cache_enabled())
    return torch.autocast(kind, torch.get_autocast_dtype(kind), **options)

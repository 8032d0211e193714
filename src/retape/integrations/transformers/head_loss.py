"""A model's own loss, a few rows of logits at a time.

That loss is taken to have two parts: what its `loss_function` returns, which is a mean over the
labels, and an *extra* term such as a z-loss, which is a mean over the tokens. probe.py checks that.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss

from retape._core.errors import UsageError
from retape._torch.module_hooks import runs_class_forward_only
from retape.integrations.transformers.gradient_sums import Float32Sums, at_least_float32
from retape.integrations.transformers.head_call import HeadCall, is_untouched, loss_in
from retape.saved.process import Growth

Tensor = torch.Tensor
IGNORED = -100
_LOGITS_AT_ONCE = 2**23


class HeadLoss:
    """Computes the two parts from a `HeadCall`. Make it before `loss_function` is replaced."""

    def __init__(self, causal: Any, rows: int | None = None) -> None:
        self.loss_function = causal.loss_function
        vocabulary = getattr(causal.config.get_text_config(decoder=True), "vocab_size", 1)
        self._rows = rows or max(_LOGITS_AT_ONCE // vocabulary, 64)
        self._heap = Growth()
        self.is_direct = False
        """Whether the loss function is the cross-entropy of the output embedding's result."""
        self.calls_loss_function = True
        """If not, the model is taken to compute the cross-entropy by itself."""

    def note_logits(self, call: HeadCall, logits: Tensor) -> None:
        """Learn from the `logits` that the model has made of the last token."""
        self.is_direct = is_untouched(logits, call.last) and self.loss_function is ForCausalLMLoss

    def extra_of_last(self, call: HeadCall, targets: Tensor) -> Tensor | None:
        """Return the extra term for the last token alone, or None if the loss has no such part."""
        seen: list[Tensor] = []

        def nothing(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            seen.append(logits)
            return _zero(logits)

        try:
            out = call.again(None, targets[:, -1:], nothing)
        except Exception as error:
            # A model that computes the cross-entropy by itself may fail on a single token.
            if seen:
                raise unsupported_loss(call.causal) from error
        if not seen:
            self.calls_loss_function = False
            return None
        self.note_logits(call, seen[0])
        extra = loss_in(out)
        return extra if extra.requires_grad or extra != 0 else None

    def require_sum(self, call: HeadCall, targets: Tensor, extra: Tensor | None) -> None:
        """Refuse a model that scales the result of its `loss_function`, or does more with it."""
        if not self.calls_loss_function:
            return
        large = 1000.0  # So that noise in the extra term does not matter.
        out = call.again(None, targets[:, -1:], lambda logits, *_, **__: _zero(logits) + large)
        if abs(loss_in(out) - (0 if extra is None else extra) - large) > 1:
            raise unsupported_loss(call.causal)

    def labels_total(self, call: HeadCall, targets: Tensor) -> Tensor:
        """Return the sum over the labels of what `loss_function` takes the mean of."""
        targets = targets.to(call.hidden.device)
        if not self.is_direct:
            return self._in_blocks(partial(self._own_labels_total, call), call, targets)
        if _can_fuse(call.layer, call.hidden):
            return _fused_total(call.layer, call.hidden, targets, self._rows)
        return self._in_blocks(partial(_direct_total, call.layer), call, targets)

    def extra_total(self, call: HeadCall, targets: Tensor) -> Tensor:
        """Return the sum of the extra term over the tokens."""

        def total(rows: Tensor, labels: Tensor) -> Tensor:
            return loss_in(call.again(rows, labels, _zero)) * labels.numel()

        return self._in_blocks(total, call, targets)

    def _own_labels_total(self, call: HeadCall, rows: Tensor, targets: Tensor) -> Tensor:
        if not self.calls_loss_function:
            return _cross_entropy(call.again(rows, None, _zero).logits, targets)
        totals = []

        def keep(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            count = None if self.loss_function is ForCausalLMLoss else (targets != IGNORED).sum()
            if not count:
                totals.append(_cross_entropy(logits, targets))
                return _zero(logits)
            if kwargs.get("num_items_in_batch") is not None:
                kwargs["num_items_in_batch"] = count
            # The function shifts the labels, so each side gets the token that it leaves out.
            logits, labels = F.pad(logits, (0, 0, 0, 1)), F.pad(targets, (1, 0), value=IGNORED)
            if args:
                mean = self.loss_function(logits, labels, *args, **kwargs)
            else:
                mean = self.loss_function(logits=logits, labels=labels, **kwargs)
            totals.append(mean * count)
            return _zero(logits)

        call.again(rows, targets, keep)
        return totals.pop()

    def _in_blocks(
        self, total: Callable[[Tensor, Tensor], Tensor], call: HeadCall, targets: Tensor
    ) -> Tensor:
        heap, sums = self._heap, Float32Sums(call.layer)

        def block(rows: Tensor, labels: Tensor) -> Tensor:
            if rows.is_cpu:
                heap.bound()
            with sums.call():
                return total(rows, labels)

        rows = call.hidden.flatten(0, 1)[None].split(self._rows, dim=1)
        labels = targets.reshape(1, -1).split(self._rows, dim=1)
        # Blocks that shared one cast of the weight would sum its gradient in half precision.
        with call.autocast(cache_enabled=False):
            pairs = zip(rows, labels, strict=True)
            totals = [checkpoint(block, *pair, use_reentrant=False) for pair in pairs]
        return torch.stack(totals).sum()


def unsupported_loss(causal: Any) -> UsageError:
    return UsageError(
        f"The loss of {type(causal).__name__} cannot be computed in slices. It must be a mean over "
        "the labels, from its `loss_function`, plus a mean over all tokens, such as a z-loss, or a "
        "router's usual loss. Each token's logits must depend on that token's state alone. "
        "Otherwise, call the model itself."
    )


def is_bare(layer: torch.nn.Module) -> bool:
    """Tell whether `layer` is a linear map and nothing more."""
    return type(layer) is torch.nn.Linear and runs_class_forward_only(layer)


def _zero(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return logits.new_zeros((), dtype=at_least_float32(logits.dtype))


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.flatten(0, 1).to(at_least_float32(logits.dtype))
    return F.cross_entropy(logits, targets.flatten().to(logits.device), reduction="sum")


def _direct_total(layer: torch.nn.Module, rows: Tensor, targets: Tensor) -> Tensor:
    return _cross_entropy(layer(rows), targets)


def _can_fuse(layer: Any, hidden: Tensor) -> bool:
    """torch's chunked kernel needs no second gradient of the weight, as separate blocks do."""
    return (
        hasattr(F, "linear_cross_entropy")
        and is_bare(layer)
        and layer.weight.device == hidden.device
        # In half precision torch's version would round each token's loss.
        and hidden.dtype == layer.weight.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled(hidden.device.type)
    )


def _fused_total(layer: Any, hidden: Tensor, targets: Tensor, rows: int) -> Tensor:
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    options = torch.nn.LinearCrossEntropyOptions(
        batch_chunk_size=min(rows, len(hidden)), chunking_method=None
    )
    # A scalar reduction would hold a weight-sized gradient from now on, out of any budget's sight,
    # and by default refuse a second backward.
    losses = F.linear_cross_entropy(
        hidden, layer.weight, targets, linear_bias=layer.bias, reduction="none", options=options
    )
    inputs = hidden, layer.weight, layer.bias
    return cast(Tensor, _Sum.apply(losses, targets, *inputs))  # type: ignore[no-untyped-call]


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

"""The switch that makes a model's own loss run in slices, so that full logits never exist.

The model's forward still runs, with its own masks and auxiliary losses. For the length of a call,
its output embedding is shown the last token only, and its `loss_function` is replaced by one that
works from what the embedding would have been shown.
"""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from retape._core.errors import RetapeError, RetapeWarning, UsageError
from retape._torch import edges
from retape._torch.saved_slots import node_number
from retape.integrations.transformers import probe
from retape.integrations.transformers.head_call import HeadCall, is_untouched, loss_in
from retape.integrations.transformers.head_loss import (
    IGNORED,
    HeadLoss,
    is_bare,
    next_tokens,
    per_label,
    unsupported_loss,
)
from retape.integrations.transformers.model import causal_model, is_internal_call, override_forward

Tensor = torch.Tensor


def slice_head(model: torch.nn.Module) -> "SlicedHead":
    """Make `model` compute its loss a few rows of logits at a time.

    This applies to calls with `labels`, in training mode or with gradients on. Their output has
    `logits=None`, and their loss and gradients are the usual ones to rounding, not bit for bit.
    Other calls, such as generation and a `Trainer`'s evaluation, are unchanged.
    `num_items_in_batch`, `shift_labels`, `ignore_index`, a router's loss and a z-loss work as
    usual. Unless the loss is the plain cross-entropy of a linear layer, it is compared with the
    model's own on a short text, and refused if it differs. The end of `forward` may then run again
    for each block of logits, so keep side effects out of it.

    Under `Trainer`'s label smoothing or `compute_loss_func` the model gets no labels, so it warns
    and makes full logits.

    Args:
        model: A causal language model of transformers, or a peft or DDP wrapper around one. It
            must take its loss from its `loss_function`.

    Returns:
        An object whose `remove()` undoes this. So does leaving it as a context.

    Example:
        ```python
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)
        model = transformers.AutoModelForCausalLM.from_config(config)
        ids = torch.randint(config.vocab_size, (1, 64))

        slice_head(model)
        model(ids, labels=ids).loss.backward()
        ```
    """
    return SlicedHead(causal_model(model, "slice_head"))


class SlicedHead:
    """What `slice_head` returns."""

    def __init__(self, causal: Any) -> None:
        parameters = list(inspect.signature(type(causal).forward).parameters)[1:]
        if "labels" not in parameters:
            raise UsageError(
                f"{type(causal).__name__} takes no labels, so it has no loss to slice."
            )
        position, inner = parameters.index("labels"), causal.forward
        # A deep copy of the model shares `forward` below, and must run its own weights in it.
        unbound = inner.__func__ if isinstance(inner, MethodType) else None

        @functools.wraps(type(causal).forward if unbound is None else unbound)
        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = inner if unbound is None else MethodType(unbound, model)
            labels = args[position] if len(args) > position else kwargs.get("labels")
            # A call is internal inside chunked_loss, or if the head has been sliced twice.
            if not self._on or is_internal_call(model):
                return call(*args, **kwargs)
            if labels is None and _trains_on_logits(model, kwargs):
                self._warn_once()
            if labels is None or not (model.training or torch.is_grad_enabled()):
                return call(*args, **kwargs)
            named = dict(zip(parameters, args, strict=False))
            return _checked_call(model, call, named | kwargs)

        self._on, self._warned = True, False
        self._causal, self._forward = causal, MethodType(forward, causal)
        self._patch = override_forward(causal, self._forward)

    def _warn_once(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "The model was called for training without labels, so it makes full logits in "
                "spite of slice_head. Pass labels=. Trainer withholds them under label smoothing "
                "and compute_loss_func.",
                RetapeWarning,
                stacklevel=3,
            )

    def remove(self) -> None:
        """Let the model compute full logits again."""
        self._on = False
        if vars(self._causal).get("forward") is self._forward:  # Else it has been wrapped since.
            self._patch.undo()

    def __enter__(self) -> "SlicedHead":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _trains_on_logits(causal: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call makes the logits of a whole text, for a loss of the caller's own."""
    in_chunks = kwargs.get("past_key_values") is not None or kwargs.get("cache") is not None
    return causal.training and torch.is_grad_enabled() and not in_chunks


def _checked_call(causal: Any, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    out, is_plain = _sliced_call(causal, forward, arguments)
    if is_plain:
        return out

    count = {} if arguments.get("num_items_in_batch") is None else {"num_items_in_batch": 99}

    def loss_of(call: Callable[..., Any], text: probe.Text) -> Tensor:
        return loss_in(call(**text.arguments(causal), **count))

    def sliced(**given: Any) -> Any:
        return _sliced_call(causal, forward, given, rows=probe.ROWS)[0]

    def check(reference: probe.Reference) -> None:
        mismatch = reference.mismatch(functools.partial(loss_of, sliced))
        if mismatch is not None:
            raise unsupported_loss(causal) from mismatch

    own = functools.partial(loss_of, forward)
    padded = arguments.get("attention_mask") is not None
    probe.checked(causal, ("slice_head", *count), own, check, padded, rows=2)
    return out


def _sliced_call(
    causal: Any, forward: Callable[..., Any], arguments: dict[str, Any], rows: int | None = None
) -> tuple[Any, bool]:
    """Return the model's output, and whether its loss is known to be right without a probe."""
    loss = _Loss(HeadLoss(causal, rows), HeadCall(causal, forward, arguments))
    head, call = loss.head, loss.call
    try:
        out = call.run(loss)
        if loss.targets is None:
            raise unsupported_loss(causal)
        total = loss_in(out)
        last = head.extra_of_last(call, loss.targets) if _reads(total, call.last) else None
        if last is not None:
            # The model has added the extra term of the last token in place of that of all.
            total = total - last + head.extra_total(call, loss.targets) / loss.targets.numel()
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        # The model was at work on logits that are too short for it.
        is_ours = isinstance(error, (RetapeError, torch.OutOfMemoryError))
        if hasattr(call, "last") and not is_ours:
            raise unsupported_loss(causal) from error
        raise
    is_plain = head.is_direct and is_bare(call.layer) and is_untouched(total, loss.result)
    if isinstance(out, Tensor):
        return total, is_plain
    if isinstance(out, tuple):
        return (total, *(None if item is loss.logits else item for item in out[1:])), is_plain
    return dataclasses.replace(out, loss=total, logits=None), is_plain


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _reads(loss: Tensor, logits: Tensor) -> bool:
    """Tell whether `loss` may have been computed from `logits`."""
    if not torch.is_grad_enabled():
        return True
    if loss.grad_fn is None:
        return False
    first = node_number(logits.grad_fn)
    return logits.grad_fn in edges.walk([loss.grad_fn], lambda node: node_number(node) < first)


class _Loss:
    """Stands in for the model's `loss_function` during one call."""

    def __init__(self, head: HeadLoss, call: HeadCall) -> None:
        self.head, self.call = head, call
        self.logits: Tensor | None = None
        self.targets: Tensor | None = None
        self.result: Tensor | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = IGNORED,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        head, call = self.head, self.call
        call.stop_watching()
        is_usual = head.loss_function is ForCausalLMLoss
        has_options = ignore_index != IGNORED or shift_labels is not None
        if self.targets is not None or (has_options and not is_usual):
            raise unsupported_loss(call.causal)
        targets = next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
        tokens = call.hidden.shape[:-1]
        if targets.numel() != tokens.numel():
            raise UsageError(
                f"There are labels of shape {tuple(targets.shape)} for {tuple(tokens)} tokens. "
                "Give one label for each token, and leave logits_to_keep at 0."
            )
        targets = targets.long().masked_fill(targets == ignore_index, IGNORED).reshape(tokens)
        self.logits, self.targets = logits, targets
        head.note_logits(call, logits)
        self.result = per_label(head.labels_total(call, targets), targets, num_items_in_batch)
        return self.result

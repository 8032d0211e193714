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

from retape._core.errors import RetapeWarning, UsageError
from retape.integrations.transformers.head import IGNORED, Head, next_tokens, per_label
from retape.integrations.transformers.model import causal_model, override_forward

Tensor = torch.Tensor


def slice_head(model: torch.nn.Module) -> "SlicedHead":
    """Make `model` compute its loss a few rows of logits at a time.

    This applies to calls with `labels`, in training mode or with gradients on. Their output has
    `logits=None`, and their loss and gradients are the usual ones to rounding, not bit for bit.
    Other calls, such as generation and a `Trainer`'s evaluation, are unchanged.
    `num_items_in_batch`, `shift_labels`, `ignore_index` and a router's loss work as usual. Another
    term of the loss that reads the logits, such as a z-loss, is an error in backward.

    Args:
        model: A causal language model of transformers, or a peft or DDP wrapper around one. Its
            loss must be transformers' `ForCausalLMLoss`.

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
        _check_loss_function(causal)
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
            wanted = self._on and labels is not None and (model.training or torch.is_grad_enabled())
            if self._on and labels is None and _trains_on_logits(model, kwargs):
                self._warn_once()
            if not wanted or isinstance(model.loss_function, _Loss):  # Switched on twice.
                return call(*args, **kwargs)
            return _sliced_call(model, functools.partial(call, *args, **kwargs))

        self._on, self._warned = True, False
        self._restore = override_forward(causal, MethodType(forward, causal))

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
        self._on = False  # Something else may have wrapped `forward` since.
        self._restore()

    def __enter__(self) -> "SlicedHead":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _trains_on_logits(causal: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call makes the logits of a whole text, for a loss of the caller's own."""
    in_chunks = kwargs.get("past_key_values") is not None or kwargs.get("cache") is not None
    return causal.training and torch.is_grad_enabled() and not in_chunks


def _sliced_call(causal: Any, call: Callable[[], Any]) -> Any:
    _check_loss_function(causal)
    usual, loss = causal.loss_function, _Loss(causal)
    try:
        causal.loss_function = loss
        out = call()
    except (RuntimeError, ValueError) as error:
        if loss.hidden is not None:  # The model was at work on logits that are too short for it.
            raise _own_loss(causal) from error
        raise
    finally:
        loss.hook.remove()
        causal.loss_function = usual
    if not loss.done:
        raise _own_loss(causal)
    if loss.logits is not None and loss.logits.requires_grad:
        loss.logits.register_hook(functools.partial(_refuse_gradient, loss.head.name))
    if isinstance(out, tuple):
        return tuple(None if item is loss.logits else item for item in out)
    return dataclasses.replace(out, logits=None)


def _refuse_gradient(name: str, grad: Tensor | None) -> None:
    if grad is not None:
        raise UsageError(
            f"A term of the loss of {name}, such as a z-loss, reads the logits. Under slice_head "
            "it would see only the last token's. Turn that term off, or train without slice_head."
        )


class _Loss:
    """Stands in for `ForCausalLMLoss` during one call."""

    def __init__(self, causal: Any) -> None:
        self.head = Head(causal)
        self.hidden: Tensor | None = None  # Held from the output embedding until the loss.
        self.logits: Tensor | None = None
        self.done = False
        layer = causal.get_output_embeddings()
        self.hook = layer.register_forward_pre_hook(self._keep_last_token, prepend=True)

    def _keep_last_token(self, layer: torch.nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        self.hook.remove()
        (self.hidden,) = args
        return (self.hidden[:, -1:],)

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = IGNORED,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        hidden, self.hidden = self.hidden, None
        if hidden is None:
            raise UsageError(
                f"{self.head.name} did not call its output embedding once for each loss, so its "
                "logits cannot be computed in slices. Train it without slice_head."
            )
        self.head.verify(self.head.probe(hidden), logits)
        targets = next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
        if targets.numel() != hidden.shape[:-1].numel():
            raise UsageError(
                f"There are labels of shape {tuple(targets.shape)} for {tuple(hidden.shape[:-1])} "
                "tokens. Give one label for each token, and leave logits_to_keep at 0."
            )
        targets = targets.long().masked_fill(targets == ignore_index, IGNORED)
        self.logits, self.done = logits, True
        return per_label(self.head.total_loss(hidden, targets), targets, num_items_in_batch)


def _check_loss_function(causal: Any) -> None:
    if getattr(causal, "loss_function", None) is not ForCausalLMLoss:
        raise _own_loss(causal)


def _own_loss(causal: Any) -> UsageError:
    return UsageError(
        f"{type(causal).__name__} does not take its loss from transformers' ForCausalLMLoss, which "
        "is the one that slice_head can compute in slices. Train it without slice_head."
    )

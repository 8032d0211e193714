"""The next-token loss of a long text, read in chunks through a cache.

The user's model is called once, with the whole text, and the loop over chunks takes the place of
the innermost `forward`. Whatever wraps the model then sees one ordinary step: DDP one forward with
the loss among its outputs, and an attached tape one block.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.modeling_outputs import CausalLMOutput

from retape._core.counts import whole_number
from retape._core.errors import UsageError
from retape.integrations.transformers.head import (
    IGNORED,
    Head,
    mean_loss,
    next_tokens,
    present_autocast,
)
from retape.integrations.transformers.model import causal_model, override_forward

Tensor = torch.Tensor


def chunked_loss(
    model: torch.nn.Module,
    input_ids: Tensor,
    cache: Cache,
    *,
    chunk_size: int = 128,
    labels: Tensor | None = None,
    attention_mask: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """Return the mean next-token cross-entropy of a text that is read in chunks.

    Gradients flow back through `cache` to every chunk. The logits never exist all at once.

    Args:
        model: A causal language model with gradient checkpointing off, or a wrapper around one, as
            peft, DDP and Accelerate make. It is called once.
        input_ids: Tokens, of shape (batch, length).
        cache: A `BoundedCache`. It is emptied first and left empty.
        chunk_size: Tokens that go through the layers together.
        labels: As in transformers: not shifted, with -100 for tokens to leave out. The default is
            `input_ids`.
        attention_mask: Zero on padding, which must be on the right.
        num_items_in_batch: What to divide the summed loss by, in place of the number of labels.
            `Trainer` passes this to `compute_loss`, for gradient accumulation.

    Example:
        ```python
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)
        model = transformers.AutoModelForCausalLM.from_config(config)
        ids = torch.randint(config.vocab_size, (1, 100))

        chunked_loss(model, ids, BoundedCache(config, size=32), chunk_size=16).backward()
        ```
    """
    chunk_size = whole_number(chunk_size, "chunk_size")
    causal = causal_model(model, "chunked_loss")
    if not isinstance(cache, Cache):
        raise UsageError(f"cache takes BoundedCache(model.config, size), not {cache!r}.")
    targets = _targets(input_ids, labels, attention_mask)
    if num_items_in_batch is not None and not isinstance(num_items_in_batch, Tensor):
        whole_number(num_items_in_batch, "num_items_in_batch")
    # One batch of several that are accumulated may well have nothing to predict.
    if input_ids.numel() == 0 or (num_items_in_batch is None and (targets == IGNORED).all()):
        raise UsageError(
            "There is no token to predict: a text needs at least two tokens, and a label other "
            "than -100 after the first."
        )
    _check_length(causal, input_ids.shape[1])
    head, probes = Head(causal), list[Tensor]()

    def forward(inner: Callable[..., Any], input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        # peft adds virtual tokens as embeddings, or as a cache of its own.
        if input_ids is None or any(
            kwargs.get(n) is not None for n in ("cache", "past_key_values")
        ):
            raise _not_cached(causal)
        with ExitStack() as stack:
            chunks = input_ids.split(chunk_size, dim=1)
            outputs, logits = _read(causal, partial(inner, **kwargs), chunks, cache, stack)
            probes.append(head.probe(outputs[-1]))
            hidden = torch.cat(outputs, dim=1)
            del outputs
            fields: Any = {"loss": mean_loss(head, hidden, targets, num_items_in_batch)}
            return CausalLMOutput(**fields, logits=logits)

    restore = override_forward(causal, partial(forward, causal.forward))
    try:
        out = model(input_ids=input_ids)
    finally:
        restore()
    head.verify(probes[0], out.logits)  # Out here, where hooks on the model have had their say.
    loss: Tensor = out.loss
    return loss


def _read(
    causal: Any,
    forward: Callable[..., Any],
    chunks: tuple[Tensor, ...],
    cache: Cache,
    stack: ExitStack,
) -> tuple[list[Tensor], Any]:
    """Return the decoder's output for each chunk, and the model's logits for the last token.

    Accelerate turns autocast on inside `forward`. It is entered on `stack` as well, so that the
    chunks share their casts of the weights, and the head runs as it does in the model.
    """
    accepted = inspect.signature(type(causal).forward).parameters
    options: dict[str, Any] = {"use_cache": True, "return_dict": True}
    options["cache" if "cache" in accepted else "past_key_values"] = cache
    if "logits_to_keep" in accepted:
        options["logits_to_keep"] = 1
    outputs: list[Tensor] = []
    autocasts: list[AbstractContextManager[Any]] = []

    def keep(decoder: Any, args: Any, out: Any) -> None:
        outputs.append(out[0])
        autocasts.append(present_autocast(out[0].device))

    hook = causal.get_decoder().register_forward_hook(keep)
    try:
        cache.reset()
        for index, chunk in enumerate(chunks):
            logits = forward(input_ids=chunk, **options).logits[:, -1:].detach().clone()
            if index == 0:
                _check_first_chunk(causal, outputs, cache, chunk)
                stack.enter_context(autocasts[0])
    finally:
        hook.remove()
        cache.reset()
    return outputs, logits


def _check_first_chunk(causal: Any, outputs: list[Tensor], cache: Cache, chunk: Tensor) -> None:
    layers = [layer for layer in cache.layers if isinstance(layer, CacheLayerMixin)]
    lengths = {layer.get_seq_length() for layer in layers}
    if lengths != {chunk.shape[1]} or [out.shape[:2] for out in outputs] != [chunk.shape]:
        raise _not_cached(causal)


def _not_cached(causal: Any) -> UsageError:
    return UsageError(
        f"{type(causal).__name__} did not put the first chunk, and only that, in each layer of the "
        "cache. chunked_loss needs a decoder with key/value attention in every layer, and no "
        "virtual tokens. If gradient checkpointing is on, which leaves out the cache, turn it off "
        "and give the Tape a budget instead."
    )


def _targets(ids: Tensor, labels: Tensor | None, mask: Tensor | None) -> Tensor:
    """Return the token that each position is to predict."""
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point():
        found = f"{ids.dtype} {tuple(ids.shape)}" if torch.is_tensor(ids) else type(ids).__name__
        raise UsageError(f"input_ids must be integers of shape (batch, length), not {found}.")
    for name, given in (("labels", labels), ("attention_mask", mask)):
        if given is not None and getattr(given, "shape", None) != ids.shape:
            raise UsageError(f"{name} must be a tensor shaped like input_ids, {tuple(ids.shape)}.")
    labels = (ids if labels is None else labels).long()
    if mask is not None:
        real = mask.to(labels.device, torch.bool)
        if (real[:, 1:] & ~real[:, :-1]).any():
            raise UsageError(
                "attention_mask has padding before real tokens, which a bounded cache would come "
                'to treat as text. Pad on the right: tokenizer.padding_side = "right".'
            )
        labels = labels.masked_fill(~real, IGNORED)
    return next_tokens(labels)


def _check_length(causal: Any, length: int) -> None:
    config = causal.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None)
    if limit and length > limit and not getattr(config, "rope_parameters", None):
        raise UsageError(
            f"The text has {length} tokens, and {type(causal).__name__} has a table of only "
            f"{limit} positions. Split the text, or use a model with rotary positions."
        )

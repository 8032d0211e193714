"""The next-token loss of a long text, read in chunks through a cache."""

import inspect
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from retape._core.counts import whole_number
from retape._core.errors import UsageError
from retape.integrations.transformers.head import IGNORED, Head

Tensor = torch.Tensor


def chunked_loss(
    model: torch.nn.Module,
    input_ids: Tensor,
    cache: Cache,
    *,
    chunk_size: int = 128,
    labels: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Return the mean next-token cross-entropy of `input_ids`, of shape (batch, length).

    The text goes through `model` in chunks of `chunk_size`, and gradients flow back through `cache`
    to every chunk. The logits never exist all at once. `labels` are as in transformers: not
    shifted, with -100 for tokens to leave out. `attention_mask` may mark padding on the right.
    `cache` is emptied first and left empty.
    """
    chunk_size = whole_number(chunk_size, "chunk_size")
    causal = _causal_model(model)
    if not isinstance(cache, Cache):
        raise UsageError(f"cache takes BoundedCache(model.config, size), not {cache!r}.")
    targets = _targets(input_ids, labels, attention_mask)
    _check_length(causal, input_ids.shape[1])
    head = Head(causal)
    hidden = _read(model, causal, head, input_ids, cache, chunk_size)
    scored = (targets != IGNORED).sum()
    total = head.total_loss(hidden.flatten(0, 1), targets.flatten().to(hidden.device))
    return total / scored.to(total.device)


def _read(
    model: torch.nn.Module, causal: Any, head: Head, ids: Tensor, cache: Cache, chunk_size: int
) -> Tensor:
    """Return the decoder's output for every token.

    The whole model is called, so that wrappers and hooks on it run, but for one token's logits.
    """
    accepted = inspect.signature(causal.forward).parameters
    options: dict[str, Any] = {"use_cache": True, "return_dict": True}
    options["cache" if "cache" in accepted else "past_key_values"] = cache
    if "logits_to_keep" in accepted:
        options["logits_to_keep"] = 1
    outputs: list[Tensor] = []
    hook = causal.get_decoder().register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    try:
        cache.reset()
        for index, chunk in enumerate(ids.split(chunk_size, dim=1)):
            logits = model(input_ids=chunk, **options).logits
            if index == 0:
                _check_first_chunk(causal, outputs, cache, chunk)
                head.verify(outputs[0], logits)
            del logits
    finally:
        hook.remove()
        cache.reset()
    return torch.cat(outputs, dim=1)


def _causal_model(model: Any) -> Any:
    causal = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(causal, "get_output_embeddings") or causal.get_output_embeddings() is None:
        raise UsageError(
            f"chunked_loss takes a causal language model, as AutoModelForCausalLM loads, or a peft "
            f"model around one. {type(model).__name__} has no output embedding."
        )
    return causal


def _check_first_chunk(causal: Any, outputs: list[Tensor], cache: Cache, chunk: Tensor) -> None:
    layers = [layer for layer in cache.layers if isinstance(layer, CacheLayerMixin)]
    lengths = {layer.get_seq_length() for layer in layers}
    if lengths != {chunk.shape[1]} or [out.shape[:2] for out in outputs] != [chunk.shape]:
        raise UsageError(
            f"{type(causal).__name__} did not put the first chunk, and only that, in each layer of "
            "the cache. chunked_loss needs a decoder with key/value attention in every layer, and "
            "no virtual tokens. If gradient checkpointing is on, which leaves out the cache, turn "
            "it off and give the Tape a budget instead."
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
    targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    if not (targets != IGNORED).any():
        raise UsageError(
            "There is no token to predict: a text needs at least two tokens, and a label other "
            "than -100 after the first."
        )
    return targets


def _check_length(causal: Any, length: int) -> None:
    config = causal.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None)
    if limit and length > limit and not getattr(config, "rope_parameters", None):
        raise UsageError(
            f"The text has {length} tokens, and {type(causal).__name__} has a table of only "
            f"{limit} positions. Split the text, or use a model with rotary positions."
        )

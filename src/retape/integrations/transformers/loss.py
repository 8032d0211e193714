"""The next-token loss of a long text, read in chunks through a cache.

The user's model is called once, with the whole text, and the loop over chunks takes the place of
the innermost `forward`. Whatever wraps the model then sees one ordinary step: DDP one forward with
the loss among its outputs, and an attached tape one block.
"""

import inspect
import warnings
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from typing import Any, Literal

import torch
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutput

from retape._core.counts import whole_number
from retape._core.errors import RetapeWarning, UsageError
from retape.integrations.transformers.cache import refuse_left_padding
from retape.integrations.transformers.head import (
    IGNORED,
    Head,
    next_tokens,
    per_label,
    present_autocast,
)
from retape.integrations.transformers.limit import within_peak
from retape.integrations.transformers.model import causal_model, override_forward
from retape.saved.policies.offload import Offload

Tensor = torch.Tensor
_ROWS_PER_LOSS = 1024
"""The head runs as the text is read, or its input and that gradient would grow with the text. Each
run makes a gradient of the size of its weight, so it waits for this many tokens."""
_CHUNKS_PER_CAST = 8
"""Chunks that share autocast's copy of a weight have their gradients summed in half precision."""


def chunked_loss(
    model: torch.nn.Module,
    input_ids: Tensor,
    cache: Cache,
    *,
    chunk_size: int = 128,
    labels: Tensor | None = None,
    attention_mask: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    peak: int | str | None = None,
    spill: Literal["cpu", "disk"] | Offload | None = None,
) -> Tensor:
    """Return the mean next-token cross-entropy of a text that is read in chunks.

    Gradients flow back through `cache` to every chunk. The logits never exist all at once: a plain
    linear head in fp32 or fp64 goes through torch's chunked `linear_cross_entropy`, and for any
    other, blocks of rows are checkpointed. Each call compares one token's logits with the model's
    own, and refuses a model that computes them in another way.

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
        peak: Runs the call under a tape of its own, with `Undo()` for the cache and this
            `Tape(peak=...)`: a size, a share of the device such as "80%", or "auto". Inside a tape
            of yours, leave it out and give that tape the rule and the limit.
        spill: Where that tape may move tensors: "cpu", "disk" or an `Offload`. With it, tensor
            memory does not grow with the text.

    Example:
        ```python
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)
        model = transformers.AutoModelForCausalLM.from_config(config)
        ids = torch.randint(config.vocab_size, (1, 100))

        cache = BoundedCache(config, size=32)
        chunked_loss(model, ids, cache, chunk_size=16, peak="auto").backward()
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
    _check_config(causal, input_ids.shape[1], chunk_size)
    head, probes = Head(causal), list[Tensor]()

    def forward(inner: Callable[..., Any], input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        # peft adds virtual tokens as embeddings, or as a cache of its own.
        if input_ids is None or any(
            kwargs.get(n) is not None for n in ("cache", "past_key_values")
        ):
            raise _not_cached(causal)
        chunks, totals, start = input_ids.split(chunk_size, dim=1), [], 0
        with closing(_read(causal, partial(inner, **kwargs), chunks, cache)) as stretches:
            for hidden, logits in stretches:
                end = start + hidden.shape[1]
                totals.append(head.total_loss(hidden, targets[:, start:end]))
                if (start := end) == input_ids.shape[1]:
                    probes.append(head.probe(hidden))
                    last_logits = logits[:, -1:].detach().clone()
        fields: Any = {"loss": per_label(torch.stack(totals).sum(), targets, num_items_in_batch)}
        return CausalLMOutput(**fields, logits=last_logits)

    restore = override_forward(causal, partial(forward, causal.forward))
    try:
        with within_peak(model, causal, cache, peak, spill):
            out = model(input_ids=input_ids)
    finally:
        restore()
    head.verify(probes[0], out.logits)  # Out here, where hooks on the model have had their say.
    loss: Tensor = out.loss
    return loss


def _read(
    causal: Any, forward: Callable[..., Any], chunks: tuple[Tensor, ...], cache: Cache
) -> Generator[tuple[Tensor, Tensor], None, None]:
    """Yield the decoder's output for a few chunks at a time, with the last one's logits.

    Accelerate turns autocast on inside `forward`. It is kept on between the calls, so that chunks
    share their casts of the weights, and the head runs as it does in the model.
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

    per_loss = -(-_ROWS_PER_LOSS // chunks[0].numel())
    with ExitStack() as stack:
        stack.enter_context(causal.get_decoder().register_forward_hook(keep))
        stack.callback(cache.reset)
        cache.reset()
        for done, chunk in enumerate(chunks, 1):
            logits = forward(input_ids=chunk, **options).logits.detach()
            if done == 1:
                _check_first_chunk(causal, outputs, cache, chunk)
                stack.enter_context(autocasts[0])
            if done % _CHUNKS_PER_CAST == 0:
                torch.clear_autocast_cache()
            if done % per_loss == 0 or done == len(chunks):
                hidden = torch.cat(outputs, dim=1)
                outputs.clear()
                yield hidden, logits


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
        refuse_left_padding(real)
        labels = labels.masked_fill(~real, IGNORED)
    return next_tokens(labels)


def _check_config(causal: Any, length: int, chunk_size: int) -> None:
    """Speak up where the result would not be the model's own loss, even with a cache that fits."""
    config = causal.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None)
    rotary = getattr(config, "rope_parameters", None)
    if limit and length > limit and not rotary:
        raise UsageError(
            f"The text has {length} tokens, and {type(causal).__name__} has a table of only "
            f"{limit} positions. Split the text, or use a model with rotary positions."
        )
    if vars(causal).get("_loss_function", ForCausalLMLoss) is not ForCausalLMLoss:
        warnings.warn(
            "The model was given a loss_function of its own, which chunked_loss does not call. It "
            "returns the plain cross-entropy.",
            RetapeWarning,
            stacklevel=3,
        )
    if getattr(config, "output_router_logits", False):
        warnings.warn(
            "config.output_router_logits asks for the experts' load-balancing loss, which "
            "chunked_loss leaves out. Set it to False, or train with slice_head, which keeps it.",
            RetapeWarning,
            stacklevel=3,
        )
    by_layer_type = [part for part in (rotary or {}).values() if isinstance(part, dict)]
    for settings in by_layer_type or [rotary or {}]:
        kind = settings.get("rope_type", "default")
        starts = {"dynamic": limit, "longrope": settings.get("original_max_position_embeddings")}
        if (start := starts.get(kind)) and length > max(start, chunk_size):
            warnings.warn(
                f"Beyond {start} tokens, {kind!r} rotary scaling depends on the length so far. So "
                "chunks are read as in generation, and the loss differs from that of one call. "
                'For the same loss, use a fixed scaling such as "yarn", or slice_head.',
                RetapeWarning,
                stacklevel=3,
            )

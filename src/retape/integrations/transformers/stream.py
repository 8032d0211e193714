"""`read_chunk`: one step of a language model over a stream."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import Cache

from retape._core.errors import UsageError
from retape.integrations.transformers import probe
from retape.integrations.transformers.cache import empty_like, has_restarted
from retape.integrations.transformers.feeding import (
    CallStyle,
    check_inputs,
    checked_style,
    feeding,
    not_cached,
    probing,
)
from retape.integrations.transformers.gradient_sums import at_least_float32
from retape.integrations.transformers.model import causal_model, internal_call

Tensor = torch.Tensor


def read_chunk(model: torch.nn.Module, input_ids: Tensor, cache: Cache) -> Tensor:
    """Return the logits of the next tokens of a stream, and add those tokens to `cache`.

    It passes the cache as this model and release of transformers expect it, keeps a state-space
    model from overwriting what backward needs, and masks the old tokens of rows that have
    restarted. On first use, and then ever more rarely, the gradients of a short text are compared
    with those of one call of the model, and the model is refused if they differ.

    Args:
        model: A causal language model with gradient checkpointing off, or a wrapper around one.
        input_ids: Tokens, of shape (batch, length).
        cache: A `BoundedCache`, or another cache of transformers.

    Example:
        ```python
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)
        model = transformers.AutoModelForCausalLM.from_config(config)

        cache = BoundedCache(config, size=32)
        for ids in torch.randint(config.vocab_size, (1, 48)).split(16, dim=1):
            logits = read_chunk(model, ids, cache)
        ```
    """
    causal = causal_model(model, "read_chunk")
    check_inputs(causal, input_ids, cache)
    if not input_ids.numel():
        raise UsageError("input_ids is empty. Give at least one token for each row.")
    style = _probe(causal, cache, input_ids)
    with feeding(causal, input_ids, cache, style) as arguments, internal_call(causal):
        logits: Tensor = model(**arguments, return_dict=True).logits
    if logits.shape[:2] != input_ids.shape:
        raise not_cached(causal)
    return logits


def _probe(causal: Any, cache: Cache, ids: Tensor) -> CallStyle:
    restarts = has_restarted(cache)

    def loss_of(logits: Tensor, text: probe.Text) -> Tensor:
        rows = slice(1 if restarts else None)  # The other row goes on with its old text.
        logits = logits[rows].to(at_least_float32(logits.dtype))
        return F.cross_entropy(logits.mT, text.ids[rows].roll(-1, 1))

    def own(text: probe.Text) -> Tensor:
        out = causal.forward(input_ids=text.ids, use_cache=False, return_dict=True)
        return loss_of(out.logits, text)

    def in_chunks(sizes: list[int], style: CallStyle, text: probe.Text) -> Tensor:
        empty: Any = empty_like(cache, size=2 * probe.LENGTH)

        def read(chunk: Tensor) -> Tensor:
            with probing(causal, empty), feeding(causal, chunk, empty, style) as arguments:
                logits: Tensor = causal.forward(**arguments, return_dict=True).logits
            return logits

        if restarts:
            read(text.ids[:, -sizes[0] :])
            empty.reset_rows([True, False])
        logits = torch.cat([read(chunk) for chunk in text.ids.split(sizes, dim=1)], dim=1)
        return loss_of(logits, text)

    use = "read_chunk", restarts
    return checked_style(causal, cache, use, own, in_chunks, sizes=[ids.shape[1]], rows=len(ids))

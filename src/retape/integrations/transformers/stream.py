"""`read_chunk`: one step of a language model over a stream."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import Cache

from retape._core.errors import UsageError
from retape.integrations.transformers import probe
from retape.integrations.transformers.cache import (
    BoundedCache,
    empty_like,
    has_restarted,
    leaves_gaps,
)
from retape.integrations.transformers.feeding import Way, check_cache, feeding, not_cached, probing
from retape.integrations.transformers.model import causal_model
from retape.integrations.transformers.sums import wide
from retape.integrations.transformers.tail import at_work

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
    check_cache(causal, cache)
    check_ids(input_ids)
    if not input_ids.numel():
        raise UsageError("input_ids is empty. Give at least one token for each row.")
    way = _probe(causal, cache, input_ids)
    with feeding(causal, input_ids, cache, way) as arguments, at_work(causal):
        logits: Tensor = model(**arguments, return_dict=True).logits
    if logits.shape[:2] != input_ids.shape:
        raise not_cached(causal)
    return logits


def _probe(causal: Any, cache: Cache, ids: Tensor) -> Way:
    sizes, restarts = probe_sizes([ids.shape[1]]), has_restarted(cache)

    def loss_of(logits: Tensor, text: probe.Text) -> Tensor:
        rows = slice(1 if restarts else None)  # The other row goes on with its old text.
        return F.cross_entropy(logits[rows].to(wide(logits.dtype)).mT, text.ids[rows].roll(-1, 1))

    def own(text: probe.Text) -> Tensor:
        out = causal.forward(input_ids=text.ids, use_cache=False, return_dict=True)
        return loss_of(out.logits, text)

    def in_chunks(way: Way, text: probe.Text) -> Tensor:
        empty: Any = empty_like(cache, size=2 * probe.LENGTH)

        def read(chunk: Tensor) -> Tensor:
            with probing(causal, empty), feeding(causal, chunk, empty, way) as arguments:
                logits: Tensor = causal.forward(**arguments, return_dict=True).logits
            return logits

        if restarts:
            read(text.ids[:, -sizes[0] :])
            empty.reset_rows([True, False])
        logits = torch.cat([read(chunk) for chunk in text.ids.split(sizes, dim=1)], dim=1)
        return loss_of(logits, text)

    def check(trial: probe.Trial) -> Way:
        trial.expect(own)
        return find_way(causal, cache, trial, in_chunks)

    use = "read_chunk", type(cache), leaves_gaps(cache), tuple(sizes), restarts
    way: Way = probe.now_and_then(causal, use, check, False, probe_rows(cache, len(ids)))
    return way


def find_way(
    causal: Any, cache: Cache, trial: probe.Trial, loss: Callable[[Way, probe.Text], Tensor]
) -> Way:
    """Return the first way in which `loss` is right. Raise an error if there is none."""
    objection = trial.objection(functools.partial(loss, Way.PLAIN))
    if objection is None:
        return Way.PLAIN
    for way in (Way.STEPWISE, Way.POSITIONS):
        if trial.objection(functools.partial(loss, way)) is None:
            return way
    if isinstance(objection, UsageError) and type(causal).__name__ in str(objection):
        raise objection
    raise UsageError(
        f"{type(causal).__name__} does not give the same results in chunks, through a "
        f"{type(cache).__name__}, as in one call. Some layer, adapter or hook depends on the whole "
        "text, does not continue from the cache, or takes a token's position from its slot. Train "
        f"it on whole texts, with slice_head. ({type(objection).__name__}: {objection})"
    ) from objection


def probe_sizes(sizes: list[int]) -> list[int]:
    """Return chunks for the probe's text. Models have other code for a single token."""
    if max(sizes) == 1:
        return [1] * probe.LENGTH
    return [5, 4, 2, 1] if 1 in sizes else [5, 4, 3]


def probe_rows(cache: Cache, rows: int) -> int:
    """Return the probe's batch size. A cache of transformers may be tied to the real one."""
    return min(rows, 2) if isinstance(cache, BoundedCache) else rows


def check_ids(ids: Tensor) -> None:
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point():
        found = f"{ids.dtype} {tuple(ids.shape)}" if torch.is_tensor(ids) else type(ids).__name__
        raise UsageError(f"input_ids must be integers of shape (batch, length), not {found}.")

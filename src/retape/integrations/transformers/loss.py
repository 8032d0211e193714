"""The next-token loss of a long text, read in chunks through a cache.

The user's model is called once, with the whole text, and the loop over chunks takes the place of
the innermost `forward`. Whatever wraps the model then sees one ordinary step: DDP one forward with
the loss among its outputs, and an attached tape one block.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

import torch
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutput

from retape._core.counts import whole_number
from retape._core.errors import UsageError
from retape.graph.state import map_cache
from retape.integrations.transformers import probe, router
from retape.integrations.transformers.cache import (
    BoundedCache,
    attention_layers,
    empty_like,
    is_recurrent,
    refuse_left_padding,
)
from retape.integrations.transformers.chunk_log import ChunkLog
from retape.integrations.transformers.feeding import (
    CACHE_NAMES,
    CallStyle,
    check_inputs,
    checked_style,
    not_cached,
)
from retape.integrations.transformers.head_call import loss_in
from retape.integrations.transformers.head_loss import IGNORED, next_tokens, unsupported_loss
from retape.integrations.transformers.model import causal_model, is_sharded, override_forward
from retape.integrations.transformers.peak import PeakTape, in_tape
from retape.integrations.transformers.reader import ChunkReader
from retape.integrations.transformers.replay import Replay
from retape.saved import Offload

Tensor = torch.Tensor
_CHUNKS_IN_ONE_GRAPH = 8
"""A graph and the tape's records of it take host memory, about 1 MiB for each layer and chunk."""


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
    spill: Literal["cpu", "disk", False] | Offload | None = None,
) -> Tensor:
    """Return the model's own loss on a text that is read in chunks.

    Gradients flow back through `cache` to every chunk, and the logits never exist all at once. A
    z-loss, a router's loss and the model's `loss_function` count as usual. On first use, and then
    ever more rarely, the loss and gradients of a short text are compared with those of one call of
    the model, and the model is refused if they differ. So are prompt and prefix tuning, and a text
    that is longer than a table of learned positions. The end of `forward` may run again for each
    block of logits, so keep side effects out of it.

    Half-precision gradients are summed in float32. Under autocast, one graph first sums eight
    chunks at a time in half precision. The gradient of the cache has the cache's precision.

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
        peak: As in `Tape(peak=...)`: a size, a share of the device such as "80%", or "auto". With
            more than eight chunks, backward runs each chunk again, so that memory does not grow
            with the text. A second derivative is then an error, and so is a change to the weights
            or hooks that alters a chunk's result; the modules' modes, numbers and replaced buffers
            are put back. Sharded weights, or another kind of cache, keep one graph. Inside a tape
            of yours, leave this out and give that tape the limit.
        spill: Where tensors may go to meet `peak`: "cpu", "disk" or an `Offload`. By default,
            evicted keys and values go to the host from an accelerator, and to disk from the CPU.
            False forbids all moves, so that memory grows with the evicted tokens.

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
    check_inputs(causal, input_ids, cache)
    labels, mask = _labels(input_ids, labels, attention_mask)
    targets = next_tokens(labels)
    if num_items_in_batch is not None and not isinstance(num_items_in_batch, Tensor):
        whole_number(num_items_in_batch, "num_items_in_batch")
    # One batch of several that are accumulated may well have nothing to predict.
    if input_ids.numel() == 0 or (num_items_in_batch is None and (targets == IGNORED).all()):
        raise UsageError(
            "There is no token to predict: a text needs at least two tokens, and a label other "
            "than -100 after the first."
        )
    _check_length(causal, cache, input_ids.shape[1])
    is_limited = _is_limited(peak, spill)
    sizes = _sizes(input_ids.shape[1], chunk_size, cache)
    is_bounded = isinstance(cache, BoundedCache)
    replays = is_bounded and len(sizes) > _CHUNKS_IN_ONE_GRAPH and not is_sharded(model)
    undo = bool(attention_layers(cache)) and not replays
    tape = PeakTape.of(causal, peak, spill, undo) if is_limited else None
    map_cache(torch.detach, cache)  # `reset` may write in place.
    cache.reset()
    inner, has_run = causal.forward, False

    def forward(input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        nonlocal has_run
        # peft adds virtual tokens as embeddings, or as a cache of its own.
        if input_ids is None or any(kwargs.get(name) is not None for name in CACHE_NAMES):
            raise not_cached(causal)
        # Copies, since backward may read them again.
        ids, targets = input_ids.clone(), next_tokens(kwargs.pop("labels", labels))
        text = ids, targets, None if mask is None else mask.to(ids.device)
        given = {name: value for name, value in kwargs.items() if value is not None}
        call = functools.partial(inner, **given)
        check = functools.partial(_probe, causal, call, cache, sizes, text)
        reader = ChunkReader(causal, call, text, sizes, check(has_extra=False))
        if tape is not None and replays:
            total = Replay(reader, empty_like(cache), tape, ChunkLog(spill, ids.device)).read_all()
        else:
            total = reader.read_all(empty_like(cache))
        if reader.has_extra:  # It may have been turned on since the last probe.
            check(has_extra=True)
        has_run = True
        fields: Any = {"loss": reader.loss(total, num_items_in_batch)}
        return CausalLMOutput(**fields)

    with ExitStack() as stack:
        stack.enter_context(override_forward(causal, forward))
        if tape is not None and not replays:
            stack.enter_context(tape.block(model))
        try:
            loss: Tensor = model(input_ids=input_ids, labels=labels).loss
        except (AttributeError, TypeError) as error:
            if not has_run:
                raise
            raise UsageError(
                f"A hook or wrapper of {type(causal).__name__} failed on its output, which under "
                "chunked_loss has a loss and no logits. It may be computing other logits or "
                "another loss than the model's. Put that code in the model's forward."
            ) from error
    return loss


def _probe(
    causal: Any,
    forward: Callable[..., Any],
    cache: Cache,
    sizes: list[int],
    real_text: tuple[Tensor, Tensor, Tensor | None],
    has_extra: bool,
) -> CallStyle:
    """Refuse a model whose loss in chunks is not its own. Return the style to call it in."""

    def own(text: probe.Text) -> Tensor:
        out = forward(**text.arguments(causal))
        real = torch.ones_like(text.ids) if text.mask is None else text.mask
        if not router.is_usual(causal, out, real):
            raise unsupported_loss(causal)
        return loss_in(out)

    def in_chunks(sizes: list[int], style: CallStyle, text: probe.Text) -> Tensor:
        parts = text.ids, next_tokens(text.labels), text.mask
        reader = ChunkReader(causal, forward, parts, sizes, style, is_probe=True)
        return reader.loss(reader.read_all(empty_like(cache, size=probe.LENGTH)))

    has_router = getattr(causal.config.get_text_config(decoder=True), "output_router_logits", None)
    ids, _, mask = real_text
    use, padded = ("chunked_loss", has_extra, has_router), mask is not None
    return checked_style(
        causal,
        cache,
        use,
        own,
        in_chunks,
        sizes=sizes,
        rows=len(ids),
        padded=padded,
        blames_loss=True,
    )


def _is_limited(peak: Any, spill: Any) -> bool:
    if peak is None and spill is not None and spill is not False:
        raise UsageError('spill= says where to move tensors, so give peak= too, such as "auto".')
    if peak is None or not torch.is_grad_enabled():
        return False
    if in_tape():
        raise UsageError(
            "chunked_loss(peak=...) opens a tape of its own, and one is already active, as under "
            'TapeCallback. Remove that one, or give it Rule(Undo(), tag=["keys", "values"]) and '
            "the limit, and leave out peak= here."
        )
    return True


def _sizes(length: int, chunk_size: int, cache: Cache) -> list[int]:
    sizes = [min(chunk_size, length - start) for start in range(0, length, chunk_size)]
    # The kernels for one token of a recurrent layer are for generation, and may have no gradient.
    if is_recurrent(cache) and len(sizes) > 1 and sizes[-1] == 1 and chunk_size > 2:
        sizes[-2:] = chunk_size - 1, 2
    return sizes


def _labels(
    ids: Tensor, labels: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the labels with padding left out, and the mask if there is any padding."""
    for name, given in (("labels", labels), ("attention_mask", mask)):
        if given is not None and getattr(given, "shape", None) != ids.shape:
            raise UsageError(f"{name} must be a tensor shaped like input_ids, {tuple(ids.shape)}.")
    labels = (ids if labels is None else labels).long()
    if mask is None or mask.all():
        return labels, None
    real = mask.to(labels.device, torch.bool)
    refuse_left_padding(real)
    return labels.masked_fill(~real, IGNORED), real.long()


def _check_length(causal: Any, cache: Cache, length: int) -> None:
    config = causal.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or 0
    has_table = not (getattr(config, "rope_parameters", None) or is_recurrent(cache))
    if has_table and 0 < limit < length:
        raise UsageError(
            f"The text has {length} tokens, and {type(causal).__name__} has a table of only "
            f"{limit} positions. Split the text, or use a model with rotary positions."
        )

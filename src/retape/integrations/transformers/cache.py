"""A key/value cache of bounded size, written so that `Undo()` can run it backwards.

transformers builds the causal mask from two numbers, the count of slots and the position of the
first. Tokens stay in order here and the new chunk comes last, so if the slots are numbered as
though they ended at the newest token, every survivor is visible and the chunk is causal within
itself. Keys carry their true positions, which were applied before they arrived.
"""

import inspect
import itertools
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, DynamicLayer

from retape._core.counts import whole_number
from retape._core.errors import UsageError
from retape._core.tags import tag
from retape.integrations.transformers.eviction import Eviction, KeepRecent
from retape.saved import rebuild
from retape.saved.inverse.reversal import complement

Tensor = torch.Tensor
# These compute a bias or a window from slot numbers, which stop being positions after an eviction.
_POSITIONS_FROM_SLOTS = ("bloom", "mpt", "gpt_neo")


class BoundedCache(Cache):
    """Holds at most `size` tokens in each layer, the chunk being read included.

    A model's `forward` and `generate` accept it. Its buffers are tagged "keys" and "values", with
    the field `layer`. `get_seq_length()` counts evicted tokens too, `reset()` empties the cache,
    and `crop()` is an error. Pad on the right: the model applies a padding mask to slots, so other
    padding is an error once tokens are evicted, except under `KeepRecent(sinks=0)`.

    Args:
        config: `model.config`. ALiBi, encoder-decoder models, and layers with neither full nor
            sliding-window attention are refused.
        size: Tokens in each layer. A longer chunk is an error.
        evict: Picks the tokens that leave a full layer. The default is `KeepRecent()`, and
            sliding-window layers always keep the newest. Any function `evict(keys, values, count)`
            will do. It runs without gradients, and must not write to `keys` or `values`, which are
            (batch, key/value heads, slots, features), oldest token first. It returns the `count`
            slots to free: a slice, or distinct integers in a tensor that broadcasts to (batch,
            heads, count). Checking a tensor waits for the device.

    Example:
        ```python
        def largest_keys(keys, values, count):
            return keys.norm(dim=-1).topk(count).indices


        cache = BoundedCache(transformers.LlamaConfig(), size=1024, evict=largest_keys)
        ```
    """

    def __init__(self, config: PreTrainedConfig, size: int, evict: Eviction | None = None) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise UsageError(f"BoundedCache takes model.config first, not {type(config).__name__}.")
        size = whole_number(size, "size")
        if evict is not None and (not callable(evict) or isinstance(evict, type)):
            raise UsageError(
                f"evict takes KeepRecent(), KeepSmallKeys() or a function of (keys, values, count),"
                f" not {evict!r}."
            )
        evict = KeepRecent() if evict is None else evict
        windows = enumerate(_windows(config))
        super().__init__(layers=[_Layer(index, size, evict, window) for index, window in windows])
        self._trusts_config = bool(getattr(config.get_text_config(decoder=True), "layer_types", 0))

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """A config may carry a `sliding_window` that its model ignores. The mask shows that."""
        if not self._trusts_config and any(self.is_sliding):
            if any(frame.f_code.co_name == "create_causal_mask" for frame in _masking_frames()):
                for layer in self.layers:
                    assert isinstance(layer, _Layer)
                    layer.slide(None)
            self._trusts_config = True
        return super().get_mask_sizes(*args, **kwargs)


class _Layer(DynamicLayer):
    is_croppable = False

    def __init__(self, index: int, size: int, evict: Eviction, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.index, self.size, self._rule, self.seen = index, size, evict, 0
        self.slide(window)

    def slide(self, window: int | None) -> None:
        self.window, self.is_sliding = window, window is not None
        self.evict = KeepRecent(sinks=0) if self.is_sliding else self._rule

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        count = key_states.shape[2]
        survivors = self._survivors(count)
        keys, values = [key_states], [value_states]
        if survivors:
            assert self.keys is not None and self.values is not None
            if self.keys.shape[0] != key_states.shape[0]:
                raise UsageError(
                    f"The cache holds a batch of {self.keys.shape[0]}, and was given one of "
                    f"{key_states.shape[0]}. Call cache.reset() between texts."
                )
            kept = self._kept(self.keys, self.values, survivors)
            keys[:0], values[:0] = _take(self.keys, kept), _take(self.values, kept)
        # Even a lone chunk is copied, as it may be a view of a larger projection.
        self.keys = tag(torch.cat(keys, dim=2), "keys", layer=self.index)
        self.values = tag(torch.cat(values, dim=2), "values", layer=self.index)
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
        self.seen += count
        return self.keys, self.values

    def _survivors(self, count: int) -> int:
        if count > self.size:
            raise UsageError(
                f"A chunk of {count} tokens does not fit in a cache of {self.size}. Feed the text "
                "in shorter chunks, as chunked_loss does, or use a larger cache."
            )
        held = self.keys.shape[2] if self.seen and self.keys is not None else 0
        return min(held, self.size - count, held if self.window is None else self.window - 1)

    def _kept(self, keys: Tensor, values: Tensor, survivors: int) -> Tensor | list[slice]:
        held = keys.shape[2]
        count = held - survivors
        if not count:
            return [slice(None)]
        with torch.no_grad():
            leaving = self.evict(keys, values, count)
        if isinstance(leaving, slice):
            start, stop, step = leaving.indices(held)
            if step == 1 and stop - start == count:
                return [part for part in (slice(0, start), slice(stop, held)) if _length(part)]
            leaving = torch.arange(start, stop, step)
        slots = _checked(leaving, keys, count)
        # Autograd saves the index of every survivor, and those follow from the few that left.
        return rebuild(_others(slots, held), _others, slots, held)

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        # Early 5.x releases pass the positions themselves.
        count = query_length.shape[0] if isinstance(query_length, Tensor) else query_length
        survivors = self._survivors(count)
        if survivors < self.seen and self.evict != KeepRecent(sinks=0):
            _check_padding(_mask_being_built())
        return survivors + count, self.seen - survivors

    def get_seq_length(self) -> int:
        """Return the number of tokens read, from which the model numbers the next ones."""
        return self.seen

    def reset(self) -> None:
        self.keys = self.values = None
        self.seen, self.is_initialized = 0, False

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError(
            "A BoundedCache cannot be rolled back, since the tokens that it evicted are gone. "
            "Use DynamicCache for assisted generation."
        )


def _masking_frames() -> Iterator[FrameType]:
    """Yield the calls of transformers that ask for sizes. They tell a cache nothing else."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 10):
        if frame.f_globals.get("__name__") == "transformers.masking_utils":
            yield frame


def _mask_being_built() -> object:
    return next((frame.f_locals.get("attention_mask") for frame in _masking_frames()), None)


def _check_padding(mask: object) -> None:
    if isinstance(mask, Tensor) and mask.dim() == 2:
        refuse_left_padding(mask.bool())


def refuse_left_padding(real: Tensor) -> None:
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise UsageError(
            "attention_mask has padding before real tokens, which a bounded cache would come to "
            'treat as text. Pad on the right: tokenizer.padding_side = "right". To generate, take '
            "one text at a time."
        )


def _length(part: slice) -> int:
    return int(part.stop - part.start)


def _others(slots: Tensor, held: int) -> Tensor:
    return complement(slots, 2, held).clone(memory_format=torch.contiguous_format)


def _take(buffer: Tensor, kept: Tensor | list[slice]) -> list[Tensor]:
    if isinstance(kept, list):
        return [buffer[:, :, part] for part in kept]
    batch, heads, _, features = buffer.shape
    return [buffer.gather(2, kept[..., None].expand(batch, heads, -1, features))]


def _checked(leaving: object, keys: Tensor, count: int) -> Tensor:
    """Return an eviction's answer in three dimensions."""
    batch, heads, held, _ = keys.shape
    if not isinstance(leaving, Tensor) or leaving.dtype not in (torch.int32, torch.int64):
        found = str(getattr(leaving, "dtype", type(leaving).__name__))
    else:
        slots = leaving[(None,) * (3 - leaving.dim())].to(keys.device)
        if slots.shape not in [(b, h, count) for b in (1, batch) for h in (1, heads)]:
            found = f"shape {tuple(leaving.shape)}"
        else:
            slots = slots.int().sort().values
            if (slots[..., 0] >= 0).all() & (slots[..., -1] < held).all() & slots.diff().all():
                return slots
            found = "a slot that is repeated or out of range"
    raise UsageError(
        f"evict returned {found}. It must return {count} distinct slots from 0 to {held - 1}, as a "
        f"slice or as an integer tensor that broadcasts to {(batch, heads, count)}."
    )


def _windows(config: PreTrainedConfig) -> list[int | None]:
    """Return each layer's sliding window, having refused what a bounded cache would get wrong."""
    name = config.model_type
    if config.is_encoder_decoder:
        raise UsageError(f"BoundedCache is for decoder-only models, and {name} has an encoder.")
    text = config.get_text_config(decoder=True)
    if name in _POSITIONS_FROM_SLOTS or getattr(text, "alibi", False):
        raise UsageError(
            f"{name} takes a token's position from its slot in the cache (ALiBi or local "
            "attention), which is wrong once tokens are evicted. Use a model with rotary or "
            "learned positions."
        )
    window = getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None)
    if not kinds:
        kind = "sliding_attention" if window else "full_attention"
        kinds = [kind] * text.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise UsageError(
            f"BoundedCache supports full and sliding-window attention, and {name} has layers of "
            f"type {', '.join(sorted(others))}."
        )
    kinds = kinds[: len(kinds) - (getattr(text, "num_kv_shared_layers", None) or 0)]
    return [window if kind == "sliding_attention" else None for kind in kinds]

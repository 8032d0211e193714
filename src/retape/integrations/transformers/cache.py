"""A cache of bounded size, written so that `Undo()` can run it backwards.

transformers builds the causal mask from two numbers, the count of slots and the position of the
first. Tokens stay in order here and the new chunk comes last, so if the slots are numbered as
though they ended at the newest token, every survivor is visible and the chunk is causal within
itself. Keys carry their true positions, which were applied before they arrived.

When a row restarts, its slots become *stale*. They are masked like padding on the left, and are
the first to be evicted, so the row holds the same tokens as it would in a cache of its own.
"""

import copy
import inspect
import itertools
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from transformers import PreTrainedConfig, cache_utils
from transformers.cache_utils import Cache, DynamicCache

from retape._core.counts import whole_number
from retape._core.errors import UsageError
from retape.graph.state import cache_tensors, map_cache, reset_rows, row_mask
from retape.integrations.transformers.eviction import Eviction, KeepRecent
from retape.integrations.transformers.layer import Layer

Tensor = torch.Tensor
# These compute a bias or a window from slot numbers, which stop being positions after an eviction.
_POSITIONS_FROM_SLOTS = ("bloom", "mpt", "gpt_neo")
_ATTENTION = {"full_attention": False, "sliding_attention": True}
_HYBRID = {"hybrid": False, "hybrid_sliding": True}
_NO_ATTENTION = ("linear_attention", "conv", "moe", "mlp")
# Early 5.x releases have no such layer, and give each state-space model a cache of its own.
_Recurrent: Any = getattr(cache_utils, "LinearAttentionLayer", type("Missing", (), {}))
_RWKV_INITIAL = (0.0, 0.0, 0.0, 0.0, -1e30)


class BoundedCache(Cache):
    """Holds at most `size` tokens in each attention layer, the chunk being read included.

    State-space and linear-attention layers keep their state, whose size is fixed anyway. All but
    RWKV need a transformers with `cache_utils.LinearAttentionLayer`, which 5.0 lacks.

    A model's `forward` and `generate` accept it. Its buffers are tagged "keys" and "values", with
    the field `layer`. `get_seq_length()` counts evicted tokens too, `reset()` empties the cache,
    and `crop()` is an error. Pad on the right: the model applies a padding mask to slots, so other
    padding is an error once tokens are evicted, except under `KeepRecent(sinks=0)`.

    Args:
        config: `model.config`. ALiBi, encoder-decoder models, and attention that is neither full
            nor over a sliding window are refused.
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
        super().__init__(layers=_layers(config, size, evict))
        self._is_rwkv = config.model_type == "rwkv"
        self._rwkv_state: list[Tensor] = []
        self._trusts_config = bool(getattr(config.get_text_config(decoder=True), "layer_types", 0))
        self._is_masked = False  # Whether the model is being told which slots are stale.

    def reset(self) -> None:
        # transformers would zero a recurrent state in place, and so keep its history.
        self._rwkv_state = []
        for layer in self.layers:
            if isinstance(layer, _Recurrent):
                _Recurrent.__init__(layer, number_of_states=layer.number_of_states)
            if isinstance(layer, Layer):
                Layer.reset(layer)

    def reset_rows(self, rows: Any) -> None:
        """Restart the rows of the batch for which `rows` is true, as `Window.reset` does.

        From then on the model has to be called through `read_chunk`, which masks their old tokens.
        """
        mask = row_mask(rows)
        sizes = {len(tensor) for tensor in cache_tensors(self) if tensor.dim()}
        if sizes - {len(mask)}:
            raise UsageError(
                f"The cache holds a batch of {max(sizes)}, and `rows` has {len(mask)}."
            )
        if not mask.any():
            return
        if mask.all():
            return self.reset()
        pairs = zip(self._rwkv_state, _RWKV_INITIAL, strict=False)
        self._rwkv_state = [reset_rows(state, mask, start, 0) for state, start in pairs]
        map_cache(lambda x: reset_rows(x, mask, 0, 0) if x.dim() else x, self.layers)
        layers = [layer for layer in attention_layers(self) if layer.seen]
        for layer in layers:
            layer.restart(mask.tolist())
        # The mask is as long as the count of tokens, which must not grow with an endless stream.
        spare = min((min(*layer.starts, layer.seen - layer.held) for layer in layers), default=0)
        for layer in layers:
            layer.renumber(spare)

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self._is_masked and has_restarted(self):
            raise UsageError(
                "Some rows of this cache have restarted, and the model would attend to their old "
                "slots. Call it through retape.integrations.transformers.read_chunk."
            )
        return super().update(*args, **kwargs)

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """A config may carry a `sliding_window` that its model ignores. The mask shows that."""
        if not self._trusts_config and any(self.is_sliding):
            if any(frame.f_code.co_name == "create_causal_mask" for frame in _masking_frames()):
                for layer in attention_layers(self):
                    layer.slide(None)
            self._trusts_config = True
        sizes: tuple[int, int] = super().get_mask_sizes(*args, **kwargs)
        if sizes[1] and leaves_gaps(self) and not self._is_masked:
            mask = next((frame.f_locals.get("attention_mask") for frame in _masking_frames()), None)
            if isinstance(mask, Tensor) and mask.dim() == 2:
                refuse_left_padding(mask.bool())
        return sizes


class _Hybrid(_Recurrent, Layer):  # type: ignore[misc]
    """A layer with both attention and a recurrent state."""

    is_compileable = is_croppable = False
    get_seq_length = Layer.get_seq_length
    crop = Layer.crop

    def __init__(self, states: int, *args: Any) -> None:
        Layer.__init__(self, *args)
        _Recurrent.__init__(self, number_of_states=states)

    def reorder_cache(self, beam_idx: Any) -> None:
        Layer.reorder_cache(self, beam_idx)
        _Recurrent.reorder_cache(self, beam_idx)


def attention_layers(cache: Cache) -> list[Layer]:
    return [layer for layer in cache.layers if isinstance(layer, Layer)]


def is_recurrent(cache: Cache) -> bool:
    """Tell whether the model writes over some of the state in `cache`."""
    layers = cache.layers
    return getattr(cache, "_is_rwkv", False) or any(isinstance(x, _Recurrent) for x in layers)


def leaves_gaps(cache: Cache) -> bool:
    """Tell whether `cache` may come to hold tokens that were not next to each other."""
    return any(layer.evict != KeepRecent(sinks=0) for layer in attention_layers(cache))


def has_restarted(cache: Cache) -> bool:
    return any(layer.starts for layer in attention_layers(cache))


def empty_like(cache: Cache, size: int | None = None) -> Cache:
    """Return an empty cache of the same kind. If it is bounded, it may get another `size`."""
    twin = copy_of(cache)
    if not isinstance(twin, BoundedCache):
        map_cache(lambda tensor: tensor.detach().clone(), twin)  # `reset` may write in place.
    twin.reset()
    for layer in attention_layers(twin):
        layer.size = size or layer.size
    return twin


def copy_of(cache: Cache) -> Cache:
    """Return a copy of `cache` that shares its tensors, and its rules for eviction."""
    rules = [rule for layer in attention_layers(cache) for rule in (layer.rule, layer.evict)]
    return copy.deepcopy(cache, {id(shared): shared for shared in (*cache_tensors(cache), *rules)})


def rwkv_state(cache: BoundedCache, config: Any, rows: int, like: Tensor) -> list[Tensor]:
    """Return the state for RWKV to write to. It takes a list of tensors, and no cache."""
    if not cache._rwkv_state:
        shape = rows, config.hidden_size, config.num_hidden_layers
        dtypes = [like.dtype] * 2 + [torch.promote_types(like.dtype, torch.float32)] * 3
        pairs = zip(_RWKV_INITIAL, dtypes, strict=True)
        cache._rwkv_state = [like.new_full(shape, value, dtype=dtype) for value, dtype in pairs]
    return cache._rwkv_state


def _masking_frames() -> Iterator[FrameType]:
    """Yield the calls of transformers that ask for sizes. They tell a cache nothing else."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 10):
        if frame.f_globals.get("__name__") == "transformers.masking_utils":
            yield frame


def refuse_left_padding(real: Tensor) -> None:
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise UsageError(
            "attention_mask has padding before real tokens, which a bounded cache would come to "
            'treat as text. Pad on the right: tokenizer.padding_side = "right". To generate, take '
            "one text at a time."
        )


def _layers(config: PreTrainedConfig, size: int, evict: Eviction) -> list[Any]:
    """Return the layers of a cache, having refused what a bounded one would get wrong."""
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
    if name == "rwkv":
        return []
    window = getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None)
    if not kinds:
        kind = "sliding_attention" if window else "full_attention"
        kinds = [kind] * getattr(text, "num_hidden_layers", 0)
    kinds = kinds[: len(kinds) - (getattr(text, "num_kv_shared_layers", None) or 0)]
    known = {*_ATTENTION}
    if hasattr(cache_utils, "LinearAttentionLayer"):
        known |= {*_HYBRID, *_NO_ATTENTION}
    if not kinds or not known.issuperset(kinds):
        others = ", ".join(sorted(set(kinds) - known)) or "unknown"
        raise UsageError(
            f"{name} has layers of type {others}, which BoundedCache does not support with this "
            "release of transformers. Use DynamicCache(config=config), which is not bounded."
        )
    stock: Any = None if _ATTENTION.keys() >= set(kinds) else DynamicCache(config=config).layers
    layers: list[Any] = []
    for index, kind in enumerate(kinds):
        settings = index, size, evict, window if (_ATTENTION | _HYBRID).get(kind) else None
        if kind in _HYBRID:
            layers.append(_Hybrid(stock[index].number_of_states, *settings))
        else:
            layers.append(Layer(*settings) if kind in _ATTENTION else stock[index])
    return layers

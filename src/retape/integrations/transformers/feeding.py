"""What a model needs in order to read one chunk through a cache, with gradients."""

import enum
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache, CacheLayerMixin

from retape._core.errors import RetapeError, UsageError
from retape._torch import aliases, edges
from retape.graph.isolation import Patch
from retape.graph.push_checks import ignores_state
from retape.graph.state import cache_tensors, map_cache, recurrent_states
from retape.integrations.transformers import probe
from retape.integrations.transformers.cache import (
    BoundedCache,
    attention_layers,
    has_restarted,
    is_recurrent,
    leaves_gaps,
    rwkv_state,
)
from retape.integrations.transformers.head_loss import unsupported_loss

Tensor = torch.Tensor
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_REVERSED_AT = 5
"""The tokens of a probe's first chunk. None of them is padding."""


class CallStyle(enum.Enum):
    """How to call a model so that it continues from its cache. A probe finds out which."""

    PLAIN = enum.auto()
    STEPWISE = enum.auto()
    """Mamba's scan over several tokens starts from zero. Asked for the state after each token, it
    goes on from the cached one."""
    POSITIONS = enum.auto()
    """Bamba numbers each chunk from zero, unless it is given positions."""


def check_inputs(causal: Any, ids: object, cache: object) -> None:
    """Refuse tokens or a cache of the wrong kind, and a model that would leave the cache out."""
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point():
        found = f"{ids.dtype} {tuple(ids.shape)}" if torch.is_tensor(ids) else type(ids).__name__
        raise UsageError(f"input_ids must be integers of shape (batch, length), not {found}.")
    if not isinstance(cache, Cache):
        raise UsageError(f"cache takes BoundedCache(model.config, size), not {cache!r}.")
    for module in causal.modules() if torch.is_grad_enabled() else ():
        if module.training and vars(module).get("gradient_checkpointing"):
            raise UsageError(
                f"{type(causal).__name__} has gradient checkpointing on, which leaves out the "
                "cache. Turn it off, and use peak= or a Tape instead."
            )


@contextmanager
def feeding(causal: Any, ids: Tensor, cache: Cache, style: CallStyle) -> Iterator[dict[str, Any]]:
    """Yield the arguments for the model's call in this block, and check that it used the cache."""
    arguments: dict[str, Any] = {"input_ids": ids, "use_cache": True}
    if causal.config.model_type == "rwkv" and isinstance(cache, BoundedCache):
        like = causal.get_input_embeddings().weight
        arguments["state"] = rwkv_state(cache, causal.config, len(ids), like)
    else:
        arguments[_cache_name(causal)] = cache
    before, count = max(_lengths(cache), default=0), ids.shape[1]
    settings = vars(cache)
    with ExitStack() as stack:
        if style is CallStyle.POSITIONS:
            positions = torch.arange(before, before + count, device=ids.device)
            arguments["position_ids"] = positions.expand_as(ids)
        if has_restarted(cache):
            arguments |= _row_arguments(cache, ids)
            stack.enter_context(Patch(settings, "_is_masked", True))
        if style is CallStyle.STEPWISE and recurrent_states(cache):
            stack.enter_context(Patch(settings, "get_recurrent_states_to_keep", lambda *_: count))
        if is_recurrent(cache) and torch.is_grad_enabled():
            _copy_state_on_read(cache, stack)
        yield arguments
    is_empty = not any(tensor.dim() for tensor in cache_tensors(cache))
    if is_empty or _lengths(cache) - {0, before + count}:
        raise not_cached(causal)


def not_cached(causal: Any) -> UsageError:
    return UsageError(
        f"{type(causal).__name__} did not put the chunk, and only that, in each layer of the "
        "cache. Reading in chunks needs a causal decoder that takes a transformers Cache, with no "
        "virtual tokens and no layers that are dropped at random."
    )


@contextmanager
def probing(causal: Any, cache: Cache) -> Iterator[None]:
    """Test, around one chunk of a probe, what a comparison of results could miss.

    The slots are put out of order, as evictions will do. And a call that ignores a recurrent state
    is refused, since in half precision rounding may hide that.
    """
    for layer in attention_layers(cache) if leaves_gaps(cache) else ():
        if layer.seen == _REVERSED_AT and not layer.is_sliding and not layer.starts:
            layer.reverse()
    map_cache(torch.clone, cache)  # So that no state is found only in the history of another.
    recurrent, old = edges.nodes_of(recurrent_states(cache)), edges.nodes_of(cache_tensors(cache))
    yield
    if ignores_state(recurrent, old, edges.nodes_of(cache_tensors(cache))):
        raise RetapeError(f"{type(causal).__name__} did not continue from its recurrent state.")


def checked_style(
    causal: Any,
    cache: Cache,
    use: object,
    own: probe.Loss,
    in_chunks: Callable[[list[int], CallStyle, probe.Text], Tensor],
    *,
    sizes: list[int],
    rows: int,
    padded: bool = False,
    blames_loss: bool = False,
) -> CallStyle:
    """Return the first style in which the loss `in_chunks` is the model's `own`, or raise.

    `sizes` and `rows` describe the real chunks. With `blames_loss`, a model that differs even in
    a single chunk is refused for its loss.
    """
    # Models have other code for a single token.
    if max(sizes) == 1:
        sizes = [1] * probe.LENGTH
    else:
        sizes = [_REVERSED_AT, 4, 2, 1] if 1 in sizes else [_REVERSED_AT, 4, 3]
    if isinstance(cache, BoundedCache):  # Another cache may be tied to the real batch size.
        rows = min(rows, 2)

    def find(reference: probe.Reference) -> CallStyle:
        mismatches = []
        for style in CallStyle:
            mismatches.append(reference.mismatch(partial(in_chunks, sizes, style)))
            if mismatches[-1] is None:
                return style
        if blames_loss:
            mismatch = reference.mismatch(partial(in_chunks, [probe.LENGTH], CallStyle.PLAIN))
            if isinstance(mismatch, ArithmeticError):
                raise unsupported_loss(causal) from mismatch
        mismatch = mismatches[0]
        if isinstance(mismatch, UsageError) and type(causal).__name__ in str(mismatch):
            raise mismatch
        raise UsageError(
            f"{type(causal).__name__} does not give the same results in chunks, through a "
            f"{type(cache).__name__}, as in one call. Some layer, adapter or hook depends on the "
            "whole text, does not continue from the cache, or takes a token's position from its "
            "slot. Train it on whole texts, with slice_head. "
            f"({type(mismatch).__name__}: {mismatch})"
        ) from mismatch

    use = use, type(cache), leaves_gaps(cache), tuple(sizes)
    style: CallStyle = probe.checked(causal, use, own, find, padded, rows)
    return style


def _cache_name(causal: Any) -> str:
    for kind in type(causal).__mro__:  # A subclass may pass on **kwargs.
        accepted = inspect.signature(getattr(kind, "forward", lambda: None)).parameters
        for name in CACHE_NAMES:
            if name in accepted:
                return name
    raise not_cached(causal)


def _lengths(cache: Cache) -> set[int]:
    return {int(x.get_seq_length()) for x in cache.layers if isinstance(x, CacheLayerMixin)}


def _row_arguments(cache: Cache, ids: Tensor) -> dict[str, Tensor]:
    layer = next(layer for layer in attention_layers(cache) if layer.starts)
    starts = torch.tensor(layer.starts, device=ids.device)[:, None]
    positions = torch.arange(layer.seen + ids.shape[1], device=ids.device) - starts
    return {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, layer.seen :]}


def _copy_state_on_read(cache: Cache, stack: ExitStack) -> None:
    """Keep autograd from saving a recurrent state itself, which the model goes on to write over."""
    if hasattr(cache, "get_recurrent_state"):  # The mode does not see what a fused kernel saves.
        get = cache.get_recurrent_state

        def get_copy(*args: Any, **kwargs: Any) -> Tensor | None:
            state = get(*args, **kwargs)
            return None if state is None else state.clone()

        stack.enter_context(Patch(vars(cache), "get_recurrent_state", get_copy))
    stack.enter_context(_CopyOnRead(recurrent_states(cache) or getattr(cache, "_rwkv_state", [])))


class _CopyOnRead(TorchFunctionMode):
    """Gives the operators that save a state a copy of it. A clone of a state is a state too."""

    _SAVING = frozenset(["mul", "__mul__", "__rmul__", "maximum", "matmul", "__matmul__"])

    def __init__(self, states: list[Tensor]) -> None:
        super().__init__()
        self._states = {aliases.memory_key(state): state for state in states}
        self._states.pop(None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        if name in self._SAVING:
            args = [arg.clone() if self._is_state(arg) else arg for arg in args]
        result = func(*args, **kwargs or {})
        if name == "clone" and args and self._is_state(args[0]):
            self._states[aliases.memory_key(result)] = result  # Held, so the key is not reused.
        return result

    def _is_state(self, value: object) -> bool:
        return isinstance(value, Tensor) and aliases.memory_key(value) in self._states

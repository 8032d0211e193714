"""What a model needs in order to read one chunk through a cache, with gradients."""

import enum
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache, CacheLayerMixin

from retape._core.errors import RetapeError, UsageError
from retape._torch import aliases
from retape.graph import routes
from retape.graph.state import map_tensors, recurrent_states, tensors_of
from retape.integrations.transformers.cache import (
    BoundedCache,
    attention_layers,
    has_restarted,
    is_recurrent,
    leaves_gaps,
    rwkv_state,
)

Tensor = torch.Tensor
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_REVERSED_AT = 5
"""The tokens of a probe's first chunk. None of them is padding."""


class Way(enum.Enum):
    """How to call a model so that it continues from its cache. A probe finds out which."""

    PLAIN = enum.auto()
    POSITIONS = enum.auto()
    """Bamba numbers each chunk from zero, unless it is given positions."""
    STEPWISE = enum.auto()
    """Mamba's scan over several tokens starts from zero. Asked for the state after each token, it
    goes on from the cached one."""


def check_cache(causal: Any, cache: object) -> None:
    """Refuse a cache that is none, or that the model would leave out."""
    if not isinstance(cache, Cache):
        raise UsageError(f"cache takes BoundedCache(model.config, size), not {cache!r}.")
    for module in causal.modules() if torch.is_grad_enabled() else ():
        if module.training and vars(module).get("gradient_checkpointing"):
            raise UsageError(
                f"{type(causal).__name__} has gradient checkpointing on, which leaves out the "
                "cache. Turn it off, and use peak= or a Tape instead."
            )


@contextmanager
def feeding(causal: Any, ids: Tensor, cache: Cache, way: Way) -> Iterator[dict[str, Any]]:
    """Yield the arguments for the model's call in this block, and check that it used the cache."""
    arguments: dict[str, Any] = {"input_ids": ids, "use_cache": True}
    if causal.config.model_type == "rwkv" and isinstance(cache, BoundedCache):
        like = causal.get_input_embeddings().weight
        arguments["state"] = rwkv_state(cache, causal.config, len(ids), like)
    else:
        arguments[_cache_name(causal)] = cache
    before = max(_lengths(cache), default=0)
    with ExitStack() as stack:
        if way is Way.POSITIONS:
            positions = torch.arange(before, before + ids.shape[1], device=ids.device)
            arguments["position_ids"] = positions.expand_as(ids)
        if has_restarted(cache):
            arguments |= _row_arguments(cache, ids)
            stack.enter_context(_set(cache, "_is_masked", True))
        if way is Way.STEPWISE and recurrent_states(cache):
            stack.enter_context(
                _set(cache, "get_recurrent_states_to_keep", lambda *_: ids.shape[1])
            )
        if is_recurrent(cache) and torch.is_grad_enabled():
            stack.enter_context(_copying_on_read(cache))
        yield arguments
    is_empty = not any(tensor.dim() for tensor in tensors_of(cache))
    if is_empty or _lengths(cache) - {0, before + ids.shape[1]}:
        raise not_cached(causal)


def not_cached(causal: Any) -> UsageError:
    return UsageError(
        f"{type(causal).__name__} did not put the chunk, and only that, in each layer of the "
        "cache. Reading in chunks needs a causal decoder that takes a transformers Cache, with no "
        "virtual tokens and no layers that are dropped at random."
    )


@contextmanager
def probing(causal: Any, cache: Cache) -> Iterator[None]:
    """Put to the test, around one chunk of a probe, what a comparison alone could miss.

    The slots are put out of order, as evictions will do. And a call that ignores a recurrent state
    is refused, since in half precision rounding may hide that.
    """
    for layer in attention_layers(cache) if leaves_gaps(cache) else ():
        if layer.seen == _REVERSED_AT and not layer.is_sliding and not layer.starts:
            layer.reverse()
    map_tensors(torch.clone, cache)  # So that no state is found only in the history of another.
    recurrent, old = routes.nodes_of(recurrent_states(cache)), routes.nodes_of(tensors_of(cache))
    yield
    if recurrent and routes.ignores_state(recurrent, old, routes.nodes_of(tensors_of(cache))):
        raise RetapeError(f"{type(causal).__name__} did not continue from its recurrent state.")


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


@contextmanager
def _set(cache: Cache, name: str, value: Any) -> Iterator[None]:
    held = vars(cache)
    previous = {name: held[name]} if name in held else {}
    held[name] = value
    try:
        yield
    finally:
        del held[name]
        held.update(previous)


@contextmanager
def _copying_on_read(cache: Cache) -> Iterator[None]:
    """Keep autograd from saving a recurrent state itself, which the model goes on to write over."""
    with ExitStack() as stack:
        states = recurrent_states(cache) or getattr(cache, "_rwkv_state", [])
        mode = _CopyOnRead(states)
        if hasattr(cache, "get_recurrent_state"):
            # The mode does not see what a fused kernel saves.
            get = cache.get_recurrent_state

            def get_copy(*args: Any, **kwargs: Any) -> Tensor | None:
                state = get(*args, **kwargs)
                return None if state is None else state.clone()

            stack.enter_context(_set(cache, "get_recurrent_state", get_copy))
        stack.enter_context(mode)
        yield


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

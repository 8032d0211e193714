"""The keys and values of one attention layer of a `BoundedCache`."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from retape._core.errors import UsageError
from retape._core.tags import tag
from retape.integrations.transformers.eviction import Eviction, KeepRecent
from retape.saved import rebuild

Tensor = torch.Tensor
Evicted = tuple[Tensor, Tensor, Tensor]
"""The slots that an update has freed, and the keys and values that they held."""


class Layer(DynamicLayer):
    is_croppable = False

    def __init__(self, index: int, size: int, evict: Eviction, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.index, self.size, self.rule, self.seen = index, size, evict, 0
        self.starts: list[int] = []  # Where each row's text began, once some row has restarted.
        self.on_eviction: Any = None  # If set, it is called with the index and each `Evicted`.
        self.slide(window)

    def slide(self, window: int | None) -> None:
        self.window, self.is_sliding = window, window is not None
        self.evict = KeepRecent(sinks=0) if self.is_sliding else self.rule

    @property
    def held(self) -> int:
        return self.keys.shape[2] if self.seen and self.keys is not None else 0

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        count = key_states.shape[2]
        survivors = self._survivors(count)
        keys, values = [key_states], [value_states]
        if self.held:
            assert self.keys is not None and self.values is not None
            if self.keys.shape[0] != key_states.shape[0]:
                raise UsageError(
                    f"The cache holds a batch of {self.keys.shape[0]}, and was given one of "
                    f"{key_states.shape[0]}. Call cache.reset() between texts."
                )
            kept = self._kept(self.keys, self.values, self.held - survivors)
            keys[:0], values[:0] = _take(self.keys, kept), _take(self.values, kept)
        # Even a lone chunk is copied, as it may be a view of a larger projection.
        self.keys = tag(torch.cat(keys, dim=2), "keys", layer=self.index)
        self.values = tag(torch.cat(values, dim=2), "values", layer=self.index)
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
        self.seen += count
        return self.keys, self.values

    def undo(self, count: int, evicted: Evicted | None) -> None:
        """Take back an update of `count` tokens. The result has no history."""
        assert self.keys is not None and self.values is not None
        keys, values = self.keys.detach()[:, :, :-count], self.values.detach()[:, :, :-count]
        if evicted is not None:
            slots, old_keys, old_values = evicted
            keys, values = _merge(keys, old_keys, slots), _merge(values, old_values, slots)
        self.keys, self.values, self.seen = keys, values, self.seen - count

    def reverse(self) -> None:
        assert self.keys is not None and self.values is not None
        self.keys, self.values = self.keys.flip(2), self.values.flip(2)

    def restart(self, rows: list[bool]) -> None:
        pairs = zip(rows, self.starts or [0] * len(rows), strict=True)
        self.starts = [self.seen if restarts else start for restarts, start in pairs]

    def renumber(self, dropped: int) -> None:
        """Count tokens as if the first `dropped` had never been read."""
        self.seen -= dropped
        self.starts = [start - dropped for start in self.starts]

    def _survivors(self, count: int) -> int:
        if count > self.size:
            raise UsageError(
                f"A chunk of {count} tokens does not fit in a cache of {self.size}. Feed the text "
                "in shorter chunks, as chunked_loss does, or use a larger cache."
            )
        reach = self.held if self.window is None else self.window - 1
        return min(self.held, self.size - count, reach)

    def _kept(self, keys: Tensor, values: Tensor, count: int) -> Tensor | list[slice]:
        """Return the slots that stay when `count` tokens leave."""
        if not count:
            return [slice(None)]
        held = keys.shape[2]
        with torch.no_grad():
            leaving = self._leaving(keys, values, count)
            if self.on_eviction is not None:
                slots = _as_slots(leaving, keys, count)
                gone = _take(keys, slots)[0], _take(values, slots)[0]
                self.on_eviction(self.index, (slots, *gone))
        if isinstance(leaving, slice):
            start, stop, step = leaving.indices(held)
            if step == 1 and stop - start == count:
                parts = slice(0, start), slice(stop, held)
                return [part for part in parts if part.stop > part.start]
        slots = _as_slots(leaving, keys, count)
        # Autograd saves the index of every survivor, and those follow from the few that left.
        return rebuild(_others(slots, held), _others, slots, held)

    def _leaving(self, keys: Tensor, values: Tensor, count: int) -> Tensor | slice:
        held = keys.shape[2]
        stale = [max(held - (self.seen - start), 0) for start in self.starts]
        if count == held:
            return slice(0, held)
        if not any(stale):
            return self.evict(keys, values, count)
        rows = []
        for row, old in enumerate(stale):
            parts = [torch.arange(min(old, count), device=keys.device)]
            if old < count:
                own = keys[row : row + 1, :, old:], values[row : row + 1, :, old:]
                parts.append(old + _as_slots(self.evict(*own, count - old), own[0], count - old))
            rows.append(torch.cat([part.expand(1, keys.shape[1], -1) for part in parts], dim=2))
        return torch.cat(rows)

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        # Early 5.x releases pass the positions themselves.
        count = query_length.shape[0] if isinstance(query_length, Tensor) else query_length
        survivors = self._survivors(count)
        return survivors + count, self.seen - survivors

    def get_seq_length(self) -> int:
        """Return the number of tokens read, from which the model numbers the next ones."""
        return self.seen

    def reset(self) -> None:
        self.keys = self.values = None
        self.seen, self.starts, self.is_initialized = 0, [], False

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError(
            "A BoundedCache cannot be rolled back, since the tokens that it evicted are gone. "
            "Use DynamicCache for assisted generation."
        )


def _others(slots: Tensor, held: int) -> Tensor:
    """Return in order the slots below `held` that are not among `slots`."""
    taken = slots.new_zeros((*slots.shape[:2], held), dtype=torch.uint8)
    order = taken.scatter_(2, slots.long(), 1).argsort(dim=2, stable=True)
    return order[:, :, : held - slots.shape[2]].clone(memory_format=torch.contiguous_format)


def _index(slots: Tensor, buffer: Tensor) -> Tensor:
    batch, heads, _, features = buffer.shape
    return slots.long()[..., None].expand(batch, heads, -1, features)


def _take(buffer: Tensor, kept: Tensor | list[slice]) -> list[Tensor]:
    if isinstance(kept, list):
        return [buffer[:, :, part] for part in kept]
    return [buffer.gather(2, _index(kept, buffer))]


def _merge(kept: Tensor, gone: Tensor, slots: Tensor) -> Tensor:
    """Return the buffer in which `gone` had `slots`, and `kept` the others."""
    slots, tokens = slots.to(kept.device), torch.cat([kept, gone.to(kept.device)], dim=2)
    places = torch.cat([_others(slots, tokens.shape[2]), slots], dim=2)
    return torch.empty_like(tokens).scatter_(2, _index(places, tokens), tokens)


def _as_slots(leaving: object, keys: Tensor, count: int) -> Tensor:
    """Check an eviction's answer, and return it in three dimensions."""
    batch, heads, held, _ = keys.shape
    if isinstance(leaving, slice):
        leaving = torch.tensor(range(held)[leaving], dtype=torch.int32)
    if not isinstance(leaving, Tensor) or leaving.dtype not in (torch.int32, torch.int64):
        found = str(getattr(leaving, "dtype", type(leaving).__name__))
    else:
        slots = leaving[(None,) * (3 - leaving.dim())]
        if slots.shape not in [(b, h, count) for b in (1, batch) for h in (1, heads)]:
            found = f"shape {tuple(leaving.shape)}"
        else:
            slots = slots.int().sort().values
            if (slots[..., 0] >= 0).all() & (slots[..., -1] < held).all() & slots.diff().all():
                return slots.to(keys.device)
            found = "a slot that is repeated or out of range"
    raise UsageError(
        f"evict returned {found}. It must return {count} distinct slots from 0 to {held - 1}, as a "
        f"slice or as an integer tensor that broadcasts to {(batch, heads, count)}."
    )

"""Which tokens leave a full cache."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from retape._core.counts import whole_number
from retape._core.errors import UsageError

Eviction = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor | slice]
"""`evict(keys, values, count)` returns the `count` slots to free. See `BoundedCache`."""


@dataclass(frozen=True)
class KeepRecent:
    """Keep the first `sinks` tokens, on which models park spare attention, and the newest.

    Args:
        sinks: How many tokens at the start of the text are never evicted.

    Example:
        ```python
        cache = BoundedCache(transformers.LlamaConfig(), size=1024, evict=KeepRecent(sinks=8))
        ```
    """

    sinks: int = 4

    def __post_init__(self) -> None:
        whole_number(self.sinks, "sinks", least=0)

    def __call__(self, keys: torch.Tensor, values: torch.Tensor, count: int) -> slice:
        _check_room(self, self.sinks, keys.shape[2] - count)
        return slice(self.sinks, self.sinks + count)


@dataclass(frozen=True)
class KeepSmallKeys:
    """In each head, keep the keys of least norm, besides the first `sinks` and last `recent`.

    Args:
        sinks: How many tokens at the start of the text are never evicted.
        recent: How many of the newest tokens are never evicted, besides the chunk being read.

    Example:
        ```python
        cache = BoundedCache(transformers.LlamaConfig(), size=1024, evict=KeepSmallKeys(recent=256))
        ```
    """

    sinks: int = 4
    recent: int = 0

    def __post_init__(self) -> None:
        whole_number(self.sinks, "sinks", least=0)
        whole_number(self.recent, "recent", least=0)

    def __call__(self, keys: torch.Tensor, values: torch.Tensor, count: int) -> torch.Tensor:
        held = keys.shape[2]
        _check_room(self, self.sinks + self.recent, held - count)
        candidates = keys[:, :, self.sinks : held - self.recent]
        norms: torch.Tensor = torch.linalg.vector_norm(candidates.float(), dim=-1)
        return norms.topk(count, sorted=False).indices + self.sinks


def _check_room(policy: object, protected: int, room: int) -> None:
    if protected > room:
        raise UsageError(
            f"{policy!r} never evicts {protected} tokens, but the cache has room for only {room} "
            "beside the new chunk. Use a larger cache or shorter chunks."
        )

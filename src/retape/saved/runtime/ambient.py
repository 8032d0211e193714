"""The state around a call of somebody else's code, which a replay has to put back."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch

from retape._torch.interrupts import Steps, finally_, scope
from retape.saved.runtime.draws import Draws, Saved, rewound, state_of


class Ambient:
    """Made just before the call."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._generators: dict[torch.device, Saved] = {d: state_of(d) for d in devices}
        kinds = {device.type for device in devices if torch.is_autocast_enabled(device.type)}
        self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        self._default_dtype = torch.get_default_dtype()

    def finish(self, draws: Draws) -> None:
        """Called just after it. Only the generators that it drew from are of any further use."""
        self._generators = {
            device: draws.shorten(device, state)
            for device, state in self._generators.items()
            if isinstance(state, torch.Tensor) and not torch.equal(state, state_of(device))
        }

    @scope
    def restored(self) -> Steps:
        """Autocast is set directly, since Ctrl-C can unbalance the nesting of `torch.autocast`."""
        before = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in self._autocast
        }
        caches, dtype = torch.is_autocast_cache_enabled(), torch.get_default_dtype()
        wanted = {kind: (True, narrow) for kind, narrow in self._autocast.items()}
        with finally_(lambda: _apply(before, caches, dtype)):
            _apply(wanted, caches and not wanted, self._default_dtype)
            with rewound(self._generators) if self._generators else nullcontext():
                yield


def _apply(autocast: dict[str, tuple[bool, torch.dtype]], caches: bool, dtype: torch.dtype) -> None:
    for kind, (enabled, narrow) in autocast.items():
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, narrow)
    torch.set_autocast_cache_enabled(caches)
    if torch.get_default_dtype() != dtype:
        torch.set_default_dtype(dtype)

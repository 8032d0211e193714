"""The state around a call of somebody else's code, which a replay has to put back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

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

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._generators:
                stack.enter_context(rewound(self._generators))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            if (current := torch.get_default_dtype()) != self._default_dtype:
                stack.callback(torch.set_default_dtype, current)
                torch.set_default_dtype(self._default_dtype)
            yield

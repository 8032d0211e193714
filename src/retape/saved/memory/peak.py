"""`peak=`: the limit of each device in each step, and what may go in order to meet it.

The engine's limiters measure, and ask for room before it is needed.
"""

from dataclasses import dataclass

import torch

from retape.saved.memory import meters
from retape.saved.memory.eviction import Evictor
from retape.saved.store import Limiter, Model, Store, engine

_MOST_PASSES = 2


@dataclass
class DeviceLimit:
    device: torch.device
    limiter: Limiter
    meter: meters.Meter
    limit: int = 0
    ceiling: int = 0
    """The limit, less a margin for what cannot be foreseen."""
    coming: int = 0
    """The gradients that backward has yet to make."""
    most: int = 0
    """The highest of the earlier steps."""


class PeakLimit:
    def __init__(self, store: Store, evictor: Evictor, peak: meters.Peak) -> None:
        self._store, self._evictor, self._peak = store, evictor, peak
        self._devices: dict[torch.device, DeviceLimit] = {}
        self._model: Model | None = None
        store.expect_peak()

    def fullest(self) -> DeviceLimit | None:
        """Return the device that came nearest to its limit."""
        limits = self._devices.values()
        return max(limits, key=lambda found: found.limiter.highest - found.limit, default=None)

    def begin_block(self, model: Model | None) -> None:
        self._model = model
        weights = [] if model is None else engine().unusual_weights(model)
        device = meters.device_of(weights)
        if device.type == "cpu" and not self._devices:
            meters.check_host_peak(self._peak, has_model=model is not None)
        if device not in self._devices and not (device.type == "cpu" and self._devices):
            self._add(device)
        for limit in self._devices.values():
            self._begin_step(limit, weights)

    def add_device(self, device: torch.device) -> None:
        """Limit one more accelerator, from the middle of a step on."""
        self._begin_step(self._add(device), [])

    def _add(self, device: torch.device) -> DeviceLimit:
        meter = meters.meter_of(device)
        self._devices.pop(torch.device("cpu"), None)
        self._devices[device] = DeviceLimit(device, self._store.add_limiter(device), meter)
        return self._devices[device]

    def _begin_step(self, found: DeviceLimit, unusual: list[torch.Tensor]) -> None:
        limiter = found.limiter
        others = meters.plain_lasting_tensors(unusual) if found.device.type == "cpu" else []
        found.most = max(found.most, limiter.highest)
        found.coming = limiter.begin_step(self._model, others)
        level = limiter.level()
        found.limit = meters.limit_for(self._peak, found.meter, level, found.most)
        found.ceiling = found.limit - int(found.meter.margin * max(found.limit - level, 0))
        room = max(found.limit - level - found.coming, 1)
        self._evictor.fit_window(meters.round_down(room, significant_bits=1))
        self.set_ceilings()

    def set_ceilings(self) -> None:
        """What comes back from slower memory is not announced to a limiter."""
        for found in self._devices.values():
            ceiling = min(found.ceiling, found.meter.safe_level())
            found.limiter.set_ceiling(ceiling - self._evictor.transfer_room())

    def free(self, device: torch.device, nbytes: int) -> bool:
        found, store = self._devices[device], self._store
        if self._evictor.free(device, nbytes, found.coming):
            return True
        # A second replay is worth it only while the peak holds, and backward is not thrashing.
        holds = store.node is not None and found.limiter.highest <= found.limit
        again = holds and store.replays < _MOST_PASSES * store.forward_ops
        return again and self._evictor.free(device, nbytes, 0, again=True)

    def ran_out(self, device: torch.device, nbytes: int) -> None:
        """Stay below the level at which an allocation has failed."""
        if device in self._devices:
            found = self._devices[device]
            found.meter.ran_out(found.limiter.level(), nbytes)
            self.set_ceilings()

    def trim_heap(self, coming: int) -> None:
        for found in self._devices.values():
            found.meter.trim(max(found.most, found.limiter.highest), coming)

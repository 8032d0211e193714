"""`peak=`: the limit of each device in each step, and what may go in order to meet it.

The engine's limiters measure, and ask for room before it is needed. A step lasts from a block to
the end of an optimizer's step.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch

from retape._core.errors import RetapeWarning
from retape.saved.memory import far, meters
from retape.saved.memory.eviction import Evictor
from retape.saved.policies.offload import Offload
from retape.saved.store import Limiter, Model, Store, engine

T = TypeVar("T")
_MOST_PASSES = 2
_LEAST_AFTER_FAILURE = 2**20
_ROOMS_PER_UNRECORDED = 8
_COPIES_IN_A_STEP = 5
"""Of the trained weights: the gradients, two moments, and two temporaries of the optimizer's."""


class _Latest(threading.local):
    limit: "weakref.ref[PeakLimit] | None" = None
    """That of this thread's latest block, whose step an optimizer ends."""
    tight_model: "weakref.ref[torch.nn.Module] | None" = None
    """Its model, if that step is yet to come, and may not fit without help."""


_latest = _Latest()


def end_earlier_step() -> None:
    """A tape without a peak has taken over this thread."""
    _latest.limit = None


def _updates(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> bool:
    """Whether the optimizer has a weight of `model`. Without a model, any optimizer may."""
    stepped = {weight for group in optimizer.param_groups for weight in group["params"]}
    return model is None or not stepped.isdisjoint(model.parameters())


def warn_if_tape_is_gone(optimizer: torch.optim.Optimizer) -> None:
    """Call this before an optimizer's step."""
    model = None if _latest.tight_model is None else _latest.tight_model()
    _latest.tight_model = None
    if model is None or _latest.limit is None or _latest.limit() is not None:
        return
    if _updates(optimizer, model):
        warnings.warn(
            "The tape was deleted before the optimizer's step, so its peak does not hold there. "
            "Make one Tape before the loop, and use it in every step.",
            RetapeWarning,
            stacklevel=5,
        )


@dataclass
class DeviceLimit:
    device: torch.device
    limiter: Limiter
    meter: meters.Meter
    moves: bool = False
    limit: int = 0
    ceiling: int = 0
    """The limit, less a margin for what cannot be foreseen."""
    trained: int = 0
    coming: int = 0
    """The bytes of the trained weights, and of the gradients that backward has yet to make."""
    most: int = 0
    """The highest of the earlier steps."""
    earlier_traffic: tuple[int, int, int] = 0, 0, 0

    def safe_ceiling(self) -> int:
        """Return the ceiling, or less if allocations have failed below it."""
        return min(self.ceiling, self.meter.safe_level())

    def traffic(self) -> list[int]:
        """Return the bytes that this step has moved out, moved back and prefetched."""
        totals = engine().traffic(self.device)
        return [now - before for now, before in zip(totals, self.earlier_traffic, strict=True)]


class PeakLimit:
    def __init__(self, store: Store, evictor: Evictor, peak: meters.Peak, may_move: bool) -> None:
        self._store, self._evictor, self._peak, self._may_move = store, evictor, peak, may_move
        self._devices: dict[torch.device, DeviceLimit] = {}
        self._model: Model | None = None
        self._stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        """The optimizers that have stepped since the latest block."""
        self._has_optimizer = self._has_stepped = self._is_training = False
        self._module: Callable[[], torch.nn.Module | None] = lambda: None
        store.expect_peak()

    def fullest(self) -> DeviceLimit | None:
        """Return the device that came nearest to its limit."""
        limits = self._devices.values()
        return max(limits, key=lambda found: found.limiter.highest - found.limit, default=None)

    def begin_block(self, module: torch.nn.Module | None, model: Model | None) -> None:
        self._model, _latest.limit = model, weakref.ref(self)
        weights = [] if model is None else engine().unusual_weights(model)
        device = meters.device_of(weights)
        if device.type == "cpu" and not self._devices:
            meters.check_host_peak(self._peak, has_model=model is not None)
        if device not in self._devices and not (device.type == "cpu" and self._devices):
            self._add(device)
        is_new_step = self._has_stepped or not self._has_optimizer
        self._stepped.clear()
        self._has_stepped, self._is_training = False, torch.is_grad_enabled()
        self._module = (lambda: None) if module is None else weakref.ref(module)
        for found in self._devices.values():
            self._begin(found, weights, is_new_step)
        is_tight = any(
            found.limiter.level() + _COPIES_IN_A_STEP * found.trained > found.ceiling
            for found in self._devices.values()
        )
        _latest.tight_model = weakref.ref(module) if is_tight and module is not None else None

    def add_device(self, device: torch.device) -> None:
        """Limit one more accelerator, from the middle of a step on."""
        self._begin(self._add(device), [], True)

    def _add(self, device: torch.device) -> DeviceLimit:
        meter = meters.meter_of(device)
        self._devices.pop(torch.device("cpu"), None)
        self._devices[device] = DeviceLimit(device, self._store.add_limiter(device), meter)
        if device.type != "cpu" and self._may_move and far.can_use(device):
            far.keep_exported_addresses()
            weakref.finalize(self, engine().drop_copies, device).atexit = False
        return self._devices[device]

    def _begin(self, found: DeviceLimit, unusual: list[torch.Tensor], is_new_step: bool) -> None:
        limiter = found.limiter
        found.most = max(found.most, limiter.highest)
        if is_new_step:
            found.earlier_traffic = engine().traffic(found.device)
        others = meters.plain_lasting_tensors(unusual)
        found.trained, found.coming = limiter.begin_block(self._model, others, is_new_step)
        level = limiter.level()
        found.limit = meters.limit_for(self._peak, found.meter, level, found.most)
        found.ceiling = found.limit - found.meter.margin(found.limit, level)
        room = max(found.limit - level - found.coming, 1)
        self._evictor.fit_window(meters.round_down(room, significant_bits=1))
        self._choose_how_to_move(found)
        self.set_ceilings()
        limiter.start_measuring()

    def _choose_how_to_move(self, found: DeviceLimit) -> None:
        """Where far memory cannot serve, saved tensors can still be copied away and freed."""
        on_cpu = found.device.type == "cpu"
        found.moves = self._may_move and far.can_use(found.device)
        found.limiter.set_moves(found.moves)
        if found.moves:
            self._evictor.leave_to_far_memory("disk" if on_cpu else "cpu")
        elif self._may_move:
            self._evictor.spill_by_default(Offload("disk" if on_cpu else "cpu"))

    def set_ceilings(self) -> None:
        """What an `Offload` brings back is not announced to a limiter."""
        for found in self._devices.values():
            found.limiter.set_ceiling(found.safe_ceiling() - self._evictor.transfer_room())

    def needs_every_call(self) -> bool:
        """Whether to watch the operators after the block. On the CPU, only moves need that."""
        return any(map(_needs_every_call, self._devices.values()))

    def never_evicted(self) -> int:
        """Return the bytes of saves that need no recipes, since the last step had ample room.

        Should this one be far larger, they can still move.
        """
        found = self._devices.values()
        if not all(limit.moves and 0 < 2 * limit.most < limit.ceiling for limit in found):
            return 0
        return min(limit.ceiling - limit.most for limit in found) // _ROOMS_PER_UNRECORDED

    def limiters_for(self, tensors: Iterable[torch.Tensor]) -> list[Limiter]:
        devices = {tensor.device for tensor in tensors} & self._devices.keys()
        return [self._devices[d].limiter for d in devices if _needs_every_call(self._devices[d])]

    def is_ample(self, device: torch.device, nbytes: int) -> bool:
        """Whether `nbytes` more, and the gradients to come, fit with nothing evicted."""
        found = self._devices.get(device)
        if found is None:
            return True
        return found.limiter.level() + found.coming + nbytes <= found.safe_ceiling()

    def before_step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Return whether this optimizer ends the step that the latest block began."""
        is_latest = _latest.limit is not None and _latest.limit() is self
        if optimizer in self._stepped or not is_latest:
            return False
        # The first after a forward pass may hold copies of the weights. Any other optimizer that
        # has none of the model's belongs to another job.
        is_expected = self._is_training and not self._has_stepped
        if not (is_expected or _updates(optimizer, self._module())):
            return False
        self._stepped.add(optimizer)
        self._has_optimizer = self._has_stepped = True
        if self.needs_every_call():
            with self._store.locked():
                lasting = meters.tensors_of(optimizer)
                for found in self._devices.values():
                    found.limiter.add_lasting(lasting)
                self._store.start_watching()
        return True

    def measure(self) -> None:
        for found in self._devices.values():
            found.limiter.measure()

    def free(self, device: torch.device, nbytes: int, only_if_cheap: bool) -> bool:
        found, store = self._devices[device], self._store
        if self._evictor.free(device, nbytes, found.coming, only_if_cheap=only_if_cheap):
            return True
        # A second replay is worth it only while the peak holds, and backward is not thrashing.
        holds = store.node is not None and found.limiter.highest <= found.limit
        again = holds and not only_if_cheap and store.replays < _MOST_PASSES * store.forward_ops
        return again and self._evictor.free(device, nbytes, 0, again=True)

    def with_room(self, work: Callable[[], T]) -> T:
        """Run some of the tape's own work, and again after moves if a device is full."""
        nbytes = _LEAST_AFTER_FAILURE
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                moved = [found.limiter.move_out(nbytes) for found in self._devices.values()]
                if not any(moved):
                    raise
            nbytes *= 2

    def ran_out(self, device: torch.device, nbytes: int) -> None:
        """Stay below the level at which an allocation has failed."""
        if device in self._devices:
            found = self._devices[device]
            found.meter.ran_out(found.limiter.level(), nbytes)
            self.set_ceilings()

    def trim_heap(self, coming: int) -> None:
        for found in self._devices.values():
            found.meter.trim(max(found.most, found.limiter.highest), coming)


def _needs_every_call(found: DeviceLimit) -> bool:
    if found.device.type != "cpu":
        return True
    limiter = found.limiter
    bound = 2 * limiter.highest + _COPIES_IN_A_STEP * found.trained
    return found.moves and limiter.has_large and (limiter.has_moved or bound > found.ceiling)

"""How much tensor memory a device holds now, and how much more it could."""

import gc
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from retape._core import pytree
from retape._core.errors import UsageError
from retape._torch.call_stack import weights_of
from retape._torch.storage import inner_tensors
from retape.saved.runtime.engine import Counter
from retape.saved.runtime.peak import process

_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_searched = False
_FREE_SHARE = 0.9
"""Of what is free, "auto" leaves the rest for fragmentation and other processes."""
_FREE_SHARE_OF_HOST = 0.75
"""The process may grow by up to a third more than its tensors do."""


def note_optimizer(optimizer: torch.optim.Optimizer) -> None:
    _optimizers.add(optimizer)


def _known_optimizers() -> list[torch.optim.Optimizer]:
    """Return those that have stepped. Those that did so before any tape take one search."""
    global _searched
    if not _searched:
        _searched = True
        kind = torch.optim.Optimizer
        _optimizers.update(item for item in gc.get_objects() if issubclass(type(item), kind))
    return list(_optimizers)


def _lasting_tensors(weights: list[torch.Tensor]) -> dict[str, list[torch.Tensor]]:
    gradients = [
        grad for w in weights if w.requires_grad and w.is_leaf and (grad := w.grad) is not None
    ]
    states = [list(getattr(optimizer, "state", {}).values()) for optimizer in _known_optimizers()]
    return {"weights": weights, "gradients": gradients, "optimizer state": pytree.tensors(states)}


def lasting_bytes(
    model: torch.nn.Module | list[torch.Tensor], device: torch.device
) -> dict[str, int]:
    """Return what outlives a step, by kind, for a model or its weights."""
    weights = model if isinstance(model, list) else weights_of(model)
    return _add_up(_lasting_tensors(weights), device, lambda address: False)


def _add_up(
    tensors: dict[str, list[torch.Tensor]], device: torch.device, skip: Callable[[int], bool]
) -> dict[str, int]:
    totals, seen = dict.fromkeys(tensors, 0), set()
    for kind, group in tensors.items():
        for tensor in group:
            for part in () if torch.nn.parameter.is_lazy(tensor) else inner_tensors(tensor):
                storage = part.untyped_storage()
                if part.device == device and (address := storage.data_ptr()) not in seen:
                    seen.add(address)
                    totals[kind] += 0 if skip(address) else storage.nbytes()
    return totals


class Meter(Protocol):
    margin: float
    """The share of the room to leave unused, for what this meter may miss."""

    def begin(self, held: int) -> Counter:
        """Start a step, in which the tape already holds `held` bytes."""

    def uncounted(self, weights: list[torch.Tensor]) -> int:
        """Return the bytes that outlive a step, and that the counter does not see."""

    def total(self) -> int: ...

    def reachable(self, level: int, most: int) -> int:
        """Return the `level` now plus what could safely be added. Steps have taken up to `most`."""

    def tidy(self, most: int, coming: int) -> None:
        """Called after every few tens of megabytes, before a call that will take `coming` bytes."""


class HostMeter:
    """Counts what outlives a step by looking at it, and all else through the allocator."""

    def __init__(self, native: Any) -> None:
        self._new_counter = process.HeapCounter if native is None else native.HostCounter
        self.margin = 0.1 if native is None else 0.01
        self._heap = process.Heap()
        self._counter: Any = None
        self._counted: object = None
        self._lasting = 0

    def begin(self, held: int) -> Counter:
        if self._counter is None or not held:
            self._counter, self._counted = self._new_counter(), None
        counter: Counter = self._counter
        return counter

    def uncounted(self, weights: list[torch.Tensor]) -> int:
        tensors = _lasting_tensors(weights)
        same = [(id(tensor), tensor.dtype) for group in tensors.values() for tensor in group]
        if same != self._counted:
            self._counted = same
            self._lasting = sum(
                _add_up(tensors, torch.device("cpu"), self._counter.counts).values()
            )
        self._heap.start(self._lasting)
        return self._lasting

    def total(self) -> int:
        return process.total_memory()

    def reachable(self, level: int, most: int) -> int:
        free = process.free_memory() + min(self._heap.idle(level), max(most - level, 0))
        return level + int(_FREE_SHARE_OF_HOST * free)

    def tidy(self, most: int, coming: int) -> None:
        self._heap.tidy(most, coming)


class DeviceCounter:
    """Asks an accelerator's allocator, without resetting the statistics that others read."""

    sees_peaks = True

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._level = self._peak = self._allocated = 0

    def read(self) -> tuple[int, int]:
        stats = self._module.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
        level, peak, allocated = stats["current"], stats["peak"], stats["allocated"]
        # Unless it set a record, the most since the last call is known only by two upper bounds.
        high = peak if peak > self._peak else min(peak, self._level + allocated - self._allocated)
        self._level, self._peak, self._allocated = level, peak, allocated
        return level, max(high, level)


class DeviceMeter:
    margin = 0.02

    def __init__(self, device: torch.device, native: Any) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        if not hasattr(self._module, "mem_get_info"):
            raise UsageError(f"torch cannot measure memory on {device.type}. Use budget=.")
        self._counter: Counter = (DeviceCounter if native is None else native.DeviceCounter)(device)

    def begin(self, held: int) -> Counter:
        return self._counter

    def uncounted(self, weights: list[torch.Tensor]) -> int:
        return 0

    def total(self) -> int:
        return int(self._module.mem_get_info(self._device)[1])

    def reachable(self, level: int, most: int) -> int:
        free, total = self._module.mem_get_info(self._device)
        share = getattr(self._module, "get_per_process_memory_fraction", lambda _: 1.0)
        usable = min(free + self._module.memory_reserved(self._device), total * share(self._device))
        return int(level + _FREE_SHARE * (usable - level))

    def tidy(self, most: int, coming: int) -> None:
        pass


def meter_of(device: torch.device, native: Any) -> Meter:
    return HostMeter(native) if device.type == "cpu" else DeviceMeter(device, native)


def device_of(weights: list[torch.Tensor]) -> torch.device:
    """Return the device that a peak is about: the model's, or else the current accelerator."""
    if found := next((w.device for w in weights if not (w.is_cpu or w.is_meta)), None):
        return found
    accelerator = None if weights else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())

"""How much tensor memory a device holds now, and how much more it could."""

import gc
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from retape._core import pytree
from retape._torch.call_stack import weights_of
from retape._torch.storage import inner_tensors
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


def _lasting_tensors(model: torch.nn.Module | None) -> dict[str, list[torch.Tensor]]:
    weights = [] if model is None else weights_of(model)
    gradients = [
        grad for w in weights if w.requires_grad and w.is_leaf and (grad := w.grad) is not None
    ]
    states = [list(getattr(optimizer, "state", {}).values()) for optimizer in _known_optimizers()]
    return {"weights": weights, "gradients": gradients, "optimizer state": pytree.tensors(states)}


def lasting_bytes(model: torch.nn.Module | None, device: torch.device) -> dict[str, int]:
    """Return what outlives a step, by kind."""
    return _add_up(_lasting_tensors(model), device, lambda address: False)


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

    def begin(self, model: torch.nn.Module | None, held: int) -> None:
        """Start a step, in which the tape already holds `held` bytes."""

    def recount(self, model: torch.nn.Module | None) -> None:
        """Gradients or optimizer state may have come or gone."""

    def read(self) -> tuple[int, int]:
        """Return the bytes now, and the most since the last call."""

    def total(self) -> int: ...

    def reachable(self) -> int:
        """Return the bytes now, plus what could safely be added."""

    def tidy(self) -> None:
        """Called after every few tens of megabytes of allocations."""


class HostMeter:
    """Counts what outlives a step by looking at it, and all else through the allocator."""

    def __init__(self, native: Any) -> None:
        self._new_counter = process.HeapCounter if native is None else native.Meter
        self.margin = 0.1 if native is None else 0.01
        self._heap = process.Heap()
        self._counter: Any = None
        self._counted: object = None
        self._lasting = self._most = 0

    def begin(self, model: torch.nn.Module | None, held: int) -> None:
        if self._counter is None or not held:
            self._counter, self._counted = self._new_counter(), None
        self.recount(model)

    def recount(self, model: torch.nn.Module | None) -> None:
        tensors = _lasting_tensors(model)
        same = [(id(tensor), tensor.dtype) for group in tensors.values() for tensor in group]
        if same != self._counted:
            self._counted = same
            self._lasting = sum(
                _add_up(tensors, torch.device("cpu"), self._counter.counts).values()
            )
        self._heap.start(self._lasting)

    def read(self) -> tuple[int, int]:
        level, high = self._counter.read()
        if high + self._lasting > self._most:
            self._most = high + self._lasting
        return level + self._lasting, high + self._lasting

    def total(self) -> int:
        return process.total_memory()

    def reachable(self) -> int:
        level = self.read()[0]
        free = process.free_memory() + min(self._heap.idle(level), max(self._most - level, 0))
        return level + int(_FREE_SHARE_OF_HOST * free)

    def tidy(self) -> None:
        self._heap.tidy(self._most)


class DeviceMeter:
    """Asks an accelerator's allocator, without resetting the statistics that others read."""

    margin = 0.02

    def __init__(self, device: torch.device, native: Any) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._ask = self._ask_torch if native is None else native.device_memory
        self._level = self._peak = self._allocated = 0

    def _ask_torch(self, device: torch.device) -> tuple[int, ...]:
        stats = self._module.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
        return stats["current"], stats["peak"], stats["allocated"]

    def begin(self, model: torch.nn.Module | None, held: int) -> None:
        self.read()

    def recount(self, model: torch.nn.Module | None) -> None:
        pass

    def read(self) -> tuple[int, int]:
        level, peak, allocated = self._ask(self._device)
        # Unless it set a record, the most since the last call is known only by two upper bounds.
        high = peak if peak > self._peak else min(peak, self._level + allocated - self._allocated)
        self._level, self._peak, self._allocated = level, peak, allocated
        return level, max(high, level)

    def total(self) -> int:
        return int(self._module.mem_get_info(self._device)[1])

    def reachable(self) -> int:
        free, total = self._module.mem_get_info(self._device)
        share = getattr(self._module, "get_per_process_memory_fraction", lambda _: 1.0)
        usable = min(free + self._module.memory_reserved(self._device), total * share(self._device))
        level = self._ask(self._device)[0]
        return int(level + _FREE_SHARE * (usable - level))

    def tidy(self) -> None:
        pass


def device_of(model: torch.nn.Module | None) -> torch.device:
    """Return the device that a peak is about: the model's, or else the current accelerator."""
    devices = {} if model is None else {tensor.device: None for tensor in weights_of(model)}
    if found := next((device for device in devices if device.type not in ("cpu", "meta")), None):
        return found
    accelerator = None if devices else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())

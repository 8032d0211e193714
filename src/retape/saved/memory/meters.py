"""What outlives a step, and how much tensor memory a device could hold."""

import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Protocol

import torch

from retape._core import pytree
from retape._core.errors import UsageError
from retape._torch.call_stack import weights_of
from retape._torch.storage import inner_tensors
from retape.saved import process

Peak = int | float | str
"""Bytes, a share of the device, or "auto"."""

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


def _state_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    for state in list(getattr(optimizer, "state", {}).values()):
        for item in state.values() if isinstance(state, dict) else (state,):
            yield from (item,) if type(item) is torch.Tensor else _plain(pytree.tensors(item))


def _optimizer_state() -> list[torch.Tensor]:
    return [tensor for optimizer in _known_optimizers() for tensor in _state_of(optimizer)]


def tensors_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return the plain tensors inside its weights and its state."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return [*_plain(weights), *_state_of(optimizer)]


def _plain(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    made = (tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
    return [part for tensor in made for part in inner_tensors(tensor)]


def _gradients(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    trained = (weight for weight in weights if weight.requires_grad and weight.is_leaf)
    return [weight.grad for weight in trained if weight.grad is not None]


def plain_lasting_tensors(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the plain tensors inside `weights`, their gradients and the optimizers' state."""
    return [*_plain([*weights, *_gradients(weights)]), *_optimizer_state()]


def lasting_storages(
    model: torch.nn.Module | None, device: torch.device
) -> dict[str, list[torch.UntypedStorage]]:
    """Return what outlives a step, by kind. A shared storage comes once."""
    weights = [] if model is None else weights_of(model)
    kinds = {
        "weights": _plain(weights),
        "gradients": _plain(_gradients(weights)),
        "optimizer state": _optimizer_state(),
    }
    found: dict[str, list[torch.UntypedStorage]] = {}
    seen: set[torch.UntypedStorage] = set()
    for kind, tensors in kinds.items():
        storages = {tensor.untyped_storage() for tensor in tensors if tensor.device == device}
        found[kind] = list(storages - seen)
        seen |= storages
    return found


def lasting_bytes(model: torch.nn.Module | None, device: torch.device) -> dict[str, int]:
    found = lasting_storages(model, device)
    return {kind: sum(storage.nbytes() for storage in found[kind]) for kind in found}


class Meter(Protocol):
    def margin(self, limit: int, level: int) -> int:
        """Return how much of `limit` to leave unused, for what a limiter may miss."""

    def start(self, level: int) -> None:
        """Called when a step begins, with tensors of `level` bytes."""

    def total(self) -> int: ...

    def reachable(self, level: int, most: int) -> int:
        """Return the `level` now plus what could safely be added. Steps have taken up to `most`."""

    def ran_out(self, level: int, nbytes: int) -> None:
        """Learn that about `nbytes` could not be allocated on top of `level`."""

    def safe_level(self) -> int:
        """Return the level below which allocations are not expected to fail."""

    def trim(self, most: int, coming: int) -> None:
        """Called after every few tens of megabytes, before `coming` bytes are allocated."""


class HostMeter:
    def __init__(self) -> None:
        self._heap = process.Heap()

    def margin(self, limit: int, level: int) -> int:
        return max(limit - level, limit // 4) // 100

    def start(self, level: int) -> None:
        self._heap.start(level)

    def total(self) -> int:
        return process.total_memory()

    def reachable(self, level: int, most: int) -> int:
        free = process.free_memory() + min(self._heap.idle(level), max(most - level, 0))
        return level + int(_FREE_SHARE_OF_HOST * free)

    def ran_out(self, level: int, nbytes: int) -> None:
        """A failure costs little here, and its allocation is simply made again."""

    def safe_level(self) -> int:
        return sys.maxsize

    def trim(self, most: int, coming: int) -> None:
        self._heap.trim(most, coming)


class DeviceMeter:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._wasted = 0
        """What the allocator had reserved and could not use, at the worst of its failures."""
        try:
            self._usable = self._measure_usable()
        except (RuntimeError, AttributeError) as error:
            raise UsageError(
                f"torch cannot measure memory on {device.type} ({error}). Use budget=."
            ) from error

    def _measure_usable(self) -> int:
        free, total = torch.accelerator.get_memory_info(self._device)
        module = torch.get_device_module(self._device)
        share = getattr(module, "get_per_process_memory_fraction", lambda _: 1.0)(self._device)
        return int(min(free + torch.accelerator.memory_reserved(self._device), total * share))

    def margin(self, limit: int, level: int) -> int:
        return max(limit - level, limit // 4) // 50

    def start(self, level: int) -> None:
        self._usable = self._measure_usable()

    def total(self) -> int:
        return int(torch.accelerator.get_memory_info(self._device)[1])

    def reachable(self, level: int, most: int) -> int:
        return int(level + _FREE_SHARE * (self._usable - level))

    def ran_out(self, level: int, nbytes: int) -> None:
        self._usable = self._measure_usable()  # another process may have taken some
        self._wasted = max(self._wasted, self._usable - level)

    def safe_level(self) -> int:
        return self._usable - self._wasted

    def trim(self, most: int, coming: int) -> None:
        pass


def meter_of(device: torch.device) -> Meter:
    return HostMeter() if device.type == "cpu" else DeviceMeter(device)


def limit_for(peak: Peak, meter: Meter, level: int, most: int) -> int:
    """Begin a step with `level` bytes in use, and return what `peak` comes to."""
    meter.start(level)
    if peak == "auto":
        return round_down(meter.reachable(level, most), significant_bits=7)
    return peak if type(peak) is int else int(float(peak) * meter.total())


def round_down(number: int, significant_bits: int) -> int:
    """Limits are rounded so that the plan of one step serves the next."""
    shift = max(number.bit_length() - significant_bits, 0)
    return number >> shift << shift


def check_host_peak(peak: Peak, has_model: bool) -> None:
    if not has_model and peak != "auto":
        raise UsageError(
            "On the CPU no allocator knows what the weights take, so peak= needs the "
            "model: Tape(peak=..., model=model)."
        )


def device_of(weights: list[torch.Tensor]) -> torch.device:
    """Return the device that a peak is about: the model's, or else the current accelerator."""
    for weight in weights:
        if not (weight.is_cpu or weight.is_meta):
            return weight.device
    accelerator = None if weights else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())

"""One training step, and its peak memory as the allocator saw it."""

import functools
import gc
import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from retape._core.errors import UsageError
from retape._torch.memory_events import cpu_peak
from retape.saved.backends import has_engine
from retape.saved.memory.meters import lasting_bytes, lasting_storages, plain_lasting_tensors
from retape.saved.store import engine


@dataclass(frozen=True)
class Workload:
    """A model in training mode, and a function that runs one batch through it."""

    name: str
    batch: str
    model: torch.nn.Module
    loss: Callable[[], torch.Tensor]
    device: torch.device
    update: Callable[[], None] = lambda: None
    """Clips the gradients, and steps an optimizer."""

    @functools.cached_property
    def _buffers(self) -> list[tuple[torch.nn.Module, str, torch.Tensor, torch.Tensor]]:
        """Copies made once, so that they are no part of a measured step."""
        if any(map(torch.nn.parameter.is_lazy, self.model.buffers())):
            self.loss()
        return [
            (module, name, buffer, buffer.clone())
            for module in self.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def step(self, context: AbstractContextManager[Any] | None = None) -> None:
        """Take a step, with the same random numbers and buffers every time.

        The gradients exist beforehand, as they do under accumulation.
        """
        self.model.zero_grad(set_to_none=False)
        buffers = self._buffers
        _seed_everything()
        try:
            with context or nullcontext():
                loss = self.loss()
            if not loss.requires_grad:
                raise UsageError(f"The loss of {self.name} depends on no trainable parameter.")
            loss.backward()
            self.update()
        finally:
            with torch.no_grad():
                for module, name, buffer, before in buffers:
                    if getattr(module, name) is not buffer:
                        setattr(module, name, buffer)
                    if buffer.layout == torch.strided and 0 not in buffer.stride():
                        buffer.copy_(before)

    def gradients(self) -> list[torch.Tensor]:
        """Return the gradients as bytes, so that equal means bit for bit, nan included."""
        found = (p.grad.to_dense() for p in self.model.parameters() if p.grad is not None)
        return [grad.contiguous().view(-1).view(torch.uint8) for grad in found]

    def has_gradients(self, expected: list[torch.Tensor]) -> bool:
        found = self.gradients()
        return len(found) == len(expected) and all(
            torch.equal(a.to(b.device), b) for a, b in zip(found, expected, strict=True)
        )


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """Return how far memory rose during `step`. Allocate the gradients beforehand."""
    if device.type == "cpu":
        return cpu_peak(step)
    gc.collect()
    try:
        torch.accelerator.reset_peak_memory_stats(device)
    except RuntimeError as error:
        raise UsageError(
            f"torch does not record peak memory on {device.type}. Try --device cpu."
        ) from error
    before = torch.accelerator.memory_allocated(device)
    step()
    return torch.accelerator.max_memory_allocated(device) - before


def step_peak(workload: Workload, step: Callable[[], object]) -> int:
    """Return the peak of `step` above `fixed_bytes`, some of which a tape may have moved away."""
    far = far_bytes(workload)
    return peak_bytes(step, workload.device) - far


def far_bytes(workload: Workload) -> int:
    """Return how much of the weights, gradients and state is in far memory."""
    kinds = lasting_storages(workload.model, workload.device).values()
    return sum(engine().far_bytes(s) for kind in kinds for s in kind) if has_engine() else 0


def bring_back(workload: Workload) -> None:
    """Undo a tape's moves, which would slow the steps that run without it."""
    for tensor in plain_lasting_tensors(list(workload.model.parameters())):
        tensor.data = tensor.data.clone()


def fixed_bytes(workload: Workload) -> dict[str, int]:
    """Return what is there before a step, by kind. With `peak_bytes`, it is what `peak=` counts."""
    parts = lasting_bytes(workload.model, workload.device)
    if workload.device.type != "cpu":
        allocated = torch.accelerator.memory_allocated(workload.device)
        near = sum(parts.values()) - far_bytes(workload)
        parts["other tensors"] = max(allocated - near, 0)
    return parts


def _seed_everything() -> None:
    # Speech models draw their masks from NumPy, and layer drop may use Python's generator.
    torch.manual_seed(0)
    random.seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)

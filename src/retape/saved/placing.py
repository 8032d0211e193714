"""`place`: putting a model on a device that is too small for it."""

from typing import TypeVar

import torch

from retape._core.errors import RetapeError, UsageError
from retape._core.layout import Layout
from retape._torch.call_stack import convert_weights
from retape._torch.storage import kind_of
from retape.saved.backends import has_engine
from retape.saved.memory import far, meters
from retape.saved.store import engine

M = TypeVar("M", bound=torch.nn.Module)
_SHARE_OF_FREE = 0.5
"""The rest stays free for what runs before a tape takes over, such as a trainer's setup."""
_SMALLEST_MOVED = 2**14


def place(model: M, device: torch.device | str | int) -> M:
    """Like `model.to(device)`, but what does not fit goes to far memory. Returns `model`.

    Every weight then belongs to `device`, and can be used there, so a later `.to(device)` changes
    nothing. A far weight lies in pinned host memory, which is slow to compute on: train under a
    `Tape` with `peak=`, which fetches each one in time. On the CPU this is just `model.to("cpu")`.

    Example:
        ```py
        model = retape.place(AutoModelForCausalLM.from_pretrained(name), "cuda")
        tape = retape.Tape(peak="auto", model=model)
        ```
    """
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"place() takes a torch.nn.Module, not {type(model).__name__}.")
    try:
        target = torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UsageError(f"place() cannot use the device {device!r}: {error}") from error
    if target.type == "cpu" or not far.can_use(target) or not has_engine():
        return model.to(target)
    far.keep_exported_addresses()
    level = torch.accelerator.memory_allocated(target)
    most = level + _SHARE_OF_FREE * (meters.DeviceMeter(target).safe_level() - level)

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and kind_of(tensor)
        if tensor.device == target or not is_plain or tensor.nbytes < _SMALLEST_MOVED:
            return tensor.to(target)
        fits = torch.accelerator.memory_allocated(target) + tensor.nbytes <= most
        return tensor.to(target) if fits else _far_copy(tensor, target)

    convert_weights(model, convert)
    return model


def _far_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    try:
        block = far.host_block(device, tensor.nbytes)
    except far.CannotMove as error:
        raise RetapeError(
            f"The model does not fit on {device}, and the rest cannot go to far memory, because "
            f"{error}. No weight is lost: those that were not placed are where they were."
        ) from error
    layout = Layout(tensor.dtype, tensor.shape, torch.empty_like(tensor, device="meta").stride())
    # Queued kernels may still use the block for its last owner.
    torch.accelerator.synchronize(device)
    block.view(tensor.dtype).as_strided(layout.size, layout.stride).copy_(tensor)
    return layout.on(engine().far_storage(block, device))

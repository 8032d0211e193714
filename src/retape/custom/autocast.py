"""A rule runs under the autocast settings of its forward, wherever backward is called."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from retape._torch.custom_function import any_autocast_enabled

Settings = dict[str, torch.dtype]


def _any_enabled_with_mps() -> bool:
    return any_autocast_enabled() or torch.is_autocast_enabled("mps")


# torch's own shortcut leaves out MPS.
any_enabled = _any_enabled_with_mps if torch.backends.mps.is_built() else any_autocast_enabled

_accelerator = torch.accelerator.current_accelerator()
_DEVICES = ["cpu"]
if _accelerator is not None and torch.amp.is_autocast_available(_accelerator.type):
    _DEVICES.append(_accelerator.type)


def current() -> Settings:
    """Return the dtype of each device type that has autocast on."""
    return {d: torch.get_autocast_dtype(d) for d in _DEVICES if torch.is_autocast_enabled(d)}


def run_under(
    settings: Settings, fn: Callable[[], Any], devices: Sequence[str] = tuple(_DEVICES)
) -> Any:
    """Call `fn` with autocast on as `settings` say, and off elsewhere."""
    if not devices:
        return fn()
    device = devices[0]
    if device not in settings and not torch.is_autocast_enabled(device):
        return run_under(settings, fn, devices[1:])
    # A cached cast made without grad would hide a weight from a later, differentiable, use.
    with torch.autocast(device, settings.get(device), device in settings, cache_enabled=False):
        return run_under(settings, fn, devices[1:])

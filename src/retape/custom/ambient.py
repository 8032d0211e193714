"""The settings around a call that a rule or a second run must respect: autocast and randomness."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from retape._torch.custom_function import any_autocast_enabled
from retape.custom.skeleton import Opaque, Skeleton, walk

Settings = dict[str, torch.dtype]

_HAS_MPS = torch.backends.mps.is_built()  # which `any_autocast_enabled` leaves out
_accelerator = torch.accelerator.current_accelerator()
_DEVICES = ["cpu"]
if _accelerator is not None and torch.amp.is_autocast_available(_accelerator.type):
    _DEVICES.append(_accelerator.type)


def autocast_settings() -> Settings:
    """Return the dtype of each device type that has autocast on."""
    if not (_HAS_MPS or any_autocast_enabled()):
        return {}
    return {d: torch.get_autocast_dtype(d) for d in _DEVICES if torch.is_autocast_enabled(d)}


def with_autocast(
    settings: Settings, fn: Callable[[], Any], devices: Sequence[str] = tuple(_DEVICES)
) -> Any:
    """Call `fn` with autocast on as `settings` say, and off elsewhere."""
    if not devices:
        return fn()
    device = devices[0]
    if device not in settings and not torch.is_autocast_enabled(device):
        return with_autocast(settings, fn, devices[1:])
    # A cached cast made without grad would hide a weight from a later, differentiable, use.
    with torch.autocast(device, settings.get(device), device in settings, cache_enabled=False):
        return with_autocast(settings, fn, devices[1:])


def generators(arguments: Iterable[Skeleton]) -> list[torch.Generator]:
    """Return the default generators, and any among `arguments`."""
    objects = [x.value for part in arguments for _, x in walk(part, "") if type(x) is Opaque]
    found = [value for value in objects if isinstance(value, torch.Generator)]
    found.append(torch.default_generator)
    if torch.cuda.is_initialized():
        found += torch.cuda.default_generators
    return found


@contextlib.contextmanager
def random_state_kept(arguments: Iterable[Skeleton]) -> Iterator[None]:
    """Rewind the generators on exit."""
    states = [(generator, generator.get_state()) for generator in generators(arguments)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)

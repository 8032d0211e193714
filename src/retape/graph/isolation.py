"""Runs a user's code for a check, and leaves no trace in its modules or the random generators."""

import copy
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from retape._torch import aliases, module_watch
from retape._torch.storage import version

_LARGEST_PACKED = 2**20
"""A larger buffer of integers or bytes is taken for a quantized weight, and is not copied."""

RngStates = dict[torch.device, torch.Tensor]


class Patch:
    """Sets `table[name]` at once. `undo()` puts back what was there, as does leaving it."""

    def __init__(self, table: dict[str, Any], name: str, value: Any) -> None:
        self._table, self._name = table, name
        self._previous = {name: table[name]} if name in table else {}
        table[name] = value

    def undo(self) -> None:
        if self._previous:
            self._table.update(self._previous)
        else:
            self._table.pop(self._name, None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.undo()


def is_check_due(count: int) -> bool:
    """Tell whether `count` is 1, 4, 16, ... A fault may not show until the weights have moved."""
    return count.bit_count() == 1 and count.bit_length() % 2 == 1


def rng_states(devices: Iterable[torch.device]) -> RngStates:
    """Return the states of torch's generators for the CPU and for `devices`."""
    states = {torch.device("cpu"): torch.get_rng_state()}
    for device in set(devices):
        if device.type not in ("cpu", "meta"):
            states[device] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_rng_states(states: RngStates) -> None:
    """Put the generators back to what `rng_states` returned."""
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def same_rng_states(first: RngStates, second: RngStates) -> bool:
    return all(torch.equal(state, second[device]) for device, state in first.items())


@contextmanager
def isolated(devices: Iterable[torch.device], modules: Iterable[nn.Module] = ()) -> Iterator[None]:
    """After the block, restore the generators, `modules`, and all modules that it has called."""
    thread = threading.get_ident()
    kept: dict[int, nn.Module] = {}

    def keep(module: nn.Module, is_compiled: bool = False) -> None:
        if threading.get_ident() == thread and id(module) not in kept:
            kept[id(module)] = module
            _restore_later(module, undo)

    with ExitStack() as undo:
        undo.callback(set_rng_states, rng_states(devices))
        undo.callback(random.setstate, random.getstate())
        if "numpy.random" in sys.modules:
            numpy_random = sys.modules["numpy.random"]
            undo.callback(numpy_random.set_state, numpy_random.get_state())
        for module in modules:
            keep(module)
        with module_watch.watching(keep):
            yield


def _restore_later(module: nn.Module, undo: ExitStack) -> None:
    attributes = vars(module)
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return  # Its first call makes its weights, which have to stay.
    # The containers include the module's tables of buffers and hooks.
    for container in (attributes, *attributes.values()):
        if isinstance(container, dict | list):
            undo.callback(_refill, container, copy.copy(container))
    for _, _, value in module_watch.entries(module):
        if isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        elif _may_be_written(value):
            with aliases.untracked():
                undo.callback(_rewrite, value, value.clone(), version(value))


def _may_be_written(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or isinstance(value, nn.Parameter):
        return False
    if value.requires_grad or value.is_inference() or value.is_meta or not aliases.is_plain(value):
        return False
    return value.numel() <= _LARGEST_PACKED or (value.is_floating_point() and value.itemsize > 1)


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
    elif list(container) != list(content) or any(container[k] is not content[k] for k in content):
        container.clear()
        container.update(content)


def _rewrite(tensor: torch.Tensor, content: torch.Tensor, count: int) -> None:
    with aliases.untracked():
        if tensor.shape != content.shape:
            tensor.data = content
        elif not torch.equal(tensor, content):
            tensor.copy_(content)
    aliases.set_version(tensor, count)  # Earlier graphs may have saved it.

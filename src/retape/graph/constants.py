"""Notices changes to what modules hold besides weights, if they run again in backward.

Such things are in no graph, so they are found by watching which modules a checkpoint calls. Frozen
parameters and buffers are not copied as weights are, since they may be nearly all of a model and
seldom change. A write to one is an error. Any other change, such as a new dropout rate, is a
warning, as there is no telling whether the forward reads that attribute.
"""

import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from retape._core.errors import RetapeError, RetapeWarning
from retape._torch import edges
from retape._torch.storage import version
from retape.graph.weights import Weights


class Versions:
    """The state of the constants at one time."""

    def __init__(self) -> None:
        self.of: Any = WeakIdKeyDictionary()  # The version of each frozen parameter and buffer.
        self.settings: Any = WeakIdKeyDictionary()  # Those of each module.


class Constants:
    """The modules that have been seen so far, and their constants."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._names: Any = WeakIdKeyDictionary()
        self._modules: Any = WeakIdKeyDictionary()  # Each with the names that its forward sets.
        self._notes: weakref.WeakSet[Versions] = weakref.WeakSet()

    def note(self) -> Versions:
        """Return the present state. Constants that are found later are added to it."""
        self._notes.add(versions := Versions())
        versions.of.update((tensor, version(tensor)) for tensor in self._names)
        versions.settings.update((module, _settings(module)) for module in self._modules)
        return versions

    @contextmanager
    def learning(self, before: Versions) -> Iterator[None]:
        """Find constants in the backward pass of this block, which starts from `before`."""
        with register_module_forward_pre_hook(partial(self._learn, threading.get_ident())):
            yield
        for module, settings in before.settings.items():
            self._modules[module].update(_changed(settings, _settings(module)))

    def _learn(self, thread: int, module: torch.nn.Module, args: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != thread:
            return
        if module in self._modules or not edges.in_backward():
            return
        self._modules[module], settings = set(), _settings(module)
        for versions in self._notes:
            versions.settings[module] = settings
        found: list[tuple[str, torch.Tensor]] = [*module.named_parameters(recurse=False)]
        # One that is used under no_grad is in no graph either.
        self._weights.add(p for _, p in found if p.requires_grad and p.is_leaf)
        # A norm layer that is training writes its statistics, and does not read them.
        if not (module.training and getattr(module, "track_running_stats", False)):
            found += module.named_buffers(recurse=False)
        else:
            self._modules[module].update(name for name, _ in module.named_buffers(recurse=False))
        for name, tensor in found:
            if not (tensor.requires_grad or tensor.is_inference() or tensor in self._names):
                self._names[tensor] = f"{type(module).__name__}.{name}"
                for versions in self._notes:
                    versions.of[tensor] = version(tensor)

    def check(self, then: Versions, now: Versions) -> None:
        """Object to running a step again if a constant has changed between `then` and `now`."""
        for tensor, before in then.of.items():
            if now.of[tensor] != before:
                raise RetapeError(
                    f"Backward would run a checkpointed step again, but {self._names[tensor]} has "
                    "changed since that step. It needs no gradient, so its old value was not kept. "
                    "Use it outside the checkpoint, or pass a clone of it as an argument."
                )
        for module, settings in then.settings.items():
            for name in _changed(settings, now.settings[module]) - self._modules[module]:
                warnings.warn(
                    f"Backward runs a checkpointed step again, but {type(module).__name__}.{name} "
                    "has changed since that step. If the step reads it, the gradient is wrong. "
                    "Pass its value as an argument of the checkpoint.",
                    RetapeWarning,
                    stacklevel=1,
                )


def _settings(module: torch.nn.Module) -> dict[str, object]:
    """Return the module's numbers, and the identity and version of its untrained tensors."""
    found: dict[str, object] = {}
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    for name, value in (*vars(module).items(), *tensors):
        if type(value) in (bool, int, float):
            found[name] = repr(value)  # So that NaN equals itself.
        elif isinstance(value, torch.Tensor) and not (value.requires_grad or value.is_inference()):
            found[name] = WeakIdRef(value), version(value)
    return found


def _changed(then: dict[str, object], now: dict[str, object]) -> set[str]:
    return {name for name, value in then.items() if now.get(name) != value}

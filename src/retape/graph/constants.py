"""Notices changes to the frozen parameters and buffers of modules that run again in backward.

They are in no graph, so they are found by watching which modules a checkpoint calls. They are not
copied as weights are, since they may be nearly all of a model and seldom change.
"""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from retape._core.errors import RetapeError
from retape._torch import edges
from retape._torch.storage import version


class Versions:
    """The version of each constant at one time."""

    def __init__(self) -> None:
        self.of: Any = WeakIdKeyDictionary()


class Constants:
    """The constants that have been seen so far."""

    def __init__(self) -> None:
        self._names: Any = WeakIdKeyDictionary()
        self._notes: weakref.WeakSet[Versions] = weakref.WeakSet()

    def note(self) -> Versions:
        """Return the present versions. Constants that are found later are added to them."""
        self._notes.add(versions := Versions())
        versions.of.update((tensor, version(tensor)) for tensor in self._names)
        return versions

    def learning(self) -> AbstractContextManager[object]:
        """Return a context in which to run backward, to find constants."""
        return register_module_forward_pre_hook(self._learn)

    def _learn(self, module: torch.nn.Module, args: object) -> None:
        if not edges.in_backward():
            return
        found: list[tuple[str, torch.Tensor]] = [*module.named_parameters(recurse=False)]
        # A norm layer that is training writes its statistics, and does not read them.
        if not (module.training and getattr(module, "track_running_stats", False)):
            found += module.named_buffers(recurse=False)
        for name, tensor in found:
            if not (tensor.requires_grad or tensor.is_inference() or tensor in self._names):
                self._names[tensor] = f"{type(module).__name__}.{name}"
                for versions in self._notes:
                    versions.of[tensor] = version(tensor)

    def check(self, then: Versions, now: Versions) -> None:
        """Refuse to run a step again if a constant has changed between `then` and `now`."""
        for tensor, before in then.of.items():
            if now.of[tensor] != before:
                raise RetapeError(
                    f"Backward would run a checkpointed step again, but {self._names[tensor]} has "
                    "changed since that step. It needs no gradient, so its old value was not kept. "
                    "Use it outside the checkpoint, or pass a clone of it as an argument."
                )

"""Backward on a thread of the engine's own, as on an accelerator, without one.

The engine hands a backward pass to its pool of threads once passes are nested more than 60 deep.
That thread gets torch's thread-local state and none of Python's, just as a device's thread does.
"""

import threading
from contextlib import contextmanager
from unittest import mock

import torch

from retape.saved.memory import checksum

_DEPTH = 62
"""The last of these is past MAX_DEPTH in torch/csrc/autograd/engine.h, and runs the real pass."""
_run = torch.autograd._engine_run_backward
_state = threading.local()


class _Nest:
    """Leaves whose hooks start one another's passes. No operator runs, so a tape sees none."""

    def __init__(self):
        with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
            self.leaves = [torch.zeros((), requires_grad=True) for _ in range(_DEPTH)]
        self.work = None
        for depth, leaf in enumerate(self.leaves):
            leaf.register_hook(lambda _, depth=depth: self.descend(depth + 1))

    def descend(self, depth):
        if depth == _DEPTH:
            self.work()
        else:
            leaf = self.leaves[depth : depth + 1]
            _run(tuple(leaf), tuple(leaf), False, False, tuple(leaf), True, accumulate_grad=False)


def _on_the_pool(*args, **kwargs):
    if torch._C._current_graph_task_id() != -1 or torch._C._are_functorch_transforms_active():
        return _run(*args, **kwargs)
    outcome = []

    def work():
        try:
            outcome.append((_run(*args, **kwargs), None))
        except BaseException as error:
            outcome.append((None, error))

    nest = _state.__dict__.get("nest") or _state.__dict__.setdefault("nest", _Nest())
    nest.work = work
    nest.descend(0)
    nest.work = None
    if outcome[0][1] is not None:
        raise outcome.pop()[1]
    return outcome.pop()[0]


@contextmanager
def as_on_a_device():
    """Backward runs on another thread, and checksums are tensors that are compared when it ends."""
    with (
        mock.patch.object(torch.autograd, "_engine_run_backward", _on_the_pool),
        mock.patch.object(checksum, "HASHES_ON_HOST", False),
    ):
        yield

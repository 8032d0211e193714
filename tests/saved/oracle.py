"""Plain PyTorch as the judge of gradients and of saved bytes."""

import weakref
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from retape import Recompute, Rule, Tape
from retape._core import pytree
from retape.saved import backend
from tests.support import DEVICE


class SavedBytes(torch.autograd.graph.saved_tensors_hooks):
    """`peak` is the most that plain autograd held: each storage once, and no parameters."""

    def __init__(self):
        self.peak, self.live = 0, weakref.WeakValueDictionary()
        super().__init__(self.pack, lambda alias: alias)

    def pack(self, tensor):
        alias = tensor.detach()
        if not any(isinstance(x, torch.nn.Parameter) for x in (tensor, tensor._base)):
            self.live[id(alias)] = alias
            storages = {x.untyped_storage() for x in self.live.values()}
            self.peak = max(self.peak, sum(storage.nbytes() for storage in storages))
        return alias

    def __enter__(self):
        super().__enter__()
        return self


class InReplays(TorchDispatchMode):
    """Passes the result of each operator that a tape runs through `change(operator, result)`."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        stores = (getattr(found, "store", None) for found in backend._following)
        return self.change(func, out) if any(s is not None and s.is_busy for s in stores) else out


def reseed():
    """On the CPU, skip the other backends: seeding them takes longer than most programs."""
    (torch.default_generator if DEVICE.type == "cpu" else torch).manual_seed(0)


def evict_all():
    return Tape(Rule(Recompute()))


def as_bytes(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return dense.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_identical(found, expected, msg=None):
    """The same bytes, so that 0.0 is not -0.0."""
    found, expected = pytree.tensors(found), pytree.tensors(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=msg)
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert torch.equal(as_bytes(a), as_bytes(b)), msg or f"tensor {index} has other bits"


def same(scenario, tape=None, replays=True):
    """Run `scenario(context)` plainly and under a tape, and compare the tensors that it returns."""
    tape = tape or evict_all()
    torch.manual_seed(0)
    expected = scenario(nullcontext())
    torch.manual_seed(0)
    assert pytree.tensors(expected)
    assert_identical(scenario(tape), expected)
    assert not replays or tape.report().replayed_ops > 0
    return tape

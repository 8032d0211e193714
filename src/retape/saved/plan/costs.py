"""A model of what operators cost, in bytes of memory traffic.

A model, unlike a clock, gives the same decisions on every run, and is valid on a device that runs
asynchronously. Only the ratios matter.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from retape.saved.trace import Op


class Machine(NamedTuple):
    flops_per_byte: float
    """Single-precision arithmetic done in the time that one byte takes to move."""
    half_speedup: float
    launch: float
    """The fixed cost of an operator."""
    transfer: float
    """The cost per byte of a round trip to slower memory, if nothing hides it."""
    hidden_transfer: float
    """What is left of that when computation overlaps it."""


_CPU = Machine(flops_per_byte=10, half_speedup=1, launch=2e5, transfer=12, hidden_transfer=10)
ACCELERATOR = Machine(25, half_speedup=8, launch=2e7, transfer=120, hidden_transfer=4)
_host = ContextVar("host", default=_CPU)


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


_LOOKUPS = _aten("embedding index index_select gather")
"""These read only what they return."""
_TRANSCENDENTAL = _aten(
    "gelu tanh erf exp log sin cos mish softplus _softmax _log_softmax _safe_softmax"
)
_UNVECTORISED_ON_CPU = _aten("max_pool2d_with_indices max_pool3d_with_indices")
_FOREIGN_PASSES, _FOREIGN_LAUNCHES = 6, 10


def machine(device: str) -> Machine:
    return _host.get() if device == "cpu" else ACCELERATOR


@contextmanager
def cpu_as_accelerator() -> Iterator[None]:
    """Price the CPU's work as an accelerator's, for a dry run that stands in for one."""
    token = _host.set(ACCELERATOR)
    try:
        yield
    finally:
        _host.reset(token)


def cost(op: Op) -> float:
    name, _, flops, read, written, device, itemsize, _, inverse = op
    model = machine(device)
    traffic: float = (written if name in _LOOKUPS else read) + written
    if name in _TRANSCENDENTAL:
        traffic += 2 * written
    elif name in _UNVECTORISED_ON_CPU and model is _CPU:
        traffic *= 12
    elif not (inverse or name.startswith("aten.")):
        # Nothing is known of a Function or a custom operator, but that it was worth writing.
        traffic = _FOREIGN_PASSES * traffic + _FOREIGN_LAUNCHES * model.launch
    speed = model.flops_per_byte * (model.half_speedup if itemsize < 4 else 1)
    return model.launch + traffic + flops / speed

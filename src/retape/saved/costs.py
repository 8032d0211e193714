"""A model of what operators cost, in bytes of memory traffic.

A model, unlike a clock, gives the same decisions on every run, and is valid on a device that runs
asynchronously. Only the ratios matter.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from retape._torch.operators import ATTENTION, MATMUL

Shape = Sequence[int]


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
_ACCELERATOR = Machine(25, half_speedup=8, launch=2e7, transfer=120, hidden_transfer=4)


def machine(device: torch.device) -> Machine:
    return _CPU if device.type == "cpu" else _ACCELERATOR


def flops(base: str, inputs: Sequence[Shape], output: Shape, transposed: bool = False) -> int:
    """Count the arithmetic of a matrix product, convolution or attention; 0 for other operators."""
    if base in MATMUL:
        batch = inputs[-1][0] if base == "addbmm" else 1
        return 2 * math.prod(output) * inputs[-2][-1] * batch
    if base == "convolution":
        return 2 * math.prod(inputs[0] if transposed else output) * math.prod(inputs[1][1:])
    if base in ATTENTION:
        query, key, value = inputs[:3]
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    return 0


def estimate(device: torch.device, dtype: torch.dtype, traffic: float, arithmetic: int) -> float:
    model = machine(device)
    speed = model.flops_per_byte * (model.half_speedup if dtype.itemsize < 4 else 1)
    return model.launch + traffic + arithmetic / speed

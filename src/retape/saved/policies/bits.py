"""One bit per element, for a tensor that takes at most two values."""

import functools
import sys
from dataclasses import dataclass
from typing import ClassVar

import torch

from retape._core.layout import Layout, flat
from retape.saved.info import SavedInfo

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Multiplying eight bytes that are each 0 or 1 by this gathers them in the top byte.
_GATHER = 0x0102040810204080


@dataclass(frozen=True)
class _Mask:
    bits: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor
    layout: Layout


class Bits:
    """The tape applies it to whole storages that are two-valued by construction."""

    lossless: ClassVar[bool] = True

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> _Mask:
        # As integers, so that -0.0 and nan survive.
        storage, count = tensor.untyped_storage(), tensor.numel()
        words = flat(storage.nbytes(), _INTEGERS[tensor.dtype.itemsize]).on(storage)
        low, high = torch.aminmax(words)
        flags = torch.empty(count + -count % 8, dtype=torch.bool, device=tensor.device)
        flags[count:] = False
        torch.eq(words, high, out=flags[:count])
        bits = flags.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56).to(torch.uint8)
        return _Mask(bits, low, high, Layout(tensor.dtype, tensor.shape, tensor.stride()))

    def unpack(self, packed: _Mask, /) -> torch.Tensor:
        table = torch.where(_patterns(packed.bits.device), packed.high, packed.low)
        words = table.index_select(0, packed.bits.int())
        return packed.layout.on(words.untyped_storage())


@functools.cache
def _patterns(device: torch.device) -> torch.Tensor:
    """Row b holds the eight flags that the byte b stands for."""
    order = range(8) if sys.byteorder == "little" else range(7, -1, -1)
    rows = [[bool(byte >> bit & 1) for bit in order] for byte in range(256)]
    with torch.inference_mode(False):
        return torch.tensor(rows, device=device)


BITS = Bits()

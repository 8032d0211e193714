"""One bit per element, for a tensor that takes at most two values."""

import functools
import sys
from dataclasses import dataclass
from typing import ClassVar

import torch

from retape._core.layout import Layout, flat
from retape.saved.info import SavedInfo
from retape.saved.store import engine

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Multiplying eight bytes that are each 0 or 1 by this gathers them in the top byte.
_GATHER = 0x0102040810204080


@dataclass(frozen=True)
class _Mask:
    bits: torch.Tensor
    layout: Layout
    ends: tuple[torch.Tensor, torch.Tensor] | None = None
    """On an accelerator, the two values. On the CPU, the engine keeps them with the bits."""


class Bits:
    """The policy for whole storages that are known to take at most two values."""

    lossless: ClassVar[bool] = True

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> _Mask:
        storage, count = tensor.untyped_storage(), tensor.numel()
        layout = Layout(tensor.dtype, tensor.shape, tensor.stride())
        if tensor.is_cpu:
            return _Mask(engine().pack_bits(storage, tensor.dtype.itemsize), layout)
        # As integers, so that -0.0 and nan survive.
        words = flat(storage.nbytes(), _INTEGERS[tensor.dtype.itemsize]).on(storage)
        low, high = torch.aminmax(words)
        flags = torch.empty(count + -count % 8, dtype=torch.bool, device=tensor.device)
        flags[count:] = False
        torch.eq(words, high, out=flags[:count])
        bits = flags.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56).to(torch.uint8)
        return _Mask(bits, layout, (low, high))

    def unpack(self, packed: _Mask, /) -> torch.Tensor:
        if packed.ends is None:
            itemsize = packed.layout.dtype.itemsize
            count = packed.layout.nbytes // itemsize
            return packed.layout.on(engine().unpack_bits(packed.bits, itemsize, count))
        low, high = packed.ends
        table = torch.where(_patterns(packed.bits.device), high, low)
        words = table.index_select(0, packed.bits.int())
        return packed.layout.on(words.untyped_storage())

    def nbytes(self, packed: _Mask, /) -> int:
        return packed.bits.nbytes + sum(end.nbytes for end in packed.ends or ())


@functools.cache
def _patterns(device: torch.device) -> torch.Tensor:
    """Row b holds the eight flags that the byte b stands for."""
    order = range(8) if sys.byteorder == "little" else range(7, -1, -1)
    rows = [[bool(byte >> bit & 1) for bit in order] for byte in range(256)]
    with torch.inference_mode(False):
        return torch.tensor(rows, device=device)


BITS = Bits()

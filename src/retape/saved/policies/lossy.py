"""Policies that trade precision for memory. They run only where a rule asks for them."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from retape._core.errors import UsageError
from retape.saved.info import SavedInfo

_CHUNK = 2**20
"""Elements converted at a time, which bounds the scratch memory."""


@dataclass(frozen=True)
class _Codes:
    codes: torch.Tensor
    ranges: torch.Tensor
    """The lowest value and the step of each group."""
    exceptions: tuple[torch.Tensor, torch.Tensor] | None
    """The positions and values of the elements that are not finite, or too large to scale."""
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Quantize:
    """Store `bits` per element, scaled to the range of each `group_size` neighbours. Lossy.

    Rounding is stochastic and unbiased, and draws from a generator of its own. Integers, masks and
    parameters are left alone, and inf and nan are kept exactly.
    """

    bits: int = 8
    group_size: int = field(default=256, kw_only=True)
    seed: int = field(default=0, kw_only=True)
    _generators: dict[torch.device, torch.Generator] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    lossless: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in (8, 4, 2):
            raise UsageError(f"Quantize takes bits=8, 4 or 2, not {self.bits!r}.")
        if type(self.group_size) is not int or self.group_size < 4 or self.group_size % 4:
            raise UsageError(f"group_size must be a multiple of 4, not {self.group_size!r}.")

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> Any:
        size, per_byte = self.group_size, 8 // self.bits
        groups = -(-tensor.numel() // size)
        if (
            not _may_lose_precision(tensor, info)
            or groups * (size // per_byte + 8) >= tensor.nbytes
        ):
            return NotImplemented
        values, exceptions = tensor.reshape(-1), None
        largest = min(torch.finfo(tensor.dtype).max, torch.finfo(torch.float32).max / 4)
        low, high = torch.aminmax(values)
        if not (-largest <= low and high <= largest):
            positions = (~(values.abs() <= largest)).nonzero().squeeze(1)
            exceptions = positions, values[positions]
            if positions.nbytes + exceptions[1].nbytes > tensor.nbytes // 4:
                return NotImplemented
            values = values.index_fill(0, positions, 0)
        codes = values.new_empty((groups, size // per_byte), dtype=torch.uint8)
        ranges = values.new_empty((groups, 2), dtype=torch.float32)
        step = max(_CHUNK // size, 1)
        for start in range(0, groups, step):
            rows = slice(start, start + step)
            self._encode(values[start * size : (start + step) * size], codes[rows], ranges[rows])
        return _Codes(codes, ranges, exceptions, tuple(tensor.shape), tensor.dtype)

    def _encode(self, values: torch.Tensor, codes: torch.Tensor, ranges: torch.Tensor) -> None:
        if padding := -values.numel() % self.group_size:
            values = torch.cat([values, values[-1:].expand(padding)])
        rows, top = values.float().view(-1, self.group_size), 2**self.bits - 1
        low = rows.amin(1, keepdim=True)
        step = (rows.amax(1, keepdim=True) - low) / top
        ranges.copy_(torch.cat([low, step], 1))
        if values.device not in self._generators:
            self._generators[values.device] = torch.Generator(values.device).manual_seed(self.seed)
        noise = torch.empty_like(rows).uniform_(generator=self._generators[values.device])
        noise.addcdiv_(rows - low, step.clamp_min(torch.finfo(torch.float32).tiny))
        parts = noise.clamp_(max=top).to(torch.uint8).chunk(8 // self.bits, dim=1)
        codes.copy_(parts[0])
        for index, part in enumerate(parts[1:], 1):
            codes.add_(part, alpha=1 << index * self.bits)

    def unpack(self, packed: _Codes, /) -> torch.Tensor:
        codes, top = packed.codes, 2**self.bits - 1
        if self.bits < 8:
            codes = torch.cat([codes >> shift & top for shift in range(0, 8, self.bits)], dim=1)
        values = codes.float().mul_(packed.ranges[:, 1:]).add_(packed.ranges[:, :1])
        values = values.view(-1)[: torch.Size(packed.shape).numel()].to(packed.dtype)
        if packed.exceptions is not None:
            values.index_copy_(0, *packed.exceptions)
        return values.view(packed.shape)


@dataclass(frozen=True)
class Cast:
    """Store the tensor in a narrower floating-point type. Lossy.

    Integers, masks and parameters are left alone, and so is a tensor with a finite value that the
    type cannot hold, or with an inf that it would not keep.
    """

    dtype: torch.dtype
    lossless: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype) or not self.dtype.is_floating_point:
            raise UsageError(f"Cast takes a float type such as torch.bfloat16, not {self.dtype!r}.")

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> Any:
        if not _may_lose_precision(tensor, info) or self.dtype.itemsize >= tensor.dtype.itemsize:
            return NotImplemented
        narrow, largest = tensor.to(self.dtype), torch.finfo(self.dtype).max
        low, high = torch.aminmax(tensor)
        if not (-largest <= low and high <= largest):
            unusual = ~(tensor.abs() <= largest)
            kept = narrow.to(tensor.dtype)[unusual]
            if not torch.isclose(kept, tensor[unusual], rtol=0, atol=0, equal_nan=True).all():
                return NotImplemented
        return narrow, tensor.dtype

    def unpack(self, packed: tuple[torch.Tensor, torch.dtype], /) -> torch.Tensor:
        return packed[0].to(packed[1])


def _may_lose_precision(tensor: torch.Tensor, info: SavedInfo) -> bool:
    wide = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1 and tensor.numel() > 0
    return wide and not info.is_parameter and not info.is_mask

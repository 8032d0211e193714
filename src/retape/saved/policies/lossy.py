"""Policies that trade precision for memory. They run only where a rule asks for them.

Per-group quantization with stochastic rounding follows ActNN (Chen et al. 2021, arXiv 2104.14129).
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from retape._core.errors import UsageError
from retape.saved.info import SavedInfo

_CHUNK = 2**18
"""Elements converted at a time, which bounds the scratch memory."""
_NARROW_TYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
)


@dataclass(frozen=True)
class _Codes:
    codes: torch.Tensor
    ranges: torch.Tensor
    """The lowest and highest value of each group. Both come back exactly, so a mask does too."""
    exceptions: tuple[torch.Tensor, torch.Tensor] | None
    """The positions and values of the elements that are not finite, or too large to scale."""
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Quantize:
    """Store `bits` per element, scaled to the range of each `group_size` neighbours. Lossy.

    Rounding is stochastic and unbiased. Integers, masks, parameters, other leaves that need a
    gradient, and autocast's copies of weights are left alone. inf and nan are kept exactly, and a
    tensor with many of them, such as an attention mask, is left alone too.

    Args:
        bits: 8, 4 or 2.
        group_size: How many neighbours share a lowest and a highest value. A multiple of 4.
        seed: For the policy's own generator, so that your random numbers are unchanged.

    Example:
        ```python
        tape = retape.Tape(retape.Rule(retape.Quantize(8), min_bytes="1MiB"))
        ```
    """

    bits: int = 8
    group_size: int = field(default=128, kw_only=True)
    seed: int = field(default=0, kw_only=True)
    _generators: dict[torch.device, torch.Generator] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    lossless: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in (8, 4, 2):
            raise UsageError(f"Quantize takes bits=8, 4 or 2, not {self.bits!r}.")
        if type(self.group_size) is not int or self.group_size < 4 or self.group_size % 4:
            raise UsageError(
                f"group_size must be a positive multiple of 4, not {self.group_size!r}."
            )
        if type(self.seed) is not int or not 0 <= self.seed < 2**64:
            raise UsageError(f"seed must be an integer from 0 to 2**64 - 1, not {self.seed!r}.")

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> Any:
        if not _may_lose_precision(tensor, info):
            return NotImplemented
        size, width = self.group_size, self.group_size * self.bits // 8
        groups, work = -(-tensor.numel() // size), torch.promote_types(tensor.dtype, torch.float32)
        if groups * (width + 2 * work.itemsize) >= tensor.nbytes:
            return NotImplemented
        values, exceptions = tensor.reshape(-1), None
        largest = min(torch.finfo(tensor.dtype).max, torch.finfo(work).max / 4)
        if not _is_within(values, largest):
            positions = (~(values.abs() <= largest)).nonzero().squeeze(1)
            exceptions = positions, values[positions]
            if positions.nbytes + exceptions[1].nbytes > tensor.nbytes // 4:
                return NotImplemented
            values = _patched(values, positions, size)
        codes = values.new_empty((groups, width), dtype=torch.uint8)
        ranges = values.new_empty((groups, 2), dtype=work)
        for rows, elements in self._chunks(groups, values.device):
            self._encode(values[elements], codes[rows], ranges[rows])
        return _Codes(codes, ranges, exceptions, tuple(tensor.shape), tensor.dtype)

    def _chunks(self, groups: int, device: torch.device) -> list[tuple[slice, slice]]:
        """Return slices of the groups, each with the slice of its elements."""
        size = self.group_size
        step = max((_CHUNK if device.type == "cpu" else 16 * _CHUNK) // size, 1)
        starts = range(0, groups, step)
        return [(slice(at, at + step), slice(at * size, (at + step) * size)) for at in starts]

    def _encode(self, values: torch.Tensor, codes: torch.Tensor, ranges: torch.Tensor) -> None:
        padding = -values.numel() % self.group_size
        if padding:
            values = torch.cat([values, values[-1:].expand(padding)])
        rows, top = values.to(ranges.dtype).view(-1, self.group_size), 2**self.bits - 1
        low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        ranges.copy_(torch.cat([low, high], 1))
        if values.device not in self._generators:
            self._generators[values.device] = torch.Generator(values.device).manual_seed(self.seed)
        levels = torch.empty_like(rows).uniform_(generator=self._generators[values.device])
        levels.add_((rows - low).div_(torch.where(high > low, high - low, 1)), alpha=top)
        parts = levels.clamp_(max=top).to(torch.uint8).chunk(8 // self.bits, dim=1)
        codes.copy_(parts[0])
        for index, part in enumerate(parts[1:], 1):
            codes.add_(part, alpha=1 << index * self.bits)

    def unpack(self, packed: _Codes, /) -> torch.Tensor:
        tensor, top = packed.codes.new_empty(packed.shape, dtype=packed.dtype), 2**self.bits - 1
        values = tensor.view(-1)
        for rows, elements in self._chunks(len(packed.codes), tensor.device):
            codes, ranges, target = packed.codes[rows], packed.ranges[rows], values[elements]
            if self.bits < 8:
                codes = torch.cat([codes >> shift & top for shift in range(0, 8, self.bits)], 1)
            # On CUDA, dividing by a Python number multiplies by its rounded reciprocal.
            weights = codes.to(ranges.dtype).div_(ranges.new_full((), top))
            target.copy_(torch.lerp(ranges[:, :1], ranges[:, 1:], weights).view(-1)[: len(target)])
        if packed.exceptions is not None:
            values.index_copy_(0, *packed.exceptions)
        return tensor


@dataclass(frozen=True)
class Cast:
    """Store the tensor in a narrower floating-point type. Lossy.

    Integers, masks and weights are left alone, and so is a tensor with a finite value that the type
    cannot hold, or with an inf that it would not keep.

    Args:
        dtype: `bfloat16`, `float16`, a `float8` type, or `float32` for doubles.

    Example:
        ```python
        tape = retape.Tape(retape.Rule(retape.Cast(torch.bfloat16)))
        ```
    """

    dtype: torch.dtype
    lossless: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.dtype not in _NARROW_TYPES:
            choices = ", ".join(map(str, _NARROW_TYPES))
            raise UsageError(f"Cast takes one of {choices}; not {self.dtype!r}.")

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> Any:
        if not _may_lose_precision(tensor, info) or self.dtype.itemsize >= tensor.dtype.itemsize:
            return NotImplemented
        narrow = tensor.to(self.dtype)
        largest = min(torch.finfo(self.dtype).max, torch.finfo(tensor.dtype).max)
        if not _is_within(tensor, largest):
            unusual = ~(tensor.abs() <= largest)
            kept = narrow.to(tensor.dtype)[unusual]
            if not torch.isclose(kept, tensor[unusual], rtol=0, atol=0, equal_nan=True).all():
                return NotImplemented
        return narrow, tensor.dtype

    def unpack(self, packed: tuple[torch.Tensor, torch.dtype], /) -> torch.Tensor:
        return packed[0].to(packed[1])


def _may_lose_precision(tensor: torch.Tensor, info: SavedInfo) -> bool:
    wide = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1 and tensor.numel() > 0
    # Autocast's copy of a weight is the parameter in all but name.
    cast_weight = info.producer == "aten._to_copy" and (
        info.slot == "weight"
        or (info.slot == "mat2" and info.consumer in ("MmBackward0", "AddmmBackward0"))
    )
    return wide and not (info.is_parameter or info.is_mask or cast_weight)


def _is_within(tensor: torch.Tensor, largest: float) -> bool:
    low, high = torch.stack(torch.aminmax(tensor)).tolist()
    return bool(-largest <= low and high <= largest)


def _patched(values: torch.Tensor, positions: torch.Tensor, size: int) -> torch.Tensor:
    """Replace the values at `positions` by another of their group, so as not to widen its range."""
    padded = torch.nn.functional.pad(values, (0, -len(values) % size), value=-torch.inf)
    highest = padded.index_fill_(0, positions, -torch.inf).view(-1, size).amax(1)
    padded[positions] = highest.nan_to_num_(neginf=0)[positions // size]
    return padded[: len(values)]

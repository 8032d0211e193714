"""The policy protocol, and the three policies that store nothing of their own."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch

from retape._core.errors import UsageError
from retape.saved.info import SavedInfo


class Policy(Protocol):
    """Any object with these two methods. docs/api/saved.md lists the optional members."""

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> Any:
        """Return anything, or `NotImplemented` to leave this tensor to the budget."""

    def unpack(self, packed: Any, /) -> torch.Tensor:
        """Return a tensor of the shape, dtype and device that `pack` was given."""


@dataclass(frozen=True)
class _Unpacked:
    """The tape itself carries these out. Used by hand, they hold the tensor as it is."""

    lossless: ClassVar[bool] = True

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> torch.Tensor:
        return tensor

    def unpack(self, packed: torch.Tensor, /) -> torch.Tensor:
        return packed


@dataclass(frozen=True)
class Keep(_Unpacked):
    """Hold the tensor in memory. It counts toward the budget, and is never evicted."""


@dataclass(frozen=True)
class Recompute(_Unpacked):
    """Drop the tensor, and run the operators that made it again in backward.

    A tensor that cannot be recomputed safely is kept, as one bit per element if it is a mask.
    """


@dataclass(frozen=True)
class Undo(_Unpacked):
    """Of a buffer that is updated step by step, keep the newest state and what was overwritten."""


def is_lossless(policy: Policy) -> bool:
    return getattr(policy, "lossless", None) is True


def policy_name(policy: object) -> str:
    return type(policy).__name__


def check_policy(policy: object) -> None:
    if isinstance(policy, type):
        raise UsageError(f"A rule takes a policy object: write {policy.__name__}(), with brackets.")
    if not all(callable(getattr(policy, name, None)) for name in ("pack", "unpack")):
        raise UsageError(
            f"{policy!r} is not a policy. Use Keep(), Recompute(), Undo(), Offload(...), "
            "Quantize(...), Cast(...) or an object with pack(tensor, info) and unpack(packed)."
        )

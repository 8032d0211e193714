"""The policy protocol, and the three policies that store nothing of their own."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch

from retape._core.errors import UsageError
from retape.saved.info import SavedInfo


class Policy(Protocol):
    """A way to store a saved tensor: any object with `pack` and `unpack`. These are optional:

    - `lossless`. If True, `pack` is given each whole storage once, the result may feed replays, and
      a checksum verifies it. If False, the report marks it as lossy, and it gives way if another
      save keeps the storage exact. Without it, `pack` is given each distinct view that matched,
      unless a lossless rule claims the storage.
    - `nbytes(packed)` returns what counts toward the budget. By default that is the tensors in
      `packed`, through containers and dataclasses, that are on the original's device.
    - `prefetch(packed)` tells a lossless policy that backward will soon call `unpack`.
    - `wait(limit)` returns once at most `limit` bytes are held for outgoing transfers. It is called
      after each `pack`, and with 0 when the block ends.

    Example:
        ```python
        class Half:
            lossless = False

            def pack(self, tensor, info):
                return tensor.half() if tensor.dtype == torch.float32 else NotImplemented

            def unpack(self, packed):
                return packed.float()


        tape = retape.Tape(retape.Rule(Half()))
        ```
    """

    def pack(self, tensor: torch.Tensor, info: SavedInfo, /) -> Any:
        """Return anything, or `NotImplemented` to leave this tensor to the budget.

        An in-place operator on `tensor` is an error.
        """

    def unpack(self, packed: Any, /) -> torch.Tensor:
        """Return a tensor of the shape, dtype and device that `pack` was given, each time."""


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
    """Hold the tensor in memory. It counts toward the budget, and is never evicted.

    A rule with no condition but `producer` or `module` also keeps the Functions, compiled blocks
    and custom operators that it matches from running again.

    Example:
        ```python
        tape = retape.Tape(retape.Rule(retape.Keep(), producer="aten.mm"), budget="1GiB")
        ```
    """


@dataclass(frozen=True)
class Recompute(_Unpacked):
    """Drop the tensor, and run the operators that made it again in backward.

    A tensor that cannot be recomputed safely is kept, as one bit per element if it is a mask.

    Example:
        ```python
        tape = retape.Tape(retape.Rule(retape.Recompute(), producer="aten.gelu"))
        ```
    """


@dataclass(frozen=True)
class Undo(_Unpacked):
    """Of a buffer that is updated step by step, keep the newest state and what was overwritten.

    Only copies are involved, so gradients keep their bits. Any number of buffers can share a tag,
    and backward can visit their states in any order, more than once. These updates are undone:

    | Update | What is kept of the old state |
    |---|---|
    | `index_copy`, `index_add`, `index_put`, the scatters | The elements written, and the index |
    | Assignment to a part of the buffer, or of a `clone()` of it | The same |
    | Any other in-place operator | The view that it writes to |
    | `cat` of slices of the buffer and new rows | The rows left out |
    | `gather` or `index_select` of distinct rows | Those, and the index unless it is ascending |

    Example:
        ```python
        rows = torch.randn(8, 4, requires_grad=True)
        with retape.Tape(retape.Rule(retape.Undo(), tag="buffer")):
            buffer, loss = torch.zeros(8, 4), 0
            for step, row in enumerate(rows):
                buffer[step] = row
                loss = loss + retape.tag(buffer, "buffer").square().sum()
        loss.backward()
        ```
    """


def is_lossless(policy: Policy) -> bool:
    return getattr(policy, "lossless", None) is True


def is_lossy(policy: Policy) -> bool:
    return getattr(policy, "lossless", None) is False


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

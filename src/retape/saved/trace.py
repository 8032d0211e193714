"""The rows that the engine hands to the planner and to the report. None holds a tensor.

Operators and buffers share one series of ids, in the order of the forward pass. The C++ engine
fills these tuples by position, so a new field has to be added there too.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Op(NamedTuple):
    """One recipe: an operator, a region or an inverse. It never changes."""

    name: str
    inputs: tuple[int, ...]
    flops: int = 0
    read: int = 0
    written: int = 0
    """Bytes, like `read`."""
    device: str = "cpu"
    itemsize: int = 4
    depth: int = 0
    """Roughly, how much work lies between the roots and it: 1 an operator, 100 a product."""
    inverse: bool = False
    """It runs against the direction of the forward pass."""


class Buffer(NamedTuple):
    """The contents of one storage between two writes, as they are kept now."""

    nbytes: int
    maker: int = -1
    """The operator that can make it again, or -1."""
    device: str = "cpu"
    position: int = -1
    """The number of the last autograd node that saved it, or -1. Backward counts down."""
    resident: bool = False
    evictable: bool = False
    """The tape pays for it, and neither a rule nor the running operator needs it in memory."""
    packed: bool = False
    due: bool = False
    """Its maker will run in backward, for its sake or for another buffer's."""
    mask: bool = False
    readers: int = 0
    restored: bool = False
    """It has been brought back before."""


class Changes(NamedTuple):
    """What has changed since the engine was last asked."""

    ops: dict[int, Op]
    buffers: dict[int, Buffer]
    gone: tuple[int, ...] = ()
    """Autograd has let go of these, with their graph."""


@dataclass
class Trace:
    """All changes so far. A buffer that is missing here is an input that somebody else keeps."""

    ops: dict[int, Op] = field(default_factory=dict)
    buffers: dict[int, Buffer] = field(default_factory=dict)

    def extend(self, changes: Changes) -> None:
        self.ops.update(changes.ops)
        self.buffers.update(changes.buffers)
        for gone in changes.gone:
            if self.ops.pop(gone, None) is None:
                self.buffers.pop(gone, None)


Fate = Literal[
    "unread", "released", "packed", "far", "dropped", "lent", "chained", "opaque", "kept"
]


class Entry(NamedTuple):
    """What became of one storage by the end of a forward pass."""

    module: str | None
    producer: str | None
    saved_bytes: int
    held_bytes: int
    fate: Fate
    policy: Any
    """What a rule asked for."""
    codec: Any
    """The policy that packed the whole storage."""
    inverse: str | None = None
    cause: str | None = None
    """What made it impossible to recompute, if that was not its producer."""
    reason: str | None = None
    packed_by: tuple[str, str, bool] | None = None
    """If single saves were packed: the policy's name, who asked for it, and if it is lossy."""
    inexact: bool = False
    views: tuple[Any, ...] = ()
    """The names and layouts of its tagged saves."""

"""What the engine hands to Python: values, recipes and saves, and the listener that is given them.

A protocol that is a frozen dataclass describes a C++ class, whose fields Python can only read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol

import torch

from retape._core.layout import Layout
from retape._torch.operators import Operator
from retape.saved.info import Hooks, Names, SavedInfo
from retape.saved.policies.base import Policy

Tensor = torch.Tensor
Storage = torch.UntypedStorage
Checksum = int | Tensor
"""On an accelerator it is a tensor, so that nothing waits for it."""
Refusal = Literal["missing", "resized", "modified", "freed", "different"]
Arguments = list[Tensor | int | list[Tensor | None] | None]


class Origin(IntEnum):
    """Where a value came from."""

    PARAMETER = 0
    OUTSIDE = 1
    """It is older than the block, so its owner may well keep it."""
    REPLAYABLE = 2
    OPAQUE = 3
    """It was made in the block, and cannot be made again."""


class Residence(IntEnum):
    """Where the data of a value is."""

    USER = 0
    """The user's code holds it, so evicting it would free nothing."""
    TAPE = 1
    """The tape holds it, and counts it toward its limits."""
    DROPPED = 2
    PACKED = 3
    FAR = 4
    """The tape holds it, and its storage has moved to far memory."""


class Treatment(IntEnum):
    """What a rule asks the engine to do with a value."""

    KEEP = 1
    RECOMPUTE = 2
    UNDO = 3
    PACK = 4


class View(NamedTuple):
    """Stands for a tensor in a recipe."""

    value: Value
    layout: Layout


class Options(NamedTuple):
    """What the open block asks of the engine."""

    records: bool
    """Without this, only copies of tagged tensors get recipes."""
    undoes: bool
    describes_saves: bool
    finds_consumers: bool
    model: Model | None
    records_beyond: int = 0
    """If not 0, `records` comes on once the tape holds this many bytes."""


@dataclass(eq=False)
class Packed:
    """What a policy or a hook made of a tensor."""

    policy: Policy
    payload: object
    layout: Layout
    charge: Charge
    prefetched: bool = False
    shift: int = 0
    """How far the original storage was from an aligned address."""


@dataclass(slots=True)
class Notes:
    """What rules and hooks know about a save, beyond what the engine keeps."""

    hooks: Hooks | None = None
    resolved: bool = False
    """Rules and hooks have had their say."""
    parts: tuple[Handle, ...] = ()
    """Accounts for the memory inside a special tensor."""
    consumer: str | None = None
    slot: str | None = None
    node: int | None = None
    output: tuple[Names, Layout] | None = None


class Action:
    """What a recipe that is written in Python does. The engine reads its attributes once."""

    name: str
    views: Sequence[View] = ()
    """Its inputs."""
    work = 0, 0, 0
    """Arithmetic, bytes read and bytes written."""
    exact = True
    overwrites: Value | None = None
    """The input whose storage becomes the result. `run` is given a private copy of it."""

    def __call__(self, inputs: Mapping[int, Storage]) -> Sequence[Tensor]:
        return self.run(lambda view: view.layout.on(inputs[view.value.id]))

    def run(self, read: Read) -> Sequence[Tensor]:
        """Return tensors whose storages are the outputs. `read` gives the inputs."""
        raise NotImplementedError


Read = Callable[[View], Tensor]


class Charge(Protocol):
    """Bytes that count as held for as long as this object lives."""

    nbytes: int


class Model(Protocol):
    """The modules and weights that a model had when it was indexed."""


class Ambient(Protocol):
    """The generators, autocast and default dtype before a call, which its replay gets back."""


@dataclass(frozen=True)
class Value(Protocol):
    """The contents of one storage between two writes."""

    id: int
    nbytes: int
    layout: Layout
    device: torch.device
    origin: Origin
    residence: Residence
    recipe: Recipe | None
    readers: list[Recipe]
    storage: Storage | None
    """Its data, if that is in memory for the tape's sake or anyone else's."""
    packed: Packed | None
    policy: Policy | None
    checksum: Checksum | None
    producer: str | None
    names: Names
    place: tuple[str | None, tuple[tuple[Names, Layout], ...]]
    """The module in which it was first saved, and its tagged saves."""
    save_count: int
    position: int
    """The number of the last node that saved it, or -1."""
    is_mask: bool
    is_defined: bool
    """False if it comes from `torch.empty`, and has not been filled."""
    is_inverted: bool
    """Whether it is rebuilt against the direction of the forward pass."""
    is_buffer_state: bool
    drifts: bool
    """Whether it is rebuilt through an inverse that is not exact."""
    chain_length: int
    """The length of the longest chain of inverses that starts here."""


@dataclass(frozen=True)
class Recipe(Protocol):
    """A way to make one or more values from others."""

    name: str
    inverse: bool
    action: Action | None
    parents: list[Value]
    first_layout: Layout


@dataclass(frozen=True)
class Handle(Protocol):
    """What autograd holds for one save. The data is in `value`, `packed` or `tensor`, if at all."""

    listener: Listener
    value: Value | None
    packed: Packed | None
    tensor: Tensor | None
    """A parameter or a special tensor, held as it is."""
    original: Tensor | None
    """The object that was saved, if it still exists and no policy has changed its data."""
    layout: Layout | None
    device: torch.device
    version: int
    notes: Notes | None
    names: Names | None
    module: str | None
    producer: str | None
    is_parameter: bool
    is_leaf: bool
    """Whether it is, or views, a leaf that needs a gradient, which autograd keeps anyway."""
    is_mask: bool


@dataclass(frozen=True)
class SwapFile(Protocol):
    is_retired: bool
    """Whether it takes nothing more, as after a fork."""


class Listener(Protocol):
    """What the engine leaves to Python: decisions, policies and messages."""

    # In a forward pass.
    def saved(self, handle: Handle, /) -> Notes: ...
    def saved_special(self, handle: Handle, managed: bool, /) -> None:
        """A tensor that is not plain was saved, or one that no limit covers."""

    def node_made(self, results: list[Tensor], /) -> None: ...
    def other_hooks(self, hook: object, delegates: bool, /) -> None:
        """An operator ran under other saved-tensor hooks, or they passed a save on."""

    def side_stream_used(self) -> None: ...
    def is_excluded(self, name: str, /) -> bool: ...
    def prepare_update(
        self, op: Operator, args: Arguments, written: list[tuple[Value, Layout]], /
    ) -> list[Value]:
        """Return the states of buffers that `finish_update` is going to invert."""

    def finish_update(self, result: object, /) -> None: ...
    def apply_rules(self, value: Value, /) -> SavedInfo | None: ...
    def pack_value(self, value: Value, info: SavedInfo | None, /) -> bool:
        """Apply the policy that a rule has assigned. Return False if it declines."""

    # When memory is short.
    def enforce_budget(self) -> None: ...
    def make_room(self) -> None: ...
    def device_used(self, device: torch.device, /) -> None: ...
    def free(self, device: torch.device, nbytes: int, only_if_cheap: bool, /) -> bool: ...
    def ran_out(self, device: torch.device, nbytes: int, /) -> None: ...
    def free_by_any_means(self, device: torch.device, nbytes: int, /) -> bool: ...
    def trim_heap(self, coming: int, /) -> None: ...

    # Far memory.
    def swap_file(self) -> SwapFile | None: ...
    def host_block(self, device: torch.device, nbytes: int, /) -> Tensor | None: ...
    def cannot_move(self, reason: str, /) -> None: ...
    def moved(self, device: torch.device, /) -> None: ...

    # In a backward pass.
    def begin_backward(self) -> None: ...
    def prefetch(self, position: int, /) -> None: ...
    def unpack_value(self, value: Value, /) -> Storage: ...
    def unpack_save(self, handle: Handle, /) -> Tensor: ...

    # Checks.
    def device_checksum(self, storage: Storage, /) -> Tensor: ...
    def compare(self, value: Value, found: Checksum, expected: Checksum, /) -> None: ...
    def finish_checks(self) -> None: ...
    def refuse(self, reason: Refusal, value: Value, /) -> None: ...
    def refuse_written(self, handle: Handle, version: int, /) -> None: ...
    def explain(self, handle: Handle, error: BaseException, /) -> None: ...

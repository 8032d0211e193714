"""The whole interface between the C++ engine and the rest of the tape.

The engine, in `_torch/native`, owns every value, recipe and save. Python reads them through the
properties here, and changes them only through the commands of `Store`, which keep the engine's
invariants. The engine calls back only through `Listener`. A test holds the two to each other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol, cast

import torch

from retape._core.layout import Layout
from retape._torch import native_engine
from retape._torch.extension import Unavailable
from retape._torch.operators import Operator
from retape.saved.info import Hooks, Names, SavedInfo
from retape.saved.policies.base import Policy
from retape.saved.trace import Buffer, Entry, Op

Tensor = torch.Tensor
Storage = torch.UntypedStorage
Checksum = int | Tensor
"""On an accelerator it is a tensor, so that nothing waits for it."""
Timeline = list[tuple[int, bool]]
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

    @property
    def nbytes(self) -> int: ...


class Model(Protocol):
    """The modules and weights that a model had when it was indexed."""


class Ambient(Protocol):
    """The generators, autocast and default dtype before a call, which its replay gets back."""


class Value(Protocol):
    """The contents of one storage between two writes."""

    @property
    def id(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def origin(self) -> Origin: ...
    @property
    def residence(self) -> Residence: ...
    @property
    def recipe(self) -> Recipe | None: ...
    @property
    def readers(self) -> list[Recipe]: ...
    @property
    def storage(self) -> Storage | None:
        """Its data, if that is in memory for the tape's sake or anyone else's."""

    @property
    def packed(self) -> Packed | None: ...
    @property
    def policy(self) -> Policy | None: ...
    @property
    def checksum(self) -> Checksum | None: ...
    @property
    def producer(self) -> str | None: ...
    @property
    def names(self) -> Names: ...
    @property
    def place(self) -> tuple[str | None, tuple[tuple[Names, Layout], ...]]:
        """The module in which it was first saved, and its tagged saves."""

    @property
    def save_count(self) -> int: ...
    @property
    def position(self) -> int:
        """The number of the last node that saved it, or -1."""

    @property
    def is_mask(self) -> bool: ...
    @property
    def is_defined(self) -> bool:
        """False if it comes from `torch.empty`, and has not been filled."""

    @property
    def is_inverted(self) -> bool:
        """Whether it is rebuilt against the direction of the forward pass."""

    @property
    def is_buffer_state(self) -> bool: ...
    @property
    def drifts(self) -> bool:
        """Whether it is rebuilt through an inverse that is not exact."""

    @property
    def chain_length(self) -> int:
        """The length of the longest chain of inverses that starts here."""


class Recipe(Protocol):
    """A way to make one or more values from others."""

    @property
    def name(self) -> str: ...
    @property
    def inverse(self) -> bool: ...
    @property
    def action(self) -> Action | None: ...
    @property
    def parents(self) -> list[Value]: ...
    @property
    def first_layout(self) -> Layout: ...


class Handle(Protocol):
    """What autograd holds for one save. The data is in `value`, `packed` or `tensor`, if at all."""

    @property
    def listener(self) -> Listener: ...
    @property
    def value(self) -> Value | None: ...
    @property
    def packed(self) -> Packed | None: ...
    @property
    def tensor(self) -> Tensor | None:
        """A parameter or a special tensor, held as it is."""

    @property
    def original(self) -> Tensor | None:
        """The object that was saved, if it still exists and no policy has changed its data."""

    @property
    def layout(self) -> Layout | None: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def version(self) -> int: ...
    @property
    def notes(self) -> Notes | None: ...
    @property
    def names(self) -> Names | None: ...
    @property
    def module(self) -> str | None: ...
    @property
    def producer(self) -> str | None: ...
    @property
    def is_parameter(self) -> bool: ...
    @property
    def is_leaf(self) -> bool:
        """Whether it is, or views, a leaf that needs a gradient, which autograd keeps anyway."""

    @property
    def is_mask(self) -> bool: ...


class Limiter(Protocol):
    """Keeps all the tensor memory of one device under a ceiling."""

    @property
    def highest(self) -> int: ...
    @property
    def timeline(self) -> Timeline: ...
    @property
    def shortfall(self) -> tuple[int, str, str]:
        """When the ceiling was most exceeded: the bytes held, the running call and its pass."""

    @property
    def has_large(self) -> bool:
        """Whether it has seen a storage that is large enough to move."""

    @property
    def has_moved(self) -> bool: ...
    def level(self) -> int: ...
    def measure(self) -> None: ...
    def move_out(self, nbytes: int, /) -> bool: ...
    def begin_block(
        self, model: Model | None, others: Iterable[Tensor], is_new_step: bool, /
    ) -> tuple[int, int]:
        """Count the weights, their gradients and `others`.

        Return the bytes of the trained weights, and of those that have no gradient yet.
        """

    def add_lasting(self, tensors: Iterable[Tensor], /) -> None: ...
    def set_ceiling(self, nbytes: int, /) -> None: ...
    def set_moves(self, allowed: bool, /) -> None: ...
    def start_measuring(self) -> None: ...
    def begin_call(self, name: str, arguments: Iterable[Tensor], compiled: bool, /) -> None:
        """Keep the arguments of a region near. Make room for what compiled code allocates."""

    def end_call(self, results: Iterable[Tensor], /) -> None: ...


class SwapFile(Protocol):
    @property
    def is_retired(self) -> bool:
        """Whether it takes nothing more, as after a fork."""


class HostCounter(Protocol):
    """Counts the live CPU tensors that were allocated after it was made."""

    def read(self) -> tuple[int, int]:
        """Return their bytes now, and the most since the last reading."""


class Store(Protocol):
    """One tape's values. Use it inside `locked()` or `working()`, or from a `Listener` method."""

    # The state.
    @property
    def is_open(self) -> bool: ...
    @property
    def is_busy(self) -> bool:
        """Whether the tape's own code is running."""

    @property
    def in_operator(self) -> bool: ...
    @property
    def in_plain_backward(self) -> bool:
        """Whether this thread is in a backward pass that builds no graph for the tape."""

    @property
    def held(self) -> int: ...
    @property
    def budget(self) -> float: ...
    @property
    def in_use(self) -> int:
        """The held bytes that the running node has unpacked. They come on top of the budget."""

    @property
    def backward(self) -> int: ...
    @property
    def differentiable(self) -> bool:
        """Whether the latest backward pass builds a graph."""

    @property
    def node(self) -> int | None: ...
    @property
    def first_id(self) -> int: ...
    @property
    def next_id(self) -> int: ...
    @property
    def fingerprint(self) -> int:
        """Of all that has happened in the latest block. Equal steps give equal fingerprints."""

    @property
    def uses_accelerator(self) -> bool: ...
    @property
    def overwritten_save(self) -> tuple[str, str | None] | None:
        """The first operator of the block that wrote over a save, and its module."""

    # The figures of the report.
    @property
    def forward_ops(self) -> int: ...
    @property
    def replays(self) -> int: ...
    @property
    def replay_flops(self) -> int: ...
    @property
    def replay_seconds(self) -> float: ...
    @property
    def peak(self) -> int: ...
    @property
    def timeline(self) -> Timeline: ...
    @property
    def latest_module(self) -> str | None: ...
    def entries(self, close: bool, /) -> Collection[Entry]:
        """Describe the storages of this forward pass. With `close`, for the last time."""

    # Queries.
    def __len__(self) -> int: ...
    def value(self, id: int, /) -> Value | None: ...
    def evictable(self, id: int, /) -> Value | None: ...
    def identify(self, tensor: Tensor, /) -> Value: ...
    def running_module(self) -> str | None: ...
    def checksum(self, storage: Storage, /) -> Checksum: ...
    def is_spent(self, value: Value, /) -> bool:
        """Whether the latest backward pass has unpacked each of its saves."""

    def waiting_saves(self, value: Value, /) -> list[Handle]: ...
    def tagged_source(self, copy: Value, /) -> Value | None:
        """Return the value, tagged for a rule, that `copy` can be remade from."""

    def take_changes(self) -> tuple[dict[int, Op], dict[int, Buffer], tuple[int, ...]]: ...

    # Blocks and passes.
    def locked(self) -> AbstractContextManager[None]: ...
    def working(self) -> AbstractContextManager[None]:
        """Also run tensor code unrecorded, and free of the caller's autocast or vmap."""

    def hooks(self) -> tuple[Callable[[Tensor], object], Callable[[object], Tensor]]: ...
    def pack(self, tensor: Tensor, /) -> Handle: ...
    def unpack(self, handle: Handle, /) -> Tensor: ...
    def hold_part(self, tensor: Tensor, /) -> Handle:
        """Count a plain tensor inside a special one that was saved."""

    def set_options(self, options: Options, /) -> None: ...
    def begin_block(self) -> None: ...
    def open(self, pack_hook: object, accelerator: torch.device | None, /) -> None:
        """Record this thread's operators."""

    def close(self, keeps_watching: bool, /) -> None: ...
    def start_watching(self) -> None:
        """Keep the limits before each of this thread's operators, outside a block too."""

    def stop_watching(self) -> None: ...
    def end_epoch(self) -> None:
        """Let no later recipe lead to the values so far."""

    def end_forward(self) -> None: ...
    def end_backward(self) -> None: ...
    def poll(self) -> None:
        """Settle the values that the user's code has let go of."""

    def before_update(self, weights: Iterable[Tensor], /) -> None:
        """End the recipes that read weights which an optimizer is about to change."""

    # Rules, limits and packing.
    def tag(self, t: Tensor, name: str, fields: dict[str, object], anchor: bool, /) -> Value:
        """With `anchor`, keep the value so that its copies can be rebuilt from it."""

    def assign(self, value: Value, treatment: Treatment, policy: Policy, /) -> None: ...
    def mark_resolved(self, value: Value, /) -> None: ...
    def settle_again(self, value: Value, /) -> None: ...
    def explain(self, value: Value, reason: str, /) -> None: ...
    def set_budget(self, nbytes: float, /) -> None: ...
    def set_prefetching(self, on: bool, /) -> None: ...
    def expect_peak(self) -> None: ...
    def add_limiter(self, device: torch.device, /) -> Limiter: ...
    def reserve(self, nbytes: int, /) -> Charge: ...
    def fix(self, value: Value, /) -> None:
        """Let no limit evict it."""

    def drop(self, value: Value, /) -> None: ...
    def replace_by_packed(self, value: Value, packed: Packed, /) -> None: ...
    def forget_packed(self, value: Value, /) -> None:
        """Leave it to its recipe, or without one unpack it."""

    def hand_over(
        self, save: Handle, packed: Packed | None, by: tuple[str, str, bool] | None, size: int, /
    ) -> None:
        """Keep `packed` for one save, in place of its value. The last two are for the report."""

    def release_spare_roots(self) -> int:
        """Hold results in place of roots that only their recipes need. Return the bytes freed."""

    # Inverses.
    def own(self, tensor: Tensor, part_of: Value, /) -> Value:
        """Make a root of elements that were copied out of `part_of` in order to rebuild it."""

    def keep_as_root(self, tensor: Tensor, /) -> None: ...
    def seal(self, value: Value, storage: Storage, /) -> None:
        """Take the checksum of a value that is about to be inverted."""

    def invert(self, value: Value, action: Action, /) -> None:
        """Drop `value`, to be rebuilt by `action`."""

    def join_chain(self, value: Value, sources: list[Value], /) -> None: ...
    def follow_state(self, old: Value, storage: Storage, /) -> Value | None:
        """Return the value in `storage`, now held as the state of a buffer that follows `old`."""

    # Regions.
    def before_call(self) -> None: ...
    def enter_region(
        self, tensors: list[Tensor], overwrites: list[int] | None, /
    ) -> Ambient | None:
        """`overwrites` has the places that a repeatable call writes, and is None for any other."""

    def leave_region(self, name: str, compiled: bool, /) -> tuple[str | None, list[int]]:
        """Return why the call cannot run again, if it cannot, and the places that it wrote."""

    def claim_result(self, t: Tensor, first_id: int, producer: str, cause: str, /) -> Value | None:
        """Return the value of a result, if the call made all of it."""

    def record_region(
        self,
        action: Action,
        ambient: Ambient,
        unchanged: list[tuple[Value, Tensor]],
        results: list[tuple[Value, int]],
        /,
    ) -> bool:
        """Return False if it drew random numbers that cannot be drawn again safely."""

    def protect_from_backward(self, handle: Handle, /) -> None:
        """Copy a save that a Function's backward may overwrite, if recipes still need it."""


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


class Engine(Protocol):
    """The C++ module."""

    def new_store(self, listener: Listener, hashes_on_host: bool, /) -> Store: ...
    def index_model(self, model: torch.nn.Module, /) -> Model: ...
    def unusual_weights(self, model: Model, /) -> list[Tensor]:
        """Return the weights that are not plain, and the first on each device."""

    def copy_of(self, storage: Storage, shift: int, /) -> Storage:
        """Return a copy that starts `shift` bytes after an aligned address."""

    def new_swap_file(self, descriptor: int, /) -> SwapFile: ...
    def far_storage(self, block: Tensor, device: torch.device, /) -> Storage:
        """Return a storage of `device` that lies in the pinned `block`."""

    def far_bytes(self, storage: Storage, /) -> int: ...
    def fix_address(self, storage: Storage, /) -> None: ...
    def drop_copies(self, device: torch.device, /) -> None:
        """Free the far copies of storages that are near."""

    def traffic(self, device: torch.device, /) -> tuple[int, int, int]:
        """Return the bytes moved out and back so far, and how many came back ahead of their use."""

    def new_host_counter(self) -> HostCounter: ...
    def set_dry_run(self, is_on: bool, /) -> None:
        """In a dry run, large CPU tensors take no memory, and are not checked, packed or copied."""

    def pack_bits(self, storage: Storage, itemsize: int, /) -> Tensor: ...
    def unpack_bits(self, packed: Tensor, itemsize: int, count: int, /) -> Storage: ...


@functools.cache
def load_engine() -> Engine | Unavailable:
    """Return the engine, building it if need be, or the reason why there is none."""
    try:
        module = native_engine.load(
            layout=Layout, op=Op, buffer=Buffer, entry=Entry, origin=Origin, residence=Residence
        )
    except Unavailable as error:
        return Unavailable(str(error))  # without the frames of whoever came first
    return cast(Engine, module)


def engine() -> Engine:
    """Return the engine, to code that runs only when there is one."""
    found = load_engine()
    assert not isinstance(found, Unavailable)
    return found

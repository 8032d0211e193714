"""The whole interface between the C++ engine and the rest of the tape.

The engine, in `_torch/native`, owns every value, recipe and save. Python reads the fields that
`values` declares, and changes them only through the commands of `Store`, which keep the engine's
invariants. The engine calls back only through `Listener`. A test holds the two to each other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, cast

import torch

from retape._core.layout import Layout
from retape._torch import native_engine
from retape._torch.extension import Unavailable
from retape.saved.policies.base import Policy
from retape.saved.store.values import Action as Action
from retape.saved.store.values import Ambient as Ambient
from retape.saved.store.values import Arguments as Arguments
from retape.saved.store.values import Charge as Charge
from retape.saved.store.values import Checksum as Checksum
from retape.saved.store.values import Handle as Handle
from retape.saved.store.values import Listener as Listener
from retape.saved.store.values import Model as Model
from retape.saved.store.values import Notes as Notes
from retape.saved.store.values import Options as Options
from retape.saved.store.values import Origin as Origin
from retape.saved.store.values import Packed as Packed
from retape.saved.store.values import Read as Read
from retape.saved.store.values import Recipe as Recipe
from retape.saved.store.values import Refusal as Refusal
from retape.saved.store.values import Residence as Residence
from retape.saved.store.values import Storage as Storage
from retape.saved.store.values import SwapFile as SwapFile
from retape.saved.store.values import Tensor as Tensor
from retape.saved.store.values import Treatment as Treatment
from retape.saved.store.values import Value as Value
from retape.saved.store.values import View as View
from retape.saved.trace import Buffer, Entry, Op

Timeline = list[tuple[int, bool]]
"""The bytes over a step, each with whether that was in backward."""


@dataclass(frozen=True)
class Limiter(Protocol):
    """Keeps all the tensor memory of one device under a ceiling."""

    highest: int
    """The most bytes that were measured in this step."""
    timeline: Timeline
    shortfall: tuple[int, str, str]
    """When the ceiling was most exceeded: the bytes held, the running call and its pass."""
    has_large: bool
    """Whether it has seen a storage that is large enough to move."""
    has_moved: bool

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


class HostCounter(Protocol):
    """Counts the live CPU tensors that were allocated after it was made."""

    def read(self) -> tuple[int, int]:
        """Return their bytes now, and the most since the last reading."""


@dataclass(frozen=True)
class Store(Protocol):
    """One tape's values. Use it inside `locked()` or `working()`, or from a `Listener` method."""

    # The state.
    is_open: bool
    is_busy: bool
    """Whether the tape's own code is running."""
    in_operator: bool
    in_plain_backward: bool
    """Whether this thread is in a backward pass that builds no graph for the tape."""
    held: int
    budget: float
    in_use: int
    """The held bytes that the running node has unpacked. They come on top of the budget."""
    backward: int
    """The id of the latest backward pass, or -1."""
    differentiable: bool
    """Whether the latest backward pass builds a graph."""
    node: int | None
    """The number of the running backward node."""
    first_id: int
    """The first id of a value or a recipe in the latest block."""
    next_id: int
    fingerprint: int
    """Of all that has happened in the latest block. Equal steps give equal fingerprints."""
    uses_accelerator: bool
    overwritten_save: tuple[str, str | None] | None
    """The first operator of the block that wrote over a save, and its module."""

    # The figures of the report.
    forward_ops: int
    replays: int
    replay_flops: int
    replay_seconds: float
    peak: int
    timeline: Timeline
    latest_module: str | None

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

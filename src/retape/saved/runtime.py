"""`Runtime`: a tape's store, the parts that decide for it, and the calls that its engine makes."""

import functools
from collections.abc import Callable
from typing import NoReturn, Protocol, TypeVar

import torch

from retape._core.errors import RetapeError
from retape._core.layout import Layout
from retape._core.sizes import format_size
from retape._core.tags import active
from retape._torch import modes
from retape._torch.call_stack import has_gradient_hooks
from retape._torch.operators import Operator
from retape.saved.backend import Backend, Settings
from retape.saved.errors import RestoreError
from retape.saved.info import SavedInfo
from retape.saved.memory import checksum, packing, refusals
from retape.saved.memory.eviction import Evictor
from retape.saved.memory.far import CannotMove, FarMemory
from retape.saved.memory.notes import place_of
from retape.saved.memory.peak import PeakLimit
from retape.saved.memory.placement import Placement
from retape.saved.store import (
    Arguments,
    Checksum,
    Handle,
    Notes,
    Refusal,
    Storage,
    SwapFile,
    Value,
    engine,
)

T = TypeVar("T")


class OpenBlock(Protocol):
    """The calls of the engine that belong to the open `with` block."""

    def saved(self, handle: Handle) -> Notes: ...
    def saved_special(self, handle: Handle, managed: bool) -> None: ...
    def other_hooks(self, hook: object, delegates: bool) -> None: ...
    def node_made(self, results: list[torch.Tensor]) -> None: ...
    def prepare_update(
        self, op: Operator, args: Arguments, written: list[tuple[Value, Layout]]
    ) -> list[Value]: ...
    def finish_update(self, result: object) -> None: ...
    def begin_backward(self) -> None: ...
    def is_recording(self) -> bool: ...
    def wants_weights(self) -> bool: ...


class Runtime(Backend):
    """The engine's `Listener`, which says what each call is for."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.store = store = engine().new_store(self, checksum.HASHES_ON_HOST)
        self.packer = packing.Packer(store, settings.budget)
        self.placement = Placement(store, self.matcher, self.packer)
        self.evictor = Evictor(store, self.packer, settings.budget, settings.spill)
        self.checker = checksum.Checker()
        self.peak: PeakLimit | None = None
        if settings.peak is not None:
            self.peak = PeakLimit(store, self.evictor, settings.peak, settings.may_move)
        self.far = FarMemory(None if settings.spill is None else settings.spill.directory)
        self._ends_step = self.has_side_streams = False
        self.block: OpenBlock | None = None
        self.model: Callable[[], torch.nn.Module | None] = lambda: None
        """A weak reference to the model of the latest block."""

    def refuse_capture(self) -> None:
        if self.settings.is_limited and modes.is_capturing():
            raise RetapeError(
                "A CUDA graph is being captured. It needs the same addresses and kernels in every "
                "step, which a tape with a limit cannot give. Use one or the other."
            )

    # In a forward pass.

    def saved(self, handle: Handle) -> Notes:
        return Notes() if self.block is None else self.block.saved(handle)

    def saved_special(self, handle: Handle, managed: bool) -> None:
        if self.block is not None:
            self.block.saved_special(handle, managed)

    def node_made(self, results: list[torch.Tensor]) -> None:
        if self.block is not None:
            self.block.node_made(results)

    def other_hooks(self, hook: object, delegates: bool) -> None:
        if self.block is not None:
            self.block.other_hooks(hook, delegates)

    def side_stream_used(self) -> None:
        self.refuse_capture()  # which always takes a side stream
        self.has_side_streams = True

    def is_excluded(self, name: str) -> bool:
        return self.matcher.excludes(name, self.store.running_module)

    def prepare_update(
        self, op: Operator, args: Arguments, written: list[tuple[Value, Layout]]
    ) -> list[Value]:
        return [] if self.block is None else self.block.prepare_update(op, args, written)

    def finish_update(self, result: object) -> None:
        if self.block is not None:
            self.block.finish_update(result)

    def apply_rules(self, value: Value) -> SavedInfo | None:
        info = self.placement.resolve(value)
        self.evictor.leave_room_for_transfers()
        return info

    def pack_value(self, value: Value, info: SavedInfo | None) -> bool:
        packed = self.placement.pack(value, info)
        self.evictor.leave_room_for_transfers()
        return packed

    # When memory is short.

    def enforce_budget(self) -> None:
        self.evictor.enforce()

    def make_room(self) -> None:
        self.evictor.make_room()

    def device_used(self, device: torch.device) -> None:
        if self.peak is not None:
            self.peak.add_device(device)

    def free(self, device: torch.device, nbytes: int, only_if_cheap: bool) -> bool:
        return self.peak is not None and self.peak.free(device, nbytes, only_if_cheap)

    def ran_out(self, device: torch.device, nbytes: int) -> None:
        if self.peak is not None:
            self.peak.ran_out(device, nbytes)

    def free_by_any_means(self, device: torch.device, nbytes: int) -> bool:
        return self.evictor.free_by_any_means(device, nbytes)

    def trim_heap(self, coming: int) -> None:
        if self.peak is not None:
            self.peak.trim_heap(coming)

    def _with_room(self, work: Callable[[], T]) -> T:
        return work() if self.peak is None else self.peak.with_room(work)

    def needs_every_call(self) -> bool:
        """Whether the limits have to see the operators that follow a block."""
        if self.peak is not None and self.peak.needs_every_call():
            return True
        return self.settings.is_limited and self.store.uses_accelerator

    # Far memory.

    def swap_file(self) -> SwapFile | None:
        try:
            return self.far.swap_file()
        except CannotMove as error:
            self.cannot_move(str(error))
            return None

    def host_block(self, device: torch.device, nbytes: int) -> torch.Tensor | None:
        try:
            with self.store.working():
                return self.far.host_block(device, nbytes)
        except CannotMove as error:
            self._warn_of_no_moves(f"from {device} to the host, because {error}.")
            return None

    def cannot_move(self, reason: str) -> None:
        self._warn_of_no_moves(
            f"to {self.far.directory or 'a file'}: {reason}. Free some space, or choose another "
            'place with spill=Offload("disk", directory=...).'
        )

    def _warn_of_no_moves(self, where: str) -> None:
        message = f"Nothing is lost, but the peak may be exceeded: tensors cannot move {where}"
        self.warn_once(message, "cannot move")

    def moved(self, device: torch.device) -> None:
        self.far.announce(device)

    # In a backward pass.

    def begin_backward(self) -> None:
        self.refuse_capture()
        self.checker.begin_pass(functools.partial(_has_hooks, self.model))
        if self.block is not None:
            self.block.begin_backward()
        else:
            self._begin_late_backward()
        if self.peak is not None:
            self.peak.set_ceilings()  # the window for transfers may have grown
        modes.after_backward(self._end_backward)

    def _begin_late_backward(self) -> None:
        """Count the inputs that their owners have let go of since the block."""
        self.store.poll()
        self.evictor.enforce()
        floor, budget = self.evictor.take_floor(), self.settings.budget
        if self.store.differentiable and self.settings.is_limited:
            self.warn_once(
                "A backward pass with create_graph=True is running after the block, so what it "
                "saves is outside the tape's limit. Run it inside `with tape:`."
            )
        elif floor and budget is not None:
            self.warn_once(
                f"The tape holds {format_size(floor)}, over its budget of "
                f"{format_size(budget)}: it is now the only owner of inputs that it cannot "
                "recompute. Raise the budget, give spill=, or compute them inside the block.",
                "late inputs",
            )

    def _end_backward(self) -> None:
        with self.store.working():
            self.store.end_backward()
            self._with_room(self.checker.end_pass)
        self.after_backward()

    def after_backward(self) -> None:
        return None

    def after_optimizer(self) -> None:
        return None

    def prefetch(self, position: int) -> None:
        self.packer.prefetch(position)

    def unpack_value(self, value: Value) -> Storage:
        return packing.unpack_value(value)

    def unpack_save(self, handle: Handle) -> torch.Tensor:
        return packing.unpack_save(handle)

    # Checks.

    def device_checksum(self, storage: Storage) -> torch.Tensor:
        with self.store.working():
            return self._with_room(lambda: checksum.on_device(storage))

    def compare(self, value: Value, found: Checksum, expected: Checksum) -> None:
        self.checker.check(found, expected, refusals.Mismatch(value))

    def finish_checks(self) -> None:
        self.checker.finish()

    def refuse(self, reason: Refusal, value: Value) -> NoReturn:
        raise refusals.unusable(reason, value)

    def refuse_written(self, handle: Handle, version: int) -> NoReturn:
        raise refusals.written(place_of(handle), version, handle.version)

    def explain(self, handle: Handle, error: BaseException) -> None:
        if isinstance(error, RestoreError):
            error.args = (f"Cannot restore {place_of(handle)}. {error}",)

    # Optimizers.

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        super().before_step(optimizer)
        store = self.store
        # A thread is watched by one store at a time, and an open block's comes first.
        may_watch = active.listener is None or self.block is not None
        self._ends_step = may_watch and self.peak is not None and self.peak.before_step(optimizer)
        # Inside a block the recorder sees the writes themselves.
        between_passes = len(store) and not store.is_open
        if not (between_passes or self.checker.is_waiting()):
            return  # without the lock, which another thread's block may hold
        with store.working():
            if between_passes:
                weights = (p for group in optimizer.param_groups for p in group["params"])
                store.before_update(p for p in weights if p.grad is not None)
                self.evictor.make_room()
            # An optimizer that steps inside backward must not get ahead of the verdict.
            self.checker.finish()

    def after_step(self) -> None:
        if self.peak is not None and self._ends_step:
            with self.store.locked():
                self.peak.measure()
            self.after_optimizer()
        if not self.store.is_open and not len(self.store):
            self.store.stop_watching()


def _has_hooks(model: Callable[[], torch.nn.Module | None]) -> bool:
    net = model()
    return net is not None and has_gradient_hooks(net)

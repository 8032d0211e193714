"""`Runtime`: the back end that runs on the engine, and the `Listener` that the engine calls."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from retape._core.errors import RetapeError
from retape._core.layout import layout_of
from retape._core.tags import active
from retape._torch import modes
from retape._torch.call_stack import has_gradient_hooks
from retape._torch.saved_slots import node_number, node_of, packed_objects
from retape._torch.storage import inner_tensors, kind_of
from retape.saved.advice import Adviser
from retape.saved.backend import Backend, Settings
from retape.saved.info import SavedInfo, hooks_name
from retape.saved.inverse.undo import Buffers
from retape.saved.memory import checksum, packing, refusals
from retape.saved.memory.eviction import Evictor
from retape.saved.memory.far import CannotMove, FarMemory
from retape.saved.memory.meters import lasting_storages
from retape.saved.memory.peak import PeakLimit
from retape.saved.memory.placement import Placement, notes_of
from retape.saved.report import Moves, Report, Resident
from retape.saved.store import Checksum, Handle, Notes, Storage, SwapFile, Value, engine

T = TypeVar("T")


class Runtime(Backend):
    """`store.Listener` documents the methods that the engine calls."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        store = engine().new_store(self, checksum.HASHES_ON_HOST)
        self.store = store
        self.packer = packing.Packer(store, settings.budget)
        self.placement = Placement(store, self.matcher, self.packer, self.warn_once)
        self.evictor = Evictor(store, self.packer, settings.budget, settings.spill)
        self.checker = checksum.Checker()
        self.peak: PeakLimit | None = None
        if settings.peak is not None:
            self.peak = PeakLimit(store, self.evictor, settings.peak, settings.may_move)
        self.far = FarMemory(None if settings.spill is None else settings.spill.directory)
        self.adviser = Adviser(settings, store, self.evictor, self.peak, self.warn_once)
        self.model: Callable[[], torch.nn.Module | None] = lambda: None
        """A weak reference to the model of the latest block."""
        self.in_block = self.is_second_order = self._ends_step = False
        self.residents_at_step: list[Resident] | None = None
        """Taken before the gradients are freed, in a step that is slow anyway for its moves."""

        # The engine's calls that one part answers alone.
        buffers = Buffers(store, self.placement)
        self.prepare_update = buffers.prepare_update
        self.finish_update = buffers.finish_update
        self.saved = self.placement.saved
        self.enforce_budget = self.evictor.enforce
        self.make_room = self.evictor.make_room
        self.free_by_any_means = self.evictor.free_by_any_means
        self.moved = self.far.announce
        self.prefetch = self.packer.prefetch
        self.unpack_value = packing.unpack_value
        self.unpack_save = packing.unpack_save
        self.finish_checks = self.checker.finish
        self.refuse = refusals.refuse
        self.refuse_written = refusals.refuse_written
        self.explain = refusals.explain
        if self.peak is not None:  # without a peak, the engine makes none of these
            self.device_used = self.peak.add_device
            self.free = self.peak.free
            self.trim_heap = self.peak.trim_heap

    def refuse_capture(self) -> None:
        if self.settings.is_limited and modes.is_capturing():
            raise RetapeError(
                "A CUDA graph is being captured. It needs the same addresses and kernels in every "
                "step, which a tape with a limit cannot give. Use one or the other."
            )

    # In a forward pass.

    @modes.never_compile
    def saved_special(self, handle: Handle, managed: bool) -> None:
        if not self.in_block:
            return
        with self.store.working():
            if not managed:
                self.tally.unmanaged["saves made during backward"] += 1
                self.placement.resolve_held(handle)
            elif not handle.is_parameter and handle.tensor is not None:
                parts = inner_tensors(handle.tensor)
                notes_of(handle).parts = tuple(map(self.store.hold_part, parts))

    @modes.never_compile
    def node_made(self, results: list[torch.Tensor]) -> None:
        """Fill in consumer and slot on the saves of the nodes that have just made `results`."""
        for tensor in results:
            node, kind = node_of(tensor), kind_of(tensor)
            if node is None:
                continue
            for slot, handle in packed_objects(node):
                notes = getattr(handle, "notes", None)
                if type(notes) is not Notes or getattr(handle, "listener", None) is not self:
                    continue
                if notes.consumer is not None:
                    break
                notes.consumer = type(node).__name__
                notes.slot, notes.node = slot, node_number(node)
                if kind is not None:
                    notes.output = self.store.identify(tensor).names, layout_of(tensor, kind)

    def other_hooks(self, hook: object, delegates: bool) -> None:
        if self.in_block:
            self.tally.count_other_hooks(hooks_name(hook), delegates)

    def side_stream_used(self) -> None:
        self.refuse_capture()  # a capture always takes a side stream
        self.adviser.has_side_streams = True

    def is_excluded(self, name: str) -> bool:
        return self.matcher.excludes(name, self.store.running_module)

    def apply_rules(self, value: Value) -> SavedInfo | None:
        info = self.placement.resolve(value)
        self.evictor.leave_room_for_transfers()
        return info

    def pack_value(self, value: Value, info: SavedInfo | None) -> bool:
        packed = self.placement.pack(value, info)
        self.evictor.leave_room_for_transfers()
        return packed

    def end_forward(self) -> None:
        """Settle every save. Called when the block ends, and when backward starts inside it."""
        with self.store.working():
            self.placement.flush(everything=True)
            self.store.end_forward()
            self.packer.end_forward()
            self.tally.add(self.store.entries(True))
        self.adviser.check_budget(self.tally, self.is_second_order)

    def after_block(self) -> None:
        self.adviser.after_block(self.tally, self.model())

    # Under a peak.

    def ran_out(self, device: torch.device, nbytes: int) -> None:
        if self.peak is not None:
            self.peak.ran_out(device, nbytes)

    def _with_room(self, work: Callable[[], T]) -> T:
        return work() if self.peak is None else self.peak.with_room(work)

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
            self.adviser.cannot_move(f"from {device} to the host, because {error}.")
            return None

    def cannot_move(self, reason: str) -> None:
        self.adviser.cannot_move(
            f"to {self.far.directory or 'a file'}: {reason}. Free some space, or choose another "
            'place with spill=Offload("disk", directory=...).'
        )

    # In a backward pass.

    def begin_backward(self) -> None:
        self.refuse_capture()
        self.checker.begin_pass(functools.partial(_has_hooks, self.model))
        if not self.in_block:
            self.store.poll()  # the owner of an input may have let go since the block
            self.evictor.enforce()
            self.adviser.before_late_backward()
        elif self.store.differentiable:
            self.is_second_order = True  # this pass is one more part of the forward pass
        else:
            self.end_forward()
        if self.peak is not None:
            self.peak.set_ceilings()  # the window for transfers may have grown
        modes.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        with self.store.working():
            self.store.end_backward()
            self._with_room(self.checker.end_pass)
        self.adviser.after_backward(self.tally, self.model(), self.far.has_announced)

    def device_checksum(self, storage: Storage) -> torch.Tensor:
        with self.store.working():
            return self._with_room(lambda: checksum.on_device(storage))

    def compare(self, value: Value, found: Checksum, expected: Checksum) -> None:
        self.checker.check(found, expected, refusals.Mismatch(value))

    # Around an optimizer's step.

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        super().before_step(optimizer)
        store = self.store
        # A thread is watched by one store at a time, and an open block's comes first.
        may_watch = active.listener is None or self.in_block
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
            # An optimizer that steps inside backward must not use unchecked gradients.
            self.checker.finish()

    def after_step(self) -> None:
        if self.peak is not None and self._ends_step:
            with self.store.locked():
                self.peak.measure()
            fullest = self.peak.fullest()
            if fullest is not None and fullest.limiter.has_moved:
                self.residents_at_step = self._residents(fullest.device)
            self.adviser.warn_of_peak(self.tally, self.model())
        if not self.store.is_open and not len(self.store):
            self.store.stop_watching()

    # Figures for the tape.

    def overwritten_save(self) -> str | None:
        if self.store.overwritten_save is None:
            return None
        operator, module = self.store.overwritten_save
        return operator + (f" in module {module!r}" if module else "")

    def held_bytes(self) -> int:
        with self.store.locked():
            if not self.store.is_open:
                self.store.poll()
            return self.store.held

    def report(self) -> Report:
        store = self.store
        with store.locked():
            report = Report(
                rows=self.tally.rows(store.entries(False)),
                budget=self.settings.budget,
                peak_bytes=store.peak,
                forward_ops=store.forward_ops,
                replayed_ops=store.replays,
                replayed_flops=store.replay_flops,
                replay_seconds=store.replay_seconds,
                unmanaged=dict(self.tally.unmanaged),
                timeline=tuple((max(held, 0), backward) for held, backward in store.timeline),
            )
            fullest = None if self.peak is None else self.peak.fullest()
            if fullest is None:
                return report
            saved, held = report.by("action").get("Offload", (0, 0))
            activations = Resident("activations", report.held_bytes, max(saved - held, 0))
            lasting = self.residents_at_step or self._residents(fullest.device)
            traffic = fullest.traffic()
            return dataclasses.replace(
                report,
                memory_limit=fullest.limit,
                memory_timeline=tuple(fullest.limiter.timeline),
                residents=(*lasting, activations),
                moves=Moves(self.far.describe(fullest.device), *traffic) if any(traffic) else None,
            )

    def _residents(self, device: torch.device) -> list[Resident]:
        found = []
        for kind, storages in lasting_storages(self.model(), device).items():
            far = sum(map(engine().far_bytes, storages))
            found.append(Resident(kind, sum(s.nbytes() for s in storages) - far, far))
        return found


def _has_hooks(model: Callable[[], torch.nn.Module | None]) -> bool:
    net = model()
    return net is not None and has_gradient_hooks(net)

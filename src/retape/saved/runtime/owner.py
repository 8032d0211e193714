"""`Runtime`: the state of one tape over all its live graphs, and the calls that its engine makes.

The engine handles the common case alone. Whatever takes a decision, a policy or a message, it asks
for by calling a method here, by name.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from retape._core.errors import RetapeError, RetapeWarning
from retape._core.sizes import format_size
from retape._torch import modes
from retape._torch.call_stack import has_gradient_hooks
from retape._torch.storage import kind_of
from retape.saved.errors import RestoreError
from retape.saved.policies.offload import Offload
from retape.saved.rules import Matcher, Rule
from retape.saved.runtime import checksum, packing, refusals
from retape.saved.runtime.engine import Engine, Handle, Storage, Value
from retape.saved.runtime.eviction import Evictor
from retape.saved.runtime.notes import Hooks, place_of
from retape.saved.runtime.peak import meters
from retape.saved.runtime.peak.gauge import Gauge, Peak
from retape.saved.runtime.placement import Placement
from retape.saved.runtime.roots import Roots

_SIDE_STREAM_SLACK = 1.25
"""FSDP2 runs a few operators on side streams in every step, which is worth no warning."""


class Block(Protocol):
    """The open `with` block."""

    def saved(self, handle: Handle) -> None: ...
    def saved_as_is(self, handle: Handle, managed: bool) -> None: ...
    def meet(self, hook: object, delegates: bool) -> None: ...
    def begin_backward(self) -> None: ...
    def wants_weights(self) -> bool: ...


class StepWatcher(Protocol):
    def before_step(self, optimizer: torch.optim.Optimizer) -> None: ...


class Runtime:
    def __init__(
        self,
        engine: Engine,
        rules: tuple[Rule, ...] = (),
        budget: int | None = None,
        spill: Offload | None = None,
        peak: Peak | None = None,
    ) -> None:
        self.engine, self.budget, self.spill = engine, budget, spill
        self.store = store = engine.store(self, checksum.HOST)
        self.matcher = Matcher(rules)
        self.packer = packing.Packer(store, budget)
        self.roots = Roots(store)
        self.placement = Placement(store, self.matcher, self.packer, self.roots)
        self.evictor = Evictor(store, self.packer, self.roots, budget, spill)
        self.checker = checksum.Checker()
        self.block: Block | None = None
        self.gauge: Gauge | None = None
        if peak is not None:
            self.gauge = Gauge(store, self.evictor, peak, engine.native)
            store.make_eager()
        self.after_backward: Callable[[Runtime], None] | None = None
        self.model: Callable[[], torch.nn.Module | None] = lambda: None
        """A weak reference to the model of the latest block."""
        self.step_watchers: weakref.WeakSet[StepWatcher] = weakref.WeakSet()
        self._warned: set[str] = set()

    @property
    def is_limited(self) -> bool:
        return self.budget is not None or self.gauge is not None

    def working(self) -> AbstractContextManager[None]:
        return self.store.working()

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic := topic or message) not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RetapeWarning, stacklevel=2)

    def refuse_capture(self) -> None:
        if self.is_limited and modes.is_capturing():
            raise RetapeError(
                "A CUDA graph is being captured. It needs the same addresses and kernels in every "
                "step, which a tape with a limit cannot give. Use one or the other."
            )

    # Calls in a forward pass.

    def saved(self, handle: Handle) -> None:
        if self.block is not None:
            self.block.saved(handle)

    def saved_as_is(self, handle: Handle, managed: bool) -> None:
        if self.block is not None:
            self.block.saved_as_is(handle, managed)

    def meet(self, hook: object, delegates: bool) -> None:
        if self.block is not None:
            self.block.meet(hook, delegates)

    def settle(self, value: Value, final: bool) -> None:
        if final or self.evictor.is_at_home():
            with self.working():
                self.placement.settle(value, final)
            self.store.limit = self.evictor.limit()

    def enforce(self) -> None:
        if self.evictor.is_at_home():
            return self.evictor.enforce()
        self.refuse_capture()  # which always takes a side stream
        if self.budget is not None and self.store.held > _SIDE_STREAM_SLACK * self.budget:
            self.warn_once(
                f"The tape is over its budget of {format_size(self.budget)}, because operators are "
                "running on another stream than the one that the block was opened on, and it "
                "cannot evict from there. Open the block on the stream that does the work."
            )

    def free(self, nbytes: int) -> bool:
        return self.gauge is not None and self.gauge.free(nbytes)

    def tidy(self, coming: int) -> None:
        if self.gauge is not None:
            self.gauge.tidy(coming)

    def device_checksum(self, storage: Storage) -> torch.Tensor:
        with self.working():
            return checksum.on_device(storage)

    # Calls in a backward pass.

    def begin_backward(self) -> None:
        self.refuse_capture()
        self.checker.begin_pass(functools.partial(_may_use_gradients_early, self.model))
        if self.block is not None:
            self.block.begin_backward()
        else:
            self._begin_late_backward()
        if self.gauge is not None:
            self.gauge.begin_backward()
        modes.after_backward(self._end_backward)

    def _begin_late_backward(self) -> None:
        """Count the inputs that their owners have let go of since the block."""
        store = self.store
        store.poll(True)
        floor, self.evictor.floor = self.evictor.floor, 0
        if store.differentiable and self.is_limited:
            self.warn_once(
                "A backward pass with create_graph=True is running after the block, so what it "
                "saves is outside the tape's limit. Run it inside `with tape:`."
            )
        elif floor and self.budget is not None:
            self.warn_once(
                f"The tape holds {format_size(floor)}, over its budget of "
                f"{format_size(self.budget)}: it is now the only owner of inputs that it cannot "
                "recompute. Raise the budget, give spill=, or compute them inside the block.",
                "late inputs",
            )

    def _end_backward(self) -> None:
        store = self.store
        with self.working():
            store.enter_node(None)
            self.evictor.make_room()
            store.sample(store.held, True)
            self.checker.end_pass()
        if self.gauge is not None:
            self.gauge.dial.end_backward()
        if self.after_backward is not None:
            self.after_backward(self)

    def make_room(self) -> None:
        self.evictor.make_room()

    def prefetch(self, position: int) -> None:
        self.packer.prefetch(position)

    unpacked = staticmethod(packing.unpacked)
    copy_of = staticmethod(packing.copy_of)

    def restore(self, handle: Handle) -> torch.Tensor:
        """Return a save that was packed by itself, or whose shape alone is read."""
        packed, layout = handle.packed, handle.layout
        if packed is None:
            assert layout is not None
            dtype, size, stride = layout[:3]
            return torch.empty_strided(size, stride, dtype=dtype, device=handle.device)
        tensor = packing.call_unpack(packed)
        if layout is None or isinstance(packed.policy, Hooks):
            return tensor
        if not packed.layout.is_dense():
            return tensor.to(handle.device).expand(layout.size)
        return layout._replace(offset=0).on(
            packing.as_storage(tensor, packed.layout, handle.device)
        )

    def compare(self, value: Value, found: Any, packed: packing.Packed | None) -> None:
        self.checker.check(found, value.checksum, refusals.Mismatch(value, packed))

    def finish_checks(self) -> None:
        self.checker.finish()

    def refuse(self, how: str, value: Value) -> NoReturn:
        raise refusals.unusable(how, value)

    def refuse_written(self, handle: Handle, version: int) -> NoReturn:
        raise refusals.written(handle, version)

    def explain(self, handle: Handle, error: BaseException) -> None:
        if isinstance(error, RestoreError):
            error.args = (f"Cannot restore {place_of(handle)}. {error}",)

    # Optimizers.

    def guard_parameters(self) -> None:
        """From now on, end the recipes that read a parameter before an optimizer changes it."""
        global _hook
        _guarded.add(self)
        if _hook is None:
            _hook = register_optimizer_step_pre_hook(_before_step)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        store = self.store
        for watcher in list(self.step_watchers):
            watcher.before_step(optimizer)
        # Inside a block the recorder sees the writes themselves.
        between_passes = len(store) and not store.open
        if not (between_passes or self.checker.is_waiting()):
            return  # without the lock, which another thread's block may hold
        with self.working():
            if between_passes:
                groups = optimizer.param_groups
                stepped = (p for group in groups for p in group["params"] if p.grad is not None)
                found = (store.find(p.untyped_storage()) for p in stepped if kind_of(p) is not None)
                roots = [value for value in found if value is not None and value.is_read()]
                if roots and not self.roots.release(roots):
                    for root in roots:
                        self.roots.preserve(root)
                        root.unlink()
                self.evictor.make_room()
            # An optimizer that steps inside backward must not get ahead of the verdict.
            self.checker.finish()


def _may_use_gradients_early(model: Callable[[], torch.nn.Module | None]) -> bool:
    """Whether a hook, or another rank, may be handed a gradient before backward has ended."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return True
    return (net := model()) is not None and has_gradient_hooks(net)


_guarded: weakref.WeakSet[Runtime] = weakref.WeakSet()
_hook: Any = None


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():  # the version check and the checksum still stand
        meters.note_optimizer(optimizer)
        for runtime in list(_guarded):
            runtime.before_step(optimizer)
        checksum.finish_all()

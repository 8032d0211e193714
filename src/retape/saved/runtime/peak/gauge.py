"""Keeping all the tensor memory of a device under a peak.

The gauge sets the limit of each step, estimates the calls that are new, and decides what may go.
What runs for every call is the engine's dial.
"""

import weakref
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from retape._core.errors import UsageError
from retape._torch.call_stack import weights_of
from retape._torch.operators import Operator
from retape._torch.storage import inner_tensors
from retape.saved.runtime.engine import Store
from retape.saved.runtime.eviction import Evictor
from retape.saved.runtime.peak import meters, needs
from retape.saved.runtime.peak.needs import Need

Peak = int | float | str
"""Bytes, a share of the device, or "auto"."""

_MOST_PASSES = 2
_REMEMBERED = 2**16


class Gauge:
    def __init__(self, store: Store, evictor: Evictor, peak: Peak, native: Any) -> None:
        self._store, self._evictor, self._native, self.peak = store, evictor, native, peak
        self.dial = store.make_dial()
        self.device: torch.device | None = None
        self._meter: meters.Meter
        self._needs: dict[int, Need] = {}
        self._weights: list[weakref.ref[torch.Tensor]] = []
        self.limit = self._ceiling = 0
        self._coming = 0
        """The gradients that backward has yet to make."""
        self._most = 0
        """The highest of the earlier steps."""

    def weights(self) -> list[torch.Tensor]:
        """Return the parameters and buffers that the model had when the block began."""
        return [weight for reference in self._weights if (weight := reference()) is not None]

    def begin_block(self, model: torch.nn.Module | None) -> None:
        weights = [] if model is None else weights_of(model)
        if (device := meters.device_of(weights)) != self.device:
            if device.type == "cpu" and model is None and self.peak != "auto":
                raise UsageError(
                    "On the CPU no allocator knows what the weights take, so peak= needs the "
                    "model: Tape(peak=..., model=model)."
                )
            self._meter, self.device = meters.meter_of(device, self._native), device
        meter, dial = self._meter, self.dial
        self._weights, self._most = list(map(weakref.ref, weights)), max(self._most, dial.highest)
        dial.counter = meter.begin(self._store.held)
        dial.lasting = meter.uncounted(weights)
        level = dial.lasting + dial.counter.read()[0]
        if self.peak == "auto":
            # Rounded, so that the plan of one step serves the next.
            reachable = meter.reachable(level, self._most)
            self.limit = reachable >> (shift := max(reachable.bit_length() - 7, 0)) << shift
        else:
            self.limit = (
                self.peak if type(self.peak) is int else int(float(self.peak) * meter.total())
            )
        waiting = {id(w): w for w in weights if w.requires_grad and w.is_leaf and w.grad is None}
        self._coming = sum(w.numel() * w.itemsize for w in waiting.values() if not is_lazy(w))
        self._ceiling = self.limit - int(meter.margin * max(self.limit - level, 0))
        # By the power of two, so that the plan of one step serves the next.
        self._evictor.fit_window(1 << (max(self.limit - level - self._coming, 1).bit_length() - 1))
        self._leave_room_for_transfers()
        dial.begin_block()

    def _leave_room_for_transfers(self) -> None:
        """What comes back from slower memory is not announced to the dial."""
        self.dial.ceiling = self._ceiling - self._evictor.transfer_room()

    def before_operator(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> None:
        if (need := self._needs.get(key := hash(_signature(op, args, kwargs)))) is None:
            if len(self._needs) > _REMEMBERED:
                self._needs.clear()
            with self._store.working():
                need = self._needs[key] = needs.of_operator(op, args, kwargs)
        self.dial.before_operator(*need)

    def before_function(self, name: str, inputs: list[torch.Tensor]) -> None:
        self.dial.before_function(name, needs.of_tensors(name, inputs, 0, False).forward)

    def after_function(self, name: str, inputs: list[torch.Tensor], results: list[Any]) -> None:
        given = {id(tensor) for tensor in inputs}
        made = (
            item for item in results if isinstance(item, torch.Tensor) and id(item) not in given
        )
        parts = (part for tensor in made for part in inner_tensors(tensor))
        written = sum(min(part.nbytes, part.untyped_storage().nbytes()) for part in parts)
        self.dial.after_function(name, needs.of_tensors(name, inputs, written, True).backward)

    def begin_backward(self) -> None:
        """Gradients or optimizer state may have come or gone since the block began."""
        self.dial.in_backward, self.dial.lasting = True, self._meter.uncounted(self.weights())
        self._leave_room_for_transfers()  # The window may have grown.

    def free(self, nbytes: int) -> bool:
        if self._evictor.free(nbytes, self._coming):
            return True
        # A second replay is worth it only while the peak holds, and backward is not thrashing.
        store, dial = self._store, self.dial
        holds = dial.in_backward and dial.highest <= self.limit
        again = holds and store.replays < _MOST_PASSES * store.forward_ops
        return again and self._evictor.free(nbytes, 0, again=True)

    def tidy(self, coming: int) -> None:
        self._meter.tidy(max(self._most, self.dial.highest), coming)


def _signature(op: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    found: list[Any] = [id(op), torch.is_grad_enabled()]
    for arg in (*args, *kwargs.values()):
        for item in arg if type(arg) is list else (arg,):
            if isinstance(item, torch.Tensor):
                found += () if item.is_nested else item.shape, item.dtype, item.requires_grad
            elif isinstance(item, int | float | torch.dtype):
                found.append(item)
    return tuple(found)

"""Keeping all the tensor memory of a device under a peak.

Before each operator, each step of a replay and each backward node that unpacks, the gauge reads the
meter, adds what that call is expected to take, and has the difference evicted. So nothing goes
until its room is wanted, and the room that gradients will take is used until they come.

A node that saved nothing gives the tape no chance to act. Its need is added to that of the node
before it in backward that did save something.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from retape._core.errors import UsageError
from retape._torch import modes
from retape._torch.call_stack import weights_of
from retape._torch.operators import Operator
from retape._torch.storage import inner_tensors
from retape.saved.runtime.engine import Store
from retape.saved.runtime.eviction import Evictor
from retape.saved.runtime.peak import meters, needs
from retape.saved.runtime.peak.needs import Kind, Need

Peak = int | float | str
"""Bytes, a share of the device, or "auto"."""

_TIDY_EVERY = 2**25
_MOST_PASSES = 2
_REMEMBERED = 2**16
_TIMELINE = 512


class Gauge:
    def __init__(self, store: Store, evictor: Evictor, peak: Peak, native: Any) -> None:
        self._store, self._evictor, self._native, self.peak = store, evictor, native, peak
        self.device: torch.device | None = None
        self._meter: meters.Meter
        self._ratios: needs.Ratios
        self._needs: dict[int, Need] = {}
        """By the native engine's hash of an operator and its shapes."""
        self._asked: int | None = None
        self._nodes: dict[int, tuple[Kind, int]] = {}
        self._trailing, self._latest, self._saves = 0, Need("", 0, 0), 0
        self._running: tuple[needs.Ratio, int, int] | None = None
        self.model: Callable[[], torch.nn.Module | None] = lambda: None
        self.limit = self._ceiling = 0
        self._coming = 0
        """The gradients that backward has yet to make."""
        self.highest = self.held_then = 0
        """The most that was measured in this step, and what the tape held at that time."""
        self.during, self._in_backward = "", False
        self.timeline: list[tuple[int, bool]] = []
        self._stride, self._ticks, self._highest_lately, self._untidy = 1, 0, 0, 0

    def begin_block(self, model: torch.nn.Module | None) -> None:
        if (device := meters.device_of(model)) != self.device:
            on_host = device.type == "cpu"
            if on_host and model is None and self.peak != "auto":
                raise UsageError(
                    "On the CPU no allocator knows what the weights take, so peak= needs the "
                    "model: Tape(peak=..., model=model)."
                )
            if not on_host and not hasattr(torch.get_device_module(device), "mem_get_info"):
                raise UsageError(f"torch cannot measure memory on {device.type}. Use budget=.")
            self._meter = (
                meters.HostMeter(self._native)
                if on_host
                else meters.DeviceMeter(device, self._native)
            )
            self._ratios = needs.Ratios(sees_peaks=self._native is not None or not on_host)
            self.device = device
        meter, store = self._meter, self._store
        self.model = (lambda: None) if model is None else weakref.ref(model)
        meter.begin(model, store.held)
        self._read = meter.read
        if self.peak == "auto":
            # Rounded, so that the plan of one step serves the next.
            reachable = meter.reachable()
            self.limit = reachable >> (shift := max(reachable.bit_length() - 7, 0)) << shift
        else:
            self.limit = (
                self.peak if type(self.peak) is int else int(float(self.peak) * meter.total())
            )
        level = meter.read()[0]
        weights = [] if model is None else weights_of(model)
        waiting = {id(w): w for w in weights if w.requires_grad and w.is_leaf and w.grad is None}
        self._coming = sum(w.numel() * w.itemsize for w in waiting.values() if not is_lazy(w))
        self._ceiling = self.limit - int(meter.margin * max(self.limit - level, 0))
        if not len(store) or len(self._nodes) > 4 * _REMEMBERED:
            self._nodes.clear()
        self._trailing, self._running, self.highest, self._in_backward = 0, None, 0, False
        self._stride = max(self._stride // (1 + (len(self.timeline) < _TIMELINE // 2)), 1)
        self.timeline, self._ticks, self._highest_lately = [], 0, 0

    def before_known(self, key: int) -> bool:
        """Make room for an operator that has been seen with these shapes, if it has."""
        if (need := self._needs.get(key)) is None:
            self._asked = key
            return False
        if need.backward:
            self._note_node(need, modes.sequence_number() + 1)
        self._expect(("forward", need.name), need.forward)
        return True

    def before_operator(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> None:
        key, self._asked = self._asked, None
        key = hash(_signature(op, args, kwargs)) if key is None else key
        if (need := self._needs.get(key)) is None:
            if len(self._needs) > _REMEMBERED:
                self._needs.clear()
            with self._store.working():
                need = self._needs[key] = needs.of_operator(op, args, kwargs)
        if need.backward:
            self._note_node(need, modes.sequence_number())
        self._expect(("forward", need.name), need.forward)

    def before_function(self, name: str, inputs: list[torch.Tensor]) -> None:
        self._expect(("forward", name), needs.of_tensors(name, inputs, 0, False).forward)

    def after_function(self, name: str, inputs: list[torch.Tensor], results: list[Any]) -> None:
        given = {id(tensor) for tensor in inputs}
        made = (
            item for item in results if isinstance(item, torch.Tensor) and id(item) not in given
        )
        written = sum(part.nbytes for tensor in made for part in inner_tensors(tensor))
        self._note_node(needs.of_tensors(name, inputs, written, True), modes.sequence_number())

    def _note_node(self, need: Need, position: int) -> None:
        saves, latest = self._store.saves_made, self._latest
        # Whether the latest node saved, or this one, is not known yet, so its need counts anyway.
        self._trailing = latest.backward + (0 if saves != self._saves else self._trailing)
        self._nodes[position] = ("backward", latest.name, need.name), need.backward + self._trailing
        self._latest, self._saves = need, saves

    def end_forward(self) -> None:
        self._ticks = 0
        unannounced = self._store.saves_made == self._saves
        self._expect(
            ("backward", "the loss"), unannounced * (self._latest.backward + self._trailing)
        )

    def begin_backward(self) -> None:
        self._in_backward = True
        if self.device is not None:
            self._meter.recount(self.model())

    def before_node(self, position: int) -> None:
        nodes = self._nodes
        if node := nodes.get(position) or nodes.get(position - 1) or nodes.get(position + 1):
            self._expect(*node)

    def before_replay(self, name: str, written: int) -> None:
        self._expect(("replay", name), 2 * written)

    def end_backward(self) -> None:
        if self.device is not None:
            self._ticks = 0
            self._expect((), 0)
            self._ratios.end_step()

    def _expect(self, kind: Kind, estimate: int) -> None:
        """Learn what the last call took, and make room for the next. This runs for each of them."""
        level, high = self._read()
        if (running := self._running) is not None:
            running[0].measured((high - running[2]) / running[1])
        if high > self.highest:
            self.highest, self.held_then = high, self._store.held
            self.during = "" if running is None else running[0].name
        if high > self._highest_lately:
            self._highest_lately = high
        self._ticks -= 1
        if self._ticks <= 0:
            self._sample()
        self._running = None
        if not estimate:
            return
        ratio = self._ratios[kind, estimate.bit_length()]
        wanted = int(estimate * ratio.expected) - self._ceiling
        # A tensor that the caller still holds frees nothing when it goes, so look again.
        while level + wanted > 0 and self._free(level + wanted):
            level = self._read()[0]
        self._untidy += estimate
        if self._untidy > _TIDY_EVERY:
            self._untidy = 0
            self._meter.tidy()
        self._running = ratio, estimate, level

    def _free(self, nbytes: int) -> bool:
        if self._evictor.free(nbytes, self._coming):
            return True
        # A second replay is worth it only while the peak holds, and backward is not thrashing.
        store = self._store
        holds = self._in_backward and self.highest <= self.limit
        again = holds and store.replays < _MOST_PASSES * store.forward_ops
        return again and self._evictor.free(nbytes, 0, again=True)

    def _sample(self) -> None:
        """Extend the timeline. When it is full, halve its resolution and keep the peaks."""
        points = self.timeline
        points.append((self._highest_lately, self._in_backward))
        if len(points) == _TIMELINE:
            points[:] = map(max, points[::2], points[1::2])
            self._stride *= 2
        self._highest_lately, self._ticks = 0, self._stride


def _signature(op: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    found: list[Any] = [id(op), torch.is_grad_enabled()]
    for arg in (*args, *kwargs.values()):
        for item in arg if type(arg) is list else (arg,):
            if isinstance(item, torch.Tensor):
                found += () if item.is_nested else item.shape, item.dtype, item.requires_grad
            elif isinstance(item, int | float | torch.dtype):
                found.append(item)
    return tuple(found)

"""Watches each operator: notes how its results can be remade, and what it overwrites."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from retape._core.layout import layout_of
from retape._torch.modes import as_outside, backward_id, forward_grad_enabled, top_pack_hook
from retape._torch.operators import ATTENTION, Operator, describe
from retape._torch.storage import kind_of
from retape.saved import moves, placement, roots, shortcuts, undo
from retape.saved.calls import Call, Draw, Shape
from retape.saved.consumers import Consumers
from retape.saved.ledger import Ledger, Link
from retape.saved.results import COPIES, Results, copied, is_anchored
from retape.saved.values import Value, View

Tensor = torch.Tensor
Parameter = torch.nn.Parameter
_new = tuple.__new__
_NUMBERS = frozenset({int, float, bool, type(None)})
_CALM_OPS = 8
_STATISTICS = ("running_mean", "running_var")


class _Opaque(Exception):
    """The call cannot be repeated."""


class Recorder:
    def __init__(self, ledger: Ledger, consumers: Consumers, records: bool, undoes: bool) -> None:
        self.ledger, self.consumers = ledger, consumers
        self.records = records
        """Without this, only copies of tagged tensors get recipes."""
        self.undoes = undoes
        self.results = Results(ledger, records)
        self.weights: deque[Link] = deque(maxlen=4096)
        """The parameters that recipes have read, newest last."""
        self.own_hook: object = None

    def observe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one operator. This is the tape's hottest code, so the common case avoids calls."""
        op, ledger = describe(func), self.ledger
        if op.is_view:
            if type(args[0]) is Parameter and not ledger.busy and (kind := kind_of(args[0])):
                with ledger.lock:
                    ledger.identify(args[0], kind)
            return op.call(*args, **kwargs)
        with ledger.lock:
            if ledger.busy:
                return op.call(*args, **kwargs)
            if backward_id() != -1:
                return self._run(op, args, kwargs, False)
            consumers, tally = self.consumers, ledger.tally
            if consumers.waiting or consumers.wanted:
                consumers.before(op, args)
            if ledger.node is not None:
                ledger.node, ledger.in_use = None, 0
            # With no rule to apply and the budget far off, it is enough to look now and then.
            near = ledger.packs or ledger.held.total + ledger.pending_bytes > ledger.limit
            if near or not tally.forward_ops % _CALM_OPS:
                placement.poll(ledger)
                tally.sample(ledger.held.total, False)
            tally.forward_ops += 1
            if (hook := top_pack_hook()) != self.own_hook:
                tally.foreign[hook_name(hook)] += 1
            if self.weights:
                self._check_weights()
            # In Function.forward a kernel may write through a pointer. Under no_grad, recipes
            # would keep a frozen model's or an optimizer's whole history alive.
            trusted = torch.is_grad_enabled() and forward_grad_enabled()
            if trusted and op.ordinary and self.records and not self.undoes:
                out = self._run_ordinary(op, args, kwargs)
            else:
                out = self._run(op, args, kwargs, trusted)
            if consumers.wanted:
                consumers.after(out)
            return out

    def _run_ordinary(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """What is left of `_run` for an operator that writes nothing and draws nothing."""
        views: list[View] = []
        try:
            encoded = self._encode(args, views)
            named = kwargs and self._encode_named(kwargs, views)
        except _Opaque:
            return self._run(op, args, kwargs, True)
        if views and views[0].layout.dtype.is_complex:
            return self._run(op, args, kwargs, True)
        call = Call(op, encoded, named, views)
        out = op.call(*args, **kwargs)
        source = views[0] if op.base in COPIES and copied(op, args) is not None else None
        self.results.made(op, out, call, source, True)
        return out

    def _run(self, op: Operator, args: Any, kwargs: dict[str, Any], trusted: bool) -> Any:
        if op.gathers_parameters:
            return self._gather(op, args, kwargs)
        if op.reshapes_in_place:
            if (view := self._known(args[0])) is not None:
                view.value.version += 1
            return op.call(*args, **kwargs)
        writes = self._writes(op, args, kwargs) if op.writes or op.writes_statistics else []
        source = self._known(copied(op, args)) if op.base in COPIES else None
        call = None
        if trusted and op.replayable and (self.records or is_anchored(source)):
            try:
                call = self._record(op, args, kwargs, writes)
            except _Opaque:
                call = None
        steps = []
        if self.undoes and (writes or op.base in undo.UPDATES):
            steps = undo.prepare(self.ledger, op, args, kwargs, [view for _, view in writes])
        for _, view in writes:
            old = view.value
            needed = any(reader is not call for reader in old.dependents())
            if old.recipe is None and needed and not any(step.old is old for step in steps):
                with moves.working(self.ledger):
                    roots.preserve(self.ledger, old)

        if op.replayable and not (args and _involves_complex(args[0])):
            out = op.call(*args, **kwargs)
        else:
            with as_outside(op.counts_own_writes, op.inherits_autocast):
                out = op.call(*args, **kwargs)

        for step in steps:
            step.detach(self.ledger)
        for tensor, view in writes:
            self.results.wrote(op, tensor, view, call, source)
        if not op.writes and not op.returns_gradients:
            self.results.made(op, out, call, source, trusted)
        if call is not None and op.base == "native_batch_norm" and call.first is not None:
            shortcuts.shorten_batch_norm(call, args[0])
        for step in steps:
            step.finish(self.ledger, out)
        return out

    def _record(
        self, op: Operator, args: Any, kwargs: dict[str, Any], writes: list[tuple[Tensor, View]]
    ) -> Call:
        target = (writes or _refuse())[0][1] if op.writes else None
        if target is not None and target.value.recipe is None and not target.value.is_read():
            raise _Opaque  # repeating the write would take a copy of what it replaced
        draw = None
        if op.cpu_only or op.seeded:
            device = _device(args, kwargs)
            if op.cpu_only and device.type != "cpu":
                raise _Opaque
            if op.seeded and (op.base not in ATTENTION or op.argument("dropout_p", args, kwargs)):
                draw = Draw.before(op, device, kwargs.get("generator")) or _refuse()
        if op.writes_statistics and op.argument("training", args, kwargs):
            # The result depends on the batch alone, and the statistics are updated only once.
            args = [None if op.arguments[i] in _STATISTICS else a for i, a in enumerate(args)]
        if op.shape_only:
            shape = Shape(layout_of(args[0], kind_of(args[0]) or _refuse()), args[0].device)
            args = [shape, *args[1:]]
        views: list[View] = []
        filled = target if target is not None and op.fills and _is_whole(target) else None
        call = Call(op, self._encode(args, views, filled), self._encode_named(kwargs, views), views)
        call.draw = draw
        if target is not None:
            call.overwrites = target.value
        return call

    def _encode(self, args: Any, views: list[View], filled: View | None = None) -> list[Any]:
        """Replace tensors by views, which also go in `views`, and hold on to the roots."""
        encoded, ledger = [], self.ledger
        for arg in args:
            if type(arg) in _NUMBERS:
                pass
            elif type(arg) is list:
                if arg and type(arg[0]) is not int:
                    arg = self._encode(arg, views)
            elif isinstance(arg, Tensor):
                kind = kind_of(arg) or _refuse()
                value = ledger.identify(arg, kind)
                view = _new(View, (value, layout_of(arg, kind)))
                if value.undefined and view != filled:
                    raise _Opaque
                if value.recipe is None:
                    if value.storage is None or value.watch is None:
                        ledger.depend_on(value, arg, kind)
                    if value.parameter and value.link is not None:
                        self.weights.append(value.link)
                views.append(view)
                arg = value if view.layout is value.layout else view
            encoded.append(arg)
        return encoded

    def _encode_named(self, kwargs: dict[str, Any], views: list[View]) -> dict[str, Any]:
        return dict(zip(kwargs, self._encode(kwargs.values(), views), strict=True))

    def _known(self, tensor: object) -> View | None:
        if not isinstance(tensor, Tensor) or kind_of(tensor) is None:
            return None
        return self.ledger.view(tensor) if self.ledger.find(tensor.untyped_storage()) else None

    def _writes(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> list[tuple[Tensor, View]]:
        names = op.writes
        if op.writes_statistics and op.argument("training", args, kwargs) is not False:
            names += _STATISTICS
        found: dict[Value, tuple[Tensor, View]] = {}
        for name in names:
            for tensor in _tensors(op.argument(name, args, kwargs)):
                if (kind := kind_of(tensor)) is None:
                    continue
                value = self.ledger.identify(tensor, kind)
                layout = undo.whole(value) if value in found else layout_of(tensor, kind)
                if not value.gathered:
                    found[value] = tensor, View(value, layout)
        return list(found.values())

    def _gather(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """FSDP refills these storages with the same weights each time that it needs them."""
        self.ledger.sharded = True
        for tensor in _tensors(kwargs.get("out")):
            if (kind := kind_of(tensor)) is not None:
                value = self.ledger.identify(tensor, kind)
                value.gathered = value.parameter = True
                value.undefined, value.recipe = False, None
        return op.call(*args, **kwargs)

    def _check_weights(self) -> None:
        """When a unit's weights are freed, no later recipe may lead back into that unit.

        Units nest, so the weights read last are freed first. Watching the gather would not do: it
        may have come before the block, and with one shard it is an ordinary copy.
        """
        weights = self.weights
        while weights and ((storage := weights[-1]()) is None or not storage.nbytes()):
            value = weights.pop().value()
            if storage is not None and value is not None and value.nbytes:
                value.gathered = self.ledger.sharded = True
                self.ledger.epoch += 1


def hook_name(hook: object) -> str:
    return f"hooks of {getattr(hook, '__module__', None) or type(hook).__name__}"


def _refuse() -> Any:
    raise _Opaque


def _is_whole(view: View) -> bool:
    return view.layout.covers(view.value.nbytes)


def _involves_complex(first: object) -> bool:
    if type(first) is list and first:
        first = first[0]
    return isinstance(first, Tensor) and first.dtype.is_complex


def _device(args: Any, kwargs: dict[str, Any]) -> torch.device:
    device = kwargs.get("device") or next((t.device for t in _tensors(args)), "cpu")
    return torch.device(device)


def _tensors(arg: object) -> Iterator[Tensor]:
    for item in arg if isinstance(arg, tuple | list) else (arg,):
        if isinstance(item, Tensor):
            yield item
        elif type(item) is list:
            yield from _tensors(item)

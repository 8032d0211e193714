"""Records an operator in Python: how its results can be remade, and what it overwrites.

With the native engine this sees only what the quick route in C++ passes on: writes, random draws,
special tensors and custom operators. Without it, this sees every operator.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch

from retape._core.layout import flat, layout_of
from retape._torch import detours
from retape._torch.modes import as_outside, forward_grad_enabled
from retape._torch.operators import Operator, describe
from retape._torch.repeatability import fills, is_repeatable
from retape._torch.storage import kind_of
from retape.saved.runtime import shortcuts
from retape.saved.runtime.ambient import Ambient
from retape.saved.runtime.calls import Call, Constant, Shape
from retape.saved.runtime.consumers import Consumers, forget_unread
from retape.saved.runtime.engine import Value, View
from retape.saved.runtime.owner import Runtime
from retape.saved.runtime.regions import Regions
from retape.saved.runtime.results import Results, copied, is_anchored
from retape.saved.runtime.roots import is_needed_as_it_is

Tensor = torch.Tensor
Parameter = torch.nn.Parameter
_NUMBERS = frozenset({int, float, bool, type(None)})
_STATISTICS = ("running_mean", "running_var")
_LONGEST_QUIET_CHAIN = 32
"""Without gradients, longer chains would keep a frozen model's whole history alive."""


class Update(Protocol):
    """One update of a buffer that an inverse will undo."""

    old: Value

    def detach(self) -> None: ...
    def finish(self, out: Any) -> None: ...


class Updates(Protocol):
    def prepare(
        self, op: Operator, args: Any, kwargs: dict[str, Any], writes: list[View]
    ) -> list[Any]: ...


class _Opaque(Exception):
    """The call cannot be repeated."""


class Recorder:
    def __init__(
        self, runtime: Runtime, consumers: Consumers, regions: Regions, updates: Updates | None
    ) -> None:
        self.runtime, self.store = runtime, runtime.store
        self.consumers, self.regions, self.updates = consumers, regions, updates
        self.results, self.draws = Results(runtime.store), regions.draws

    def observe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op, store = describe(func), self.store
        if op.is_view:
            if type(args[0]) is Parameter and not store.busy and kind_of(args[0]):
                with store.lock:
                    store.identify(args[0])
            return op.call(*args, **kwargs)
        with store.lock:
            if store.busy:
                return op.call(*args, **kwargs)
            if op.base in detours.SIGNS and self.runtime.engine.native is None:
                self._note_detour(detours.taken_by(op.base, args))
            if store.is_quiet():
                return self._run(op, args, kwargs, False)
            if store.detailed:
                self.consumers.before(args)
            if op.base in ("index_copy", "convolution") and torch.is_grad_enabled():
                forget_unread(store, op, args)
            if self.runtime.gauge is not None:
                store.sweep(False)
                self.runtime.gauge.before_operator(op, args, kwargs)
            store.tick()
            # In Function.forward a kernel may write through a pointer.
            out = self._run(op, args, kwargs, forward_grad_enabled() or self._is_wrapped(op))
            if store.detailed:
                self.consumers.after(out)
            return out

    def _note_detour(self, function: str | None) -> None:
        if function is not None:
            self.runtime.warn_once(
                f"Under the Python recorder, as under any dispatch mode, PyTorch takes another "
                f"route for {function}. If this block uses that, its results differ from plain "
                "PyTorch's by rounding. For the same bits, do it outside the block, or inside a "
                "Tape that has the C++ recorder."
            )

    def _is_wrapped(self, op: Operator) -> bool:
        """Whether this custom operator is inside a Function only for the sake of its gradient."""
        return (
            not op.base and self.regions.running is not None and self.regions.running.wraps_operator
        )

    def _run(self, op: Operator, args: Any, kwargs: dict[str, Any], trusted: bool) -> Any:
        if op.gathers_parameters:
            return self._gather(op, args, kwargs)
        if op.reshapes_in_place:
            if (view := self._known(args[0])) is not None:
                view.value.version += 1
            return op.call(*args, **kwargs)
        writes = [] if op.only_reads else self._writes(op, args, kwargs)
        if self.regions.running is not None:
            self.regions.running.note(op, kwargs, writes)
        source = self._known(copied(op, args)) if op.copies else None
        call = device = None
        if trusted and op.replayable and (self.store.records or is_anchored(source)):
            try:
                device = self._drawing_on(op, args, kwargs)
                call = self._record(op, args, kwargs, writes)
            except _Opaque:
                call = None
        steps: list[Update] = []
        if self.updates is not None and (writes or op.updates):
            steps = self.updates.prepare(op, args, kwargs, [view for _, view in writes])
        for _, (old, _) in writes:
            if is_needed_as_it_is(old) and not any(step.old is old for step in steps):
                with self.runtime.working():
                    self.runtime.roots.before_write(old)
                if call is not None and not old.is_read():
                    call = None  # what it reads was given up, rather than copied

        if call is not None and device is not None:
            out, call.draw = self.draws.run(op, device, args, kwargs)
            call = call if call.draw else None
        elif call is not None and not op.base:
            out = self._run_custom(call, args, kwargs)
        elif op.is_self_contained and not (args and _involves_complex(args[0])):
            out = op.call(*args, **kwargs)
        else:
            unknown = op.base == detours.WITHOUT_AUTOCAST and self.runtime.engine.native is None
            with as_outside(op.counts_own_writes, () if unknown else op.inherits_autocast):
                out = op.call(*args, **kwargs)

        for step in steps:
            step.detach()
        for tensor, view in writes:
            self.results.wrote(op, tensor, view, call, source)
        if not op.writes and not op.returns_gradients:
            made = self.results.made(op, out, call, source, trusted)
            if call is not None and op.base == "native_batch_norm":
                shortcuts.shorten_batch_norm(self.store, call, made, args[0])
            elif call is not None and op.base == "mkldnn_rnn_layer" and made:
                shortcuts.check_by_output(self.store, call, made, out[0])
        for step in steps:
            step.finish(out)
        return out

    def _run_custom(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        """No schema says whether its kernel draws random numbers, or heeds autocast."""
        op, devices = call.op, {torch.device("cpu"), *(view.value.device for view in call.views)}
        with as_outside(op.counts_own_writes, op.inherits_autocast):
            ambient = call.ambient = Ambient(devices)
            out = op.call(*args, **kwargs)
        with self.store.working():
            ambient.finish(self.draws)
        return out

    def _drawing_on(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
        if not op.base:
            return None
        if not op.seeded or (op.dropout >= 0 and not op.argument("dropout_p", args, kwargs)):
            return None
        device = _device(args, kwargs)
        return device if self.draws.can_repeat(op, device) else _refuse()

    def _record(
        self, op: Operator, args: Any, kwargs: dict[str, Any], writes: list[tuple[Tensor, View]]
    ) -> Call:
        quiet = not (torch.is_grad_enabled() or self._is_wrapped(op))
        latent = quiet or op.last_resort
        target = (writes or _refuse())[0][1] if op.writes else None
        if target is not None and (old := target.value).recipe is None:
            if old.latent is not None and (old.storage is None or not old.is_read()):
                latent = True
            elif quiet or not old.is_read():
                raise _Opaque  # repeating the write would take a copy of what it replaced
        permutes = target is not None and target.value.undefined and _fills(op, args, target)
        if op.conditional and not (
            permutes or is_repeatable(op, _device(args, kwargs), args, kwargs)
        ):
            raise _Opaque
        if not op.base and self.runtime.matcher.excludes(op.name, self.store.module_names):
            raise _Opaque
        if op.writes_statistics and op.argument("training", args, kwargs):
            # The result depends on the batch alone, and the statistics are updated only once.
            args = [None if op.arguments[i] in _STATISTICS else a for i, a in enumerate(args)]
        elif op.writes_statistics:
            # A later call in training mode updates them, and raises no version.
            with self.runtime.working():
                args = [
                    _frozen(a) if op.arguments[i] in _STATISTICS else a for i, a in enumerate(args)
                ]
        if op.shape_only:
            shape = Shape(layout_of(args[0], kind_of(args[0]) or _refuse()), args[0].device)
            args = [shape, *args[1:]]
        inputs: list[tuple[Tensor, View]] = []
        encoded = self._encode(args, inputs)
        named = kwargs and dict(zip(kwargs, self._encode(kwargs.values(), inputs), strict=True))
        filled = target if target is not None and _fills(op, args, target) else None
        for _, view in inputs:
            if (view.value.undefined and view != filled) or (quiet and not _is_near(view.value)):
                raise _Opaque
        for tensor, (value, _) in inputs:
            if value.recipe is None and not (latent and value.latent is not None):
                self.store.depend_on(value, tensor)
        call = Call(op, encoded, named, [view for _, view in inputs])
        call.latent = latent
        if target is not None:
            call.overwrites = target.value
        return call

    def _encode(self, args: Any, inputs: list[tuple[Tensor, View]]) -> list[Any]:
        """Replace tensors by views, which also go in `inputs`."""
        encoded = []
        for arg in args:
            if type(arg) in _NUMBERS:
                pass
            elif type(arg) is list:
                if arg and type(arg[0]) is not int:
                    arg = self._encode(arg, inputs)
            elif isinstance(arg, Tensor):
                layout = layout_of(arg, kind_of(arg) or _refuse())
                inputs.append((arg, View(self.store.identify(arg), layout)))
                arg = inputs[-1][1]
            elif isinstance(arg, torch.ScriptObject):
                raise _Opaque  # it has a state of its own
            encoded.append(arg)
        return encoded

    def _known(self, tensor: object) -> View | None:
        if not isinstance(tensor, Tensor) or (kind := kind_of(tensor)) is None:
            return None
        if self.store.find(tensor.untyped_storage()) is None:
            return None
        return View(self.store.identify(tensor), layout_of(tensor, kind))

    def _writes(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> list[tuple[Tensor, View]]:
        names = op.writes
        if op.writes_statistics and op.argument("training", args, kwargs) is not False:
            names += _STATISTICS
        found: dict[Value, tuple[Tensor, View]] = {}
        for name in names:
            for tensor in _tensors(op.argument(name, args, kwargs)):
                if (kind := kind_of(tensor)) is None:
                    continue
                value = self.store.identify(tensor)
                layout = flat(value.nbytes) if value in found else layout_of(tensor, kind)
                if not value.gathered:
                    found[value] = tensor, View(value, layout)
        return list(found.values())

    def _gather(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """FSDP refills these storages with the same weights each time that it needs them."""
        self.store.sharded = True
        for tensor in _tensors(kwargs.get("out")):
            if kind_of(tensor) is not None:
                value = self.store.identify(tensor)
                value.gathered = value.parameter = True
                value.undefined = False
                value.sever()
        return op.call(*args, **kwargs)


def _frozen(statistics: Tensor | None) -> Constant | None:
    return None if statistics is None else Constant(statistics.detach().clone())


def _refuse() -> Any:
    raise _Opaque


def _is_near(value: Value) -> bool:
    """Whether a recipe made without gradients may read `value`, and keep little alive by that."""
    recipe = value.recipe or value.latent
    if recipe is None:
        return value.parameter or value.outside
    return recipe.quiet_depth < _LONGEST_QUIET_CHAIN


def _fills(op: Operator, args: Any, target: View) -> bool:
    return fills(op, args) and target.layout.covers(target.value.nbytes)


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

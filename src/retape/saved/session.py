"""One `with` block on the engine: what it asks the engine to record, and for how long."""

import weakref
from typing import Any

import torch

from retape._torch import function_calls, modes
from retape._torch.interrupts import Steps, finally_, scope
from retape.saved.backend import Block
from retape.saved.info import Hooks, Inverse
from retape.saved.inverse import declared
from retape.saved.memory import peak
from retape.saved.policies.base import Recompute, Undo, is_lossless
from retape.saved.record import losses
from retape.saved.record.regions import Region
from retape.saved.rules import any_matches
from retape.saved.runtime import Runtime
from retape.saved.store import Options, Origin, engine


class Session(Block):
    def __init__(self, runtime: Runtime, model: torch.nn.Module | None, is_tape: bool) -> None:
        super().__init__(runtime, is_tape)
        self._runtime, self._store, self._model = runtime, runtime.store, model
        self.pack, self.unpack = runtime.store.hooks()
        self.takes_losses = runtime.peak is not None
        settings, matcher = runtime.settings, runtime.matcher
        self._options = Options(
            records=settings.is_limited or matcher.has_policy(Recompute),
            undoes=matcher.has_policy(Undo),
            describes_saves=bool(settings.rules),
            finds_consumers=matcher.needs_consumers(),
            model=None if model is None else engine().index_model(model),
        )
        self._anchors = [r.tag for r in settings.rules if r.tag and is_lossless(r.policy)]
        """The tags whose tensors are kept, so that their copies can be rebuilt from them."""
        self._region: Region | None = None
        """The custom Function whose forward is running."""

    def _begin(self) -> None:
        runtime, store, settings = self._runtime, self._store, self._runtime.settings
        runtime.refuse_capture()
        runtime.model = (lambda: None) if self._model is None else weakref.ref(self._model)
        runtime.is_second_order, runtime.residents_at_step = False, None
        with store.working():
            store.begin_block()
            runtime.placement.begin_block()
            runtime.evictor.begin_block()
            if runtime.peak is not None:
                runtime.peak.begin_block(self._model, self._options.model)
            elif self.is_tape:
                peak.end_earlier_step()
            if runtime.peak is not None and not settings.rules and settings.budget is None:
                beyond = runtime.peak.never_evicted()
                self._options = self._options._replace(records=not beyond, records_beyond=beyond)
            store.set_options(self._options)
        runtime.in_block = True
        store.open(self.pack, modes.started_accelerator())

    def _end(self) -> None:
        runtime = self._runtime
        # The limits may have to see the operators that follow the block.
        for_peak = runtime.peak is not None and runtime.peak.needs_every_call()
        self._store.close(
            for_peak or (runtime.settings.is_limited and self._store.uses_accelerator)
        )
        runtime.end_forward()

    def _close(self) -> None:
        self._store.close(False)
        with self._store.locked():
            self._store.end_epoch()
            self._runtime.in_block = False

    @scope
    def hooked(self, hooks: Hooks, model: torch.nn.Module | None) -> Steps:
        previous = self._runtime.placement.hooks, self._options
        indexed = self._options.model if model is None else engine().index_model(model)
        wanted = self._options._replace(describes_saves=True, finds_consumers=True, model=indexed)
        with finally_(lambda: self._use(*previous)):
            self._use(hooks, wanted)
            yield
            with self._store.working():
                self._runtime.placement.flush(everything=False)

    def _use(self, hooks: Hooks | None, options: Options) -> None:
        self._runtime.placement.hooks, self._options = hooks, options
        self._store.set_options(options)

    def tag(self, tensor: torch.Tensor, name: str, fields: dict[str, Any], quiet: bool) -> None:
        with self._store.locked():
            if not self._store.is_busy:
                super().tag(tensor, name, fields, quiet)

    def _tag(self, tensor: torch.Tensor, name: str, fields: dict[str, Any]) -> None:
        anchor = any(any_matches(pattern, [name]) for pattern in self._anchors)
        if self._store.tag(tensor, name, fields, anchor).origin is Origin.PARAMETER:
            self.backend.matcher.tags_used.add(name)

    def rebuild(self, tensor: torch.Tensor, inverse: Inverse) -> None:
        declared.declare(self._store, self.backend.matcher, tensor, inverse)

    # The calls that `function_calls` hands over.

    @modes.compile_callees_only
    def apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        region = self._new_region(function, args, kwargs)
        if region is None:
            return function_calls.real_apply(function, args, kwargs)
        out = None
        try:
            self._region = region
            region.enter()
            with function_calls.unhooked(hidden=region.is_unwatched):
                out = function_calls.real_apply(function, args, kwargs)
        finally:
            self._region = None
            region.leave(out)
        region.finish(out)
        return out

    @modes.never_compile
    def _new_region(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Region | None:
        if not (self._in_own_code() and self._takes_saves()):
            return None
        return Region(self._runtime, self._options, function, args, kwargs)

    def before_accumulating(self) -> None:
        if self._region is not None:
            self._region.obstacle = "calls backward()"

    @modes.never_compile
    def cross_entropy(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        limit, loss = self._runtime.peak, None
        is_evaluating = self._region is None and not torch.is_grad_enabled()
        may_slice = not kwargs and self._in_own_code() and (is_evaluating or self._takes_saves())
        if limit is not None and may_slice:
            loss = losses.in_slices(limit.is_ample, *args)
        return function_calls.stock_cross_entropy(*args, **kwargs) if loss is None else loss

    def _in_own_code(self) -> bool:
        """Whether the caller is the block's code, and not the tape, backward or `torch.func`."""
        store = self._store
        is_elsewhere = store.is_busy or store.in_plain_backward
        return store.is_open and not is_elsewhere and not function_calls.transforms_active()

    def _takes_saves(self) -> bool:
        return modes.forward_grad_enabled() and torch.is_grad_enabled() and self.owns_hooks()

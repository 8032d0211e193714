"""Enters what an operator made or overwrote in the store, with what is known about it."""

from typing import Any

import torch

from retape._core.layout import Layout, layout_of
from retape._torch.modes import forward_grad_enabled
from retape._torch.operators import EMPTY, Copies, Operator
from retape._torch.storage import kind_of, parameter_of, version
from retape.saved.runtime.calls import Allocation, Call
from retape.saved.runtime.engine import Recipe, Store, Value, View

Tensor = torch.Tensor


def copied(op: Operator, args: Any) -> object:
    """Return the one tensor that the result is a cast, scaled, padded or repeated copy of."""
    first = args[0]
    if op.copies is Copies.IF_ALL_THE_SAME:
        return first[0] if first and all(piece is first[0] for piece in first) else None
    scaled = op.copies is Copies.ALWAYS or not (isinstance(args[1], Tensor) and args[1].dim())
    return first if scaled and isinstance(first, Tensor) else None


def is_anchored(view: View | None) -> bool:
    return view is not None and (view.value.anchor or view.value.anchored)


class Results:
    def __init__(self, store: Store) -> None:
        self.store = store

    def wrote(
        self, op: Operator, tensor: Tensor, view: View, call: Call | None, source: View | None
    ) -> None:
        old, kind = view.value, kind_of(tensor)
        assert kind is not None
        storage, resizes = tensor.untyped_storage(), op.base.startswith("resize")
        grown = storage.nbytes() != old.nbytes  # `out=` may do that too
        layout = layout_of(tensor, kind) if resizes or grown else old.layout
        new = self.store.succeed(old, storage, layout)
        recorded = call is not None and call.overwrites is old
        new.producer, new.opaque = op.name, self.store.records and not recorded
        if new.opaque and op.replayable:
            new.cause = old.cause or (old.producer if old.opaque else None)
        if op.writes and kind.versioned:
            # As a rule, autograd bumps the counter after this returns.
            new.version = max(old.version, version(tensor) + (not op.counts_own_writes))
        two_valued = _is_two_valued(op, source)
        if old.undefined or grown or two_valued:
            whole = not resizes and (layout if grown else view.layout).covers(new.nbytes)
            new.undefined = (old.undefined or grown) and not whole
            new.mask = two_valued and whole and view.layout.dtype == layout.dtype
        if call is not None and recorded:
            self._recipe(call, view.layout).makes(new, 0)

    def made(
        self, op: Operator, out: Any, call: Call | None, source: View | None, trusted: bool
    ) -> list[Value]:
        store, recipe, made = self.store, None, []
        results = (out,) if type(out) is Tensor or not isinstance(out, tuple | list) else out
        for position, tensor in enumerate(results):
            if not isinstance(tensor, Tensor) or (kind := kind_of(tensor)) is None:
                continue
            storage = tensor.untyped_storage()
            if store.find(storage) is not None:
                continue
            if call is None and parameter_of(tensor) is not None:
                continue  # an input came back. Those of a recorded call are all known.
            layout = layout_of(tensor, kind)
            value = store.begin(storage, layout)
            value.producer = op.name
            dense = 0 < value.nbytes == tensor.nbytes
            if dense and call is not None and not (position and op.first_output_only):
                recipe = recipe or self._recipe(call, layout)
                recipe.makes(value, position)
                made.append(value)
                if source is not None and is_anchored(source):
                    value.anchored = True
            else:
                value.opaque = store.records
                if op.replayable and forward_grad_enabled() and not torch.is_grad_enabled():
                    value.cause = "torch.no_grad()"
                if not dense:
                    continue
                if op.base in EMPTY:
                    value.undefined = forward_grad_enabled()  # a Function's kernel fills it
                    if trusted and store.records:
                        store.recipe(Allocation(value)).makes(value, 0)
                    continue
            if (layout.dtype is torch.bool and op.replayable) or _is_two_valued(op, source):
                value.mask = forward_grad_enabled() and not layout.dtype.is_complex
            if source is not None:
                value.named().copies(source.value.named(), source.layout)
        return made

    def _recipe(self, call: Call, result: Layout) -> Recipe:
        call.count_work(result)
        recipe = self.store.recipe(call)
        quiet = not torch.is_grad_enabled() and forward_grad_enabled()
        recipe.quiet_depth = recipe.quiet_depth + 1 if quiet else 0
        return recipe


def _is_two_valued(op: Operator, source: View | None) -> bool:
    if source is None:
        return op.base == "bernoulli"
    value, layout = source
    return value.mask and op.keeps_two_values and layout.dtype is value.layout.dtype

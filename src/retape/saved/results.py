"""Enters what an operator made or overwrote in the ledger, with what is known about it."""

from typing import Any

import torch

from retape._core.layout import Layout, layout_of
from retape._torch.modes import forward_grad_enabled
from retape._torch.operators import EMPTY, Operator
from retape._torch.storage import kind_of, parameter_of, version
from retape.saved.calls import Allocation, Call
from retape.saved.ledger import Ledger
from retape.saved.values import Value, View

Tensor = torch.Tensor
COPIES = frozenset({"clone", "_to_copy", "constant_pad_nd", "repeat", "mul", "div", "cat"})
_KEEPS_TWO_VALUES = frozenset({"clone", "_to_copy", "mul", "div"})


def copied(op: Operator, args: Any) -> object:
    """Return the one tensor that the result is a cast, scaled, padded or repeated copy of."""
    first = args[0]
    if op.base == "cat":
        return first[0] if first and all(piece is first[0] for piece in first) else None
    scaled = op.base not in ("mul", "div") or not (isinstance(args[1], Tensor) and args[1].dim())
    return first if scaled and isinstance(first, Tensor) else None


def is_anchored(view: View | None) -> bool:
    return view is not None and (view.value.anchor or view.value.anchored)


class Results:
    def __init__(self, ledger: Ledger, records: bool) -> None:
        self.ledger, self.records = ledger, records

    def wrote(
        self, op: Operator, tensor: Tensor, view: View, call: Call | None, source: View | None
    ) -> None:
        old, kind = view.value, kind_of(tensor)
        assert kind is not None
        storage, resizes = tensor.untyped_storage(), op.base.startswith("resize")
        grown = storage.nbytes() != old.nbytes  # `out=` may do that too
        layout = layout_of(tensor, kind) if resizes or grown else old.layout
        new = self.ledger.succeed(old, storage, layout)
        new.producer, new.opaque = op.name, call is None or call.overwrites is not old
        if op.writes and kind.versioned:
            # As a rule, autograd bumps the counter after this returns.
            new.version = max(old.version, version(tensor) + (not op.counts_own_writes))
        two_valued = _is_two_valued(op, source)
        if old.undefined or grown or two_valued:
            whole = not resizes and (layout if grown else view.layout).covers(new.nbytes)
            new.undefined = (old.undefined or grown) and not whole
            new.mask = two_valued and whole and view.layout.dtype == layout.dtype
        if call is not None and not new.opaque:
            self._first_result(call, view.layout, new)
            call.makes(new)

    def made(
        self, op: Operator, out: Any, call: Call | None, source: View | None, trusted: bool
    ) -> None:
        ledger = self.ledger
        results = (out,) if type(out) is Tensor or not isinstance(out, tuple | list) else out
        for position, tensor in enumerate(results):
            if not isinstance(tensor, Tensor) or (kind := kind_of(tensor)) is None:
                continue
            storage = tensor.untyped_storage()
            if id(storage) in ledger.links and ledger.find(storage) is not None:
                continue
            if call is None and parameter_of(tensor) is not None:
                continue  # an input came back. Those of a recorded call are all known.
            layout = layout_of(tensor, kind)
            value = ledger.add(storage, layout)
            value.producer = op.name
            dense = 0 < value.nbytes == tensor.nbytes
            if dense and call is not None and not (position and op.first_output_only):
                if call.first is None:
                    self._first_result(call, layout, value)
                call.makes(value, position)
                if source is not None and is_anchored(source):
                    value.anchored = True
            else:
                value.opaque = self.records
                if not dense:
                    continue
                if op.base in EMPTY:
                    value.undefined = forward_grad_enabled()  # a Function's kernel fills it
                    if trusted and self.records:
                        Allocation(value).makes(value)
                    continue
            if (layout.dtype is torch.bool and op.replayable) or _is_two_valued(op, source):
                value.mask = forward_grad_enabled() and not layout.dtype.is_complex
            if source is not None:
                value.named().copies(source.value.named(), source.layout)

    def _first_result(self, call: Call, layout: Layout, value: Value) -> None:
        call.result, call.device = layout, value.device
        if self.ledger.spill is not None:
            self.ledger.overlap += call.cost()


def _is_two_valued(op: Operator, source: View | None) -> bool:
    if source is None:
        return op.base == "bernoulli"
    value, layout = source
    return value.mask and op.base in _KEEPS_TWO_VALUES and layout.dtype is value.layout.dtype

"""One `with` block: the hooks, the dispatch mode and the tag listener, on and off together."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from retape._core.errors import UsageError
from retape._core.layout import layout_of
from retape._core.sizes import format_size, size_at_least
from retape._core.tags import active
from retape._torch import modes
from retape._torch.call_stack import current_module
from retape._torch.storage import Kind, alias_of, empty_out, inner_tensors, kind_of, version
from retape.saved import moves, placement
from retape.saved.consumers import Consumers
from retape.saved.errors import BudgetError
from retape.saved.handles import Handle, Hooks, Saves
from retape.saved.ledger import Ledger
from retape.saved.policies.base import Keep, Recompute, Undo, is_lossless
from retape.saved.recorder import Recorder, hook_name
from retape.saved.rules import any_matches, asks_for_consumer
from retape.saved.unpack import unpack
from retape.saved.values import Value

_ALIASES = 4
"""The most for one storage."""


def module_names(model: torch.nn.Module | None) -> dict[int, str]:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(f"model= takes a torch.nn.Module, not {type(model).__name__}.")
    return {} if model is None else {id(module): name for name, module in model.named_modules()}


class Session:
    def __init__(self, ledger: Ledger, names: dict[int, str], is_tape: bool) -> None:
        self.ledger, self.names, self.is_tape = ledger, names, is_tape
        self.hooks: Hooks | None = None
        self.outer = active.listener
        self.consumers = Consumers(ledger, wanted=any(map(asks_for_consumer, ledger.rules)))
        self.held: list[weakref.ref[Handle]] = []
        """Saves of parameters and special tensors that hooks or rules have yet to see."""
        self.offers_parameters = any(rule.parameters for rule in ledger.rules)
        self.anchors = [rule.tag for rule in ledger.rules if rule.tag and is_lossless(rule.policy)]
        self.delegates: set[str] = set()
        self.open = False

    @contextmanager
    def running(self) -> Iterator[None]:
        ledger = self.ledger
        policies = [rule.policy for rule in ledger.rules]
        records = ledger.budget is not None or any(isinstance(p, Recompute) for p in policies)
        undoes = any(isinstance(policy, Undo) for policy in policies)
        recorder = Recorder(ledger, self.consumers, records, undoes)
        observer = modes.Observer(recorder.observe)
        with ExitStack() as stack:
            # Once more, if Ctrl-C cuts the first attempt short.
            stack.push(lambda kind, *_: self._close(observer) if self.open and kind else None)
            stack.callback(self._close, observer)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self.pack, unpack))
            recorder.own_hook = self.pack
            ledger.observer, ledger.end_forward = observer, self.end_forward
            active.listener, self.open = self, True
            observer.start()
            yield
            observer.stop()
            self.end_forward()

    def _close(self, observer: modes.Observer) -> None:
        observer.stop()
        ledger = self.ledger
        with ledger.lock:
            active.listener, self.open, self.outer = self.outer, False, None
            ledger.observer = ledger.end_forward = None
            self.consumers.results = []
            ledger.end_epoch()
            for name in self.delegates:
                ledger.tally.foreign.pop(name, None)

    def end_forward(self) -> None:
        """Settle everything. Called when the block ends, and when backward starts inside it."""
        ledger, tally = self.ledger, self.ledger.tally
        with moves.working(ledger):
            self.flush(everything=True)
            ledger.end_epoch()
            placement.settle_all(ledger)
            for policy in ledger.movers.values():
                policy.wait(0)  # type: ignore[attr-defined]
            tally.sample(ledger.held.total, False)
            tally.fold()
        if tally.floor:
            floor, tally.floor = tally.floor, 0
            raise _budget_error(ledger, floor)

    def flush(self, everything: bool = False) -> None:
        """Let hooks and rules see the saves that are waiting under the current hooks, or all."""
        self.consumers.attribute([])
        held, self.held = self.held, []
        for reference in held:
            if (handle := reference()) is None:
                continue
            if not everything and handle.hooks is not self.hooks:
                self.held.append(reference)
            elif handle.saves is None:
                placement.resolve_held(self.ledger, handle)
            elif not handle.resolved:
                placement.run_hooks(self.ledger, handle, handle.info())

    @modes.never_compile
    def pack(self, tensor: torch.Tensor) -> Handle:
        ledger, kind = self.ledger, kind_of(tensor)
        with ledger.lock:
            if kind is None or ledger.busy or not self.open or modes.backward_id() != -1:
                handle = self._pack_as_is(tensor, kind)
            else:
                with modes.unobserved():
                    handle = self._pack_plain(tensor, kind)
            if handle.hooks is not None or (handle.is_parameter and self.offers_parameters):
                self.held.append(weakref.ref(handle))
            elif ledger.tally.foreign and (top := modes.top_pack_hook()) != self.pack:
                self.delegates.add(hook_name(top))
            return handle

    def _handle(self, watch: torch.Tensor) -> Handle:
        handle = Handle(self.ledger, watch, version(watch), modes.sequence_number())
        if self.names:
            handle.module = current_module(self.names)
        if self.hooks is not None:
            handle.hooks = self.hooks
        return handle

    def _pack_plain(self, tensor: torch.Tensor, kind: Kind) -> Handle:
        value = self.ledger.identify(tensor, kind)
        handle = self._handle(_detached(tensor) if value.parameter else alias_of(tensor))
        handle.layout, handle.names = layout_of(tensor, kind), value.named()
        handle.producer, handle.is_mask = value.producer, value.mask
        if value.parameter:
            handle.tensor, handle.is_parameter = handle.watch, True
            return handle
        handle.saves = saves = self._save(handle, value, tensor)
        saves.count += 1
        # Another tape that saves a tensor from outside would take an alias for its owner.
        if value.outside or self.ledger.packs or saves.evicted or len(saves.aliases) >= _ALIASES:
            empty_out(handle.watch)
        else:
            saves.aliases += (handle.watch,)
            handle.aliased = True
        reference = weakref.ref(handle)
        self.consumers.waiting.append(reference)
        if self.ledger.rules or self.hooks is not None:
            saves.unresolved = saves.unresolved or []
            saves.unresolved.append(reference)
        return handle

    def _pack_as_is(self, tensor: torch.Tensor, kind: Kind | None) -> Handle:
        """Hold a special tensor, or one that backward saves for a higher derivative."""
        ledger = self.ledger
        forward = self.open and not ledger.busy and modes.backward_id() == -1
        with moves.working(ledger):
            handle = self._handle(_detached(tensor))
            handle.tensor = handle.watch
            handle.is_parameter = isinstance(tensor, torch.nn.Parameter)
            if not forward:
                ledger.tally.foreign["saves made during backward"] += 1
                placement.resolve_held(ledger, handle)
            elif not handle.is_parameter:
                for part in inner_tensors(handle.tensor):
                    value = ledger.identify(part, kind_of(part))  # type: ignore[arg-type]
                    if not value.parameter:
                        value.policy = Keep()
                        handle.parts += (self._save(handle, value, part),)
                        ledger.tally.explain(value, "not a plain tensor")
        return handle

    def _save(self, handle: Handle, value: Value, tensor: torch.Tensor) -> Saves:
        saves = value.saved() or Saves(value)
        saves.position, handle.writes = handle.position, saves.writes
        if not value.pending:
            self.ledger.hold(value, tensor.untyped_storage())
        self.ledger.tally.note_save(handle, value)
        return saves

    def tag(self, tensor: torch.Tensor, name: str, fields: dict[str, Any], quiet: bool) -> None:
        ledger, kind = self.ledger, kind_of(tensor)
        with ledger.lock, modes.unobserved():
            if ledger.busy or modes.backward_id() != -1:
                return
            if not quiet and torch.is_grad_enabled():
                ledger.tally.tags_set.add(name)
            if kind is None:
                return
            value = ledger.identify(tensor, kind)
            value.named().add(layout_of(tensor, kind), name, fields)
            if value.parameter:
                ledger.tally.tags_used.add(name)
            elif any(any_matches(pattern, [name]) for pattern in self.anchors):
                value.anchor = True
                ledger.hold(value, tensor.untyped_storage())


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    # A node that held its own output would never be freed.
    return tensor if tensor.grad_fn is None else tensor.detach()


def _budget_error(ledger: Ledger, floor: int) -> BudgetError:
    kept = [(row[2], key) for key, row in ledger.tally.rows.items() if row[2]]
    totals: dict[str, int] = {}
    for held, key in kept:
        reason = "cannot be recomputed" if key.reason == "fits" else key.reason
        label = f"{key.producer or 'inputs'} ({reason})"
        totals[label] = totals.get(label, 0) + held
    largest = sorted(totals, key=lambda label: -totals[label])[:3]
    minimum = floor + ledger.tally.released
    listing = "; ".join(f"{format_size(totals[label])} from {label}" for label in largest)
    other = "" if ledger.spill is not None and ledger.spill.to == "disk" else ', or spill="disk"'
    return BudgetError(
        f"The budget of {format_size(ledger.budget or 0)} cannot be met: {format_size(floor)} "
        f"cannot be evicted{f', mostly {listing}' if listing else ''}. "
        f'Use budget="{size_at_least(minimum)}" or more{other}.',
        minimum,
    )

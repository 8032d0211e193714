"""`Tape`: rules and a budget for the tensors that autograd saves."""

from __future__ import annotations

import threading
from types import TracebackType
from typing import Any, Literal

import torch

from retape._core.errors import RetapeError, UsageError
from retape._core.sizes import parse_peak, parse_size
from retape._core.tags import active
from retape._torch.interrupts import Scope, watched
from retape._torch.modes import never_compile
from retape.saved.advice import warn_unused
from retape.saved.attach import DATA_PARALLEL, Attachment, is_data_parallel
from retape.saved.backend import Block, Settings
from retape.saved.backends import new_backend, new_block
from retape.saved.policies.offload import Offload
from retape.saved.report import Report
from retape.saved.report.tally import Tally
from retape.saved.rules import Rule


class Tape:
    """Decides how each tensor that is saved inside a `with` block is kept until backward.

    Unless a rule asks for a lossy policy, gradients are the same as without a tape, bit for bit.
    One tape serves any number of steps, one block at a time.

    Args:
        rules: The first rule that matches a save decides. The rest is left to the limits.
        budget: The most that the tape may hold, over all its live graphs, in forward and backward.
            What the running operator needs comes on top. Bytes, or a size such as "2GiB".
        model: Gives saves their module names, for rules and for the report. On the CPU, `peak`
            needs it to count the weights.
        spill: A peak moves tensors to slower memory where that beats recomputing them, unless
            this is False. "cpu" or "disk" lets a budget do so too. An `Offload` object also
            chooses the folder.
        peak: The most that all tensors on a device may take, from the start of the block to the
            end of the optimizer's step. A size, a share of the device such as "80%", or "auto" for
            what is free. If it cannot be met, the tape goes as low as it can and warns once.

    Example:
        ```py
        tape = retape.Tape(peak="auto", model=model)
        with tape:
            loss = model(**batch).loss
        loss.backward()
        ```
    """

    def __init__(
        self,
        *rules: Rule,
        budget: int | str | None = None,
        model: torch.nn.Module | None = None,
        spill: Literal["cpu", "disk", False] | Offload | None = None,
        peak: int | str | None = None,
    ) -> None:
        for rule in rules:
            if not isinstance(rule, Rule):
                raise UsageError(
                    f"Tape's positional arguments are rules, not {type(rule).__name__}. Write "
                    'Tape(Rule(policy, ...), budget="1GiB", model=model).'
                )
        check_model(model)
        mover = None if spill is None or spill is False else spill
        if mover is not None and budget is None and peak is None:
            raise UsageError("spill= says where to move tensors, so give budget= or peak= too.")
        settings = Settings(
            rules,
            None if budget is None else parse_size(budget, "budget"),
            mover if mover is None or isinstance(mover, Offload) else Offload(mover),
            None if peak is None else parse_peak(peak),
            may_move=spill is not False,
        )
        self._model, self._peak = model, peak
        self._backend = new_backend(settings, stacklevel=2)
        self._lock = threading.RLock()
        self._block: Scope | None = None
        self._thread = self._blocks_opened = 0

    @property
    def _tally(self) -> Tally | None:
        return self._backend.tally if self._blocks_opened else None

    @property
    def budget(self) -> int | None:
        """The budget in bytes."""
        return self._backend.settings.budget

    @property
    def held_bytes(self) -> int:
        """What the tape holds at this moment, over all its live graphs."""
        return self._backend.held_bytes()

    def __enter__(self) -> Tape:
        self._open(self._model)
        return self

    @never_compile
    def _open(self, model: torch.nn.Module | None) -> None:
        backend, listener = self._backend, active.listener
        while isinstance(listener, Block):
            if listener.is_tape:
                raise RetapeError(
                    "Tapes do not nest, and one is already active. Give all the rules to one Tape, "
                    "or use saved_tensors_hooks for a part of the forward pass."
                )
            listener = listener.outer
        if model is None and any(rule.module is not None for rule in backend.settings.rules):
            raise UsageError("A rule matches by module, so the tape needs Tape(..., model=model).")
        if is_data_parallel(model):
            backend.warn_once(DATA_PARALLEL)
        running = new_block(backend, model, is_tape=True).running()
        with self._lock:
            if self._block is not None and not self._block.is_over:
                raise RetapeError("This Tape is active in another thread. Use one for each thread.")
            backend.follow_optimizers()
            self._blocks_opened += 1
            self._thread, self._block = threading.get_ident(), running
            try:
                running.enter_for(self)
            except BaseException:
                running.leave(failed=True)
                raise

    @watched
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block = self._block
        if block is not None and not block.is_over and self._thread == threading.get_ident():
            block.leave(failed=kind is not None)
            if kind is None:
                warn_unused(self._backend.matcher, self._backend.tally)
                self._backend.after_block()

    def attach(self, model: torch.nn.Module) -> Attachment:
        """Run every call of `model` in grad mode under this tape, until `.remove()` on the result.

        The model's `state_dict`, copies and pickles do not change, and do not carry the tape.
        """
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"attach() takes a torch.nn.Module, not {type(model).__name__}.")
        return Attachment(self, model)

    def report(self) -> Report:
        """Describe the latest block, and the backward passes since it began."""
        if self._tally is None:
            raise RetapeError("There is nothing to report yet. Run a forward pass in `with tape:`.")
        return self._backend.report()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle has the same settings, and none of the saved tensors."""
        rules, budget, spill, _, may_move = self._backend.settings
        return _revive, (rules, budget, self._model, may_move and spill, self._peak)

    def __repr__(self) -> str:
        rules, budget, spill, _, may_move = self._backend.settings
        settings = {"budget": budget, "spill": may_move and spill, "peak": self._peak}
        given = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
        return f"Tape({', '.join([*map(repr, rules), *given])})"


def check_model(model: object) -> None:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(f"model= takes a torch.nn.Module, not {type(model).__name__}.")


def _revive(rules: tuple[Rule, ...], budget: int | None, model: Any, spill: Any, peak: Any) -> Tape:
    return Tape(*rules, budget=budget, model=model, spill=spill, peak=peak)

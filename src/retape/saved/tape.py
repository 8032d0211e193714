"""`Tape`: rules and a budget for the tensors that autograd saves."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Literal

import torch

from retape._core.errors import RetapeError, RetapeWarning, UsageError
from retape._core.sizes import parse_size
from retape._core.tags import active
from retape.saved import roots
from retape.saved.attach import Attachment
from retape.saved.ledger import Ledger
from retape.saved.policies.offload import Offload
from retape.saved.report import Report, build_report
from retape.saved.rules import Rule
from retape.saved.session import Session, module_names
from retape.saved.tally import Tally


class Tape:
    """Decides how each tensor that is saved inside a `with` block is kept until backward.

    Args:
        rules: The first rule that matches a save decides. The rest is left to the budget.
        budget: The most that the tape may hold, over all its live graphs, in forward and backward.
            What the running operator needs comes on top. Bytes, or a size such as "2GiB".
        model: Gives saves their module names, for rules and for the report.
        spill: Lets the budget move tensors to "cpu" or "disk" where that beats recomputing them.
            An `Offload` object also chooses the folder.

    Unless a rule asks for a lossy policy, gradients are the same as without a tape, bit for bit.
    One tape serves any number of steps, one block at a time.
    """

    def __init__(
        self,
        *rules: Rule,
        budget: int | str | None = None,
        model: torch.nn.Module | None = None,
        spill: Literal["cpu", "disk"] | Offload | None = None,
    ) -> None:
        for rule in rules:
            if not isinstance(rule, Rule):
                raise UsageError(
                    f"Tape's positional arguments are rules, not {type(rule).__name__}. Write "
                    'Tape(Rule(policy, ...), budget="1GiB", model=model).'
                )
        module_names(model)
        if spill is not None and budget is None:
            raise UsageError("spill= says where a budget may move tensors, so give budget= too.")
        self._model = model
        self._ledger = Ledger(
            rules,
            None if budget is None else parse_size(budget, "budget"),
            spill if spill is None or isinstance(spill, Offload) else Offload(spill),
        )
        self._block: AbstractContextManager[None] | None = None
        self._used = False

    @property
    def budget(self) -> int | None:
        """The budget in bytes."""
        return self._ledger.budget

    @property
    def held_bytes(self) -> int:
        """What the tape holds at this moment, over all its live graphs."""
        return self._ledger.held.total

    def __enter__(self) -> Tape:
        self._open(self._model)
        return self

    def _open(self, model: torch.nn.Module | None) -> None:
        ledger, listener = self._ledger, active.listener
        while isinstance(listener, Session):
            if listener.is_tape:
                raise RetapeError(
                    "Tapes do not nest, and one is already active. Give all the rules to one Tape, "
                    "or use saved_tensors_hooks for a part of the forward pass."
                )
            listener = listener.outer
        if model is None and any(rule.module is not None for rule in ledger.rules):
            raise UsageError("A rule matches by module, so the tape needs Tape(..., model=model).")
        block = Session(ledger, module_names(model), is_tape=True).running()
        try:
            with ledger.lock:
                if self._block is not None:
                    raise RetapeError(
                        "This Tape is active in another thread. Use one for each thread."
                    )
                roots.guard_parameters(ledger)
                ledger.tally, self._used = Tally(ledger.budget), True
                block.__enter__()
                self._block = block
        except KeyboardInterrupt as error:  # `with` calls no __exit__ if __enter__ raises
            if self._block is block:
                self.__exit__(KeyboardInterrupt, error, None)
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(kind, error, traceback)
            if kind is None:
                warn_unused(self._ledger)

    def attach(self, model: torch.nn.Module) -> Attachment:
        """Run every call of `model` in grad mode under this tape, until `.remove()` on the result.

        The model's `state_dict`, copies and pickles do not change, and do not carry the tape.
        """
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"attach() takes a torch.nn.Module, not {type(model).__name__}.")
        return Attachment(self, model)

    def report(self) -> Report:
        """Describe the latest block, and the backward passes since it began."""
        if not self._used:
            raise RetapeError("There is nothing to report yet. Run a forward pass in `with tape:`.")
        with self._ledger.lock:
            return build_report(self._ledger.tally)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle has the same settings, and none of the saved tensors."""
        ledger = self._ledger
        return _revive, (ledger.rules, ledger.budget, self._model, ledger.spill)

    def __repr__(self) -> str:
        settings = {"budget": self._ledger.budget, "spill": self._ledger.spill}
        given = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
        return f"Tape({', '.join([*map(repr, self._ledger.rules), *given])})"


def _revive(rules: tuple[Rule, ...], budget: int | None, model: Any, spill: Any) -> Tape:
    return Tape(*rules, budget=budget, model=model, spill=spill)


def warn_unused(ledger: Ledger, stacklevel: int = 3) -> None:
    """Warn of each rule and tag that matched nothing, unless the block saved nothing at all."""
    tally = ledger.tally
    if not tally.rows:
        return
    for index, rule in enumerate(ledger.rules):
        if index not in tally.matched:
            message = (
                f"{rule!r} matched no saved tensor. An earlier rule may have taken them; "
                "print(tape.report()) lists the modules, producers and tags that were seen."
            )
            warnings.warn(message, RetapeWarning, stacklevel=stacklevel)
    for name in sorted(tally.tags_set - tally.tags_used):
        message = (
            f"The tag {name!r} is on no saved tensor. Autograd saved neither that tensor nor a "
            "copy of it; note that a write ends a tag."
        )
        warnings.warn(message, RetapeWarning, stacklevel=stacklevel)

"""What a tape tells its user about a step: errors and warnings, each with its fix."""

import warnings
from collections import Counter, defaultdict

import torch

from retape._core.errors import RetapeWarning
from retape._core.sizes import format_size, size_at_least
from retape.saved.backend import Settings
from retape.saved.errors import BudgetError, WarnOnce
from retape.saved.memory.eviction import Evictor
from retape.saved.memory.meters import lasting_bytes
from retape.saved.memory.peak import DeviceLimit, PeakLimit
from retape.saved.report.summary import module_pattern
from retape.saved.report.tally import UNDECLARED, Tally
from retape.saved.rules import Matcher
from retape.saved.store import Store

_MOST_PASSES = 3
_FEWEST_OPS = 200
"""Below this many operators, even a backward pass that thrashes is over at once."""
_COSTLY_SHARE, _COSTLY_BYTES = 0.2, 2**24
"""An undeclared Function is worth a warning if its results take this much of what is saved."""


class Adviser:
    """Watches the steps of one tape on the engine."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        evictor: Evictor,
        peak: PeakLimit | None,
        warn_once: WarnOnce,
    ) -> None:
        self._settings, self._store, self._evictor, self._peak = settings, store, evictor, peak
        self._warn_once = warn_once
        self.has_side_streams = False
        self._recorded = self._replayed = 0
        """Operators since the last backward pass, and replays in this block's earlier passes."""
        self._graph_ops = self._usable = 0
        self._missed_peak = ""
        """The warning for a block that exceeded the peak, which the next block would forget."""

    def check_budget(self, tally: Tally, is_second_order: bool) -> None:
        """Raise if the forward pass needed more than the budget."""
        floor = self._evictor.take_floor()
        if not floor:
            return
        minimum = floor + self._evictor.released
        usable = minimum + self._evictor.usable_budget()
        largest, spill = _largest_kept(tally, "cannot be recomputed"), self._settings.spill
        message = (
            f"The budget of {format_size(self._settings.budget or 0)} cannot be met: "
            f"{format_size(floor)} cannot be evicted{', mostly ' if largest else ''}{largest}. "
            f'Use budget="{size_at_least(usable)}" or more'
            + ("" if spill is not None and spill.to == "disk" else ', or spill="disk"')
            + f". The bare minimum is {size_at_least(minimum)}, at which backward may be very slow."
        )
        for name, _ in _undeclared(tally).most_common(1):
            message += f" {_how_to_declare(name)}"
        if self.has_side_streams:
            self._warn_once(f"{message} What a side stream has used is never evicted.", "streams")
        elif is_second_order:  # the budget may well be enough for the forward pass alone
            warnings.warn(message, RetapeWarning, stacklevel=2)
        else:
            raise BudgetError(message, minimum, usable)

    def after_block(self, tally: Tally, model: torch.nn.Module | None) -> None:
        store = self._store
        self._recorded += store.forward_ops
        self._replayed = store.replays
        self._note_peak(tally, model)
        if self._settings.budget is not None and self._evictor.has_planned():
            self._usable = self._evictor.usable_budget() + self._evictor.kept_bytes()
        hooks = Counter({k: n for k, n in tally.unmanaged.items() if k.startswith("hooks")})
        is_bypassed = tally.checkpoints or 2 * hooks.total() > store.forward_ops
        if self._settings.is_limited and is_bypassed:
            taker = "reentrant checkpointing"
            if not tally.checkpoints:
                taker = f"the {hooks.most_common(1)[0][0]}"
            self._warn_once(
                f"The tape has little to manage, because {taker} took most of the saved tensors. "
                "If gradient checkpointing is on, turn it off: the tape does that job. With "
                "transformers, that is gradient_checkpointing=False, which TRL needs spelt out, "
                "or model.gradient_checkpointing_disable(). A model that is compiled as a whole "
                "needs its checkpointing, so first compile each layer instead.",
                "unmanaged",
            )
        if not len(store):  # as after an evaluation, where no backward pass will follow
            self.warn_of_peak(tally, model)

    def before_late_backward(self) -> None:
        """Warn of what the limits cannot cover in a backward pass after the block."""
        floor, budget = self._evictor.take_floor(), self._settings.budget
        if self._store.differentiable and self._settings.is_limited:
            self._warn_once(
                "A backward pass with create_graph=True is running after the block, so what it "
                "saves is outside the tape's limit. Run it inside `with tape:`."
            )
        elif floor and budget is not None:
            self._warn_once(
                f"The tape holds {format_size(floor)}, over its budget of "
                f"{format_size(budget)}: it is now the only owner of inputs that it cannot "
                "recompute. Raise the budget, give spill=, or compute them inside the block.",
                "late inputs",
            )

    def after_backward(self, tally: Tally, model: torch.nn.Module | None, has_moved: bool) -> None:
        store, budget = self._store, self._settings.budget
        self.warn_of_peak(tally, model)
        if has_moved and "undeclared" not in self._warn_once.topics:
            self._warn_of_undeclared(tally)
        if store.is_open:
            return
        self._graph_ops = self._recorded or self._graph_ops
        replays = store.replays - self._replayed
        self._recorded, self._replayed = 0, store.replays
        if budget is not None and replays > _MOST_PASSES * max(self._graph_ops, _FEWEST_OPS):
            self._warn_once(
                f"At a budget of {format_size(budget)}, backward replayed "
                f"{replays / self._graph_ops:.0f} times the forward pass. With "
                f'budget="{size_at_least(max(self._usable, 2 * budget))}" it would replay '
                "about one. Or give peak=, which never thrashes.",
                "thrashing",
            )

    def _warn_of_undeclared(self, tally: Tally) -> None:
        """Look only once, in the first step that moves anything."""
        self._warn_once.topics.add("undeclared")
        saved = sum(row.saved_bytes for row in tally.rows())
        for name, nbytes in _undeclared(tally).most_common(1):
            if nbytes >= max(saved * _COSTLY_SHARE, _COSTLY_BYTES):
                self._warn_once(
                    f"The tape has to keep or move {format_size(nbytes)} in each step, because it "
                    f"cannot recompute the results of {name}. {_how_to_declare(name)}"
                )

    def cannot_move(self, where: str) -> None:
        message = f"Nothing is lost, but the peak may be exceeded: tensors cannot move {where}"
        self._warn_once(message, "cannot move")

    def warn_of_peak(self, tally: Tally, model: torch.nn.Module | None) -> None:
        self._note_peak(tally, model)
        if self._missed_peak:
            self._warn_once(self._missed_peak, "peak")

    def _note_peak(self, tally: Tally, model: torch.nn.Module | None) -> None:
        if self._peak is None or "peak" in self._warn_once.topics:
            return
        found = self._peak.fullest()
        if found is not None and found.limiter.highest > found.limit:
            self._missed_peak = _explain_miss(found, tally, model, self._settings.may_move)


def _explain_miss(
    found: DeviceLimit, tally: Tally, model: torch.nn.Module | None, may_move: bool
) -> str:
    highest = found.limiter.highest
    held, call, during = found.limiter.shortfall
    place = f"{call} ({during})" if call else "your own code"
    start = (
        f"The peak of {format_size(found.limit)} cannot be met. The step took "
        f"{format_size(highest)}, in {place}"
    )
    if found.moves:
        return (
            f"{start}, with all moved that can be: a call needs its arguments and results at "
            f'once, and small tensors stay. Training goes on. Use peak="'
            f'{size_at_least(highest + highest // 32)}" or more, or take a smaller batch.'
        )
    parts = lasting_bytes(model, found.device)
    del parts["gradients"]  # how many of them there were at that moment is not known
    parts["saved tensors"] = held
    rest = highest - sum(parts.values())
    made_of = ", ".join(f"{name} {format_size(n)}" for name, n in parts.items() if n)
    kept = _largest_kept(tally, "where replays start")
    return (
        f"{start}: {made_of}, and {format_size(rest)} of gradients and of tensors in use. "
        "Training goes on at that floor. To lower it, take a smaller batch"
        + ("." if may_move else ", or leave out spill=False.")
        + (f" Most of what was kept: {kept}." if kept else "")
    )


def _largest_kept(tally: Tally, default_reason: str) -> str:
    """Name the origins of most of what was held when the forward pass ended."""
    reasons = {"fits": default_reason, "input of a recipe": "cannot be recomputed"}
    totals: Counter[str] = Counter()
    modules: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in tally.rows():
        label = f"{row.cause or row.producer or 'inputs'} ({reasons.get(row.reason, row.reason)})"
        totals[label] += row.held_bytes
        if row.module:
            modules[label][module_pattern(row.module)] += row.held_bytes
    parts = []
    for label, nbytes in (+totals).most_common(3):
        where = "".join(f" in {name!r}" for name, _ in modules[label].most_common(1))
        parts.append(f"{format_size(nbytes)} from {label}{where}")
    return "; ".join(parts)


def _undeclared(tally: Tally) -> Counter[str]:
    """Return the bytes that had to be kept or moved on account of each undeclared Function."""
    totals: Counter[str] = Counter()
    for row in tally.rows():
        name, _, obstacle = (row.cause or "").partition(", which ")
        if obstacle == UNDECLARED:
            totals[name] += row.saved_bytes or row.held_bytes
    return totals


def _how_to_declare(name: str) -> str:
    if "Checkpoint" in name:
        return "Turn gradient checkpointing off: the tape does that job."
    return (
        f"If the forward of {name} has no side effect, and gives the same result each time, add "
        f"`retape.repeatable({name})`, and the tape will run it again instead."
    )


def warn_unused(matcher: Matcher, tally: Tally, stacklevel: int = 3) -> None:
    """Warn of each rule and tag that matched nothing, unless the block saved nothing at all."""
    idle = [rule for rank, rule in enumerate(matcher.rules) if rank not in matcher.matched]
    tags = matcher.tags_set - matcher.tags_used
    if not (idle or tags) or not tally.rows():
        return
    for rule in idle:
        message = (
            f"{rule!r} matched no saved tensor. An earlier rule may have taken them; "
            "print(tape.report()) lists the modules, producers and tags that were seen."
        )
        warnings.warn(message, RetapeWarning, stacklevel=stacklevel)
    for name in sorted(tags - tally.tags()):
        message = (
            f"The tag {name!r} is on no saved tensor. Autograd saved neither that tensor nor a "
            "copy of it; note that a write ends a tag."
        )
        warnings.warn(message, RetapeWarning, stacklevel=stacklevel)

"""What a tape tells its user at the end of a block: errors and warnings, each with its fix."""

import warnings
from collections import Counter

from retape._core.errors import RetapeWarning
from retape._core.sizes import format_size, size_at_least
from retape.saved.errors import BudgetError
from retape.saved.memory.meters import lasting_bytes
from retape.saved.memory.peak import DeviceLimit
from retape.saved.record.declarations import UNDECLARED
from retape.saved.report.summary import module_pattern
from retape.saved.report.tally import Tally
from retape.saved.rules import Matcher
from retape.saved.runtime import Runtime

_MOST_PASSES = 3
_COSTLY_SHARE, _COSTLY_BYTES = 0.2, 2**24
_FEWEST_OPS = 200
"""Below this many operators, even a backward pass that thrashes is over at once."""


def _largest_kept(tally: Tally, unexplained: str = "cannot be recomputed") -> str:
    """Name the origins of most of what was held when the forward pass ended."""
    totals: Counter[str] = Counter()
    modules: dict[str, Counter[str]] = {}
    for row in tally.rows():
        reason = {"fits": unexplained, "input of a recipe": "cannot be recomputed"}.get(
            row.reason, row.reason
        )
        label = f"{row.cause or row.producer or 'inputs'} ({reason})"
        totals[label] += row.held_bytes
        if row.module:
            modules.setdefault(label, Counter())[module_pattern(row.module)] += row.held_bytes
    return "; ".join(
        f"{format_size(nbytes)} from {label}"
        + (f" in {modules[label].most_common(1)[0][0]!r}" if label in modules else "")
        for label, nbytes in totals.most_common(3)
        if nbytes
    )


def _undeclared(tally: Tally) -> Counter[str]:
    """Return the bytes that had to be kept or moved on account of each undeclared Function."""
    totals: Counter[str] = Counter()
    for row in tally.rows():
        if row.cause is not None and row.cause.endswith(UNDECLARED):
            totals[row.cause.removesuffix(f", which {UNDECLARED}")] += (
                row.saved_bytes or row.held_bytes
            )
    return totals


def _how_to_declare(name: str) -> str:
    if "Checkpoint" in name:
        return "Turn gradient checkpointing off: the tape does that job."
    return (
        f"If the forward of {name} has no side effect, and gives the same result each time, add "
        f"`retape.repeatable({name})`, and the tape will run it again instead."
    )


def refuse_budget(runtime: Runtime, tally: Tally, floor: int, second_order: bool) -> None:
    """`floor` bytes could not be evicted."""
    minimum, largest = floor + runtime.evictor.released, _largest_kept(tally)
    budget, spill = runtime.settings.budget, runtime.settings.spill
    usable = minimum + runtime.evictor.usable_budget()
    message = (
        f"The budget of {format_size(budget or 0)} cannot be met: {format_size(floor)} "
        f"cannot be evicted{', mostly ' if largest else ''}{largest}. "
        f'Use budget="{size_at_least(usable)}" or more'
        + ("" if spill is not None and spill.to == "disk" else ', or spill="disk"')
        + f". The bare minimum is {size_at_least(minimum)}, at which backward may be very slow."
    )
    undeclared = _undeclared(tally)
    if undeclared:
        message += f" {_how_to_declare(undeclared.most_common(1)[0][0])}"
    if runtime.has_side_streams:
        return runtime.warn_once(
            f"{message} What a side stream has used is never evicted.", "streams"
        )
    if not second_order:
        raise BudgetError(message, minimum, usable)
    # A budget that the forward pass alone meets has always been accepted.
    warnings.warn(message, RetapeWarning, stacklevel=2)


class Adviser:
    """Gives each of a tape's warnings once."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._recorded = self._replayed = 0
        """Operators since the last backward pass, and replays in this block's earlier passes."""
        self._graph_ops = self._usable = 0
        self._tally = Tally()
        self._missed = ""
        """The warning for a block that exceeded the peak, which the next block would forget."""

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(message, RetapeWarning, stacklevel=4)

    def after_block(self, runtime: Runtime, tally: Tally) -> None:
        store, self._tally, checkpoints = runtime.store, tally, tally.checkpoints
        self._recorded += store.forward_ops
        self._replayed = store.replays
        self._note_peak(runtime)
        if runtime.settings.budget is not None and runtime.evictor.has_planned():
            self._usable = runtime.evictor.usable_budget() + runtime.evictor.kept_bytes()
        hooks = Counter({k: n for k, n in tally.unmanaged.items() if k.startswith("hooks")})
        if runtime.settings.is_limited and (checkpoints or 2 * hooks.total() > store.forward_ops):
            taker = (
                "reentrant checkpointing" if checkpoints else f"the {hooks.most_common(1)[0][0]}"
            )
            runtime.warn_once(
                f"The tape has little to manage, because {taker} took most of the saved tensors. "
                "If gradient checkpointing is on, turn it off: the tape does that job. With "
                "transformers, that is gradient_checkpointing=False, which TRL needs spelt out, "
                "or model.gradient_checkpointing_disable(). A model that is compiled as a whole "
                "needs its checkpointing, so first compile each layer instead.",
                "unmanaged",
            )
        if not len(store):  # as after an evaluation, where no backward pass will follow
            self.warn_of_peak(runtime)

    def _warn_of_undeclared(self, runtime: Runtime) -> None:
        """Look once, in the first step that moves anything."""
        if not runtime.far.has_announced or "undeclared" in self._given:
            return
        saved = sum(row.saved_bytes for row in self._tally.rows())
        for name, nbytes in _undeclared(self._tally).most_common(1):
            if nbytes >= max(saved * _COSTLY_SHARE, _COSTLY_BYTES):
                self._warn(
                    "undeclared",
                    f"The tape has to keep or move {format_size(nbytes)} in each step, because it "
                    f"cannot recompute the results of {name}. {_how_to_declare(name)}",
                )
        self._given.add("undeclared")

    def after_backward(self, runtime: Runtime) -> None:
        store, budget = runtime.store, runtime.settings.budget
        self.warn_of_peak(runtime)
        self._warn_of_undeclared(runtime)
        if store.is_open:
            return
        self._graph_ops, self._recorded = self._recorded or self._graph_ops, 0
        replays, self._replayed = store.replays - self._replayed, store.replays
        if budget is not None and replays > _MOST_PASSES * max(self._graph_ops, _FEWEST_OPS):
            self._warn(
                "thrashing",
                f"At a budget of {format_size(budget)}, backward replayed "
                f"{replays / self._graph_ops:.0f} times the forward pass. With "
                f'budget="{size_at_least(max(self._usable, 2 * budget))}" it would replay '
                "about one. Or give peak=, which never thrashes.",
            )

    def warn_of_peak(self, runtime: Runtime) -> None:
        self._note_peak(runtime)
        if self._missed:
            self._warn("peak", self._missed)

    def _note_peak(self, runtime: Runtime) -> None:
        found = None if runtime.peak is None or "peak" in self._given else runtime.peak.fullest()
        if found is not None and found.limiter.highest > found.limit:
            self._missed = self._floor(runtime, found)

    def _floor(self, runtime: Runtime, found: DeviceLimit) -> str:
        highest, (held, call, during) = found.limiter.highest, found.limiter.shortfall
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
        parts = lasting_bytes(runtime.model(), found.device)
        del parts["gradients"]  # how many of them there were at that moment is not known
        parts["saved tensors"] = held
        rest = highest - sum(parts.values())
        made_of = ", ".join(f"{name} {format_size(n)}" for name, n in parts.items() if n)
        kept = _largest_kept(self._tally, "where replays start")
        return (
            f"{start}: {made_of}, and {format_size(rest)} of gradients and of tensors in use. "
            "Training goes on at that floor. To lower it, take a smaller batch"
            + ("." if runtime.settings.may_move else ", or leave out spill=False.")
            + (f" Most of what was kept: {kept}." if kept else "")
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

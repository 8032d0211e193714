"""Rules: which saves get which policy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

from retape._core.errors import UsageError
from retape._core.sizes import parse_size
from retape.saved.info import SavedInfo
from retape.saved.policies.base import Keep, Policy, Recompute, Undo, check_policy, is_lossless
from retape.saved.policies.offload import Offload

Pattern = str | Sequence[str] | None
S = TypeVar("S")
_PATTERNS = ("tag", "module", "producer", "consumer", "slot", "consumer_tag")


@dataclass(frozen=True, repr=False)
class Rule:
    """Use `policy` for the saves that meet every condition given.

    A name is a shell-style pattern, or a list of which any may match.

    Rules match saves, but memory belongs to storages. Where the saves of one storage match
    different rules, the earliest lossless rule takes the whole storage. A lossy copy never feeds a
    replay.

    A `Keep()` rule with no condition but `producer` or `module` also keeps the Functions, compiled
    blocks and custom operators that it matches from running again.

    Args:
        policy: How to keep them: one of retape's policies, or an object with `pack` and `unpack`.
        tag: A name given by `retape.tag`. It covers copies too: a lossless policy is applied to the
            tagged tensor, and the copies are rebuilt from it.
        module: A module of the tape's `model`, and what is inside it. "*.mlp.*" covers `mlp` too.
        producer: The operator that made the tensor, such as "aten.mul", or its in-place form.
        consumer: The class of the node that saved it, such as "MulBackward0".
        slot: The name under which that node saved it, such as "other".
        consumer_tag: A tag on that node's result.
        min_bytes: The smallest save to match. Bytes, or a size such as "1MiB".
        where: A function from `SavedInfo` to a bool.
        parameters: Whether parameters can match.

    Example:
        ```py
        rule = retape.Rule(retape.Offload("cpu"), module="layers.*.mlp", min_bytes="1MiB")
        tape = retape.Tape(rule, model=model)
        ```
    """

    policy: Policy
    _: KW_ONLY
    tag: Pattern = None
    module: Pattern = None
    producer: Pattern = None
    consumer: Pattern = None
    slot: Pattern = None
    consumer_tag: Pattern = None
    min_bytes: int | str = 0
    where: Callable[[SavedInfo], object] | None = None
    parameters: bool = False

    def __post_init__(self) -> None:
        check_policy(self.policy)
        for name in _PATTERNS:
            pattern = getattr(self, name)
            if pattern is None or isinstance(pattern, str):
                continue
            if not isinstance(pattern, list | tuple | set) or not all(
                isinstance(item, str) for item in pattern
            ):
                raise UsageError(
                    f"Rule({name}=...) takes a pattern string or a list of them, not "
                    f"{type(pattern).__name__}. For other conditions use where=."
                )
            if not pattern:
                raise UsageError(f"Rule({name}=...) got an empty list, which nothing can match.")
            object.__setattr__(self, name, tuple(pattern))
        if not isinstance(self.parameters, bool):
            raise UsageError(f"Rule(parameters=...) takes True or False, not {self.parameters!r}.")
        if self.where is not None and not callable(self.where):
            raise UsageError("Rule(where=...) takes a function from the save's info to a bool.")
        object.__setattr__(self, "min_bytes", parse_size(self.min_bytes, "min_bytes"))

    def __repr__(self) -> str:
        given = (f for f in fields(self)[1:] if getattr(self, f.name) != f.default)
        conditions = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in given)
        return f"Rule({self.policy!r}{conditions})"


class Match(NamedTuple):
    rank: int
    """The rule's place among the tape's."""
    policy: Policy
    as_copy: bool
    """The save is a copy of the tagged tensor, not that tensor."""


class Matcher:
    """A tape's rules, and which of them and of the tags have been of any use in this block."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self._exclusions = [
            (rank, rule)
            for rank, rule in enumerate(rules)
            if rule == Rule(Keep(), producer=rule.producer, module=rule.module)
        ]
        self.begin_block()

    def begin_block(self) -> None:
        self.matched: set[int] = set()
        self.tags_set: set[str] = set()
        self.tags_used: set[str] = set()

    def excludes(self, producer: str, running_module: Callable[[], str | None]) -> bool:
        """Whether a Keep rule names this Function or custom operator, or the running module."""
        for rank, rule in self._exclusions:
            module = running_module() if rule.module is not None else None
            if _matches(rule, SavedInfo(producer=producer, module=module)):
                self.matched.add(rank)
                return True
        return False

    def first(self, info: SavedInfo) -> Match | None:
        for rank, rule in enumerate(self.rules):
            if _matches(rule, info):
                self.matched.add(rank)
                return Match(rank, rule.policy, not any_matches(rule.tag, info.tags))
        return None

    def split(
        self, saves: Iterable[tuple[S, SavedInfo]]
    ) -> tuple[tuple[Match, SavedInfo] | None, list[tuple[S, Policy, SavedInfo]]]:
        """Match the saves of one storage. Return the rule for all, and those for single saves.

        A lossless policy takes the whole storage, and the earliest such rule wins. Any other policy
        takes single saves, and only in its absence.
        """
        exact, single = [], []
        for save, info in saves:
            match = self.first(info)
            if match is not None and is_lossless(match.policy):
                exact.append((match, info))
            elif match is not None:
                single.append((save, match.policy, info))
        return min(exact, key=lambda pair: pair[0].rank, default=None), single

    def has_policy(self, kind: type) -> bool:
        return any(isinstance(rule.policy, kind) for rule in self.rules)

    def needs_consumers(self) -> bool:
        """Whether a rule or a policy may read a save's node, which takes time to find."""
        return any(
            type(rule.policy) not in (Keep, Recompute, Undo, Offload)
            or (rule.consumer, rule.slot, rule.consumer_tag, rule.where) != (None,) * 4
            for rule in self.rules
        )


def any_matches(pattern: Pattern, names: Iterable[str | None]) -> bool:
    if pattern is None:
        return True
    patterns = (pattern,) if isinstance(pattern, str) else pattern
    known = [name for name in names if name is not None]
    return any(name == p or fnmatchcase(name, p) for name in known for p in patterns)


def _matches(rule: Rule, info: SavedInfo) -> bool:
    producer = info.producer
    return (
        (rule.parameters or not info.is_parameter)
        and info.nbytes >= int(rule.min_bytes)
        and any_matches(rule.tag, [*info.tags, *info.derived_from])
        and any_matches(rule.module, _module_spellings(info.module))
        and any_matches(rule.producer, [producer, producer and producer.removesuffix("_")])
        and any_matches(rule.consumer, [info.consumer])
        and any_matches(rule.slot, [info.slot])
        and any_matches(rule.consumer_tag, info.consumer_tags)
        and (rule.where is None or bool(rule.where(info)))
    )


def _module_spellings(name: str | None) -> Iterable[str]:
    """Yield the name and its ancestors, in forms that let "*.mlp.*" match "mlp" itself."""
    if name is not None:
        parts = name.split(".")
        for end in range(len(parts), 0, -1):
            yield ".".join(parts[:end])
        yield f"{name}."
        yield f".{name}."

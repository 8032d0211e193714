"""The books of a store: the bytes that it holds, and the changes that the planner is owed."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar


class Counted(Protocol):
    charged: bool
    nbytes: int


V = TypeVar("V", bound=Counted)
L = TypeVar("L")


@dataclass(eq=False)
class Journal(Generic[V, L]):
    """What a store shares with its values, which may outlive it."""

    held: int = 0
    next_id: int = 0
    first_id: int = 0
    """The first id of the latest block."""
    fingerprint: int = 0
    """Of all that has happened since that block began. Equal steps give equal fingerprints."""
    eager: bool = False
    """Latent recipes count as recipes."""
    values: dict[int, weakref.ref[V]] = field(default_factory=dict)
    links: dict[int, L] = field(default_factory=dict)
    changed: set[int] = field(default_factory=set)
    gone: list[int] = field(default_factory=list)
    loose: list[weakref.ref[V]] = field(default_factory=list)
    """Values whose link may have to be cut when the epoch ends."""
    charges: weakref.WeakSet[Charge] = field(default_factory=weakref.WeakSet)
    audited_at: int = 0

    def audit(self) -> None:
        """Count `held` anew, since Ctrl-C can cut a `__del__` short. The cost is amortised."""
        if 8 * (self.next_id - self.audited_at) >= len(self.values) + len(self.charges):
            self.audited_at, charges = self.next_id, list(self.charges)
            values = [v for ref in list(self.values.values()) if (v := ref()) and v.charged]
            self.held = sum(c.nbytes for c in charges) + sum(v.nbytes for v in values)

    def new_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def note(self, a: object, b: int) -> None:
        self.fingerprint = hash((self.fingerprint, a, b))


class Charge:
    """Bytes that count for as long as this object lives."""

    __slots__ = ("__weakref__", "journal", "nbytes")

    def __init__(self, journal: Journal[Any, Any], nbytes: int) -> None:
        self.journal, self.nbytes = journal, nbytes
        journal.held += nbytes
        journal.charges.add(self)

    def __del__(self) -> None:
        self.journal.held -= self.nbytes

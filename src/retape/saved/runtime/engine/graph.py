"""Values, the recipes that remake them, and the saves that need them.

A value is the contents of one storage between two writes. One without a recipe is a root: if
anything needs it, it has to be stored.

References run from a handle to its saves, to their value, to its recipe, to the recipe's inputs.
Everything that points the other way is weak, so reference counting alone frees a graph, as soon as
autograd lets go of it.

Whatever changes how a value is kept calls `touch`, which is how the planner gets to hear of it.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from retape._core.layout import Layout
from retape._torch.operators import Operator
from retape._torch.storage import version
from retape.saved.info import Names
from retape.saved.runtime.engine.journal import Journal
from retape.saved.runtime.engine.originals import Original

Storage = torch.UntypedStorage


class Referable:
    """Slots spare the garbage collector a dictionary for each thing made per operator."""

    __slots__ = ("__weakref__",)


class Link(weakref.ref[Storage]):
    """A weak reference to a storage, which leaves the table when the storage dies.

    torch keeps a storage's Python object for as long as the storage lives, so its id is a key.
    """

    __slots__ = ("key", "owned", "value")
    key: int
    value: weakref.ref[Value]
    owned: Value | None
    """Keeps the recipe of a tensor that the forward code may yet use."""

    def cut(self) -> None:
        if (value := self.value()) is not None and value.link is self:
            value.unlink()


@dataclass(slots=True, eq=False, repr=False)
class Record:
    """One storage's line in the report. It keeps no data alive."""

    value: weakref.ref[Value]
    module: str | None
    producer: str | None
    reason: str | None = None
    packed_by: tuple[str, str, bool] | None = None
    saved_bytes: int = 0
    packed_bytes: int = 0
    unread: bool = False
    closed: bool = False
    views: tuple[tuple[Names, Layout], ...] = ()

    def add_view(self, names: Names, layout: Layout) -> None:
        self.views += ((names, layout),)

    def tagged_views(self) -> tuple[tuple[Names, Layout], ...]:
        return tuple(view for view in self.views if view[0].has_tags())


@dataclass(slots=True, eq=False, repr=False)
class Value(Referable):
    journal: Journal[Value, Link]
    id: int
    layout: Layout
    nbytes: int
    device: torch.device
    epoch: int

    # Where it came from.
    producer: str | None = None
    cause: str | None = None
    """Why it has no recipe, if its producer does not tell."""
    recipe: Recipe | None = None
    latent: Recipe | None = None
    """A recipe that is used only as a last resort. Until then the value is a root."""
    output: int = 0
    """Its position among the recipe's outputs."""
    names: Names | None = None
    outside: bool = False
    """Made before this stretch of recording, so its owner may well keep it."""
    parameter: bool = False
    gathered: bool = False
    """A parameter whose storage is freed, and refilled with the same contents."""
    mask: bool = False
    """Takes at most two values."""
    opaque: bool = False
    """Its operator could not be recorded."""
    undefined: bool = False
    """Comes from `torch.empty`, and has not been filled."""
    unchecked: bool = False
    """A workspace with undefined gaps. Its action checks another of its results instead."""
    inexact: bool = False
    """Was, or will be, rebuilt through an inverse that may drift."""

    # Who needs it.
    saves: weakref.ref[Saves] | None = None
    readers: list[weakref.ref[Recipe]] | None = None
    pins: int = 0
    """How many steps of a running replay are yet to read it."""
    in_use: bool = False
    """The running backward node has unpacked it."""

    # Where it is.
    link: Link | None = None
    """Leads to the forward pass's storage, while that holds this generation."""
    storage: Storage | None = None
    packed: Any = None
    pending: bool = False
    """The forward code may still hold it, so nothing has been decided or charged."""
    charged: bool = False
    restored: bool = False
    watched: bool = False
    owner: torch.Tensor | None = None
    """The parameter that it is the data of."""
    swapped: bool = False
    """Its owner's data was taken away after use, and is to be read from there once it is back."""

    # How it is to be kept.
    policy: Any = None
    fixed: bool = False
    """The budget may not evict it."""
    anchor: bool = False
    """Tagged for a rule, so that copies can be rebuilt from it."""
    anchored: bool = False
    """A copy of an anchor, or of such a copy."""
    lineage: Any = None
    rebuilt_from_it: int = 0
    """The length of the longest chain of inverses that starts here."""
    record: Record | None = None

    # How a change would be noticed.
    version: int = 0
    """The highest version counter that is explained by the writes seen."""
    watch: torch.Tensor | None = None
    checksum: Any = None
    told: bool = False

    def __del__(self) -> None:
        journal = self.journal
        if self.charged:
            journal.held -= self.nbytes
        if self.link is not None:
            self.unlink()
        journal.values.pop(self.id, None)
        journal.changed.discard(self.id)
        if self.told:
            journal.gone.append(self.id)

    def touch(self) -> None:
        journal = self.journal
        journal.note(self.id - journal.first_id, self.nbytes)
        journal.changed.add(self.id)

    def named(self) -> Names:
        if self.names is None:
            self.names = Names()
        return self.names

    def saved(self) -> Saves | None:
        return None if self.saves is None else self.saves()

    def take_saves(self) -> Saves | None:
        """Keep its saves from following the storage through the next write."""
        saves, self.saves = self.saved(), None
        return saves

    def live_storage(self) -> Storage | None:
        """Return the data, if it is in memory for the tape's sake or anyone else's."""
        if self.storage is not None:
            return self.storage
        if self.swapped and self.owner is not None:
            return self.owner.untyped_storage()
        return None if self.link is None else self.link()

    def is_linked(self) -> bool:
        return self.link is not None

    def unlink(self) -> None:
        if (link := self.link) is not None:
            if self.journal.links.get(link.key) is link:
                del self.journal.links[link.key]
            self.link = link.owned = None

    def _live_readers(self) -> list[weakref.ref[Recipe]]:
        readers = self.readers or []
        while readers and readers[-1]() is None:
            readers.pop()
        return readers

    def any_reader(self, test: Any) -> bool:
        readers = (reference() for reference in reversed(self._live_readers()))
        return any(reader is not None and test(reader) for reader in readers)

    def dependents(self) -> list[Recipe]:
        """Return the live recipes that read this value, newest first."""
        readers = (reference() for reference in reversed(self._live_readers()))
        return [reader for reader in readers if reader is not None]

    def is_read(self) -> bool:
        return bool(self._live_readers())

    def is_inverted(self) -> bool:
        """Whether it is rebuilt against the direction of the forward pass."""
        return self.recipe is not None and self.recipe.inverse

    def is_stale(self) -> bool:
        return self.watch is not None and version(self.watch) > self.version

    def unwatch(self) -> None:
        self.watch = self.owner = None
        self.swapped = False

    def keep(self, storage: Storage) -> None:
        self.storage = storage
        self.touch()

    def set_packed(self, packed: Any) -> None:
        self.packed = packed
        self.touch()

    def fix(self) -> None:
        self.fixed = True
        self.touch()

    def charge(self) -> None:
        """Start to pay for its storage."""
        self.pending = False
        if not self.charged and not self.parameter:
            self.charged = True
            self.journal.held += self.nbytes
        self.touch()

    def uncharge(self) -> None:
        if self.charged:
            self.charged = False
            self.journal.held -= self.nbytes
        self.touch()

    def release(self) -> None:
        if (saves := self.saved()) is not None:
            saves.weaken(True)
        if self.link is not None:
            self.journal.loose.append(weakref.ref(self))
        self.pending = False
        self.uncharge()
        self.storage = None

    def sever(self) -> None:
        """Make it a root."""
        self.recipe = self.latent = None
        self.touch()

    def demote(self) -> None:
        """Make its recipe latent."""
        if self.recipe is not None:
            self.recipe, self.latent = None, self.recipe
            self.touch()


class View(NamedTuple):
    """Stands for a tensor in a recipe."""

    value: Value
    layout: Layout


class Recipe(Referable):
    """A way to make one or more values from others. Its action says how."""

    __slots__ = (
        *("action", "depth", "due", "id", "inverse", "is_latent", "journal", "made", "name", "op"),
        *("parents", "quiet_depth", "told"),
    )

    def __init__(self, journal: Journal[Value, Link], action: Any) -> None:
        self.journal, self.told, self.id = journal, False, journal.new_id()
        self.action = action
        self.op: Operator | None = action.op
        self.name: str = action.name
        self.inverse: bool = action.inverse
        self.is_latent: bool = action.latent
        self.due = False
        """A dropped value waits for it to run."""
        self.parents: list[Value] = []
        self.made: tuple[weakref.ref[Value], ...] = ()
        self.depth = self.quiet_depth = 0
        """The second counts the operators in a row that ran without gradients."""
        reference = weakref.ref(self)
        for parent, _ in action.views:
            readers = parent.readers = parent.readers or []
            if readers and readers[-1] is reference:
                continue
            # A parameter outlives many recipes; drop the dead ones from time to time.
            if len(readers) % 64 == 63 and readers[0]() is None:
                readers[:] = [reader for reader in readers if reader() is not None]
            readers.append(reference)
            self.parents.append(parent)
            journal.note(parent.id - journal.first_id, 0)
            if (source := parent.recipe or parent.latent) is not None:
                self.depth = max(self.depth, source.depth)
                self.quiet_depth = max(self.quiet_depth, source.quiet_depth)
        self.depth += 100 if action.work[0] else 1
        journal.note(self.name, action.work[0])

    def __del__(self) -> None:
        if getattr(self, "told", False):
            self.journal.gone.append(self.id)

    def makes(self, value: Value, position: int) -> None:
        value.sever()
        if self.is_latent and not self.journal.eager:
            value.latent = self
        else:
            value.recipe = self
        value.output = position
        self.made += (weakref.ref(value),)

    def results(self) -> list[Value]:
        values = (reference() for reference in self.made)
        return [v for v in values if v is not None and (v.recipe is self or v.latent is self)]

    def first_input(self) -> View:
        first: View = self.action.views[0]
        return first


@dataclass(slots=True, eq=False, repr=False)
class Saves(Referable):
    """All the saves of one storage.

    Like autograd's own, they follow the storage through writes, and leave it to the version
    counter to object. Only a value that can be undone or rebuilt keeps them at its generation.
    """

    value: Value
    frozen: bool = False
    """The storage has moved on, and its version counter no longer speaks for these saves."""
    writes: int = 0
    """How many writes they have followed. Freezing excuses no save that was already overwritten."""
    count: int = 0
    position: int = 0
    """The number of the last node that saved it. Backward reaches high numbers first."""
    last_pass: int = -1
    unpacked: int = 0
    unresolved: Any = None
    """Weak references to the handles that no rule has been tried on."""
    originals: tuple[weakref.ref[Original], ...] = ()

    def __del__(self) -> None:
        self.value.touch()

    def follow(self, value: Value) -> None:
        self.value, value.saves = value, weakref.ref(self)
        value.touch()

    def weaken(self, everything: bool) -> None:
        """Let go of the saved tensor objects: all, or those that nothing else holds."""
        left = []
        for reference in reversed(self.originals):
            if (original := reference()) is not None:
                original.weaken(everything)
                if original.strong is not None and not original.swapped:
                    left.append(reference)
        self.originals = tuple(reversed(left))

    def is_spent(self, backward: int) -> bool:
        """Whether backward pass number `backward` has unpacked each of these saves."""
        return self.last_pass == backward and self.unpacked >= self.count

"""The tape's graph: values, the recipes that remake them, and their stored forms.

References run from a save to its value, to the value's recipe, to the recipe's inputs. Everything
that points the other way is weak, so reference counting alone frees a graph, as soon as autograd
lets go of it.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from retape._core.layout import Layout
from retape.saved.info import Names

if TYPE_CHECKING:
    from retape.saved.checksum import Checksum
    from retape.saved.handles import Saves
    from retape.saved.ledger import Charge, Link
    from retape.saved.policies.base import Policy
    from retape.saved.segments import Segment
    from retape.saved.tally import Record

Storage = torch.UntypedStorage
_clock = itertools.count()


class Referable:
    """The base of what is made for each operator: slots, so that there is no dictionary.

    A full pass of the garbage collector comes after a number of new containers, and walks the whole
    process. Each container that outlives its operator thus costs microseconds.
    """

    __slots__ = ("__weakref__",)


@dataclass(slots=True, eq=False, repr=False)
class Value(Referable):
    """The contents of one storage between two writes.

    A value without a recipe is a root: if anything needs it, it has to be stored.
    """

    layout: Layout
    nbytes: int
    device: torch.device
    epoch: int

    # Where it came from.
    producer: str | None = None
    recipe: Recipe | None = None
    output: int = 0
    """Its position among the recipe's outputs."""
    names: Names | None = None
    outside: bool = False
    """Made before this stretch of recording, so its owner may well keep it."""
    parameter: bool = False
    gathered: bool = False
    """A sharded parameter, whose storage is freed and refilled with the same contents."""
    mask: bool = False
    """Takes at most two values."""
    opaque: bool = False
    """Its operator could not be recorded."""
    undefined: bool = False
    """Comes from `torch.empty`, and has not been filled."""
    inexact: bool = False
    """Was, or will be, rebuilt through an inverse that may drift."""

    # Who needs it.
    saves: weakref.ref[Saves] | None = None
    readers: list[weakref.ref[Recipe]] | None = None
    pins: int = 0
    """How many steps of a running replay are yet to read it."""
    node: object = None
    """The backward node that last unpacked it."""

    # Where it is.
    link: Link | None = None
    """Leads to the forward pass's storage, while that holds this generation."""
    storage: Storage | None = None
    pending: bool = False
    """The forward code may still hold it, so nothing has been decided or charged."""
    charge: Charge | None = None
    packed: Packed | None = None
    restored: bool = False
    queued: bool = False

    # How it is to be kept.
    policy: Policy | None = None
    anchor: bool = False
    """Tagged for a rule, so that copies can be rebuilt from it."""
    anchored: bool = False
    """A copy of an anchor, or of such a copy."""
    lineage: Lineage | None = None
    rebuilt_from_it: int = 0
    """The length of the longest chain of inverses that starts here."""
    record: Record | None = None

    # How a change would be noticed.
    version: int = 0
    """The highest version counter that is explained by the writes seen."""
    watch: torch.Tensor | None = None
    checksum: Checksum | None = None

    def named(self) -> Names:
        if self.names is None:
            self.names = Names()
        return self.names

    def saved(self) -> Saves | None:
        return None if self.saves is None else self.saves()

    def live_storage(self) -> Storage | None:
        """Return the data, if it is in memory for the tape's sake or anyone else's."""
        if self.storage is not None:
            return self.storage
        return None if self.link is None else self.link()

    def dependents(self) -> Iterator[Recipe]:
        """Yield the live recipes that read this value, newest first."""
        for reference in reversed(self.readers or ()):
            if (recipe := reference()) is not None:
                yield recipe

    def is_read(self) -> bool:
        return self.readers is not None and next(self.dependents(), None) is not None

    def is_inverted(self) -> bool:
        """Whether it is rebuilt against the direction of the forward pass."""
        return self.recipe is not None and self.recipe.inverse

    def is_relied_on(self) -> bool:
        """Whether a tensor that was dropped is to be rebuilt from this one."""
        if self.recipe is None:
            return self.is_read()
        return any(r.inverse or r.segment is not None for r in self.dependents())

    def release(self) -> None:
        if (saves := self.saved()) is not None:
            saves.drop_aliases()
        self.storage = self.charge = None
        self.pending = False


class View(NamedTuple):
    """Stands for a tensor in a recipe."""

    value: Value
    layout: Layout


class Recipe(Referable):
    """A way to make one or more values from others."""

    __slots__ = ("depth", "first", "index", "others", "parents", "segment")

    inverse = False
    """Runs against the direction of the forward pass."""
    action = "Recompute"
    exact = True
    overwrites: Value | None = None
    """The parent whose storage becomes the result. `run` is given a private copy of it."""
    segment: Segment | None
    """Set while a dropped tensor waits for this recipe to run."""
    depth: int
    """Roughly, how much work lies between the roots and this recipe."""

    def __init__(self, parents: Iterable[Value], weight: int = 0) -> None:
        self.parents: list[Value] = []
        self.first: weakref.ref[Value] | None = None
        self.others: tuple[weakref.ref[Value], ...] = ()
        """The results after the first. Most recipes have none."""
        self.segment = None
        self.index = next(_clock)
        reference = weakref.ref(self)
        depth = 0
        for parent in parents:
            readers = parent.readers
            if readers is None:
                parent.readers = [reference]
            elif readers[-1] is reference:
                continue
            else:
                # A parameter outlives many recipes; drop the dead ones from time to time.
                if len(readers) % 64 == 63 and readers[0]() is None:
                    readers[:] = [reader for reader in readers if reader() is not None]
                readers.append(reference)
            self.parents.append(parent)
            if (source := parent.recipe) is not None and source.depth > depth:
                depth = source.depth
        self.depth = depth + weight

    def makes(self, value: Value, position: int = 0) -> None:
        value.recipe, value.output = self, position
        if self.first is None:
            self.first = weakref.ref(value)
        else:
            self.others += (weakref.ref(value),)

    def results(self) -> Iterator[Value]:
        for reference in () if self.first is None else (self.first, *self.others):
            value = reference()
            if value is not None and value.recipe is self:
                yield value

    def run(self, read: Callable[[View], torch.Tensor]) -> Sequence[torch.Tensor]:
        """Return tensors whose storages are the outputs. `read` gives the inputs."""
        raise NotImplementedError

    def cost(self) -> float:
        """Estimate the work, in the unit of `costs`."""
        raise NotImplementedError

    def flops(self) -> int:
        return 0


class Lineage:
    """Values that are rebuilt from one another. Only the last few rebuilt stay in memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.recent: deque[weakref.ref[Value]] = deque()


class Packed:
    """What a policy made of a tensor."""

    def __init__(self, policy: Policy, payload: Any, layout: Layout, charge: Charge) -> None:
        self.policy = policy
        self.payload = payload
        self.layout = layout
        self.charge = charge
        self.prefetched: Charge | None = None

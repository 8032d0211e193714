"""What hooks, rules and policies are told about a saved tensor."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from retape._core.layout import Layout

Tags = dict[str, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class SavedInfo:
    """Describes one save. It refers to no tensor or node, so it is safe to keep.

    Example:
        ```py
        rule = retape.Rule(retape.Quantize(8), where=lambda info: len(info.shape) == 4)
        ```
    """

    tags: Tags = field(default_factory=dict)
    """Each name on these elements, with its fields, oldest first."""
    derived_from: Tags = field(default_factory=dict)
    """The tags of the tensor that this one is a cast, scaled, padded or repeated copy of."""
    module: str | None = None
    """The innermost module running at the save; "" for the model itself, None outside it."""
    is_parameter: bool = False
    """A parameter, or a view of one."""
    is_mask: bool = False
    """Known to take at most two values, as a dropout mask does."""
    producer: str | None = None
    """The operator that last wrote the storage, or None if it came from outside the block."""
    consumer: str | None = None
    """The class of the autograd node that saved it. None if the node hides its saves, as that of
    an in-place write to a view does."""
    slot: str | None = None
    """The name under which that node saved it."""
    node: int | None = None
    """The same number for all saves of one node."""
    consumer_tags: Tags = field(default_factory=dict)
    """The tags on that node's output. Tagging a result thus picks out one node."""
    shape: tuple[int, ...] = ()
    """Of the saved view, as are `dtype`, `device` and `nbytes`."""
    dtype: torch.dtype = torch.float32
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    nbytes: int = 0

    @property
    def tag(self) -> str | None:
        """The most recent of `tags`."""
        return next(reversed(self.tags), None)


class Hooks(NamedTuple):
    """A user's pair of hooks."""

    pack: Callable[[torch.Tensor, SavedInfo], Any]
    unpack: Callable[[Any], torch.Tensor]


class Inverse(NamedTuple):
    """The arguments of `retape.rebuild`, after the tensor."""

    fn: Callable[..., torch.Tensor]
    args: tuple[Any, ...]
    exact: bool
    keep_every: int | None


def hooks_name(hook: object) -> str:
    if hook is None:
        return "torch.func"  # which switches all hooks off
    return f"hooks of {getattr(hook, '__module__', None) or type(hook).__name__}"


class Names(Protocol):
    """The tags on one storage between two writes. They outlive its data."""

    @property
    def entries(self) -> tuple[tuple[Layout, str, dict[str, Any]], ...]: ...

    @property
    def source(self) -> "tuple[Names, Layout] | None":
        """The view that it is a copy of."""


def tags_on(names: Names | None, layout: Layout | None) -> Tags:
    if names is None or layout is None:
        return {}
    return {name: fields for view, name, fields in names.entries if view.contains(layout)}


def inherited_tags(names: Names | None) -> Tags:
    """Return the tags of the nearest tagged tensor that this one was copied from."""
    source = None if names is None else names.source
    while source is not None:
        tags = tags_on(*source)
        if tags:
            return tags
        source = source[0].source
    return {}


def tags_of_views(views: Iterable[tuple[Names, Layout]]) -> list[str]:
    """Return the tags of some saves of one storage, the most telling last."""
    inherited = [name for names, _ in views for name in inherited_tags(names)]
    return inherited + [name for view in views for name in tags_on(*view)]


def place(module: str | None, producer: str | None, tag: str | None) -> str:
    """Say where in the forward pass a tensor was saved. A backward traceback cannot."""
    text = "the saved tensor" if tag is None else f"the saved tensor tagged {tag!r}"
    if producer is not None:
        text += f" from {producer}"
    if module is not None:
        text += f" in module {module!r}" if module else " in the model's own forward"
    return text

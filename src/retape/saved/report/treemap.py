"""Nested rectangles with areas in proportion to bytes, kept close to square."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from squarify import squarify  # type: ignore[import-untyped]

from retape.saved.report.data import Row
from retape.saved.report.summary import module_name

_HEADER = 15
_LEAST_AREA = 0.01
"""In pixels. A smaller box could not be seen, and its side may round to zero."""


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float


@dataclass
class Node:
    """A module with its children, or a leaf with its row."""

    name: str
    size: int = 0
    children: dict[object, "Node"] = field(default_factory=dict)
    row: Row | None = None


def tree(rows: Iterable[Row]) -> Node:
    root = Node("")
    for row in rows:
        if row.saved_bytes:
            node = root
            root.size += row.saved_bytes
            for part in module_name(row.module).split("."):
                node = node.children.setdefault(part, Node(part))
                node.size += row.saved_bytes
            name = row.tag or (row.producer or "input").removeprefix("aten.")
            node.children[row] = Node(name, row.saved_bytes, row=row)
    return root


def layout(parent: Node, box: Box, depth: int = 0) -> Iterator[tuple[Node, str, Box]]:
    """Yield each node with the label that fits it and its box, parents first."""
    area = box.width * box.height
    shown = [c for c in parent.children.values() if area * c.size / parent.size > _LEAST_AREA]
    shown.sort(key=lambda child: -child.size)
    areas = [area * child.size / parent.size for child in shown]
    for node, found in zip(shown, squarify(areas, *box), strict=True):
        inner, label = Box(found["x"], found["y"], found["dx"], found["dy"]), node.name
        while len(node.children) == 1 and isinstance(next(iter(node.children)), str):
            (node,) = node.children.values()  # a module with one submodule shares its box
            label += f".{node.name}"
        titled = node.row is None and depth < 3 and inner.width > 44 and inner.height > 44
        yield node, label if titled or node.row else "", inner
        if titled:
            inner = Box(inner.x + 2, inner.y + _HEADER, inner.width - 4, inner.height - _HEADER - 2)
        yield from layout(node, inner, depth + titled)

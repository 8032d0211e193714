"""Nested rectangles with areas in proportion to bytes, kept close to square.

The layout is the squarified one of Bruls, Huizing and van Wijk.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from retape.saved.report.data import Row
from retape.saved.report.summary import module_name

_HEADER = 15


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
    children = sorted(parent.children.values(), key=lambda node: -node.size)
    for node, inner in zip(children, _squarify([c.size for c in children], box), strict=True):
        label = node.name
        while len(node.children) == 1 and (only := next(iter(node.children.values()))).row is None:
            node, label = only, f"{label}.{only.name}"
        titled = node.row is None and depth < 3 and inner.width > 44 and inner.height > 44
        yield node, label if titled or node.row else "", inner
        if titled:
            inner = Box(inner.x + 2, inner.y + _HEADER, inner.width - 4, inner.height - _HEADER - 2)
        yield from layout(node, inner, depth + titled)


def _squarify(sizes: list[int], box: Box) -> Iterator[Box]:
    x, y, width, height = box
    start, remaining = 0, sum(sizes)
    while start < len(sizes):
        side, scale = min(width, height), width * height / remaining
        end = start + 1
        while end < len(sizes) and _worst(sizes[start : end + 1], scale, side) <= _worst(
            sizes[start:end], scale, side
        ):
            end += 1
        total, offset = sum(sizes[start:end]), 0.0
        thickness = total * scale / side
        for size in sizes[start:end]:
            length = side * size / total
            if width >= height:
                yield Box(x, y + offset, thickness, length)
            else:
                yield Box(x + offset, y, length, thickness)
            offset += length
        if width >= height:
            x, width = x + thickness, max(width - thickness, 1e-6)
        else:
            y, height = y + thickness, max(height - thickness, 1e-6)
        start, remaining = end, remaining - total


def _worst(strip: list[int], scale: float, side: float) -> float:
    """Return the worst aspect ratio in a strip of sizes, which fall from first to last."""
    thickness = sum(strip) * scale / side
    return max(strip[0] * scale / thickness**2, thickness**2 / (strip[-1] * scale))

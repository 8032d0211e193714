"""Prove from a graph's structure which elements of each gradient belong to which example.

The proof starts at the losses, where element i belongs to example i, and follows that through each
operation that is known to keep examples apart. It stops at any other. Where it reaches every layer,
the probe's second backward pass is spared, which is a third of the time of a transformer's norms.
It never says that examples do interact: that is left to the probe.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from retape._torch.module_calls import operand_dim, output_metadata, reshapes
from retape.layers.record import EdgeKey, edge_key
from retape.layers.uses import Layout


class Place(NamedTuple):
    """Index i of dimension `dim` belongs to example `(i // run) % batch`."""

    dim: int
    run: int


def prove(per_example: Tensor) -> dict[EdgeKey, Place | None]:
    """Return the place of the batch in the gradient at each edge, or None where it is not known."""
    root = edge_key(per_example)
    places: dict[EdgeKey, Place | None] = {root: Place(0, 1)}
    todo = [root]
    while todo:
        node, index = edge = todo.pop()
        for slot, (child, output) in enumerate(node.next_functions):
            if child is None:
                continue
            key, place = (child, output), places[edge]
            if place is not None:
                shapes = output_metadata(node, index)[0], output_metadata(child, output)[0]
                place = _follow(node, slot, place, *shapes, len(per_example))
            # All ways to an edge must agree. It is visited again if a later one does not.
            if key not in places or places[key] not in (place, None):
                places[key] = None if key in places else place
                todo.append(key)
    return places


def _follow(
    node: Node, slot: int, place: Place, result: Sequence[int], operand: Sequence[int], batch: int
) -> Place | None:
    if reshapes(node):
        run = place.run * math.prod(result[place.dim + 1 :])
        for dim, size in enumerate(operand if run else ()):
            stride = math.prod(operand[dim + 1 :])
            if stride and run % stride == 0 and size * stride % (run * batch) == 0:
                return Place(dim, run // stride)
        return None
    found = operand_dim(node, slot, place.dim, result, operand)
    if found is None or not 0 <= found < len(operand) or operand[found] != result[place.dim]:
        return None
    return Place(found, place.run)


def as_layout(
    place: Place | None, shape: Sequence[int], row_dims: Sequence[int], batch: int
) -> Layout | None:
    """Translate a place in an output to the rows that some of its dimensions become."""
    if place is None or place.dim not in row_dims:
        return None
    slowest = place.run * batch == shape[place.dim]
    return (
        Layout(row_dims.index(place.dim), not slowest, True) if slowest or place.run == 1 else None
    )

"""SR's linear system, solved in the space of the examples.

Let J hold one row of gradients for each example, u the roots of the examples' shares of the total
weight, and D the damping. C = (1 - u u^T) diag(u) subtracts the weighted mean. With O = C J the
curvature is O^T O, and by Woodbury's identity

    (O^T O + D)^-1 v  =  D^-1 (v - O^T (1 + O D^-1 O^T)^-1 O D^-1 v).

The subtraction cancels all but about damping / curvature of v. Everything is therefore in double
precision, the Gram matrix included, and all three products use the very same J.

A complex loss has a row for its real part and one for its imaginary part, centred separately.
Each process holds the rows of its own examples, and all of them solve the same small system.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from retape._core.errors import RetapeError
from retape.layers import shares
from retape.layers.shares import Share
from retape.optim.distributed import gathered


class Rows(NamedTuple):
    """One batch's per-example gradients, by the index of each parameter that has any."""

    weights: Tensor  # of the examples, on the CPU and in double precision
    imaginary: bool
    gradients: dict[int, Share]


class Census(NamedTuple):
    """The rows of all processes, in the order of their ranks."""

    sizes: list[int]  # for each process
    weights: Tensor  # for each row
    imaginary: Tensor  # for each row
    curved: set[int]  # parameters that any row depends on


def take_census(
    batches: Sequence[Rows], vectors: Mapping[int, Tensor], group: Any, device: torch.device
) -> Census:
    """Count the rows, and make sure that all processes are solving for the same `vectors`."""
    marks = [(w, batch.imaginary) for batch in batches for w in batch.weights.tolist()]
    found: list[Any] = [(marks, {index for batch in batches for index in batch.gradients})]
    if group is not None:
        size = sum(float(vector.square().sum()) for vector in vectors.values())
        found = gathered((*found[0], (list(vectors), size)), group, device)
        indices, sizes = zip(*(entry[2] for entry in found), strict=True)
        if len(set(map(tuple, indices))) > 1 or not all(_alike(x, sizes[0]) for x in sizes):
            raise RetapeError(
                "The processes hold different gradients, so they cannot share one SR step. Wrap "
                "the model in DistributedDataParallel, or average `.grad` yourself. If they train "
                "separate models, pass process_group=None."
            )
    marks = [mark for entry in found for mark in entry[0]]
    weights, imaginary = torch.tensor(marks, dtype=torch.float64, device=device).view(-1, 2).T
    curved = {index for entry in found for index in entry[1]}
    return Census([len(entry[0]) for entry in found], weights, imaginary.bool(), curved)


def _alike(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6) or not (math.isfinite(a) or math.isfinite(b))


def solve(
    batches: Sequence[Rows],
    vectors: Mapping[int, Tensor],
    dampings: Mapping[int, float],
    census: Census,
    center: bool,
    group: Any,
) -> dict[int, Tensor]:
    """Return `(S + damping)^-1` times the flat, double-precision `vectors`."""
    rank = 0 if group is None else dist.get_rank(group)
    start, total = sum(census.sizes[:rank]), sum(census.sizes)
    own = slice(start, start + census.sizes[rank])
    jacobian = {i: _stacked(batches, i, v) for i, v in vectors.items() if i in census.curved}
    # The Gram matrix, with J D^-1 v as one more row, so that one collective sums both.
    system = torch.zeros(total + 1, total, dtype=torch.float64, device=census.imaginary.device)
    for index, share in jacobian.items():
        system[-1, own] += shares.times(share, vectors[index]).to(system) / dampings[index]
    for damping, share in _bundles(jacobian, dampings, group is not None):
        spread = share if group is None else _all_examples(shares.dense(share), census.sizes, group)
        system[:-1].add_(shares.gram(spread).to(system), alpha=1 / damping)
    if group is not None:
        dist.all_reduce(system, group=group)

    relative = census.weights / census.weights.max()
    roots = (relative / relative[~census.imaginary].sum()).sqrt()[:, None]
    parts = roots * torch.stack([~census.imaginary, census.imaginary], 1) * center
    # Real batches among complex ones have no rows for their imaginary part of zero, so that u is
    # shorter than 1. With this factor, the square of 1 - factor u u^T is still 1 - u u^T.
    factors = 1 / (1 + (1 - parts.square().sum(0)).clamp_min(0).sqrt())

    def centered(rows: Tensor) -> Tensor:
        return rows - (parts * factors) @ (parts.T @ rows)

    matrix = centered(roots * centered(roots * system[:-1]).T)
    matrix.diagonal().add_(1)
    root, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        raise RetapeError(
            "SR's damping is lost in the rounding of its curvature, even in double precision, so "
            "the step is not determined. Raise `damping`, or scale the curvature loss down."
        )
    solution = torch.cholesky_solve(centered(roots * system[-1, :, None]), root)
    weights = (roots * centered(solution))[own, 0]
    explained = {index: shares.weighted_sum(share, weights) for index, share in jacobian.items()}
    if group is not None:
        for work in [dist.all_reduce(t, group=group, async_op=True) for t in explained.values()]:
            work.wait()
    return {i: (vector - explained.get(i, 0)) / dampings[i] for i, vector in vectors.items()}


def _stacked(batches: Sequence[Rows], index: int, vector: Tensor) -> Share:
    found = [
        shares.doubled(batch.gradients[index])
        if index in batch.gradients
        else vector.new_zeros(len(batch.weights), len(vector))
        for batch in batches
    ]
    return shares.stacked(found) if found else vector.new_zeros(0, len(vector))


def _bundles(
    jacobian: Mapping[int, Share], dampings: Mapping[int, float], apart: bool
) -> list[tuple[float, Share]]:
    """Join dense rows of equal damping: one wide product is much quicker than many narrow ones."""
    bundles: list[tuple[float, Share]] = []
    joined: dict[tuple[float, torch.device], list[Tensor]] = {}
    for index, share in jacobian.items():
        if isinstance(share, Tensor) and not apart:
            joined.setdefault((dampings[index], share.device), []).append(share)
        else:
            bundles.append((dampings[index], share))
    return bundles + [(damping, torch.cat(rows, 1)) for (damping, _), rows in joined.items()]


def _all_examples(rows: Tensor, sizes: list[int], group: Any) -> Tensor:
    """Trade all columns of this process's examples for some columns of everyone's."""
    width = math.ceil(rows.shape[1] / len(sizes))
    padded = F.pad(rows, (0, width * len(sizes) - rows.shape[1]))
    sent = padded.unflatten(1, (len(sizes), width)).transpose(0, 1).flatten(0, 1).contiguous()
    received = rows.new_empty(sum(sizes), width)
    dist.all_to_all_single(received, sent, sizes, [len(rows)] * len(sizes), group)
    return received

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
from retape.layers import factored
from retape.layers.factored import ExampleGrads
from retape.optim.distributed import all_reduce, gathered


class Rows(NamedTuple):
    """One batch's per-example gradients, by the index of each parameter that has any."""

    weights: Tensor  # of the examples, on the CPU and in double precision
    imaginary: bool
    gradients: dict[int, ExampleGrads]


class Layout(NamedTuple):
    """The rows of all processes, in the order of their ranks."""

    sizes: list[int]  # for each process
    weights: Tensor  # for each row
    imaginary: Tensor  # for each row
    parameters: set[int]  # those that any row depends on


def gather_layout(
    batches: Sequence[Rows], vectors: Mapping[int, Tensor], group: Any, device: torch.device
) -> Layout:
    """Count the rows, and make sure that all processes are solving for the same `vectors`."""
    rows = [(weight, batch.imaginary) for batch in batches for weight in batch.weights.tolist()]
    parameters = {index for batch in batches for index in batch.gradients}
    sizes = [len(rows)]
    if group is not None:
        norm = sum(float(vector.square().sum()) for vector in vectors.values())
        found = gathered((rows, parameters, tuple(vectors), norm), group, device)
        all_rows, all_parameters, indices, norms = zip(*found, strict=True)
        if len(set(indices)) > 1 or not all(_alike(other, norms[0]) for other in norms):
            raise RetapeError(
                "The processes hold different gradients, so they cannot share one SR step. Wrap "
                "the model in DistributedDataParallel, or average `.grad` yourself. If they train "
                "separate models, pass process_group=None."
            )
        rows = [row for own in all_rows for row in own]
        sizes = [len(own) for own in all_rows]
        parameters = parameters.union(*all_parameters)
    weights, imaginary = torch.tensor(rows, dtype=torch.float64, device=device).view(-1, 2).T
    return Layout(sizes, weights, imaginary.bool(), parameters)


def _alike(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6) or not (math.isfinite(a) or math.isfinite(b))


def solve(
    batches: Sequence[Rows],
    vectors: Mapping[int, Tensor],
    dampings: Mapping[int, float],
    layout: Layout,
    center: bool,
    group: Any,
) -> dict[int, Tensor]:
    """Return `(S + damping)^-1` times the flat, double-precision `vectors`."""
    rank = 0 if group is None else dist.get_rank(group)
    start, total = sum(layout.sizes[:rank]), sum(layout.sizes)
    own = slice(start, start + layout.sizes[rank])
    jacobian = {i: _stacked(batches, i, v) for i, v in vectors.items() if i in layout.parameters}
    # The Gram matrix, with J D^-1 v as one more row, so that one collective sums both.
    system = torch.zeros(total + 1, total, dtype=torch.float64, device=layout.imaginary.device)
    for index, grads in jacobian.items():
        system[-1, own] += factored.dot(grads, vectors[index]).to(system) / dampings[index]
    for damping, grads in _bundles(jacobian, dampings, group is not None):
        if group is not None:
            grads = _all_examples(factored.dense(grads), layout.sizes, group)
        system[:-1].add_(factored.gram(grads).to(system), alpha=1 / damping)
    if group is not None:
        dist.all_reduce(system, group=group)

    relative = layout.weights / layout.weights.max()
    roots = (relative / relative[~layout.imaginary].sum()).sqrt()[:, None]
    parts = roots * torch.stack([~layout.imaginary, layout.imaginary], 1) * center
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
    explained = {index: factored.weighted_sum(grads, weights) for index, grads in jacobian.items()}
    if group is not None:
        all_reduce(explained.values(), group)
    return {i: (vector - explained.get(i, 0)) / dampings[i] for i, vector in vectors.items()}


def _stacked(batches: Sequence[Rows], index: int, vector: Tensor) -> ExampleGrads:
    found = [
        factored.to_double(batch.gradients[index])
        if index in batch.gradients
        else vector.new_zeros(len(batch.weights), len(vector))
        for batch in batches
    ]
    return factored.stacked(found) if found else vector.new_zeros(0, len(vector))


def _bundles(
    jacobian: Mapping[int, ExampleGrads], dampings: Mapping[int, float], distributed: bool
) -> list[tuple[float, ExampleGrads]]:
    """Join dense rows of equal damping: one wide product is much quicker than many narrow ones."""
    bundles: list[tuple[float, ExampleGrads]] = []
    joined: dict[tuple[float, torch.device], list[Tensor]] = {}
    for index, grads in jacobian.items():
        if isinstance(grads, Tensor) and not distributed:
            joined.setdefault((dampings[index], grads.device), []).append(grads)
        else:
            bundles.append((dampings[index], grads))
    return bundles + [(damping, torch.cat(rows, 1)) for (damping, _), rows in joined.items()]


def _all_examples(rows: Tensor, sizes: list[int], group: Any) -> Tensor:
    """Trade all columns of this process's examples for some columns of everyone's."""
    width = math.ceil(rows.shape[1] / len(sizes))
    padded = F.pad(rows, (0, width * len(sizes) - rows.shape[1]))
    sent = padded.unflatten(1, (len(sizes), width)).transpose(0, 1).flatten(0, 1).contiguous()
    received = rows.new_empty(sum(sizes), width)
    dist.all_to_all_single(received, sent, sizes, [len(rows)] * len(sizes), group)
    return received

"""A differentiable layer that solves a batch of quadratic programs.

    minimize  z'Qz / 2 + p'z    subject to  Gz <= h  and, optionally,  Az = b

The solver is a primal-dual interior-point method with Mehrotra's correction. `retape.implicit`
differentiates the optimality (KKT) conditions at its solution, as in OptNet (Amos and Kolter, arXiv
1703.00443). At a vertex, or with duplicate constraints, the multipliers are not unique and those
conditions are singular, but `z` still has a derivative.

    python examples/qp_layer.py
"""

import argparse
import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

import retape

SOLVED, INFEASIBLE, UNFINISHED = "solved", "infeasible", "unfinished"


class Solution(NamedTuple):
    z: Tensor
    lam: Tensor  # the multipliers of Gz <= h
    nu: Tensor  # the multipliers of Az = b


@dataclasses.dataclass
class Report:
    """One entry for each problem of the batch."""

    status: list[str]
    iterations: Tensor
    primal_residual: Tensor
    dual_residual: Tensor
    gap: Tensor


def solve_qp(Q, p, G, h, A=None, b=None, *, tolerance=1e-9, max_iterations=50):
    """Return `(Solution, Report)`. An argument without a batch dimension is shared by the batch.

    Q is positive definite, and A has independent rows. A problem that was not solved has a
    solution of NaN; leave it out of the loss, and it adds nothing to any gradient.
    """
    if (A is None) != (b is None):
        raise ValueError("Pass both A and b, or neither.")
    (solution, solved), report = _solve(*_batched(Q, p, G, h, A, b), tolerance, max_iterations)
    return Solution(*(x.where(solved, torch.nan).to(p.dtype) for x in solution)), report


def optimality(found, Q, p, G, h, A, b):
    """The KKT conditions. A problem that was not solved gets the equation `unknowns = 0`."""
    (z, lam, nu), solved = found
    conditions = (
        _times(Q, z) + p + _times(G.mT, lam) + _times(A.mT, nu),
        torch.minimum(lam, h - _times(G, z)),
        _times(A, z) - b,
    )
    return [r.where(solved, x) for r, x in zip(conditions, (z, lam, nu), strict=True)]


# An interior point comes only as near to a barely active constraint as the square root of its gap.
@retape.implicit(optimality, has_aux=True, batch_dims=1, tolerance=1e-3)
def _solve(Q, p, G, h, A, b, tolerance, max_iterations):
    if torch.linalg.cholesky_ex(Q).info.any():
        raise ValueError("Q must be positive definite.")
    solution, report = _interior_point(Q, p, G, h, A, b, tolerance, max_iterations)
    solved = torch.tensor([status == SOLVED for status in report.status], device=p.device)[:, None]
    return ([x.where(solved, 0) for x in solution], solved), report


def _batched(Q, p, G, h, A, b):
    """Give each argument the batch dimension, in float64, and keep the symmetric part of Q."""
    if A is None:
        A, b = p.new_zeros(0, p.shape[-1]), p.new_zeros(0)
    ranked = [((Q + Q.mT) / 2, 2), (p, 1), (G, 2), (h, 1), (A, 2), (b, 1)]
    (size,) = torch.broadcast_shapes((1,), *(x.shape[:-rank] for x, rank in ranked))
    return [x.double().expand(size, *x.shape[-rank:]) for x, rank in ranked]


def _interior_point(Q, p, G, h, A, b, tolerance, max_iterations):
    sizes = [p.shape[1], h.shape[1], b.shape[1]]
    z, nu = torch.zeros_like(p), torch.zeros_like(b)
    lam, slack = torch.ones_like(h), h.abs() + 1
    dlam, dnu = lam, nu
    infeasible = torch.zeros(len(p), dtype=torch.bool, device=p.device)
    iterations = torch.zeros(len(p), dtype=torch.long, device=p.device)
    for iteration in range(max_iterations + 1):
        force = _times(G.mT, lam) + _times(A.mT, nu)
        dual = _times(Q, z) + p + force
        inequality, equality = _times(G, z) + slack - h, _times(A, z) - b
        residuals = _largest(inequality, equality), _largest(dual), _largest(lam * slack)
        limits = 1 + _largest(h, b), 1 + _largest(p, force), 1
        solved = torch.stack(
            [r <= tolerance * s for r, s in zip(residuals, limits, strict=True)]
        ).all(0)
        for certificate in ((lam, nu), (dlam.relu(), dnu)):
            infeasible |= ~solved & _proves_infeasible(G, h, A, b, *certificate)
        running = ~(solved | infeasible)
        if iteration == max_iterations or not running.any():
            break
        iterations += running

        factors = torch.linalg.lu_factor_ex(_kkt(Q, G, A, slack / lam))[:2]
        target = torch.zeros_like(lam)  # for lam * slack: first predict with 0, then correct
        for _ in range(2):
            right = -torch.cat([dual, inequality - slack + target / lam, equality], dim=1)
            dz, dlam, dnu = torch.linalg.lu_solve(*factors, right[..., None])[..., 0].split(
                sizes, 1
            )
            dslack = (target - slack * dlam) / lam - slack
            length = 1 / _largest((-dlam / lam).relu(), (-dslack / slack).relu())[:, None]
            length = (0.99 * length).clamp(max=1)
            gap = (lam * slack).mean(1, keepdim=True)
            predicted = ((lam + length * dlam) * (slack + length * dslack)).mean(1, keepdim=True)
            target = gap * (predicted / gap) ** 3 - dlam * dslack
        moves = running[:, None] & torch.cat([dz, dlam, dnu], 1).isfinite().all(1, keepdim=True)
        z, lam, nu, slack = (
            (x + length * dx).where(moves, x)
            for x, dx in ((z, dz), (lam, dlam), (nu, dnu), (slack, dslack))
        )

    status = [
        SOLVED if done else INFEASIBLE if impossible else UNFINISHED
        for done, impossible in zip(solved.tolist(), infeasible.tolist(), strict=True)
    ]
    return (z, lam, nu), Report(status, iterations, *residuals)


def _proves_infeasible(G, h, A, b, lam, nu):
    """Farkas's lemma: for lam >= 0, any feasible z has |z| |G'lam + A'nu| >= -(h'lam + b'nu).

    When there is no such z, the multipliers diverge in a direction that makes this bound on |z|
    far larger than the distance of any constraint from the origin.
    """
    rows, limits, weights = torch.cat([G, A], 1), torch.cat([h, b], 1), torch.cat([lam, nu], 1)
    distance = 1 + _largest((limits / rows.norm(dim=2)).nan_to_num(0, 0, 0))
    return -(limits * weights).sum(1) > 1e5 * distance * _largest(_times(rows.mT, weights))


def _kkt(Q, G, A, diagonal):
    rows = torch.cat([G, A], dim=1)
    corner = -torch.nn.functional.pad(diagonal, (0, A.shape[1])).diag_embed()
    return torch.cat([torch.cat([Q, rows.mT], dim=2), torch.cat([rows, corner], dim=2)], dim=1)


def _times(matrix, vector):
    return (matrix @ vector[..., None])[..., 0]


def _largest(*vectors):
    """Return the largest magnitude in each problem's vectors, which may be empty."""
    return torch.nn.functional.pad(torch.cat(vectors, dim=1).abs(), (0, 1)).amax(dim=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    steps = 30 if parser.parse_args().quick else 150
    torch.manual_seed(0)

    # Learn the upper bounds of a capped simplex from points and their projections onto it.
    eye, points = torch.eye(4), torch.randn(32, 4)
    G, A, b = torch.cat([eye, -eye]), torch.ones(1, 4), torch.ones(1)

    def project(caps):
        return solve_qp(eye, -points, G, torch.cat([caps, torch.zeros(4)]), A, b, tolerance=1e-8)

    true_caps, caps = torch.tensor([0.3, 0.4, 0.5, 0.6]), torch.full((4,), 0.8, requires_grad=True)
    target = project(true_caps)[0].z
    optimizer = torch.optim.SGD([caps], lr=0.5)
    for _ in range(steps):
        solution, report = project(caps)
        optimizer.zero_grad()
        (solution.z - target).square().sum(1).mean().backward()
        optimizer.step()
    print(f"true caps    {true_caps}\nlearned caps {caps.detach()}")
    print(f"last solve: {set(report.status)}, in at most {report.iterations.max()} iterations")
    print(f"caps that sum to less than 1: {set(project(torch.full((4,), 0.2))[1].status)}")


if __name__ == "__main__":
    main()

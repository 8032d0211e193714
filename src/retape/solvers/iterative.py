"""Solve batches of linear systems that are known only by their product with a vector.

Vectors are `(problems, unknowns)` tensors, and `product` maps each row by that row's own matrix. A
method only proposes a step; `refine` measures what it leaves, so no method has to be trusted.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from retape._core.errors import UsageError

Product = Callable[[Tensor], Tensor]
Method = Callable[[Product, Tensor], Tensor]

CYCLE = 32  # vectors that GMRES keeps before it restarts
_STRIDE = 4  # fixed-point steps between two looks at the residual
_SLOWEST_RATE = 0.9  # at which they go on: about 100 steps for five digits


def norm(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)  # type: ignore[no-any-return]


def refine(
    product: Product,
    x: Tensor,
    left: Tensor,
    method: Product,
    goal: Tensor,
    rounds: int,
    rate: float,
) -> tuple[Tensor, Tensor]:
    """Improve `x` until its residual, `left`, has a norm below `goal`. Return both.

    It stops early once no residual shrinks by `rate` in a round. Each step's product is subtracted
    from `left`, which can so fall below the rounding noise in the product of `x` itself. Only then
    is the error as small as a direct solve's: what iteration leaves of a residual is the part that
    the inverse magnifies most.
    """
    size = norm(left)
    for _ in range(rounds):
        pending = size > goal
        if not pending.any():
            break
        step = method(left * pending)
        if not isinstance(step, Tensor) or step.shape != left.shape:
            raise UsageError(
                f"linear_solve must return a tensor of the shape of b, {tuple(left.shape)}; it "
                f"returned {getattr(step, 'shape', step)!r}."
            )
        remaining = left - product(step)
        smaller = norm(remaining)
        better = smaller <= size
        if not better.all():
            step = step.where(better, 0)
            remaining = left - product(step)
            smaller = norm(remaining)
        progress = pending & (smaller < rate * size)
        x, left, size = x + step, remaining, smaller
        if not progress.any():
            break
    return x, left


def fixed_point(product: Product, b: Tensor, goal: Tensor) -> Tensor:
    """Fixed-point iteration, for as long as it converges well.

    It suits a matrix near plus or minus the identity, as an equilibrium layer's is. There GMRES
    takes hardly fewer products, and twice the time.
    """
    image = product(b)
    sign = 1 if torch.vdot(b.flatten(), image.flatten()) > 0 else -1
    x, left = b.clone(), b.sub(image, alpha=sign)
    last, steps = float((norm(b) / goal).max()), 0
    while True:
        excess = float((norm(left) / goal).max())
        rate = (excess / last) ** (1 / max(steps, 1))
        if not (excess > 1 and (rate < _SLOWEST_RATE or steps == 0)):
            return sign * (x + left)
        needed = math.ceil(math.log(1 / excess, rate)) if rate < 1 else _STRIDE
        last, steps = excess, min(_STRIDE, needed)
        for _ in range(steps):
            x += left
            left = left.sub(product(left), alpha=sign)


def gmres(product: Product, b: Tensor, goal: Tensor) -> Tensor:
    """One cycle of GMRES (Saad and Schultz, 1986), with Gram-Schmidt done twice.

    The residual is `|b| / |null|`, where `null` is the left null vector of the Hessenberg matrix
    that starts with 1. That takes one product a step, where Givens rotations would take a loop.
    """
    (batch, n), eps = b.shape, torch.finfo(b.dtype).eps
    steps, size = min(n, CYCLE), norm(b)
    goal = torch.maximum(goal, 8 * eps * size)  # below that, a step only fits rounding noise
    basis = b.new_empty(steps + 1, batch, n)
    hessenberg = b.new_zeros(batch, steps + 1, steps)
    null, active = b.new_zeros(batch, steps + 1), size > goal
    null[:, 0] = 1
    basis[0] = b * (1 / size).where(active, 0)
    for k in range(1, steps + 1):
        known = basis[:k].transpose(0, 1)
        w = product(basis[k - 1])[:, None]
        first = w @ known.mT
        w = torch.baddbmm(w, first, known, alpha=-1)
        second = w @ known.mT
        w = torch.baddbmm(w, second, known, alpha=-1)[:, 0]
        column = (first + second)[:, 0]
        # A row that has finished gets a unit column, which leaves its solution as it is.
        length = norm(w).where(active, 1)
        hessenberg[:, :k, k - 1] = column
        hessenberg[:, k, k - 1 : k] = length
        null[:, k : k + 1] = -(null[:, :k] * column).sum(1, keepdim=True) / length
        active = active & (size > goal * norm(null)) & (length > eps * norm(column))
        if not active.any():
            break
        torch.mul(w, (1 / length).where(active, 0), out=basis[k])
    q, r = torch.linalg.qr(hessenberg[:, : k + 1, :k])
    weights = torch.linalg.solve_triangular(r, (size * q[:, 0])[..., None], upper=True)
    return (weights.mT @ basis[:k].transpose(0, 1))[:, 0]  # type: ignore[no-any-return]

"""Judge a solution by its distance from the root, which a step of Newton's method estimates.

The size of the residual cannot measure that distance: it has units of its own, and a badly
conditioned problem has a small residual far from the root. The exception is a residual that is all
rounding noise, as a direct solve would leave. That case needs no linear solve, and comes first.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from retape._core.errors import RetapeError
from retape._torch.custom_function import transforms_active
from retape._torch.edges import base_of
from retape.custom.derivatives import Flat, Tensors
from retape.custom.frame import running
from retape.solvers.iterative import norm
from retape.solvers.jacobian import Jacobian, System, flatten, unflatten
from retape.solvers.linear import Solution, probe
from retape.solvers.roots import traced

_REFINABLE = 1e-3  # a solution with at most this relative error is refined, and others refused
_STEPS = 24  # one or two usually do; a tiny unknown that is far off needs more
_SAMPLES = 4  # evaluations from which the rounding noise is estimated
_ULPS = 8  # units in the last place by which each moves a value: fewer could be rounded away
_EXACT_NOISE = 8  # times the noise: the residual that a direct solve may leave
_ABOVE_NOISE = 32  # times the noise: a residual that is surely more than noise


def refined_root(system: System, point: Tensors, residuals: Tensors) -> Tensors:
    """Return the root in `point`, refined to working precision unless there is a `tolerance`.

    Raise if it is too far off.
    """
    root, parameters = point[: system.count], point[system.count :]
    tolerance, eps = system.settings.tolerance, system.precision.eps
    if tolerance == math.inf or not flatten(residuals).any():
        return root
    if not flatten(residuals).isfinite().all():
        raise _unsolved(system, "the residual there is not finite")
    noise, first = _noise(system, point, residuals), root
    for count in range(_STEPS):
        excess = _in_noise_units(flatten(residuals), flatten(noise))
        # The noise of a single element is a rough estimate, so it gets more slack than the whole.
        if _rms(excess) <= _EXACT_NOISE and excess.max() <= _EXACT_NOISE * _ABOVE_NOISE:
            return root
        jacobian = Jacobian(traced(system), [*root, *parameters])
        if count == 0:  # a kernel may round more coarsely than its dtype says
            coarseness = max(jacobian.roundoff() / (2 * eps), 1)
            noise = [coarseness * x for x in noise]
        step = _Step(system, jacobian, residuals, noise, first)
        if count == 0:
            _refuse(system, step.error_of_solver(), tolerance or _REFINABLE)
        if tolerance is not None and (step.error <= tolerance).all():
            return root
        root = step.taken()
        if step.is_last():
            return root
        residuals = [y.detach() for y in Jacobian(system, [*root, *parameters]).results]
        if count > 1:  # an unknown has come a long way, and its noise has changed with it
            noise = [coarseness * x for x in _noise(system, [*root, *parameters], residuals)]
    _refuse(system, step.error, tolerance or eps)
    return root


class _Step:
    """A step of Newton's method, with a row for each independent problem."""

    def __init__(
        self, system: System, jacobian: Jacobian, residuals: Tensors, noise: Tensors, scale: Tensors
    ) -> None:
        self.system, self.jacobian, self.eps = system, jacobian, system.precision.eps
        found, self.dims = _solve(system, jacobian, residuals)
        self.step = found.x
        self.root = flatten(jacobian.root, self.dims)
        self.noise = flatten(noise, self.dims)
        left = flatten(residuals, self.dims)
        self.excess = _rms(_in_noise_units(left, self.noise))
        self.is_stuck = ~(found.unsolved + found.unreachable < 0.5)
        size = _safe_norm(flatten(scale, self.dims))
        error = (_safe_norm(self.step) / size).nan_to_num(0, math.inf)
        error = error.where(~self.is_stuck, _relative_residual(left, self.noise, found, self.eps))
        self.error = error.where(self.excess > _ABOVE_NOISE, 0)

    def error_of_solver(self) -> Tensor:
        """Return `error`, less the cases in which no solver could be expected to do better."""
        size, like = _safe_norm(self.step), self.jacobian.root
        # Relative to a root at zero, any error is large, so it is not refused. But the root may be
        # small rather than zero, so `error` stays, and the step is taken even under a `tolerance`.
        is_unavoidable = _safe_norm(self.root - self.step) <= _REFINABLE * size
        if (self.error > (self.system.settings.tolerance or _REFINABLE)).any():
            # With a badly conditioned Jacobian, rounding noise alone causes a long step.
            perturbation = unflatten(self.noise * probe(self.noise), like)
            step_of_noise = unflatten(_solve(self.system, self.jacobian, perturbation)[0].x, like)
            is_unavoidable |= size <= _EXACT_NOISE * _safe_norm(flatten(step_of_noise, self.dims))
        return self.error.where(self.is_stuck | ~is_unavoidable, 0)

    def is_last(self) -> bool:
        """Return whether nothing is left to do, even for unknowns too small to show in a norm."""
        is_settled = (self.step.abs() <= self.eps**0.5 * self.root.abs()).all(1, keepdim=True)
        return bool(((self.error == 0) | ((self.error <= self.eps) & is_settled)).all())

    def taken(self) -> Tensors:
        """Return the root after the step."""
        tolerance = self.system.settings.tolerance
        # Within the noise, a step would only put other rounding errors in the place of these.
        is_needed = self.excess > _EXACT_NOISE if tolerance is None else self.error > tolerance
        step = self.step.where(is_needed & ~self.is_stuck, 0)
        moved = self.root - step
        # An unknown that the step cancels, as at a bound, must not end just below zero.
        is_cancelled = (self.root == 0) | (moved.abs() <= _REFINABLE * self.root.abs())
        is_cancelled &= moved.abs() <= _ABOVE_NOISE * self.eps * _safe_norm(step)
        return unflatten(moved.where(~is_cancelled, 0), self.jacobian.root)


def _relative_residual(left: Tensor, noise: Tensor, found: Solution, eps: float) -> Tensor:
    """Return the residual relative to its own terms, as the error where no step helps.

    At a degenerate root, such as a vertex with a constraint to spare, half the digits will do.
    """
    share = (eps * _safe_norm(left) / _safe_norm(noise)).nan_to_num(0, math.inf)
    singular = share.where(share > eps**0.5, 0)
    return singular.where(found.unsolved == 0, math.inf).where(share > _ABOVE_NOISE * eps, 0)


def _in_noise_units(residual: Tensor, noise: Tensor) -> Tensor:
    return (residual.abs() / noise).where(residual != 0, 0)


def _rms(rows: Tensor) -> Tensor:
    return rows.square().mean(1, keepdim=True).sqrt()


def _solve(system: System, jacobian: Jacobian, residuals: Tensors) -> tuple[Solution, int]:
    """Return Newton's step as rows, and the number of dimensions that index them."""
    product = jacobian.pushforward
    if product is None and sum(z.numel() for z in jacobian.root) > 2048:
        product = _by_differences(system, jacobian.point)
    goal = system.precision.eps ** (1 / 2 if jacobian.pushforward else 1 / 3)
    return jacobian.solve(residuals, product, False, goal)


def _by_differences(system: System, point: Tensors) -> Flat:
    """Return a product with the Jacobian, to a few digits, for a large residual that has none."""
    root, parameters = point[: system.count], point[system.count :]
    length = system.precision.eps ** (1 / 3) * (float(_safe_norm(flatten(root))) or 1.0)

    def product(vectors: Tensors) -> Tensors:
        h = length / (float(_safe_norm(flatten(vectors))) or 1.0)
        sides = [[z + s * v for z, v in zip(root, vectors, strict=True)] for s in (h, -h)]
        above, below = (Jacobian(system, [*side, *parameters]).results for side in sides)
        return [(a - b).detach() / (2 * h) for a, b in zip(above, below, strict=True)]

    return product


def _safe_norm(rows: Tensor) -> Tensor:
    """Return the norm of each row, with no square that could overflow or underflow."""
    peak = rows.abs().amax(1, keepdim=True)
    return peak * norm(rows / peak).nan_to_num(1)


def _refuse(system: System, errors: Tensor, limit: float) -> None:
    worst, limit = float(errors.max()), max(limit, 8 * system.precision.eps)
    if worst == math.inf:
        raise _unsolved(system, "the residual there is not zero, and no small step makes it so")
    if worst > limit:
        count = f"{int((errors > limit).sum())} of {len(errors)} problems"
        found = f"it is an estimated {worst:.2g} of its own size from the root, in {count}"
        raise _unsolved(system, found)


def _unsolved(system: System, found: str) -> RetapeError:
    return RetapeError(
        f"{system.settings.name} did not solve its equation: {found}. Its derivatives would be "
        "wrong. Run the solver for longer, and check that the residual is the equation that it "
        "solves. For an inexact gradient, give `implicit` a `tolerance` above that error."
    )


def _noise(system: System, point: Tensors, residuals: Tensors) -> Tensors:
    """Return how much each element of the residual changes with other rounding errors."""
    mode, centre = _RoundingNoise(point[0].device), flatten(residuals)
    total = torch.zeros_like(centre)
    for _ in range(_SAMPLES):
        with torch.enable_grad():
            root = [mode.perturbed(z).requires_grad_() for z in point[: system.count]]
            with mode:
                results = system.residual([*root, *point[system.count :]])
        total += (flatten(results).detach() - centre).abs().nan_to_num(0, 0, 0)
        del results
    return unflatten(total / (_SAMPLES * _ULPS), residuals)


def nudged(tensor: Tensor, shift: Tensor) -> Tensor:
    """Add `shift`, or subtract it where a probability would pass 1, which torch may refuse."""
    ahead = tensor + shift
    return ahead.where((ahead.abs() <= 1) | (tensor.abs() > 1), tensor - shift)


class _RoundingNoise(TorchFunctionMode):
    """Moves each new tensor that depends on the root by a few units in its last place.

    That is stochastic arithmetic. It sees what the sizes of the root and the Jacobian cannot:
    `z.exp() - 1 - a` has the noise of a number near 1, however small `z` is.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.generator = torch.Generator(device).manual_seed(0)
        self.depth = len(running.frames)

    def perturbed(self, tensor: Tensor) -> Tensor:
        draws = torch.rand(tensor.shape, generator=self.generator, device=self.generator.device)
        shift = (2 * draws - 1).to(tensor) * _ULPS * torch.finfo(tensor.dtype).eps
        return nudged(tensor, tensor * shift)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or len(running.frames) > self.depth:
            return result
        is_new = base_of(result) is None and not any(result is argument for argument in args)
        is_plain = result.layout == torch.strided and not transforms_active()
        return self.perturbed(result) if is_new and is_plain and result.requires_grad else result

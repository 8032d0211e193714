"""The Jacobian of a residual with respect to the root, and linear solves with it.

A point is a flat list of tensors: those of the root, and then the parameters.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeError, UsageError
from retape._torch.custom_function import plain, run_engine
from retape.custom.derivatives import Flat, Tensors, gradients, uneven
from retape.solvers import dense, linear
from retape.solvers.iterative import Method, Product, norm


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of one solver."""

    name: str
    tolerance: float | None
    batch_dims: int | None
    method: str | Method
    linear_tolerance: float | None
    # The batch dimensions found for the latest shapes. Each solve checks that they still hold.
    known: dict[tuple[Any, ...], int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class System:
    """A residual of a point, which returns one tensor like each of the root's."""

    settings: Settings
    residual: Flat
    count: int  # of the tensors in the root
    precision: torch.finfo  # in which the residual is computed
    watched: Sequence[
        int
    ]  # the positions in a point whose tensors must not be hidden from autograd
    mapped: int = 0  # leading dimensions that vmap has added


class Jacobian:
    """The Jacobian at one point of plain tensors. One graph serves all its products."""

    def __init__(self, system: System, point: Tensors) -> None:
        self.system = system
        self.point = [x.detach() for x in point]
        self.root = self.point[: system.count]
        with torch.enable_grad():
            self.variables = [z.detach().requires_grad_() for z in self.root]
            self.results = _connected(system.residual([*self.variables, *point[system.count :]]))

    def pullback(self, vectors: Tensors) -> Tensors:
        """Multiply by the transpose."""
        return _backward(self.results, self.variables, vectors)

    @functools.cached_property
    def pushforward(self) -> Flat | None:
        """The product with the Jacobian, or None if the residual has no second backward."""
        with torch.enable_grad(), contextlib.suppress(RuntimeError):
            given = [torch.zeros_like(z).requires_grad_() for z in self.root]
            pulled = _connected(gradients(self.results, self.variables, given, True))
            pushforward = functools.partial(_backward, pulled, given)
            v, w = ([uneven(z, phase) - 1 for z in self.root] for phase in (0, 1))
            if are_adjoint(v, pushforward(v), w, self.pullback(w), self.system.precision.eps):
                return pushforward
        return None

    def roundoff(self) -> float:
        """Measure the relative noise of a product."""

        def product(rows: Tensor) -> Tensor:
            return flatten(self.pullback(unflatten(rows, self.root)))

        x = linear.probe(flatten(self.root))
        image = product(x)
        return float((linear.roundoff(product, x, image) / norm(image)).nan_to_num(0, 0, 0))

    def solve(
        self, b: Tensors, product: Flat | None, transposed: bool, tolerance: float | None
    ) -> tuple[linear.Solution, int]:
        """Return the solution as rows, and the number of dimensions that index them.

        `product` multiplies by the matrix of the system. Without it, only the direct method works.
        """
        system, settings = self.system, self.system.settings
        shape, key = _shared_shape(b), (system.mapped, *[x.shape for x in b])
        attempt = functools.partial(self._solve, b, product, transposed, tolerance)
        if settings.batch_dims is not None:
            dims = system.mapped + settings.batch_dims
            if dims > len(shape):
                raise UsageError(
                    f"{settings.name} has batch_dims={settings.batch_dims}, but the tensors of its "
                    f"solution have only the leading dimensions {shape[system.mapped :]} in common."
                )
            return attempt(dims), dims
        known = settings.known.get(key)
        if known is not None:
            found = attempt(known)
            if not (found.unsolved.any() or found.unreachable.any()):
                return found, known
        dims = self._batch_dims(len(shape))
        settings.known.clear()
        settings.known.update({key: dims} if dims > system.mapped else {})
        return (found if dims == known else attempt(dims)), dims

    def _solve(
        self, b: Tensors, product: Flat | None, transposed: bool, tolerance: float | None, dims: int
    ) -> linear.Solution:
        right = flatten(b, dims)

        def on_rows(fn: Flat) -> Product:
            if len(b) == 1 and (right.shape, right.dtype) == (b[0].shape, b[0].dtype):
                return lambda rows: fn([rows])[0]  # on a small layer, even a reshape shows
            return lambda rows: flatten(fn(unflatten(rows, b)), dims)

        def matrix(jacobian: Jacobian) -> Tensor:
            built = dense.matrix_of(on_rows(jacobian.pullback), right)
            return built if transposed else built.mT

        def rebuild() -> Tensor:
            eps = self.system.precision.eps
            root = [z * (1 + 4 * eps * (uneven(z) - 1)) for z in self.root]
            return matrix(Jacobian(self.system, [*root, *self.point[len(root) :]]))

        method = self.system.settings.method
        built = functools.cache(lambda: matrix(self))
        if product is None:
            method, multiply = "direct", lambda rows: (built() @ rows[..., None])[..., 0]
        else:
            multiply = on_rows(product)
        operator = linear.Operator(multiply, built, rebuild, self.system.precision)
        return linear.solve(operator, right, method, tolerance)

    def _batch_dims(self, most: int) -> int:
        """Return how many leading dimensions index independent problems.

        Scaling each problem by its own factor commutes with the Jacobian only if they do.
        """
        least, eps = self.system.mapped, self.system.precision.eps
        probe = [uneven(z) - 1 for z in self.root]
        image = self.pullback(probe) if most > least else ()
        for dims in range(most, least, -1):
            rows, expected = flatten(probe, dims), flatten(image, dims)
            # Powers of two, which leave the rounding of independent problems as it is.
            factors = (3 * linear.probe(rows.T)[0]).round().exp2()[:, None]
            factors[0] = 1 / 16
            found = flatten(self.pullback(unflatten(rows * factors, probe)), dims) / factors
            if not ((found - expected).abs() > 16 * eps * expected.abs().amax(1, True)).any():
                return dims
        return least


def are_adjoint(v: Tensors, pushed: Tensors, w: Tensors, pulled: Tensors, eps: float) -> bool:
    """Return whether `w . Jv` is `v . J'w`: a backward with no derivative drops terms of `Jv`."""
    pairs = [*zip(w, pushed, strict=True), *[(-a, b) for a, b in zip(v, pulled, strict=True)]]
    products = [(a.conj() * b).detach() for a, b in pairs]
    # Under vmap, `to_dense` warns even of a tensor that is dense already.
    strided = [x if x.layout == torch.strided else x.to_dense() for x in products]
    terms = torch.cat([x.real.flatten() for x in strided])
    return not plain(terms.sum().abs() > eps**0.5 * terms.abs().sum()).any()


def no_second_backward(name: str) -> RetapeError:
    return RetapeError(
        f"Forward mode and higher derivatives of {name} differentiate the backward of its "
        "residual, and part of that has no derivative. Write that part in other operations."
    )


def _connected(results: Tensors) -> Tensors:
    """Give a history to each result that has none, since the engine insists on one."""
    return [y if y.requires_grad else y.clone().requires_grad_() for y in results]


def _backward(results: Tensors, variables: Tensors, vectors: Tensors) -> Tensors:
    found = run_engine(results, vectors, variables)
    return [torch.zeros_like(variables[k]) if x is None else x for k, x in enumerate(found)]


def _shared_shape(tensors: Tensors) -> tuple[int, ...]:
    sizes = list(zip(*[x.shape for x in tensors], strict=False))
    count = next((k for k, size in enumerate(sizes) if len(set(size)) > 1), len(sizes))
    return tuple(tensors[0].shape[:count])


def flatten(tensors: Tensors, batch_dims: int = 0) -> Tensor:
    """Return `tensors` side by side as real rows, in float32 or better."""
    batch = math.prod(tensors[0].shape[:batch_dims])
    reals = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
    rows = [x.reshape(batch, x.numel() // max(batch, 1)) for x in reals]
    joined = rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)
    return joined.to(torch.promote_types(joined.dtype, torch.float32))


def unflatten(rows: Tensor, like: Tensors) -> list[Tensor]:
    """Invert `flatten`."""
    widths = [x.numel() * (1 + x.is_complex()) // max(len(rows), 1) for x in like]
    parts = zip(rows.split(widths, dim=1) if len(like) > 1 else [rows], like, strict=True)
    return [
        (torch.complex(p[:, ::2], p[:, 1::2]) if x.is_complex() else p).reshape(x.shape).to(x.dtype)
        for p, x in parts
    ]

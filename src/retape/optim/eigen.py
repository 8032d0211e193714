"""Kronecker blocks in the eigenbasis of their factors, where any function of them is cheap.

A block's eigenvalues are the products of its factors'. The eigenvalue correction (EKFAC; George et
al., arXiv 1806.03884) replaces them by the second moments of the per-example gradients in that
basis, which are the best diagonal there is for it.

A spectrum is a dict. "moments" is (groups, outputs, inputs with the bias). "input" and "output"
hold eigenvectors as columns, and are absent where a factor is diagonal.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from retape.layers import shares
from retape.layers.shares import Outer
from retape.optim.form import NONE, Form, as_matrix, from_matrix
from retape.optim.gram import diagonal

Spectrum = Mapping[str, Tensor]


def decompose(factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the spectrum of the Kronecker product of `factors`."""
    spectrum, values = {}, dict(factors)
    for name, factor in factors.items():
        if factor.dim() == 3:
            values[name], spectrum[name] = _eigh(factor)
    return spectrum | {"moments": values["output"][:, :, None] * values["input"][:, None, :]}


def _eigh(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Keep each feature that was always zero on its own axis, so that nothing leaks into it."""
    wide = factor.to(torch.float64, copy=True)
    sizes = diagonal(wide)
    dead, largest = sizes == 0, sizes.amax(1, keepdim=True)
    apart = torch.linspace(-2, -1, wide.shape[1]).to(wide) * largest.where(largest > 0, 1)
    sizes.copy_(apart.where(dead, sizes))
    values, vectors = torch.linalg.eigh(wide)
    vectors = vectors.round().where(dead[:, :, None], vectors)
    return values.clamp_min(0).to(factor.dtype), vectors.to(factor.dtype).contiguous()


def rebased(old: Spectrum, factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the diagonal of the block `old` in the eigenbasis of newer `factors`."""
    new = decompose(factors)
    moments = old["moments"].to(new["moments"])
    if "output" in new:
        moments = (new["output"].mT @ old["output"].to(moments)).square() @ moments
    if "input" in new:
        moments = moments @ (old["input"].to(moments).mT @ new["input"]).square()
    return new | {"moments": moments}


def apply(
    form: Form, spectrum: Spectrum, values: Tensor, vectors: Sequence[Tensor]
) -> list[Tensor]:
    """Multiply `vectors` by the matrix with the spectrum's eigenvectors and these `values`."""
    values = values.to(vectors[0].device)
    matrix = as_matrix(form, vectors, values.dtype)
    a, g = (spectrum[k].to(values) if k in spectrum else None for k in ("input", "output"))
    matrix = matrix if g is None else g.mT @ matrix
    matrix = matrix * values if a is None else ((matrix @ a) * values) @ a.mT
    return from_matrix(form, matrix if g is None else g @ matrix, vectors)


def moment_sums(form: Form, parts: Sequence[Tensor | Outer], spectrum: Spectrum) -> Tensor:
    """Sum the squares, in the spectrum's basis, of the gradients that `parts` add up to."""
    total = shares.sum_of_squares(shares.combined([_rotated(form, p, spectrum) for p in parts]))
    groups, outputs, inputs = spectrum["moments"].shape
    if form.transposed:
        return total.view(groups, inputs, outputs).mT.contiguous()
    return total.view(groups, outputs, inputs)


def _rotated(form: Form, part: Tensor | Outer, spectrum: Spectrum) -> Outer:
    if isinstance(part, Tensor):  # a bias alone is a matrix with no inputs
        part = Outer(part[:, None, None], part[:, None, None, :0], part.shape[1])
    inputs_first = form.transposed != part.flipped
    names = ("input", "output") if inputs_first else ("output", "input")
    sides = []
    for side, name in zip(part[:2], names, strict=True):
        if name == "input" and form.bias != NONE:
            side = F.pad(side, (0, 1), value=1)
        if name in spectrum:
            basis = spectrum[name].to(part.right)
            side = side @ basis if side.is_floating_point() else basis[0][side]
        sides.append(side)
    return Outer(sides[0], sides[1], spectrum["moments"].shape[1 + inputs_first], part.flipped)

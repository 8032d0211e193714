"""The sums that one batch contributes to each curvature block.

An example's gradient of a matrix is the sum of `g a^T` over the positions that share it. K-FAC
(Martens and Grosse, arXiv 1503.05671) replaces the second moment of that by `G (x) A`. With R
positions and B examples, the two ways to share weights of Eschenhagen et al. (arXiv 2311.00636) are

    expand:  A = sum(a a^T) / (B R)                  G = sum(g g^T) / B
    reduce:  A = sum(mean_r(a) mean_r(a)^T) / B      G = sum(sum_r(g) sum_r(g)^T) / B

Only the positions that the loss reaches count toward A and R, so padding changes neither factor. An
example's terms are multiplied by its weight, and the counts are sums of weights. Further calls of a
layer, and layers tied to it, count as further positions. Everything here adds up over batches and
processes; the divisions come later.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from retape.layers import factored
from retape.layers.factored import Outer, row_norms
from retape.layers.pieces import Affine, ColumnLookup, Lookup, Routed, ScaleShift
from retape.layers.uses import Use, part_of, uses_by_parameter
from retape.optim.form import NONE, Form, Spectrum, Sums, diagonal_form
from retape.optim.gram import gram, pack, weighted_gram

_CHUNK_ELEMENTS = 1 << 22  # bounds the copies of a convolution's patches
_ROUNDINGS = 100  # a gradient within this many units in the last place of another is taken as zero


def block_sums(
    uses: Sequence[Use],
    weights: Tensor,
    index: Mapping[Tensor, int],
    options: Sequence[Mapping[str, Any]],
    spectra: Mapping[Form, Spectrum],
) -> dict[Form, Sums]:
    """Return the sums of every block. The gradients in `uses` carry the roots of `weights`.

    A block in `spectra` also gets the sum that corrects its eigenvalues.
    """
    by_parameter = uses_by_parameter(uses)
    blocks: dict[Form, Sums] = {}
    joined: set[int] = set()
    # Weights first, so that a bias can join its weight's block.
    for p in sorted(by_parameter, key=lambda p: by_parameter[p][0].piece.weight is not p):
        own, place = by_parameter[p], index[p]
        if place in joined:
            continue
        if isinstance(own[0].piece, ScaleShift | Routed):
            form = diagonal_form(place)
            squares = (
                factored.sum_of_squares(factored.combined(parts)) for parts in _pools(own, p)
            )
            sums = Sums({"diagonal": _total(squares).view(p.shape)}, {}, "")
        else:
            form = _form(p, by_parameter, index, options[place])
            sums = _kronecker_sums(form, own, weights)
            if form in spectra:
                moments = (_moment_sums(form, parts, spectra[form]) for parts in _pools(own, p))
                sums.tensors["moments"] = _total(moments)
        sums.counts["examples"] = float(weights.sum())
        if any(use.fit == "shared" for use in own):
            sums.note = "rows are not examples: estimated with random signs"
        elif any(use.fit == "close" for use in own):
            sums.note = "examples interact: each row counted as its example's"
        blocks[form] = sums
        joined.add(form.bias)
    return blocks


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def _pools(uses: list[Use], parameter: Tensor) -> Iterator[list[Tensor | Outer]]:
    """Yield the parts of the examples' gradients, and then those of the shared rows.

    Shared rows carry random signs, so the square of their summed gradient is unbiased.
    """
    for shared in sorted({use.fit == "shared" for use in uses}):
        yield [part_of(use, parameter) for use in uses if (use.fit == "shared") == shared]


def _is_transposed(use: Use) -> bool:
    """Whether the weight is stored as (inputs, outputs)."""
    piece = use.piece
    return piece.transposed if isinstance(piece, Affine) else not isinstance(piece, ColumnLookup)


def _form(
    p: Tensor,
    uses: Mapping[Tensor, list[Use]],
    index: Mapping[Tensor, int],
    options: Mapping[str, Any],
) -> Form:
    own, limit = uses[p], int(options["max_factor_size"])
    piece, located = own[0].piece, all(use.fit != "shared" for use in own)
    if piece.weight is p:
        sides = {_is_transposed(use) for use in own}
        groups, bias = (piece.groups, piece.bias) if isinstance(piece, Affine) else (1, None)
        members = index[p], NONE
        if bias is not None and len(sides) == 1 and uses[bias] == own:
            members = index[p], index[bias]
        outputs = p.shape[-1 if sides == {True} else 0]
        inputs, sharing = p.numel() // max(outputs, 1), options["sharing"]
    else:  # for a bias alone, "reduce" is the exact block
        sides, groups, members = {False}, 1, (NONE, index[p])
        outputs, inputs, sharing = p.numel(), 0, "reduce"
    reduce = located and sharing == "reduce"
    one_hot = not reduce and all(isinstance(use.piece, Lookup) for use in own)
    return Form(
        "kronecker",
        *members,
        sharing="reduce" if reduce else "expand",
        groups=groups,
        transposed=sides == {True},
        inputs=inputs,
        outputs=outputs // groups,
        dense_input=inputs <= limit and not one_hot,
        dense_output=outputs // groups <= limit,
        two_sided=len(sides) == 2,
    )


def _kronecker_sums(form: Form, uses: list[Use], weights: Tensor) -> Sums:
    sums = Sums({}, {}, "")
    if form.weight == NONE:
        uses = [replace(use, input=use.grad[..., :0]) for use in uses]
    for prefix, side in form.sides():
        pool = [u for u in uses if _is_transposed(u) == bool(prefix)] if form.two_sided else uses
        terms = [_reduced(pool, side)] if form.sharing == "reduce" else map(_expanded, pool)
        a = g = pool[0].grad.new_zeros(())
        rows = 0.0
        for x, grad, reached in terms:
            own = weights if len(reached) == len(weights) else weights.mean()  # for shared rows
            counts = reached * own.to(grad).view(-1, *[1] * (reached.dim() - 1))
            a = _input_gram(x, counts, side).add_(a)
            g = gram(grad, reached.dim(), side.groups, side.dense_output).add_(g)
            rows += float(counts.sum())
        sums.tensors[prefix + "input"], sums.tensors[prefix + "output"] = a, g
        sums.counts[prefix + "rows"] = rows
    return sums


def _input_gram(x: Tensor, weights: Tensor, form: Form) -> Tensor:
    if x.is_floating_point():
        return weighted_gram(x, weights, form.groups, form.dense_input, form.bias != NONE)
    counts = _occurrences(x[None], weights[None], form)
    return pack(counts.diag_embed()) if form.dense_input else counts


def _occurrences(indices: Tensor, weights: Tensor, form: Form) -> Tensor:
    """Sum the weighted one-hot vectors of `indices`, over all dimensions but the first."""
    counts = weights.new_zeros(len(indices), form.inputs)
    return counts.scatter_add_(1, indices.flatten(1), weights.flatten(1))


def _expanded(use: Use) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's input and gradient, and whether the loss reaches it.

    A gradient that is zero in theory, like the first query's in causal attention, may come out as
    rounding. So a row must exceed the rounding of its example's largest row. An example's only row
    is compared with the largest of the batch.
    """
    sizes = row_norms(use.grad)
    if sizes.dim() == 1 or not sizes.numel():
        return use.input, use.grad, sizes > 0
    dims = tuple(range(1, sizes.dim()))
    largest = sizes.amax(dims, True).where((sizes > 0).sum(dims, True) > 1, sizes.max())
    return use.input, use.grad, sizes > _ROUNDINGS * torch.finfo(sizes.dtype).eps * largest


def _reduced(uses: list[Use], form: Form) -> tuple[Tensor, Tensor, Tensor]:
    """Return each example's mean input and summed gradient, and whether the loss reaches it."""
    inputs, grads, counts = [], [], []
    for use in uses:
        x, grad, reached = (tensor[:, None] for tensor in _expanded(use))
        dims = tuple(range(1, reached.dim()))
        grads.append(grad.sum(dims))
        counts.append(reached.sum(dims))
        if isinstance(use.piece, Lookup):
            inputs.append(_occurrences(x, reached.to(grad), form))
            continue
        reached = reached.view(*reached.shape, *[1] * (x.dim() - reached.dim()))
        step = max(1, _CHUNK_ELEMENTS // max(x[0].numel(), 1))
        chunks = zip(x.split(step), reached.split(step), strict=True)
        total = torch.cat([some.where(mask, 0).sum(dims) for some, mask in chunks])
        inputs.append(total.reshape(len(x), -1))
    positions = _total(counts)
    return _total(inputs) / positions.clamp_min(1)[:, None], _total(grads), positions > 0


def _moment_sums(form: Form, parts: Sequence[Tensor | Outer], spectrum: Spectrum) -> Tensor:
    """Sum the squares, in the spectrum's basis, of the gradients that `parts` add up to."""
    total = factored.sum_of_squares(factored.combined([_rotated(form, p, spectrum) for p in parts]))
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

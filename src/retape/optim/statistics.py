"""The sums that one batch contributes to each curvature block.

An example's gradient of a matrix is the sum of `g a^T` over the positions that share it. K-FAC
(Martens and Grosse, arXiv 1503.05671) replaces the second moment of that by `G (x) A`. With R
positions and B examples, the two ways to share weights of Eschenhagen et al. (arXiv 2311.00636) are

    expand:  A = sum(a a^T) / (B R)                  G = sum(g g^T) / B
    reduce:  A = sum(mean_r(a) mean_r(a)^T) / B      G = sum(sum_r(g) sum_r(g)^T) / B

Further calls of a layer, and layers tied to it, count as further positions. Everything here adds
up over batches and processes; the divisions come later.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape.layers.pieces import Affine, Lookup, ScaleShift, parameters_of
from retape.layers.uses import Use, by_example, example_gradients
from retape.optim.eigen import Spectrum, moment_sums
from retape.optim.form import NONE, Form
from retape.optim.gram import gram, pack, packed_diagonal


class NonFiniteError(RetapeError):
    """A batch's curvature or gradient holds NaN or infinity. The optimizer is unchanged.

    Examples:
        >>> layer = nn.Linear(3, 1)
        >>> opt = retape.optim.KFAC(layer)
        >>> with retape.capture_layers(layer) as layers:
        ...     losses = layer(torch.full((8, 3), torch.nan))[:, 0]
        >>> try:
        ...     opt.backward(layers, losses)
        ... except retape.optim.NonFiniteError:
        ...     opt.zero_grad()  # and go on with the next batch
    """


@dataclass
class Sums:
    """Unnormalized factors, the counts to divide them by, and a remark for the summary."""

    tensors: dict[str, Tensor]
    counts: dict[str, int]
    note: str = ""

    def absorb(self, earlier: "Sums") -> None:
        """Add `earlier` to these sums, in place."""
        for name, tensor in earlier.tensors.items():
            self.tensors[name].add_(tensor.to(self.tensors[name].device))
        for name, count in earlier.counts.items():
            self.counts[name] += count


def magnitude(form: Form, sums: Sums) -> Tensor:
    """Return a scalar that is finite only if all of `sums` is."""
    if form.kind == "diagonal":
        return sums.tensors["diagonal"].sum()
    parts = []
    for prefix, side in form.sides():
        a, g = sums.tensors[prefix + "input"], sums.tensors[prefix + "output"]
        parts += packed_diagonal(a, side.inputs) if side.dense_input else [a]
        parts += packed_diagonal(g, side.outputs) if side.dense_output else [g]
    total = torch.cat(parts, 1).sum()
    return total + sums.tensors["moments"].sum() if "moments" in sums.tensors else total


def block_sums(
    uses: Sequence[Use],
    batch: int,
    index: Mapping[int, int],
    options: Callable[[int], Mapping[str, Any]],
    spectra: Mapping[Form, Spectrum],
    scale: float,
) -> dict[Form, Sums]:
    """Return the sums of every block. The gradients in `uses` are `scale` times too large.

    A block in `spectra` also gets the sum that corrects its eigenvalues.
    """
    by_parameter: dict[int, list[Use]] = defaultdict(list)
    for use in uses:
        for parameter in parameters_of(use.piece):
            by_parameter[id(parameter)].append(use)

    blocks: dict[Form, Sums] = {}
    joined: set[int] = set()
    # Weights first, so that a bias can join its weight's block.
    for key in sorted(by_parameter, key=lambda k: id(by_parameter[k][0].piece.weight) != k):
        own = by_parameter[key]
        if index[key] in joined:
            continue
        if isinstance(own[0].piece, ScaleShift):
            form = Form("diagonal", index[key])
            sums = Sums({"diagonal": _squares(own, key, batch) / scale**2}, {})
        else:
            form = _form(key, by_parameter, index, options(index[key]))
            sums = _kronecker_sums(form, own, batch, scale)
            if form in spectra:
                parameter = next(p for p in parameters_of(own[0].piece) if id(p) == key)
                true = [replace(use, grad=use.grad / scale) for use in own] if scale != 1 else own
                sums.tensors["moments"] = moment_sums(form, true, parameter, spectra[form], batch)
        sums.counts["examples"] = batch
        if any(use.layout is None for use in own):
            sums.note = "rows are not examples: estimated with random signs"
        elif not all(use.layout and use.layout.exact for use in own):
            sums.note = "examples interact: each row counted as its example's"
        blocks[form] = sums
        joined.add(form.bias)
    return blocks


def _is_transposed(use: Use) -> bool:
    return use.piece.transposed if isinstance(use.piece, Affine) else True


def _form(
    key: int, uses: Mapping[int, list[Use]], index: Mapping[int, int], options: Mapping[str, Any]
) -> Form:
    own, limit = uses[key], int(options["max_factor_size"])
    piece, located = own[0].piece, all(use.layout is not None for use in own)
    if (weight := piece.weight) is None or id(weight) != key:
        # For a bias alone, "reduce" is the exact block.
        sharing, outputs = "reduce" if located else "expand", own[0].grad.shape[-1]
        form = Form("kronecker", NONE, index[key], sharing, outputs=outputs)
        return form._replace(dense_input=True, dense_output=outputs <= limit)

    sides = {_is_transposed(use) for use in own}
    transposed, groups = sides == {True}, piece.groups if isinstance(piece, Affine) else 1
    bias = piece.bias if isinstance(piece, Affine) else None
    joint = bias is not None and len(sides) == 1 and uses[id(bias)] == own
    outputs = weight.shape[-1 if transposed else 0]
    inputs = weight.numel() // max(outputs, 1)
    sharing = options["sharing"] if located else "expand"
    one_hot = sharing == "expand" and all(isinstance(use.piece, Lookup) for use in own)
    return Form(
        kind="kronecker",
        weight=index[key],
        bias=index[id(bias)] if joint else NONE,
        sharing=sharing,
        groups=groups,
        transposed=transposed,
        inputs=inputs,
        outputs=outputs // groups,
        dense_input=inputs <= limit and not one_hot,
        dense_output=outputs // groups <= limit,
        two_sided=len(sides) == 2,
    )


def _kronecker_sums(form: Form, uses: list[Use], batch: int, scale: float) -> Sums:
    sums = Sums({}, {})
    for prefix, side in form.sides():
        pool = [u for u in uses if _is_transposed(u) == bool(prefix)] if form.two_sided else uses
        if form.sharing == "reduce":
            x, grad = _reduced(pool, batch, form.weight != NONE)
            pool = [Use(Affine(None), x, grad, None)]
        a = g = None
        rows = 0
        for use in pool:
            a = _input_gram(use, side, a)
            rank = use.grad.dim() - 1
            g = gram(use.grad, rank, side.groups, side.dense_output, weight=scale**-2, total=g)
            rows += math.prod(use.rows)
        assert a is not None and g is not None
        sums.tensors[prefix + "input"], sums.tensors[prefix + "output"] = a, g
        sums.counts[prefix + "rows"] = rows
    return sums


def _input_gram(use: Use, form: Form, total: Tensor | None) -> Tensor:
    if isinstance(use.piece, Lookup):
        counts = _occurrences(use.piece, use.input.reshape(1, -1), use.grad)
        counts = pack(counts.diag_embed()) if form.dense_input else counts
        return counts if total is None else total.add_(counts)
    x = use.input if form.weight != NONE else use.grad[..., :0]
    return gram(x, use.grad.dim() - 1, form.groups, form.dense_input, form.bias != NONE, 1.0, total)


def _occurrences(piece: Lookup, indices: Tensor, like: Tensor) -> Tensor:
    """Sum the one-hot vectors of each row of `indices`."""
    assert piece.weight is not None
    counts = like.new_zeros(len(indices), len(piece.weight))
    counts.scatter_add_(1, indices, like.new_ones(indices.shape))
    if piece.padding_idx is not None:
        counts[:, piece.padding_idx] = 0  # or other entries' gradients would leak into it
    return counts


def _reduced(uses: list[Use], batch: int, with_input: bool) -> tuple[Tensor, Tensor]:
    """Return each example's mean input and summed gradient over all positions."""
    inputs, grads, positions = [], [], 0
    for use in uses:
        assert use.layout is not None
        dims = tuple(range(1, len(use.rows) + 1))
        grads.append(by_example(use.grad, use.layout, batch).sum(dims))
        x = by_example(use.input, use.layout, batch)
        if not with_input:
            inputs.append(use.grad.new_zeros(batch, 0))
        elif isinstance(use.piece, Lookup):
            inputs.append(_occurrences(use.piece, x.flatten(1), use.grad))
        else:
            inputs.append(x.sum(dims).reshape(batch, -1))
        positions += math.prod(use.rows) // batch
    return sum(inputs[1:], inputs[0]) / max(positions, 1), sum(grads[1:], grads[0])


def _squares(uses: list[Use], key: int, batch: int) -> Tensor:
    """Sum the squared per-example gradients of an elementwise parameter."""
    totals: dict[bool, Tensor] = {}
    for use in uses:
        located = use.layout is not None
        for parameter in parameters_of(use.piece):
            if id(parameter) == key:
                share = example_gradients(use, parameter, batch if located else 1)
                totals[located] = totals.get(located, 0) + share
    return torch.cat(list(totals.values())).square().sum(0)

"""Find out, rather than assume, which rows of a layer belong to which example.

Shapes cannot tell: a layer may see (time, batch, features), flattened tokens, or positions that
all examples share, and two of those sizes may be equal. But if the losses are weighted, the
gradient in a row that serves only example i is scaled by weight i. The same backward pass checks
the layer rules against autograd.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from retape._core.errors import RetapeError
from retape._torch.module_calls import has_gradient_hooks
from retape.layers.pieces import Lookup, ScaleShift, parameters_of
from retape.layers.record import Gradients, Record, pull_back
from retape.layers.uses import WHOLE, Binding, Layout, Use, by_example, example_gradients, make_use

# Rows are taken to be examples if that explains all but this share of the weighted gradient.
# Rows that all examples share score 1 or more.
_MOSTLY = 0.5


def probe_weights(per_example: Tensor) -> Tensor:
    """Return fixed, irregular weights. The global generator is not touched."""
    generator = torch.Generator().manual_seed(0)
    sizes = 0.5 + torch.rand(len(per_example), generator=generator, device="cpu")
    signs = 1 - 2 * (torch.randperm(len(per_example), generator=generator, device="cpu") % 2)
    return (sizes * signs).to(per_example)


def rounding(per_example: Tensor, records: Iterable[Record]) -> float:
    """Return the relative error that the least precise part of the pass can explain."""
    dtypes = {per_example.dtype}
    for record in records:
        dtypes.update(record.autocast.values(), (out.dtype for out in record.differentiable))
    bits = min(torch.finfo(dtype).bits for dtype in dtypes)
    return 1e-9 if bits >= 64 else 1e-4 if bits >= 32 else 3e-2


def probe(
    per_example: Tensor, bindings: Sequence[Binding], plain: Gradients, scale: float, noise: float
) -> dict[str, Layout | None]:
    """Return each binding's layout by key, leaving out those with no gradient to judge by.

    `plain` holds the gradients of `scale * per_example.sum()`.
    """
    weights = probe_weights(per_example)
    parameters = {id(p): p for binding in bindings for p in parameters_of(binding.piece)}
    records = [binding.record for binding in bindings]
    weighted = pull_back(per_example, weights * scale, records, list(parameters.values()))
    layouts = {}
    totals: dict[int, Tensor] = {}
    sizes = dict.fromkeys(parameters, 0.0)
    for binding in bindings:
        use, reference = make_use(binding, weighted), make_use(binding, plain).grad
        size = max(_norm(use.grad), _norm(reference))
        if 0 < size < math.inf and math.isfinite(_norm(reference)):
            layouts[binding.key] = _locate(use.grad, reference, weights, size, noise)
        for parameter, share in example_gradients(use, WHOLE, 1):
            totals[id(parameter)] = totals.get(id(parameter), 0) + share[0]
            sizes[id(parameter)] += _uncancelled_size(use, parameter)
    for binding in bindings:
        for parameter in parameters_of(binding.piece):
            total, key = totals[id(parameter)], id(parameter)
            error = _norm(total - weighted.get(key, 0))
            # Loose enough for TF32, which no dtype gives away.
            limit = max(3 * noise, 1e-2) * max(sizes[key], _norm(total))
            if limit < error < math.inf and not has_gradient_hooks(parameter):
                raise RetapeError(
                    f"The layer rule for {binding.record.name!r} disagrees with autograd about "
                    f"the gradient of its parameter of shape {tuple(parameter.shape)}, so the "
                    "rule does not describe what the layer computes. Correct it, or register one "
                    "that returns [] to get the general fallback."
                )
    return layouts


def _locate(
    weighted: Tensor, plain: Tensor, weights: Tensor, size: float, noise: float
) -> Layout | None:
    batch = len(weights)
    best, lowest = None, _MOSTLY
    for dim, length in enumerate(plain.shape[:-1]):
        for fastest in () if length % batch else (False,) if length == batch else (False, True):
            layout = Layout(dim, fastest, False)
            actual, expected = (by_example(g, layout, batch) for g in (weighted, plain))
            factors = weights.to(plain).view(-1, *[1] * (expected.dim() - 1))
            error = _norm(actual - factors * expected) / size
            if error < lowest:
                best, lowest = layout._replace(exact=error <= noise), error
    return best


def _uncancelled_size(use: Use, parameter: Tensor) -> float:
    """The scale of rounding errors: a true gradient may be zero, like a bias's before BatchNorm."""
    size = _norm(use.grad)
    if parameter is use.piece.weight and not isinstance(use.piece, Lookup):
        terms = use.input.numel() if isinstance(use.piece, ScaleShift) else math.prod(use.rows)
        size *= _norm(use.input) / math.sqrt(max(terms, 1))
    return size


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))

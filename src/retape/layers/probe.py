"""Find out, rather than assume, which rows of a layer belong to which example.

Shapes cannot tell: a layer may see (time, batch, features), flattened tokens, or positions that
all examples share, and two of those sizes may be equal. But if the losses are weighted, the
gradient in a row that serves only example i is scaled by weight i. The same backward pass checks
the layer rules against autograd. That doubles its cost, so this package's own rules are checked
only until they have agreed once about a parameter, unless something overrides the layer or a hook
has been added. With nothing to check, and a proof from `independence`, the pass is not needed.

A small share of a layer's gradient can be a large share of one example's. Under BatchNorm, each row
gets a trace of every other example's loss, far below the rounding of half precision, and the traces
add up over the rows. So one example has a weight of zero, which no rounding can blur: if anything
arrives in its rows, the examples interact.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from retape._core.errors import RetapeError
from retape._torch.module_calls import has_gradient_hooks, has_node_hooks
from retape.layers.independence import as_layout, prove
from retape.layers.pieces import Lookup, ScaleShift, parameters_of
from retape.layers.record import Gradients, Record, pull_back
from retape.layers.recorder import Recorder
from retape.layers.uses import Binding, Layout, Use, by_example, example_gradients, make_use

# Rows are taken to be examples if that explains all but this share of the weighted gradient.
# Rows that all examples share score 1 or more.
_MOSTLY = 0.5
# A single row that is off by this share is not its example's, however well all the others fit.
_STRAY = 0.25

_agreed = WeakTensorKeyDictionary()  # parameters whose built-in rules have passed the check


class Finding(NamedTuple):
    """What the probe learned about one binding."""

    binding: Binding
    use: Use  # in the unweighted pass, with its layout
    judged: bool  # False if there was no finite gradient to judge by
    hooked: bool  # a hook on the layer's node may change what reaches the parameters


def probe_weights(per_example: Tensor) -> Tensor:
    """Return fixed, irregular weights, with opposite signs for neighbours.

    The global generator is not touched.
    """
    generator = torch.Generator().manual_seed(0)
    sizes = 0.5 + torch.rand(len(per_example), generator=generator, device="cpu")
    signs = 1 - 2 * (torch.arange(len(per_example), device="cpu") % 2)
    return (sizes * signs).to(per_example)


def rounding(per_example: Tensor, records: Iterable[Record]) -> float:
    """Return the relative error that the least precise part of the pass can explain."""
    dtypes = {per_example.dtype}
    for record in records:
        dtypes.update(record.autocast.values(), (out.dtype for out in record.differentiable))
    return tolerance(dtypes)


def tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """Return the relative error that a backward pass in the least precise of `dtypes` can have."""
    bits = min(torch.finfo(dtype).bits for dtype in dtypes)
    return 1e-9 if bits >= 64 else 1e-4 if bits >= 32 else 3e-2


def probe(
    recorder: Recorder,
    per_example: Tensor,
    bindings: Sequence[Binding],
    plain: Gradients,
    scale: float,
    noise: float,
    spares: Mapping[str, Sequence[Binding]] | None = None,
) -> list[Finding]:
    """Locate the batch in each binding, or else in its `spares`, which describe the same use.

    `plain` holds the gradients of `scale * per_example.sum()`.
    """
    spares, hooks = spares or {}, recorder.may_have_hooks()
    everything = [binding for group in (bindings, *spares.values()) for binding in group]
    doubted = {
        id(p): p
        for binding in everything
        for p in parameters_of(binding.piece)
        if (hooks or not binding.record.stock or p not in _agreed) and not has_gradient_hooks(p)
    }
    if not hooks and not doubted and (proven := _by_proof(per_example, bindings, plain, spares)):
        return proven
    weights = probe_weights(per_example)
    if (batch := len(weights)) > 1:
        weights[batch // 2] = 0
        weights *= batch / (batch - 1)  # keeps the score of shared rows
    records = [binding.record for binding in everything]
    weighted = pull_back(per_example, weights * scale, records, list(doubted.values()))

    def examine(binding: Binding) -> tuple[Finding, Use]:
        use, reference = make_use(binding, weighted), make_use(binding, plain)
        sizes = _norm(use.grad), _norm(reference.grad)
        if judged := 0 < sum(sizes) < math.inf:
            layout = _locate(use.grad, reference.grad, weights, max(sizes), noise)
            reference = dataclasses.replace(reference, layout=layout)
        hooked = hooks and any(has_node_hooks(o.key[0]) for o in binding.record.differentiable)
        return Finding(binding, reference, judged, hooked), use

    findings = []
    checks: dict[int, list[tuple[Finding, Use]]] = defaultdict(list)
    for binding in bindings:
        first, _ = examined = examine(binding)
        failed = first.judged and not (first.use.layout and first.use.layout.exact)
        others = spares.get(binding.key, ()) if failed and not first.hooked else ()
        for finding, use in [examine(spare) for spare in others] or [examined]:
            findings.append(finding)
            for key in doubted.keys() & map(id, parameters_of(binding.piece)):
                checks[key].append((finding, use))
    for key, uses in checks.items():
        if not any(finding.hooked for finding, _ in uses):
            _check_rule(doubted[key], uses, weighted.get(key, 0), noise)
    return findings


def proven_layouts(per_example: Tensor) -> Callable[[Binding], Layout | None]:
    """Return a function that gives a binding's layout, if the graph's operations prove one."""
    places, batch = prove(per_example), len(per_example)

    def layout(binding: Binding) -> Layout | None:
        output = binding.record.differentiable[0]
        return as_layout(places.get(output.key), output.shape, binding.record.row_dims, batch)

    return layout


def _by_proof(
    per_example: Tensor,
    bindings: Sequence[Binding],
    plain: Gradients,
    spares: Mapping[str, Sequence[Binding]],
) -> list[Finding] | None:
    layout = proven_layouts(per_example)
    chosen = [b for own in bindings for b in (not layout(own) and spares.get(own.key)) or [own]]
    if len(per_example) == 1 or not all(map(layout, chosen)):
        return None
    return [Finding(b, make_use(b, plain, layout(b)), True, False) for b in chosen]


def _check_rule(
    parameter: Tensor, uses: list[tuple[Finding, Use]], expected: Tensor | float, noise: float
) -> None:
    parts = [example_gradients(use, parameter, 1)[0] for _, use in uses]
    total = sum(parts[1:], parts[0])
    size = max(sum(_uncancelled_size(use, parameter) for _, use in uses), _norm(total))
    error, record = _norm(total - expected), uses[0][0].binding.record
    limit = max(3 * noise, 1e-2) * size  # loose enough for TF32, which no dtype gives away
    if limit < error < math.inf:
        if not record.pieces:
            raise RetapeError(
                f"The gradient of {record.name!r} is changed on its way from the operations that "
                "use it, by a hook on a tensor that is computed from it. Put that hook on the "
                "parameter itself, or remove it."
            )
        raise RetapeError(
            f"The layer rule for {record.name!r} disagrees with autograd about the gradient of its "
            f"parameter of shape {tuple(parameter.shape)}, so the rule does not describe what the "
            "layer computes, or a hook inside the layer changes gradients. Correct the rule, or "
            "register one that returns [] to get the general fallback."
        )
    if error < limit < math.inf and all(finding.binding.record.stock for finding, _ in uses):
        _agreed[parameter] = True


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
            residual = torch.addcmul(actual, factors, expected, value=-1)
            error = _norm(residual) / size
            if error <= noise and _every_row_fits(residual, expected, factors.flatten()):
                return layout._replace(exact=True)
            if error < lowest:
                best, lowest = layout, error
    return best


def _every_row_fits(residual: Tensor, plain: Tensor, weights: Tensor) -> bool:
    """Look for what a norm over all rows hides. Both tensors are (batch, *positions, features)."""
    errors, sizes = (torch.linalg.vector_norm(t, dim=-1) for t in (residual, plain))
    typical = _norm(sizes) / math.sqrt(sizes.numel())
    return not (errors[weights == 0].any() or (errors > _STRAY * sizes.clamp_min(typical)).any())


def _uncancelled_size(use: Use, parameter: Tensor) -> float:
    """The scale of rounding errors: a true gradient may be zero, like a bias's before BatchNorm."""
    size = _norm(use.grad)
    if parameter is use.piece.weight and not isinstance(use.piece, Lookup):
        terms = use.input.numel() if isinstance(use.piece, ScaleShift) else math.prod(use.rows)
        size *= _norm(use.input) / math.sqrt(max(terms, 1))
    return size


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))

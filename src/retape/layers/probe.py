"""Find out, rather than assume, which rows of a layer belong to which example.

Shapes cannot tell: a layer may see (time, batch, features), packed or routed tokens, or positions
that all examples share. But if the losses are weighted, the gradient in a row that serves only
example i is scaled by weight i. So every read compares a weighted backward pass with a plain one,
and nothing is carried over to the next. The weights are powers of two, which change no rounding.

An assignment of rows to examples is accepted only if it explains the weighted pass. Those that the
shapes suggest are tried first. If none fits, further passes spell out each row's example.

The weighted pass also checks layer rules against autograd. This package's own rules are left out of
that, unless something overrides the layer or a hook has been added.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.linalg import vector_norm

from retape._core.errors import RetapeError
from retape._torch.module_calls import has_gradient_hooks, has_node_hooks
from retape.layers.analysis import Analysis
from retape.layers.pieces import Lookup, ScaleShift, parameters_of
from retape.layers.record import Gradients, Record
from retape.layers.recorder import Recorder
from retape.layers.uses import Binding, Use, grouping, make_use, uses_by_parameter, whole_gradient

# Rows are close to being examples if that explains all but this share of what the weights changed.
# Rows that all examples share score 1 or more.
_CLOSE = 0.5
# A single row that is off by this share is not its example's, however well all the others fit.
_STRAY = 0.25
# The weights that stand for the digits of an example's index. They fit into half precision.
_DIGITS = torch.tensor([sign * 2.0**k for k in range(-5, 3) for sign in (1, -1)], device="cpu")

Move = Callable[[Tensor], Tensor]


def distinct_weights(analysis: Analysis) -> Tensor:
    """Return weights that lie far apart, and repeat only after 62 examples (10 in float16).

    Under BatchNorm, each row gets a trace of every other example's loss. That is below the rounding
    of half precision, but adds up over the rows. So one weight is zero, which no rounding can blur.
    """
    index = torch.arange(analysis.batch, device="cpu")
    exponents = index % 5 - 2 if torch.float16 in analysis.dtypes else 12 * index % 31 - 15
    weights = (2 * (index % 2) - 1) * 2.0**exponents
    if len(index) > 1:
        weights[len(index) // 2] = 0
    return weights


def probe(
    analysis: Analysis,
    weights: Tensor,
    last_pass: Callable[[list[Record]], Gradients] | None = None,
) -> list[Use]:
    """Return each binding's use, or those of its spares, with the examples first and no scale.

    A use whose rows are shared holds the gradients of the weighted pass. `last_pass`, if given,
    stands in for the plain one, and frees the graph.
    """
    hooks, scale, noise = analysis.recorder.may_have_hooks(), analysis.scale, analysis.noise
    everything = [b for group in (analysis.bindings, *analysis.spares.values()) for b in group]
    records = [binding.record for binding in everything]
    doubted = [p for b in everything if hooks or not b.record.stock for p in parameters_of(b.piece)]
    with torch.no_grad():
        weighted = analysis.pull(weights, records, doubted) if doubted or len(weights) > 1 else {}
    plain = last_pass(records) if last_pass else analysis.pull(torch.ones_like(weights), records)

    @functools.cache
    def digit_passes() -> list[Gradients]:
        index, passes = torch.arange(len(weights), device="cpu"), []
        while index.any():
            passes.append(analysis.pull(_DIGITS[index % len(_DIGITS)], records))
            index = index // len(_DIGITS)
        return passes

    def locate(binding: Binding) -> Use:
        def digits() -> list[Tensor]:
            return [make_use(binding, gradients).grad for gradients in digit_passes()]

        use = make_use(binding, plain)
        move: Move = functools.partial(torch.unsqueeze, dim=0)
        if binding in unsure:
            return use.rearranged(move)
        if len(weights) == 1:
            use = replace(use, fit="exact")
        else:
            with torch.no_grad():
                other, rows = make_use(binding, weighted), _Rows(use.grad, noise)
                found = rows.search(other.grad, weights, None if last_pass else digits)
            if found is not None:
                use, move = replace(use, fit="exact" if found[1] else "close"), found[0]
            elif math.isfinite(rows.size):
                use = other
        return replace(use, grad=use.grad if scale == 1 else use.grad / scale).rearranged(move)

    unsure = _with_live_zeros(analysis, everything, plain) if torch.is_grad_enabled() else set()
    uses: list[Use] = []
    for binding in analysis.bindings:
        own = locate(binding)
        keep = own.fit == "exact" or is_hooked(analysis.recorder, own)
        spares = [] if keep else analysis.spares.get(binding, [])
        uses += [locate(spare) for spare in spares] or [own]
    if doubted:
        _check_rules(analysis.recorder, uses, weighted, noise)
    return uses


def _with_live_zeros(analysis: Analysis, bindings: list[Binding], plain: Gradients) -> set[Binding]:
    """Return those with rows of zeros, which show no example, if such rows have a derivative."""
    grads = {binding: make_use(binding, plain).grad for binding in bindings}
    blank = {b for b, grad in grads.items() if grad.requires_grad and not grad.any(-1).all()}
    if not blank:
        return blank
    outputs = [grad for grad in grads.values() if grad.requires_grad]
    generator, sizes = torch.Generator().manual_seed(0), []
    leaves = [GradientEdge(node, 0) for node in analysis.graph.accumulators.values()]
    slopes = [torch.randn(g.shape, generator=generator, device="cpu").to(g) for g in outputs]
    for some in ([s * ~g.any(-1, True) for s, g in zip(slopes, outputs, strict=True)], slopes):
        found = torch.autograd.grad(outputs, leaves, some, retain_graph=True, allow_unused=True)
        sizes.append(sum(_norm(x.to_dense()) for x in found if x is not None))
    return blank if sizes[0] > analysis.noise * sizes[1] else set()


def is_hooked(recorder: Recorder, use: Use) -> bool:
    """Whether a hook on the layer's node may change what reaches the parameters."""
    outputs = use.binding.record.differentiable
    return recorder.may_have_hooks() and any(has_node_hooks(out.key[0]) for out in outputs)


class _Rows:
    """One use's gradients in the plain pass, to compare with those in weighted ones."""

    def __init__(self, plain: Tensor, noise: float) -> None:
        sizes = row_norms(plain)
        self.plain, self.noise, self.size = plain, noise, _norm(sizes)
        self.limits = _STRAY * sizes.clamp_min(self.size / math.sqrt(max(sizes.numel(), 1)))

    def search(
        self, weighted: Tensor, weights: Tensor, digits: Callable[[], list[Tensor]] | None
    ) -> tuple[Move, bool] | None:
        """Return what puts the examples first, and whether that is exact or only close."""
        if not math.isfinite(self.size) or (not self.size and self.plain.any()):
            return None
        close, lowest = None, _CLOSE * float(weights.std(correction=0)) * self.size
        weights = weights.to(self.plain)
        for move, factors in _regular(self.plain.shape[:-1], weights):
            exact, error = self._compare(weighted, factors)
            if exact:
                return move, True
            if error < lowest:
                close, lowest = (move, False), error
        # Further passes would be wasted unless each row is some multiple of the plain one.
        if digits is None or not self._compare(weighted, self._ratios(weighted))[0]:
            return close
        owners = torch.zeros(self.plain.shape[:-1], dtype=torch.int64, device=self.plain.device)
        for place, gradients in enumerate(digits()):
            codes = _DIGITS.to(gradients)
            digit = (self._ratios(gradients)[..., None] - codes).abs().argmin(-1)
            if not self._compare(gradients, codes[digit])[0]:
                return close
            owners += digit * len(codes) ** place
        if (owners >= len(weights)).any() or not self._compare(weighted, weights[owners])[0]:
            return close
        return grouping(owners.where(self.plain.any(-1), -1), len(weights)), True

    def _compare(self, weighted: Tensor, factors: Tensor) -> tuple[bool, float]:
        """Return whether each row is its factor times the plain one, and how far off they are."""
        errors = row_norms(torch.addcmul(weighted, factors[..., None], self.plain, value=-1))
        relative = errors / factors.abs().clamp_min(torch.finfo(factors.dtype).tiny)
        exact = _norm(relative) <= self.noise * self.size and (relative <= self.limits).all()
        return bool(exact), _norm(errors)

    def _ratios(self, weighted: Tensor) -> Tensor:
        """Divide each row by the plain one, at the latter's largest entry."""
        largest = self.plain.abs().argmax(-1, keepdim=True)
        return (weighted.gather(-1, largest) / self.plain.gather(-1, largest))[..., 0].nan_to_num(0)


def _regular(rows: torch.Size, weights: Tensor) -> Iterator[tuple[Move, Tensor]]:
    """Yield each way for one dimension to hold the batch, and the weight that each row then has."""
    batch = len(weights)
    for dim, length in enumerate(rows):
        positions, shape = length // batch, (length, *[1] * (len(rows) - dim - 1))
        if length == batch:
            yield functools.partial(torch.movedim, source=dim, destination=0), weights.view(shape)
        elif length % batch == 0:
            slowest = functools.partial(_split, dim, (batch, positions), dim)
            yield slowest, weights.repeat_interleave(positions).view(shape)
            fastest = functools.partial(_split, dim, (positions, batch), dim + 1)
            yield fastest, weights.repeat(positions).view(shape)


def _split(dim: int, sizes: tuple[int, int], examples: int, tensor: Tensor) -> Tensor:
    return torch.unflatten(tensor, dim, sizes).movedim(examples, 0)


def row_norms(grad: Tensor) -> Tensor:
    """Return norms over the last dimension. `vector_norm` is slow where that has a stride."""
    return vector_norm(grad, dim=-1) if grad.stride(-1) == 1 else grad.square().sum(-1).sqrt()


@torch.no_grad()
def _check_rules(recorder: Recorder, uses: list[Use], weighted: Gradients, noise: float) -> None:
    """Compare what the rules make of the weighted pass with the parameters' gradients in it."""
    for parameter, own in uses_by_parameter(uses).items():
        hooked = has_gradient_hooks(parameter) or any(is_hooked(recorder, use) for use in own)
        if hooked or id(parameter) not in weighted:
            continue
        own = [make_use(use.binding, weighted) for use in own]
        total = whole_gradient(own, parameter)
        size = max(sum(_uncancelled_size(use, parameter) for use in own), _norm(total))
        limit = max(3 * noise, 1e-2) * size  # loose enough for TF32, which no dtype gives away
        if not limit < _norm(total - weighted[id(parameter)]) < math.inf:
            continue
        record = own[0].binding.record
        if not record.pieces:
            raise RetapeError(
                f"The gradient of {recorder.name_of(parameter)!r} is changed on its way from the "
                "operations that use it, by a hook on a tensor that is computed from it. Put that "
                "hook on the parameter itself, or remove it."
            )
        raise RetapeError(
            f"The layer rule for {record.name!r} disagrees with autograd about the gradient of its "
            f"parameter of shape {tuple(parameter.shape)}, so the rule does not describe what the "
            "layer computes, or a hook inside the layer changes gradients. Correct the rule, or "
            "register one that returns [] to get the general fallback."
        )


def _uncancelled_size(use: Use, parameter: Tensor) -> float:
    """The scale of rounding errors: a true gradient may be zero, like a bias's before BatchNorm."""
    size = _norm(use.grad)
    if parameter is use.piece.weight and not isinstance(use.piece, Lookup):
        terms = use.input.numel() if isinstance(use.piece, ScaleShift) else math.prod(use.rows)
        size *= _norm(use.input) / math.sqrt(max(terms, 1))
    return size


def _norm(tensor: Tensor) -> float:
    return float(vector_norm(tensor))

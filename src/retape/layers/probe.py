"""Find out, rather than assume, which rows of a layer belong to which example.

Shapes cannot tell: a layer may see (time, batch, features), packed or routed tokens, or positions
that all examples share. But if the losses are weighted, the gradient in a row that serves only
example i is scaled by weight i. So every read compares a weighted backward pass with a plain one,
and nothing is carried over to the next. The weights are powers of two, which change no rounding.

An assignment of rows to examples is accepted only if it explains the weighted pass. Those that the
shapes suggest are tried first. If none fits, further passes spell out each row's example, with one
pass for each digit of its index.

The weighted pass also checks layer rules against autograd. Built-in rules are left out of that,
unless something overrides the layer or a hook has been added.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from retape._core.errors import RetapeError
from retape._torch.module_calls import node_hooks, tensor_hooks
from retape.layers.analysis import Analysis
from retape.layers.factored import norm, row_norms
from retape.layers.pieces import Lookup, ScaleShift, parameters_of
from retape.layers.recorder import Gradients, Record, Recorder
from retape.layers.uses import Binding, Use, grouping, make_use, uses_by_parameter, whole_gradient

# Rows are close to being examples if that explains all but this share of what the weights changed.
# Rows that all examples share score 1 or more.
_CLOSE = 0.5
# A single row that is off by this share is not its example's, however well all the others fit.
_STRAY = 0.25
# The weights that stand for the digits of an example's index. They fit into half precision.
_DIGITS = torch.tensor([sign * 2.0**k for k in range(-5, 3) for sign in (1, -1)], device="cpu")

Move = Callable[[Tensor], Tensor]  # rearranges rows as (examples, *positions)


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
    """Return each binding's use, or those of its alternatives, unscaled and with examples first.

    A use whose rows are shared holds the gradients of the weighted pass. `last_pass`, if given,
    stands in for the plain one, and frees the graph.
    """
    batch = analysis.batch
    bindings = analysis.bindings + [b for group in analysis.alternatives.values() for b in group]
    records = [binding.record for binding in bindings]
    has_hooks = analysis.recorder.may_have_hooks()
    unchecked = [b for b in bindings if has_hooks or not b.record.trusted]
    to_check = [p for binding in unchecked for p in parameters_of(binding.piece)]
    with torch.no_grad():
        weighted = analysis.backward(weights, records, to_check) if to_check or batch > 1 else {}
    plain = last_pass(records) if last_pass else analysis.backward(torch.ones(batch), records)
    unknowable = _with_live_zeros(analysis, bindings, plain) if torch.is_grad_enabled() else set()

    @functools.cache
    def digit_passes() -> list[Gradients]:
        index, passes = torch.arange(batch, device="cpu"), []
        while index.any() and last_pass is None:
            passes.append(analysis.backward(_DIGITS[index % len(_DIGITS)], records))
            index = index // len(_DIGITS)
        return passes

    def locate(binding: Binding) -> Use:
        def digits() -> list[Tensor]:
            return [make_use(binding, gradients).grad for gradients in digit_passes()]

        use = make_use(binding, plain)
        move: Move = functools.partial(torch.unsqueeze, dim=0)  # all rows as a single example
        if binding in unknowable:
            return use.rearranged(move)
        if batch == 1:
            use = replace(use, fit="exact")
        else:
            with torch.no_grad():
                weighted_use = make_use(binding, weighted)
                rows = _Rows(use.grad, analysis.tolerance)
                found = rows.search(weighted_use.grad, weights, digits)
            if found is not None:
                move, is_exact = found
                use = replace(use, fit="exact" if is_exact else "close")
            elif math.isfinite(rows.size):
                use = weighted_use
        if analysis.scale != 1:
            use = replace(use, grad=use.grad / analysis.scale)
        return use.rearranged(move)

    uses: list[Use] = []
    for binding in analysis.bindings:
        use = locate(binding)
        alternatives = analysis.alternatives.get(binding)
        if alternatives and use.fit != "exact" and not is_hooked(analysis.recorder, use):
            uses += map(locate, alternatives)
        else:
            uses.append(use)
    if to_check:
        _check_rules(analysis, uses, weighted)
    return uses


def _with_live_zeros(analysis: Analysis, bindings: list[Binding], plain: Gradients) -> set[Binding]:
    """Return the bindings with rows of zeros, if any such row has a derivative.

    A row of zeros fits every example. That does no harm unless the result is differentiated.
    """
    grads = {binding: make_use(binding, plain).grad for binding in bindings}
    with_zeros = {b for b, grad in grads.items() if grad.requires_grad and not grad.any(-1).all()}
    if not with_zeros:
        return set()
    outputs = [grad for grad in grads.values() if grad.requires_grad]
    leaves = [GradientEdge(node, 0) for node in analysis.graph.accumulators.values()]

    def derivative(slopes: list[Tensor]) -> float:
        found = torch.autograd.grad(outputs, leaves, slopes, retain_graph=True, allow_unused=True)
        return sum(norm(x.to_dense()) for x in found if x is not None)

    generator = torch.Generator().manual_seed(0)
    slopes = [torch.randn(g.shape, generator=generator, device="cpu").to(g) for g in outputs]
    on_zeros = [slope * ~g.any(-1, True) for slope, g in zip(slopes, outputs, strict=True)]
    return with_zeros if derivative(on_zeros) > analysis.tolerance * derivative(slopes) else set()


def is_hooked(recorder: Recorder, use: Use) -> bool:
    """Whether a hook on the layer's node may change what reaches the parameters."""
    if not recorder.may_have_hooks():
        return False
    nodes = [out.edge.node for out in use.binding.record.differentiable]
    return any(node_hooks(n.register_prehook) or node_hooks(n.register_hook) for n in nodes)


class _Rows:
    """One use's gradients in the plain pass, to compare with those in weighted ones."""

    def __init__(self, plain: Tensor, tolerance: float) -> None:
        sizes = row_norms(plain)
        self.plain, self.tolerance = plain, tolerance
        self.size = norm(sizes)
        self.limits = _STRAY * sizes.clamp_min(self.size / math.sqrt(max(sizes.numel(), 1)))

    def search(
        self, weighted: Tensor, weights: Tensor, digits: Callable[[], list[Tensor]]
    ) -> tuple[Move, bool] | None:
        """Return what puts the examples first, and whether that is exact or only close."""
        has_underflowed = not self.size and self.plain.any()
        if has_underflowed or not math.isfinite(self.size):
            return None
        close, lowest = None, _CLOSE * float(weights.std(correction=0)) * self.size
        weights = weights.to(self.plain)
        for move, factors in _layouts(self.plain.shape[:-1], weights):
            exact, error = self._compare(weighted, factors)
            if exact:
                return move, True
            if error < lowest:
                close, lowest = (move, False), error
        # Further passes would be wasted unless each row is some multiple of the plain one.
        passes = digits() if self._compare(weighted, self._ratios(weighted))[0] else []
        owners = torch.zeros(self.plain.shape[:-1], dtype=torch.int64, device=self.plain.device)
        for place, gradients in enumerate(passes):
            codes = _DIGITS.to(gradients)
            digit = (self._ratios(gradients)[..., None] - codes).abs().argmin(-1)
            if not self._compare(gradients, codes[digit])[0]:
                return close
            owners += digit * len(codes) ** place
        in_range = bool(passes) and (owners < len(weights)).all()
        if not in_range or not self._compare(weighted, weights[owners])[0]:
            return close
        return grouping(owners.where(self.plain.any(-1), -1), len(weights)), True

    def _compare(self, weighted: Tensor, factors: Tensor) -> tuple[bool, float]:
        """Return whether each row is its factor times the plain one, and how far off they are."""
        errors = row_norms(torch.addcmul(weighted, factors[..., None], self.plain, value=-1))
        relative = errors / factors.abs().clamp_min(torch.finfo(factors.dtype).tiny)
        exact = norm(relative) <= self.tolerance * self.size and (relative <= self.limits).all()
        return bool(exact), norm(errors)

    def _ratios(self, weighted: Tensor) -> Tensor:
        """Divide each row by the plain one, at the latter's largest entry."""
        largest = self.plain.abs().argmax(-1, keepdim=True)
        return (weighted.gather(-1, largest) / self.plain.gather(-1, largest))[..., 0].nan_to_num(0)


def _layouts(rows: torch.Size, weights: Tensor) -> Iterator[tuple[Move, Tensor]]:
    """Yield each way for one dimension to hold the batch, and the weight that each row then has."""
    batch = len(weights)
    for dim, length in enumerate(rows):
        positions = length // batch
        shape = (length, *[1] * (len(rows) - dim - 1))
        if length == batch:
            yield functools.partial(torch.movedim, source=dim, destination=0), weights.view(shape)
        elif length % batch == 0:
            batch_first = functools.partial(_split, dim, (batch, positions), dim)
            yield batch_first, weights.repeat_interleave(positions).view(shape)
            batch_last = functools.partial(_split, dim, (positions, batch), dim + 1)
            yield batch_last, weights.repeat(positions).view(shape)


def _split(dim: int, sizes: tuple[int, int], examples: int, tensor: Tensor) -> Tensor:
    return torch.unflatten(tensor, dim, sizes).movedim(examples, 0)


@torch.no_grad()
def _check_rules(analysis: Analysis, uses: list[Use], weighted: Gradients) -> None:
    """Compare what the rules make of the weighted pass with the parameters' gradients in it."""
    recorder = analysis.recorder
    tolerance = max(3 * analysis.tolerance, 1e-2)  # loose enough for TF32, which no dtype shows
    for p, own in uses_by_parameter(uses).items():
        if p not in weighted or tensor_hooks(p) or any(is_hooked(recorder, use) for use in own):
            continue
        own = [make_use(use.binding, weighted) for use in own]
        total = whole_gradient(own, p)
        size = max(sum(_uncancelled_size(use, p) for use in own), norm(total))
        if not tolerance * size < norm(total - weighted[p]) < math.inf:
            continue
        record = own[0].binding.record
        if not record.pieces:
            raise RetapeError(
                f"The gradient of {recorder.name_of(p)!r} is changed on its way from the "
                "operations that use it, by a hook on a tensor that is computed from it. Put that "
                "hook on the parameter itself, or remove it."
            )
        raise RetapeError(
            f"The layer rule for {record.name!r} disagrees with autograd about the gradient of its "
            f"parameter of shape {tuple(p.shape)}. The rule is wrong, a function that the layer "
            "calls has been replaced, or a hook inside the layer changes gradients. Correct the "
            "rule, or register one that returns [] to get the general fallback."
        )


def _uncancelled_size(use: Use, parameter: Tensor) -> float:
    """The scale of rounding errors: a true gradient may be zero, like a bias's before BatchNorm."""
    size = norm(use.grad)
    if parameter is use.piece.weight and not isinstance(use.piece, Lookup):
        terms = use.input.numel() if isinstance(use.piece, ScaleShift) else math.prod(use.rows)
        size *= norm(use.input) / math.sqrt(max(terms, 1))
    return size

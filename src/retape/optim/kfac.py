"""The K-FAC optimizer: state and bookkeeping. The maths is in `statistics` and `blocks`."""

import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor, nn

from retape._core.errors import RetapeError, RetapeWarning, UsageError
from retape.layers.analysis import check_per_example, full_precision
from retape.layers.capture import Capture, recorder_of
from retape.layers.factored import widened
from retape.layers.recorder import Recorder
from retape.optim import damping as adaptive
from retape.optim import distributed, kfac_state
from retape.optim.base import NaturalGradient, Params, mean_backward, shrinkage, to_floats
from retape.optim.blocks import Curvature, Estimate, after_step, before_step, multiply, precondition
from retape.optim.measure import measure
from retape.optim.operator import CurvatureOperator
from retape.optim.options import checked_weights
from retape.optim.summary import Block, as_block, tabulate


class KFAC(NaturalGradient):
    """Natural gradient descent with Kronecker-factored curvature.

    `step()` preconditions whatever is in `.grad`. The curvature is the mean of `g g^T` over the
    per-example gradients `g` of the loss given to `update_curvature`, which may be another loss.
    Every option but `process_group` can differ between groups. A block that holds a weight and its
    bias takes its curvature options from the weight's group. Factors are at least float32.

    A position whose gradient is zero, or only rounding, adds nothing to a factor. So masked padding
    changes no step, nor does packing texts end to end. This also leaves out a position where every
    ReLU is off, which the usual definition counts. The curvature ignores hooks on parameters, and
    warns if one changes the gradient.

    Args:
        model: the module to train.
        lr: the learning rate.
        damping: added to the curvature, split between a block's two factors. A change takes effect
            at the next step. A factor that cannot be inverted is tried again with ten times more.
        params: parameters or parameter groups, as for any optimizer. By default, the model's.
        momentum: heavy-ball momentum on the preconditioned gradient, after the norm constraint.
        weight_decay: decoupled, as in AdamW: each step multiplies by `1 - lr * weight_decay`.
        decay: of the running average of the curvature, which is corrected for start-up bias. 0
            keeps only the latest step's batches.
        norm_constraint: bound on `lr**2 * grad . preconditioned_grad` over all parameters, which
            is the step's squared length under the damped curvature. None for no bound.
        invert_every: steps between inversions.
        sharing: "expand" if the loss has a term for each position that shares a weight,
            "reduce" if positions are pooled before the loss.
        max_factor_size: a factor for more features than this keeps only its diagonal.
        process_group: whose curvature to average. "auto" is DistributedDataParallel's group, or
            else the default group if there is one. None keeps this process on its own.
        eigenvalue_correction: whether to measure each block's eigenvalues in its factors'
            eigenbasis (EKFAC). `invert_every` is then the number of steps between two bases, and
            the running eigenvalues are carried over to each. The damping is added exactly.

    Examples:
        >>> model = nn.Linear(3, 2)
        >>> opt = retape.optim.KFAC(model)
        >>> with retape.capture_layers(model) as layers:
        ...     logits = model(torch.randn(8, 3))
        >>> opt.update_curvature(layers, retape.optim.sampled_cross_entropy(logits))
        >>> nn.functional.cross_entropy(logits, torch.randint(2, (8,))).backward()
        >>> opt.step()
    """

    _curvature: Curvature
    _format = kfac_state

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.05,
        damping: float = 1e-3,
        *,
        params: Params | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        decay: float = 0.95,
        norm_constraint: float | None = 1e-3,
        invert_every: int = 1,
        sharing: Literal["expand", "reduce"] = "expand",
        max_factor_size: int = 4096,
        process_group: "torch.distributed.ProcessGroup | Literal['auto'] | None" = "auto",
        eigenvalue_correction: bool = False,
    ) -> None:
        self._curvature = Curvature()
        defaults = {
            "lr": lr,
            "damping": damping,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "decay": decay,
            "norm_constraint": norm_constraint,
            "invert_every": invert_every,
            "sharing": sharing,
            "max_factor_size": max_factor_size,
            "eigenvalue_correction": eigenvalue_correction,
        }
        super().__init__(model, params, process_group, defaults)

    def _check_parameters(self, parameters: list[Tensor]) -> None:
        super()._check_parameters(parameters)
        if any(parameter.is_complex() for parameter in parameters):
            raise UsageError(
                "KFAC does not support complex parameters. Use SR, store real and imaginary parts "
                "as real parameters, or leave these out with params=..."
            )

    def backward(
        self,
        layers: Capture,
        per_example: Tensor,
        *,
        loss_weight: float = 1.0,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Do `update_curvature` and `(loss_weight * per_example.mean()).backward()`.

        The curvature is then the empirical Fisher. The two share a backward pass if every layer
        has a dimension of the batch's size, and no parameter is broadcast over it.

        Args:
            layers: the capture of the forward pass.
            per_example: losses of shape (B,).
            loss_weight: for gradient accumulation. It affects only `.grad`.
            scaler: scales `.grad` as `scaler.scale(loss)` does.
        """
        backward = mean_backward(per_example, loss_weight, scaler)
        check_per_example(per_example)
        weights = checked_weights(None, len(per_example))
        scale = loss_weight / len(per_example) * (1.0 if scaler is None else scaler.get_scale())
        bad = self._add_batch(recorder_of(layers), per_example, weights, scale, backward)
        if scaler is None or not scaler.is_enabled():
            self._require_finite("curvature", bad)

    def _add_batch(
        self,
        recorder: Recorder,
        losses: Tensor,
        weights: Tensor,
        scale: float,
        backward: Callable[[], object] | None = None,
    ) -> list[int]:
        unit = float(weights.max())
        weights = weights / unit
        blocks = measure(
            recorder, losses, weights, self._params, self._options, self._curvature, scale, backward
        )
        if not blocks:
            raise self._unrelated_loss_error()
        curvature = self._curvature.with_batch(blocks, float(weights.sum()), unit)
        sizes = to_floats([curvature.pending[form].magnitude() for form in blocks])
        bad = [form for form, size in zip(blocks, sizes, strict=True) if not math.isfinite(size)]
        if not bad:
            self._curvature = curvature
        return sorted(index for form in bad for index in form.members)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        adapt_to: Callable[[], Tensor] | None = None,
    ) -> Any:
        """Update the parameters. After an error, neither they nor the optimizer have changed.

        As with any optimizer, Ctrl-C may leave only some of them moved.

        Args:
            closure: called first, with gradients enabled. Its result is returned.
            adapt_to: computes the scalar loss whose gradient is in `.grad`, on the same batch. It
                is called before and after the update, without gradients. Each group's damping is
                then halved if the loss fell as the curvature predicted, and doubled if it fell
                much less. An update that raises the loss is taken back, and clears the momentum.
                Both calls draw the same random numbers, and leave the model's buffers unchanged.
                With small batches, the damping tends to fall too far.
        """
        if adapt_to is not None and not callable(adapt_to):
            raise UsageError(
                f"`adapt_to` takes a function that returns the loss; got {type(adapt_to).__name__}."
            )
        loss, gradients = self._begin_step(closure)
        options = self._options
        with full_precision(self._params):
            estimates = self._estimates(self._processes, required=bool(gradients))
            estimates = [before_step(e, options[e.form.first]) for e in estimates]
            directions = self._directions(estimates, gradients)
            products = [(directions[index] * grad).sum() for index, grad in gradients.items()]
            length = self._squared_length(gradients, products)
            kept = [after_step(e, options[e.form.first]) for e in estimates]
        curvature = Curvature(kept, updates=self._curvature.updates)
        with torch.no_grad():
            if adapt_to is None or not gradients:
                self._curvature = curvature
                self._move(directions, length)
            else:
                self._try_move(directions, length, adapt_to, estimates, gradients)
                self._curvature = curvature
        return loss

    def _estimates(self, group: Any, required: bool) -> list[Estimate]:
        """Return the estimates with the pending batches of `group`, or of this process alone."""
        curvature = self._curvature
        if group is not None:
            curvature = distributed.sum_over(group, curvature, self._params)
        estimates = curvature.averaged(self._options)
        if required and not estimates:
            raise RetapeError(
                "KFAC has no curvature yet. First call update_curvature(layers, per_example) or "
                "backward(layers, per_example)."
            )
        return estimates

    def _by_block(
        self, estimates: Sequence[Estimate], vectors: dict[int, Tensor]
    ) -> list[tuple[Estimate, list[Tensor]]]:
        """Return the blocks that `vectors` touch, with zeros for their other members."""
        parameters = self._params

        def vector(index: int) -> Tensor:
            return vectors[index] if index in vectors else torch.zeros_like(parameters[index])

        touched = [e for e in estimates if vectors.keys() & e.form.members]
        return [(e, list(map(vector, e.form.members))) for e in touched]

    def _directions(
        self, estimates: Sequence[Estimate], gradients: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        dampings = [float(group["damping"]) for group in self._options]
        found: dict[int, Tensor] = {}
        for estimate, given in self._by_block(estimates, gradients):
            results = precondition(estimate, given, dampings[estimate.form.first])
            found.update(zip(estimate.form.members, results, strict=True))
        self._warn_if_moving({i: grad for i, grad in gradients.items() if i not in found})
        return {
            i: found[i] if i in found else widened(grad) / dampings[i]
            for i, grad in gradients.items()
        }

    def _move(self, directions: dict[int, Tensor], length: float) -> None:
        parameters, options = self._params, self._options
        for index, direction in directions.items():
            p, group = parameters[index], options[index]
            lr, factor = float(group["lr"]), shrinkage(length, group)
            if factor != 1:
                direction = direction * factor
            if group["momentum"]:
                state = self.state[p]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(p)
                direction = state["momentum_buffer"].mul_(float(group["momentum"])).add_(direction)
            if group["weight_decay"]:
                p.mul_(1 - lr * float(group["weight_decay"]))
            p.add_(direction, alpha=-lr)

    def _try_move(
        self,
        directions: dict[int, Tensor],
        length: float,
        loss: Callable[[], Tensor],
        estimates: Sequence[Estimate],
        gradients: dict[int, Tensor],
    ) -> None:
        """Move, take the move back if it raised the loss, and adapt the damping."""
        parameters, group = self._params, self._processes
        before = adaptive.evaluate(loss, self._model, parameters, group)
        self._require_finite("loss", [] if before.isfinite() else list(gradients))
        start = {index: parameters[index].clone() for index in gradients}
        state = {p: {name: t.clone() for name, t in s.items()} for p, s in self.state.items()}
        keep = False
        try:
            self._move(directions, length)
            # The change of the loss that the gradient and the curvature predict.
            with full_precision(parameters):
                moves = {i: widened(parameters[i]) - widened(old) for i, old in start.items()}
                terms = [(gradients[index] * moved).sum() for index, moved in moves.items()]
                for estimate, own in self._by_block(estimates, moves):
                    pairs = zip(own, multiply(estimate, own), strict=True)
                    terms += [(moved * product).sum() / 2 for moved, product in pairs]
            after = adaptive.evaluate(loss, self._model, parameters, group)
            keep, factor = adaptive.judge(before, after, sum(to_floats(terms)))
            state.clear()  # momentum that has led uphill would do so again
        finally:
            if not keep:
                for index, old in start.items():
                    parameters[index].copy_(old)
                self.state.clear()
                self.state.update(state)
        for options in self.param_groups:
            options["damping"] = adaptive.adapted(float(options["damping"]), factor)

    def curvature(self, damping: float = 0.0, scale: float = 1.0) -> CurvatureOperator:
        """Return `scale * curvature + damping` as an operator.

        The curvature is a mean over examples, and includes the batches since the last step. With
        several processes, all must call this.

        Args:
            damping: added to the diagonal. The optimizer's own damping is not included.
            scale: such as the size of the data set, for the precision of a Laplace approximation.
        """
        for name, value in (("damping", damping), ("scale", scale)):
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise UsageError(f"`{name}` must be a number that is not negative; got {value!r}.")
        parameters, options, names = self._params, self._options, self._names
        with full_precision(parameters):
            estimates = self._estimates(self._processes, required=True)
            plain = [
                e.form for e in estimates if e.form.kind == "kronecker" and not e.spectrum_mass
            ]
            waiting = [form.first for form in plain if options[form.first]["eigenvalue_correction"]]
            if waiting:
                warnings.warn(
                    f"{self._listed(waiting)} still have plain Kronecker blocks, because the "
                    "eigenvalue correction is measured in a basis that step() fixes. After the "
                    "first pass over the data, call zero_grad() and step(), which moves nothing, "
                    "and then pass the data to update_curvature() again.",
                    RetapeWarning,
                    stacklevel=2,
                )
            covered = {index for estimate in estimates for index in estimate.form.members}
            chosen = [i for i, p in enumerate(parameters) if p.requires_grad or i in covered]
            named = {index: (names[index], parameters[index]) for index in chosen}
            return CurvatureOperator(estimates, named, float(damping), float(scale))

    def blocks(self) -> dict[str, Block]:
        """Return each parameter's block by name, including this process's pending batches."""
        names = self._names
        with full_precision(self._params):
            blocks = [as_block(e, names) for e in self._estimates(None, required=False)]
        found = {name: block for block in blocks for name in block.parameters}
        return {name: found[name] for name in names if name in found}

    def summary(self) -> str:
        """Return a table of the block that each parameter has, and the reason for any fallback.

        | Remark | Meaning |
        |---|---|
        | no layer rule | The block was read from the graph, or is the diagonal fallback. |
        | also used outside its layer | The same: the loss also reaches it by another way. |
        | no captured call of its layer | The same: `where` left it out, or the call was not seen. |
        | one backward pass per example | The fallback takes its slow way, and has warned. |
        | examples interact | As before `BatchNorm`. Each row counts as its own example's. |
        | rows are not examples | Examples share them. An unbiased "expand" estimate stands in. |
        | none (no curvature seen) | Only the damping applies, and `step` warns of any gradient. |
        """
        return tabulate(self._names, self._params, self.blocks())

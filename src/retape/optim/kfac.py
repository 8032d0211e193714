"""The K-FAC optimizer: state and bookkeeping. The maths is in `statistics` and `blocks`."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor, nn

from retape._core.errors import RetapeError, RetapeWarning, UsageError
from retape.layers.analysis import check_per_example, full_precision
from retape.layers.capture import Capture, recorder_of
from retape.layers.record import widened
from retape.optim import damping as adaptive
from retape.optim import distributed
from retape.optim.base import NaturalGradient, Params, mean_backward, shrinkage, to_floats
from retape.optim.blocks import Estimate, after_step, before_step, multiply, precondition
from retape.optim.kfac_state import Curvature, dump, restore
from retape.optim.measure import measure
from retape.optim.operator import CurvatureOperator
from retape.optim.options import checked_weights
from retape.optim.summary import Block, as_block, tabulate


class KFAC(NaturalGradient):
    """Natural gradient descent with Kronecker-factored curvature.

    `step()` preconditions whatever is in `.grad`. The curvature comes from `update_curvature`,
    and may belong to another loss. Every option but `process_group` can differ between groups. A
    block that holds a weight and its bias takes its curvature options from the weight's group.
    Factors have at least single precision.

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
        self._curvature: Curvature = Curvature()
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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of the model's parameters.

        Args:
            param_group: "params", and any options that differ from the optimizer's.
        """
        super().add_param_group(param_group)
        if any(parameter.is_complex() for parameter in self.param_groups[-1]["params"]):
            self.param_groups.pop()
            raise UsageError(
                "KFAC does not support complex parameters. Use SR, store real and imaginary parts "
                "as real parameters, or leave these out with params=..."
            )

    def update_curvature(
        self,
        layers: Capture,
        per_example: Tensor,
        *,
        weights: Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Add a batch to the next step's curvature: the mean of `g g^T` over examples.

        No `.grad` changes and the graph is kept. Several calls before one step count as one large
        batch. After Ctrl-C, the batch has been counted wholly or not at all.

        Each call takes two backward passes, to the layers' outputs: one has a different weight on
        each example, which shows whose rows are whose. Packed or routed rows take one more for up
        to 16 examples, two for up to 256, and so on.

        Args:
            layers: the capture of the forward pass.
            per_example: of shape (B,), with the gradients g.
            weights: of shape (B,), and not negative. The mean is then weighted, over all calls and
                processes of the step, so only ratios matter. The default is 1 for each example.
            scaler: if enabled, a batch that is not finite is skipped, since overflow is routine.
                Otherwise such a batch raises `NonFiniteError`.
        """
        self._count_or_refuse(layers, per_example, weights, scaler)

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
        batch, scaling = len(per_example), scaler is not None and scaler.is_enabled()
        scale = loss_weight / batch * (1.0 if scaler is None else scaler.get_scale())
        bad = self._update(layers, per_example, checked_weights(None, batch), scale, backward)
        if bad and not scaling:
            raise self._refusal("curvature", bad)

    def _update(
        self,
        layers: Capture,
        per_example: Tensor,
        weights: Tensor,
        scale: float,
        backward: Callable[[], object] | None = None,
    ) -> list[int]:
        curvature, unit = self._curvature, float(weights.max())
        weights = weights / unit
        blocks = measure(
            recorder_of(layers),
            per_example,
            weights,
            *self._members(),
            {e.form: e.spectrum for e in curvature.estimates if e.spectrum},
            seed=curvature.updates,
            scale=scale,
            backward=backward,
        )
        if not blocks:
            raise self._unrelated()
        curvature = curvature.with_batch(blocks, float(weights.sum()), unit)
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
        """
        if adapt_to is not None and not callable(adapt_to):
            raise UsageError(
                f"`adapt_to` takes a function that returns the loss; got {type(adapt_to).__name__}."
            )
        loss, gradients = self._begin_step(closure)
        parameters, groups = self._members()
        with full_precision(parameters):
            estimates = self._estimates(self._group())
            if gradients and not estimates:
                raise RetapeError(
                    "KFAC has no curvature yet. Before the first step(), call "
                    "update_curvature(layers, per_example) or backward(layers, per_example)."
                )
            estimates = [before_step(e, groups[e.form.members[0]]) for e in estimates]
            directions = self._directions(estimates, gradients)
            products = [(directions[index] * grad).sum() for index, grad in gradients.items()]
            length = self._squared_length(gradients, products)
            kept = [after_step(e, groups[e.form.members[0]]) for e in estimates]
            curvature = Curvature(kept, updates=self._curvature.updates)

        def move() -> None:
            for index in gradients:
                self._move(parameters[index], directions[index], groups[index], length)

        with torch.no_grad():
            if adapt_to is None or not gradients:
                self._curvature = curvature
                move()
            else:
                self._move_on_trial(move, adapt_to, estimates, gradients)
                self._curvature = curvature
        return loss

    def _move_on_trial(
        self,
        move: Callable[[], None],
        loss: Callable[[], Tensor],
        estimates: Sequence[Estimate],
        gradients: dict[int, Tensor],
    ) -> None:
        parameters, group = self._members()[0], self._group()
        before = adaptive.evaluate(loss, self._model, parameters, group)
        if not before.isfinite():
            raise self._refusal("loss", list(gradients))
        start = {index: parameters[index].clone() for index in gradients}
        state = {p: {name: t.clone() for name, t in s.items()} for p, s in self.state.items()}
        keep = False
        try:
            move()
            with full_precision(parameters):
                moves = {i: widened(parameters[i]) - widened(old) for i, old in start.items()}
                terms = [(gradients[index] * moved).sum() for index, moved in moves.items()]
                for estimate, own in self._by_block(estimates, moves):
                    pairs = zip(own, multiply(estimate, own), strict=True)
                    terms += [(moved * pushed).sum() / 2 for moved, pushed in pairs]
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

    def _estimates(self, group: Any = None) -> list[Estimate]:
        """Return the estimates with the pending batches of `group`, or of this process alone."""
        parameters, groups = self._members()
        pending, examples = self._curvature.pending, self._curvature.examples
        if group is not None:
            pending, examples = distributed.sum_over(group, self._curvature, parameters)
        return self._curvature.averaged(pending, examples, lambda i: float(groups[i]["decay"]))

    def _by_block(
        self, estimates: Sequence[Estimate], vectors: dict[int, Tensor]
    ) -> Iterator[tuple[Estimate, list[Tensor]]]:
        """Yield the blocks that `vectors` touch, with zeros for their other members."""
        parameters = self._members()[0]
        for estimate in estimates:
            members = estimate.form.members
            if any(index in vectors for index in members):
                own = [
                    vectors[i] if i in vectors else torch.zeros_like(parameters[i]) for i in members
                ]
                yield estimate, own

    def _directions(
        self, estimates: Sequence[Estimate], gradients: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        groups = self._members()[1]
        directions: dict[int, Tensor] = {}
        for estimate, given in self._by_block(estimates, gradients):
            members = estimate.form.members
            results = precondition(estimate, given, float(groups[members[0]]["damping"]))
            directions.update(zip(members, results, strict=True))
        flat = {index: grad for index, grad in gradients.items() if index not in directions}
        self._warn_if_moving(flat)
        return directions | {i: widened(g) / float(groups[i]["damping"]) for i, g in flat.items()}

    def _move(self, p: Tensor, direction: Tensor, group: dict[str, Any], length: float) -> None:
        lr = float(group["lr"])
        if (factor := shrinkage(length, group)) != 1:
            direction = direction * factor
        if group["momentum"]:
            state = self.state[p]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(p)
            direction = state["momentum_buffer"].mul_(float(group["momentum"])).add_(direction)
        if group["weight_decay"]:
            p.mul_(1 - lr * float(group["weight_decay"]))
        p.add_(direction, alpha=-lr)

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
        (parameters, groups), names = self._members(), self._names()
        with full_precision(parameters):
            estimates = self._estimates(self._group())
            if not estimates:
                raise RetapeError(
                    "KFAC has no curvature yet. First call update_curvature(layers, per_example)."
                )
            raw = [e.form for e in estimates if e.form.kind == "kronecker" and not e.spectrum_mass]
            heads = [form.members[0] for form in raw]
            if waiting := [index for index in heads if groups[index]["eigenvalue_correction"]]:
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
        names = self._names()
        with full_precision(self._members()[0]):
            blocks = [as_block(estimate, names) for estimate in self._estimates()]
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
        return tabulate(self._names(), self._members()[0], self.blocks())

    def state_dict(self) -> dict[str, Any]:
        """Return the usual entries, and the curvature under "curvature", in format 3."""
        # Not in `state`, which torch casts to each parameter's dtype on loading.
        return super().state_dict() | {"curvature": dump(self._curvature, self._members()[0])}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume bit for bit, even between the batches of one step.

        Formats 1 to 3 load. A damaged state is refused before anything changes.

        Args:
            state_dict: from `KFAC.state_dict()`, on a model with parameters of the same shapes.
        """
        self._load(state_dict, restore)

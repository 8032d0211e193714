"""The K-FAC optimizer: state and bookkeeping. The maths is in `statistics` and `blocks`."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from retape._core.errors import RetapeError, RetapeWarning, UsageError
from retape.layers.analysis import full_precision
from retape.layers.capture import Capture, recorder_of
from retape.layers.record import widened
from retape.optim import distributed
from retape.optim.blocks import Estimate, invert, precondition
from retape.optim.curvature import Curvature, dump, restore
from retape.optim.measure import measure, non_finite, to_floats
from retape.optim.options import check_options
from retape.optim.statistics import NonFiniteError
from retape.optim.summary import Block, as_block, tabulate

_PROBE_EVERY = 100  # updates, after which layouts and layer rules are checked again


class KFAC(torch.optim.Optimizer):
    """Natural gradient descent with Kronecker-factored curvature.

    `step()` preconditions whatever is in `.grad`. The curvature comes from `update_curvature`,
    and may belong to another loss. Every option but `process_group` can differ between groups.

    Args:
        model: the module to train.
        lr: the learning rate.
        damping: added to the curvature, split between a block's two factors.
        params: parameters or parameter groups, as for any optimizer. By default, the model's.
        momentum: heavy-ball momentum on the preconditioned gradient.
        weight_decay: decoupled, as in AdamW: each step multiplies by `1 - lr * weight_decay`.
        decay: of the running average of the curvature. 0 keeps only the latest step's batches.
        norm_constraint: bound on `lr**2 * grad . preconditioned_grad` over all parameters, which
            is the step's squared length under the damped curvature. None for no bound.
        invert_every: steps between inversions.
        sharing: "expand" if the loss has a term for each position that shares a weight,
            "reduce" if positions are pooled before the loss.
        max_factor_size: a factor for more features than this keeps only its diagonal.
        process_group: whose curvature to average. "auto" is DistributedDataParallel's group, or
            else the default group if there is one. None keeps this process on its own.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.05,
        damping: float = 1e-3,
        *,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        decay: float = 0.95,
        norm_constraint: float | None = 1e-3,
        invert_every: int = 1,
        sharing: Literal["expand", "reduce"] = "expand",
        max_factor_size: int = 4096,
        process_group: "torch.distributed.ProcessGroup | Literal['auto'] | None" = "auto",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(
                f"KFAC takes the model itself, not {type(model).__name__}. To train only some "
                "parameters, or to use groups, write KFAC(model, params=...)."
            )
        if isinstance(process_group, str | int) and process_group != "auto":
            raise UsageError(
                f"`process_group` takes a ProcessGroup, 'auto' or None; got {process_group!r}."
            )
        self._model, self._process_group = model, process_group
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
        }
        super().__init__(model.parameters() if params is None else params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of the model's parameters."""
        check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            if parameter.is_complex():
                self.param_groups.pop()
                raise UsageError(
                    "KFAC does not support complex parameters. Store real and imaginary parts as "
                    "real parameters, or leave these out with params=..."
                )

    def update_curvature(
        self, layers: Capture, per_example: Tensor, *, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """Add a batch to the next step's curvature: the mean of `g g^T` over examples.

        `per_example` has shape (B,), comes from the forward pass that `layers` captured, and has
        the gradients g. No `.grad` changes and the graph is kept. Several calls before one step
        count as one large batch. A batch that is not finite raises `NonFiniteError`; under an
        enabled `scaler`, where overflow is routine, it is skipped.
        """
        if scaler is None or not scaler.is_enabled():
            self._update(layers, per_example, 1.0)
            return
        # The scaler adapts to another loss, so its scale may stay too large for this one.
        for scale in (scaler.get_scale() / _count(per_example), 1 / _count(per_example)):
            if self._update(layers, per_example, scale, may_overflow=True):
                return

    def backward(
        self,
        layers: Capture,
        per_example: Tensor,
        *,
        loss_weight: float = 1.0,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Do `update_curvature` and `(loss_weight * per_example.mean()).backward()` in one pass.

        The curvature is then the empirical Fisher. `loss_weight` is for gradient accumulation,
        and affects only `.grad`. With a `scaler`, `.grad` is scaled as by `scaler.scale(loss)`.
        """
        if not math.isfinite(loss_weight) or loss_weight == 0:
            raise UsageError(f"`loss_weight` must be finite and not zero; got {loss_weight!r}.")
        scaling = scaler is not None and scaler.is_enabled()

        def backward() -> None:
            loss = per_example.mean() if loss_weight == 1 else per_example.mean() * loss_weight
            (loss if scaler is None else scaler.scale(loss)).backward()

        scale = loss_weight / _count(per_example) * (1.0 if scaler is None else scaler.get_scale())
        self._update(layers, per_example, scale, backward, may_overflow=scaling)

    def _update(
        self,
        layers: Capture,
        per_example: Tensor,
        scale: float,
        backward: Callable[[], object] | None = None,
        may_overflow: bool = False,
    ) -> bool:
        parameters, groups = self._members()
        curvature = self._curvature
        layouts = dict(curvature.layouts) if curvature.updates % _PROBE_EVERY else {}
        blocks = measure(
            recorder_of(layers),
            per_example,
            parameters,
            groups.__getitem__,
            layouts,
            seed=curvature.updates,
            scale=scale,
            backward=backward,
        )
        if not blocks:
            raise UsageError(
                "This loss does not depend on any trainable parameter of the optimizer. Capture "
                "and run the same model that KFAC was given."
            )
        curvature = curvature.with_batch(blocks, len(per_example), layouts)
        if bad := non_finite(blocks):
            if may_overflow:
                return False
            raise NonFiniteError(self._refusal("curvature", bad))
        self._curvature = curvature
        return True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. After an error, neither they nor the optimizer have changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        parameters, groups = self._members()
        for group in self.param_groups:
            check_options(group)
        with full_precision(parameters):
            gradients = {
                i: p.grad.to_dense() for i, p in enumerate(parameters) if p.grad is not None
            }
            estimates = self._estimates(synchronize=True)
            if gradients and not estimates:
                raise RetapeError(
                    "KFAC has no curvature yet. Before the first step(), call "
                    "update_curvature(layers, per_example) or backward(layers, per_example)."
                )
            estimates = [_refreshed(e, groups[e.form.members[0]]) for e in estimates]
            directions = self._directions(estimates, gradients)
            products = to_floats([(directions[i] * g).sum() for i, g in gradients.items()])
            lengths = dict(zip(gradients, products, strict=True))
            if bad := [index for index, x in lengths.items() if not math.isfinite(x)]:
                raise NonFiniteError(self._refusal("gradient", bad))
            length = sum(float(groups[index]["lr"]) ** 2 * x for index, x in lengths.items())
            self._curvature = dataclasses.replace(
                self._curvature, estimates=estimates, pending={}, examples=0
            )
            for index in gradients:
                self._move(parameters[index], directions[index], groups[index], length)
        return loss

    def _estimates(self, synchronize: bool) -> list[Estimate]:
        parameters, groups = self._members()
        pending, examples = self._curvature.pending, self._curvature.examples
        group = self._process_group if synchronize else None
        if isinstance(group, str):
            group = distributed.group_of(self._model)
        if group is not None:
            pending, examples = distributed.sum_over(group, pending, examples, parameters)
        return self._curvature.averaged(pending, examples, lambda index: groups[index]["decay"])

    def _directions(
        self, estimates: Sequence[Estimate], gradients: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        parameters, groups = self._members()
        directions: dict[int, Tensor] = {}
        for estimate in estimates:
            members = estimate.form.members
            if any(index in gradients for index in members):
                given = [
                    gradients[i] if i in gradients else torch.zeros_like(parameters[i])
                    for i in members
                ]
                results = precondition(estimate.form, estimate.inverses, given)
                directions.update(zip(members, results, strict=True))
        flat = [index for index in gradients if index not in directions]
        for index in flat:
            directions[index] = widened(gradients[index]) / groups[index]["damping"]
        if moving := [index for index in flat if gradients[index].any()]:
            warnings.warn(
                f"{self._listed(moving)} have a gradient, but no curvature loss has depended on "
                "them, so they move by lr / damping times the gradient. Give them a group with "
                "more damping and a curvature loss, or another optimizer.",
                RetapeWarning,
                stacklevel=4,
            )
        return directions

    def _move(self, p: Tensor, direction: Tensor, group: dict[str, Any], length: float) -> None:
        bound, lr = group["norm_constraint"], float(group["lr"])
        if bound is not None and length > bound:
            direction = direction * math.sqrt(bound / length)
        if group["momentum"]:
            state = self.state[p]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(p)
            direction = state["momentum_buffer"].mul_(group["momentum"]).add_(direction)
        if group["weight_decay"]:
            p.mul_(1 - lr * group["weight_decay"])
        p.add_(direction, alpha=-lr)

    def blocks(self) -> dict[str, Block]:
        """Return each parameter's block by name, including this process's pending batches."""
        names = self._names()
        with full_precision(self._members()[0]):
            blocks = [as_block(estimate, names) for estimate in self._estimates(synchronize=False)]
        found = {name: block for block in blocks for name in block.parameters}
        return {name: found[name] for name in names if name in found}

    def summary(self) -> str:
        """Return a table of the block that each parameter has, and the reason for any fallback."""
        return tabulate(self._names(), self._members()[0], self.blocks())

    def state_dict(self) -> dict[str, Any]:
        """Return the usual entries, and the curvature under "curvature"."""
        # Not in `state`, which torch casts to each parameter's dtype on loading.
        return super().state_dict() | {"curvature": dump(self._curvature, self._members()[0])}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume bit for bit, even between the batches of one step."""
        curvature = restore(state_dict.get("curvature"), self._members()[0])
        super().load_state_dict(state_dict)
        self._curvature = curvature

    def __getstate__(self) -> dict[str, Any]:
        own = ("_model", "_process_group", "_curvature")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _members(self) -> tuple[list[Tensor], list[dict[str, Any]]]:
        """Return all parameters, in the order that indexes them, and the group of each."""
        pairs = [(p, group) for group in self.param_groups for p in group["params"]]
        return [p for p, _ in pairs], [group for _, group in pairs]

    def _names(self) -> list[str]:
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        return [names.get(id(p), f"<parameter {i}>") for i, p in enumerate(self._members()[0])]

    def _listed(self, indices: Sequence[int]) -> str:
        names = self._names()
        more = f" and {len(indices) - 5} more" * (len(indices) > 5)
        return "Parameters " + ", ".join(repr(names[index]) for index in indices[:5]) + more

    def _refusal(self, what: str, indices: Sequence[int]) -> str:
        return (
            f"{self._listed(indices)} have a {what} that is not finite. The batch was refused, "
            "and the optimizer is unchanged. Check the data and the loss, or catch "
            "retape.optim.NonFiniteError, call zero_grad() and go on with the next batch."
        )


def _refreshed(estimate: Estimate, group: dict[str, Any]) -> Estimate:
    """Return the estimate as one more step leaves it, inverted anew if that is due."""
    damping = float(group["damping"])
    if damping == estimate.damping and not (
        estimate.stale and estimate.age >= group["invert_every"]
    ):
        return dataclasses.replace(estimate, age=estimate.age + 1)
    inverses = invert(estimate.factors, damping)
    return dataclasses.replace(estimate, inverses=inverses, damping=damping, age=1, stale=False)


def _count(per_example: object) -> int:
    """Return the batch size. A malformed loss is refused later, with a full explanation."""
    return max(per_example.numel(), 1) if isinstance(per_example, Tensor) else 1

"""The SR optimizer: state and bookkeeping. The maths is in `samples`."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from retape._core.errors import RetapeError, UsageError
from retape.layers import shares
from retape.layers.analysis import full_precision
from retape.layers.capture import Capture, recorder_of
from retape.layers.per_example import map_shares
from retape.optim.base import NaturalGradient, NonFiniteError, Params, mean_backward, shrinkage
from retape.optim.samples import Rows, solve, take_census
from retape.optim.sr_state import Memory, dump, restore


class SR(NaturalGradient):
    """Stochastic reconfiguration: natural gradient descent with the batch's exact curvature.

    The direction of a step is `(S + damping)^-1 (grad + damping * momentum * previous)`. `S` is
    the covariance of the per-example gradients given to `update_curvature`, `grad` is whatever
    is in `.grad`, and `previous` is the last direction. With momentum this is SPRING
    (Goldshlager, Abrahamsen and Lin, 2024). The system that is solved has one row for each
    example, so the cost grows with the square of the batch size, and only linearly with the model.

    Args:
        model: the module to train. Its parameters may be complex.
        lr: the learning rate.
        damping: added to the diagonal of `S`.
        momentum: how much of the previous direction is kept where the batch says nothing.
        params: parameters or parameter groups, as for any optimizer. By default, the model's.
        norm_constraint: bound on the step's squared length under `S + damping`, as in `KFAC`.
            None for no bound.
        center: whether to subtract the mean gradient, as a wave function that is not normalized
            requires. With False, `S` is the mean of `g g^T`, as in `KFAC`. The same in all groups.
        process_group: whose examples to pool. "auto" is DistributedDataParallel's group, or else
            the default group if there is one. None keeps this process on its own.

    Examples:
        >>> model = nn.Linear(3, 1)
        >>> opt = retape.optim.SR(model)
        >>> with retape.capture_layers(model) as layers:
        ...     log_psi = model(torch.randn(32, 3))[:, 0]
        >>> energy = torch.randn(32)  # each walker's local energy
        >>> opt.update_curvature(layers, log_psi)
        >>> (2 * (energy - energy.mean()) * log_psi).mean().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.05,
        damping: float = 1e-3,
        momentum: float = 0.9,
        *,
        params: Params | None = None,
        norm_constraint: float | None = 1e-3,
        center: bool = True,
        process_group: "torch.distributed.ProcessGroup | Literal['auto'] | None" = "auto",
    ) -> None:
        self._curvature: Memory = Memory()
        defaults = {
            "lr": lr,
            "damping": damping,
            "momentum": momentum,
            "norm_constraint": norm_constraint,
            "center": center,
        }
        super().__init__(model, params, process_group, defaults)

    def update_curvature(
        self,
        layers: Capture,
        per_example: Tensor,
        *,
        weights: Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Add a batch's examples to the next step. No `.grad` changes and the graph is kept.

        Several calls before one step count as one large batch. If one raises `NonFiniteError`, the
        optimizer is unchanged.

        Args:
            layers: the capture of the forward pass.
            per_example: of shape (B,), such as log psi. If it is complex, `S` is the real part of
                the quantum geometric tensor.
            weights: of shape (B,), and not negative. The means in `S` are then weighted, over all
                calls and processes of the step, so only ratios matter. The default is 1 for each.
            scaler: if enabled, a batch that is not finite is skipped. Otherwise such a batch
                raises `NonFiniteError`.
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
        """Do `update_curvature`, and then `(loss_weight * per_example.mean()).backward()`.

        Args:
            layers: the capture of the forward pass.
            per_example: real losses of shape (B,).
            loss_weight: for gradient accumulation. It affects only `.grad`.
            scaler: scales `.grad` as `scaler.scale(loss)` does.
        """
        backward = mean_backward(per_example, loss_weight, scaler)
        if isinstance(per_example, Tensor) and per_example.is_complex():
            raise UsageError(
                "A complex loss cannot be minimized. Pass log psi to update_curvature(), and call "
                "backward() on a real loss."
            )
        before = self._curvature
        try:
            self.update_curvature(layers, per_example, scaler=scaler)
        except NonFiniteError:
            backward()  # as in KFAC: other processes are waiting for this one's gradient
            raise
        try:
            backward()
        except BaseException:
            self._curvature = before
            raise

    def _update(
        self, layers: Capture, per_example: Tensor, weights: Tensor, scale: float
    ) -> list[int]:
        recorder, parameters = recorder_of(layers), self._members()[0]
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        parts = [per_example.real, per_example.imag] if per_example.is_complex() else [per_example]
        batches = []
        for imaginary, part in enumerate(parts):
            found = map_shares(recorder, part, trainable, lambda _, s: shares.for_gram(s), scale)
            gradients = {i: found[id(p)] for i, p in enumerate(parameters) if id(p) in found}
            batches.append(Rows(weights, bool(imaginary), gradients))
        entries = [entry for batch in batches for entry in batch.gradients.items()]
        if not entries:
            raise self._unrelated()
        bad = {i for i, share in entries if not shares.squared_norms(share).sum().isfinite()}
        if not bad:
            memory = self._curvature
            self._curvature = Memory((*memory.batches, *batches), memory.previous)
        return sorted(bad)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. After an error, neither they nor the optimizer have changed.

        Args:
            closure: called first, with gradients enabled. Its result is returned.
        """
        loss, gradients = self._begin_step(closure)
        parameters, groups = self._members()
        if len({group["center"] for group in groups}) > 1:
            raise UsageError(
                "SR's groups disagree about `center`, but they share one curvature. Pass it to "
                "SR() itself, and leave it out of the groups."
            )
        with full_precision(parameters):
            previous = self._curvature.previous
            vectors = {index: shares.flat(grad).double() for index, grad in gradients.items()}
            for index in vectors.keys() & previous.keys():
                pull = float(groups[index]["damping"] * groups[index]["momentum"])
                vectors[index] = vectors[index].add(previous[index].to(vectors[index]), alpha=pull)
            directions = self._directions(vectors, gradients)
            length = self._squared_length(vectors, [directions[i] @ v for i, v in vectors.items()])
            self._curvature = Memory((), previous | directions)
            for index, direction in directions.items():
                p, rate = parameters[index], float(groups[index]["lr"])
                p.sub_(shares.shaped(direction, p), alpha=rate * shrinkage(length, groups[index]))
        return loss

    def _directions(
        self, vectors: dict[int, Tensor], gradients: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        parameters, groups = self._members()
        batches, group = self._curvature.batches, self._group()
        census = take_census(batches, vectors, group, parameters[0].device)
        if not vectors:
            return {}
        if not sum(census.sizes):
            if bad := [index for index, v in vectors.items() if not v.isfinite().all()]:
                raise self._refusal("gradient", bad)
            raise RetapeError(
                "SR has no examples for this step, and keeps none from earlier ones. Before each "
                "step(), call update_curvature(layers, per_example) or backward(layers, "
                "per_example)."
            )
        if groups[0]["center"] and census.weights[~census.imaginary].count_nonzero() == 1:
            raise UsageError(
                "The covariance of a single example is zero, so SR would have no curvature. Give "
                "it several whose weight is not zero, or pass center=False."
            )
        self._warn_if_moving({i: g for i, g in gradients.items() if i not in census.curved})
        dampings = {index: float(groups[index]["damping"]) for index in vectors}
        return solve(batches, vectors, dampings, census, groups[0]["center"], group)

    def state_dict(self) -> dict[str, Any]:
        """Return the usual entries, with the last direction and any examples under "curvature"."""
        return super().state_dict() | {"curvature": dump(self._curvature, self._members()[0])}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume bit for bit. Formats 1 and 2 load, and a damaged state changes nothing.

        Args:
            state_dict: from `SR.state_dict()`, on a model with parameters of the same shapes.
        """
        self._load(state_dict, restore)

"""The SR optimizer: state and bookkeeping. The maths is in `samples`."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from retape._core.errors import RetapeError, UsageError
from retape.layers import factored
from retape.layers.analysis import full_precision
from retape.layers.capture import Capture
from retape.layers.factored import ExampleGrads
from retape.layers.per_example import for_each_parameter
from retape.layers.recorder import Recorder
from retape.optim import sr_state
from retape.optim.base import NaturalGradient, NonFiniteError, Params, mean_backward, shrinkage
from retape.optim.samples import Rows, gather_layout, solve
from retape.optim.sr_state import State


class SR(NaturalGradient):
    """Stochastic reconfiguration: natural gradient descent with the batch's exact curvature.

    The direction of a step is `(S + damping)^-1 (grad + damping * momentum * previous)`. `S` is
    the covariance of the per-example gradients given to `update_curvature`, `grad` is whatever
    is in `.grad`, and `previous` is the last direction. With momentum this is SPRING
    (Goldshlager, Abrahamsen and Lin, 2024). The system that is solved has one row for each
    example, so the cost grows with the square of the batch size, and only linearly with the model.

    For a complex loss, such as a complex log psi, `S` is the real part of the quantum geometric
    tensor. The solve is in double precision, which the device must support.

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

    _curvature: State
    _format = sr_state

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
        self._curvature = State([], {})
        defaults = {
            "lr": lr,
            "damping": damping,
            "momentum": momentum,
            "norm_constraint": norm_constraint,
            "center": center,
        }
        super().__init__(model, params, process_group, defaults)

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

    def _add_batch(
        self, recorder: Recorder, losses: Tensor, weights: Tensor, scale: float
    ) -> list[int]:
        index = {parameter: i for i, parameter in enumerate(self._params)}
        batches: list[Rows] = []

        def keep(parameter: Tensor, grads: ExampleGrads) -> None:
            batches[-1].gradients[index[parameter]] = factored.for_gram(grads)

        for part in (losses.real, losses.imag) if losses.is_complex() else (losses,):
            batches.append(Rows(weights, imaginary=bool(batches), gradients={}))
            for_each_parameter(recorder, part, list(index), keep, scale)
        entries = [entry for batch in batches for entry in batch.gradients.items()]
        if not entries:
            raise self._unrelated_loss_error()
        bad = {i for i, grads in entries if not factored.squared_norms(grads).sum().isfinite()}
        if not bad:
            state = self._curvature
            self._curvature = State([*state.batches, *batches], state.previous)
        return sorted(bad)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. After an error, neither they nor the optimizer have changed.

        Args:
            closure: called first, with gradients enabled. Its result is returned.
        """
        loss, gradients = self._begin_step(closure)
        parameters, options = self._params, self._options
        if len({group["center"] for group in options}) > 1:
            raise UsageError(
                "SR's groups disagree about `center`, but they share one curvature. Pass it to "
                "SR() itself, and leave it out of the groups."
            )
        with full_precision(parameters):
            previous = self._curvature.previous
            vectors = {index: factored.flat(grad).double() for index, grad in gradients.items()}
            for index in vectors.keys() & previous.keys():
                alpha = float(options[index]["damping"] * options[index]["momentum"])
                vectors[index] = vectors[index].add(previous[index].to(vectors[index]), alpha=alpha)
            directions = self._directions(vectors, gradients)
            length = self._squared_length(vectors, [directions[i] @ v for i, v in vectors.items()])
            self._curvature = State([], previous | directions)
            for index, direction in directions.items():
                p, group = parameters[index], options[index]
                rate = float(group["lr"]) * shrinkage(length, group)
                p.sub_(factored.unflat(direction, p), alpha=rate)
        return loss

    def _directions(
        self, vectors: dict[int, Tensor], gradients: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        batches, group, options = self._curvature.batches, self._processes, self._options
        layout = gather_layout(batches, vectors, group, self._params[0].device)
        if not vectors:
            return {}
        if not sum(layout.sizes):
            bad = [index for index, vector in vectors.items() if not vector.isfinite().all()]
            self._require_finite("gradient", bad)
            raise RetapeError(
                "SR has no examples for this step, and keeps none from earlier ones. Before each "
                "step(), call update_curvature(layers, per_example) or backward(layers, "
                "per_example)."
            )
        center = options[0]["center"]
        if center and layout.weights[~layout.imaginary].count_nonzero() == 1:
            raise UsageError(
                "The covariance of a single example is zero, so SR would have no curvature. Give "
                "it several whose weight is not zero, or pass center=False."
            )
        self._warn_if_moving({i: g for i, g in gradients.items() if i not in layout.parameters})
        dampings = {index: float(options[index]["damping"]) for index in vectors}
        return solve(batches, vectors, dampings, layout, center, group)

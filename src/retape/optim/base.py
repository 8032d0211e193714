"""What K-FAC and SR have in common: their interface, their checks, and how they refuse a batch."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from retape._core.errors import RetapeError, RetapeWarning, UsageError
from retape.layers.analysis import check_per_example, check_unsharded
from retape.layers.capture import Capture, recorder_of
from retape.layers.fallback import listed
from retape.layers.recorder import Recorder
from retape.optim.distributed import group_of
from retape.optim.options import check_options, checked_weights

Params = Iterable[Tensor] | Iterable[dict[str, Any]]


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


class NaturalGradient(torch.optim.Optimizer):
    """An optimizer that takes its curvature from a capture.

    Parameters go by their index in `_params`, as they do in a state_dict.
    """

    # Never changed in place, and replaced in one assignment. So neither a refused batch nor Ctrl-C
    # can leave half an update.
    _curvature: Any
    _format: Any  # the module whose `dump` and `restore` define the stored format

    def __init__(
        self, model: nn.Module, params: Params | None, process_group: Any, defaults: dict[str, Any]
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(
                f"{self._title} takes the model itself, not {type(model).__name__}. To train only "
                f"some parameters, or to use groups, write {self._title}(model, params=...)."
            )
        if isinstance(process_group, str | int) and process_group != "auto":
            raise UsageError(
                f"`process_group` takes a ProcessGroup, 'auto' or None; got {process_group!r}."
            )
        self._model, self._process_group = model, process_group
        super().__init__(model.parameters() if params is None else params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of the model's parameters.

        Args:
            param_group: "params", and any options that differ from the optimizer's.
        """
        check_options(self._title, self.defaults, self.defaults | param_group)
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # torch has made a list of its parameters
        self._check_parameters(group["params"])
        self.param_groups.append(group)

    def update_curvature(
        self,
        layers: Capture,
        per_example: Tensor,
        *,
        weights: Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Add a batch to the next step's curvature. No `.grad` changes and the graph is kept.

        Several calls before one step count as one large batch. After an error or Ctrl-C, the batch
        has been counted wholly or not at all. A call takes the backward passes of
        `Capture.per_example_grad`: for most models two, to the layers' outputs.

        Args:
            layers: the capture of the forward pass.
            per_example: of shape (B,). The curvature is made of the gradients of its entries.
            weights: of shape (B,), and not negative. Means are then weighted, over all calls and
                processes of the step, so only ratios matter. The default is 1 for each example.
            scaler: if enabled, a batch that is not finite is skipped, since overflow is routine.
                Otherwise such a batch raises `NonFiniteError`.
        """
        recorder = recorder_of(layers)
        check_per_example(per_example.real if torch.is_tensor(per_example) else per_example)
        weights = checked_weights(weights, len(per_example))
        if not weights.any():
            return
        if scaler is not None and scaler.is_enabled():
            # The scaler adapts to another loss, so its scale may stay too large for this one.
            for scale in (scaler.get_scale(), 1.0) if weights.isfinite().all() else ():
                if not self._add_batch(recorder, per_example, weights, scale / len(per_example)):
                    break
        elif not weights.isfinite().all():
            raise NonFiniteError(
                "`weights` holds NaN or infinity. The batch was refused, and the optimizer is "
                "unchanged. If they are exponentials, first subtract a constant from the exponents."
            )
        else:
            self._require_finite("curvature", self._add_batch(recorder, per_example, weights, 1.0))

    def state_dict(self) -> dict[str, Any]:
        """Return the usual entries, and all that is known of the curvature under "curvature"."""
        usual = super().state_dict()
        state = {index: own for index, own in usual["state"].items() if own}  # a read leaves {}
        # The curvature is not in `state`, which torch casts to each parameter's dtype on loading.
        curvature = self._format.dump(self._curvature, self._params)
        return usual | {"state": state, "curvature": curvature}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume bit for bit, even between the batches of one step.

        Every earlier format loads too. A damaged state is refused before anything changes, and so
        is one that has lost its "curvature" to a tool that keeps only torch's own entries.

        Args:
            state_dict: from `state_dict()`, on a model with parameters of the same shapes.
        """
        restored = []

        def check(_: object, given: dict[str, Any]) -> dict[str, Any]:
            curvature, usual = self._format.restore(given, self.param_groups, self.defaults)
            restored.append(curvature)
            return {**given, **usual}

        def install(_: object) -> None:
            self._curvature = restored.pop()

        # The check comes after the user's pre-hooks, and the curvature before their post-hooks.
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(dict(state_dict) if isinstance(state_dict, Mapping) else {})

    def __getstate__(self) -> dict[str, Any]:
        own = ("_model", "_process_group", "_curvature")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    @property
    def _title(self) -> str:
        return type(self).__name__

    @property
    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    @property
    def _options(self) -> list[dict[str, Any]]:
        """The parameter group of each parameter."""
        return [group for group in self.param_groups for _ in group["params"]]

    @property
    def _names(self) -> list[str]:
        names: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        return [names.get(p, f"<parameter {i}>") for i, p in enumerate(self._params)]

    @property
    def _processes(self) -> Any:
        """The process group that shares the curvature, or None."""
        group = self._process_group
        return group_of(self._model) if isinstance(group, str) else group

    def _check_parameters(self, parameters: list[Tensor]) -> None:
        check_unsharded(parameters)

    def _add_batch(
        self, recorder: Recorder, losses: Tensor, weights: Tensor, scale: float
    ) -> list[int]:
        """Count the batch, or else return the parameters whose curvature is not finite.

        Backward passes are scaled by `scale`, which keeps half precision in range.
        """
        raise NotImplementedError

    def _begin_step(self, closure: Callable[[], Any] | None) -> tuple[Any, dict[int, Tensor]]:
        """Return the closure's result, and the gradients by the index of their parameter."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            check_options(self._title, self.defaults, group)
        found = enumerate(parameter.grad for parameter in self._params)
        return loss, {index: grad.detach().to_dense() for index, grad in found if grad is not None}

    def _squared_length(self, vectors: dict[int, Tensor], products: Sequence[Tensor]) -> float:
        """Return a step's squared length under the damped curvature, if that is finite.

        `products` are those of each of `vectors` with its preconditioned self.
        """
        lengths = dict(zip(vectors, to_floats(products), strict=True))
        bad = [index for index, length in lengths.items() if not math.isfinite(length)]
        causes = [index for index in bad if not vectors[index].isfinite().all()]
        self._require_finite("gradient", causes or bad)
        options = self._options
        return sum(float(options[index]["lr"]) ** 2 * x for index, x in lengths.items())

    def _listed(self, indices: Sequence[int]) -> str:
        names = self._names
        return listed([names[index] for index in indices])

    def _require_finite(self, what: str, bad: Sequence[int]) -> None:
        if bad:
            raise NonFiniteError(
                f"{self._listed(bad)} have a {what} that is not finite. The batch was refused, "
                "and the optimizer is unchanged. Check the data and the loss, or catch "
                "retape.optim.NonFiniteError, call zero_grad() and go on with the next batch."
            )

    def _unrelated_loss_error(self) -> UsageError:
        return UsageError(
            "This loss does not depend on any trainable parameter of the optimizer. Capture "
            f"and run the same model that {self._title} was given."
        )

    def _warn_if_moving(self, without_curvature: dict[int, Tensor]) -> None:
        moving = [index for index, gradient in without_curvature.items() if gradient.any()]
        if moving:
            warnings.warn(
                f"{self._listed(moving)} have a gradient, but no curvature loss has depended on "
                "them, so they move by lr / damping times the gradient. Give them a group with "
                "more damping and a curvature loss, or another optimizer.",
                RetapeWarning,
                stacklevel=5,
            )


def mean_backward(
    per_example: Tensor, loss_weight: float, scaler: torch.amp.GradScaler | None
) -> Callable[[], None]:
    """Return a function that adds the gradient of the weighted mean loss to `.grad`."""
    if not math.isfinite(loss_weight) or loss_weight == 0:
        raise UsageError(f"`loss_weight` must be finite and not zero; got {loss_weight!r}.")

    def backward() -> None:
        loss = per_example.mean() if loss_weight == 1 else per_example.mean() * loss_weight
        (loss if scaler is None else scaler.scale(loss)).backward()

    return backward


def to_floats(scalars: Sequence[Tensor]) -> list[float]:
    """Read scalars with a single wait for the device."""
    return torch.stack([x.to(scalars[0].device) for x in scalars]).tolist() if scalars else []


def shrinkage(length: float, group: dict[str, Any]) -> float:
    """Return the factor that keeps a step of squared `length` within the norm constraint."""
    bound = group["norm_constraint"]
    return math.sqrt(bound / length) if bound is not None and length > bound else 1.0

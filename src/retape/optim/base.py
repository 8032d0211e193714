"""What K-FAC and SR have in common: a model, indexed parameters, and how they refuse a batch."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from retape._core.errors import RetapeError, RetapeWarning, UsageError
from retape.layers.analysis import check_per_example, check_whole
from retape.layers.capture import Capture
from retape.optim import distributed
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
    """An optimizer that takes its curvature from a capture."""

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
        """Add a group of the model's parameters."""
        check_options(self._title, self.defaults, self.defaults | param_group)
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # torch has made a list of its parameters
        check_whole(group["params"])
        self.param_groups.append(group)

    def state_dict(self) -> dict[str, Any]:
        """Return torch's entries, less the empty ones that merely reading `state` creates."""
        usual = super().state_dict()
        return usual | {"state": {index: own for index, own in usual["state"].items() if own}}

    def _load(self, state_dict: Any, restore: Callable[..., tuple[Any, dict[str, Any]]]) -> None:
        """Load as torch does. `restore` checks the state, and returns our part and torch's.

        It runs after the user's pre-hooks, and the curvature is in place before their post-hooks.
        """
        restored = []

        def check(_: object, given: dict[str, Any]) -> dict[str, Any]:
            curvature, usual = restore(given, self.param_groups, self.defaults)
            restored.append(curvature)
            return given | usual

        def install(_: object) -> None:
            self._curvature = restored.pop()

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

    def _update(
        self, layers: Capture, per_example: Tensor, weights: Tensor, scale: float
    ) -> list[int]:
        """Count the batch, or else return the parameters whose curvature is not finite.

        Backward passes carry `scale`, which keeps half precision in range.
        """
        raise NotImplementedError

    def _count_or_refuse(
        self,
        layers: Capture,
        per_example: Tensor,
        weights: Tensor | None,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        check_per_example(per_example.real if torch.is_tensor(per_example) else per_example)
        weights = checked_weights(weights, len(per_example))
        finite = bool(weights.isfinite().all())
        if scaler is not None and scaler.is_enabled():
            # The scaler adapts to another loss, so its scale may stay too large for this one.
            for scale in (scaler.get_scale(), 1.0) if finite and weights.any() else ():
                if not self._update(layers, per_example, weights, scale / len(per_example)):
                    break
        elif not finite:
            raise NonFiniteError(
                "`weights` holds NaN or infinity. The batch was refused, and the optimizer is "
                "unchanged. If they are exponentials, first subtract a constant from the exponents."
            )
        elif weights.any():
            bad = self._update(layers, per_example, weights, 1.0)
            if bad:
                raise self._refusal("curvature", bad)

    def _squared_length(self, vectors: dict[int, Tensor], products: Sequence[Tensor]) -> float:
        """Return a step's squared length under the damped curvature, if that is finite.

        `products` are those of each of `vectors` with its preconditioned self.
        """
        lengths, groups = dict(zip(vectors, to_floats(products), strict=True)), self._members()[1]
        if bad := [index for index, x in lengths.items() if not math.isfinite(x)]:
            causes = [index for index in bad if not vectors[index].isfinite().all()]
            raise self._refusal("gradient", causes or bad)
        return sum(float(groups[index]["lr"]) ** 2 * x for index, x in lengths.items())

    def _begin_step(self, closure: Callable[[], Any] | None) -> tuple[Any, dict[int, Tensor]]:
        """Return the closure's result, and the gradients by the index of their parameter."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            check_options(self._title, self.defaults, group)
        found = enumerate(parameter.grad for parameter in self._members()[0])
        return loss, {index: grad.detach().to_dense() for index, grad in found if grad is not None}

    def _group(self) -> Any:
        """Return the processes that share the curvature, or None."""
        group = self._process_group
        return distributed.group_of(self._model) if isinstance(group, str) else group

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

    def _refusal(self, what: str, indices: Sequence[int]) -> NonFiniteError:
        return NonFiniteError(
            f"{self._listed(indices)} have a {what} that is not finite. The batch was refused, "
            "and the optimizer is unchanged. Check the data and the loss, or catch "
            "retape.optim.NonFiniteError, call zero_grad() and go on with the next batch."
        )

    def _unrelated(self) -> UsageError:
        return UsageError(
            "This loss does not depend on any trainable parameter of the optimizer. Capture "
            f"and run the same model that {self._title} was given."
        )

    def _warn_if_moving(self, flat: dict[int, Tensor]) -> None:
        """Warn about the gradients of parameters that have no curvature."""
        if moving := [index for index, gradient in flat.items() if gradient.any()]:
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

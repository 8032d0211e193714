"""K-FAC's curvature as a matrix to compute with."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from retape._core.errors import UsageError
from retape.layers.analysis import full_precision
from retape.layers.factored import widened
from retape.optim.blocks import Estimate, decompose, in_eigenbasis
from retape.optim.options import described


class CurvatureOperator:
    """The block-diagonal matrix `scale * curvature + damping`, from `KFAC.curvature()`.

    It acts on dicts with a tensor for each of the optimizer's trainable parameters, by name. The
    damping is added to the diagonal exactly, as a Gaussian prior needs. Later steps of the
    optimizer do not change it. Results have at least single precision, and can be
    differentiated with respect to the vector.

    Examples:
        >>> model = nn.Linear(3, 2)
        >>> opt = retape.optim.KFAC(model)
        >>> with retape.capture_layers(model) as layers:
        ...     prediction = model(torch.randn(100, 3))
        >>> opt.update_curvature(layers, retape.optim.sampled_squared_error(prediction))
        >>> precision = opt.curvature(damping=1.0, scale=100)
        >>> precision.solve(dict(model.named_parameters()))["weight"].shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        estimates: Sequence[Estimate],
        parameters: Mapping[int, tuple[str, Tensor]],
        damping: float,
        scale: float,
    ) -> None:
        self._parameters, self._damping = dict(parameters), damping
        self._blocks = []
        for estimate in estimates:
            spectrum = estimate.spectrum or decompose(estimate.factors)
            self._blocks.append((estimate.form, spectrum, scale * spectrum["moments"] + damping))
        covered = {index for estimate in estimates for index in estimate.form.members}
        self._uncovered = [index for index in parameters if index not in covered]

    def multiply(self, vector: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the matrix times `vector`.

        Args:
            vector: a tensor for each parameter, by name and in its shape.
        """
        return self._apply(vector, 1)

    def solve(self, vector: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the inverse of the matrix times `vector`. This needs a positive damping.

        Args:
            vector: a tensor for each parameter, by name and in its shape.
        """
        self._require_damping("an inverse")
        return self._apply(vector, -1)

    def logdet(self) -> Tensor:
        """Return the logarithm of the determinant, as a scalar. This needs a positive damping."""
        self._require_damping("a log-determinant")
        uncovered = sum(self._parameters[index][1].numel() for index in self._uncovered)
        logs = [values.log().sum() for _, _, values in self._blocks]
        total = torch.stack([x.to(logs[0].device) for x in logs]).sum()
        return total + uncovered * math.log(self._damping)

    def _require_damping(self, what: str) -> None:
        if not self._damping:
            raise UsageError(
                f"Undamped curvature is usually singular, so {what} would be decided by rounding. "
                "Pass a positive `damping` to curvature(), such as the precision of your prior."
            )

    def _apply(self, vector: Mapping[str, Tensor], power: int) -> dict[str, Tensor]:
        given = self._checked(vector)
        with full_precision(given.values(), grad=torch.is_grad_enabled()):
            results = {i: widened(given[i]) * self._damping**power for i in self._uncovered}
            for form, spectrum, values in self._blocks:
                parts = [given[index] for index in form.members]
                parts = in_eigenbasis(form, spectrum, values**power, parts)
                results.update(zip(form.members, parts, strict=True))
        return {name: results[index] for index, (name, _) in self._parameters.items()}

    def _checked(self, vector: Mapping[str, Tensor]) -> dict[int, Tensor]:
        names = [name for name, _ in self._parameters.values()]
        if not isinstance(vector, Mapping) or set(vector) != set(names):
            got = list(vector) if isinstance(vector, Mapping) else type(vector).__name__
            raise UsageError(f"Expected a dict with a tensor for each of {names}; got {got}.")
        for name, parameter in self._parameters.values():
            entry = vector[name]
            real = isinstance(entry, Tensor) and not entry.is_complex()
            if not real or entry.shape != parameter.shape:
                raise UsageError(
                    f"The entry {name!r} must be a real tensor of shape {tuple(parameter.shape)}; "
                    f"got {described(entry)}."
                )
        return {index: vector[name].to_dense() for index, (name, _) in self._parameters.items()}

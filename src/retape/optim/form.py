"""The structure of a curvature block, its sums, and how it sees its parameters as one matrix."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from msgspec.structs import replace
from torch import Tensor

from retape.optim.options import Count, NotNegative

NONE = -1  # in place of a parameter's index

# A block in the eigenbasis of its factors. "moments" is (groups, outputs, inputs with the bias).
# "input" and "output" hold eigenvectors as columns, and are absent where a factor is diagonal.
Spectrum = Mapping[str, Tensor]


class Form(Struct, frozen=True, order=True, forbid_unknown_fields=True):
    """The structure of a block. Statistics can be added or averaged only within one form."""

    kind: Literal["diagonal", "kronecker"]
    weight: Annotated[int, Meta(ge=NONE)]  # indices into the optimizer's parameters
    bias: Annotated[int, Meta(ge=NONE)]
    sharing: Literal["", "expand", "reduce"]
    groups: Annotated[int, Meta(ge=1)]
    transposed: bool
    inputs: Count  # the sizes of the factors, without the bias
    outputs: Count
    dense_input: bool
    dense_output: bool
    two_sided: bool  # also used as its transpose, like an embedding tied to a head

    @property
    def members(self) -> list[int]:
        return [index for index in (self.weight, self.bias) if index != NONE]

    @property
    def first(self) -> int:
        """The member whose device and options the block takes."""
        return self.members[0]

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """The shape that `as_matrix` returns."""
        return self.groups, self.outputs, self.inputs + (self.bias != NONE)

    def sides(self) -> list[tuple[str, "Form"]]:
        """Return each side's prefix in `Sums`, and the form as the uses on that side see it."""
        if not self.two_sided:
            return [("", self)]
        flipped = replace(self, dense_input=self.dense_output, dense_output=self.dense_input)
        return [("", self), ("other_", replace(flipped, inputs=self.outputs, outputs=self.inputs))]


def diagonal_form(index: int) -> Form:
    """Return the form of a parameter's diagonal block."""
    return Form("diagonal", index, NONE, "", 1, False, 0, 0, False, False, False)


class Sums(Struct, forbid_unknown_fields=True):
    """Unnormalized factors, the counts to divide them by, and a remark for the summary."""

    tensors: dict[str, Tensor]
    counts: dict[str, NotNegative]
    note: str

    def add_(self, earlier: "Sums") -> None:
        """Add `earlier` to these sums, in place."""
        for name, tensor in earlier.tensors.items():
            self.tensors[name].add_(tensor.to(self.tensors[name].device))
        for name, count in earlier.counts.items():
            self.counts[name] += count

    def magnitude(self) -> Tensor:
        """Return a scalar that is finite only if all the sums are."""
        return functools.reduce(torch.add, (tensor.sum() for tensor in self.tensors.values()))

    def times(self, factor: float) -> "Sums":
        """Return the sums as if every example's weight were `factor` times as large."""
        if factor == 1:
            return self
        tensors = {name: tensor * factor for name, tensor in self.tensors.items()}
        return Sums(tensors, {name: n * factor for name, n in self.counts.items()}, self.note)


def as_matrix(form: Form, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Arrange a tensor for each member as (groups, outputs, inputs), with the bias last."""
    columns = [tensor.to(dtype) for tensor in tensors]
    if form.transposed:
        columns[0] = columns[0].reshape(-1, form.outputs).T
    columns = [column.reshape(form.groups, form.outputs, -1) for column in columns]
    return torch.cat(columns, 2) if len(columns) > 1 else columns[0]


def from_matrix(form: Form, matrix: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Invert `as_matrix`."""
    parts = list(matrix.split([form.inputs, 1], 2)) if len(like) > 1 else [matrix]
    if form.transposed:
        parts[0] = parts[0].mT
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, like, strict=True)]

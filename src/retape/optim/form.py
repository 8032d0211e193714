"""The structure of a curvature block, and how it sees its parameters as one matrix."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from msgspec.structs import replace
from torch import Tensor

from retape.optim.options import Count

NONE = -1  # in place of a parameter's index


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

    def sides(self) -> list[tuple[str, "Form"]]:
        """Return each side's prefix in `Sums`, and the form as the uses on that side see it."""
        if not self.two_sided:
            return [("", self)]
        flipped = replace(self, dense_input=self.dense_output, dense_output=self.dense_input)
        return [("", self), ("other_", replace(flipped, inputs=self.outputs, outputs=self.inputs))]


def diagonal_form(index: int) -> Form:
    """Return the form of a parameter's diagonal block."""
    return Form("diagonal", index, NONE, "", 1, False, 0, 0, False, False, False)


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

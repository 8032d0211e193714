"""The optimizer's curvature blocks, for people to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from retape.optim.blocks import Estimate


@dataclass(frozen=True, eq=False)
class Block:
    """A copy of one undamped curvature block.

    A "kronecker" block is `kron(output_factor[k], input_factor[k])` for each group k of its layer.
    It acts on the weight as a matrix (outputs, inputs), flattened by rows, with the bias as a last
    column. A factor is (groups, n, n), or (groups, n) if only its diagonal is kept.
    A "diagonal" block has a `diagonal` in the shape of its parameter.
    """

    kind: str
    parameters: tuple[str, ...]
    sharing: str | None = None
    input_factor: Tensor | None = None
    output_factor: Tensor | None = None
    diagonal: Tensor | None = None
    note: str = ""

    def __str__(self) -> str:
        text = self.kind
        if self.input_factor is not None and self.output_factor is not None:
            sizes = [
                f"{'diag ' * (factor.dim() == 2)}{factor.shape[1]}"
                for factor in (self.output_factor, self.input_factor)
            ]
            groups = f", {len(self.input_factor)} groups" * (len(self.input_factor) > 1)
            text += f" {sizes[0]} x {sizes[1]}{groups}, {self.sharing}"
        return f"{text} ({self.note})" if self.note else text


def as_block(estimate: Estimate, names: Sequence[str]) -> Block:
    """Return the public form of an estimate."""
    form, factors = estimate.form, estimate.factors
    members = tuple(names[index] for index in form.members)
    if form.kind == "diagonal":
        return Block(form.kind, members, diagonal=factors["diagonal"].clone(), note=estimate.note)
    a, g = factors["input"].clone(), factors["output"].clone()
    return Block(form.kind, members, form.sharing, a, g, note=estimate.note)


def tabulate(
    names: Sequence[str], parameters: Sequence[Tensor], blocks: Mapping[str, Block]
) -> str:
    """Return one line for each parameter."""
    rows = [("parameter", "shape", "block")]
    for name, parameter in zip(names, parameters, strict=True):
        if name not in blocks:
            text = "none (no curvature seen)" if parameter.requires_grad else "none (frozen)"
        elif (owner := blocks[name].parameters[0]) != name:
            text = f"{blocks[name].kind}, with {owner}"
        else:
            text = str(blocks[name])
        rows.append((name, str(tuple(parameter.shape)), text))
    left, middle = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"{name:{left}}  {shape:{middle}}  {text}" for name, shape, text in rows)

"""The optimizer's curvature blocks, for people to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from retape.optim.blocks import Estimate


@dataclass(frozen=True, eq=False)
class Block:
    """A copy of one undamped curvature block, without the eigenvalue correction.

    A "kronecker" block is `kron(output_factor[k], input_factor[k])` for each group k of its layer.
    It acts on the weight as a matrix (outputs, inputs), flattened by rows, with the bias as a last
    column. A factor is (groups, n, n), or (groups, n) if only its diagonal is kept.

    | Parameter | Block |
    |---|---|
    | Weight and bias of `Linear`, a convolution or an attention projection | Kronecker |
    | A weight that is used only in matrix products, as in a recurrent cell | Kronecker |
    | `Embedding` | Kronecker; the vocabulary's factor is diagonal under "expand" |
    | A module called twice; tied weights | One block that counts every use |
    | An embedding tied to a head | The Kronecker product with the partial traces of both uses |
    | A bias whose weight is frozen or in another block | A full block of its own |
    | Scale and shift of a normalization layer | Diagonal |
    | Anything else | Diagonal, from true per-example gradients |

    Kronecker blocks are exact for one example at one position, and for deep linear networks with
    the matching `sharing`. In cross-attention, `in_proj_weight` has one input factor for queries,
    keys and values. Transposed convolutions, `EmbeddingBag`, fused experts and fused recurrent
    layers (`LSTM`, and on a GPU also `GRU` and `RNN`) get diagonal blocks.

    Attributes:
        kind: "kronecker" or "diagonal".
        parameters: the names of the parameters in the block.
        sharing: "expand" or "reduce", for a Kronecker block.
        input_factor: of a Kronecker block.
        output_factor: of a Kronecker block.
        diagonal: of a diagonal block, in the shape of its parameter.
        note: the remark in `KFAC.summary()`, or "".

    Examples:
        >>> layer = nn.Linear(3, 2)
        >>> opt = retape.optim.KFAC(layer)
        >>> with retape.capture_layers(layer) as layers:
        ...     opt.update_curvature(layers, layer(torch.randn(8, 3)).square().sum(1))
        >>> print(opt.blocks()["weight"])
        kronecker 2 x 4, expand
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
        elif blocks[name].parameters[0] != name:
            text = f"{blocks[name].kind}, with {blocks[name].parameters[0]}"
        else:
            text = str(blocks[name])
        rows.append((name, str(tuple(parameter.shape)), text))
    left, middle = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"{name:{left}}  {shape:{middle}}  {text}" for name, shape, text in rows)

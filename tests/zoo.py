"""Tiny awkward models that every part of the library is run over.

`ZOO[name](device)` builds a fresh `Case`. Weights and inputs come from torch's global generator,
so seed it to get the same case twice. Every tensor input holds `BATCH` examples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retape._core.pytree import map_tensors, tensors

BATCH = 4


@dataclass(frozen=True)
class Case:
    model: nn.Module
    inputs: tuple[Any, ...]
    # False if an example's loss depends on the other examples, as under batch statistics.
    independent: bool = True

    def per_example(self) -> Tensor:
        """Run the model on its fixed inputs, and return a loss of shape (BATCH,)."""
        outputs = tensors(self.model(*self.inputs))
        return sum((out - 0.5).square().reshape(BATCH, -1).mean(1) for out in outputs)


ZOO: dict[str, Callable[[torch.device], Case]] = {}


def _case(independent: bool = True):
    def register(build):
        def on(device: torch.device) -> Case:
            model, *inputs = build()
            moved = map_tensors(lambda x: x.to(device), tuple(inputs))
            return Case(model.to(device), moved, independent)

        ZOO[build.__name__] = on
        return build

    return register


class Net(nn.Module):
    """A model made of a function `forward(self, *inputs)` and its named parts."""

    def __init__(self, forward: Callable[..., Any], **parts: nn.Module | nn.Parameter) -> None:
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


def _batch(*shape: int) -> Tensor:
    return torch.randn(BATCH, *shape)


def _tokens(vocabulary: int, length: int) -> Tensor:
    return torch.randint(vocabulary, (BATCH, length))


@_case()
def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3, bias=False)), _batch(5)


@_case()
def sequence_mlp():
    layers = nn.Linear(5, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 3), nn.RMSNorm(3)
    return nn.Sequential(*layers), _batch(2, 3, 5)


@_case()
def reused_module():
    def forward(net, x):
        return net.head(net.cell(net.cell(x).tanh()).tanh())

    return Net(forward, cell=nn.Linear(5, 5), head=nn.Linear(5, 2)), _batch(5)


@_case()
def tied_linears():
    first, second = nn.Linear(5, 5), nn.Linear(5, 5)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second), _batch(5)


@_case()
def tied_embedding():
    embed, head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
    head.weight = embed.weight
    return nn.Sequential(embed, nn.Linear(6, 6), nn.Tanh(), head), _tokens(11, 3)


@_case()
def frozen():
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))
    model[0].requires_grad_(False)
    model[2].weight.requires_grad_(False)
    model[4].bias.requires_grad_(False)
    return model, _batch(5)


@_case()
def unused_parameter():
    def forward(net, x):
        net.discarded(x)
        return net.used(x).tanh()

    parts = {name: nn.Linear(5, 3) for name in ("used", "discarded", "never_called")}
    return Net(forward, spare=nn.Parameter(torch.randn(3)), **parts), _batch(5)


@_case()
def nested_inputs():
    def forward(net, batch):
        hidden = net.left(input=batch["pair"][0]) * net.right(batch["pair"][1]).sigmoid()
        return {"logits": hidden * batch["scale"], "extra": [hidden.sin()], "note": "text"}

    batch = {"pair": (_batch(5), _batch(2)), "scale": 2.0}
    return Net(forward, left=nn.Linear(5, 3), right=nn.Linear(2, 3)), batch


@_case()
def inplace_relu():
    layers = nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 3), nn.ReLU(inplace=True)
    return nn.Sequential(*layers), _batch(3, 5)


@_case()
def inplace_residual():
    def forward(net, x):
        x = net.stem(x)
        x += net.frozen(x)
        return net.head(x.tanh())

    fixed = nn.Linear(6, 6).requires_grad_(False)
    return Net(forward, stem=nn.Linear(5, 6), frozen=fixed, head=nn.Linear(6, 2)), _batch(5)


@_case()
def weight_used_outside():
    def forward(net, x):
        return F.linear(net.encode(x).tanh(), net.encode.weight.T)

    return Net(forward, encode=nn.Linear(5, 3)), _batch(5)


@_case()
def einsum_envelope():
    def forward(net, x):
        envelope = torch.einsum("bnd,dk->bnk", x.square(), net.decay).neg().exp()
        return net.orbitals(x) * envelope

    return Net(forward, orbitals=nn.Linear(2, 3), decay=nn.Parameter(torch.rand(2, 3))), _batch(
        3, 2
    )


@_case(independent=False)
def conv_batchnorm():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 3)), _batch(2, 6, 6)


@_case()
def grouped_conv():
    first = nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1, groups=2, padding_mode="reflect")
    last = nn.Conv1d(6, 6, 3, dilation=2, padding="same", groups=6, bias=False)
    return nn.Sequential(first, nn.GroupNorm(2, 6), nn.SiLU(), nn.Flatten(2), last), _batch(4, 5, 4)


@_case()
def dropout():
    return nn.Sequential(nn.Linear(5, 16), nn.GELU(), nn.Dropout(0.3), nn.Linear(16, 3)), _batch(5)


@_case()
def attention():
    def forward(net, x):
        return net.attend(x, x, x)[0].tanh()

    return Net(forward, attend=nn.MultiheadAttention(6, 2, batch_first=True)), _batch(3, 6)


@_case()
def cross_attention():
    def forward(net, x, keys, values):
        x, keys, values = (t.transpose(0, 1) for t in (x, keys, values))
        return net.attend(x, keys, values, need_weights=False)[0].transpose(0, 1)

    attend = nn.MultiheadAttention(6, 2, kdim=3, vdim=5)
    return Net(forward, attend=attend), _batch(3, 6), _batch(2, 3), _batch(2, 5)


@_case()
def transformer():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.Embedding(11, 8), block, nn.Linear(8, 11)), _tokens(11, 5)


@_case()
def lstm():
    def forward(net, x):
        return net.head(net.rnn(x)[0][:, -1])

    return Net(forward, rnn=nn.LSTM(5, 6, batch_first=True), head=nn.Linear(6, 2)), _batch(3, 5)


@_case()
def embedding():
    def forward(net, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return net.head((net.words(tokens) + net.places(positions)).tanh())

    words, places = nn.Embedding(7, 5, padding_idx=0), nn.Embedding(6, 5)
    return Net(forward, words=words, places=places, head=nn.Linear(5, 2)), _tokens(7, 6)

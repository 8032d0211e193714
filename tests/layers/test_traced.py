"""Parameters without a rule: quick where the graph shows their use, and else with a warning."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import retape
from retape import RetapeWarning, capture_layers
from tests.layers.oracle import backward_passes, example_gradients
from tests.zoo import Net

BATCH = 12  # enough for the slow way to warn, which fails a test


def check(model, run):
    """Compare with the oracle, in few backward passes, and return K-FAC's blocks."""
    for _ in range(2):
        with capture_layers(model) as layers:
            losses = run().sin().flatten(1).sum(1)
        expected, opt = example_gradients(model, losses), retape.optim.KFAC(model)
        with backward_passes() as passes:
            actual = layers.per_example_grad(losses)
        assert sum(loss is losses for loss in passes) <= 2
        assert_close(actual, expected)
        opt.backward(layers, losses)
    for name, block in opt.blocks().items():
        if block.kind == "diagonal":
            assert_close(block.diagonal, expected[name].square().mean(0))
    return opt.blocks()


@pytest.mark.parametrize("length", [3, BATCH])
@pytest.mark.parametrize(
    "join",
    [
        lambda x, p: x + p[:, : x.shape[1]],
        lambda x, p: x.clone().sub_(p[0, : x.shape[1]], alpha=2),
        lambda x, p: x * p[0, 0].exp() / (2 + p[0, 1].tanh()),
        lambda x, p: torch.cat([p[:, :1].expand(len(x), -1, -1), x], 1),
        lambda x, p: torch.cat([p.repeat(len(x), 1, 1), x], 1),
        lambda x, p: (x.transpose(0, 1) + p[0, : x.shape[1], None]).transpose(0, 1),
        lambda x, p: torch.where(x > 0, x, p[0, 0]),
    ],
)
def test_a_parameter_of_the_root_with_dropout(join, length, device):
    def forward(net, x):
        return net.head(F.dropout(join(net.stem(x), net.position), 0.2))

    position = nn.Parameter(torch.randn(1, BATCH + 1, 4))
    model = Net(forward, stem=nn.Linear(2, 4), position=position, head=nn.Linear(4, 2))
    x = torch.randn(BATCH, length, 2, device=device, dtype=torch.float64)
    assert check(model.to(x), lambda: model(x))["position"].note == "no layer rule"


@pytest.mark.parametrize("length", [3, BATCH])
def test_a_table_of_positions(length, device):
    def forward(net, x):
        return F.dropout(x + 2 * net.places(torch.arange(length, device=device))[None])

    model = Net(forward, places=nn.Embedding(BATCH, 4))
    x = torch.randn(BATCH, length, 4, device=device, dtype=torch.float64)
    check(model.to(x), lambda: model(x))


def residual(model, x):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    rows = [torch.autograd.grad(s.sum(), x, create_graph=True)[0] for s in slope.T]
    return (rows[0][:, 0] + rows[1][:, 1])[:, None]


def test_the_residual_of_a_pde_keeps_its_kronecker_blocks(device):
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(BATCH, 2, device=device, dtype=torch.float64, requires_grad=True)
    blocks = check(model.to(x), lambda: residual(model, x))
    assert len(blocks) == 5 and {block.kind for block in blocks.values()} == {"kronecker"}


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w,
        lambda x, w: (w.T @ x.T).T,
        lambda x, w: F.linear(x, w.permute(1, 0)),
        lambda x, w: (x @ w).tanh() @ w.transpose(-1, 0),
        lambda x, w: F.embedding((x > 0).long(), w, padding_idx=0).sum(1) @ w.T,
    ],
)
@pytest.mark.parametrize("wrap", ["plain", "checkpoint", "tape"])
def test_products_with_a_bare_weight(product, wrap, device):
    def forward(net, x):
        return F.dropout(product(x.sin(), net.weight), 0.1) * net.gain

    weight, gain = nn.Parameter(torch.randn(3, 4)), nn.Parameter(torch.randn(()))
    model = Net(forward, weight=weight, gain=gain)
    x = torch.randn(BATCH, 3, device=device, dtype=torch.float64)

    def run():
        if wrap == "tape":
            with retape.Tape(retape.Rule(retape.Recompute())):
                return model(x)
        return checkpoint(model, x, use_reentrant=False) if wrap == "checkpoint" else model(x)

    assert check(model.to(x), run)["weight"].kind == "kronecker"


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_recurrent_cells(kind, device):
    cell, xs = kind(3, 4), torch.randn(3, BATCH, 3, device=device, dtype=torch.float64)

    def run():
        state = None
        for x in xs:
            state = cell(x, state)
        return state[0] if kind is nn.LSTMCell else state

    blocks = check(cell.to(xs), run)
    assert blocks["weight_ih"].kind == blocks["weight_hh"].kind == "kronecker"
    assert blocks["bias_ih"] is blocks["weight_ih"] and blocks["bias_hh"] is blocks["weight_hh"]


def test_a_cell_has_the_blocks_of_the_linear_layers_that_it_is_made_of(device):
    cell, ih, hh = nn.RNNCell(3, 4).to(device), nn.Linear(3, 4), nn.Linear(4, 4)
    ih.weight, ih.bias, hh.weight, hh.bias = (
        cell.weight_ih,
        cell.bias_ih,
        cell.weight_hh,
        cell.bias_hh,
    )
    twin = Net(lambda net, x, h: (net.ih(x) + net.hh(h)).tanh(), ih=ih, hh=hh)
    xs, factors = torch.randn(3, BATCH, 3, device=device), []
    for model, names in ((cell, ("weight_ih", "weight_hh")), (twin, ("ih.weight", "hh.weight"))):
        opt, state = retape.optim.KFAC(model), xs.new_zeros(BATCH, 4)
        with capture_layers(model) as layers:
            for x in xs:
                state = model(x, state)
        opt.update_curvature(layers, state.square().sum(1))
        factors.append(
            [(opt.blocks()[n].input_factor, opt.blocks()[n].output_factor) for n in names]
        )
    assert_close(*factors)


def test_a_recurrent_layer(device):
    layer, xs = nn.GRU(3, 4), torch.randn(2, BATCH, 3, dtype=torch.float64)
    assert (
        check(layer.double(), lambda: layer(xs)[0].transpose(0, 1))["weight_hh_l0"].kind
        == "kronecker"
    )


def test_a_broadcast_that_feeds_another_is_not_counted_twice(device):
    def forward(net, x):
        return x * ((x * net.gain).mean(0) + net.gain)

    model = Net(forward, gain=nn.Parameter(torch.randn(3))).to(device)
    with capture_layers(model) as layers:
        losses = model(torch.randn(4, 3, device=device)).sum(1)
    assert_close(layers.per_example_grad(losses), example_gradients(model, losses))


def test_the_slow_way_warns_once(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh()).to(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RetapeWarning)
        for _ in range(2):
            with capture_layers(model) as layers:
                losses = model(torch.randn(BATCH, 3, device=device)).sum(1)
            layers.per_example_norms(losses)
    (message,) = (str(warning.message) for warning in caught)
    assert "'0.weight', '0.bias' take one backward pass" in message and "GroupNorm" in message

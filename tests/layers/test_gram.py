"""Norms and Gram matrices against dense per-example gradients."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from retape import Recompute, RetapeError, Rule, Tape, capture_layers
from retape._core.pytree import tensors
from retape.layers import factored
from retape.layers.factored import Outer
from tests.layers.oracle import check_derivatives, in_double, jacobian
from tests.zoo import ZOO, Net


def check(model, run, **tolerance):
    with capture_layers(model) as layers:
        losses = run()
    rows = jacobian(model, losses)
    assert_close(layers.per_example_norms(losses).double(), rows.norm(dim=1), **tolerance)
    assert_close(layers.gram(losses).double(), rows @ rows.T, **tolerance)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("name", ZOO)
def test_zoo(name, device):
    case = in_double(name, device)
    check(case.model, case.per_example)
    case = ZOO[name](device)
    check(case.model, case.per_example, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("positions", [1, 2, 9])
@pytest.mark.parametrize("tied", [False, True])
def test_wide_layers_in_bands_and_chunks(positions, tied, device, monkeypatch):
    monkeypatch.setattr(factored, "_BAND", 3)
    monkeypatch.setattr(factored, "_CHUNK_ELEMENTS", 50)
    embed, head = nn.Embedding(60, 48, padding_idx=0), nn.Linear(48, 60)
    if tied:
        head.weight = embed.weight
    parts = {"embed": embed, "mix": nn.Conv1d(48, 48, 1, groups=2), "head": head}
    model = Net(lambda net, x: net.head(net.mix(net.embed(x).mT).mT.tanh()), **parts)
    model.to(device, torch.float64)
    tokens = torch.randint(4, (7, positions), device=device)
    check(model, lambda: model(tokens).sin().sum((1, 2)))


@pytest.mark.parametrize("name", ZOO)
def test_derivatives_over_the_zoo(name, device):
    case = in_double(name, device)
    with sdpa_kernel(SDPBackend.MATH), capture_layers(case.model) as layers:
        losses = case.per_example()
    check_derivatives(case.model, layers, losses)


@pytest.mark.parametrize("wrap", ["plain", "checkpoint", "tape"])
@pytest.mark.parametrize("positions", [1, 2])
def test_derivatives_of_factored_layers_and_with_respect_to_data(positions, wrap, device):
    def forward(net, tokens, shift):
        hidden = (net.embed(tokens) + shift) * net.gain.exp()
        return net.head(net.mix(hidden).tanh() @ net.matrix)

    parts = {"embed": nn.Embedding(20, 16), "mix": nn.Linear(16, 16), "head": nn.Linear(16, 20)}
    parts["head"].weight = parts["embed"].weight
    bare = {"gain": nn.Parameter(torch.rand(16)), "matrix": nn.Parameter(torch.rand(16, 16) / 16)}
    model = Net(forward, **parts, **bare).to(device, torch.float64)
    tokens = torch.randint(20, (5, positions), device=device)
    shift = torch.randn(5, positions, 16).to(model.gain).requires_grad_()
    run = (
        functools.partial(checkpoint, model, use_reentrant=False) if wrap == "checkpoint" else model
    )
    tape = Tape(Rule(Recompute())) if wrap == "tape" else contextlib.nullcontext()
    with tape, capture_layers(model) as layers:
        losses = run(tokens, shift).sin().sum((1, 2))
    check_derivatives(model, layers, losses, [shift])


def test_the_derivative_of_a_norm_of_zero(device):
    layer, x = nn.Linear(3, 2).to(device), torch.randn(3, 3, device=device)
    with capture_layers(layer) as layers:
        losses = layer(x).square().sum(1) * x.new_tensor([1, 0, 1])
    norms = layers.per_example_norms(losses, create_graph=True)
    grads = [
        torch.autograd.grad(n.sum(), layer.weight, retain_graph=True) for n in (norms, norms[::2])
    ]
    assert norms[1] == 0
    assert_close(*grads)


def test_results_have_no_graph_by_default(device):
    case = ZOO["einsum_envelope"](device)
    with capture_layers(case.model) as layers:
        losses = case.per_example()
    results = layers.gram(losses), layers.per_example_norms(losses), layers.per_example_grad(losses)
    assert not any(t.requires_grad for t in tensors((results, layers.grad(losses.sum()))))


def test_terms_that_nearly_cancel(device):
    """The products of a second difference's terms would cancel seven digits."""
    hidden = nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    model = nn.Sequential(*hidden, nn.Linear(64, 1)).to(device)
    x, h = torch.rand(8, 1, device=device), 0.02
    with capture_layers(model) as layers:
        losses = (model(x + h) - 2 * model(x) + model(x - h))[:, 0] / h**2
    rows = jacobian(model, losses)
    assert_close(layers.per_example_norms(losses).double(), rows.norm(dim=1), rtol=1e-3, atol=0)
    assert (layers.gram(losses) - rows @ rows.T).norm() < 1e-3 * (rows @ rows.T).norm()


def test_an_empty_batch(device):
    layer = nn.Linear(3, 2).to(device)
    with capture_layers(layer) as layers:
        losses = layer(torch.randn(0, 3, device=device)).sum(1)
    assert layers.per_example_grad(losses)["weight"].shape == (0, 2, 3)
    assert layers.gram(losses).shape == (0, 0)
    assert layers.per_example_norms(losses).shape == (0,)


def test_complex_parameters_count_as_pairs_of_real_ones(device):
    model = nn.Linear(3, 2, dtype=torch.complex128).to(device)
    x = torch.randn(5, 3, dtype=torch.complex128, device=device)
    check(model, lambda: model(x).cosh().abs().sum(1))


def test_half_precision_gives_single(device):
    model = nn.Linear(3, 2).to(device, torch.bfloat16)
    with capture_layers(model) as layers:
        losses = model(torch.randn(5, 3).to(model.weight)).sum(1)
    assert layers.gram(losses).dtype == layers.per_example_norms(losses).dtype == torch.float32


def test_nothing_trainable_gives_zeros(device):
    model = nn.Linear(3, 2).to(device).requires_grad_(False)
    with capture_layers(model) as layers:
        losses = model(torch.randn(5, 3, device=device, requires_grad=True)).sum(1)
    assert_close(layers.gram(losses), losses.new_zeros(5, 5))
    with pytest.raises(RetapeError, match=r"shape \(B,\)"):
        layers.per_example_norms(losses.sum())


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_per_example_gradients_are_not_formed(device):
    model = nn.Sequential(nn.Embedding(90, 80), nn.Linear(80, 90)).to(device)
    with capture_layers(model) as layers:
        losses = model(torch.randint(90, (16, 2), device=device)).square().sum((1, 2))
    with Largest() as largest:
        layers.per_example_norms(losses), layers.gram(losses)
    assert largest.elements <= 80 * 90


def test_clipping_equals_a_loop_over_examples(device):
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3)).to(device)
    twin = copy.deepcopy(model)
    x, y = torch.randn(8, 4, device=device), torch.randint(3, (8,), device=device)
    with capture_layers(model) as layers:
        losses = F.cross_entropy(model(x), y, reduction="none")
    factors = (1.5 / layers.per_example_norms(losses)).clamp(max=1)
    (factors * losses).sum().backward()
    assert factors.min() < 1 == factors.max()
    total = 0
    for example in zip(x, y, strict=True):
        twin.zero_grad()
        F.cross_entropy(twin(example[0]), example[1]).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.5)
        total = total + torch.cat([p.grad.flatten() for p in twin.parameters()])
    assert_close(torch.cat([p.grad.flatten() for p in model.parameters()]), total)


@pytest.mark.parametrize("positions", [0, 1, 3])
def test_the_algebra_of_factored_gradients(positions):
    def term(examples, length, one_hot):
        left = torch.randn(examples, 1, length, 30).double()
        left = torch.randint(30, (examples, 1, length)) if one_hot else left
        return Outer(left, torch.randn(examples, 1, length, 40).double(), 30)

    def formed(terms):
        lefts = [F.one_hot(t.left, 30).double() if t.one_hot else t.left for t in terms]
        products = [
            torch.einsum("bgtm,bgtn->bmn", x, t.right) for x, t in zip(lefts, terms, strict=True)
        ]
        return sum(products).flatten(1)

    batches = [
        [term(n, positions + extra, kind) for kind in (0, 1, 0)] for n, extra in ((2, 0), (3, 1))
    ]
    grads = factored.stacked([factored.combined(terms) for terms in batches])
    rows = torch.cat([formed(terms) for terms in batches])
    vector, weights = torch.randn(1200).double(), torch.randn(5).double()
    assert isinstance(grads, list)
    assert_close(factored.dense(grads), rows)
    assert_close(factored.gram(grads), rows @ rows.T)
    assert_close(factored.squared_norms(grads), rows.square().sum(1))
    assert_close(factored.sum_of_squares(grads), rows.square().sum(0))
    assert_close(factored.dot(grads, vector), rows @ vector)
    assert_close(factored.weighted_sum(grads, weights), weights @ rows)


@pytest.mark.parametrize("layout", ["time first", "packed"])
def test_gradients_of_zero_have_derivatives(layout, device):
    """As in LoRA, the first layer gets no gradient while the second is zero."""
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 3)).double().to(device)
    nn.init.zeros_(model[1].weight)
    x = torch.randn(4, 4, 3, dtype=torch.float64, device=device)
    with capture_layers(model) as layers:
        terms = (model(x) + 1).sin().sum(2)
    if layout == "packed":
        owners = torch.repeat_interleave(torch.tensor([1, 7, 3, 5], device=device))
        losses = terms.new_zeros(4).index_add(0, owners, terms.flatten())
    else:
        losses = terms.sum(0)
    check_derivatives(model, layers, losses)


@pytest.mark.parametrize("routed", [False, True])
def test_a_row_with_no_residual_has_derivatives(routed, device):
    experts = Net(lambda net, x: x @ net.stack[1], stack=nn.Parameter(torch.randn(2, 3, 1)))
    model = (experts if routed else nn.Linear(3, 1)).double().to(device)
    owners = torch.tensor([0, 0, 1, 1, 2, 2] if routed else [0, 1, 1, 1, 2, 2], device=device)
    with capture_layers(model) as layers:
        y = model(torch.randn(6, 3, dtype=torch.float64, device=device))[:, 0]
    targets = y.detach() + torch.tensor([1, 0, 1, 1, 1, 1], device=device)
    losses = y.new_zeros(3).index_add(0, owners, (y - targets).square())
    check_derivatives(model, layers, losses)


def test_masked_rows_keep_derivatives_quick(device):
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1)).double().to(device)
    owners = torch.repeat_interleave(torch.arange(1, 13, device=device))
    with capture_layers(model) as layers:
        y = model(torch.randn(len(owners), 3, dtype=torch.float64, device=device))[:, 0]
    losses = y.new_zeros(12).index_add(0, owners[:-5], y[:-5].square())
    check_derivatives(model, layers, losses)  # the slow way would warn

"""Blocks against the exact Fisher where theory makes them equal, and against their definition."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from retape import RetapeError, capture_layers
from retape.optim import KFAC, sampled_cross_entropy, sampled_squared_error
from retape.optim.gram import gram, pack, packed_diagonal, unpack
from tests.layers.oracle import example_gradients
from tests.optim.helpers import dense
from tests.zoo import ZOO, Net


def exact(block, gradients, transposed=False):
    parts = [gradients[name].mT if transposed else gradients[name] for name in block.parameters]
    rows = torch.cat([g.reshape(*g.shape[:2], -1) for g in parts], 2).flatten(1)
    return rows.T @ rows / len(rows)


def measure(model, run, **options):
    opt = KFAC(model, **options)
    with capture_layers(model) as layers:
        losses = run()
    opt.update_curvature(layers, losses)
    return opt.blocks(), example_gradients(model, losses)


def test_one_example(device):
    convolution = nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Tanh()
    model = nn.Sequential(*convolution, nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device)
    x = torch.randn(1, 2, 3, 3, device=device)
    blocks, gradients = measure(model, lambda: model(x).square().sum(1))
    assert len(blocks) == 6
    for block in blocks.values():
        assert_close(dense(block), exact(block, gradients))


def test_one_example_through_embedding_and_attention(device):
    def forward(net, tokens):
        x = net.embed(tokens)
        return net.attend(x, x, x)[0].square().sum((0, 2))

    model = Net(forward, embed=nn.Embedding(5, 4), attend=nn.MultiheadAttention(4, 2)).to(device)
    blocks, gradients = measure(model, lambda: model(torch.tensor([[3]], device=device)))
    for name, block in blocks.items():
        assert_close(dense(block), exact(block, gradients, transposed=name == "embed.weight"))


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_deep_linear_network_gives_the_gauss_newton_blocks(sharing, device):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5, bias=False), nn.Linear(5, 2)).to(device)
    x = torch.randn(6, 3, 3, device=device)
    opt = KFAC(model, sharing=sharing)
    with capture_layers(model) as layers:
        out = model(x).mean(1) if sharing == "reduce" else model(x).flatten(1)
    for column in out.T:
        opt.update_curvature(layers, column)
    gradients = example_gradients(model, out.flatten())
    for block in opt.blocks().values():
        assert_close(dense(block), exact(block, gradients))


@pytest.mark.parametrize("kind", ["conv", "embedding"])
def test_reduce_is_exact_under_average_pooling(kind, device):
    if kind == "conv":
        layer, x = nn.Conv2d(2, 3, 2, padding=1), torch.randn(5, 2, 4, 4)
    else:
        layer, x = nn.Embedding(4, 3), torch.randint(4, (5, 3, 2))
    layer, x, dims = layer.to(device), x.to(device), (2, 3) if kind == "conv" else (1, 2)
    direction = torch.randn(3, device=device)
    blocks, gradients = measure(layer, lambda: layer(x).mean(dims) @ direction, sharing="reduce")
    assert_close(dense(blocks["weight"]), exact(blocks["weight"], gradients, kind == "embedding"))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (3, 2), "stride": (1, 2), "groups": 2},
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 2, "stride": 2, "dilation": 2},
        {"kernel_size": 3, "dilation": 2, "padding": 2, "groups": 4},
        {"kernel_size": 1},
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("limit", [4096, 0])
def test_convolution_factors_match_unfolded_patches(options, layout, limit, device):
    layer = nn.Conv2d(4, 8, **options).to(device)
    x = torch.randn(3, 4, 7, 6, device=device).contiguous(memory_format=layout)
    blocks, _ = measure(layer, lambda: layer(x).square().sum((1, 2, 3)) / 2, max_factor_size=limit)
    a = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    a = F.pad(a.unflatten(1, (layer.groups, -1)), (0, 0, 0, 1), value=1)
    g = layer(x).flatten(2).unflatten(1, (layer.groups, -1))
    expected = [(a @ a.mT).mean(0) / a.shape[-1], (g @ g.mT).mean(0)]
    if limit == 0:
        expected = [factor.diagonal(dim1=1, dim2=2) for factor in expected]
    assert_close([blocks["weight"].input_factor, blocks["weight"].output_factor], expected)


@pytest.mark.parametrize(("width", "bias"), [(447, True), (448, False), (560, False), (784, True)])
def test_wide_factors_are_packed(width, bias, device):
    x = torch.randn(7, width, device=device)
    padded = F.pad(x, (0, int(bias)), value=1)
    packed, expected = gram(x, 1, 1, True, bias), (padded.T @ padded)[None]
    assert packed.numel() < 0.7 * expected.numel()
    assert_close(unpack(packed, width, bias, 7), expected / 7)
    assert_close(packed, pack(expected[:, :width, :width], expected[:, -1, :-1] if bias else None))
    diagonal = torch.cat(packed_diagonal(packed, width), 1)
    assert_close(diagonal, expected.diagonal(dim1=1, dim2=2)[:, :width])


@pytest.mark.parametrize("rank", [1, 3])
def test_sliding_windows_of_other_ranks(rank, device):
    x = torch.randn(2, 4, *[5] * rank, device=device)
    for dim in range(rank):
        x = x.unfold(2 + dim, 2, 1)
    x = x.movedim(1, rank + 1)
    rows = F.pad(x.reshape(-1, 2, 2 * 2**rank), (0, 1), value=1).transpose(0, 1)
    actual = unpack(gram(x, rank + 1, 2, True, True), 2 * 2**rank, True, rows.shape[1])
    assert_close(actual, rows.mT @ rows / rows.shape[1])


def test_reuse_and_tying_count_every_use_in_one_block(device):
    first, second = nn.Linear(3, 3).to(device), nn.Linear(3, 3).to(device)
    second.weight, second.bias = first.weight, first.bias
    x = torch.randn(5, 2, 3, device=device)
    both = nn.ModuleList([first, second])
    expected, _ = measure(both, lambda: first(x).sin().sum((1, 2)))
    for other in (first, second):
        blocks, _ = measure(both, lambda f=other: (first(x[:, 0]).sin() + f(x[:, 1]).sin()).sum(1))
        assert list(blocks) == ["0.weight", "0.bias"]
        assert_close(dense(blocks["0.weight"]), dense(expected["0.weight"]))


def test_embedding_tied_to_a_head_keeps_the_marginals_of_both_uses(device):
    case = ZOO["tied_embedding"](device)
    tied = dense(measure(case.model, case.per_example)[0]["0.weight"]).view(11, 6, 11, 6)
    case.model[3].weight = nn.Parameter(case.model[0].weight.detach().clone())
    apart, _ = measure(case.model, case.per_example)
    total = dense(apart["3.weight"]).view(11, 6, 11, 6)
    total = total + dense(apart["0.weight"]).view(6, 11, 6, 11).permute(1, 0, 3, 2)
    for trace in ("vivj->ij", "viwi->vw"):
        assert_close(torch.einsum(trace, tied), torch.einsum(trace, total))


def test_rows_that_examples_share_are_unbiased(device):
    layer = nn.Linear(2, 2).to(device)
    x, slopes = torch.randn(1, 2, device=device), 1 + torch.rand(4, 2, device=device)
    opt = KFAC(layer)
    with capture_layers(layer) as layers:
        losses = (layer(x) * slopes).sum(1)
    for _ in range(400):
        opt.update_curvature(layers, losses)
    block = opt.blocks()["weight"]
    assert_close(dense(block), exact(block, example_gradients(layer, losses)), rtol=0.2, atol=0)


def test_other_passes_in_the_block_do_not_pollute(device):
    case = ZOO["mlp"](device)

    def with_sampler_and_laplacian():
        x = (9 * case.inputs[0]).requires_grad_()
        with torch.no_grad():
            case.model(x)
        (slope,) = torch.autograd.grad(case.model(x).sum(), x, create_graph=True)
        torch.autograd.grad(slope.sum(), x)
        return case.per_example()

    noisy, clean = (
        measure(case.model, run)[0] for run in (with_sampler_and_laplacian, case.per_example)
    )
    assert_close([dense(b) for b in noisy.values()], [dense(b) for b in clean.values()])


def test_a_vocabulary_gets_a_diagonal_factor(device):
    case = ZOO["tied_embedding"](device)
    full, small = (measure(case.model, case.per_example, max_factor_size=n)[0] for n in (11, 10))
    assert_close(small["0.weight"].output_factor[0], full["0.weight"].output_factor[0].diag())
    assert_close(small["0.weight"].input_factor, full["0.weight"].input_factor)
    assert str(small["0.weight"]) == "kronecker diag 11 x 6, expand"


def test_sampled_losses_give_the_true_fisher(device):
    logits = torch.tensor([1.0, -torch.inf, 0.0, 0.5], device=device)
    p, many = logits.softmax(0), logits.repeat(40_000, 1).requires_grad_()
    (g,) = torch.autograd.grad(sampled_cross_entropy(many).sum(), many)
    assert_close(g.T @ g / len(g), p.diag() - p.outer(p), rtol=0, atol=0.01)
    many = torch.full((40_000, 3), 1e9, device=device, requires_grad=True)
    (g,) = torch.autograd.grad(sampled_squared_error(many).sum(), many)
    assert_close(g.T @ g / len(g), torch.eye(3, device=device), rtol=0, atol=0.03)


def test_sampled_losses_with_positions_and_masks(device):
    logits = torch.randn(2, 5, 3, device=device, requires_grad=True)
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]], device=device)
    losses = [
        sampled_cross_entropy(
            logits, dim=1, mask=mask, generator=torch.Generator(device).manual_seed(3)
        )
        for _ in range(2)
    ]
    assert losses[0].shape == (2,) and torch.equal(*losses)
    assert torch.equal(torch.autograd.grad(losses[0].sum(), logits)[0].any(1), mask.bool())
    with pytest.raises(RetapeError, match="one entry for each loss term"):
        sampled_cross_entropy(logits, dim=-1, mask=mask)
    with pytest.raises(RetapeError, match="got list"):
        sampled_cross_entropy(logits, dim=1, mask=mask.tolist())
    with pytest.raises(RetapeError, match="floating-point"):
        sampled_squared_error(mask)


@pytest.mark.parametrize("shape", [(40_000,), (40_000, 1), (20_000, 2, 1)])
def test_a_single_logit_is_that_of_a_sigmoid(shape, device):
    logits = torch.full(shape, 0.8, device=device, requires_grad=True)
    losses = sampled_cross_entropy(logits)
    (g,) = torch.autograd.grad(losses.sum(), logits)
    p = logits.detach().sigmoid()
    labels = (p - g).round()
    terms = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    assert_close(losses, terms.view(len(terms), -1).sum(1))
    assert_close(g.square().mean(), (p * (1 - p)).mean(), rtol=0.02, atol=0)


def image(conv, x):
    return F.conv2d(torch.stack([x, -x], 2), conv.weight[..., None])


@pytest.mark.parametrize(
    ("head", "ambiguous"),
    [
        (lambda linear, conv, x: linear(x), False),
        (lambda linear, conv, x: (linear(x) / 3).tanh()[:, :-1].double(), False),
        (lambda linear, conv, x: linear(x.transpose(0, 1)).transpose(0, 1), False),
        (lambda linear, conv, x: linear(conv(x).relu()), False),
        (lambda linear, conv, x: torch.stack([linear(step) for step in x.unbind(1)], 1), False),
        (lambda linear, conv, x: conv(x).permute(0, 2, 1), False),
        (lambda linear, conv, x: torch.einsum("btd,vd->btv", x, linear.weight), False),
        (lambda linear, conv, x: image(conv, x).flatten(2).transpose(1, 2), False),
        (lambda linear, conv, x: linear(torch.stack([x, x], 2)).mean(2), False),
        (lambda linear, conv, x: torch.einsum("btd,vd->bvt", x, linear.weight), True),
        (lambda linear, conv, x: torch.stack([linear(step) for step in x.unbind(1)], 2), True),
        (lambda linear, conv, x: torch.einsum("vd,bdt->bvt", linear.weight, x), True),
        (lambda linear, conv, x: image(conv, x).mean(2), True),
        (lambda linear, conv, x: image(conv, x)[:, :, 0], True),
        (lambda linear, conv, x: conv(x), True),
        (lambda linear, conv, x: linear(x[:, 0]).view(4, 2, 2), True),
        (lambda linear, conv, x: linear(x).view(4, 2, 8).tanh(), True),
        (lambda linear, conv, x: linear(x.flatten(0, 1)).view(4, 4, 4), False),
        (lambda linear, conv, x: linear(x[:, 0])[..., None], False),
        (lambda linear, conv, x: F.interpolate(2 * conv(linear(x)), 9)[..., 1:], True),
        (lambda linear, conv, x: F.max_pool1d(conv(x), 2), True),
        (lambda linear, conv, x: F.conv_transpose1d(x, conv.weight), True),
        (lambda linear, conv, x: linear(x).mT.contiguous(), True),
        (lambda linear, conv, x: linear(x[:, None]), True),
    ],
)
def test_the_class_dimension_is_not_guessed(head, ambiguous, device):
    parts = nn.Linear(4, 4), nn.Conv1d(4, 4, 1), torch.randn(4, 4, 4)
    logits = head(*(part.to(device) for part in parts))

    def sampled(logits, **options):
        generator = torch.Generator(device).manual_seed(0)
        return sampled_cross_entropy(logits, generator=generator, **options)

    assert_close(sampled(logits, dim=1), sampled(logits.movedim(1, -1), dim=-1))
    if ambiguous:
        with pytest.raises(RetapeError, match="Pass dim=1 or dim=-1"):
            sampled(logits)
    else:
        assert_close(sampled(logits), sampled(logits, dim=-1))


@pytest.mark.parametrize("dim", [0, -2, 2, 1.0])
def test_a_dimension_that_cannot_hold_classes(dim):
    with pytest.raises(RetapeError, match="not a class dimension"):
        sampled_cross_entropy(torch.randn(3, 4), dim=dim)

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from retape import RetapeError, RetapeWarning, capture_layers
from retape.optim import KFAC, SR, NonFiniteError
from retape.optim.blocks import invert
from tests.layers.oracle import backward_passes, example_gradients
from tests.optim.helpers import dense, feed, same, saved, train, twins
from tests.zoo import ZOO, Net


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("name", ZOO)
def test_zoo_trains(name, sharing, device):
    case = ZOO[name](device)
    opt = KFAC(case.model, damping=1e-2, sharing=sharing)
    first = train(case, opt)
    assert train(case, opt, 12) < first


def test_steps_match_dense_algebra_with_two_losses(device):
    layer = nn.Linear(3, 2).to(device, torch.float64)
    opt = KFAC(layer, 0.1, 0.01, momentum=0.5, weight_decay=0.2, decay=0.9, invert_every=2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    theta = torch.cat([layer.weight, layer.bias[:, None]], 1).detach()
    sum_a = sum_g = mass = velocity = 0
    clipped = set()
    for step in range(6):
        x = torch.randn(8, 3, device=device, dtype=torch.float64)
        opt.zero_grad()
        with capture_layers(layer) as layers:
            out = layer(x)
        opt.update_curvature(layers, out.sin().sum(1))
        assert layer.weight.grad is None
        out.square().mean().backward()
        opt.step()
        schedule.step()

        a, lr = F.pad(x, (0, 1), value=1), 0.1 * 0.5**step
        g, gradient = (a @ theta.T).cos(), (2 * (a @ theta.T).T @ a / 16).flatten()
        sum_a, sum_g, mass = 0.9 * sum_a + a.T @ a / 8, 0.9 * sum_g + g.T @ g / 8, 0.9 * mass + 1
        if step % 2 == 0:
            pi = (sum_a.diag().mean() / sum_g.diag().mean()).sqrt()
            eye = torch.eye(4, device=device, dtype=torch.float64)
            fisher = torch.kron(
                sum_g / mass + 0.1 / pi * eye[:2, :2], sum_a / mass + 0.1 * pi * eye
            )
        direction = torch.linalg.solve(fisher, gradient)
        shrink = min(1, math.sqrt(1e-3 / (lr**2 * direction @ gradient)))
        clipped.add(shrink < 1)
        velocity = 0.5 * velocity + shrink * direction.view(2, 4)
        theta = (1 - lr * 0.2) * theta - lr * velocity
        assert_close((layer.weight, layer.bias), (theta[:, :3], theta[:, 3]))
    assert clipped == {False, True}


@pytest.mark.parametrize("limit", [4096, 4])
@pytest.mark.parametrize("name", ["grouped_conv", "transformer", "tied_embedding", "frozen"])
def test_every_kind_of_block_is_inverted_in_its_own_layout(name, limit, device):
    case, start = twins(name, device)
    opt = KFAC(case.model, 1.0, 0.01, norm_constraint=None, max_factor_size=limit)
    train(case, opt)
    after, before = dict(case.model.named_parameters()), dict(start.model.named_parameters())
    for block in set(opt.blocks().values()):
        pairs = [(before[n] - after[n], after[n].grad) for n in block.parameters]
        if block.kind == "diagonal":
            assert_close(pairs[0][0] * (block.diagonal + 0.01), pairs[0][1])
            continue
        if name == "transformer" and block.parameters == ("0.weight",):
            pairs = [(move.T, gradient.T) for move, gradient in pairs]
        a, g = (
            f if f.dim() == 3 else f.diag_embed() for f in (block.input_factor, block.output_factor)
        )
        move, gradient = (
            torch.cat([t.reshape(*g.shape[:2], -1) for t in side], 2)
            for side in zip(*pairs, strict=True)
        )
        for k in range(len(a)):
            pi = (a[k].diag().mean() / g[k].diag().mean()).sqrt()
            a[k].diagonal().add_(0.1 * pi)
            g[k].diagonal().add_(0.1 / pi)
        assert_close(g @ move @ a, gradient, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ZOO)
def test_one_backward_serves_both(name, device):
    models = []
    for case, fused in zip(twins(name, device), (True, False), strict=True):
        torch.manual_seed(1)
        opt = KFAC(case.model)
        with capture_layers(case.model) as layers:
            losses = case.per_example()
        if fused:
            opt.backward(layers, losses)
        else:
            opt.update_curvature(layers, losses)
            losses.mean().backward()
        opt.step()
        models.append(case.model)
    same(*models)


@pytest.mark.parametrize(("name", "expected"), [("grouped_conv", 2), ("transformer", 3)])
def test_every_update_takes_the_same_passes(name, expected, device):
    case = ZOO[name](device)
    opt = KFAC(case.model)
    for _ in range(2):
        with backward_passes() as passes:
            train(case, opt)
        assert len(passes) == expected


@pytest.mark.parametrize("name", ["sequence_mlp", "tied_embedding", "einsum_envelope"])
def test_accumulation_equals_one_large_batch(name, device):
    whole, parts = twins(name, device)
    opt = KFAC(whole.model)
    feed(whole.model, opt, whole.inputs[0])
    opt.step()
    opt = KFAC(parts.model)
    for x in parts.inputs[0].split([3, 1]):
        feed(parts.model, opt, x, loss_weight=len(x) / 4)
    opt.step()
    same(whole.model, parts.model, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_the_padding_entry_stays_as_it_is(sharing, device):
    layer = nn.Embedding(3, 2, padding_idx=0).to(device)
    opt = KFAC(layer, sharing=sharing)
    feed(layer, opt, torch.tensor([[0, 1], [2, 0], [1, 2]], device=device))
    opt.step()
    assert not layer.weight[0].any()


def test_groups(device):
    whole, split = twins("mlp", device)
    train(whole, KFAC(whole.model, norm_constraint=None))
    first, last = split.model[0], split.model[2]
    start = last.weight.detach().clone()
    groups = [{"params": [first.bias]}, {"params": [last.weight], "lr": 0.1}]
    opt = KFAC(split.model, params=groups, norm_constraint=None)
    opt.add_param_group({"params": [first.weight]})
    train(split, opt)
    same(first, whole.model[0])
    assert_close(last.weight - start, 2 * (whole.model[2].weight - start))


def test_closure_and_a_subset_of_parameters(device):
    case, start = twins("mlp", device)
    opt = KFAC(case.model, params=case.model[2].parameters())
    assert opt.step(lambda: feed(case.model, opt, case.inputs[0]) or 7) == 7
    same(case.model[0], start.model[0])
    assert not torch.equal(case.model[2].weight, start.model[2].weight)
    assert list(opt.blocks()) == ["2.weight"]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_batch_changes_nothing(poison, device):
    case = ZOO["einsum_envelope"](device)
    opt = KFAC(case.model, momentum=0.9)
    train(case, opt)
    feed(case.model, opt, case.inputs[0])
    state, model = saved(opt), copy.deepcopy(case.model)
    bad = case.inputs[0].clone()
    bad[1, 0, 0] = poison
    with pytest.raises(NonFiniteError, match=r"'orbitals\.weight'.*curvature that is not finite"):
        feed(case.model, opt, bad)
    with pytest.raises(NonFiniteError, match="gradient that is not finite"):
        opt.step()
    assert saved(opt) == state
    same(case.model, model, rtol=0, atol=0)
    assert math.isfinite(train(case, opt, 2))


@pytest.mark.parametrize("size", [0.0, 1e-20, 1.0, 1e6])
def test_singular_factors(size, device):
    layer = nn.Linear(40, 30, bias=False).to(device)
    opt = KFAC(layer, damping=1e-12)
    feed(layer, opt, size * torch.randn(1, 40, device=device).repeat(2, 1))
    opt.step()
    assert layer.weight.isfinite().all()


def test_an_indefinite_factor_is_retried_with_more_damping(device):
    a = torch.tensor([[[1.0, 1.001], [1.001, 1.0]]], device=device)
    inverse = invert({"input": a, "output": a}, 1e-12)["input"]
    assert torch.linalg.eigvalsh(inverse).min() > 0


def test_a_block_follows_changes_in_how_its_parameters_are_used(device):
    layer, x = nn.Linear(3, 3).to(device), torch.randn(4, 3, device=device)
    opt = KFAC(layer, decay=0)
    for outside, kind in [([0], "kronecker"), ([0, 1], "diagonal"), ([0], "kronecker")]:
        for twice in outside:
            with capture_layers(layer) as layers:
                losses = (layer(x) + x @ (1 * layer.weight).T if twice else layer(x)).sum(1)
            opt.backward(layers, losses)
        opt.step()
        assert opt.blocks()["weight"].kind == kind
        if kind == "diagonal":
            assert_close(opt.blocks()["weight"].diagonal[0], (2 * x).square().mean(0))


@pytest.mark.parametrize("kind", [KFAC, SR])
def test_a_gradient_without_curvature_warns(kind, device):
    model = Net(lambda net, x: net.body(x), body=nn.Linear(3, 2), gain=nn.Parameter(torch.ones(1)))
    opt = kind(model.to(device))
    feed(model, opt, torch.randn(4, 3, device=device))
    model.gain.sum().backward()
    with pytest.warns(RetapeWarning, match="'gain' have a gradient"):
        opt.step()
    assert kind is SR or opt.summary().splitlines() == [
        "parameter    shape   block",
        "gain         (1,)    none (no curvature seen)",
        "body.weight  (2, 3)  kronecker 2 x 4, expand",
        "body.bias    (2,)    kronecker, with body.weight",
    ]


def test_a_hook_that_changes_a_gradient_warns(device):
    layer, x = nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    layer.bias.register_hook(lambda grad: grad.clone())
    kfac = KFAC(layer)
    feed(layer, kfac, x)
    layer.weight.register_hook(torch.tril)
    with pytest.warns(RetapeWarning, match="hook on 'weight' changes its gradient"):
        feed(layer, kfac, x)
    start, opt = layer.weight.detach().clone(), SR(layer)
    opt.zero_grad()
    feed(layer, opt, x)
    opt.step()
    assert torch.equal(layer.weight != start, torch.ones_like(start).tril().bool())


def test_packed_sequences_whose_lengths_were_equal_at_first(device):
    layer, x = nn.LayerNorm(3).to(device), torch.randn(12, 3, device=device)
    opt = KFAC(layer, decay=0)
    for lengths in ([4, 4, 4], [1, 2, 9], [5, 3, 4]):
        with capture_layers(layer) as layers:
            losses = torch.stack([part.sin().sum() for part in layer(x).split(lengths)])
        opt.update_curvature(layers, losses)
        expected = example_gradients(layer, losses)["bias"].square().mean(0)
        assert_close(opt.blocks()["bias"].diagonal, expected)
        opt.step()


def test_a_layer_that_was_left_out_is_named_as_such(device):
    case = ZOO["mlp"](device)
    opt = KFAC(case.model)
    with capture_layers(case.model, "0") as layers:
        losses = case.per_example()
    opt.update_curvature(layers, losses)
    assert opt.blocks()["2.weight"].note.startswith("no captured call of its layer")


def test_a_sparse_output_gradient(device):
    layer, x = nn.Linear(3, 4, bias=False).to(device), torch.randn(5, 3, device=device)
    index, blocks = torch.randint(4, (5, 1), device=device), []
    for sparse in (False, True):
        opt = KFAC(layer)
        with capture_layers(layer) as layers:
            losses = layer(x).gather(1, index, sparse_grad=sparse).square().sum(1)
        opt.backward(layers, losses)
        blocks.append(dense(opt.blocks()["weight"]))
    assert_close(*blocks)


def test_mistakes_are_named(device):
    model = nn.Linear(3, 2).to(device)
    with capture_layers(model) as layers:
        out = model(torch.randn(4, 3, device=device))
    out.sum().backward(retain_graph=True)
    for mistake, message in [
        (lambda: KFAC(model.parameters()), "takes the model itself"),
        (lambda: KFAC(model, damping=0), "`damping` must be a positive"),
        (lambda: KFAC(model, params=[{"params": [model.bias], "sharing": "mean"}]), "`sharing`"),
        (lambda: KFAC(nn.Linear(2, 2, dtype=torch.cfloat)), "complex"),
        (lambda: KFAC(model, process_group="world"), "`process_group` takes"),
        (lambda: KFAC(model).step(), "no curvature yet"),
        (lambda: KFAC(model).update_curvature(layers, out.sum()), r"shape \(B,\)"),
        (lambda: KFAC(model).update_curvature(out, out.sum(1)), "Expected the `layers`"),
        (lambda: KFAC(nn.Linear(3, 2)).update_curvature(layers, out.sum(1)), "same model"),
    ]:
        with pytest.raises(RetapeError, match=message):
            mistake()


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ZOO)
def test_whole_steps_under_a_dispatch_mode_and_saved_tensor_hooks(name, device):
    plain, hooked = twins(name, device)
    first, second = KFAC(plain.model), KFAC(hooked.model)
    torch.manual_seed(1)
    train(plain, first, 2)
    torch.manual_seed(1)
    with Passive(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.clone):
        train(hooked, second, 2)
    assert first.summary() == second.summary()
    same(hooked.model, plain.model, rtol=1e-3, atol=1e-4)

"""The eigenvalue correction, the curvature as an operator, and adaptive damping."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from retape import RetapeError, RetapeWarning, capture_layers
from retape.optim import KFAC, NonFiniteError, sampled_squared_error
from tests.layers.oracle import example_gradients, flat
from tests.optim.helpers import dense, feed, same, saved, train
from tests.zoo import ZOO, Net


def as_dense(operator, model, method="multiply"):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    sizes, columns = [p.numel() for p in named.values()], []
    for unit in torch.eye(sum(sizes)).to(next(iter(named.values()))):
        parts = zip(named.items(), unit.split(sizes), strict=True)
        result = getattr(operator, method)({name: x.view_as(p) for (name, p), x in parts})
        columns.append(flat(result.values()))
    return torch.stack(columns, 1)


def measured(model, run, passes, **options):
    opt = KFAC(model, **options)
    with capture_layers(model) as layers:
        losses = run()
    opt.update_curvature(layers, losses)
    if passes == 2:
        opt.step()
        opt.update_curvature(layers, losses)
    return opt, example_gradients(model, losses)


def in_block_order(block, tensors, transposed):
    """Arrange (n, *shape) tensors as the rows (n, elements) that `dense(block)` acts on."""
    parts = [tensors[name].mT if transposed else tensors[name] for name in block.parameters]
    return torch.cat([x.reshape(*x.shape[:2], -1) for x in parts], 2).flatten(1)


CASES = ["mlp", "sequence_mlp", "reused_module", "tied_embedding", "frozen", "grouped_conv"]


def doubled(name, device):
    case = ZOO[name](device)
    case.model.double()
    x = case.inputs[0]
    x = torch.cat([x, x.flip(-1), x.roll(1, -1)])
    x = x.double() if x.is_floating_point() else x
    return case.model, lambda: case.model(x).sin().flatten(1).sum(1)


@pytest.mark.parametrize("name", [*CASES, "unused_parameter"])
def test_the_operator_is_the_dense_matrix(name, device):
    model, run = doubled(name, device)
    opt, _ = measured(model, run, 1)
    operator = opt.curvature(damping=0.3, scale=7)
    matrix = as_dense(operator, model)
    assert_close(as_dense(operator, model, "solve"), matrix.inverse())
    assert_close(operator.logdet(), matrix.logdet())
    vector = {n: torch.randn_like(p) for n, p in model.named_parameters() if p.requires_grad}
    product, blocks = operator.multiply(vector), opt.blocks()
    for name, entry in vector.items():
        if name not in blocks:
            assert_close(product[name], 0.3 * entry)
        elif (block := blocks[name]).kind == "diagonal":
            assert_close(product[name], (7 * block.diagonal + 0.3) * entry)
        else:
            v, result = (
                in_block_order(block, {n: x[None] for n, x in side.items()}, False)[0]
                for side in (vector, product)
            )
            assert_close(result, 7 * dense(block) @ v + 0.3 * v)


@pytest.mark.parametrize("limit", [4096, 5])
@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("name", [*CASES, "lookup"])
def test_corrected_eigenvalues_are_second_moments(name, sharing, limit, device):
    """The corrected block is the exact one, projected onto the diagonal in the eigenbasis."""
    model, run = doubled(name.replace("lookup", "tied_embedding"), device)
    if name == "lookup":
        model[3].weight = nn.Parameter(model[0].weight.detach().clone())
    options = {"sharing": sharing, "max_factor_size": limit, "eigenvalue_correction": True}
    opt, gradients = measured(model, run, 2, **options)
    operator, blocks = opt.curvature(), opt.blocks()
    for block in {block for block in blocks.values() if block.kind == "kronecker"}:
        transposed = name == "lookup" and block.parameters == ("0.weight",)
        rows, bases = in_block_order(block, gradients, transposed), []
        for factor in (block.output_factor, block.input_factor):
            axes = torch.ones_like(factor).diag_embed()
            bases.append(torch.linalg.eigh(factor)[1].contiguous() if factor.dim() == 3 else axes)
        basis = torch.block_diag(*map(torch.kron, *bases))
        expected = basis * (rows @ basis).square().mean(0) @ basis.T
        vector = {n: torch.randn_like(g[0]) for n, g in gradients.items()}
        v, result = (
            in_block_order(block, {n: x[None] for n, x in side.items()}, transposed)[0]
            for side in (vector, operator.multiply(vector))
        )
        assert_close(result, expected @ v)


@pytest.mark.parametrize("invert_every", [1, 2])
def test_corrected_steps_match_dense_algebra(invert_every, device):
    layer = nn.Linear(3, 2, bias=False).to(device, torch.float64)
    options = {"decay": 0.5, "norm_constraint": None, "invert_every": invert_every}
    opt = KFAC(layer, 0.1, 0.01, eigenvalue_correction=True, **options)
    sum_a = sum_g = mass = moment_mass = 0
    for step in range(6):
        x, theta = torch.randn(8, 3).to(layer.weight), layer.weight.detach().clone()
        opt.zero_grad()
        with capture_layers(layer) as layers:
            losses = layer(x).sin().sum(1)
        opt.backward(layers, losses)
        opt.step()

        g = (x @ theta.T).cos()
        rows = (g[:, :, None] * x[:, None]).flatten(1)
        sum_a, sum_g, mass = sum_a / 2 + x.T @ x / 8, sum_g / 2 + g.T @ g / 8, mass / 2 + 1
        (lg, qg), (la, qa) = torch.linalg.eigh(sum_g / mass), torch.linalg.eigh(sum_a / mass)
        newest = torch.kron(qg.contiguous(), qa.contiguous())
        if step == 0:
            basis, moments = newest, torch.kron(lg, la)
        else:
            moment_mass = moment_mass / 2 + 1
            moments = moments + ((rows @ basis).square().mean(0) - moments) / moment_mass
        direction = basis @ (basis.T @ rows.mean(0) / (moments + 0.01))
        assert_close(layer.weight, theta - 0.1 * direction.view(2, 3))
        if step and (step + 1) % invert_every == 0:
            basis, moments = newest, (newest.T @ (basis * moments @ basis.T) @ newest).diag()


@pytest.mark.parametrize("name", ZOO)
def test_zoo_trains_with_the_correction_turned_on_and_off(name, device):
    case = ZOO[name](device)
    opt = KFAC(case.model, damping=1e-2, eigenvalue_correction=True)
    first = train(case, opt)
    for correction in (True, False, True):
        opt.param_groups[0]["eigenvalue_correction"] = correction
        last = train(case, opt, 4)
        opt.load_state_dict(opt.state_dict())
    assert last < first


def test_the_padding_entry_stays_as_it_is(device):
    layer = nn.Embedding(6, 2, padding_idx=2).to(device)
    opt = KFAC(layer, sharing="reduce", eigenvalue_correction=True)
    for top in (4, 4, 6, 6):
        opt.zero_grad()
        feed(layer, opt, torch.randint(top, (3, 2), device=device))
        opt.step()
    assert layer.weight[2].abs().max() < 1e-12  # the eigenvectors are rounded


def test_a_correction_that_has_not_been_measured_warns(device):
    model, run = doubled("mlp", device)
    opt, _ = measured(model, run, 1, eigenvalue_correction=True)
    for _ in range(2):
        with pytest.warns(RetapeWarning, match="'0.weight'.* still have plain Kronecker blocks"):
            opt.curvature()
        opt.step()


def test_the_operator_is_a_snapshot_and_names_mistakes(device):
    case = ZOO["mlp"](device)
    opt = KFAC(case.model, eigenvalue_correction=True)
    train(case, opt, 2)
    operator = opt.curvature(1.0)
    vector = {
        name: torch.ones_like(p).requires_grad_() for name, p in case.model.named_parameters()
    }
    product = operator.multiply(vector)
    train(case, opt, 2)
    assert_close(operator.multiply(vector), product, rtol=0, atol=0)
    sum((vector[name] * x).sum() for name, x in product.items()).backward()
    assert_close({name: x.grad / 2 for name, x in vector.items()}, product)
    for mistake, message in [
        (lambda: KFAC(case.model).curvature(), "no curvature yet"),
        (lambda: opt.curvature(-1), "`damping` must be"),
        (lambda: opt.curvature().solve(vector), "positive `damping`"),
        (lambda: opt.curvature().logdet(), "positive `damping`"),
        (lambda: operator.multiply(list(vector.values())), "Expected a dict"),
        (lambda: operator.solve(vector | {"0.bias": torch.ones(1)}), r"'0.bias' must be .* \(7,\)"),
    ]:
        with pytest.raises(RetapeError, match=message):
            mistake()


def fit(model, opt, x, y, steps, adapt=True):
    def loss():
        return (model(x) - y).square().sum(1).mean() / 2

    for _ in range(steps):
        opt.zero_grad()
        with capture_layers(model) as layers:
            out = model(x)
        opt.update_curvature(layers, sampled_squared_error(out))
        ((out - y).square().sum(1).mean() / 2).backward()
        opt.step(adapt_to=loss if adapt else None)
    return loss().item()


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("damping", [1e-8, 1e4])
def test_adaptive_damping_recovers_from_a_bad_start(damping, corrected, device):
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    twin, x = copy.deepcopy(model), torch.randn(128, 2, device=device)
    y = (2 * x).sin().prod(1, keepdim=True)
    options = {"norm_constraint": None, "eigenvalue_correction": corrected}
    adapted = fit(model, KFAC(model, 1.0, damping, **options), x, y, 80)
    assert adapted < 0.3 * y.square().mean() / 2
    try:
        assert fit(twin, KFAC(twin, 1.0, damping, **options), x, y, 80, adapt=False) > 2 * adapted
    except NonFiniteError:
        assert damping < 1


@pytest.mark.parametrize(
    ("ratio", "factor", "kept"),
    [(1.0, 0.5, True), (0.5, 1, True), (0.1, 2, True), (-1.0, 2, False), (math.nan, 2, False)],
)
def test_the_rule_for_the_damping(ratio, factor, kept, device):
    layer, x = (
        nn.Linear(3, 1, bias=False).to(device).double(),
        torch.randn(9, 3).double().to(device),
    )
    start = layer.weight.detach().clone()
    opt = KFAC(layer, 1.0, 0.1, momentum=0.5, norm_constraint=None)
    with capture_layers(layer) as layers:
        opt.backward(layers, layer(x)[:, 0])

    def loss():
        move = (layer.weight - start)[0]
        model = x.mean(0) @ move + (x @ move).square().mean() / 2
        return 1 + (ratio * model if move.any() else model)

    opt.step(adapt_to=loss)
    assert opt.param_groups[0]["damping"] == 0.1 * factor
    assert torch.equal(layer.weight, start) != kept and bool(opt.state) == kept


def test_a_loss_that_is_not_computed_again_warns(device):
    layer = nn.Linear(3, 2).to(device)
    opt = KFAC(layer)
    with capture_layers(layer) as layers:
        losses = layer(torch.randn(8, 3, device=device)).square().sum(1)
    opt.backward(layers, losses)
    with pytest.warns(RetapeWarning, match="very same loss"):
        opt.step(adapt_to=losses.mean)
    assert opt.param_groups[0]["damping"] == 1e-3


def test_the_loss_sees_the_new_weights_inside_an_autocast_block(device):
    layer, x = nn.Linear(3, 2).to(device), torch.randn(8, 3, device=device)
    opt, seen = KFAC(layer, norm_constraint=None), []

    def loss():
        seen.append(layer(x).float().square().sum(1).mean())
        return seen[-1]

    with torch.autocast(device.type, torch.bfloat16):
        feed(layer, opt, x)
        opt.step(adapt_to=loss)
    with torch.autocast(device.type, torch.bfloat16):
        loss()
    assert seen[0] > seen[1] == seen[2]


def test_evaluating_the_loss_leaves_no_trace(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device)
    opt, x, draws = KFAC(model, momentum=0.5), torch.randn(8, 3, device=device), []
    feed(model, opt, x)
    opt.step()
    feed(model, opt, x)
    state, before, generator = saved(opt), copy.deepcopy(model), torch.get_rng_state()

    def loss():
        draws.append(model(x) == 0)
        return torch.ones(()) if len(draws) == 1 else "text"

    with pytest.raises(RetapeError, match="must return the loss"):
        opt.step(adapt_to=loss)
    with pytest.raises(NonFiniteError, match="loss that is not finite"):
        opt.step(adapt_to=lambda: torch.tensor(math.inf))
    with pytest.raises(RetapeError, match="takes a function"):
        opt.step(adapt_to=torch.ones(()))
    assert torch.equal(*draws) and torch.equal(torch.get_rng_state(), generator)
    same(model, before, rtol=0, atol=0)
    assert saved(opt) == state


def test_the_correction_of_shared_rows_is_unbiased(device):
    model = Net(lambda net, x: net.layer(x), layer=nn.Linear(1, 2, bias=False)).to(device)
    slopes = 1 + torch.rand(4, 2, device=device)
    opt = KFAC(model, eigenvalue_correction=True)
    with capture_layers(model) as layers:
        losses = (model(torch.ones(1, 1, device=device)) * slopes).sum(1)
    for update in range(400):
        opt.update_curvature(layers, losses)
        if update == 99:
            opt.step()
    assert_close(as_dense(opt.curvature(), model).float(), slopes.T @ slopes / 4, rtol=0.2, atol=0)

"""Hooks and aliases: the result is right, or something says why not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close

from retape import RetapeError, RetapeWarning, capture_layers
from retape.optim import KFAC
from tests.layers.oracle import backward_passes, example_gradients
from tests.zoo import ZOO, Net

LINEAR = {
    "watch": lambda g: None,
    "nudge": lambda g: 1.002 * g,
    "mask": lambda g: g * (torch.arange(g.shape[-1], device=g.device) % 2),
    "center": lambda g: g - g.mean(0),
}
CURVED = {"normalize": lambda g: g / g.norm(), "shift": lambda g: g + 0.1}


def assert_sums_to_grad(model, layers, losses):
    gradients = layers.per_example_grad(losses)
    assert_close(gradients, example_gradients(model, losses), rtol=1e-4, atol=1e-5)
    losses.sum().backward()
    expected = {name: p.grad for name, p in model.named_parameters()}
    assert_close({n: g.sum(0) for n, g in gradients.items()}, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("hook", [*LINEAR, *CURVED, "clamp"])
@pytest.mark.parametrize("name", ["mlp", "einsum_envelope", "lstm", "weight_used_outside"])
def test_a_hook_on_a_parameter(name, hook, device):
    case = ZOO[name](device)
    title, parameter = next(case.model.named_parameters())
    parameter.register_hook((LINEAR | CURVED).get(hook, lambda g: g.clamp(-1e-3, 1e-3)))
    with capture_layers(case.model) as layers:
        losses = case.per_example()
    if hook in LINEAR:
        assert_sums_to_grad(case.model, layers, losses)
    else:
        with pytest.raises(RetapeError, match=f"{title}' do not add up.*Its hook"):
            layers.per_example_norms(losses)


def add_prehook(parameter, hook):
    """Return the node, whose hooks last only as long as it does."""
    node = get_gradient_edge(parameter).node
    node.register_prehook(lambda grads: None if (new := hook(grads[0])) is None else (new,))
    return node


@pytest.mark.parametrize("hook", [*LINEAR, *CURVED])
@pytest.mark.parametrize("name", ["mlp", "einsum_envelope", "lstm", "weight_used_outside"])
def test_a_prehook_on_the_node_that_accumulates(name, hook, device):
    case = ZOO[name](device)
    title, parameter = next(case.model.named_parameters())
    parameter.register_hook(lambda g: 2 * g.flip(-1))
    _node = add_prehook(parameter, (LINEAR | CURVED)[hook])
    with capture_layers(case.model) as layers:
        losses = case.per_example()
    if hook in CURVED:
        with pytest.raises(RetapeError, match=f"{title}' do not add up.*Its hook"):
            layers.per_example_norms(losses)
        return
    for row, loss in zip(layers.per_example_grad(losses)[title], losses, strict=True):
        parameter.grad = None
        loss.backward(retain_graph=True)
        assert_close(row, parameter.grad, rtol=1e-4, atol=1e-5)


def test_kfac_warns_of_a_prehook_that_changes_the_gradient(device):
    case = ZOO["mlp"](device)
    with capture_layers(case.model) as layers:
        losses = case.per_example()
    add_prehook(case.model[0].weight, LINEAR["watch"])
    KFAC(case.model).update_curvature(layers, losses)
    add_prehook(case.model[0].weight, LINEAR["mask"])
    with pytest.warns(RetapeWarning, match="'0.weight' changes its gradient"):
        KFAC(case.model).update_curvature(layers, losses)


def test_hooks_that_come_after_accumulation_wait_for_backward(device):
    case, calls = ZOO["mlp"](device), []
    with capture_layers(case.model) as layers:
        losses = case.per_example()
    weight = case.model[0].weight
    weight.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.clone()))
    get_gradient_edge(weight).node.register_hook(lambda *_: calls.append(weight.grad.clone()))
    total = layers.per_example_grad(losses)["0.weight"].sum(0)
    assert not calls
    losses.sum().backward()
    assert_close(calls, [total, total])


def test_a_hook_on_a_parameter_costs_no_backward_passes(device):
    layer = nn.Linear(3, 2).to(device)
    layer.weight.register_hook(LINEAR["mask"])
    with capture_layers(layer) as layers:
        losses = layer(torch.randn(20, 3, device=device)).square().sum(1)
    with backward_passes() as passes:
        layers.gram(losses)
    assert len(passes) <= 2


@pytest.mark.parametrize("hook", [*LINEAR, *CURVED])
@pytest.mark.parametrize("after", [0, 1, 2])
def test_a_hook_on_an_activation(after, hook, device):
    model, (x,) = (case := ZOO["mlp"](device)).model, case.inputs
    with capture_layers(model) as layers:
        hidden = model[: after + 1](x)
        hidden.register_hook((LINEAR | CURVED)[hook])
        losses = model[after + 1 :](hidden).square().sum(1)
    if hook in LINEAR:
        assert_sums_to_grad(model, layers, losses)
    else:
        with pytest.raises(RetapeError, match=r"do not add up.*hook on an activation"):
            layers.per_example_grad(losses)


@pytest.mark.parametrize("kind", ["register_hook", "register_prehook"])
@pytest.mark.parametrize("after", [0, 2])
def test_a_hook_on_a_node(after, kind, device):
    model, (x,) = (case := ZOO["mlp"](device)).model, case.inputs
    with capture_layers(model) as layers:
        hidden = model[: after + 1](x)
        losses = model[after + 1 :](hidden).square().sum(1)
    scale = lambda grads, *_: tuple(g if g is None else 1.002 * g for g in grads)  # noqa: E731
    getattr(hidden.grad_fn, kind)(scale)
    assert_sums_to_grad(model, layers, losses)


def test_a_hook_between_a_weight_and_its_product(device):
    def forward(net, x, hook):
        weight = net.weight.T
        if hook:
            weight.register_hook(lambda g: 2 * g)
        return (x @ weight).sum(1)

    model = Net(forward, weight=nn.Parameter(torch.randn(2, 3))).to(device)
    with capture_layers(model) as layers:
        losses = model(torch.randn(4, 3, device=device), False)
    layers.gram(losses)
    with capture_layers(model) as layers:
        losses = model(torch.randn(4, 3, device=device), True)
    with pytest.raises(RetapeError, match="'weight' is changed on its way"):
        layers.gram(losses)


def test_grad_output_is_what_the_layer_receives(device):
    model, (x,) = (case := ZOO["mlp"](device)).model, case.inputs
    with capture_layers(model) as layers:
        for module in model:
            (x := module(x)).register_hook(lambda g: 3 * g)
    calls = layers.grad(x.sum())
    x.sum().backward()
    for name, (call,) in calls.items():
        assert_close(call.grad_output.T @ call.input, model[int(name)].weight.grad)


def test_a_returned_argument_has_a_gradient_of_its_own(device):
    layer, x = nn.Identity(), torch.randn(3, device=device, requires_grad=True)
    for given in (x, x.sin()):
        with capture_layers(layer, nn.Identity) as layers:
            loss = (2 * layer(given) + 5 * given).sum()
        assert_close(layers.grad(loss)[""][0].grad_output, torch.full_like(x, 2))
    with capture_layers(layer, nn.Identity) as layers:
        loss = layer(x * 1).relu_().sum()
    with pytest.warns(RetapeWarning, match="returned its argument"):
        assert_close(layers.grad(loss)[""][0].grad_output, (x > 0).float())


def test_outputs_that_share_memory_still_do(device):
    def forward(net, x):
        return (hidden := x * net.gain), hidden[:, :1]

    model = Net(forward, gain=nn.Parameter(torch.randn(3))).to(device)
    with capture_layers(model) as layers:
        whole, part = model(torch.randn(4, 3, device=device))
        part.zero_()
    assert not whole[:, 0].any()
    losses = whole.square().sum(1)
    assert_close(layers.per_example_grad(losses), example_gradients(model, losses))
    with pytest.raises(RetapeError, match="or of another output"):
        layers.grad(losses.sum())


@pytest.mark.parametrize("kept", [False, True])
def test_a_write_that_a_copied_view_does_not_pass_on(kept, device):
    def forward(net, x):
        hidden = x * net.gain
        net.last = hidden if kept else None
        return hidden.T

    model = Net(forward, gain=nn.Parameter(torch.randn(3))).to(device)
    with capture_layers(model) as layers:
        loss = model(torch.randn(4, 3, device=device)).relu_().sum()
    if kept:
        with pytest.warns(RetapeWarning, match="kept elsewhere"):
            layers.grad(loss)
    else:
        assert list(layers.grad(loss)) == [""]


def test_a_call_that_bypasses_the_capture_warns(device):
    layer, x = nn.Linear(3, 3).to(device), torch.randn(4, 3, device=device)
    with capture_layers(layer) as layers:
        losses = layer.forward(layer(x)).square().sum(1)
    with pytest.warns(RetapeWarning, match="outside its captured calls"):
        layers.grad(losses.sum())
    assert_close(layers.per_example_grad(losses), example_gradients(layer, losses))


def test_running_a_module_again_does_not_grow_its_lists(device):
    def forward(net, x):
        net.seen.append(len(x))
        return F.conv_transpose1d(x, net.kernel)

    model = Net(forward, kernel=nn.Parameter(torch.randn(2, 2, 2))).to(device)
    model.seen = []
    with capture_layers(model) as layers:
        losses = model(torch.randn(12, 2, 3, device=device)).square().sum((1, 2))
    assert_close(layers.per_example_grad(losses), example_gradients(model, losses))
    assert model.seen == [12]


def test_sync_batch_norm_is_refused(device):
    """The real Function needs a GPU and several processes. One of its name stands in for it."""
    from torch.nn.modules._functions import SyncBatchNorm

    body = {"forward": lambda ctx, x: x.clone(), "backward": lambda ctx, grad: grad}
    methods = {name: staticmethod(function) for name, function in body.items()}
    function = type(SyncBatchNorm.__name__, (torch.autograd.Function,), methods)
    layer = nn.Linear(3, 2).to(device)
    with capture_layers(layer) as layers:
        losses = function.apply(layer(torch.randn(4, 3, device=device))).sum(1)
    with pytest.raises(RetapeError, match="SyncBatchNorm"):
        layers.per_example_norms(losses)

import copy
import dataclasses
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import retape
from retape import RetapeError, RetapeWarning, capture_layers
from tests.layers.oracle import example_gradients, hook_tables
from tests.zoo import ZOO, Net


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device)


@pytest.fixture
def x(device):
    return torch.randn(5, 3, device=device)


def first_layer_gradient(model, x, loss_of):
    hidden = model[0](x)
    return torch.autograd.grad(loss_of(model[1:](hidden)), hidden)[0]


@pytest.mark.parametrize("name", ZOO)
def test_capture_changes_neither_loss_nor_gradients(name, device):
    case = ZOO[name](device)
    parameters = [p for p in case.model.parameters() if p.requires_grad]
    torch.manual_seed(1)
    expected = case.per_example()
    gradients = torch.autograd.grad(expected.sum(), parameters, allow_unused=True)
    before = hook_tables(case.model)
    torch.manual_seed(1)
    with capture_layers(case.model) as layers:
        actual = case.per_example()
    assert layers.grad(actual.sum())
    assert all(p.grad is None for p in parameters)
    actual.sum().backward()
    assert_close([actual, *(p.grad for p in parameters)], [expected, *gradients], rtol=0, atol=0)
    assert hook_tables(case.model) == before


def test_one_forward_serves_many_losses(model, x):
    with capture_layers(model) as layers:
        out = model(x)
    for loss_of in (torch.sum, torch.linalg.norm):
        calls = layers.grad(loss_of(out))
        assert list(calls) == ["0", "2"]
        assert_close(calls["0"][0].input, x)
        assert_close(calls["0"][0].grad_output, first_layer_gradient(model, x, loss_of))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_without_grad_are_ignored(model, x, mode):
    x.requires_grad_()
    with capture_layers(model) as layers:
        with mode():
            model(x)
        out = model(x)
    assert [len(calls) for calls in layers.grad(out.sum()).values()] == [1, 1]


@pytest.mark.parametrize("shape", [(5, 3), (5, 2, 3)])
def test_output_read_and_then_changed_in_place(shape, device):
    layer, x = nn.Linear(3, 4).to(device), torch.randn(shape, device=device)
    out = layer(x)
    (expected,) = torch.autograd.grad((3 * out + out.relu().square()).sum(), out)
    with capture_layers(layer) as layers:
        out = layer(x)
        loss = (3 * out + out.relu_().square()).sum()
    assert_close(layers.grad(loss)[""][0].grad_output, expected)


def test_overwritten_input_keeps_its_value_at_the_call(device):
    case = ZOO["inplace_residual"](device)
    with capture_layers(case.model) as layers:
        loss = case.per_example().sum()
    assert_close(layers.grad(loss)["frozen"][0].input, case.model.stem(*case.inputs))


def test_in_place_module(device, x):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True)).to(device)
    with capture_layers(model, nn.ReLU) as layers:
        out = model(x)
    (call,) = layers.grad(out.square().sum())["1"]
    assert_close((call.input, call.grad_output), (model[0](x), 2 * out))


def test_written_view_of_an_argument_is_refused(device, x):
    model = nn.Sequential(nn.Linear(3, 4), nn.Unflatten(1, (2, 2)), nn.ReLU(inplace=True))
    with capture_layers(model.to(device), "*") as layers:
        out = model(x)
    with pytest.raises(RetapeError, match="'1' returned a view of its argument"):
        layers.grad(out.sum())


@dataclasses.dataclass
class Pair:
    used: torch.Tensor
    rest: dict


def test_keywords_and_structured_outputs(device, x):
    class Layer(nn.Linear):
        def forward(self, gain, *, data):
            y = super().forward(data) * gain
            return Pair(y[:, :1], {"unused": y.sin(), "constant": data, "text": "ok"})

    layer = Layer(3, 2).to(device)
    with capture_layers(layer) as layers:
        out = layer(2.0, data=x)
    (call,) = layers.grad(3 * out.used.sum())[""]
    assert out.rest["text"] == "ok" and call.args == (2.0,) and call.kwargs["data"] is call.input
    assert_close(call.grad_output.used, x.new_full((5, 1), 3))
    assert_close(
        call.grad_output.rest, {"unused": x.new_zeros(5, 2), "constant": None, "text": None}
    )


def test_each_call_of_a_reused_module(device, x):
    layer = nn.Linear(3, 3).to(device)
    with capture_layers(layer) as layers:
        loss = layer(layer(x).tanh()).square().sum()
    first, second = layers.grad(loss)[""]
    loss.backward()
    assert_close(sum(c.grad_output.T @ c.input for c in (first, second)), layer.weight.grad)


def test_attention_lists_its_output_projection(device):
    case = ZOO["attention"](device)
    with capture_layers(case.model) as layers:
        loss = case.per_example().sum()
    calls = layers.grad(loss)
    loss.backward()
    (call,) = calls["attend.out_proj"]
    assert len(calls["attend"]) == 1
    assert_close(call.grad_output.T @ call.input, case.model.attend.out_proj.weight.grad)


def test_laplacians_and_capture_do_not_affect_each_other(model, x):
    def by_transforms():
        hessians = torch.vmap(torch.func.hessian(lambda row: model(row).sum()))(x)
        return hessians.diagonal(dim1=1, dim2=2).sum(1)

    expected = by_transforms()
    x.requires_grad_()
    with capture_layers(model) as layers:
        out = model(x)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        rows = [torch.autograd.grad(slope[:, i].sum(), x, retain_graph=True)[0] for i in range(3)]
        assert_close(sum(row[:, i] for i, row in enumerate(rows)), expected)
        assert_close(by_transforms(), expected)
    (call,) = layers.grad(out.sum())["0"]
    assert_close(call.grad_output, first_layer_gradient(model, x, torch.sum))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", ["sequence_mlp", "inplace_relu", "transformer", "einsum_envelope"])
def test_checkpoint_is_counted_once(name, inside, device):
    case = ZOO[name](device)
    results = []

    def checkpointed():
        # A checkpoint restores the generators of its arguments' devices only.
        return checkpoint(lambda _: case.per_example(), case.inputs[0], use_reentrant=False)

    for run in (case.per_example, checkpointed):
        torch.manual_seed(1)
        with capture_layers(case.model) as layers:
            losses = run()
            if inside:
                losses.sum().backward(retain_graph=True)
        counts = [len(calls) for calls in layers.grad(losses.sum()).values()]
        results.append((counts, layers.per_example_grad(losses)))
    assert_close(*results)


def test_reentrant_checkpoint_is_refused(model, x):
    with capture_layers(model) as layers:
        out = checkpoint(model[1:], model[0](x), use_reentrant=True)
    with pytest.raises(RetapeError, match=r"'2'.*use_reentrant=False"):
        layers.grad(out.sum())
    with pytest.raises(RetapeError, match="use_reentrant=False"):
        retape.optim.KFAC(model).update_curvature(layers, out.sum(1))


def test_layer_inside_any_other_function_is_refused(model, x):
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda ctx, hidden: model[2](hidden))
        backward = staticmethod(lambda ctx, grad: grad @ model[2].weight)

    with capture_layers(model) as layers:
        out = Opaque.apply(model[0](x))
    with pytest.raises(RetapeError, match="'2' ran inside"):
        layers.per_example_grad(out.sum(1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_carry_no_hooks(model, x, clone):
    clean = hook_tables(model)
    with capture_layers(model) as layers:
        with capture_layers(model):
            nested = clone(model)
        inside = clone(model)
        loss = (model(x) + inside(x)).sum()
    assert len(layers.grad(loss)["0"]) == 1
    assert all(hook_tables(m) == clean for m in (model, nested, inside, clone(model)))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_behind(device, error, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    case = ZOO["attention"](device)
    clean = hook_tables(case.model)
    monkeypatch.setattr(torch, "bmm", fail)
    with pytest.raises(error), capture_layers(case.model):
        case.per_example()
    assert hook_tables(case.model) == clean
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_capture_is_freed_without_gc(device, no_gc):
    case = ZOO["transformer"](device)
    with capture_layers(case.model) as layers:
        loss = case.per_example().sum()
    kept = [weakref.ref(calls[0].input) for calls in layers.grad(loss).values()]
    del layers
    assert kept and all(ref() is None for ref in kept)


def test_compiled_model_is_captured(model, x):
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x)
    with capture_layers(model) as layers:
        out = compiled(x)
    expected = first_layer_gradient(model, x, torch.sum)
    assert_close(layers.grad(out.sum())["0"][0].grad_output, expected)


@pytest.mark.parametrize(
    ("where", "names"),
    [
        (nn.Tanh, ["1"]),
        ("[02]", ["0", "2"]),
        (["0", nn.Tanh], ["0", "1"]),
        (lambda n, m: not n, [""]),
    ],
)
def test_where(model, x, where, names):
    with capture_layers(model, where) as layers:
        out = model(x)
    assert list(layers.grad(out.sum())) == names


def test_parameter_lists_belong_to_their_parent(device, x):
    model = Net(lambda net, x: x * net.gains[0], gains=nn.ParameterList([torch.ones(3)]))
    with capture_layers(model.to(device)) as layers:
        out = model(x)
    assert list(layers.grad(out.sum())) == [""]


def test_mistakes_are_named(model, x):
    with capture_layers(model) as layers:
        out = model(x)
    for mistake, message in [
        (lambda: capture_layers(model.parameters()), "takes a torch.nn.Module"),
        (lambda: capture_layers(model, "head"), "matches where='head'"),
        (lambda: capture_layers(model, model[0]), "`where` takes"),
        (layers.__enter__, "entered before"),
        (lambda: layers.grad(out), "scalar loss"),
        (lambda: layers.grad(out.sum().detach()), "does not require a gradient"),
        (lambda: layers.grad(model(x).sum()), "does not depend on any captured call"),
        (lambda: layers.per_example_grad(out.sum()), r"shape \(B,\)"),
    ]:
        with pytest.raises(RetapeError, match=message):
            mistake()
    out.sum().backward()
    with pytest.raises(RetapeError, match="freed the graph"):
        layers.grad(out.sum())


def test_blocks_that_end_out_of_order_restore_the_compiler(model, x):
    graphs = []
    compiled = torch.compile(lambda x: x.sin(), backend=lambda g, _: graphs.append(g) or g.forward)
    first, second = capture_layers(model).__enter__(), capture_layers(model).__enter__()
    first.__exit__(None, None, None)
    compiled(x)
    assert not graphs
    second.__exit__(None, None, None)
    compiled(x)
    assert graphs


def test_a_block_inside_a_compiled_function_is_refused(model, x):
    @torch.compile(backend="eager")
    def step():
        with capture_layers(model) as layers:
            return layers.grad(model(x).sum())

    clean = hook_tables(model)
    with pytest.raises(RetapeError, match="compile only the model"):
        step()
    assert hook_tables(model) == clean


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_left_out_or_refused(model, x):
    model[2] = torch.jit.script(model[2])
    with capture_layers(model) as layers:
        losses = model(x).square().sum(1)
    with pytest.warns(RetapeWarning, match="'2' is TorchScript"):
        assert list(layers.grad(losses.sum())) == ["0"]
    assert_close(layers.per_example_grad(losses), example_gradients(model, losses))
    with capture_layers(model, "0") as layers:
        assert list(layers.grad(model(x).sum())) == ["0"]
    with pytest.raises(RetapeError, match="'2' is TorchScript"):
        capture_layers(model, "2")
    with pytest.raises(RetapeError, match="outside TorchScript"):
        capture_layers(model[2])

import dataclasses

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import retape
from retape import RetapeError
from tests.custom.functions import (
    Dense,
    assert_same_gradients,
    cubic,
    leaf,
    plain_cubic,
    product,
    reverse,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(f, fullgraph=True, **options):
    return torch.compile(f, backend="aot_eager", fullgraph=fullgraph, **options)


def test_options_stash_and_repeated_input(device):
    f = compiled(lambda x, p: product(x, x) + reverse(cubic(x, p=p), scale=2).mul_(3))
    for size, p in [(3, 0.5), (4, 2.0), (5, 3.0)]:  # the later calls have dynamic shapes
        x = leaf(size, device=device)
        c = plain_cubic(x, p)
        assert_same_gradients(f(x, p), x * x + 9 * c.detach() - 6 * c, [x])


def test_function_compiled_directly():
    f, x = compiled(reverse), leaf(3)
    assert_close(torch.autograd.grad(f(x, scale=2.0).sum(), x)[0], torch.full_like(x, -2))
    with torch.no_grad():
        assert_close(f(x), x)


@dataclasses.dataclass
class Parts:
    a: torch.Tensor
    b: torch.Tensor


def test_structures_aux_needs_and_output():
    @retape.function(has_aux=True)
    def f(parts, **more):
        return {"y": (parts.a * parts.b + more["c"]).exp()}, {"top": parts.a.max(), "status": "ok"}

    @f.backward
    def _(grad, parts, output, needs):
        assert "parts.b" not in needs
        inner = grad["y"] * output["y"]
        return {"parts": {"a": inner * parts.b}, "c": inner}

    a, b, c = leaf(3), leaf(3).detach(), leaf(3)
    output, aux = compiled(lambda a, b, c: f(Parts(a, b), c=c))(a, b, c)
    assert aux == {"top": a.max(), "status": "ok"} and not aux["top"].requires_grad
    assert_same_gradients(output["y"], (a * b + c).exp(), [a, c])


def test_nested_containers():
    f = retape.function(lambda xs: xs[0][0] * xs[1][0] * xs[2]["k"].a)
    f.backward(lambda grad, xs: {"xs": [[-grad * xs[1][0]], None, None]})
    x, k = leaf(3), torch.randn(3).double()
    y = compiled(lambda x: f([[x], (k,), {"k": Parts(k, k)}]))(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], -k)


def test_module():
    class Negated(Dense):
        def backward(self, grad, x, hidden, needs):
            return super().backward(-grad, x, hidden, needs)

    module, x = Negated().double(), leaf(4, 3)
    f = compiled(module)
    first, plain = f(x), module.plain(x)
    module.gain = 5.0
    total, plain = first + f(x), plain + module.plain(x)
    assert_same_gradients(total, 2 * plain.detach() - plain, [x, *module.parameters()])
    assert module.calls == 2


def test_option_that_is_first_set_after_compiling():
    class Scale(retape.CustomModule):
        factor = 2.0

        def forward(self, x):
            return x * self.factor

        def backward(self, grad):
            return {"x": grad * self.factor}

    module, x = Scale(), leaf()
    f = compiled(module)
    assert torch.autograd.grad(f(x), x) == (2,)
    module.factor = 3.0
    assert torch.autograd.grad(f(x), x) == (3,)


def test_module_argument():
    @retape.function
    def f(net, x):
        return net(x)

    f.backward(lambda grad, net, x: {"net": {"0.weight": -grad.T @ x, "0.bias": None}})
    net, x = torch.nn.Sequential(torch.nn.Linear(3, 2)), torch.randn(4, 3)
    compiled(lambda x: f(net, x))(x).sum().backward()
    assert_close(net[0].weight.grad, -x.sum(0).expand(2, 3))


def test_inside_a_checkpoint():
    def f(x):
        return checkpoint(lambda x: reverse(cubic(x)), x, use_reentrant=False)

    x = leaf(3)
    assert_close(torch.autograd.grad(compiled(f)(x).sum(), x)[0], 1.5 - 7.5 * x**2)


def test_autocast():
    matmul = retape.function(lambda a, b: a @ b)
    matmul.backward(lambda grad, a, b: {"a": grad @ b.T, "b": a.T @ grad})

    def mixed(f, a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return f(a, b)

    a, b = (leaf(4, 4, dtype=torch.float32) for _ in range(2))
    assert_same_gradients(compiled(mixed)(matmul, a, b), mixed(torch.matmul, a, b), [a, b])


@pytest.mark.parametrize("victim", ["x", "k", "scale", "grad"])
@pytest.mark.parametrize("fullgraph", [True, False])
def test_writes_are_still_errors(victim, fullgraph):
    @retape.function
    def f(x, k):
        scale = k * 2
        retape.stash(scale=scale)
        y = x * scale * k
        {"x": x, "k": k, "scale": scale, "grad": y}[victim][:1].zero_()
        return y

    f.backward(lambda grad, k, scale: {"x": grad.mul_(scale * k)})
    with pytest.raises(Exception if fullgraph else RetapeError, match="wrote"):
        compiled(lambda x, k: f(x + 1, k).square(), fullgraph)(
            leaf(3), torch.ones(3)
        ).sum().backward()


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize("inside", [True, False])
def test_value_changed_after_the_call(inside):
    def f(x, k):
        y = product(x, k)
        if inside:
            k.zero_()
        return y

    k = torch.ones(3)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y = compiled(f)(leaf(3), k)
        k.zero_()
        y.sum().backward()


def test_graph_holds_only_the_forward_and_the_rule():
    operations = []

    def record(graph, inputs):
        operations.extend(str(node.target) for node in graph.graph.nodes if "call" in node.op)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    torch.compile(product, backend=backend, fullgraph=True)(leaf(3), leaf(3)).sum().backward()
    work = [name for name in operations if name.split(".")[1] not in ("view", "detach", "clone")]
    assert work == ["aten.mul.Tensor"] * 3


def test_module_with_buffers_and_intermediates():
    class Noisy(retape.CustomModule):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.tensor(3.0))
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, x):
            self.calls += 1
            self.noise = torch.rand_like(x)
            return x * self.noise * self.scale

        def backward(self, grad):
            return {"x": grad * self.noise * self.scale}

    module, x = Noisy(), leaf(3)
    f = compiled(lambda x: module(module(x)))
    for _ in range(3):
        y = f(x)
        assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)
    assert module.calls == 6


@pytest.mark.parametrize("fullgraph", [True, False])
def test_mistakes_are_still_errors(fullgraph):
    weight = leaf(3)
    closed = retape.function(lambda x: x * weight)
    closed.backward(lambda grad: {"x": grad * weight})
    forgetful = retape.function(lambda x: x * 2)
    forgetful.backward(lambda grad: {})
    for f, message in [(closed, "not among its arguments"), (forgetful, "no gradient for `x`")]:
        with pytest.raises(RetapeError if not fullgraph else Exception, match=message):
            compiled(lambda x, f=f: f(x + 1), fullgraph)(leaf(3)).sum().backward()


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_what_cannot_be_traced_runs_eagerly(where):
    @retape.function
    def f(x):
        retape.stash(square=x * x)
        return x if where == "forward" and x.sum() > 1e9 else x**3

    @f.backward
    def _(grad, square):
        return {"x": grad if where == "backward" and grad.sum() > 1e9 else -3 * grad * square}

    x = leaf(3)
    y = compiled(lambda x: f(x + 1) * 2, fullgraph=False)(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], -6 * (x + 1) ** 2)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_compiled_transform_keeps_the_rule_or_fails(transform):
    f, x = transform(lambda x: reverse(x).sum()), torch.randn(3)
    with pytest.raises(Exception, match=r"cannot be compiled under torch\.func"):
        compiled(f)(x)
    torch.compiler.reset()
    try:
        result = compiled(f, fullgraph=False)(x)
    except RuntimeError as error:
        assert torch.__version__ < "2.13" and "Do not compile this transform" in str(error)
    else:
        assert_close(result, -torch.ones(3))


def test_second_derivative_is_an_error_with_the_eager_backend_too():
    x = leaf(3)
    y = torch.compile(lambda x: cubic(x).mul_(2).sin(), backend="eager", fullgraph=True)(x)
    assert_same_gradients(y.clone(), (2 * plain_cubic(x)).sin(), [x])
    y = torch.compile(lambda x: cubic(x).mul_(2).sin(), backend="eager", fullgraph=True)(x)
    with pytest.raises(RetapeError, match="leave its rule out"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_callback():
    f = retape.function(lambda fn, x: torch.no_grad()(fn)(x))
    f.backward(lambda grad, fn: {"x": fn(grad)})
    x, k = leaf(3), leaf(3)
    y = compiled(lambda x: f(lambda z: z * k.detach() * k.shape[0], x))(x)
    assert_same_gradients(y, x * k * 3, [x])


def test_second_derivative_is_an_error():
    x = leaf(3)
    y = compiled(lambda x: cubic(x).sin())(x)
    with pytest.raises(RuntimeError, match=r"double backward|donated buffer|does not require grad"):
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        first.sum().backward()

"""`torch.func` and autocast."""

import pytest
import torch
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import retape
from retape import RetapeError
from tests.custom.functions import Dense, cubic, leaf, plain_cubic, product, reverse


def summed(f):
    return lambda *args: f(*args).sin().sum()


TRANSFORMS = {
    "grad": lambda f: grad(summed(f)),
    "vmap": lambda f: vmap(f, in_dims=1),
    "vmap_grad": lambda f: vmap(grad(summed(f))),
    "grad_vmap": lambda f: grad(summed(vmap(vmap(f)))),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),)),
    "jvp_vmap": lambda f: lambda x: jvp(vmap(f), (x,), (x.cos(),)),
    "vjp": lambda f: lambda x: vjp(f, x)[1](x.cos()),
    "grad_grad": lambda f: grad(summed(grad(summed(f)))),
    "grad_grad_vmap": lambda f: grad(summed(grad(summed(vmap(f))))),
    "hessian": lambda f: hessian(summed(f)),
    "vmap_hessian": lambda f: vmap(hessian(summed(f))),
    "jacrev_jacfwd": lambda f: jacrev(jacfwd(f)),
    "jacfwd_jacfwd": lambda f: jacfwd(jacfwd(f)),
    "jacfwd_jacfwd_vmap": lambda f: jacfwd(jacfwd(vmap(f))),
    "jacfwd_jacfwd_jacfwd": lambda f: jacfwd(jacfwd(jacfwd(summed(f)))),
    "jacfwd_jacrev_jacfwd": lambda f: jacfwd(jacrev(jacfwd(summed(f)))),
    "jacrev_jacfwd_jacfwd": lambda f: jacrev(jacfwd(jacfwd(summed(f)))),
    "jacfwd_hessian": lambda f: jacfwd(hessian(summed(f))),
    "jacrev_hessian": lambda f: jacrev(hessian(summed(f))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_agrees_with_plain_pytorch(name, device):
    x, transform = torch.randn(2, 3, dtype=torch.float64, device=device), TRANSFORMS[name]
    assert_close(
        transform(lambda x: product(cubic(x.sin(), p=0.2), x))(x),
        transform(lambda x: plain_cubic(x.sin(), 0.2) * x)(x),
    )


def test_the_rule_is_what_is_used():
    x = leaf(2, 3)
    assert_close(vmap(grad(lambda x: reverse(x, scale=2).sum()))(x), torch.full_like(x, -2))
    vmap(reverse)(x).sum().backward()
    assert_close(x.grad, -torch.ones_like(x))


def test_rule_that_calls_a_surrogate():
    f = retape.function(lambda x: x * 1)
    f.backward(lambda grad: {"x": -f(grad)})
    assert grad(grad(lambda x: f(x) ** 3))(torch.tensor(1.0)) == -6


def test_autograd_over_a_transform():
    x = leaf(3)
    assert_close(torch.autograd.grad(grad(lambda x: cubic(x).sum())(x).sum(), x)[0], 15 * x)


def test_unbatched_argument_gets_the_sum():
    xs, w = leaf(4, 3), leaf(3)
    assert_close(grad(lambda w: vmap(product, (0, None))(xs, w).sum())(w), xs.sum(0))


def test_structures_aux_and_needs():
    @retape.function(has_aux=True)
    def f(d, *, k):
        return {"y": d["a"] * d["b"] * k, "at": d["a"].argmax()}, {"top": d["a"].max(), "k": k}

    @f.backward
    def _(grad, d, k, needs):
        assert list(needs) == ["d.a"]
        return {"d": {"a": grad["y"] * d["b"] * k}}

    def loss(a, b):
        output, aux = f({"a": a, "b": b}, k=3)
        assert aux["k"] == 3
        return output["y"].sum() + aux["top"], (aux["top"], output["at"])

    a, b = torch.randn(4, 3), torch.randn(4, 3)
    assert_close(vmap(grad(loss, has_aux=True))(a, b), (3 * b, (a.amax(1), a.argmax(1))))


def test_forward_may_use_numpy_under_grad():
    @retape.function
    def double(x):
        return torch.as_tensor(2 * x.numpy())

    double.backward(lambda grad: {"x": double(grad)})
    assert grad(grad(lambda x: double(x) ** 2))(torch.tensor(1.0)) == 8


def test_per_example_gradients_of_a_module():
    module, xs = Dense().double(), torch.randn(5, 1, 3).double()
    parameters = {name: p.detach() for name, p in module.named_parameters()}
    found = vmap(grad(lambda p, x: functional_call(module, p, x).sum()), (None, 0))(parameters, xs)
    for index, x in enumerate(xs):
        expected = torch.autograd.grad(module.plain(x).sum(), [module.weight, module.bias])
        assert_close((found["weight"][index], found["bias"][index]), expected)


def test_hessian_of_a_module():
    class Square(retape.CustomModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(3))

        def forward(self, x):
            retape.stash(inner=self.weight * x)
            return (self.weight * x) ** 2

        def backward(self, grad, x, inner):
            return {"x": 2 * grad * inner * self.weight, "weight": 2 * grad * inner * x}

        def jvp(self, tangents, x, inner):
            return 2 * inner * (tangents["x"] * self.weight + x * tangents["weight"])

    module, arguments = Square(), (torch.randn(3), torch.randn(3))
    ours = summed(lambda w, x: functional_call(module, {"weight": w}, x))
    plain = summed(lambda w, x: (w * x) ** 2)
    assert_close(hessian(ours, (0, 1))(*arguments), hessian(plain, (0, 1))(*arguments))


def test_what_cannot_work_is_an_error():
    x = torch.randn(3)
    with pytest.raises(RetapeError, match="no jvp rule"):
        hessian(summed(reverse))(x)


@pytest.mark.parametrize("name", ["grad", "grad_vmap", "jacfwd", "jvp_vmap", "grad_grad"])
@pytest.mark.parametrize("passed", [True, False])
def test_closed_over_tensor(name, passed):
    def outer(w):
        f = retape.function(lambda x: x * w)
        f.backward(lambda grad: {"x": grad})
        f.jvp(lambda tangents: tangents["x"])
        return f(w + 1 if passed else torch.ones(w.shape))

    with pytest.raises(RetapeError, match="not among its arguments"):
        TRANSFORMS[name](outer)(torch.randn(2, 3))


def test_closed_over_constant():
    def outer(x, k):
        scale = retape.function(lambda x: x * k)
        scale.backward(lambda grad: {"x": grad})
        return scale(x).sum(), scale(x)

    x, k = torch.randn(2, 3), torch.randn(2, 3)
    assert_close(vmap(grad(outer, has_aux=True))(x, k), (torch.ones(2, 3), x * k))


def test_edits_are_errors_here_too():
    f = retape.function(lambda x: x.mul_(2) + 1)
    f.backward(lambda grad: {"x": 2 * grad})
    g = retape.function(lambda x: x * 2)
    g.backward(lambda grad: {"x": grad.mul_(2)})
    for fn in (f, g):
        with pytest.raises(RetapeError, match="wrote in place"):
            vmap(grad(summed(fn)))(torch.randn(2, 3))


@pytest.mark.parametrize("in_forward", [True, False])
@pytest.mark.parametrize("in_backward", [True, False])
def test_rule_runs_under_the_autocast_of_its_forward(in_forward, in_backward, device):
    matmul = retape.function(lambda a, b: a @ b)
    matmul.backward(lambda grad, a, b: {"a": grad @ b.T, "b": a.T @ grad})
    inputs = [leaf(4, 4, device=device, dtype=torch.float32) for _ in range(2)]
    with torch.autocast(device.type, torch.bfloat16, in_forward):
        ours, plain = matmul(*inputs), torch.matmul(*inputs)
    with torch.autocast(device.type, torch.bfloat16, in_backward):
        found = torch.autograd.grad(ours.sum(), inputs)
    assert_close((ours, found), (plain, torch.autograd.grad(plain.sum(), inputs)))

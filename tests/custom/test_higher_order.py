"""Second and higher derivatives, and forward mode, outside `torch.func`."""

import pytest
import torch
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck
from torch.testing import assert_close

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
    smooth_cubic,
)


def derivatives(f, x, order):
    found = [f(x)]
    for _ in range(order):
        found += grad(found[-1].sum(), x, create_graph=True)
    return found


def times_stash(compute):
    """Return `x ** 2`, with a rule that multiplies by whatever `compute` stashed."""

    @retape.function
    def f(x):
        retape.stash(value=compute(x))
        return x * x

    f.backward(lambda grad, x, value: {"x": grad * x * value})
    return f


def test_second_derivative_through_a_stash():
    @retape.function
    def quartic(x):
        retape.stash(square=x * x)
        return x**4 / 2

    quartic.backward(lambda grad, x, square: {"x": grad * 2 * x * square})
    x = torch.tensor(2.0, requires_grad=True)
    assert [d.item() for d in derivatives(quartic, x, 4)] == [8, 16, 24, 24, 12]


def test_input_that_the_rule_names_but_does_not_use(device):
    x = leaf(3, device=device)
    assert_close(derivatives(smooth_cubic, x, 3), derivatives(plain_cubic, x, 3))
    assert gradgradcheck(smooth_cubic, x, check_fwd_over_rev=True)


def test_input_that_the_rule_does_not_name_is_an_error_whatever_became_of_it():
    x = leaf(3)
    written, detached = x + 1, x + 1
    outputs = cubic(x), cubic(x + 1), cubic(written), cubic(detached)
    written.neg_()
    detached.detach_()
    for y in outputs:
        with pytest.raises(RetapeError, match="Add `x` to the parameters of the backward rule"):
            grad(y.sum(), x, create_graph=True)


def test_saved_arguments_and_output():
    exp = retape.function(lambda x: x.exp())
    exp.backward(lambda grad, output: {"x": grad * output})
    assert gradgradcheck(lambda a, b: exp(product(a.sin(), b)), (leaf(3), leaf(3)))


def test_stash_that_is_the_output_or_an_input():
    @retape.function
    def f(x):
        y = x.exp()
        retape.stash(y=y, same=x)
        return y, x * x

    f.backward(lambda grad, y, same: {"x": grad[0] * y + grad[1] * 2 * same})
    assert gradgradcheck(lambda x: f(x.sin()), leaf(3))


def test_forward_runs_again_only_if_a_derivative_needs_it():
    runs = []
    f = times_stash(lambda x: runs.append(1) or x.sin())
    x = leaf(3)
    (first,) = grad(f(x).sum(), x, create_graph=True)
    assert len(runs) == 1
    first.sum().backward()
    assert len(runs) == 2


def test_second_run_adds_nothing_to_the_log_of_a_module_argument():
    @retape.function
    def f(x, module):
        module.log.append(1)
        retape.stash(twice=2 * x)
        return x * x

    f.backward(lambda grad, x, twice: {"x": grad * twice})
    module = torch.nn.Module()
    module.log = []
    assert derivatives(lambda x: f(x, module), leaf(), 2)[2] == 2 and module.log == [1]


def test_module():
    module, x = Dense().double(), leaf(4, 3)
    inputs = [x, module.weight, module.bias]

    def penalty_gradients(f):
        first = grad(f(x.sin()).square().sum(), inputs, create_graph=True)
        return grad(sum(g.square().sum() for g in first), inputs)

    assert_close(penalty_gradients(module), penalty_gradients(module.plain))
    assert module.calls == 1


def test_module_with_buffers_that_its_forward_updates():
    class Scaled(retape.CustomModule):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.tensor(3.0).double())
            self.register_buffer("calls", torch.zeros(5000))

        def forward(self, x):
            self.calls += 1
            retape.stash(square=self.scale * x * x)
            return self.scale * x**3

        def backward(self, grad, x, square):
            return {"x": 3 * grad * square}

    module, x = Scaled(), leaf(3)
    assert_close(derivatives(module, x, 3), derivatives(lambda x: 3 * x**3, x, 3))
    assert module.calls[0] == 1


@pytest.mark.parametrize("compute", [torch.rand_like, lambda x: (x > 0).double(), torch.sign])
def test_noise_and_masks_are_constants(compute):
    x = torch.cat([leaf(50), torch.tensor([-1e-12])]).detach().requires_grad_()
    (first,) = grad(times_stash(compute)(x).sum(), x, create_graph=True)
    state = torch.get_rng_state()
    assert_close(grad(first.sum(), x)[0], first / x)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "compute, message",
    [
        (lambda x: x * torch.rand_like(x), "came out different"),
        (lambda x: torch.from_numpy(x.numpy() ** 2), "the forward fails"),
        (lambda x: torch.from_numpy(x.detach().numpy() ** 2), "the forward detaches"),
        (lambda x: torch.from_numpy(x.detach().numpy() ** 3), "the forward detaches"),
        (lambda x: x.detach().softmax(0), "the forward detaches"),
    ],
)
def test_stash_whose_history_cannot_be_found(compute, message):
    with pytest.raises(RetapeError, match=f"stashed `value`.*{message}"):
        derivatives(times_stash(compute), leaf(3), 2)


@pytest.mark.parametrize(
    "compute",
    [lambda x: x.norm().item(), lambda x: x.numpy().sum(), lambda x: x.numpy() ** 2],
    ids=["float", "NumPy scalar", "array"],
)
def test_stashed_number_that_depends_on_an_input(compute):
    @retape.function
    def f(x):
        retape.stash(value=compute(x))
        return x * x

    f.backward(lambda grad, x, value: {"x": grad * x * torch.as_tensor(value)})
    x = leaf(3)
    assert_close(grad(f(x).sum(), x)[0], x * torch.as_tensor(compute(x.detach())))
    with pytest.raises(RetapeError, match="autograd cannot see, because the stashed `value`"):
        derivatives(f, x, 2)


@pytest.mark.parametrize(
    "compute",
    [lambda x: len(x) ** 0.5, lambda x: torch.rand(()).item(), lambda x: x[0].sign().item()],
    ids=["constant", "random", "step"],
)
def test_stashed_number_that_is_locally_constant(compute):
    @retape.function
    def f(x):
        retape.stash(value=(value := compute(x)))
        return x * x * value / 2

    f.backward(lambda grad, x, value: {"x": grad * x * value})
    _, first, second = derivatives(f, x := leaf(3), 2)
    assert_close(second, first / x)


@pytest.mark.parametrize("related", ["computed from", "same"])
def test_rule_that_runs_autograd_on_related_arguments(related):
    def plain(a, b):
        return a.sin() * b

    f = retape.function(plain)

    @f.backward
    def _(g, a, b):
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            found = grad(plain(a, b), (a, b), g, create_graph=create_graph)
        return dict(zip("ab", found, strict=True))

    def call(f):
        return lambda w: f(w if related == "same" else w + 1, w)

    w = leaf(3)
    for _ in range(2):
        assert_same_gradients(call(f)(w), call(plain)(w), [w])
        assert_close(derivatives(call(f), w, 2), derivatives(call(plain), w, 2))


def test_rule_that_autograd_cannot_see():
    square = retape.function(lambda x, y: x * x + y.floor())

    @square.backward
    def _(grad, x):
        with torch.no_grad():
            return {"x": 2 * grad * x, "y": torch.zeros_like(x)}

    x = leaf(3)
    for _ in range(2):
        (first,) = grad(square(x, x).sum(), x, create_graph=True)
        assert_close(first, 2 * x)
        with pytest.raises(RetapeError, match="computes with one under no_grad"):
            first.sum().backward()
    assert not grad(square(x.detach(), x).sum(), x, create_graph=True)[0].any()


def test_noise_under_hessian():
    @retape.function
    def f(x):
        retape.stash(mask=(x > 0).double(), twice=2 * x)
        return x.relu() ** 2

    f.backward(lambda grad, mask, twice: {"x": grad * mask * twice})
    f.jvp(lambda tangents, mask, twice: tangents["x"] * mask * twice)
    x = torch.tensor([-1.0, 2.0]).double()
    assert torch.func.hessian(lambda x: f(x).sum())(x).tolist() == [[0, 0], [0, 2]]


def test_forward_mode():
    assert gradcheck(lambda a, b: product(cubic(a), b), (leaf(3), leaf(3)), check_forward_ad=True)


def test_forward_over_reverse_without_create_graph():
    x, v = leaf(3), torch.randn(3).double()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, v)
        (first,) = grad(cubic(dual).sum(), dual)
        assert_close(forward_ad.unpack_dual(first).tangent, 15 * x * v)


def test_reverse_over_forward():
    x, v = leaf(3), torch.randn(3).double()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(cubic(forward_ad.make_dual(x, v))).tangent
    assert_close(grad(tangent.sum(), x)[0], 15 * x * v)


def test_forward_mode_mistakes():
    split = retape.function(lambda x: {"a": x + 1, "b": x + 2})
    split.jvp(lambda tangents: {"a": tangents["x"]})
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with pytest.raises(RetapeError, match=r"no jvp rule.*@reverse\.jvp"):
            reverse(dual)
        with pytest.raises(RetapeError, match="not among its arguments"):
            retape.function(lambda x: x * dual)(torch.ones(2))
        with pytest.raises(RetapeError, match=r"no tangent for `output\.b`"):
            split(dual)

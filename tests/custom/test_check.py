import pytest
import torch

import retape
from retape import RetapeError, check_gradients
from tests.custom.functions import Dense, cubic, leaf, smooth_cubic


def affine(weight_error=1.0, shift_rule=lambda grad: grad):
    @retape.function(has_aux=True)
    def f(x, parts, *, k):
        return {"y": k * x * parts["weight"] + parts["shift"], "n": 3}, x * 2

    @f.backward
    def _(grad, x, parts, k):
        grad = grad["y"]
        weight, shift = weight_error * k * grad * x, shift_rule(grad)
        return {"x": k * grad * parts["weight"], "parts": {"weight": weight, "shift": shift}}

    return f


def check(f, scale=1.0):
    x, weight, shift = (leaf(2, dtype=torch.float32) for _ in range(3))
    check_gradients(f, x, {"weight": weight, "shift": shift}, k=scale)
    assert x.grad is None and x.dtype == torch.float32


def test_accepts_right_gradients(device):
    check(affine())
    check(affine(), scale=1e6)
    check_gradients(cubic, x=leaf(2, 2, device=device), p=2.0)
    check_gradients(lambda z: (z * z.conj() + z.exp(), z.abs()), leaf(2, dtype=torch.complex64))
    check_gradients(torch.nn.functional.dropout, leaf(8, device=device), 0.5)
    check_gradients(lambda *xs: torch.cat(xs), leaf(0), leaf(1).expand(2))


def test_names_a_slightly_wrong_input_and_no_other():
    with pytest.raises(RetapeError) as caught:
        check(affine(weight_error=1.001))
    _, line = str(caught.value).splitlines()
    assert line.startswith("  `parts.weight`: off by up to")
    assert "d output.y[" in line and "1.001 times what it should be" in line


@pytest.mark.parametrize(
    "rule",
    [
        lambda grad: None,
        lambda grad: grad.flip(0),
        lambda grad: grad.abs(),
        lambda grad: grad * grad,
        lambda grad: grad * torch.nan,
        lambda grad: grad / grad.norm(),
    ],
)
def test_rejects(rule):
    with pytest.raises(RetapeError, match=r"1 of 3 inputs:\n  `parts\.shift`"):
        check(affine(shift_rule=rule))


def test_small_gradients_are_checked_too():
    tiny = retape.function(lambda x: 1e-9 * x)
    tiny.backward(lambda grad: {"x": 2e-9 * grad})
    with pytest.raises(RetapeError, match="2 times"):
        check_gradients(tiny, leaf(2))


def test_a_large_output_does_not_hide_a_small_error():
    shifted = retape.function(lambda x: x + 1e5)
    shifted.backward(lambda grad: {"x": grad * 1.005})
    with pytest.raises(RetapeError, match="off by up to"):
        check_gradients(shifted, leaf(2))
    check_gradients(lambda x: cubic(x) + 1e5, leaf(2))


def test_missing_conjugate():
    square = retape.function(lambda z: z * z)
    square.backward(lambda grad, z: {"z": grad * 2 * z})
    with pytest.raises(RetapeError, match=r"z\.(real|imag)"):
        check_gradients(square, leaf(dtype=torch.complex128))


def test_modules_are_checked_and_left_alone():
    class Wrong(Dense):
        def backward(self, grad, x, hidden, needs):
            return {**super().backward(grad, x, hidden, needs), "bias": grad.sum(0)}

    module = Dense()
    check_gradients(module, leaf(2, 3))
    check_gradients(module.forward, leaf(2, 3))
    check_gradients(lambda net, x: net(x), torch.nn.BatchNorm1d(3), leaf(4, 3))
    assert (module.calls, module.weight.dtype, module.weight.grad) == (0, torch.float32, None)
    with pytest.raises(RetapeError, match="1 of 2 inputs:\n  `bias`"):
        check_gradients(Wrong(), torch.randn(2, 3))


def test_refuses_what_it_cannot_judge():
    count = iter(range(10))
    for f, x, message in [
        (cubic, torch.ones(2), "nothing to check"),
        (lambda x: x.float(), leaf(2), "too coarse"),
        (lambda x: x.argmax(), leaf(2), "no floating-point"),
        (lambda x: x / 0, leaf(2), "not finite"),
        (lambda x: x + next(count), leaf(2), "different outputs"),
        (None, leaf(2), "takes a function"),
    ]:
        with pytest.raises(RetapeError, match=message):
            check_gradients(f, x)


def test_second_derivatives_and_forward_mode():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.twice = 2 * x
            return x * x

        backward = staticmethod(lambda ctx, grad: grad * ctx.twice)
        jvp = staticmethod(lambda ctx, tangent: tangent.abs() * ctx.twice)

    check_gradients(order=3, forward=True)(smooth_cubic, leaf(2), p=2.0)
    check_gradients(order=2, forward=True)(torch.nn.Linear(2, 1), leaf(2))
    check_gradients(order=2, forward=True)(torch.exp, leaf(2, dtype=torch.complex64))
    check_gradients(lambda x, order, forward: x * order, leaf(2), order=2, forward=None)
    check_gradients(Square.apply, leaf(2))
    with pytest.raises(RetapeError, match=r"derivatives of order 2 of apply[\s\S]*d grad\(args"):
        check_gradients(order=2)(Square.apply, leaf(2))
    with pytest.raises(RetapeError, match="forward-mode gradients"):
        check_gradients(forward=True)(Square.apply, leaf(2))
    for options in ({"order": 0}, {"foward": True}):
        with pytest.raises(RetapeError, match="takes the options"):
            check_gradients(**options)


def test_option_that_is_passed_to_the_function():
    with pytest.raises(RetapeError, match=r"check_gradients\(order=2\)\(f, x\)"):
        retape.check_gradients(lambda x: x * x, torch.ones(1, requires_grad=True), order=2)

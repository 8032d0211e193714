"""Custom functions that several test files use, and their plain PyTorch twins."""

import torch

import retape


def plain_cubic(x, p=0.5):
    return p * (5 * x**3 - 3 * x)


@retape.function
def cubic(x: torch.Tensor, *, p: float = 0.5) -> torch.Tensor:
    """A Legendre polynomial."""
    retape.stash(square=x * x)
    return plain_cubic(x, p)


@cubic.backward
def _(grad, p, square):
    return {"x": grad * 3 * p * (5 * square - 1)}


@cubic.jvp
def _(tangents, p, square):
    return tangents["x"] * 3 * p * (5 * square - 1)


@retape.function
def smooth_cubic(x, *, p=0.5):
    """`cubic`, with the argument that a higher derivative of its stash needs named in the rule."""
    retape.stash(square=x * x)
    return plain_cubic(x, p)


smooth_cubic.backward(lambda grad, x, p, square: {"x": grad * 3 * p * (5 * square - 1)})
smooth_cubic.jvp(lambda tangents, p, square: tangents["x"] * 3 * p * (5 * square - 1))


@retape.function
def product(a, b):
    return a * b


@product.backward
def _(grad, a, b):
    return {"a": grad * b, "b": grad * a}


@product.jvp
def _(tangents, a, b):
    return tangents["a"] * b + a * tangents["b"]


@retape.function
def reverse(x, *, scale=1.0):
    """The identity, with a gradient that autograd would never find by itself."""
    return x


@reverse.backward
def _(grad, scale):
    return {"x": -scale * grad}


class Dense(retape.CustomModule):
    """`gain * tanh(x @ weight.T + bias)`."""

    def __init__(self, gain=2.0, bias=True):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2, 3))
        self.bias = torch.nn.Parameter(torch.randn(2)) if bias else None
        self.gain = gain
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        hidden = torch.nn.functional.linear(x, self.weight, self.bias).tanh()
        retape.stash(hidden=hidden)
        return self.gain * hidden

    def backward(self, grad, x, hidden, needs):
        inner = grad * self.gain * (1 - hidden**2)
        grads = {"x": inner @ self.weight, "weight": inner.T @ x}
        if "bias" in needs:
            grads["bias"] = inner.sum(0)
        return grads

    def plain(self, x):
        return self.gain * torch.nn.functional.linear(x, self.weight, self.bias).tanh()


def leaf(*shape, device=None, dtype=torch.float64):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def assert_same_gradients(output, expected, inputs):
    """Compare two outputs, and their gradients under one random cotangent."""
    torch.testing.assert_close(output, expected)
    cotangent = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(output, inputs, cotangent),
        torch.autograd.grad(expected, inputs, cotangent),
    )

"""Custom functions together with the rest of retape."""

import pytest
import torch
from torch.testing import assert_close

import retape
from examples.maskless_dropout import MasklessDropout
from tests.custom.functions import Dense, cubic, leaf, product, reverse, smooth_cubic


def saved_tags(run):
    tags = []

    def pack(tensor, info):
        tags.append(info.tag)
        return tensor.detach()

    with retape.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = run()
    output.sum().backward()
    return sorted(tags)


def test_saved_values_are_tagged_with_their_names():
    exp = retape.function(lambda x: x.exp())
    exp.backward(lambda grad, output: {"x": grad * output})
    assert saved_tags(lambda: product(leaf(2), leaf(2))) == ["a", "b"]
    assert saved_tags(lambda: cubic(leaf(2))) == ["square"]
    assert saved_tags(lambda: exp(leaf(2))) == ["output"]
    assert saved_tags(lambda: Dense().double()(leaf(1, 3))) == ["bias", "hidden", "weight", "x"]


@retape.function
def through_numpy(x):
    y = torch.empty_like(x)
    y.numpy()[...] = 2 * x.numpy()
    return y


through_numpy.backward(lambda grad: {"x": 2 * grad})


@pytest.mark.parametrize("create_graph", [False, True])
def test_same_gradients_under_recompute(create_graph):
    dense, dropout, x = Dense().double(), MasklessDropout(0.3), leaf(4, 3)
    inputs = [x, *dense.parameters()]

    def loss():
        torch.manual_seed(1)
        h = dropout(dense(x.sin()).cos())
        total = product(through_numpy(reverse(h)).sin(), h.exp()).sum()
        return (total + smooth_cubic(x).sum()).square()

    def gradients(value):
        found = torch.autograd.grad(value, inputs, create_graph=create_graph)
        return torch.autograd.grad(found[0].square().sum(), inputs) if create_graph else found

    expected = gradients(loss())
    with retape.Tape(retape.Rule(retape.Recompute())):
        value = loss()
    assert_close(gradients(value), expected, rtol=0, atol=0)


def test_a_rule_can_pick_a_stash_by_name():
    x = leaf(64, dtype=torch.float32)
    with retape.Tape(retape.Rule(retape.Cast(torch.bfloat16), tag="square")):
        y = cubic(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 1.5 * (5 * (x * x).bfloat16().float() - 1))


def test_changed_value_is_an_error_under_a_tape():
    x, k = leaf(2), torch.ones(2)
    with retape.Tape():
        y = product(x, k)
    k.add_(1)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        y.sum().backward()


def test_cut():
    x = leaf(2)
    for f in (cubic, lambda x: product(x, x), lambda x: product(x, x)):
        y = f(x)
        total = (y * x).sum()
        retape.cut(y)
        assert_close(torch.autograd.grad(total, x)[0], y)


def test_forward_can_be_run_again_and_records_once(monkeypatch):
    """A Tape remakes saved tensors by calling `apply` again, with the arguments that it saw."""

    class Recording(retape.CustomModule, has_aux=True):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(2).double())
            self.calls, self.log, self.options = 0, [], {"rates": [2.0], "seen": []}
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x, notes):
            self.calls += 1
            self.total.fill_(7)
            for log in (self.log, self.options["seen"], notes):
                log.append(self.calls)
            retape.stash(hidden=x * self.calls * self.options["rates"][0] * len(self.log))
            return x * self.weight, self.calls

        def backward(self, grad, x, hidden):
            return {"x": grad * self.weight, "weight": grad * x}

    def watching(cls, *arguments):
        seen.append((cls, arguments))
        return real.__get__(None, cls)(*arguments)

    seen, notes, module, x = [], [], Recording(), leaf(2)
    real = vars(torch._C._FunctionBase)["apply"]
    base = torch.autograd.function._SingleLevelFunction
    monkeypatch.setattr(base, "apply", classmethod(watching), raising=False)
    y, aux = module(x, notes)
    module.options["rates"][0] = 9.0
    module.total.fill_(1)
    ((cls, arguments),) = seen
    for _ in range(2):
        (again,) = real.__get__(None, cls)(*arguments)
        assert_close(again.grad_fn.saved_tensors, y.grad_fn.saved_tensors)
    assert (aux, module.calls, module.total) == (1, 1, 1)
    assert notes == module.log == module.options["seen"] == [1]
    assert_close(torch.autograd.grad(y.sum(), x)[0], module.weight)


def test_a_module_or_a_solver_runs_again_only_once_it_is_declared():
    runs = []

    class Sine(retape.CustomModule):
        def forward(self, x):
            runs.append(None)
            return x.sin()

        def backward(self, grad, x):
            return {"x": grad * x.cos()}

    @retape.implicit(lambda z, x: z - x.sin(), tolerance=float("inf"))
    def sine(x):
        runs.append(None)
        return x.sin()

    def count(layer):
        runs.clear()
        with retape.Tape(retape.Rule(retape.Recompute())):
            loss = layer(x).square().sum()
        assert_close(torch.autograd.grad(loss, x)[0], (2 * x).sin())
        return len(runs)

    x = leaf(64)
    for declared, layer in ((Sine, Sine()), (sine, sine)):
        assert count(layer) == 1
        retape.repeatable(declared)
        assert count(layer) == 2
    with pytest.raises(retape.RetapeError, match="no forward or rule of its own"):
        retape.repeatable(type("Child", (Sine,), {}))

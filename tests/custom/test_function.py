"""Binding, structures, state and the decorator itself."""

import collections
import copy
import dataclasses
import inspect
import pickle
import threading
import types
import typing
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import retape
from retape import RetapeError
from tests.custom.functions import assert_same_gradients, cubic, leaf, plain_cubic, product, reverse

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Affine:
    weight: torch.Tensor
    shift: torch.Tensor
    label: str = "affine"


def test_keyword_only_option(device):
    x = leaf(3, device=device)
    assert_same_gradients(cubic(x, p=2.0), plain_cubic(x, 2.0), [x])
    assert_same_gradients(cubic(x=x), plain_cubic(x), [x])


def test_every_kind_of_parameter():
    @retape.function
    def f(x, /, a=2.0, b=3.0, *rest, c=5.0, **more):
        return x * a * b * c + sum(rest) + more["w"] * more["k"]

    @f.backward
    def _(grad, a, b, *, c, rest, k):
        return {"x": grad * a * b * c, "rest": [grad] * len(rest), "w": grad * k}

    x, r, w = leaf(2), leaf(2), leaf(2)
    assert_same_gradients(f(x, b=7.0, w=w, k=4), x * 70 + w * 4, [x, w])
    assert_same_gradients(f(x, 1, 1, r, r, c=2, w=w, k=1), 2 * x + 2 * r + w, [x, r, w])


def test_keywords_as_a_whole():
    @retape.function
    def total(**terms):
        return sum(terms.values())

    total.backward(lambda grad, terms: {"terms": dict.fromkeys(terms, grad)})
    a, b = leaf(2), leaf(2)
    assert_same_gradients(total(a=a, self=b), a + b, [a, b])


def test_a_bad_call_fails_as_any_python_call():
    with pytest.raises(TypeError, match=r"cubic\(\) got an unexpected keyword argument 'q'"):
        cubic(leaf(1), q=1)
    with pytest.raises(TypeError, match="takes 1 positional argument but 2 were given"):
        cubic(leaf(1), 1)


@pytest.mark.parametrize("as_dict", [False, True])
def test_tensors_inside_arguments(as_dict):
    @retape.function
    def f(xs, table, affine):
        return (xs[0] + xs[1][0]) * affine.weight + affine.shift * table["k"]

    @f.backward
    def _(grad, xs, table, affine):
        parts = {"weight": grad * (xs[0] + xs[1][0]), "shift": grad * table["k"]}
        return {
            "xs": [grad * affine.weight, (grad * affine.weight, None)],
            "table": {"k": grad * affine.shift},
            "affine": parts if as_dict else Affine(**parts),
        }

    a, b, k, w, s = inputs = [leaf(2) for _ in range(5)]
    output = f([a, (b, "text")], {"n": 3, "k": k}, Affine(w, s))
    assert_same_gradients(output, (a + b) * w + s * k, inputs)


def test_module_argument(device):
    @retape.function
    def recomputed(net, x):
        return net(x)

    @recomputed.backward
    def _(grad, net, x):
        names, parameters = zip(*net.named_parameters(), strict=True)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            gx, *gs = torch.autograd.grad(net(x), [x, *parameters], grad)
        return {"x": gx, "net": dict(zip(names, gs, strict=True))}

    shared = nn.Linear(3, 3)
    net = nn.Sequential(shared, nn.BatchNorm1d(3), nn.Tanh(), shared).double().to(device)
    twin, x = copy.deepcopy(net), leaf(4, 3, device=device)
    (recomputed(net, x) * recomputed(net, x * 2)).sum().backward()
    (twin(x) * twin(x * 2)).sum().backward()
    assert_close([p.grad for p in net.parameters()], [p.grad for p in twin.parameters()])
    assert_close(net.state_dict(), twin.state_dict())  # the rule's own run updates no statistics


def test_recurrent_module_argument():
    @retape.function
    def last(rnn, x):
        return rnn(x)[0][-1]

    @last.backward
    def _(grad, rnn, x):
        named = dict(rnn.named_parameters())
        with torch.enable_grad():
            grads = torch.autograd.grad(rnn(x)[0][-1], list(named.values()), grad)
        return {"rnn": dict(zip(named, grads, strict=True))}

    rnn, x = nn.LSTM(2, 2).double(), torch.randn(3, 2).double()
    for _ in range(2):
        assert_same_gradients(last(rnn, x), rnn(x)[0][-1], list(rnn.parameters()))


def test_decorated_method():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2).double())

        @retape.function
        def forward(self, x):
            return self.weight * x

        @forward.backward
        def _(grad, self, x):
            return {"x": grad * self.weight, "self": {"weight": grad * x}}

    module, x = Scale(), leaf(2)
    assert_same_gradients(module(x), module.weight * x, [x, module.weight])


@pytest.mark.parametrize(
    "pack, unpack",
    [
        (lambda a, b: [a, b], tuple),
        (lambda a, b: {"a": a, "b": (b, None, 3)}, lambda d: (d["a"], d["b"][0])),
        (Pair, lambda p: (p.first, p.second)),
        (Affine, lambda d: (d.weight, d.shift)),
    ],
    ids=["list", "dict", "namedtuple", "dataclass"],
)
def test_structured_output(pack, unpack):
    @retape.function
    def f(x):
        return pack(x.sin(), x.exp())

    @f.backward
    def _(grad, x, output):
        assert type(grad) is type(output)
        (g_sin, g_exp), (_, exp) = unpack(grad), unpack(output)
        return {"x": g_sin * x.cos() + g_exp * exp}

    x = leaf(3)
    assert type(f(x)) is type(pack(x, x))
    assert_same_gradients(torch.mul(*unpack(f(x))), x.sin() * x.exp(), [x])
    assert_same_gradients(unpack(f(x))[1], x.exp(), [x])  # the unused output's gradient is zero


def test_integer_output_and_one_tensor_returned_twice():
    @retape.function
    def f(x):
        y = 2 * x
        return y, x.argmax(), y

    f.backward(lambda grad: {"x": 2 * grad[0] + 2 * grad[2]})
    x = leaf(3)
    a, index, b = f(x)
    assert index == x.argmax() and not index.requires_grad
    assert_same_gradients(a.mul_(5) + b, 12 * x, [x])


def test_aux_is_any_object_and_gets_no_gradient():
    report = types.SimpleNamespace()
    outside = leaf(1)

    @retape.function(has_aux=True)
    def f(x, kind):
        y = x * 2
        loop = []
        loop.append(loop)
        return y, {"object": report, "tensors": {"y": y, "z": outside * 2}, "loop": loop}[kind]

    f.backward(lambda grad: {"x": grad * 2})
    x = leaf(2)
    assert f(x, "object")[1] is report
    assert len(f(x, "loop")[1]) == 1
    y, aux = f(x, "tensors")
    assert not aux["y"].requires_grad and not aux["z"].requires_grad
    assert_same_gradients(y, x * 2, [x])


def test_identity_output_and_input_can_both_be_written():
    x = leaf(3)
    h = x * 1
    y = reverse(h).mul_(3)
    assert_close(h, x)
    h.mul_(5)
    assert_close(torch.autograd.grad((y + h).sum(), x)[0], torch.full_like(x, -3 + 5))


def test_same_tensor_twice():
    x = leaf(3)
    assert_same_gradients(product(x, x), x * x, [x])


def test_complex_and_sparse():
    @retape.function
    def times(matrix, x):
        return matrix @ x

    times.backward(lambda grad, matrix: {"x": matrix.to_dense().mH @ grad})
    x = leaf(2, 2, dtype=torch.complex128)
    matrix = torch.randn(2, 2, dtype=x.dtype)
    assert_same_gradients(times(matrix.to_sparse(), x), matrix @ x, [x])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_input_gets_its_gradient(layout):
    total = retape.function(lambda m: m.to_dense().sum())
    total.backward(lambda grad, m: {"m": (grad * 2 * m.to_dense()).to_sparse(layout=layout)})
    matrix = torch.eye(2).to_sparse(layout=layout).requires_grad_()
    for _ in range(2):
        assert_close(torch.autograd.grad(total(matrix), matrix)[0].to_dense(), 2 * torch.eye(2))


def test_forward_may_use_numpy_and_its_own_autograd():
    @retape.function
    def energy(x):
        z = torch.zeros_like(x, requires_grad=True)
        inner = x.detach().requires_grad_()
        value = (inner**2 + z).sum() + 0 * numpy.sum(x.numpy())
        retape.stash(force=torch.autograd.grad(value, inner, retain_graph=True)[0])
        return value

    energy.backward(lambda grad, force: {"x": grad * force})
    x = leaf(3)
    assert_same_gradients(energy(x), (x**2).sum(), [x])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad(mode):
    x = leaf(3)
    with mode():
        y = cubic(x * 1)
    assert not y.requires_grad and torch.is_grad_enabled()
    assert_close(y, plain_cubic(x))


def test_needs_follows_the_backward_pass():
    seen = []

    @retape.function
    def f(a, rest, option=None):
        return a + rest["b"] + rest["c"]

    @f.backward
    def _(grad, needs):
        seen.append((list(needs), "rest" in needs, "rest.c" in needs, "option" in needs))
        return dict.fromkeys(needs, grad)

    a, b, c = leaf(2), leaf(2), torch.ones(2)
    hidden = b * 2
    total = f(a, {"b": hidden, "c": c}).sum()
    total.backward(retain_graph=True)
    total.backward(inputs=[a], retain_graph=True)
    for wanted in (a, b, hidden):
        torch.autograd.grad(total, wanted, retain_graph=True)
    only_a, only_b = (["a"], False, False, False), (["rest.b"], True, False, False)
    assert seen == [(["a", "rest.b"], True, False, False), only_a, only_a, only_b, only_b]
    assert_close((a.grad, b.grad), (torch.full_like(a, 2), torch.full_like(b, 2)))


def test_repeated_calls_do_not_mix():
    x = leaf(3)
    assert_same_gradients(cubic(cubic(x, p=0.1), p=2), plain_cubic(plain_cubic(x, 0.1), 2), [x])


def test_recursive_calls_do_not_mix():
    @retape.function
    def power(x, n):
        retape.stash(factor=n)
        lower = power(x, n - 1) if n > 1 else torch.ones_like(x)
        retape.stash(lower=lower)
        return lower * x

    power.backward(lambda grad, factor, lower: {"x": grad * factor * lower})
    x = leaf(3)
    assert_same_gradients(power(x, 4), x**4, [x])


def test_threaded_calls_do_not_mix():
    barrier = threading.Barrier(3, timeout=30)

    @retape.function
    def scale(x, k):
        barrier.wait()
        retape.stash(factor=k)
        barrier.wait()
        return x * k

    scale.backward(lambda grad, factor: {"x": grad * factor})
    xs = {k: leaf() for k in (2.0, 3.0, 4.0)}
    threads = [threading.Thread(target=lambda k=k: scale(xs[k], k).backward()) for k in xs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [x.grad.item() for x in xs.values()] == list(xs)


def test_closures_over_options():
    def make(k):
        @retape.function
        def scale(x):
            return x * k

        scale.backward(lambda grad: {"x": grad * k})
        return scale

    x = leaf(2)
    assert_same_gradients(make(2)(make(torch.tensor(3.0))(x)), 6 * x, [x])


@pytest.mark.parametrize(
    "options, read, change",
    [
        ({"k": 2.0}, lambda o: o["k"], lambda o: o.update(k=9.0)),
        ([2.0], lambda o: o[0], lambda o: o.insert(0, 9.0)),
        (types.SimpleNamespace(k=2.0), lambda o: o.k, lambda o: setattr(o, "k", 9.0)),
        (numpy.array([2.0]), lambda o: float(o[0]), lambda o: o.fill(9.0)),
        (types.SimpleNamespace(d={1: 2.0}), lambda o: o.d[1], lambda o: o.d.clear()),
        ({2.0}, max, lambda o: o.add(9.0)),
    ],
    ids=["dict", "list", "object", "array", "nested", "set"],
)
def test_rule_sees_options_as_they_were(options, read, change):
    scale = retape.function(lambda x, options: x * read(options))
    scale.backward(lambda grad, options: {"x": grad * read(options)})
    x = leaf(2)
    y = scale(x, options)
    change(options)
    assert_same_gradients(y, 2 * x, [x])


def test_forward_gets_the_callers_own_containers():
    @retape.function
    def f(x, log):
        log.append(x.sum())
        return x * 2

    log = []
    f(f(leaf(2), log), log)
    assert len(log) == 2


def test_rule_gets_an_unchanged_object_itself():
    log = types.SimpleNamespace(seen=[])
    f = retape.function(lambda x, log: x * 2)
    f.backward(lambda grad, log: log.seen.append(1) or {"x": grad * 2})
    f(leaf(), log).backward()
    assert log.seen == [1]


def test_optional_and_nested_stash():
    @retape.function
    def f(x, factors=None):
        if factors:
            retape.stash(parts={"factors": [torch.full_like(x, k) for k in factors]})
        return x * sum(factors or [1])

    f.backward(lambda grad, parts=None: {"x": grad * (sum(parts["factors"]) if parts else 1)})
    x = leaf(2)
    assert_same_gradients(f(f(x), [2, 3]), 5 * x, [x])


def test_only_what_the_rule_names_is_saved(no_gc):
    alive = {}

    @retape.function
    def f(x, y):
        used, unused = x * 2, x * 3
        retape.stash(used=used, unused=unused)
        for name, tensor in {"x": x, "y": y, "used": used, "unused": unused}.items():
            alive[name] = weakref.ref(tensor.untyped_storage())
        return x + y

    f.backward(lambda grad, y, used: {"x": grad, "y": grad})
    total = f(leaf(2) + 1, leaf(2) + 1).sum()
    assert {name for name, storage in alive.items() if storage()} == {"y", "used"}
    total.backward()
    assert not any(storage() for storage in alive.values())


def test_saved_output_is_freed_at_once(no_gc):
    exp = retape.function(lambda x: x.exp())
    exp.backward(lambda grad, output: {"x": grad * output})
    y = exp(leaf(3))
    storage = weakref.ref(y.untyped_storage())
    del y
    assert storage() is None


def test_saved_tensors_pass_through_hooks_and_checkpoint():
    packed = []
    x = leaf(3)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        cubic(x)
    assert_close(packed, [x.detach() ** 2])
    y = torch.utils.checkpoint.checkpoint(cubic, x, use_reentrant=False)
    assert_same_gradients(y, plain_cubic(x), [x])


def test_argument_named_like_a_reserved_word():
    @retape.function
    def f(grad, output, needs):
        return grad * output + needs

    f.backward(lambda g, grad: {"grad": None, "output": g * grad, "needs": g})
    a, b, c = leaf(2), leaf(2), leaf(2)
    assert_same_gradients(f(a, b, c), a.detach() * b + c, [b, c])
    for rule in (lambda grad: {}, lambda g, output: {}, lambda g, needs: {}):
        with pytest.raises(RetapeError, match=r"means something else|both a reserved name"):
            f.backward(rule)


def test_metadata_survives():
    assert (cubic.__name__, cubic.__doc__) == ("cubic", "A Legendre polynomial.")
    assert str(inspect.signature(cubic)) == "(x: torch.Tensor, *, p: float = 0.5) -> torch.Tensor"
    assert typing.get_type_hints(cubic)["p"] is float
    assert cubic(leaf(1)).grad_fn.name() == "cubicBackward"


def test_pickles_by_name():
    assert pickle.loads(pickle.dumps(cubic)) is cubic and copy.deepcopy(cubic) is cubic
    renamed = retape.function(plain_cubic)
    assert copy.deepcopy(renamed) is renamed
    with pytest.raises(pickle.PicklingError, match=r"not the same object as .*plain_cubic"):
        pickle.dumps(renamed)


def test_sparse_and_inference_tensors():
    add = retape.function(lambda x, k: (x + k).to_sparse() if k.is_sparse else x + k)
    add.backward(lambda grad: {"x": grad.to_dense()})
    with torch.inference_mode():
        frozen = torch.ones(3)
    x = leaf(3)
    for k in (torch.ones(3), torch.ones(3).to_sparse(), frozen):
        assert_same_gradients(add(x, k).to_dense(), x + 1, [x])


def test_each_call_has_its_own_values_and_the_latest_rule(no_gc):
    exp = retape.function(lambda k, x: (k * x).exp())
    exp.backward(lambda grad, output, k: {"x": grad * output * k})
    x = leaf(3)
    y = exp(0.1, exp(0.2, exp(0.3, x)))
    assert_same_gradients(y, (0.1 * (0.2 * (0.3 * x).exp()).exp()).exp(), [x])
    assert torch.autograd.gradgradcheck(lambda x: exp(0.5, x), x)
    storage = weakref.ref(exp(0.5, x).untyped_storage())
    assert storage() is None

    exp.backward(lambda grad: {"x": -grad})
    assert torch.autograd.grad(exp(0.5, x).sum(), x)[0].tolist() == [-1, -1, -1]


def test_output_that_is_held_elsewhere_gets_no_history():
    constant = torch.ones(2)
    f = retape.function(lambda x: constant)
    assert f(leaf(2)).requires_grad and not constant.requires_grad

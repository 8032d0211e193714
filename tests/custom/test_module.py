import copy
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import retape
from retape import RetapeError
from tests.custom.functions import Dense, assert_same_gradients, leaf


class Reverse(retape.CustomModule):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        """Return x."""
        return x

    def backward(self, grad):
        return {"x": -self.scale * grad}


def slope(f):
    x = leaf()
    return torch.autograd.grad(f(x), x)[0].item()


@pytest.mark.parametrize("bias", [True, False])
def test_parameters_get_gradients(bias, device):
    module, x = Dense(bias=bias).double().to(device), leaf(4, 3, device=device)
    assert_same_gradients(module(x), module.plain(x), [x, *module.parameters()])
    x = x.detach()
    assert_same_gradients(module(x), module.plain(x), list(module.parameters()))


def test_the_rule_is_used_however_the_module_is_called():
    module = Reverse(3.0)
    copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module)), nn.Sequential(module)
    for f in (module, module.forward, lambda x: Reverse.forward(module, x=x), *copies):
        assert slope(f) == -3
    assert module.forward.__doc__ == "Return x."


def test_backward_sees_the_options_of_its_call():
    class Options(retape.CustomModule):
        def __init__(self):
            super().__init__()
            self.number, self.table, self.inner = 2.0, {"k": [3.0]}, Reverse(5.0)
            self.register_buffer("buffer", torch.tensor(7.0))
            self.bound = self.read

        def read(self):
            return self.number * self.table["k"][0] * self.inner.scale * self.buffer

        def forward(self, x):
            return x * self.bound()

        def backward(self, grad):
            return {"x": grad * self.bound() * (1 if self.training else 0)}

    module, x = Options(), leaf()
    first = module(x)
    module.number = module.table["k"][0] = module.inner.scale = 1.0
    module.buffer.fill_(11)
    second = module(x)
    module.eval()
    assert torch.autograd.grad(first + second, x)[0] == 2 * 3 * 5 * 7 + 11


def test_option_on_the_class():
    class Scheduled(retape.CustomModule):
        scale = 2.0

        def forward(self, x):
            return x * self.scale

        def backward(self, grad):
            return {"x": grad * self.scale}

    module, x = Scheduled(), leaf()
    y = module(x)
    Scheduled.scale = 3.0
    assert torch.autograd.grad(y, x) == (2,) and slope(module) == 3


def test_changed_parameter_is_an_error():
    module = Dense()
    y = module(torch.randn(1, 3))
    with torch.no_grad():
        module.weight.add_(1)
    with pytest.raises(RetapeError, match=r"`weight`.*changed in place"):
        y.sum().backward()


def test_statistics(no_gc):
    class Recording(retape.CustomModule):
        def __init__(self):
            super().__init__()
            self.calls, self.log = 0, []
            self.register_buffer("total", torch.zeros(5000))

        def forward(self, x):
            self.last = y = x * 2
            self.calls += 1
            self.total += 1
            self.log.append(y)
            return y

        def backward(self, grad):
            self.last_grad = grad
            return {"x": grad * 2}

    module = Recording()
    assert slope(nn.Sequential(module, module)) == 4
    assert (module.calls, len(module.log), module.total[0], module.last_grad) == (2, 2, 2, 2)
    assert not any(tensor.requires_grad for tensor in (module.last, *module.log))
    reference = weakref.ref(module)
    del module
    assert reference() is None


def test_graph_keeps_no_tensor_of_the_module_after_backward(no_gc):
    module, weight = Dense().double(), leaf(2, 3) + 1
    storage = weakref.ref(weight.untyped_storage())
    loss = torch.func.functional_call(module, {"weight": weight}, leaf(1, 3)).sum()
    del weight
    loss.backward()
    assert storage() is None


def test_statistics_of_the_rule():
    class Watching(Reverse):
        def __init__(self):
            super().__init__()
            self.norms, self.latest = [], {"step": 0}
            self.register_buffer("peak", torch.zeros(()))

        def backward(self, grad):
            self.norms.append(grad.item())
            self.latest["grad"] = grad.item()
            self.peak.copy_(grad)
            return {"x": 2 * grad}

    module = Watching()
    y = module(module(leaf()))
    module.latest["step"] = 1
    y.backward()
    assert (module.norms, module.latest, module.peak) == ([1, 2], {"step": 1, "grad": 2}, 2)


def test_intermediates_on_self_belong_to_their_call():
    class Square(retape.CustomModule):
        def forward(self, x):
            self.twice, self.saved = 2 * x, (x,)
            return x * x

        def backward(self, grad, x):
            return {"x": grad * (self.twice / 2 + self.saved[0])}

    module, x = Square(), leaf(3)
    assert_same_gradients(module(module(x)), x**4, [x])
    assert torch.autograd.gradgradcheck(lambda x: module(module(x)), x)


@pytest.mark.parametrize("scale", [2.0, torch.tensor(2.0)], ids=["number", "tensor"])
def test_option_that_the_forward_changes_is_refused_to_the_rule(scale):
    class Annealed(Reverse):
        def forward(self, x):
            y = x * self.scale
            self.scale *= 0.5
            return y

        def backward(self, grad):
            return {"x": grad * self.scale}

    with pytest.raises(RetapeError, match=r"used self\.scale, which the forward changed"):
        slope(Annealed(scale))


def test_submodules_and_tied_parameters():
    class Tied(retape.CustomModule):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
            self.b.weight = self.a.weight

        def forward(self, x):
            retape.stash(hidden=self.a(x))
            return self.b(self.a(x))

        def backward(self, grad, x, hidden):
            return {"a.weight": (grad @ self.b.weight).T @ x, "b": {"weight": grad.T @ hidden}}

    module, x = Tied(), torch.randn(3, 2)
    assert_same_gradients(module(x), module.b(module.a(x)), [module.a.weight])


def test_tensor_attribute_that_needs_a_gradient():
    module, source, x = Dense().double(), leaf(2, 3), leaf(4, 3)
    del module.weight
    module.weight = source + 1
    assert_same_gradients(module(x), module.plain(x), [source])


def test_gradient_left_out():
    class Forgetful(Dense):
        def backward(self, grad):
            return {"weight": None}

    with pytest.raises(RetapeError, match="no gradient for `bias`"):
        Forgetful()(torch.randn(1, 3)).sum().backward()
    module = Dense()
    parametrize.register_parametrization(module, "weight", nn.Tanh())
    with pytest.raises(RetapeError, match=r"parametrizations\.weight\.original"):
        module(torch.randn(1, 3)).sum().backward()


def test_threads_share_one_module():
    barrier = threading.Barrier(2, timeout=30)

    class Waiting(Dense):
        def forward(self, x):
            barrier.wait()
            return super().forward(x)

        backward = Dense.backward

    module, xs, outputs = Waiting(), torch.randn(2, 1, 3), {}

    def work(index):
        outputs[index] = module(xs[index])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, x in enumerate(xs):
        assert_same_gradients(outputs[index], module.plain(x), list(module.parameters()))


def test_aux_and_hooks():
    class Solver(retape.CustomModule, has_aux=True):
        def forward(self, x, *, steps=1):
            return x * steps, {"steps": steps}

        def backward(self, grad, steps):
            return {"x": grad * steps}

    class Child(Solver):
        pass

    module, seen = Child(), []
    module.register_forward_hook(lambda m, args, output: seen.append((m, output[1])))
    assert slope(lambda x: module(x, steps=3)[0]) == 3
    assert seen == [(module, {"steps": 3})]


def test_inheritance():
    class StraightThrough(retape.CustomModule):
        def backward(self, grad):
            return {"x": grad}

    class Round(StraightThrough):
        def forward(self, x):
            return x.round()

    class Doubled(Round):
        def backward(self, grad):
            return {"x": 2 * super().backward(grad)["x"]}

    class Leaky(StraightThrough, nn.Hardtanh):
        def backward(self, grad):
            return {"input": 0.1 * grad}

    assert [slope(m) for m in (Round(), Doubled(), Leaky())] == [1, 2, 0.1]
    with pytest.raises(RetapeError, match=r"replaces the forward of .*Round but inherits"):

        class Shifted(Round):
            def forward(self, x):
                return super().forward(x) * 2


def test_rules_that_would_be_ignored_are_refused():
    with pytest.raises(RetapeError, match="must be an ordinary method"):

        class Static(Reverse):
            @staticmethod
            def backward(ctx, grad):
                pass

    class OptionAsParameter(Reverse):
        def backward(self, grad, scale):
            pass

    with pytest.raises(RetapeError, match=r"asks for `scale`.*read as self\.scale"):
        OptionAsParameter()(leaf())

    module = Reverse()
    module.backward = lambda grad: {"x": grad}
    with pytest.raises(RetapeError, match="assigned after the class was defined"):
        module(leaf())


def test_state_dict_is_that_of_an_ordinary_module():
    module, other = Dense(), Dense()
    module(torch.randn(1, 3))
    other.load_state_dict(module.state_dict())
    assert_close(dict(other.state_dict()), {"weight": module.weight, "bias": module.bias})

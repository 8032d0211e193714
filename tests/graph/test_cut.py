"""`cut` gives the gradients of `.detach()`, with the extension and without."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import retape
from retape._core.errors import UsageError
from tests.graph.helpers import as_with_detach, assert_same, randn


@pytest.mark.parametrize(
    ("place", "expected", "gradient"),
    [(None, ["h4", "h3", "h2", "h1"], 4), ("h2", ["h4", "h3"], 2), ("h3", ["h4"], 1)],
)
def test_hooks_that_fire(cpp, place, expected, gradient):
    w, fired, h = torch.tensor(2.0, requires_grad=True), [], {"h0": torch.tensor(0.0)}

    def step(i):
        h[f"h{i}"] = h[f"h{i - 1}"] + torch.tensor(1.0) * w
        h[f"h{i}"].register_hook(lambda _: fired.append(f"h{i}"))

    for i in (1, 2, 3):
        step(i)
    h["h2"].backward(retain_graph=True)
    h["h3"].backward(retain_graph=True)
    assert fired == ["h2", "h1", "h3", "h2", "h1"]
    if place:
        retape.cut(h[place])
    step(4)
    fired.clear()
    w.grad = None
    h["h4"].backward()
    assert fired == expected
    assert w.grad == gradient


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale=2):
        ctx.save_for_backward(x)
        return x.sin(), x.cos(), x.argmax()

    @staticmethod
    def backward(ctx, a, b, _):
        (x,) = ctx.saved_tensors
        return a * x.cos() - b * x.sin(), None


def assigned(x):
    out = x * 1
    out[1] = x[0].exp()
    return out


def multiplied_through_view(x):
    out = x * 1
    out[1].mul_(x[0])
    return out


PRODUCERS = {
    "saves its output": torch.tanh,
    "saves its inputs": lambda x: x @ x,
    "saves a list": lambda x: x[[1, 0, 3, 3]],
    "index_put": lambda x: x.index_put((torch.tensor([1]),), x[0]),
    "indexed assignment": lambda x: (x * 1).index_put_((torch.tensor([1]),), x[0]),
    "layer_norm": lambda x: torch.nn.functional.layer_norm(x, (4,), x[0], x[1]),
    "view": lambda x: x.t(),
    "last column": lambda x: x[:, -1],
    "slice-assigned": assigned,
    "written through a view": multiplied_through_view,
    "stack": lambda x: torch.stack(x.unbind()),
    "checkpointed": lambda x: checkpoint(lambda y: y.sin() @ y, x, use_reentrant=False),
    "reentrant": lambda x: checkpoint(lambda y: y.sin() @ y, x, use_reentrant=True),
}
MULTIPLE = {
    "chunk": lambda x: x.chunk(2, 0),
    "unbind": lambda x: x[:2].unbind(),
    "var_mean": lambda x: torch.var_mean(x, 0),
    "function": lambda x: Pair.apply(x, 2)[:2],
}
producers = pytest.mark.parametrize("produce", PRODUCERS.values(), ids=list(PRODUCERS))
multiple = pytest.mark.parametrize("produce", MULTIPLE.values(), ids=list(MULTIPLE))


@producers
def test_past_and_later_uses(either, produce):
    def scenario(way, w, v):
        upstream = w.sin()
        h = way.mark(produce(upstream))
        past = (h @ v).tanh().sum()
        way.cut(h)
        way.cut(h)
        (past + (h * v).sum() + upstream.square().sum()).backward()

    as_with_detach(scenario)


@producers
@pytest.mark.parametrize("check", [False, True])
def test_after_the_graph_was_freed(cpp, produce, check):
    def scenario(way, w, v):
        made = produce(w.sin())
        made.sum().backward()
        h = way.mark(made)
        losses = [((0 if check else 1) * h @ v + v).sum() for _ in range(2)]
        way.cut(h, check=check)
        for loss in losses:
            loss.backward()

    as_with_detach(scenario)


def test_in_place_of_detach_in_an_ordinary_loop(either):
    def scenario(way, w, v):
        h = randn(4, 4)
        for _ in range(3):
            h = (h @ w).tanh()
            (h * v).sum().backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
                h = way.mark(h)
                way.cut(h)

    as_with_detach(scenario)


@multiple
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("with_roots", [False, True])
def test_siblings_keep_gradients_and_hooks(either, produce, which, with_roots):
    def scenario(way, w, v):
        outputs, fired = produce(w.sin()), []
        for index, output in enumerate(outputs):
            output.register_hook(lambda g, index=index: fired.append((index, g is not None)))
        h, sibling = way.mark(outputs[which]), outputs[1 - which]
        loss = (h @ v).sum() + sibling.exp().sum()
        way.cut(h, roots=loss if with_roots else ())
        loss.backward()
        assert [index for index, defined in fired if defined] == [1 - which]

    as_with_detach(scenario)


@multiple
def test_cutting_every_output_stops_the_walk(cpp, produce):
    upstream, v, fired = randn(4, 4, grad=True).sin(), randn(4, 4, grad=True), []
    upstream.register_hook(fired.append)
    a, b = produce(upstream)
    a.grad_fn.register_prehook(fired.append)
    loss = (a @ v).sum() + (b @ v).sum()
    retape.cut(a)
    retape.cut(b)
    loss.backward()
    assert fired == []
    assert v.grad is not None


@multiple
def test_roots_stop_the_walk_behind_one_output(cpp, produce):
    def scenario(way, w, v):
        a, b = produce(w.sin())
        b.sum().backward()
        h = way.mark(a)
        written = v * 1
        written[: len(h) if h.ndim > 1 else 1].mul_(h)
        loss = (h @ v).sum() + written.sum()
        way.cut(h, roots=loss)
        loss.backward()

    as_with_detach(scenario)


def test_a_masked_function_makes_no_nan(either):
    w, v = torch.zeros(2, requires_grad=True), torch.ones(2, requires_grad=True)
    a, _, _ = Pair.apply(w.sqrt(), 2)
    loss = (a * v).sum() + w.sum()
    retape.cut(a)
    loss.backward()
    assert w.grad.tolist() == [1, 1]


def write_after_cut(target):
    def scenario(way, w, v):
        out = w.sin() * 2
        h = way.mark(out[:, -1])
        way.cut(h)
        (out if target == "base" else h).mul_(3)
        (h * v).sum().backward()

    return scenario


@pytest.mark.parametrize("target", ["base", "view"])
def test_a_view_stays_cut_after_a_write(cpp, target):
    as_with_detach(write_after_cut(target))


@pytest.mark.parametrize("target", ["base", "view"])
def test_masking_refuses_a_written_view(masking, target):
    with pytest.raises(RuntimeError, match=r"view.*modified inplace"):
        as_with_detach(write_after_cut(target))


def test_a_write_to_a_cut_tensor_starts_new_history(either):
    def scenario(way, w, v):
        h = way.mark(w * 2)
        way.cut(h)
        h.add_(v)
        h[0] = v[1].exp()
        h.square().sum().backward()

    as_with_detach(scenario)


def test_uses_before_a_write_are_of_another_value(either):
    w = randn(3, grad=True)
    h = w * 2
    early = h.sum()
    h.add_(w)
    retape.cut(h)
    (early + h.sum()).backward()
    assert w.grad.tolist() == [2, 2, 2]


def test_backward_from_upstream_is_unaffected(either):
    w = randn(3, grad=True)
    upstream = w.sin()
    retape.cut(upstream.exp())
    upstream.sum().backward()
    assert_same([w.grad], [w.cos()])


@pytest.mark.parametrize("cut_first", [False, True])
def test_around_an_optimizer_step(cpp, cut_first):
    def scenario(way, w, v):
        made = (w @ w).tanh()
        made.sum().backward(retain_graph=True)
        h = way.mark(made)
        past = (h @ v).sum()
        actions = [lambda: way.cut(h), torch.optim.SGD([w], lr=0.1).step]
        for action in actions if cut_first else reversed(actions):
            action()
        (past + (h @ w).sum()).backward()

    as_with_detach(scenario)


def test_autograd_grad_and_second_derivatives(either):
    def scenario(way, w, v):
        h = way.mark((w @ v).tanh())
        loss = (h @ w @ v).sin().sum()
        way.cut(h)
        (grad,) = torch.autograd.grad(loss, w, create_graph=True)
        grad.square().sum().backward()

    as_with_detach(scenario)


@pytest.mark.parametrize("retain", [False, True])
def test_a_cut_tensor_itself_gets_no_gradient(either, retain):
    w = randn(3, grad=True)
    h = w.exp()
    if retain:
        h.retain_grad()
    past = (h * w).sum()
    retape.cut(h)
    (past + h.sum()).backward(retain_graph=True)
    assert_same([w.grad], [w.exp()])
    assert not torch.autograd.grad(past + h.sum(), h)[0].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpointed_function(either, reentrant):
    def scenario(way, w, v):
        def region(x, y):
            h = way.mark(x.sin().exp())
            out = h @ y + x.cos()
            way.cut(h)
            return out.tanh()

        checkpoint(region, w * 1, v * 1, use_reentrant=reentrant).sum().backward()

    as_with_detach(scenario)


def test_under_saved_tensor_hooks(either):
    def scenario(way, w, v):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda p: p[0]):
            h = way.mark((w @ w).tanh())
            loss = (h @ v).sum()
            way.cut(h)
        loss.backward()

    as_with_detach(scenario)


def test_containers_and_tensors_that_need_no_gradient(either):
    w, zero = randn(3, grad=True), torch.zeros(3)
    a, b = w.sin(), w.cos()
    loss = (a + b + w).sum()
    retape.cut()
    with torch.inference_mode():
        retape.cut({"a": [a, None, 3]}, (zero, b, a))
    loss.backward()
    assert w.grad.tolist() == [1, 1, 1]
    assert not zero.requires_grad


@pytest.mark.parametrize("produce", [torch.tanh, assigned, lambda x: Pair.apply(x, 2)[0]])
@pytest.mark.parametrize("past", [False, True])
@pytest.mark.parametrize("use_grad", [False, True])
def test_check_raises_on_a_non_zero_gradient_only(either, produce, past, use_grad):
    w = randn(4, 4, grad=True)
    h = produce(w * 2)

    def make_losses():
        return (h * 0 + w).sum(), (h + w).sum()

    def run(loss):
        if use_grad:
            return torch.autograd.grad(loss, w, retain_graph=True)[0]
        loss.backward(retain_graph=True)
        return w.grad

    losses = make_losses()
    retape.cut(h, check=True)
    harmless, harmful = losses if past else make_losses()
    assert (run(harmless) == 1).all()
    for _ in range(2):
        with pytest.raises(retape.RetapeError, match=r"non-zero.*shape \(4, 4\).*test_cut.py:\d+"):
            run(harmful)


def test_a_second_cut_can_add_the_check(either):
    h = randn(3, grad=True).sin()
    loss = h.sum()
    retape.cut(h)
    retape.cut(h, check=True)
    with pytest.raises(retape.RetapeError, match="non-zero"):
        loss.backward()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([torch.ones(2, requires_grad=True)], {}, "leaf"),
        ([torch.nn.Linear(1, 1)], {}, "type Linear"),
        ([(x for x in ())], {}, "type generator"),
        ([], {"roots": object()}, "`roots`"),
        ([], {"check": "no"}, "`check`"),
    ],
)
def test_a_bad_argument_cuts_nothing(either, arguments, options, message):
    w = randn(3, grad=True)
    h = w * 2
    with pytest.raises(UsageError, match=message):
        retape.cut(h, *arguments, **options)
    h.sum().backward()
    assert w.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("create_graph", [False, True])
def test_during_backward_is_an_error(either, create_graph):
    w = randn(3, grad=True)
    h = w.sin()
    out = h.exp()
    out.register_hook(lambda _: retape.cut(h))
    with pytest.raises(retape.RetapeError, match="during backward"):
        torch.autograd.grad(out.sum(), w, create_graph=create_graph)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda f: torch.compile(f, backend="aot_eager"), "inside torch.compile"),
        (torch.func.vmap, "torch.func"),
        (torch.func.grad, "torch.func"),
    ],
)
def test_inside_a_transform_is_an_error(cpp, wrap, message):
    def function(x):
        h = x.sin()
        out = h.exp()
        retape.cut(h)
        return out.sum()

    with pytest.raises(retape.RetapeError, match=message):
        wrap(function)(randn(3, grad=True))


@pytest.mark.parametrize("leaf", [False, True])
def test_a_view_of_a_cut_view_that_may_bypass_it_is_an_error(either, leaf):
    base = randn(4, grad=True) if leaf else randn(4, grad=True) * 1
    view = base[:3]
    inner = view[1:]
    retape.cut(view)
    with torch.set_grad_enabled(not leaf):
        base.add_(1)
    with pytest.raises(retape.RetapeError, match="bypasses the cut"):
        inner.sum().backward()


def state_and_loss(w, v):
    h = (w @ w).tanh()
    return h, (h @ v).square().sum()


def view_and_loss(w, v):
    h = (w @ w).tanh()[:2]
    return h, (h @ v).square().sum()


WHOLE_CALLS = {
    "compiled": lambda f: torch.compile(f, backend="aot_eager"),
    "reentrant": lambda f: lambda *args: checkpoint(f, *args, use_reentrant=True),
}
whole_calls = pytest.mark.parametrize("wrap", WHOLE_CALLS.values(), ids=list(WHOLE_CALLS))


@whole_calls
@pytest.mark.parametrize("step", [state_and_loss, view_and_loss])
def test_a_use_inside_one_call_cannot_be_cut(either, wrap, step):
    h, loss = wrap(step)(randn(4, 4, grad=True), randn(4, 4, grad=True))
    retape.cut(h)
    with pytest.raises(retape.RetapeError, match="compiled or reentrant call"):
        loss.backward()


@whole_calls
def test_one_result_of_a_call_once_the_others_are_done_with(cpp, wrap):
    def scenario(way, w, v):
        made, first = wrap(state_and_loss)(w, v)
        first.backward(retain_graph=True)
        h = way.mark(made)
        second = (h * w).sum()
        way.cut(h)
        second.backward()

    as_with_detach(scenario)

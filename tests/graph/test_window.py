"""`Window` against running every window's forward pass again."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

import retape
from retape._core.errors import UsageError
from retape._torch import aliases
from tests.graph.helpers import (
    Net,
    assert_same,
    fused_adam,
    grads_of,
    graph_size,
    randn,
    sgd,
    window_matches_oracle,
)

pytestmark = pytest.mark.usefixtures("mode")


@pytest.mark.parametrize(("k1", "k2"), [(1, 1), (1, 4), (2, 5), (3, 3), (3, 2), (3, 99)])
@pytest.mark.parametrize("update", [None, sgd])
def test_windows_of_any_overlap(k1, k2, update):
    window_matches_oracle(k1, k2, update)


def test_other_tensors_go_to_the_outer_hooks_unwrapped():
    w, packed = randn(3, grad=True), []

    def pack(tensor):
        packed.append([tensor.detach()])
        return packed[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda p: p[0]), retape.Window(3) as window:
        h = window.push(w * 2)
        product = h * w
        loss = (product * randn(3)).sum()
        assert len(packed) == 2  # h and the constant, but not w.
        assert product.grad_fn._raw_saved_self.data is packed[0]
        window.backward(loss)


@pytest.mark.parametrize("target", ["activation", "weight"])
def test_the_in_place_check_still_holds(target):
    w = randn(3, grad=True)
    with retape.Window(3) as window:
        h = window.push(w * 2)
        loss = (h * w).sum()
        with torch.no_grad():
            (h if target == "activation" else w).add_(1)
        torch.optim.SGD([w], lr=1).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            window.backward(loss)


@pytest.mark.parametrize("update", [False, True])
def test_old_steps_and_weights_are_freed(no_gc, mode, update):
    if mode == "masking":
        pytest.skip("masking frees nothing")
    w, h = randn(4, 4, grad=True), randn(4, 4, grad=True)
    optimizer = torch.optim.SGD([w], lr=0.01)
    copies, activations, sizes = weakref.WeakSet(), weakref.WeakSet(), []
    with retape.Window(3) as window:
        for _ in range(20):
            product = h @ w.t()
            out = product.tanh()
            h = window.push(out[:, :])
            window.backward(h.sum())
            if update:
                optimizer.step()
            copies.add(product.grad_fn._saved_mat2.untyped_storage())
            activations.add(out.untyped_storage())
            sizes.append(graph_size(h))
    assert len(copies) == (3 if update else 1)
    assert len(activations) == 3
    assert sizes[-1] == sizes[4]
    del window, h, out, product
    assert len(copies) == len(activations) == 0


def test_resets_match_separate_sequences():
    cell, xs = nn.GRUCell(3, 5).to(randn(1)), randn(6, 2, 3)
    start = randn(5, grad=True)
    ends = [(2, 6), (1, 2, 6)]
    for row, stops in enumerate(ends):
        for first, stop in zip((0, *stops), stops, strict=False):
            h = start
            for x in xs[first:stop, row]:
                h = cell(x, h)
                h.square().sum().backward(retain_graph=True)
    expected = [*grads_of(cell), start.grad]
    cell.zero_grad()
    start.grad = None

    h, done = start.expand(2, 5), torch.zeros(2, dtype=torch.bool)
    with retape.Window(4) as window:
        for t, x in enumerate(xs, 1):
            h = window.push(cell(x, h))
            window.backward(h.square().sum())
            done.copy_(torch.tensor([t in stops for stops in ends]))
            h = window.reset(h, done, start)
    assert_same([*grads_of(cell), start.grad], expected)


def test_reset_of_containers_along_any_dimension():
    state = {"h": torch.full((1, 2, 2), torch.nan), "n": torch.tensor([[5, 6]]), "name": None}
    window = retape.Window(1)
    zeroed = window.reset(state, [True, False], dim=1)
    assert zeroed["h"][0, 0].tolist() == [0, 0]
    assert zeroed["h"][0, 1].isnan().all()
    given = window.reset(state, [False, True], {"h": torch.ones(2), "n": 9, "name": None}, dim=1)
    assert given["h"][0, 1].tolist() == [1, 1]
    assert given["n"].tolist() == [[5, 9]]


def test_entering_again_for_every_step_with_updates_outside():
    model, xs = Net(), randn(6, 2, 3)
    results = []
    for twin, again in ((copy.deepcopy(model), False), (model, True)):
        window, state, update = retape.Window(3), twin.start(), fused_adam(twin)
        window.__enter__()
        for x in xs:
            state = window.push(twin(x, state))
            if again:
                loss = twin.loss(state)
                window.__exit__()
                loss.backward(retain_graph=True)
                update()
                window.__enter__()
            else:
                window.backward(twin.loss(state))
                update()
        window.__exit__()
        results.append(grads_of(twin))
    assert_same(*results)


def test_an_exception_leaves_no_hooks(no_gc):
    window, before = retape.Window(2), aliases.current_hooks()
    history = weakref.ref(window._history)
    with pytest.raises(KeyError), window:
        raise KeyError
    assert aliases.current_hooks() == before
    del window
    assert history() is None  # The optimizer hook would hold it.


def test_without_gradients():
    model = Net()
    with retape.Window(1) as window, torch.inference_mode():
        state = window.push(window.push(model(randn(2, 3), model.start())))
    assert state["t"] == 1
    assert not state["hc"][0].requires_grad


@pytest.mark.parametrize("steps", [0, -1, 2.5, "3", None, True])
def test_bad_steps(steps):
    with pytest.raises(UsageError, match="`steps`"):
        retape.Window(steps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, h: w.push((h, object())), "type object"),
        (lambda w, h: w.backward(0), "as a tensor"),
        (lambda w, h: w.reset(h, [0, 1]), "one bool"),
        (lambda w, h: w.reset(h, None), "one bool"),
        (lambda w, h: w.reset(h, [True] * 3), "3 rows"),
        (lambda w, h: w.reset(h, [True] * 2, dim=2), "dimension 2"),
        (lambda w, h: w.reset(h, [True] * 2, dim="0"), "`dim`"),
        (lambda w, h: w.reset(h, [True] * 2, torch.ones(4)), "does not fit"),
        (lambda w, h: w.reset(h, [True] * 2, (0, 0)), "structured"),
        (lambda w, h: w.__enter__(), "already open"),
    ],
)
def test_misuse_loses_nothing(call, message):
    w = randn(2, 3, grad=True)
    with retape.Window(1) as window:
        h = window.push(w * 2)
        with pytest.raises(retape.RetapeError, match=message):
            call(window, h)
        window.backward(h, torch.ones_like(h))
    assert (w.grad == 2).all()


def test_outside_the_block_or_during_backward():
    window, h = retape.Window(1), randn(3, grad=True) * 2
    with pytest.raises(retape.RetapeError, match="outside"):
        window.push(h)
    h.register_hook(window.push)
    with window, pytest.raises(retape.RetapeError, match="during backward"):
        window.backward(h.sum())


def test_a_model_that_holds_a_window_can_be_copied(either):
    model = torch.nn.Linear(2, 2)
    model.window = retape.Window(3)
    with model.window as window:
        window.push(model(torch.ones(2)))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with twin.window as window:
            window.backward(window.push(twin(torch.ones(2))).sum())
        assert window.steps == 3 and twin.bias.grad.tolist() == [1, 1]
    assert model.bias.grad is None


def test_a_push_whose_result_is_not_used_is_an_error(either):
    w, h = torch.ones(3, requires_grad=True), torch.ones(3)
    with retape.Window(2) as window, pytest.raises(retape.RetapeError, match="state = window"):
        for _ in range(2):
            h = h * w
            window.push(h)


@pytest.mark.parametrize("steps", [2, 99])
@pytest.mark.parametrize("is_linked", [True, False], ids=["lstm", "apart"])
def test_state_that_is_not_pushed(steps, is_linked):
    cell, other = nn.LSTMCell(3, 5), nn.GRUCell(3, 5)
    h = c = torch.zeros(2, 5)
    with retape.Window(steps) as window, pytest.raises(retape.RetapeError, match="being pushed"):
        for x in torch.randn(4, 2, 3):
            if is_linked:
                h, c = cell(x, (h, c))
            else:
                c = other(x, c)
                h = h + c
            h = window.push(h)


def test_a_later_layer_whose_state_is_not_pushed():
    first, second = nn.GRUCell(3, 5), nn.GRUCell(5, 5)
    h = top = torch.zeros(2, 5)
    with retape.Window(2) as window, pytest.raises(retape.RetapeError, match="went around"):
        for x in torch.randn(4, 2, 3):
            h = window.push(first(x, h))
            top = second(h, top)
            window.backward(top.sum())


def test_what_all_steps_share_is_no_state():
    w, h = randn(3, grad=True), randn(3)
    with retape.Window(2) as window:
        shared = w.exp()
        for _ in range(6):
            old, h = h.detach(), window.push(h + shared)
        window.backward(h.sum())
    assert_same([w.grad], [2 * (h - old)])


@pytest.mark.parametrize("before_push", [False, True])
def test_a_loss_that_is_older_than_the_window(before_push):
    cell, h, loss = nn.GRUCell(3, 5), None, 0
    with retape.Window(5) as window:
        for x in torch.randn(20, 2, 3):
            out = cell(x, h)
            h = window.push(out)
            loss = loss + (out if before_push else h).sum()
        with pytest.raises(retape.RetapeError, match="older than the window"):
            window.backward(loss)
        cell.zero_grad()
        window.backward(h.sum())  # A loss on the last step alone is fine.
    assert cell.weight_hh.grad.any()

"""What `cut` frees, with the garbage collector off."""

import weakref

import pytest
import torch

import retape
from tests.graph.helpers import graph_size, randn
from tests.graph.test_cut import Pair, multiple, producers

pytestmark = pytest.mark.usefixtures("cpp", "no_gc")


def watched(tensor):
    """Return a function of `tensor`, and a reference that lives as long as that op's node."""
    factor = torch.ones_like(tensor)
    return tensor * factor, weakref.ref(factor.untyped_storage())


@producers
@pytest.mark.parametrize("check", [False, True])
def test_history_is_freed(produce, check):
    w = randn(4, 4, grad=True)
    upstream, history = watched(w)
    h = produce(upstream)
    loss = (h * w).sum()
    del upstream
    assert history() is not None
    retape.cut(h, check=check)
    assert history() is None
    assert loss.requires_grad


@multiple
def test_history_is_freed_once_every_output_is_cut(produce):
    upstream, history = watched(randn(4, 4, grad=True))
    a, b = produce(upstream)
    loss = a.sum() + b.sum()
    del upstream
    retape.cut(a)
    assert history() is not None
    retape.cut(b)
    assert history() is None
    loss.backward()


def test_roots_free_what_a_saved_view_holds():
    w = randn(4, 4, grad=True)
    out, history = watched(w)
    h = out[:2]
    loss = (h.t().unsqueeze(0) * w[:, :2]).sum()
    del out
    retape.cut(h, roots=loss)
    assert history() is None
    loss.backward()
    torch.testing.assert_close(w.grad[:, :2], w[:2].t())
    assert not w.grad[:, 2:].any()


def test_attributes_of_a_python_function_are_dropped():
    class Holds(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            raise AssertionError("a cut node ran its backward")

    upstream, history = watched(randn(3, grad=True))
    h = Holds.apply(upstream)
    loss = h.sum()
    del upstream
    retape.cut(h)
    assert history() is None
    loss.backward()


@pytest.mark.parametrize("produce", [torch.tanh, lambda x: Pair.apply(x, 2)[:2], lambda x: x[[0]]])
def test_packed_objects_are_dropped_without_being_unpacked(produce):
    class Handle:
        pass

    handles, unpacked = weakref.WeakSet(), []

    def pack(_):
        handles.add(handle := Handle())
        return handle

    with torch.autograd.graph.saved_tensors_hooks(pack, unpacked.append):
        outputs = produce(randn(3, grad=True).sin())
    loss = sum(output.sum() for output in outputs)
    assert len(handles) == 2
    retape.cut(outputs)
    assert len(handles) == 0
    loss.backward()
    assert unpacked == []


CELLS = {
    "plain": lambda h, w: (h @ w).tanh(),
    "view": lambda h, w: (h.t().unsqueeze(1) @ w).tanh()[:, -1],
    "one output of two": lambda h, w: Pair.apply(h @ w, 2)[0],
    "chunk": lambda h, w: (h.t() @ torch.cat([w, w], 1)).tanh().chunk(2, 1)[0],
}


@pytest.mark.parametrize("cell", CELLS.values(), ids=list(CELLS))
@pytest.mark.parametrize("check", [False, True])
def test_a_loop_that_cuts_three_steps_back_stays_bounded(cell, check):
    w = randn(4, 4, grad=True)
    states, histories, sizes = [randn(4, 4)], [], []
    for _ in range(30):
        weight, history = watched(w)
        histories.append(history)
        states.append(cell(states[-1], weight))
        if len(states) > 3:
            retape.cut(states.pop(0), check=check)
        (states[-1] * 0).sum().backward(retain_graph=True)
        sizes.append(graph_size(states[-1]))
    assert sizes[-1] == sizes[10]
    assert sum(history() is not None for history in histories) <= 4
    del states, weight
    assert all(history() is None for history in histories)


def test_a_long_history_is_dropped_without_recursion():
    h, history = watched(torch.ones(1, requires_grad=True))
    for _ in range(50_000):
        h = h.tanh() * h
    retape.cut(h)
    assert history() is None

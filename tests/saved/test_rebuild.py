"""rebuild(): the oracle is the same code without a tape, where the call does nothing."""

import random
import runpy
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from retape import Cast, Recompute, RetapeError, Rule, Tape, Undo, rebuild, tag
from retape._torch.memory_events import cpu_peak
from tests.saved.oracle import assert_identical
from tests.support import ROOT

SIZE = 256
NBYTES = 4 * SIZE


@pytest.fixture
def x(device):
    return torch.randn(SIZE, device=device, requires_grad=True)


def gradient(loss, x, **options):
    return torch.autograd.grad(loss, x, **options)[0]


class Unroll:
    """The inverse of `roll(1)`, which counts its calls."""

    calls = 0

    def __call__(self, t, *unused):
        self.calls += 1
        return t.roll(-1)


def chain(x, steps, inverse, *extra, **options):
    """Return a loss for each state. Each saves its state and nothing else."""
    state, losses = x * 2, []
    for _ in range(steps):
        losses.append(state.sin()[0])
        old, state = state, state.roll(1)
        rebuild(old, inverse, state, *extra, **options)
    return losses


@pytest.mark.parametrize("steps", [1, 10, 2000])
def test_a_chain_holds_its_last_value_and_runs_each_inverse_once(steps, x, no_gc):
    inverse = Unroll()
    with Tape() as tape:
        loss = sum(chain(x, steps, inverse))
    assert tape.held_bytes == NBYTES
    assert_identical(gradient(loss, x), gradient(sum(chain(x, steps, inverse)), x))
    assert inverse.calls == steps
    assert tape.report().peak_bytes <= 4 * NBYTES and tape.held_bytes == 0


def test_any_order_and_more_than_once(x):
    with Tape():
        losses = chain(x, 12, Unroll())
    expected = chain(x, 12, Unroll())
    for t in (0, 11, 3, 3, 9, 0):
        found = gradient(losses[t], x, retain_graph=True)
        assert_identical(found, gradient(expected[t], x, retain_graph=True))


@pytest.mark.parametrize("seed", range(3))
def test_declarations_in_any_order(seed, x):
    def run():
        states = [x * 2]
        for _ in range(8):
            states.append(states[-1].roll(1))
        for t in random.Random(seed).sample(range(8), 8):
            rebuild(states[t], Unroll(), states[t + 1])
        return sum(state.sin()[0] for state in states)

    with Tape() as tape:
        loss = run()
    assert tape.held_bytes == NBYTES
    assert_identical(gradient(loss, x), gradient(run(), x))


def test_interleaved_chains_that_share_an_argument_stay_linear(x):
    inverse, shared = Unroll(), torch.ones_like(x)
    with Tape():
        states, loss = [x * c for c in range(1, 9)], 0
        for _ in range(10):
            for c, old in enumerate(states):
                loss, states[c] = loss + old.sin()[0], old.roll(1)
                rebuild(old, inverse, states[c], shared)
        del old
    loss.backward()
    assert inverse.calls == 80


def test_arguments_may_be_nested_or_not_tensors(x):
    def run():
        old = x * 2
        new = old.roll(3)
        rebuild(old, lambda parts, n: parts["new"][0].roll(-n), {"new": [new]}, 3)
        return old.sin().sum() + new.cos().sum()

    with Tape() as tape:
        loss = run()
    assert tape.held_bytes == NBYTES
    assert_identical(gradient(loss, x), gradient(run(), x))


VIEWS = {
    "transposed": lambda t: t.view(16, 16).T,
    "part of its storage": lambda t: t.view(16, 16)[2:9, ::2],
    "expanded": lambda t: t.expand(3, SIZE),
    "scalar": lambda t: t.sum(),
    "empty": lambda t: t[:0],
    "conjugate": lambda t: torch.complex(t, t).conj(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_layouts(view, x):
    def run():
        base = x * 2
        old = VIEWS[view](base)
        rebuild(old, lambda t: (t / 2).contiguous(), old * 2)
        return old.sin().sum().real + base.cos().sum()

    with Tape():
        loss = run()
    assert_identical(gradient(loss, x), gradient(run(), x))


def test_the_function_runs_under_the_autocast_of_its_declaration(x, device):
    weight = torch.randn(SIZE, SIZE, device=device)

    def run():
        with torch.autocast(device.type, torch.bfloat16):
            source = x[None] * 2
            return rebuild(source @ weight, torch.matmul, source, weight).sin().sum()

    with Tape() as tape:
        loss = run()
    assert_identical(gradient(loss, x), gradient(run(), x))
    assert tape.report().replayed_ops == 1


@pytest.mark.parametrize("written", ["result", "argument"])
def test_a_later_write_in_the_block_changes_nothing(written, x):
    with Tape():
        old = x * 2
        loss, new = old.sin().sum(), old.roll(1)
        rebuild(old, Unroll(), new)
        (old if written == "result" else new).add_(1)
        del old, new
    assert_identical(gradient(loss, x), gradient((x * 2).sin().sum(), x))


@pytest.mark.parametrize("exact", [True, False])
def test_a_write_to_an_argument_after_the_block_is_an_error(exact, x):
    with Tape():
        old = x * 2
        loss, new = old.sin().sum(), old.roll(1)
        rebuild(old, Unroll(), new, exact=exact)
        del old
    new.add_(1)
    with pytest.raises(RetapeError, match="modified in place"):
        loss.backward()


def additions(x, steps, **options):
    deltas = torch.randn(steps, SIZE, generator=torch.Generator().manual_seed(0)).to(x.device)
    state, loss = x * 2, 0
    for t, delta in enumerate(deltas):
        loss = loss + tag(state, "state", t=t).sin().sum()
        old, state = state, state * 0.75 + delta
        rebuild(old, lambda new, delta: (new - delta) / 0.75, state, delta, **options)
    return loss


def test_an_inexact_inverse_is_an_error_naming_the_tag(x):
    with Tape():
        loss = additions(x, 3)
    with pytest.raises(RetapeError, match=r"tagged 'state'.*exact=False"):
        loss.backward()


def test_keep_every_bounds_the_drift(x):
    expected, errors, held = gradient(additions(x, 40), x), {}, {}
    for n in (None, 8, 1):
        with Tape() as tape:
            loss = additions(x, 40, exact=False, keep_every=n)
        held[n] = tape.report().by("tag")["state"].held_bytes // NBYTES
        errors[n] = (gradient(loss, x) - expected).abs().max()
        assert tape.report().lossy == (n != 1)
    assert errors[1] == 0 < errors[8] < 1e-5 and errors[None] > 1e-4
    assert held == {None: 0, 8: 5, 1: 40}


def test_an_exact_rebuild_from_a_drifted_tensor_is_an_error(x):
    with Tape():
        first = tag(x * 2, "first")
        loss, second = first.sin().sum(), first.roll(1)
        rebuild(first, Unroll(), second)
        rebuild(second, lambda t: t - 100, second + 100, exact=False)
        del first, second
    with pytest.raises(RetapeError, match=r"'first'.*drifted"):
        loss.backward()


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_cycle_is_an_error(length, x):
    with pytest.raises(RetapeError, match=r"cycle.*'last'"), Tape():
        states = [x * (t + 1) for t in range(length)]
        tag(states[-1], "last")
        for t, state in enumerate(states):
            rebuild(state, torch.clone, states[(t + 1) % length])


@pytest.mark.parametrize(
    ("inverse", "message"),
    [
        (lambda t: t[1:], r"returned torch.float32 \(255,\)"),
        (lambda t: t.double(), "returned torch.float64"),
        (lambda t: None, "returned None"),
        (lambda t: t.div_(2), "modified an argument"),
        (lambda t: F.dropout(t, 0.5), "random numbers"),
    ],
)
def test_a_faulty_function_is_named(inverse, message, x):
    with Tape():
        loss = rebuild(x * 2, inverse, x * 4, exact=False).sin().sum()
    with pytest.raises(RetapeError, match=message):
        loss.backward()


def test_an_error_in_the_function_leaves_nothing_behind(x, no_gc):
    with Tape() as tape:
        loss = sum(chain(x, 3, lambda t: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    del loss
    (x * 2).sum().backward()  # the engine keeps a failed pass's queue until its next pass
    assert tape.held_bytes == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rebuild(torch.neg, x), "takes a tensor"),
        (lambda x: rebuild(x * 2, torch.neg, x, keep_every=0), "keep_every"),
        (lambda x: rebuild(torch.nn.Parameter(x), torch.neg, -x), "parameter"),
        (lambda x: rebuild(x.to_sparse(), torch.neg, x), "dense"),
    ],
)
def test_bad_arguments(call, message, x):
    with pytest.raises(RetapeError, match=message), Tape():
        call(x)


def test_does_nothing_outside_a_tape_or_without_gradients(x):
    assert rebuild(x, lambda: 1 / 0) is x
    with Tape() as tape, torch.no_grad():
        rebuild(x * 2, torch.neg, x * 3)
    assert tape.held_bytes == 0


def test_the_dropped_tensor_is_really_freed(x, no_gc):
    with Tape():
        old = x * 2
        storage, loss = weakref.ref(old.untyped_storage()), old.sin().sum()
        rebuild(old, Unroll(), old.roll(1))
        del old
        assert storage() is None and loss.requires_grad


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tape(budget=4 * NBYTES),
        lambda: Tape(Rule(Recompute())),
        lambda: Tape(Rule(Undo())),
        lambda: Tape(Rule(Cast(torch.bfloat16))),
    ],
    ids=["budget", "recompute", "undo", "lossy"],
)
def test_comes_before_rules_and_the_budget(make, x):
    with make():
        loss = sum(chain(x, 10, Unroll()))
    assert_identical(gradient(loss, x), gradient(sum(chain(x, 10, Unroll())), x))


def test_the_reversible_example_is_flat_in_depth():
    network = runpy.run_path(str(ROOT / "examples" / "reversible.py"))["Reversible"]
    x = torch.randn(1024, 32)

    def measure(depth, taped):
        torch.manual_seed(0)
        model = network(16, depth)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        tape = Tape(Rule(Recompute(), module="blocks.*"), model=model)

        def step():
            with tape if taped else nullcontext():
                loss = model(x).square().mean()
            loss.backward()

        return cpu_peak(step), [parameter.grad for parameter in model.parameters()]

    (shallow, _), (deep, found), (plain, expected) = measure(6, 1), measure(24, 1), measure(24, 0)
    assert deep < 1.1 * shallow and deep < plain / 8
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)

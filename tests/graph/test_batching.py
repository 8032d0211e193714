"""`ContinuousBatch` against one sequence at a time, in float64."""

import copy
import itertools
import weakref

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import retape
from retape._core.errors import UsageError
from retape._torch import aliases
from tests.graph.helpers import assert_same, fused_adam, grads_of, randn

pytestmark = pytest.mark.usefixtures("cpp")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(3, 4), nn.Linear(4, 1)
        self.h0 = nn.Parameter(torch.randn(4))
        self.to(randn(1))

    def initial(self):
        return self.h0, torch.zeros_like(self.h0)

    def forward(self, inputs, state):
        state = tuple(self.cell(inputs["x"], state))
        return state, (self.head(state[0])[:, 0] - inputs["y"]).square()


def make_sequences(lengths):
    return [{"x": randn(n, 3), "y": randn(n)} for n in lengths]


def loss_alone(models, sequence):
    """Return the loss of one sequence, with `models[t]` for its step t."""
    state, total = tuple(s[None] for s in models[0].initial()), randn() * 0
    for t in range(len(sequence["y"])):
        state, loss = models[t]({k: v[t : t + 1] for k, v in sequence.items()}, state)
        total = total + loss[0]
    return total


def check_against_one_at_a_time(lengths, rows, merge, reduction="sum"):
    model, sequences, seen, sizes = Tagger(), make_sequences(lengths), [], []
    options = {"rows": rows, "merge": merge, "reduction": reduction}
    for finished in retape.ContinuousBatch(model, sequences, model.initial(), **options):
        actual = grads_of(model)
        model.zero_grad()
        assert finished.lengths == tuple(lengths[i] for i in finished.indices)
        losses = torch.stack([loss_alone([model] * 99, sequences[i]) for i in finished.indices])
        if tokens := sum(finished.lengths):
            (losses.sum() / (tokens if reduction == "mean" else 1)).backward()
        assert_same(actual, grads_of(model))
        assert_same([finished.losses.to(losses)], [losses])
        model.zero_grad()
        seen += finished.indices
        sizes.append(len(finished.indices))
    assert sorted(seen) == list(range(len(lengths)))
    assert all(size == merge for size in sizes[:-1])


@pytest.mark.parametrize(
    "lengths", [[], [0], [1], [0, 0, 1, 0, 1, 1, 0], [9, 1, 2, 0, 1, 3, 1, 7, 2], [3] * 7, [40, 35]]
)
@pytest.mark.parametrize(("rows", "merge"), [(1, 1), (3, 1), (3, 2), (20, 99)])
def test_matches_one_sequence_at_a_time(either, lengths, rows, merge):
    check_against_one_at_a_time(lengths, rows, merge)


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(0, 8), max_size=12), st.integers(1, 4), st.integers(1, 5))
def test_any_schedule(lengths, rows, merge):
    check_against_one_at_a_time(lengths, rows, merge, "mean")


def test_updates_while_sequences_are_live(either, unchecked):
    model, sequences = Tagger(), make_sequences([9, 2, 1, 3, 6, 1, 2])
    for index, sequence in enumerate(sequences):
        sequence["id"] = torch.full((len(sequence["y"]),), index)
    ran_with = [[] for _ in sequences]

    def step(inputs, state):
        for index in inputs["id"].tolist():
            ran_with[index].append(copy.deepcopy(model))
        return model(inputs, state)

    update = fused_adam(model)
    for finished in retape.ContinuousBatch(step, sequences, model.initial(), rows=3, merge=1):
        (index,) = finished.indices
        loss_alone(ran_with[index], sequences[index]).backward()
        by_step = zip(*map(grads_of, ran_with[index]), strict=True)
        assert_same(grads_of(model), [sum(g for g in gs if g is not None) for gs in by_step])
        update()
        model.zero_grad()


def test_inputs_get_gradients():
    model, sequences = Tagger(), make_sequences([3, 1, 4])
    xs = [sequence["x"].requires_grad_() for sequence in sequences]
    expected = torch.autograd.grad(sum(loss_alone([model] * 4, s) for s in sequences), xs)
    list(retape.ContinuousBatch(model, sequences, model.initial(), rows=2, merge=1))
    assert_same([x.grad for x in xs], expected)


def counting(sequences, rows, merge, on_step=lambda x, h: None):
    """A batch whose losses are the running sums of each sequence."""
    w = torch.ones((), requires_grad=True)

    def step(x, h):
        h = h + x * w
        on_step(x, h)
        return h, h

    return retape.ContinuousBatch(step, sequences, torch.zeros(()), rows=rows, merge=merge)


def test_rows_are_refilled_at_once_and_then_drain(unchecked):
    seen = []
    sequences = [torch.full((n,), float(i)) for i, n in enumerate([1, 3, 0, 1, 4])]
    list(counting(sequences, 2, 9, lambda x, h: seen.append(x.tolist())))
    assert seen == [[0, 1], [3, 1], [4, 1], [4], [4], [4]]


def test_backward_walks_only_the_steps_of_its_sequences(unchecked):
    walked, clock = [], itertools.count()

    def on_step(x, h):
        h.register_hook(lambda _, t=next(clock): walked.append(t))  # noqa: B008

    passes = []
    for _ in counting([torch.ones(n) for n in (5, 2, 2)], 2, 1, on_step):
        passes.append(walked.copy())
        walked.clear()
    assert passes == [[1, 0], [3, 2], [4, 3, 2, 1, 0]]


def test_an_endless_stream_holds_only_what_live_sequences_need(no_gc):
    saved, held = weakref.WeakSet(), []
    stream = (torch.ones(n) for n in itertools.cycle([5, 2, 2, 1]))
    batch = counting(stream, 2, 1, lambda x, h: saved.add(x.untyped_storage()))
    for _ in itertools.islice(batch, 40):
        held.append(len(saved))
    # The long sequence needs every step since its start, and ends together with the fourth.
    assert held == [2, 4, 1, 0] * 10


def test_an_endless_stream_of_empty_sequences_still_yields():
    assert next(counting(itertools.repeat(torch.ones(0)), 2, 3)).indices == (0, 1, 2)


def test_a_loader_may_reuse_its_buffer():
    buffer = torch.zeros(2)
    (finished,) = counting((buffer.fill_(i) for i in (1, 2)), 2, 2)
    assert finished.losses.tolist() == [3, 6]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode):
    with mode():
        (finished,) = counting([torch.ones(n) for n in (3, 1, 2)], 2, 3)
    assert finished.losses.tolist() == [6, 1, 3]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1, 2], "holds int"),
        (torch.tensor(1.0), "0-d"),
        ((torch.ones(2), torch.ones(3)), r"lengths \[2, 3\]"),
        ((torch.ones(2),), "not structured"),
        (torch.ones(2, 2), "differ only in length"),
        (torch.ones(2, dtype=torch.int64), "differ only in length"),
    ],
)
def test_a_bad_sequence_is_named_and_the_rest_go_on(bad, message):
    batch = counting([torch.ones(3), torch.ones(1), bad, torch.ones(2)], 2, 9)
    with pytest.raises(UsageError, match=message) as error:
        next(batch)
    assert "equence 2" in str(error.value)
    assert aliases.current_hooks() is None
    finished = next(batch)
    assert finished.indices == (0, 1, 3)
    assert finished.losses.tolist() == [6, 1, 3]


@pytest.mark.parametrize("exception", [MemoryError, StopIteration])
def test_a_failed_step_can_be_taken_again(exception):
    clock = itertools.count()

    def on_step(x, h):
        if next(clock) == 1:
            raise exception

    batch = counting([torch.ones(n) for n in (3, 1, 2)], 2, 3, on_step)
    with pytest.raises((MemoryError, retape.RetapeError)):
        next(batch)
    assert next(batch).losses.tolist() == [6, 1, 3]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, h: h, r"\(state, losses\)"),
        (lambda x, h: (h, x.sum()), "reduction='none'"),
        (lambda x, h: (h, x.long()), "floating-point"),
        (lambda x, h: (x, h), "structured like `initial`"),
        (lambda x, h: (h, x), "need no gradient"),
    ],
)
def test_a_bad_step(step, message):
    with pytest.raises(UsageError, match=message):
        next(retape.ContinuousBatch(step, [torch.ones(2)] * 2, torch.zeros(3), rows=2))


def test_mixed_rows_also_show_in_backward(either, unchecked):
    w = torch.ones((), requires_grad=True)

    def step(x, h):
        h = h - h.mean() / 2 + x * w
        return h, h.square()

    sequences = [torch.ones(n) for n in (5, 2, 2)]
    with pytest.raises(retape.RetapeError, match="affect one another"):
        list(retape.ContinuousBatch(step, sequences, torch.zeros(()), rows=2, merge=1))


def test_mixed_rows_are_found_in_the_first_pass(either, unchecked):
    w = torch.ones((), requires_grad=True)

    def step(x, h):
        h = h - h.mean() / 2 + x * w
        return h, h.square()

    batch = retape.ContinuousBatch(step, [torch.ones(5), torch.ones(2)], w * 0, rows=2, merge=1)
    with pytest.raises(retape.RetapeError, match="affect one another"):
        next(batch)


def test_a_nan_in_another_row_is_named():
    batch = counting([torch.ones(2), torch.full((5,), torch.nan)], 2, 1)
    with pytest.raises(retape.RetapeError, match=r"shared steps with the sequences \[1\]"):
        next(batch)
    assert next(batch).indices == (1,)


@pytest.mark.parametrize(
    "bad",
    [
        {"step": None},
        {"sequences": 3},
        {"initial": object()},
        {"initial": {"t": 0}},
        {"rows": 0},
        {"merge": 1.5},
        {"reduction": "none"},
        {"chunk": 0},
        {"state_dim": -1},
        {"state_dim": 1, "initial": torch.zeros(())},
    ],
)
def test_bad_arguments(bad):
    good = {"step": print, "sequences": [], "initial": (), "rows": 1}
    with pytest.raises(UsageError, match=f"`{next(iter(bad))}`"):
        retape.ContinuousBatch(**good | bad)


def test_a_weight_that_only_the_next_step_depends_on_survives_updates(unchecked):
    w, sequences = randn(grad=True), [randn(n) for n in (7, 2, 2, 2)]
    start, ran_with = randn(grad=True), []

    def step(x, h):
        ran_with.append(w.item())
        return h * w, h * x

    for finished in retape.ContinuousBatch(step, sequences, start, rows=2, merge=1):
        if finished.indices == (0,):
            factors = torch.tensor([1, *ran_with[:6]], dtype=w.dtype, device=w.device).cumprod(0)
            assert_same([start.grad], [factors @ sequences[0]])
        with torch.no_grad():
            w += 1
        start.grad = None


def test_sequence_that_began_without_grad_is_an_error(either):
    weight = torch.ones(1, requires_grad=True)

    def step(x, h):
        h = h * weight + x
        return h, h.sum(1)

    sequences = [torch.ones(2, 1), torch.ones(5, 1)]
    batch = retape.ContinuousBatch(step, sequences, torch.ones(1), rows=2, merge=1)
    with torch.no_grad():
        next(batch)
    with pytest.raises(retape.RetapeError, match=r"began under torch\.no_grad"):
        next(batch)
    assert weight.grad is None

"""`cut`, `Window` and `ContinuousBatch` with a Tape that recomputes all it can."""

import subprocess
import sys

import pytest

import retape
from tests.graph.helpers import as_with_detach, fused_adam, sgd, window_matches_oracle
from tests.graph.test_batching import check_against_one_at_a_time
from tests.graph.test_cut import multiple, producers
from tests.graph.test_window_weights import checkpointed, updates
from tests.support import ROOT


def recomputing():
    return retape.Tape(retape.Rule(retape.Recompute()))


def cutting(produce, inside):
    def scenario(way, w, v):
        with recomputing():
            made = produce(w.sin().exp())
            first, *siblings = made if isinstance(made, tuple) else (made,)
            h = way.mark(first)
            loss = (h @ v).tanh().sum() + sum(sibling.exp().sum() for sibling in siblings)
            if inside:
                way.cut(h)
            loss = loss + (h * v[0]).cos().sum()
        way.cut(h)
        loss.backward()

    return scenario


@producers
@pytest.mark.parametrize("inside", [False, True])
def test_cut(either, produce, inside):
    as_with_detach(cutting(produce, inside))


@multiple
def test_cut_of_one_output(either, produce):
    as_with_detach(cutting(produce, inside=True))


@pytest.mark.parametrize(("k1", "k2"), [(3, 3), (2, 5)])
@pytest.mark.parametrize("update", [None, sgd, fused_adam])
def test_a_window_inside_a_tape(either, k1, k2, update):
    with recomputing():
        window_matches_oracle(k1, k2, update)


@pytest.mark.parametrize("limit", [{"peak": "auto"}, {"budget": "4KiB", "spill": "disk"}], ids=str)
@updates
def test_a_window_inside_a_tape_with_a_limit(cpp, limit, update):
    with retape.Tape(**limit):
        window_matches_oracle(2, 5, update)


def test_a_continuous_batch_inside_a_tape(cpp):
    with recomputing():
        check_against_one_at_a_time([9, 1, 2, 0, 1, 3], rows=2, merge=2)


def taped(model):
    tape = recomputing()

    def step(x, state):
        with tape:
            return model(x, state)

    return step


@pytest.mark.parametrize(("k1", "k2", "update"), [(2, 5, None), (3, 3, sgd), (3, 3, fused_adam)])
def test_a_tape_for_each_step(cpp, k1, k2, update):
    window_matches_oracle(k1, k2, update, taped)


@updates
def test_a_tape_for_each_step_survives_updates(either, update):
    window_matches_oracle(2, 5, update, taped)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_steps_inside_a_tape(either, reentrant):
    with recomputing():
        window_matches_oracle(2, 5, fused_adam, checkpointed(reentrant))


def test_a_tape_whose_optimizer_hook_runs_after_the_windows(cpp):
    """Hooks run in the order of their registration, which a fresh process decides."""
    script = (
        "from tests.graph.test_with_tape import *; window_matches_oracle(2, 5, fused_adam, taped)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=300)

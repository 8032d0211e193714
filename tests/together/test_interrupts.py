"""Ctrl-C at each place in retape's code where Python can deliver it.

CPython runs signal handlers on entering a function and on returning from a built-in one, which are
the events that a profile function sees. No Python code can guard the entry to its own `__exit__`.
"""

import copy
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.testing import assert_close

import retape
from retape._core.tags import active
from retape.custom.frame import running
from tests.layers.oracle import hook_tables
from tests.support import LONG
from tests.together.loop import (
    Recurrent,
    optimizer,
    recomputing,
    train_chunk,
    train_chunk_by_hand,
)
from tests.zoo import ZOO

SOURCE = str(Path(retape.__file__).parent)

# An interrupt inside a finalizer is printed and dropped, by Python's own rules.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def run(step, stop_at=None):
    """Run `step` up to the place `stop_at`, and return the places that it has passed."""
    places = {}

    def profile(frame, event, argument):
        code = frame.f_code
        if event == "call":
            if code.co_name == "__exit__" or code.co_flags & inspect.CO_GENERATOR:
                return
        elif event != "c_return":
            return
        if code.co_filename.startswith(SOURCE):
            place = code.co_filename[len(SOURCE) + 1 :], frame.f_lineno, frame.f_lasti
            places[place] = None
            if place == stop_at:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        step()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return list(places)


def ambient(model):
    return {
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "function modes": torch._C._len_torch_function_stack(),
        "saved-tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "excluded keys": repr(torch._C._dispatch_tls_local_exclude_set()),
        "grad mode": torch.is_grad_enabled(),
        "listener": active.listener,
        "stash frames": len(running.frames),
        "optimizer hooks": len(_global_optimizer_pre_hooks),
        "compiler": torch._dynamo.eval_frame._stance.stance,
        "module hooks": hook_tables(model),
    }


def failures(trial, stride):
    """Run `trial(place)` for every `stride`-th place, each in a thread with a clean slate."""
    found = []
    trial(None)  # fills caches, and builds the extension
    places = trial(None)
    assert len(places) > 200  # the profile function works; the exact count depends on Python
    for place in places[:: 1 if LONG else stride]:
        with ThreadPoolExecutor(1) as pool:
            if error := pool.submit(trial, place).exception():
                found.append(f"{place[0]}:{place[1]}: {type(error).__name__}: {error}"[:240])
    return found


def assert_unchanged(before, after):
    assert not (changed := [key for key in before if before[key] != after[key]]), changed


def test_the_whole_loop(device):
    start = Recurrent(device)
    xs = start.batch(2)
    with recomputing(start), retape.Window(1):  # installs the one hook that is there to stay
        start.cell(start.cell.weight).sin().sum()

    def trial(place):
        model = copy.deepcopy(start)
        tape, opt = recomputing(model), optimizer(model)

        def step():
            with tape, retape.Window(2) as window:
                train_chunk(model, opt, window, xs, model.start())

        before = ambient(model)
        places = run(step, place)
        assert_unchanged(before, ambient(model))
        # A batch that was counted before the interrupt is the same as the next, so the mean holds.
        twin = copy.deepcopy(model)
        step()
        train_chunk_by_hand(twin, xs, twin.start())
        assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-10)
        return places

    assert not (found := failures(trial, 17)), "\n".join(found)


@pytest.mark.parametrize("name", ["attention", "einsum_envelope"])
def test_a_batch_is_counted_wholly_or_not_at_all(name, device):
    case = ZOO[name](device)

    def feed(opt):
        with retape.capture_layers(case.model) as layers:
            losses = case.per_example()
        opt.backward(layers, losses)

    def factors(opt):
        return [(b.diagonal, b.input_factor, b.output_factor) for b in opt.blocks().values()]

    def trial(place):
        opt, before = retape.optim.KFAC(case.model), ambient(case.model)
        feed(opt)
        expected = factors(opt)
        places = run(lambda: feed(opt), place)
        assert_unchanged(before, ambient(case.model))
        assert_close(factors(opt), expected)
        return places

    assert not (found := failures(trial, 7)), "\n".join(found)

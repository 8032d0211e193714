"""A Tape, a Window, a custom function and K-FAC in one loop."""

import contextlib
import copy
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.testing import assert_close

import retape
from benchmarks.heap import heap_in_use
from tests.support import LONG
from tests.together.loop import (
    Recurrent,
    optimizer,
    recomputing,
    train_chunk,
    train_chunk_by_hand,
)

TAPES = {
    "recompute": recomputing,
    "budget": lambda model: retape.Tape(budget=6000, model=model),
    "disk": lambda model: retape.Tape(retape.Rule(retape.Offload("disk"))),
}


def train_both_ways(model, tape, chunks, meet=lambda: None, around_loop=True):
    twin, opt = copy.deepcopy(model), optimizer(model)
    state = expected = model.start()
    nothing = contextlib.nullcontext()
    with tape if around_loop else nothing, retape.Window(len(chunks[0])) as window:
        for xs in chunks:
            meet()
            with nothing if around_loop else tape:
                state = train_chunk(model, opt, window, xs, state)
        meet()  # torch's table of optimizer hooks must not change while another thread steps
    for xs in chunks:
        expected = train_chunk_by_hand(twin, xs, expected)
    assert {block.kind for block in opt.blocks().values()} == {"kronecker"}
    assert_close((state, model.state_dict()), (expected, twin.state_dict()), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("around_loop", [True, False])
@pytest.mark.parametrize("kind", TAPES)
def test_the_loop_matches_plain_pytorch(kind, around_loop, device):
    model = Recurrent(device)
    train_both_ways(model, TAPES[kind](model), model.batch(24).split(4), around_loop=around_loop)


def test_two_threads_with_a_tape_each(device):
    barrier = threading.Barrier(2, timeout=60)

    def work(model, tape, chunks):
        try:
            train_both_ways(model, tape, chunks, barrier.wait)
        except BaseException:
            barrier.abort()
            raise

    models = {kind: Recurrent(device) for kind in ("recompute", "budget")}
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(work, m, TAPES[k](m), m.batch(48).split(4)) for k, m in models.items()]
    assert [job.exception() for job in jobs] == [None, None]


@pytest.mark.parametrize("around_loop", [True, False])
def test_memory_stays_flat_without_gc(around_loop, device, no_gc):
    """RETAPE_LONG_TESTS=1 makes this 10,000 steps."""
    model, nothing = Recurrent(device), contextlib.nullcontext()
    tape, opt, state = recomputing(model), optimizer(model), model.start()
    # An open tape keeps a few thousand weak references, and takes 1,000 steps to reach that bound.
    warm_up, steps, uncounted = (1100, 10_000, ()) if LONG else (30, 100, weakref.ref)
    marks = []
    with tape if around_loop else nothing, retape.Window(1) as window:
        for step in range(warm_up + steps):
            with nothing if around_loop else tape:
                state = train_chunk(model, opt, window, model.batch(1), state)
            if step in (warm_up - 1, warm_up + steps - 1):
                objects = sum(not issubclass(type(o), uncounted) for o in gc.get_objects())
                # RSS would also grow when pages that earlier tests freed are used again.
                heap, blocks = heap_in_use(), sys.getallocatedblocks()
                marks.append((heap, blocks, objects, tape.held_bytes))
    heap, blocks, objects, held = (last - first for first, last in zip(*marks, strict=True))
    print(f"{steps} steps: {heap:+} bytes of heap, {blocks:+} blocks, {objects:+} objects")
    assert state.isfinite().all()
    assert heap < 4 * 2**20 and held == 0
    assert objects < steps / 2 and (blocks < steps / 2 or not LONG)

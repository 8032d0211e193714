"""The planner on hand-written traces. No tensor is involved."""

import itertools

import pytest

from retape.saved.plan import Demand, Move, Planner, comfortable_room
from retape.saved.trace import Buffer, Changes, Op, Trace

MIB = 2**20


class Script:
    """Writes a trace, and tells the planner what its moves came to."""

    def __init__(self, **options):
        self.planner, self.buffers, self.next_id = Planner(**options), {}, 0

    def add(self, *inputs, name="aten.mul", flops=0, nbytes=MIB, saved=True, made=True, **state):
        op, buffer, self.next_id = self.next_id, self.next_id + 1, self.next_id + 2
        ops = {op: Op(name, inputs, flops, len(inputs) * nbytes, nbytes, depth=100 * op)}
        usual = {"position": op if saved else -1, "resident": saved, "evictable": saved}
        state = {"readers": 1, **usual, **state}
        self.buffers[buffer] = Buffer(nbytes, op if made else -1, **state)
        self.planner.learn(Changes(ops if made else {}, {buffer: self.buffers[buffer]}))
        return buffer

    def free(self, needed, limit=100 * MIB, **demand):
        done = []
        while needed > 0 and (moves := self.planner.choose(Demand(needed, limit, 10**6, **demand))):
            for name, way in moves:
                gone = {"resident": False, "evictable": False}
                gone |= {"due": True} if way == "drop" else {"packed": True}
                self.buffers[name] = self.buffers[name]._replace(**gone)
                self.planner.learn(Changes({}, {name: self.buffers[name]}))
                needed -= self.buffers[name].nbytes
            done += moves
        return done


def test_an_elementwise_result_goes_before_a_product():
    script = Script()
    product = script.add(name="aten.mm", flops=10**9)
    activation = script.add(product)
    assert script.free(1) == [Move(activation, "drop")]
    assert script.free(1) == [Move(product, "drop")]
    assert script.free(1) == []


def test_the_unsaved_operators_before_a_buffer_count_toward_its_cost():
    script = Script()
    script.add(script.add(name="aten.mm", flops=10**9, saved=False))
    cheaper = script.add(name="aten.mm", flops=10**8)
    assert script.free(1) == [Move(cheaper, "drop")]


def test_an_operator_that_has_to_run_anyway_costs_nothing():
    script = Script()
    hidden = script.add(name="aten.mm", flops=10**9, saved=False)
    first = script.add(hidden)
    assert script.free(1) == [Move(first, "drop")]
    script.add(name="aten.mm", flops=10**8)
    second = script.add(hidden)
    assert script.free(1) == [Move(second, "drop")]


def test_one_large_victim_spares_the_small_ones():
    script = Script()
    script.add()
    large = script.add(name="aten.mm", flops=10**9, nbytes=8 * MIB)
    assert script.free(4 * MIB) == [Move(large, "drop")]


@pytest.mark.parametrize("state", [{"made": False}, {"evictable": False}, {"nbytes": 0}])
def test_what_cannot_go_stays(state):
    script = Script()
    script.add(**state)
    assert script.free(1) == []


def test_other_ways_out():
    script = Script(spill="disk")
    mask, opaque = script.add(made=False, mask=True), script.add(made=False)
    cheap, costly = script.add(), script.add(name="aten.mm", flops=10**10)
    ways = dict(script.free(4 * MIB))
    assert ways == {mask: "bits", opaque: "spill", cheap: "drop", costly: "spill"}


def chain(length):
    script, links = Script(), []
    for _ in range(length):
        links.append(script.add(*links[-1:]))
    return script, links


def longest_gap(script, links):
    kept = [-1, *(i for i, link in enumerate(links) if script.buffers[link].resident), len(links)]
    return max(b - a - 1 for a, b in itertools.pairwise(kept))


def test_a_chain_keeps_checkpoints_at_even_distances():
    script, links = chain(400)
    script.free(360 * MIB, limit=40 * MIB)
    assert sum(script.buffers[link].resident for link in links) == 40
    assert longest_gap(script, links) <= 20


def test_a_bounded_plan_stops_where_a_segment_would_outgrow_the_checkpoints():
    script, links = chain(400)
    held = 400 * MIB
    while moves := script.free(MIB, limit=held // 2, room=0):
        held -= MIB * len(moves)
    assert 15 * MIB <= held <= 35 * MIB and longest_gap(script, links) <= 36


def test_backward_keeps_what_it_needs_soonest():
    script = Script()
    early, _ = script.add(), script.add(position=10**6 - 1)
    assert script.free(1, backward=0) == [Move(early, "drop")]


def test_the_same_trace_gives_the_same_moves():
    assert chain(50)[0].free(30 * MIB, 20 * MIB) == chain(50)[0].free(30 * MIB, 20 * MIB)


def test_a_graph_that_is_gone_is_forgotten():
    script, _ = chain(200)
    script.free(50 * MIB)
    script.planner.learn(Changes({}, {}, tuple(range(script.next_id))))
    assert script.planner.trace == Trace() and script.free(1) == []


def test_comfortable_room_grows_with_the_root_of_a_chain():
    rooms = [comfortable_room(chain(length)[0].planner.trace) for length in (100, 400)]
    assert rooms == [30 * MIB, 60 * MIB]


def test_a_checkpoint_that_must_not_be_dropped_is_spilled():
    for spill, expected in ((None, []), ("disk", ["spill"])):
        script = Script(spill=spill)
        script.add(restored=True)
        assert [way for _, way in script.free(1, room=MIB)] == expected


def test_many_buffers_are_spilled_by_one_choice():
    script = Script(spill="disk")
    for _ in range(100):
        script.add(made=False)
    assert len(script.planner.choose(Demand(50 * MIB, 100 * MIB))) == 50


@pytest.mark.parametrize(
    ("spill", "window", "way"),
    [("cpu", 64 * MIB, "spill"), ("cpu", 63 * MIB, "drop"), ("disk", 64 * MIB, "drop")],
    ids=["hidden", "wider than the window", "the host waits"],
)
def test_a_transfer_is_cheap_only_if_it_can_be_hidden(spill, window, way):
    script = Script(spill=spill)
    script.add(name="aten.mm", flops=10**13, saved=False)
    script.add(name="aten.mm", flops=3 * 10**10, nbytes=64 * MIB, device="cuda")
    assert [move.way for move in script.free(1, 2**30, window=window)] == [way]

"""Undo(): the oracle is the same recurrence in plain PyTorch, on a fresh copy at each step."""

import itertools
import random
import weakref

import pytest
import torch
import torch.nn.functional as F

from retape import Keep, Offload, Quantize, Recompute, RetapeError, Rule, Tape, Undo, tag
from retape._torch.memory_events import cpu_peak
from tests.saved.oracle import assert_identical

HEADS, SLOTS, WIDTH, ROWS = 2, 32, 32, 2
ROW_BYTES = HEADS * WIDTH * 4
UNDO = Rule(Undo(), tag="keys")


def start(t):
    return t * ROWS % SLOTS


def slots(t, buffer):
    return (torch.arange(ROWS, device=buffer.device) * 7 + 3 * t) % SLOTS


def by_head(index, buffer):
    index = (index + torch.arange(HEADS, device=buffer.device)[:, None]) % SLOTS
    return index[..., None].expand(-1, -1, WIDTH)


def others(t, buffer):
    return (torch.arange(SLOTS - ROWS, device=buffer.device) + t) % SLOTS


def assign(buffer, key, rows):
    buffer[key] = rows
    return buffer


def put(t, buffer):
    return torch.arange(HEADS, device=buffer.device)[:, None], slots(t, buffer)


def masked(b, r, t):
    mask = torch.zeros(HEADS, SLOTS, dtype=torch.bool, device=b.device)
    mask[:, slots(t, b)] = True
    return assign(b, mask, r.flatten(0, 1))


IN_PLACE = {
    "index_copy_": lambda b, r, t: b.index_copy_(1, slots(t, b), r),
    "index_add_ twice to a row": lambda b, r, t: b.index_add_(-2, slots(t, b) * 0 + t % SLOTS, r),
    "scatter_": lambda b, r, t: b.scatter_(1, by_head(slots(t, b), b), r),
    "index_put_": lambda b, r, t: b.index_put_(put(t, b), r),
    "slice assignment": lambda b, r, t: assign(
        b, (slice(None), slice(start(t), start(t) + ROWS)), r
    ),
    "index assignment": lambda b, r, t: assign(b, (slice(None), slots(t, b) - SLOTS), r),
    "mask assignment": masked,
    "add_ to a view": lambda b, r, t: (b[:, start(t) : start(t) + ROWS].add_(r), b)[1],
}
OUT_OF_PLACE = {
    "cat": lambda b, r, t: torch.cat([b[:, ROWS:], r], 1),
    "cat with sinks": lambda b, r, t: torch.cat([b[:, :3], b[:, 3 + ROWS :], r], dim=-2),
    "index_copy": lambda b, r, t: b.index_copy(1, slots(t, b), r),
    "scatter": lambda b, r, t: b.scatter(1, by_head(slots(t, b), b), r),
    "index_put": lambda b, r, t: b.index_put(put(t, b), r),
    "slice_scatter": lambda b, r, t: b.slice_scatter(r, 1, start(t), start(t) + ROWS),
    "clone and assign": lambda b, r, t: assign(b.clone(), (slice(None), slots(t, b)), r),
    "index_select": lambda b, r, t: torch.cat([b.index_select(1, others(t, b).sort()[0]), r], 1),
    "gather": lambda b, r, t: torch.cat([b.gather(1, by_head(others(t, b), b)), r], 1),
}
UPDATES = IN_PLACE | OUT_OF_PLACE


def attend(query, keys):
    return (query @ keys.mT).softmax(-1) @ keys


def recurrence(weight, update, steps, read=attend, chains=1, dtype=None):
    """Return a loss for each step. Each step's rows depend on what the last one read."""
    x = torch.linspace(-1, 1, HEADS * ROWS * WIDTH, device=weight.device).view(HEADS, ROWS, WIDTH)
    buffers = [weight.new_zeros(HEADS, SLOTS, WIDTH, dtype=dtype) + c for c in range(chains)]
    losses = []
    for t in range(steps):
        for c in range(chains):
            rows = torch.tanh(x @ weight).to(buffers[c].dtype)
            buffers[c] = tag(update(buffers[c], rows, t), "keys", chain=c)
            x = read(rows, buffers[c]) + rows
        losses.append(x.square().mean())
    return losses


def on_a_copy(update):
    return lambda buffer, rows, t: update(buffer.clone(), rows, t)


def gradient(loss, weight, **options):
    return torch.autograd.grad(loss, weight, **options)[0]


def check(weight, update, tape, steps=12, **options):
    """Compare two backward passes with the oracle, and return the bytes held for the tag."""
    expected = gradient(sum(recurrence(weight, on_a_copy(update), steps, **options)), weight)
    with tape:
        loss = sum(recurrence(weight, update, steps, **options))
    held = tape.report().by("tag")["keys"].held_bytes
    assert_identical(gradient(loss, weight, retain_graph=True), expected)
    assert_identical(gradient(loss, weight), expected)
    assert tape.held_bytes == 0
    return held


def ideal(steps):
    return (SLOTS + steps * ROWS) * ROW_BYTES


@pytest.fixture
def weight(device):
    return (torch.randn(WIDTH, WIDTH, device=device) / 4).requires_grad_()


@pytest.mark.parametrize("steps", [3, 24])
@pytest.mark.parametrize("name", UPDATES)
def test_holds_one_buffer_and_the_rows_overwritten(name, steps, weight, no_gc):
    held = check(weight, UPDATES[name], Tape(UNDO), steps)
    assert SLOTS * ROW_BYTES < held <= (1.6 if name == "gather" else 1.25) * ideal(steps)


def test_plain_autograd_refuses_the_update_in_place(weight):
    with pytest.raises(RuntimeError, match="inplace"):
        sum(recurrence(weight, UPDATES["index_copy_"], 3)).backward()


@pytest.mark.parametrize("name", UPDATES)
def test_with_a_budget(name, weight):
    tape = Tape(UNDO, budget=40_000)
    check(weight, UPDATES[name], tape, 16)
    assert tape.report().peak_bytes <= 40_000
    assert tape.report().by("action")["Recompute"].saved_bytes


@pytest.mark.parametrize("name", ["cat", "scatter_", "gather"])
@pytest.mark.parametrize("other", [Recompute(), Keep(), Offload("disk")], ids=repr)
def test_with_another_rule(name, other, weight):
    tape = Tape(UNDO, Rule(other, producer=["aten._softmax", "aten.tanh"]))
    assert check(weight, UPDATES[name], tape) <= 1.6 * ideal(12)


def test_a_later_lossy_rule_leaves_the_buffer_exact(weight):
    tape = Tape(UNDO, Rule(Quantize(bits=8)))
    with tape:
        loss = sum(recurrence(weight, UPDATES["cat"], 6))
    loss.backward()
    assert {row.lossy for row in tape.report().rows if row.tag == "keys"} == {False}


COPIES = {
    "repeated heads": lambda q, k: attend(q.repeat(3, 1, 1), k.repeat_interleave(3, 0))[:HEADS],
    "cast": lambda q, k: attend(q.double(), k.double()).float(),
    "scaled": lambda q, k: attend(q, k * 0.25),
    "padded": lambda q, k: attend(q, F.pad(k, (0, 0, 0, 3))),
    "all at once": lambda q, k: attend(q.double(), F.pad(k.double() / 3, (0, 0, 1, 1))).float(),
    "math kernel": lambda q, k: F.scaled_dot_product_attention(q, k, k),
}


@pytest.mark.parametrize("name", ["cat", "index_copy_"])
@pytest.mark.parametrize("copy", COPIES)
def test_copies_are_rebuilt_and_never_kept(name, copy, weight):
    assert check(weight, UPDATES[name], Tape(UNDO), read=COPIES[copy]) <= 1.25 * ideal(12)


@pytest.mark.parametrize("name", ["cat", "index_copy_"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(name, dtype, weight, device):
    def run(update):
        with torch.autocast(device.type, torch.bfloat16):
            return sum(recurrence(weight, update, 8, dtype=dtype))

    with Tape(UNDO) as tape:
        loss = run(UPDATES[name])
    assert tape.report().by("tag")["keys"].held_bytes <= 1.25 * ideal(8)
    assert_identical(gradient(loss, weight), gradient(run(on_a_copy(UPDATES[name])), weight))


@pytest.mark.parametrize("name", ["cat", "scatter_"])
def test_interleaved_buffers_visited_out_of_order(name, weight):
    expected = recurrence(weight, on_a_copy(UPDATES[name]), 8, chains=3)
    with Tape(UNDO) as tape:
        losses = recurrence(weight, UPDATES[name], 8, chains=3)
    assert tape.report().by("tag")["keys"].held_bytes <= 1.25 * 3 * ideal(8)
    for t in (2, 7, 0, 5, 7):
        found = gradient(losses[t], weight, retain_graph=True)
        assert_identical(found, gradient(expected[t], weight, retain_graph=True))


@pytest.mark.parametrize("name", ["index_copy_", "index_copy", "cat"])
def test_a_concatenation_that_only_reads_the_buffer(name, weight):
    def read(query, keys):
        return attend(query, torch.cat([keys, query], 1))

    tape = Tape(UNDO)
    check(weight, UPDATES[name], tape, 24, read=read)
    small = sum(row.held_bytes for row in tape.report().rows if row.producer == "aten._softmax")
    assert tape.report().held_bytes - small < 24 * SLOTS * ROW_BYTES / 2


@pytest.mark.parametrize("seed", range(6))
def test_a_random_mix_of_updates_and_reads(seed, weight):
    rng = random.Random(seed)
    updates = rng.choices(list(UPDATES.values()), k=10)
    reads = [
        attend,
        *COPIES.values(),
        lambda q, k: attend(q, k[:, 5:20]),
        lambda q, k: attend(q, torch.cat([q, k[:, 3:], k[:, :7]], 1)),
        lambda q, k: attend(q, k.index_select(1, others(3, k))) + attend(q, k),
        lambda q, k: attend(q, torch.cat([k, q], 1)) + attend(q, torch.cat([q, k], 1)),
    ]
    # Each run takes the same ten reads, in order.
    schedule = itertools.cycle(rng.choices(reads, k=10))
    tape = Tape(UNDO, budget=rng.choice([None, 150_000]))
    check(weight, lambda b, r, t: updates[t](b, r, t), tape, 10, read=lambda *a: next(schedule)(*a))


def test_a_growing_buffer(weight):
    held = check(weight, lambda b, r, t: torch.cat([b, r], 1), Tape(UNDO))
    assert held == ideal(12)


def test_a_selection_that_repeats_a_row_is_kept(weight):
    def update(b, r, t):
        return torch.cat([b.index_select(1, others(t, b) // 2), r], 1)

    assert check(weight, update, Tape(UNDO), 4) == 4 * SLOTS * ROW_BYTES


def test_an_uninitialised_buffer_read_through_a_slice(weight):
    def run(copy):
        buffer, x = weight.new_empty(SLOTS, WIDTH), weight[0]
        for t in range(10):
            buffer = buffer.clone() if copy else buffer
            buffer[t] = x.sin()
            x = attend(x[None], tag(buffer, "keys")[: t + 1])[0] @ weight
        return x.sum()

    with Tape(UNDO):
        loss = run(copy=False)
    assert_identical(gradient(loss, weight), gradient(run(copy=True), weight))


def test_an_earlier_rule_keeps_its_states(weight):
    tape = Tape(Rule(Keep(), tag="keys", where=lambda i: i.tags["keys"]["chain"] == 0), UNDO)
    held = check(weight, UPDATES["cat"], tape, chains=2)
    assert 12 * SLOTS * ROW_BYTES < held <= 12 * SLOTS * ROW_BYTES + ideal(12)


@pytest.mark.parametrize("name", ["cat", "index_copy_"])
def test_second_derivative(name, weight):
    def curvature(loss):
        return gradient(gradient(loss, weight, create_graph=True).square().sum(), weight)

    with Tape(UNDO):
        loss = sum(recurrence(weight, UPDATES[name], 5))
    expected = curvature(sum(recurrence(weight, on_a_copy(UPDATES[name]), 5)))
    assert_identical(curvature(loss), expected)


def test_backward_leaves_the_users_buffer_alone(weight):
    buffer, loss = weight.new_zeros(4, WIDTH), 0
    with Tape(UNDO):
        for t in range(4):
            buffer[t] = weight[t]
            loss = loss + tag(buffer, "keys").sin().sum()
    loss.backward()
    assert torch.equal(buffer, weight[:4])


def test_an_unseen_change_to_the_newest_state_is_an_error_naming_the_tag(weight):
    buffer, loss = weight.new_zeros(4, WIDTH), 0
    with Tape(UNDO):
        for t in range(3):
            buffer[t] = weight[t]
            loss = loss + tag(buffer, "keys").sin().sum()
    buffer.data[3] += 1
    with pytest.raises(RetapeError, match="tagged 'keys'"):
        loss.backward()


def test_an_untagged_buffer_is_still_refused(weight):
    with Tape(UNDO):
        other = weight * 2
        loss = sum(recurrence(weight, UPDATES["cat"], 2)) + other.sin().sum()
        other[0] = 0
    with pytest.raises(RetapeError, match="inplace"):
        loss.backward()


def test_a_dropped_graph_frees_the_buffer(weight, no_gc):
    storages = []

    def read(query, keys):
        storages.append(weakref.ref(keys.untyped_storage()))
        return attend(query, keys)

    with Tape(UNDO) as tape:
        losses = recurrence(weight, UPDATES["cat"], 5, read)
    assert [storage() is not None for storage in storages] == [False] * 4 + [True]
    del losses
    assert storages[-1]() is None and tape.held_bytes == 0


def test_one_buffer_over_many_steps_of_training(weight, no_gc):
    tape, buffer, held = Tape(UNDO), weight.new_zeros(SLOTS, WIDTH), []
    for _ in range(6):
        buffer, loss = buffer.detach(), 0
        with tape:
            for t in range(4):
                buffer[t] = weight[t]
                loss = loss + tag(buffer, "keys").sin().sum()
        held.append(tape.held_bytes)
        loss.backward()
    assert held[1:] == held[1:2] * 5


def test_a_long_chain_takes_one_step_back_for_each_state(device, no_gc):
    steps, x = 2000, torch.ones(4, device=device, requires_grad=True)
    with Tape(UNDO) as tape:
        buffer, loss = torch.zeros(8, device=device), 0
        for _ in range(steps):
            buffer = tag(torch.cat([buffer[4:], x]), "keys")
            loss = loss + buffer.dot(buffer)
    loss.backward()
    assert x.grad.tolist() == [4 * steps - 2] * 4
    assert tape.report().replayed_ops == steps - 1


@pytest.mark.parametrize("name", ["cat", "index_copy_"])
def test_the_allocators_peak_is_a_few_buffers(name):
    x = torch.randn(1, 1, 256, requires_grad=True)
    size = 512 * 256 * 4

    def step():
        with Tape(UNDO):
            buffer, loss = torch.zeros(1, 512, 256), 0
            for t in range(40):
                if name == "cat":
                    buffer = torch.cat([buffer[:, 1:], x], 1)
                else:
                    buffer.index_copy_(1, torch.tensor([t]), x)
                loss = loss + (x @ tag(buffer, "keys").mT).sum()
        loss.backward()

    assert cpu_peak(step) < 8 * size

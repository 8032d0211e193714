"""The stream logic of Offload("cpu"), on a simulated device and, where there is one, a real one."""

import random
import sys
import weakref
from collections import deque

import pytest
import torch

from retape import Offload, Rule, Tape
from retape._core.layout import Layout
from retape.saved.policies import offload
from retape.saved.policies.pinned import Channel
from tests.zoo import ZOO

SEEDS = range(40)


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.done + len(stream.queue)

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        while not self.query():
            self.stream.advance()


class Stream:
    """Runs its work in order, but only when the simulation says so."""

    def __init__(self, device):
        self.device, self.queue, self.done = device, deque(), 0

    def advance(self):
        self.queue.popleft()()
        self.done += 1

    def wait_event(self, event):
        if not self.device.ignores():
            self.queue.append(event.synchronize)


class FakeStreams:
    """Two streams that interleave at random, and an allocator that reuses memory at once.

    As on CUDA, memory is free for the compute stream as soon as the host drops its tensor.
    """

    def __init__(self, seed, without=None):
        self.random, self.without = random.Random(seed), without
        self.main, self.side = Stream(self), Stream(self)
        self.pinned_bytes = 0

    def ignores(self):
        """Whether the wait being asked for is the one that this run leaves out."""
        return sys._getframe(2).f_code.co_name == self.without

    def pinned(self, nbytes):
        self.pinned_bytes += nbytes
        return torch.full((nbytes,), 255, dtype=torch.uint8)

    def on_device(self, layout):
        memory = torch.full((layout.nbytes,), 255, dtype=torch.uint8).untyped_storage()
        tensor = layout.on(memory)
        self.other_kernel(layout.on(memory))
        weakref.finalize(tensor, self.other_kernel, layout.on(memory)).atexit = False
        return tensor

    def other_kernel(self, memory):
        """Queue work for the previous or next owner of `memory`, which expects to have it alone."""
        self.main.queue.append(lambda: memory.fill_(-1))
        self.main.queue.append(lambda: expect(memory, -1))

    def side_waits_for_compute(self):
        if not self.ignores():
            self.side.queue.append(Event(self.main).synchronize)

    def copy(self, target, source):
        target, source = address(target), address(source)
        self.side.queue.append(lambda: target.copy_(source))
        event = Event(self.side)
        self.run(self.random.randrange(3))
        return event

    def compute(self):
        return self.main

    def run(self, steps=10**6):
        while steps and (busy := [stream for stream in (self.main, self.side) if stream.queue]):
            self.random.choice(busy).advance()
            steps -= 1


class Corrupted(Exception):
    pass


def expect(tensor, value):
    if not (tensor == value).all():
        raise Corrupted


def address(tensor):
    """Refer to the memory, as a queued kernel does, without keeping the tensor alive."""
    return torch.empty(0, dtype=tensor.dtype).set_(tensor)


def simulate(streams, steps=3):
    channel, layout = Channel(streams), Layout(torch.float32, (3, 5), (1, 3))
    for step in range(steps):
        parcels = []
        for value in range(10 * step, 10 * step + 6):
            tensor = streams.on_device(layout)
            streams.main.queue.append(lambda at=address(tensor), v=value: at.fill_(v))  # noqa: B008
            parcels.append((value, channel.send(tensor)))
            del tensor
            channel.wait(2 * layout.nbytes)
            assert channel.outgoing_bytes <= 2 * layout.nbytes
        channel.wait(0)
        while parcels:
            value, parcel = parcels.pop()
            if parcels:
                parcels[-1][1].prefetch()
            if value % 3:  # the others were prefetched for a node that never runs
                tensor = parcel.receive()
                assert tensor.stride() == layout.stride
                streams.main.queue.append(lambda at=address(tensor), v=value: expect(at, v))  # noqa: B008
                del tensor
            del parcel
            streams.run(streams.random.randrange(12))
    streams.run()


def test_any_order_of_completion_gives_the_right_data():
    for seed in SEEDS:
        streams = FakeStreams(seed)
        simulate(streams)
        assert streams.pinned_bytes == 6 * 64  # later steps reuse the first one's buffers


@pytest.mark.parametrize("wait", ["send", "wait", "prefetch", "receive", "__del__"])
def test_the_simulation_notices_each_missing_wait(wait):
    with pytest.raises(Corrupted):
        for seed in SEEDS:
            simulate(FakeStreams(seed, without=wait))


class EagerCompute(FakeStreams):
    """For real models: CPU kernels run at once, and copies only when something waits for them."""

    def __init__(self, device):
        super().__init__(0)
        self.main.wait_event = Event.synchronize

    def on_device(self, layout):
        return layout.on(torch.zeros(layout.nbytes, dtype=torch.uint8).untyped_storage())

    def run(self, steps=0):
        pass


def gradients(case, tape=None):
    torch.manual_seed(1)
    with tape or torch.enable_grad():
        loss = case.per_example().sum()
    return torch.autograd.grad(loss, list(case.model.parameters()))


@pytest.mark.parametrize("name", ["transformer", "conv_batchnorm", "lstm"])
@pytest.mark.parametrize("spills", [False, True])
def test_a_tape_on_the_simulated_device(name, spills, monkeypatch):
    monkeypatch.setattr(offload, "Streams", EagerCompute)
    monkeypatch.setattr(Offload, "_accepts", lambda self, device: True)
    case = ZOO[name](torch.device("cpu"))
    tape = Tape(budget=256, spill="cpu") if spills else Tape(Rule(Offload("cpu")))
    for _ in range(2):
        torch.testing.assert_close(gradients(case, tape), gradients(case), rtol=0, atol=0)
    assert "Offload" in tape.report().by("action")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("spills", [False, True])
def test_large_transfers_on_a_gpu(spills):
    x = torch.randn(2**22, device="cuda", requires_grad=True)

    def step(block):
        torch.cuda.reset_peak_memory_stats()
        with block:
            y = x
            for _ in range(128):
                y = (y + x).sin()
        return torch.autograd.grad(y.sum(), x)[0], torch.cuda.max_memory_allocated()

    expected, plain = step(torch.enable_grad())
    tape = Tape(budget="256MiB", spill="cpu") if spills else Tape(Rule(Offload("cpu")))
    for _ in range(3):
        found, peak = step(tape)
        assert torch.equal(found, expected)
        assert peak < plain / 2

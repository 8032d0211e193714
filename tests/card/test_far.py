"""Far memory on a card: a model that does not fit trains to the bits of one that does."""

import gc
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import retape
from retape import RetapeError, RetapeWarning, Tape
from retape.saved.memory import far
from retape.saved.policies.pinned import Arena
from tests import card
from tests.saved.oracle import assert_identical, same
from tests.saved.training import MIB, OPTIMIZERS, everything, far_bytes, network, traffic, train


def on_host(tensors):
    return [tensor.cpu() for tensor in tensors]


def outcome(model, make, tape, scaled=False, steps=2):
    optimizer = make(model.parameters())
    scaler = torch.amp.GradScaler(model[0].weight.device.type, enabled=scaled)
    norms = train(model, optimizer, tape, steps, scaler=scaler)
    return on_host([*norms, *everything(model, optimizer)])


def in_use():
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    return torch.accelerator.memory_allocated()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_peak_below_the_weights_holds_for_any_optimizer(name, device):
    expected = outcome(network().to(device), OPTIMIZERS[name], None)
    limit, model = in_use() + 3 * MIB, network().to(device)
    with Tape(peak=limit, model=model) as tape:
        torch.accelerator.reset_peak_memory_stats()
    assert_identical(outcome(model, OPTIMIZERS[name], tape), expected)
    assert torch.accelerator.max_memory_allocated() <= limit


@pytest.mark.parametrize("scaled", [False, True], ids=["float32", "autocast and a scaler"])
def test_a_model_larger_than_the_card(scaled, device, simulated):
    make = OPTIMIZERS["AdamW, fused"]
    expected = outcome(network(48).to(device), make, None, scaled)
    in_use()
    card.set_capacity(torch.cuda.memory_reserved() + 8 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        network(48).to(device)
    in_use()
    model = retape.place(network(48), device)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    assert [weight.data_ptr() for weight in model.to(device).parameters()] == addresses
    assert_identical(outcome(model, make, Tape(peak="auto", model=model), scaled), expected)


def test_steady_steps_prefetch_and_frozen_weights_are_not_written_back(device):
    limit, model = in_use() + 2 * MIB, network().to(device)
    for layer in model[::3]:
        layer.weight.requires_grad_(False)
    optimizer = torch.optim.AdamW([layer.bias for layer in model[::3]])
    tape = Tape(peak=limit, model=model)
    train(model, optimizer, tape, steps=3, rows=8)
    before = traffic(model[0].weight.device)
    train(model, optimizer, tape, steps=1, rows=8)
    after = traffic(model[0].weight.device)
    out, back, prefetched = (b - a for a, b in zip(before, after, strict=True))
    assert out == 0 and 0 < back <= 2 * 2 * 4 * MIB and prefetched >= 0.9 * back


@pytest.mark.parametrize("when", ["far", "near, with a clean copy", "on its way"])
def test_a_write_that_the_tape_cannot_see_is_not_lost(when, device):
    limit, model, x = in_use() + 2 * MIB, network().to(device), torch.ones(256, device=device)
    tape = Tape(peak=limit, model=model)
    place = {"far": 45, "near, with a clean copy": 21, "on its way": 24}[when]

    def write(*_):
        with torch._C._SetExcludeDispatchKeyGuard(retape._torch.modes.WATCH_KEY, True):
            model[place].weight.data.fill_(0.25)

    for step in range(4):
        if step == 2:
            hook = model[22].register_forward_hook(write)
        with tape, torch.no_grad():
            model(x)
        if step == 2:
            hook.remove()
    assert model[place].weight.cpu().eq(0.25).all()


@pytest.mark.parametrize(
    "export",
    [lambda x: torch.utils.dlpack.to_dlpack(x), lambda x: x.__cuda_array_interface__],
    ids=["DLPack", "array interface"],
)
def test_an_exported_address_stays_valid(export, device):
    limit, model = in_use() + 3 * MIB, network().to(device)
    tape = Tape(peak=limit, model=model)
    with tape:
        pass
    weights = [model[0].weight, model[45].weight]
    capsules = [export(weight.detach()) for weight in weights]
    addresses = [weight.data_ptr() for weight in weights]
    train(model, torch.optim.SGD(model.parameters(), 0.1), tape)
    assert [weight.data_ptr() for weight in weights] == addresses and capsules


@pytest.mark.parametrize("is_before_the_tape", [True, False])
def test_a_cuda_graph_keeps_every_address(is_before_the_tape, device, simulated, monkeypatch):
    class Graph:
        """The card cannot capture one."""

        def capture_end(self):
            pass

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(far, "_has_cuda_graph", False)
    limit, model = in_use() + 3 * MIB, network().to(device)
    optimizer, tape = torch.optim.SGD(model.parameters(), 0.1), Tape(peak=limit, model=model)
    graph = Graph() if is_before_the_tape else None
    far.keep_exported_addresses.__wrapped__()  # as the first tape of a process does
    if not is_before_the_tape:
        train(model, optimizer, tape)
        assert far_bytes(model.parameters())
        graph = Graph()
        graph.capture_end()
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with pytest.warns(RetapeWarning) as caught:
        train(model, optimizer, tape)
    assert any("CUDA graph" in str(warning.message) for warning in caught)
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


def test_far_weights_outlive_the_tape_and_can_be_saved_and_evaluated(device):
    make, x = OPTIMIZERS["AdamW, foreach"], torch.ones(256, device=device)
    outcome(reference := network().to(device), make, None)
    expected = on_host([reference.eval()(x), *reference.state_dict().values()])
    del reference
    limit, model = in_use() + 3 * MIB, network().to(device)
    outcome(model, make, Tape(peak=limit, model=model))
    gc.collect()
    assert far_bytes(model.parameters()) > MIB
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    found = [model.eval()(x), *torch.load(file, map_location="cpu").values()]
    assert_identical(on_host(found), expected)


def test_too_little_host_memory_is_said_and_loses_nothing(device, simulated, monkeypatch):
    make = OPTIMIZERS["AdamW, fused"]
    expected = outcome(network().to(device), make, None)
    monkeypatch.setattr(far, "_arena", lambda device: Arena(device, free_memory=int))
    limit, model = in_use() + 3 * MIB, network().to(device)
    with pytest.warns(RetapeWarning) as caught:
        assert_identical(outcome(model, make, Tape(peak=limit, model=model)), expected)
    assert sum("no room to pin" in str(warning.message) for warning in caught) == 1

    model, weights = network(48), on_host(network(48).parameters())
    card.set_capacity(torch.cuda.memory_reserved() + 4 * MIB)
    with pytest.raises(RetapeError, match="does not fit.*No weight is lost"):  # noqa: RUF043
        retape.place(model, device)
    assert_identical(on_host(model.parameters()), weights)


def test_place_keeps_tied_weights_and_layouts(device, simulated):
    model = nn.Sequential(nn.Conv2d(256, 256, 3), nn.Linear(999, 999), nn.Linear(999, 999))
    model[2].weight = model[1].weight
    model.to(memory_format=torch.channels_last)
    expected = [weight.detach().clone() for weight in model.parameters()]
    in_use()
    card.set_capacity(torch.cuda.memory_reserved() + 2 * MIB)
    retape.place(model, "cuda")
    assert model[2].weight is model[1].weight and far_bytes(model.parameters()) > 6 * 10**6
    assert [w.stride() for w in model.parameters()] == [w.stride() for w in expected]
    assert_identical(on_host(model.parameters()), expected)


def test_an_arena_reuses_and_joins_its_blocks(device):
    arena = Arena(device, lambda: 2**40)
    blocks = [arena.take(2**16) for _ in range(16)]
    first = blocks[0].data_ptr()
    assert [block.data_ptr() - first for block in blocks] == list(range(0, 2**20, 2**16))
    del blocks[1::2], blocks[:]
    assert arena.take(2**20).data_ptr() == first


def test_large_running_statistics_are_not_lost(device):
    def make():
        model = network(8)
        model.extend([nn.Linear(256, 4096), nn.BatchNorm1d(4096), nn.Linear(4096, 256)])
        return model.to(device)

    expected = outcome(make(), OPTIMIZERS["SGD, fused"], None)
    limit, model = in_use() + 20 * MIB, make()
    tape = Tape(peak=limit, model=model)
    assert_identical(outcome(model, OPTIMIZERS["SGD, fused"], tape), expected)
    assert tape.report().moves


def test_a_checkpoint_on_a_side_stream_between_steps_gets_the_weights(device):
    limit, model, side = in_use() + 3 * MIB, network().to(device), torch.Stream(device)
    optimizer, tape = torch.optim.AdamW(model.parameters()), Tape(peak=limit, model=model)
    snapshots = [torch.empty(weight.shape, pin_memory=True) for weight in model.parameters()]
    train(model, optimizer, tape)
    expected, x = on_host(model.parameters()), torch.ones(8, 256, device=device)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        for snapshot, weight in zip(snapshots, model.parameters(), strict=True):
            snapshot.copy_(weight.detach(), non_blocking=True)
    with tape:
        model(x).sum().backward()
    side.synchronize()
    assert_identical(snapshots, expected)


@pytest.mark.parametrize("limit", [{"peak": "auto"}, {"budget": "1GiB"}], ids=str)
def test_a_checkpoint_may_stop_its_recomputation_early(limit, device):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).to(device), torch.ones(8, device=device)

    def scenario(context):
        with context:
            loss = checkpoint(model, x, use_reentrant=False).sum()
        return torch.autograd.grad(loss, model[0].weight)

    with pytest.warns(RetapeWarning, match="little to manage"):
        same(scenario, Tape(model=model, **limit), replays=False)


def test_a_resume_inside_a_block_fits_on_a_small_card(device, simulated):
    optimizer = torch.optim.AdamW((model := network(32)).parameters())
    train(model, optimizer, steps=1)
    state = optimizer.state_dict()
    in_use()
    card.set_capacity(torch.cuda.memory_reserved() + 8 * MIB)
    placed = retape.place(network(32), device)
    resumed = torch.optim.AdamW(placed.parameters())
    with Tape(peak="auto", model=placed):
        resumed.load_state_dict(state)
    assert_identical(*(on_host(everything(nn.Identity(), o)) for o in (resumed, optimizer)))

"""The simulated card itself: against the CPU, and against the rules of CUDA's allocators."""

import copy
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import card
from tests.card import MiB
from tests.card.workloads import settle
from tests.support import ROOT
from tests.zoo import ZOO

pytestmark = pytest.mark.usefixtures("simulated")


def allocate(nbytes, device="cuda"):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


@pytest.fixture
def pool():
    """A stream has its own segments, so no earlier test's blocks are in the way."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield torch.cuda.memory_reserved()


# Kernels.


@pytest.mark.parametrize("name", ZOO)
def test_gradients_are_the_cpus(name):
    def gradients(device):
        torch.manual_seed(0)
        case = ZOO[name](torch.device(device))
        for module in case.model.modules():
            module.training = isinstance(module, nn.BatchNorm2d)  # the random numbers differ
        case.per_example().sum().backward()
        return [p.grad for p in case.model.parameters()], list(case.model.buffers())

    torch.testing.assert_close(gradients("cuda"), gradients("cpu"), check_device=False)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells_have_the_cpus_gradients(cell):
    def gradients(model, x):
        state = model(x, model(x))
        loss = sum(part.sin().sum() for part in state)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    model, x = cell(3, 5), torch.randn(4, 3)
    found = gradients(copy.deepcopy(model).cuda(), x.cuda())
    torch.testing.assert_close(found, gradients(model, x), check_device=False)


@pytest.mark.parametrize(
    ("backend", "dtype", "key_heads", "kernel"),
    [
        (SDPBackend.FLASH_ATTENTION, torch.float16, 2, "flash_attention"),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 4, "efficient_attention"),
        (SDPBackend.OVERRIDEABLE, torch.float32, 4, "fused_attention_overrideable"),
    ],
)
def test_fused_attention_is_the_formula(backend, dtype, key_heads, kernel):
    inputs = [torch.randn(2, heads, 7, 8) for heads in (4, key_heads, key_heads)]

    def results(*inputs):
        inputs = [x.requires_grad_() for x in inputs]
        out = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        return [x.float().cpu() for x in (out, *torch.autograd.grad(out.sin().sum(), inputs))]

    with sdpa_kernel(backend), card.counting() as counts:
        found = results(*(x.to("cuda", dtype) for x in inputs))
    tolerance = 1e-2 if dtype is torch.float16 else 1e-5
    torch.testing.assert_close(found, results(*inputs), rtol=0, atol=tolerance)
    assert counts.kernels[f"_scaled_dot_product_{kernel}_backward"] == 1


def test_attention_drops_the_same_weights_in_backward():
    q, k, v = (torch.randn(1, 2, 8, 8, device="cuda", requires_grad=True) for _ in range(3))
    out = F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    assert not torch.allclose(out, F.scaled_dot_product_attention(q, k, v))
    # The result is linear in the values.
    torch.testing.assert_close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum())


def test_a_kernel_may_resize_its_result():
    out = torch.empty(0, device="cuda")
    torch.arange(5.0, out=out)
    out.resize_(1000).untyped_storage().resize_(20)
    assert out[:5].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_it_has_cudas_autocast_and_a_thread_for_backward():
    x, threads = torch.ones(2, 2, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    with torch.autocast("cuda"):
        product = x @ x
        probabilities = product.softmax(0)
    probabilities.sum().backward()
    assert (product.dtype, probabilities.dtype) == (torch.float16, torch.float32)
    assert threads != [threading.get_ident()]


def test_each_device_has_its_own_generator():
    others = torch.get_rng_state(), torch.cuda.get_rng_state(1)
    state = torch.cuda.get_rng_state()
    ones = torch.ones(4000, device="cuda")
    first, second = F.dropout(ones, 0.25), F.dropout(ones, 0.25)
    assert not torch.equal(first, second) and abs(first.mean() - 1) < 0.05
    assert all(map(torch.equal, others, (torch.get_rng_state(), torch.cuda.get_rng_state(1))))
    torch.cuda.set_rng_state(state)
    private = torch.Generator("cuda").set_state(state)
    assert torch.equal(ones.normal_().clone(), ones.normal_(generator=private))


def test_kernels_and_waits_are_counted_by_name():
    x = torch.ones(4, device="cuda")
    with card.counting() as counts:
        x.view(2, 2).t().sin().sin().cpu()
        torch.accelerator.synchronize()
    assert counts.kernels == {"sin": 2, "copy to host": 1}
    assert counts.waits == {"copy to host": 1, "device": 1}
    assert counts.allocations == 2


# Device memory.


@pytest.mark.parametrize(
    ("nbytes", "block", "segment"),
    [
        (1, 512, 2 * MiB),
        (MiB, MiB, 2 * MiB),
        (MiB + 1, MiB + 512, 20 * MiB),
        (10 * MiB, 10 * MiB, 10 * MiB),
        (10 * MiB + 1, 10 * MiB + 512, 12 * MiB),
        (11 * MiB, 12 * MiB, 12 * MiB),  # a remainder of 1 MiB is not split off
    ],
)
def test_sizes_are_rounded_as_on_cuda(nbytes, block, segment, pool):
    allocated, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    tensor = allocate(nbytes)
    assert torch.accelerator.memory_allocated() - allocated == block
    assert torch.accelerator.memory_reserved() - pool == segment
    assert free - torch.accelerator.get_memory_info()[0] == segment
    del tensor
    assert torch.cuda.memory_reserved() == pool + segment
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == pool


def test_the_smallest_block_that_fits_is_taken(pool):
    addresses = [tensor.data_ptr() for tensor in [allocate(n * MiB) for n in (40, 24, 12)]]
    assert allocate(20 * MiB).data_ptr() == addresses[1]


def test_memory_fragments_and_merges_again(pool):
    card.set_capacity(pool + 60 * MiB)
    allocate(60 * MiB)
    left, middle, right = (allocate(20 * MiB) for _ in range(3))
    del left, right
    assert torch.cuda.memory_stats()["inactive_split_bytes.large_pool.current"] >= 40 * MiB
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        allocate(30 * MiB)
    del middle
    with card.counting() as counts:
        allocate(60 * MiB)
    assert counts.flushes == 0


def test_a_full_card_flushes_its_cache_and_retries(pool):
    card.set_capacity(pool + 50 * MiB)
    allocate(30 * MiB)
    torch.cuda.reset_accumulated_memory_stats()
    with card.counting() as counts:
        allocate(40 * MiB)
    stats = torch.cuda.memory_stats()
    assert (counts.flushes, stats["num_alloc_retries"], stats["num_ooms"]) == (1, 1, 0)
    assert torch.cuda.memory_reserved() == pool + 40 * MiB


@pytest.mark.parametrize("cause", ["another process", "a fraction"])
def test_less_than_the_whole_card_may_be_usable(cause, pool):
    if cause == "another process":
        card.set_taken_by_others(card.DEFAULT_CAPACITY - pool - 30 * MiB)
        assert torch.cuda.mem_get_info() == (30 * MiB, card.DEFAULT_CAPACITY)
    else:
        torch.cuda.set_per_process_memory_fraction((pool + 30 * MiB) / card.DEFAULT_CAPACITY)
    allocate(30 * MiB)
    allocate(32 * MiB, "cuda:1")
    with pytest.raises(torch.OutOfMemoryError):
        allocate(32 * MiB)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_chosen_allocation_fails_once(device):
    with card.failing_allocation(1, on_host=device == "cpu") as failure:
        allocate(8, device)
        with pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory"):
            allocate(8, device)
        allocate(8, device)
    with card.failing_allocation(1, on_host=device == "cpu") as unreached:
        allocate(8, device)
    assert failure.happened and not unreached.happened


# Streams and pinned memory.


def hand_over(waits=True, records=True):
    """Read a tensor on a side stream, and then let its own stream have its memory again."""
    side, x = torch.cuda.Stream(), torch.ones(MiB, device="cuda")
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sin()
    if records:
        x.record_stream(side)
    del x
    torch.zeros(MiB, device="cuda")


def test_a_correct_hand_over_has_no_race():
    hand_over()
    assert not card.take_races()


def test_a_missing_wait_is_a_race():
    hand_over(waits=False)
    (race,) = card.take_races()
    assert race.startswith("sin reads") and "while fill_ writes" in race


def test_a_missing_record_stream_is_a_race():
    hand_over(records=False)
    (race,) = card.take_races()
    assert "writes" in race.partition("while")[0] and "while sin reads" in race


def test_a_recorded_block_comes_back_once_its_stream_has_finished(pool):
    side, x = torch.cuda.Stream(), allocate(12 * MiB)
    address = x.data_ptr()
    with torch.cuda.stream(side):
        x.zero_()
    x.record_stream(side)
    del x
    other = allocate(12 * MiB)
    side.synchronize()
    assert other.data_ptr() != address == allocate(12 * MiB).data_ptr()


def test_streams_may_write_to_different_parts_of_a_storage():
    x = allocate(8)
    x[:4].zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        x[4:].zero_()
        assert not card.take_races()
        x[3:].zero_()
        assert card.take_races()


def test_a_copy_between_devices_waits_for_both():
    target = torch.zeros(4, device="cuda:1")
    target.copy_(torch.ones(4, device="cuda:0"), non_blocking=True)
    assert (target + 1).tolist() == [2] * 4 and not card.take_races()


def test_a_download_arrives_only_when_the_host_waits():
    host = torch.zeros(4, pin_memory=True).copy_(torch.ones(4, device="cuda"), non_blocking=True)
    event = torch.cuda.Event()
    event.record()
    assert not event.query() and host.tolist() == [0] * 4
    while not event.query():
        pass
    assert host.tolist() == [1] * 4


def test_an_upload_reads_pinned_memory_late_and_pageable_memory_at_once():
    hosts = torch.zeros(4, pin_memory=True), torch.zeros(4)
    copies = [host.cuda(non_blocking=True) for host in reversed(hosts)]
    for host in hosts:
        host.fill_(1)
    assert [copy.sum().item() for copy in copies] == [0, 4]


def test_pinned_memory_is_rounded_cached_and_kept_while_a_copy_needs_it():
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    before = card.pinned_bytes()
    torch.empty(3 * MiB, dtype=torch.uint8, pin_memory=True).cuda(non_blocking=True)
    for _ in range(2):
        torch.empty(3 * MiB, dtype=torch.uint8, pin_memory=True)
    assert card.pinned_bytes() - before == 8 * MiB


def test_the_device_can_address_host_memory_only_while_it_is_pinned():
    host, runtime = torch.zeros(4), torch.cuda.cudart()
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device("cuda:0"), host.nbytes
    )
    far = torch.empty(0, device="cuda").set_(storage)
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert host.is_pinned() and far.add_(1).sum().item() == host.sum().item() == 4
    torch.cuda.check_error(runtime.cudaHostUnregister(host.data_ptr()))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        far.sum()


def test_a_race_fails_the_suite(tmp_path):
    (tmp_path / "test_planted.py").write_text(
        "from tests.card.test_simulation import hand_over\n"
        "def test_correct(): hand_over()\n"
        "def test_missing_wait(): hand_over(waits=False)\n"
        "def test_missing_record_stream(): hand_over(records=False)\n"
        "DEVICE = 'cuda'\n"
    )
    command = [sys.executable, "-m", "tests.card", "-q", "--rootdir", tmp_path, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "2 failed, 1 passed" in result.stdout and "A race on the simulated" in result.stdout
    assert result.returncode == 1


# Dry mode.


def test_a_dry_step_has_the_kernels_and_allocations_of_a_real_one():
    def step(dry):
        settle()
        card.set_dry(dry)
        model = nn.TransformerEncoderLayer(64, 2, 512, batch_first=True, device="cuda")
        x = torch.randn(8, 128, 64, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with card.counting() as counts:
            model(x).sum().backward()
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        return counts.kernels, counts.waits, counts.allocations, peak

    assert step(dry=True) == step(dry=True) == step(dry=False)


def test_a_dry_run_takes_real_sizes_and_computes_small_integers():
    card.set_dry()
    card.set_capacity(80 * card.GiB)
    x = torch.ones(2**17, 2**17, dtype=torch.bfloat16, device="cuda")
    product = x @ x
    assert torch.cuda.memory_allocated() >= 64 * card.GiB and product.sum().item() == 0
    assert torch.arange(5, device="cuda").cumsum(0).tolist() == [0, 1, 3, 6, 10]
    with pytest.raises(torch.OutOfMemoryError):
        x + product

"""What a tape adds to a step on a card: kernels, and waits of the host."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from retape import Recompute, RetapeError, Rule, Tape
from tests import card
from tests.card.workloads import Workload, batch, llama, mlp
from tests.saved.oracle import assert_identical

pytestmark = pytest.mark.usefixtures("simulated")


@pytest.fixture
def two_ranks():
    """This process is the first. The collectives of torch's fake backend do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


def data_parallel(model):
    """DDP needs a result from each collective, which the fake backend does not give."""

    def reduce(_, bucket):
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    wrapped.register_comm_hook(None, reduce)
    return wrapped


def traffic(workload, tape=None):
    workload.rewind()
    with card.counting() as counts:
        workload.run(tape)
    return counts


@pytest.mark.parametrize("limit", [{"peak": "auto"}, {"peak": "2GiB"}, {"budget": "1GiB"}], ids=str)
@pytest.mark.parametrize("make", [mlp, lambda: llama(vocabulary=4096)], ids=["mlp", "llama"])
def test_with_ample_memory_a_step_has_plain_kernels_and_waits(make, limit):
    workload = make()
    plain, tape = traffic(workload), Tape(**limit, model=workload.model)
    for _ in range(2):
        taped = traffic(workload, tape)
        assert (taped.kernels, taped.waits) == (plain.kernels, plain.waits)


@pytest.mark.parametrize("limit", ["peak", "budget"])
@pytest.mark.parametrize("ranks", ["one rank", "two ranks", "DDP"])
def test_a_limit_adds_at_most_five_waits(ranks, limit, request):
    workload = llama()
    if ranks != "one rank":
        request.getfixturevalue("two_ranks")
    if ranks == "DDP":
        wrapped = data_parallel(workload.model)
        tokens = torch.randint(256, (8, 64)).cuda()
        workload = Workload(wrapped, lambda: wrapped(input_ids=tokens, labels=tokens).loss)
        workload.step()  # after which it lays out its buckets again
    expected, plain = workload.step(), traffic(workload)
    size = workload.limit(0.6) if limit == "peak" else "4MiB"
    tape = Tape(**{limit: size}, model=workload.model)
    for _ in range(2):
        assert traffic(workload, tape).waits.total() <= plain.waits.total() + 5
        assert_identical(workload.state(), expected)
    assert tape.report().held_bytes < tape.report().saved_bytes


def test_no_rank_steps_on_a_gradient_whose_check_failed(two_ranks):
    model, x = data_parallel(nn.Linear(64, 64).cuda()), batch()
    before, optimizer = model.module.weight.clone(), torch.optim.SGD(model.parameters(), lr=1)
    with Tape(Rule(Recompute())):
        loss = model(x + 1).sin().sum()
    x.data.add_(1)
    with pytest.raises(RetapeError, match="checksum"):
        loss.backward()
        optimizer.step()
    assert torch.equal(model.module.weight, before)


def test_a_dropped_tensor_costs_its_replay_and_six_kernels():
    workload = mlp()
    plain, tape = traffic(workload), Tape(budget="2MiB", model=workload.model)
    taped, report = traffic(workload, tape), tape.report()
    extra = taped.kernels.total() - plain.kernels.total() - report.replayed_ops
    # Two for each checksum, when it goes and when it is back, and two to compare them.
    assert report.replayed_ops and extra <= 6 * sum(row.count for row in report.rows) + 3

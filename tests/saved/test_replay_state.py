"""Replay under changing ambient state, of odd tensors, and beside other parts of torch."""

import threading
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import retape
from retape import RetapeError, Tape
from tests.saved.oracle import assert_identical, evict_all, same


def gradient_of(forward, device, shape=(32, 32)):
    def scenario(context):
        w = torch.randn(shape, device=device, requires_grad=True)
        with context:
            loss = (forward(w + 1) + 1).sin().sin().sum()
        return torch.autograd.grad(loss.real, w), loss, torch.rand(1, device=device)

    return scenario


@pytest.fixture(params=["everything", "budget"])
def tape(request):
    """The budget is below the size of one 32 x 32 tensor."""
    return evict_all() if request.param == "everything" else Tape(budget=3000)


FORWARDS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout2d": lambda x: F.dropout2d(x.view(4, 4, 8, 8), 0.3),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "boolean index": lambda x: x[x > 1].cos(),
    "nonzero": lambda x: x[(x[0] > 1).nonzero()[:, 0]].cos(),
    "complex": lambda x: torch.complex(x, x.cos()).exp(),
    "conj view": lambda x: torch.complex(x, x * 2).conj() @ torch.complex(x, x / 2).mH / 99,
    "neg view": lambda x: torch.complex(x, x * 2).conj().imag * x,
    "channels last": lambda x: F.max_pool2d(
        x.view(4, 4, 8, 8).contiguous(memory_format=torch.channels_last).relu(), 2
    ),
    "expanded": lambda x: x[0].expand(32, 32) * x,
    "empty": lambda x: x[:0].clone().sin().sum() + x,
    "0-d": lambda x: x.sum().sin() * x,
    "view as another type": lambda x: x * (x > 1).view(torch.int32).float().repeat(1, 4),
}
RANDOM = {
    "randn_like": lambda x: x * torch.randn_like(x),
    "randint": lambda x: x * torch.randint(5, x.shape, device=x.device),
    "normal_": lambda x: x * torch.empty_like(x).normal_(),
    "gumbel": lambda x: F.gumbel_softmax(x),
    "multinomial": lambda x: x[torch.multinomial(x[0].abs(), 8)],
}


@pytest.mark.parametrize("name", [*FORWARDS, *RANDOM])
def test_everything_evicted(name, device):
    same(gradient_of({**FORWARDS, **RANDOM}[name], device))


@pytest.mark.parametrize("name", sorted(set(FORWARDS) - {"boolean index"}))
def test_a_budget_below_one_tensor(name, device):
    same(gradient_of(FORWARDS[name], device), Tape(budget=3000))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 3, 1)[1:, ::2],
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:1].expand(5, -1, -1, -1),
        lambda x: x[:0],
        lambda x: x[1, 1, 1, 1],
        lambda x: x.conj(),
        lambda x: x.conj().imag,
        lambda x: torch.view_as_real(x),
    ],
)
def test_a_replayed_tensor_has_its_layout(view, device):
    def saved(context):
        torch.manual_seed(0)
        w = torch.randn(2, 3, 4, 5, dtype=torch.complex64, device=device, requires_grad=True)
        with context:
            node = view(w + 1).sin().grad_fn
        x = node._saved_self
        return x, (x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg())

    tape = evict_all()
    found, expected = saved(tape), saved(nullcontext())
    assert found[1] == expected[1] and torch.equal(found[0], expected[0])
    assert tape.report().replayed_ops


@pytest.mark.parametrize("arrangement", ["contiguous", "channels last", "strided"])
@pytest.mark.parametrize(
    "shape", [(37, 19), (5, 19, 23), (5, 19, 7, 3), (37, 19, 1, 1), (5, 1, 7, 3), (3, 19, 2, 3, 5)]
)
def test_batch_norm_is_replayed_from_its_statistics(shape, arrangement, device):
    def scenario(context):
        x = torch.randn(shape, device=device) * 3 + 1
        if arrangement == "channels last":
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        elif arrangement == "strided":
            x = x.repeat_interleave(2, -1)[..., ::2]
        leaves = [nn.Parameter(torch.randn(shape[1], device=device)) for _ in "wb"]
        with context:
            node = F.batch_norm(x, None, None, *leaves, training=True).sin().grad_fn
        return node._saved_self

    same(scenario)


def test_an_explicit_generator_ends_where_it_would_have(device):
    def scenario(context):
        generator = torch.Generator(device).manual_seed(3)
        w = torch.randn(64, device=device, requires_grad=True)
        with context:
            loss = (w * torch.randn(64, generator=generator, device=device)).sin().sum()
        torch.rand(5, generator=generator, device=device)
        return torch.autograd.grad(loss, w), generator.get_state(), torch.get_rng_state()

    same(scenario)


def test_another_thread_that_draws_numbers(device):
    done = threading.Event()

    def draw():
        while not done.wait(1e-4):
            torch.rand(1, device=device)

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(20):
            w = torch.ones(256, device=device, requires_grad=True)
            with evict_all():
                y = F.dropout(w * torch.rand_like(w), 0.5)
            assert_identical(torch.autograd.grad(y.sum(), w), y.detach())
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(("forward", "backward"), [(True, False), (False, True), (True, True)])
def test_autocast(tape, forward, backward, device):
    def scenario(context):
        net = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32))
        net, x = net.to(device), torch.randn(64, 32, device=device)
        with context, torch.autocast(device.type, torch.bfloat16, enabled=forward):
            loss = net(x).float().sin().sum()
        with torch.autocast(device.type, torch.bfloat16, enabled=backward):
            return torch.autograd.grad(loss, list(net.parameters()))

    same(scenario, tape)


@pytest.mark.parametrize("cast", [False, True], ids=["no rule", "own rule"])
def test_a_custom_operator_is_replayed_under_its_autocast(cast, device):
    calls = []

    @torch.library.custom_op(f"retape_test::square_{cast}", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x @ x

    square.register_autograd(lambda ctx, grad: grad.float())
    if cast:
        square.register_autocast(device.type, torch.float32)

    def forward(x):
        with torch.autocast(device.type, torch.bfloat16):
            return square(x).sin()

    same(gradient_of(forward, device))
    assert len(calls) == 3


def test_the_default_dtype_of_the_forward_pass_is_used(device):
    def forward(x):
        torch.set_default_dtype(torch.float64)
        try:
            return x * (torch.arange(32, device=device) / 7)
        finally:
            torch.set_default_dtype(torch.float32)

    same(gradient_of(forward, device))
    assert torch.get_default_dtype() is torch.float32


def _nested(layout):
    def forward(x):
        nested = torch.nested.as_nested_tensor([x[:3], x[3:]], layout=layout)
        return torch.cat((nested * nested).unbind())

    return forward


@pytest.mark.filterwarnings("ignore:.*(prototype|beta).*")
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: torch.sparse.mm(x.relu().to_sparse(), x),
        lambda x: x.detach().relu().to_sparse_csr() @ x,
        _nested(torch.strided),
        _nested(torch.jagged),
    ],
    ids=["coo", "csr", "nested", "jagged"],
)
def test_special_tensors_pass_through(forward, device):
    same(gradient_of(forward, device))


def test_a_wrapper_subclass_passes_through(device):
    def scenario(context):
        pair = TwoTensor(*(torch.randn(8, device=device) for _ in "ab")).requires_grad_()
        w = torch.randn(8, device=device, requires_grad=True)
        with context:
            first, second = (pair + 1).sin().sin().sum(), (w + 1).sin().sum()
        (grad,) = torch.autograd.grad(first, pair)
        return grad.a, grad.b, torch.autograd.grad(second, w)

    same(scenario)


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_dtensor_passes_through(group):
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

    mesh = init_device_mesh("cpu", (1,))

    def forward(x):
        sharded = DTensor.from_local(x, mesh, [Shard(0)]).sin()
        return (sharded @ sharded.redistribute(mesh, [Replicate()])).full_tensor()

    same(gradient_of(forward, "cpu"))


@pytest.mark.parametrize("functional", [False, True])
def test_a_collective_is_never_issued_again(group, functional):
    from torch.distributed import _functional_collectives as collectives

    def forward(x):
        total = x.detach() * 2
        if functional:
            return x * collectives.all_reduce(total, "sum", group).wait()
        dist.all_reduce(total)
        return x * total

    with torch.profiler.profile() as profile:
        tape = same(gradient_of(forward, "cpu"))
    assert sum(event.name == "gloo:all_reduce" for event in profile.events()) == 2
    assert any(row.reason == "cannot be recomputed" for row in tape.report().rows)


def _retained(losses, leaves):
    return [torch.autograd.grad(losses[0], leaves, retain_graph=keep) for keep in (True, False)]


def _second_order(losses, leaves):
    grads = torch.autograd.grad(losses[0], leaves, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)


def _batched(losses, leaves):
    seeds = torch.arange(3.0, device=losses[0].device)
    return torch.autograd.grad(losses[0], leaves, seeds, is_grads_batched=True)


BACKWARDS = {
    "retain_graph": _retained,
    "create_graph": _second_order,
    "batched": _batched,
    "some inputs": lambda losses, leaves: torch.autograd.grad(losses[0], leaves[-1]),
    "in order": lambda losses, leaves: [torch.autograd.grad(x, leaves) for x in losses],
    "reversed": lambda losses, leaves: [torch.autograd.grad(x, leaves) for x in losses[::-1]],
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", BACKWARDS)
def test_ways_to_run_backward(tape, name, inside, device):
    def scenario(context):
        net = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.Tanh()).to(device)
        batches = torch.randn(2, 32, 32, device=device)
        with context:
            first = net(batches[0]).sin().sum()
        with context:
            losses = first, net(batches[1]).sin().sum()
            if inside:
                return BACKWARDS[name](losses, list(net.parameters()))
        return BACKWARDS[name](losses, list(net.parameters()))

    same(scenario, tape)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(reentrant, inside, device):
    def scenario(context):
        w = torch.randn(32, 32, device=device, requires_grad=True)
        with context:
            x = (w + 1).sin()
            for _ in range(2):
                x = checkpoint(lambda x: F.dropout(x @ w).tanh(), x, use_reentrant=reentrant)
            loss = (x + 1).sin().sum()
            if inside:
                loss.backward()
        if not inside:
            loss.backward()
        return w.grad, torch.rand(1, device=device)

    tape = same(scenario)
    assert reentrant or any("checkpoint" in name for name in tape.report().unmanaged)


def test_a_compiled_module_stays_compiled(device):
    from torch._dynamo.backends.common import aot_autograd

    compilations, runs = [], []

    def compiler(graph, inputs):
        compilations.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    net = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)).to(device)
    backend = aot_autograd(fw_compiler=compiler, bw_compiler=lambda graph, inputs: graph)
    scenario, tape = gradient_of(torch.compile(net, backend=backend), device), evict_all()
    results = []
    for context in (tape, nullcontext(), tape, nullcontext()):
        torch.manual_seed(0)
        results.append(scenario(context))
    assert_identical(results[:3], results[1:])
    # Guards see the recorder's dispatch key, so taped and plain calls compile once each.
    assert (len(compilations), len(runs)) == (2, 4 + 2)  # two are replays
    assert tape.report().replayed_ops


def test_vmap_inference_mode_and_forward_mode_inside_a_block(device):
    def forward(x):
        with torch.inference_mode():
            constant = F.layer_norm(x, (32,)).relu_()
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
            tangent = torch.autograd.forward_ad.unpack_dual(dual.sin()).tangent
        return (torch.vmap(lambda row: row.sin() * row)(x) + constant).sin() * tangent

    same(gradient_of(forward, device))


def test_tapes_do_not_nest():
    outer = Tape()
    with outer, retape.saved_tensors_hooks(lambda x, info: x, lambda x: x):
        for inner in (outer, Tape()):
            with pytest.raises(RetapeError, match="do not nest"), inner:
                pass


def test_two_threads_with_a_tape_each(device):
    from concurrent.futures import ThreadPoolExecutor

    def work(context):
        w = torch.linspace(0, 1, 256, device=device, requires_grad=True)
        for _ in range(5):
            with context:
                x = w
                for _ in range(20):
                    x = (x * w).sin()
            x.sum().backward()
        return w.grad

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(work, [evict_all(), Tape(budget=4096)]))
    assert_identical(found, [work(nullcontext())] * 2)

"""Under a limit, a user's Python runs once, and meets the objects and numbers that it would."""

import random
import threading

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import retape
from retape import Offload, Recompute, RetapeError, Rule, Tape
from retape._torch import native_engine
from tests.saved.oracle import same
from tests.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore:.*repeatable")


def tight(model):
    return Tape(peak="1MiB", model=model)


def counts(module):
    module.calls += 1
    return module.calls


def seeds(module):
    return random.random()


def rebinds(module):
    module.average = module.average * 0.9 + 1
    return module.average.item()


@pytest.mark.parametrize("effect", [counts, seeds, rebinds])
def test_a_side_effect_in_a_function_happens_once(effect):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            ctx.scale = effect(module) / 100 + 1
            return x * ctx.scale

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.scale, None

    model = nn.Linear(64, 64)

    def scenario(context):
        random.seed(0)
        model.calls, model.average, x = 0, torch.zeros(()), torch.randn(512, 64)
        with context:
            for _ in range(12):
                x = Scaled.apply(model(x), model).sin()
        gradient = torch.autograd.grad(x.sum(), model.weight)
        return gradient, model.average, torch.tensor([model.calls, random.random()])

    assert same(scenario, tight(model), replays=False).report().memory_peak <= 2**20


@pytest.mark.parametrize("kind", ["average", "batch norm"])
def test_a_compiled_block_updates_its_buffers_once(kind):
    def update(net, x):
        h = net.inner(x)
        with torch.no_grad():
            net.average.lerp_(h.mean(0), net.rate)
        return x + F.gelu(h)

    def scenario(context):
        blocks = nn.Sequential(*(Net(update) for _ in range(8)))
        for block in blocks:
            norm = nn.BatchNorm1d(64) if kind == "batch norm" else nn.Identity()
            block.inner = nn.Sequential(nn.Linear(64, 64), norm)
            block.average, block.rate = nn.Buffer(torch.zeros(64)), nn.Buffer(torch.zeros(()))
            block.compile(backend="aot_eager")
        for rate in (0, 0, 0.1):  # at first the update changes nothing
            for block in blocks:
                block.rate.fill_(rate)
            x = torch.randn(512, 64, requires_grad=True)
            with context:
                loss = blocks(x).square().mean()
            loss.backward()
        return [*blocks.buffers(), *(weight.grad for weight in blocks.parameters())]

    torch.compiler.reset()
    same(scenario, Tape(budget="1MiB"))


@pytest.mark.parametrize("rule", [None, Recompute(), Offload("disk")], ids=repr)
@pytest.mark.parametrize("which", ["argument", "inner"])
def test_backward_gets_the_object_that_was_saved(which, rule):
    scales = {}

    class Looked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(saved := x if which == "argument" else x.cos())
            scales[saved] = 4.0
            return x * 4

        @staticmethod
        def backward(ctx, grad):
            return grad * scales.get(ctx.saved_tensors[0], 1.0)

    x = torch.ones(64, 64, requires_grad=True)
    with Tape(Rule(rule)) if rule else Tape():
        loss = Looked.apply(x * 1).sum()
    assert torch.autograd.grad(loss, x)[0].eq(4).all()


class Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, keys):
        ctx.save_for_backward(rows, keys, scores := (rows @ keys.T).tanh())
        return scores

    @staticmethod
    def backward(ctx, grad):
        rows, keys, scores = ctx.saved_tensors
        grad = grad * (1 - scores.square())
        return grad @ keys, grad.T @ rows


@pytest.fixture(params=["engine", "fallback"])
def either_back_end(request):
    if request.param == "fallback":
        request.getfixturevalue("without_engine")


def test_a_function_gets_the_saved_state_of_a_buffer(either_back_end):
    def scenario(context):
        w, keys, loss = torch.randn(16, 16, requires_grad=True), torch.zeros(64, 16), 0
        with context:
            for start in range(0, 64, 4):
                keys = keys if isinstance(context, Tape) else keys.clone()
                keys[start : start + 4] = rows = torch.randn(4, 16) @ w / 16
                loss = loss + Scores.apply(rows, retape.tag(keys, "keys")).logsumexp(-1).sum()
        return torch.autograd.grad(loss, w)

    same(scenario, Tape(Rule(retape.Undo(), tag="keys")), replays=False)


def test_a_saved_output_keeps_its_history(either_back_end):
    def scenario(context):
        w = torch.randn(8, 8, requires_grad=True)
        with context:
            scores = Scores.apply(w / 4, w / 2)
            (slope,) = torch.autograd.grad(scores.sum(), w, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + scores.sum(), w)

    same(scenario, Tape(), replays=False)


def test_a_progress_bar_is_no_reason_to_keep_random_results():
    block = torch.compile(lambda x: F.dropout(x.sin(), 0.1).tanh(), backend="aot_eager")

    def scenario(context):
        x = w = torch.randn(64, 64, requires_grad=True)
        with context:
            for _ in tqdm(range(12)):
                x = block(x + 1)
        return torch.autograd.grad(x.sum(), w)

    if sum(map(native_engine._may_draw, threading.enumerate())) > 1:
        pytest.skip("an earlier test has left a thread")
    same(scenario, Tape(budget=8 * 64 * 64 * 4))


def test_replays_leave_the_numbers_of_another_thread_alone():
    @retape.repeatable
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if in_backward:  # let the other thread draw at the worst moment
                wanted.release()
                done.acquire()
            return F.dropout(x.tanh(), 0.1)

        @staticmethod
        def backward(ctx, grad):
            return grad

    def draw():
        while wanted.acquire() and not finished:
            drawn.append(torch.rand((), dtype=torch.float64).item())
            done.release()

    wanted, done = threading.Semaphore(0), threading.Semaphore(0)
    drawn, finished, model = [], False, nn.Linear(64, 64)
    (thread := threading.Thread(target=draw)).start()
    try:
        for _ in range(3):
            x, in_backward = torch.randn(512, 64), False
            with (tape := tight(model)):
                for _ in range(12):
                    x = F.dropout(Noisy.apply(model(x)).sin(), 0.1)
            in_backward, state = True, torch.get_rng_state()
            x.sum().backward()
            assert torch.equal(state, torch.get_rng_state()) and not drawn
    finally:
        finished = True
        wanted.release()
        thread.join()
    assert tape.report().replayed_ops


@pytest.mark.parametrize(
    "make", [nn.LayerNorm, nn.BatchNorm1d, lambda width: nn.GroupNorm(4, width)], ids="LBG"
)
def test_dual_tensors_keep_their_bits(make):
    model = make(32)

    def scenario(context):
        x, v = torch.randn(2, 64, 32)
        with context, forward_ad.dual_level():
            primal, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, v)))
            loss = (primal * tangent).sum()
        return tangent, torch.autograd.grad(loss, model.weight)

    same(scenario, Tape(peak="auto", model=model), replays=False)


TRANSFORMS = {
    "jacrev": lambda f, x: torch.vmap(torch.func.jacrev(f))(x),
    "jacfwd": lambda f, x: torch.vmap(torch.func.jacfwd(f))(x),
    "hessian": lambda f, x: torch.vmap(torch.func.hessian(lambda z: f(z).sum()))(x),
    "grad": lambda f, x: torch.func.grad(lambda z: f(z).square().sum())(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[1](x)[0],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_works_inside_a_block(name):
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2))

    def flow(z):
        for _ in range(12):
            z = z + 0.05 * model(z)
        return z

    def scenario(context):
        with context:
            loss = TRANSFORMS[name](flow, torch.randn(128, 2)).square().mean().sin()
        return torch.autograd.grad(loss, model[0].weight)

    assert same(scenario, tight(model), replays=False).report().memory_peak <= 2**20


def test_the_patch_of_another_library_stays_and_is_called(monkeypatch):
    stock, calls = torch._C._nn.cross_entropy_loss, []

    def theirs(*args):
        calls.append(1)
        return stock(*args)

    monkeypatch.setattr(torch._C._nn, "cross_entropy_loss", theirs)
    with Tape():
        F.cross_entropy(torch.ones(2, 2), torch.zeros(2).long())
    assert torch._C._nn.cross_entropy_loss is theirs and calls == [1]


@pytest.mark.parametrize("change", ["labels", "logits"])
def test_a_change_through_data_after_a_sliced_loss_is_an_error(change):
    model, labels = nn.Linear(4, 2048), torch.randint(2048, (768,))
    with Tape(peak="8MiB", model=model):
        logits = model(torch.randn(768, 4))
        loss = F.cross_entropy(logits, labels)
    if change == "labels":
        labels.data.clamp_(max=5)
    else:
        logits.data = torch.empty(1)
    with pytest.raises(RetapeError, match="changed"):
        loss.backward()


def test_a_peak_beyond_any_memory_is_no_limit():
    model = nn.Linear(4, 4)

    def scenario(context):
        with context:
            loss = model(torch.randn(4, 4)).sin().sum()
        return torch.autograd.grad(loss, model.weight)

    assert not same(scenario, Tape(peak=2**64, model=model), replays=False).report().replayed_ops

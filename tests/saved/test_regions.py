"""Custom Functions, custom operators and compiled blocks as recipes, and other real stacks."""

import argparse
import itertools
import pkgutil
import threading
import warnings
import weakref
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch.utils.checkpoint import checkpoint

import retape
from benchmarks import fused, stack_models
from retape import BudgetError, Keep, RetapeError, RetapeWarning, Rule, Tape
from retape._torch import native_engine
from retape.cli.measure import Workload, peak_bytes
from retape.saved.memory.meters import lasting_bytes
from retape.saved.record.known import KNOWN
from tests.saved.oracle import SavedBytes, assert_identical, same
from tests.zoo import Net

CPU = torch.device("cpu")
UNIT = 64 * 64 * 4


def through(layer, depth=12):
    """A scenario that applies `layer(x, w)` many times."""

    def scenario(context):
        w = nn.Parameter(torch.randn(64, 64) / 8)
        with context:
            x = w + 1
            for _ in range(depth):
                x = layer(x, w)
            loss = x.float().sin().sum()
            del x
        return torch.autograd.grad(loss, w), torch.rand(1)

    return scenario


def function(forward, calls=None, overwrites=(), declared=True):
    """A Function with the gradient of `sin(x)`, whatever `forward(ctx, x)` returns."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if calls is not None:
                calls.append(1)
            ctx.save_for_backward(x.cos())
            return forward(ctx, x)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    return retape.repeatable(Custom, overwrites=overwrites) if declared else Custom


@retape.repeatable
class WithContext(torch.autograd.Function):
    @staticmethod
    def forward(x, scale=2.0):
        return (x * scale).sin(), x.cos()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return grad * ctx.saved_tensors[0], None


def _dirty(ctx, x):
    ctx.mark_dirty(x)
    return x.sin_()


def _autocast(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        return function(lambda ctx, x: (x @ x / 64).float()).apply(x)


@retape.repeatable
@retape.function
def cube(x, *, scale=0.5):
    return scale * x.tanh() ** 3


@cube.backward
def _(grad, x, scale):
    return {"x": grad * scale * 3 * x.tanh() ** 2 / x.cosh() ** 2}


@torch.library.custom_op("retape_test::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + torch.rand_like(x)


noisy.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
_sin = function(lambda ctx, x: x.sin())
_overwrites = function(lambda ctx, x: fused.overwrite(x, x.sin()), overwrites="x")
LAYERS = {
    "plain": lambda x, w: _sin.apply(x),
    "between operators": lambda x, w: _sin.apply(x @ w).tanh() + x,
    "dropout": lambda x, w: function(lambda ctx, x: F.dropout(x, 0.3)).apply(x),
    "setup_context": lambda x, w: WithContext.apply(x)[0],
    "in place": lambda x, w: function(_dirty).apply(x * 1),
    "through a pointer": lambda x, w: _overwrites.apply(x @ w),
    "over another's result": lambda x, w: _overwrites.apply(_sin.apply(x)),
    "written after": lambda x, w: _sin.apply(x).mul_(2).relu_(),
    "nested": lambda x, w: function(lambda ctx, x: _sin.apply(x) * 2).apply(x),
    "autocast": _autocast,
    "destructive backward": lambda x, w: (a := x @ w).mul(2).sin() + fused.Gate.apply(a, x * 2),
    "torch.func": lambda x, w: function(lambda c, x: torch.func.grad(torch.norm)(x)).apply(x),
    "retape.function": lambda x, w: cube(x) + x,
    "custom operator": lambda x, w: noisy(x),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_chain_of_regions_meets_a_budget(name, monkeypatch):
    # The test runner has threads of its own, which draw nothing.
    monkeypatch.setattr(native_engine, "_may_draw", lambda t: t is threading.current_thread())
    scenario = through(LAYERS[name])
    tape = same(scenario, Tape(budget=7 * UNIT))
    assert tape.report().saved_bytes >= 12 * UNIT and tape.report().held_bytes <= 7 * UNIT


@pytest.mark.parametrize("spill", [None, "disk"])
@pytest.mark.parametrize("share", [0.7, 0.3])
def test_a_loss_that_writes_its_gradient_over_the_logits(share, spill):
    def scenario(context):
        net = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
        x, target = torch.randn(64, 64), torch.randint(64, (64,))
        with context:
            loss = fused.Loss.apply(net(x), target)
        return torch.autograd.grad(loss * 2, list(net.parameters()))

    same(scenario, Tape(budget=int(share * 9 * UNIT), spill=spill), replays=False)


@pytest.mark.parametrize("limit", [{"budget": UNIT, "spill": "disk"}, {"rule": retape.Recompute()}])
def test_an_undeclared_forward_runs_once(limit):
    calls = []
    counted = function(lambda ctx, x: x.sin(), calls, declared=False)
    rules = [Rule(limit["rule"])] if "rule" in limit else []
    tape = Tape(*rules, **({} if rules else limit))
    through(lambda x, w: counted.apply(x).sin().sin())(tape)
    assert len(calls) == 12 and tape.report().replayed_ops


def test_a_budget_that_an_undeclared_function_breaks_gives_the_line_to_add():
    custom = function(lambda ctx, x: x.sin(), declared=False)
    scenario = through(lambda x, w: custom.apply(x))
    with pytest.raises(BudgetError, match=r"retape\.repeatable\(Custom\)"):
        scenario(Tape(budget=7 * UNIT))
    retape.repeatable(custom)
    same(scenario, Tape(budget=7 * UNIT))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((WithContext.apply,), "not its `apply`"),
        ((torch.sin,), "subclass of torch.autograd.Function"),
        ((WithContext, "y"), "no parameter 'y'.*x, scale"),
        ((cube, "x"), "must not overwrite"),
    ],
)
def test_a_wrong_declaration_is_refused(arguments, error):
    with pytest.raises(RetapeError, match=error):
        retape.repeatable(arguments[0], overwrites=arguments[1:])


def test_the_known_kernels_that_are_installed_have_the_parameters_listed():
    found = 0
    for name, overwrites in KNOWN.items():
        if name.startswith(("transformers.", "peft.", "bitsandbytes.")):
            with suppress(ImportError, AttributeError):
                retape.repeatable(pkgutil.resolve_name(name), overwrites=overwrites)
                found += 1
    assert found >= 3


_count, _generator = torch.zeros(1), torch.Generator()


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda ctx, x: (_count.add_(1), x.sin())[1], "writes to memory from outside"),
        (lambda ctx, x: x * torch.rand(1, generator=_generator), "draws from a generator"),
    ],
)
def test_a_function_with_a_side_effect_is_kept_and_named(forward, cause):
    calls = []
    custom, w = function(forward, calls), torch.randn(64, 64, requires_grad=True)
    model = nn.Sequential(*(Net(lambda net, x: (custom.apply(x) + x).sin()) for _ in range(6)))
    model = nn.Sequential(model)
    error = rf"from Custom, which {cause}.* in '\*\.\*'"
    with pytest.raises(BudgetError, match=error) as caught, Tape(budget=UNIT, model=model):
        loss = model(w).sum()
    assert "aten.add" not in str(caught.value)
    with Tape(budget=caught.value.minimum):
        loss = model(w).sum()
    loss.backward()
    assert len(calls) == 12


def test_a_function_that_does_not_repeat_is_an_error_that_names_it_and_the_rule():
    steps = itertools.count()
    drifting = function(lambda ctx, x: x.sin() + next(steps))
    scenario = through(lambda x, w: (drifting.apply(x) + 1).tanh())
    with pytest.raises(RetapeError, match=r'running Custom again.*Keep\(\), producer="Custom"'):
        scenario(Tape(budget=6 * UNIT))
    with pytest.raises(BudgetError, match="Custom, which is excluded by a rule"):
        scenario(Tape(Rule(Keep(), producer="Custom"), budget=6 * UNIT))


@pytest.mark.parametrize(
    "conditions", [{"producer": "retape_test.noisy"}, {"module": "0"}], ids=["operator", "module"]
)
def test_a_rule_excludes(conditions):
    model = nn.Sequential(Net(lambda net, x: noisy(x) + 1))
    with pytest.raises(BudgetError, match="noisy"):
        through(lambda x, w: model(x))(Tape(Rule(Keep(), **conditions), budget=UNIT, model=model))


def test_a_saved_parameter_keeps_its_attributes():
    @retape.repeatable
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return x * w * w.scale

        @staticmethod
        def backward(ctx, grad):
            (w,) = ctx.saved_tensors
            return grad * w * getattr(w, "scale", 1.0), None

    def layer(x, w):
        w.scale = 0.25
        return Scaled.apply(x, w).sin()

    same(through(layer), Tape(), replays=False)
    same(through(layer), Tape(budget=4 * UNIT))


def scaled_by(find_scale):
    """Return a Function of `x` and `w` whose backward finds its scale through the saved `w`."""

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return x * w * 0.25

        @staticmethod
        def backward(ctx, grad):
            (w,) = ctx.saved_tensors
            return grad * w * find_scale(w), None

    return Scaled.apply


class Quarter(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    scale = 0.25


@pytest.mark.parametrize("rules", [(), (Rule(Keep()),)], ids=["no rule", "a rule"])
@pytest.mark.parametrize("by", ["parameter", "leaf", "class", "base"])
def test_backward_can_tell_which_tensor_was_saved(by, rules):
    x, base = torch.ones(4, requires_grad=True), torch.ones(4)
    base.scale = 0.25
    w, find_scale = {
        "parameter": (nn.Parameter(torch.ones(4)), lambda saved: 0.25 if saved is w else 1),
        "leaf": (torch.ones(4, requires_grad=True), lambda saved: {w: 0.25}.get(saved, 1)),
        "class": (torch.ones(4).as_subclass(Quarter), lambda saved: getattr(saved, "scale", 1)),
        "base": (base[:], lambda saved: getattr(saved._base, "scale", 1)),
    }[by]
    with Tape(*rules):
        loss = scaled_by(find_scale)(x, w).exp().log().sum()
    assert torch.autograd.grad(loss, x)[0].tolist() == pytest.approx([0.25] * 4)


def test_a_saved_subclass_is_reported_as_unmanaged():
    x, w = torch.ones(4, requires_grad=True), torch.ones(4).as_subclass(Quarter)
    with Tape() as tape:
        scaled_by(lambda saved: saved.scale)(x, w)
    assert tape.report().unmanaged == {"saves of Scaled that have attributes": 1}


@pytest.mark.parametrize("leaf", [True, False])
def test_an_attribute_that_comes_after_the_save_reaches_backward(leaf):
    x, w = torch.ones(4, requires_grad=True), torch.ones(4)
    w = w if leaf else x * 1
    with Tape():
        loss = scaled_by(lambda saved: getattr(saved, "scale", 1))(x, w).sum()
    w.scale = 0.25
    assert torch.autograd.grad(loss, x)[0].tolist() == [0.25] * 4


def test_an_argument_that_leads_to_the_graph_makes_no_cycle(no_gc):
    class Notes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            return x * 2

    state = nn.Module()
    with Tape(budget="1GiB"):
        state.loss = Notes.apply(torch.ones(3, requires_grad=True), state).sin().sum()
    reference, state = weakref.ref(state), None
    assert reference() is None


def test_a_call_whose_argument_is_gone_is_kept_when_a_later_block_replays_regions():
    @retape.repeatable
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, options):
            return x * options.scale

        @staticmethod
        def backward(ctx, grad):
            return grad * 2, None

    def scenario(context):
        x = w = torch.randn(64, 64, requires_grad=True)
        for _ in range(5):
            with context:
                for _ in range(2):
                    x = _sin.apply(Scaled.apply(x, argparse.Namespace(scale=2)).sin())
        return torch.autograd.grad(x.sum(), w)

    same(scenario, Tape(budget=13 * UNIT))


def test_the_patches_last_only_as_long_as_a_block():
    def state():
        return vars(torch.autograd.Function.__mro__[1]).get(
            "apply"
        ), torch._C._nn.cross_entropy_loss

    before = state()
    with pytest.raises(ZeroDivisionError), Tape():
        assert state() != before
        function(lambda ctx, x: 1 / 0).apply(torch.ones(1, requires_grad=True))
    assert state() == before and torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def at_checkpointings_peak(stack):
    workload = Workload("", "", stack.model, stack.loss, CPU)
    workload.step()
    with stack.checkpointed():
        workload.step()
        target = peak_bytes(workload.step, CPU)
    plain = peak_bytes(workload.step, CPU)
    expected = [gradient.clone() for gradient in workload.gradients()]
    limit = sum(lasting_bytes(stack.model, CPU).values()) + target
    tape = Tape(peak=limit, model=stack.model, spill=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The peak of")
        found = [peak_bytes(lambda: workload.step(tape), CPU) for _ in range(2)]
    assert workload.has_gradients(expected)
    assert max(found) <= 1.05 * target
    assert target < 0.7 * plain


@pytest.mark.parametrize("name", sorted(set(stack_models.STACKS) - {"compiled"}))
def test_a_stack_goes_as_low_as_checkpointing(name):
    pytest.importorskip(
        {"qlora": "bitsandbytes", "unet": "diffusers", "dit": "diffusers"}.get(name, "torch")
    )
    at_checkpointings_peak(stack_models.STACKS[name](32, 8, 64))


def test_compiled_blocks_go_as_low_as_checkpointing():
    at_checkpointings_peak(stack_models.compiled(32, 8, 64, "aot_eager"))


def test_compiled_code_that_allocates_unseen_is_replayed():
    from torch._dynamo.backends.common import aot_autograd

    def like_inductor(graph, inputs):
        def run(*args):
            allocate = torch._C._dynamo.guards._empty_strided_cpu
            made = [x if any(x is a for a in args) else None for x in graph(*args)]
            return [
                torch.mul(x, 1, out=allocate((*x.shape,), x.stride(), x.dtype))
                if given is None
                else x
                for x, given in zip(graph(*args), made, strict=True)
            ]

        return make_boxed_func(run)

    block = torch.compile(lambda x: x.sin().tanh(), backend=aot_autograd(fw_compiler=like_inductor))
    same(through(lambda x, w: block(x)), Tape(budget=7 * UNIT))


def test_a_frozen_weight_that_is_expanded_without_gradients():
    codes = [torch.randint(16, (64, 64), dtype=torch.uint8) for _ in range(12)]

    def layer(x, w, order=itertools.cycle(codes)):  # noqa: B008
        with torch.no_grad():
            weight = next(order).float().sub_(8).div(32)
        return x[:4] @ weight

    assert same(through(layer), Tape(budget=2 * UNIT)).report().saved_bytes >= 12 * UNIT


def test_a_frozen_teacher_leaves_no_history_behind(no_gc):
    w, storages = torch.randn(64, requires_grad=True), []
    with Tape(budget="1MiB") as tape:
        with torch.no_grad():
            x = torch.ones(64)
            for _ in range(100):
                x = x.logcumsumexp(0).sin() + x
                storages.append(weakref.ref(x.untyped_storage()))
        loss = (w * x).sum()
    assert tape.held_bytes == x.nbytes and len(tape._backend.store) <= 2 and loss.requires_grad


def test_frozen_blocks_that_are_swapped_out_between_forward_and_backward(no_gc):
    def scenario(context):
        weights = [nn.Parameter(torch.randn(64, 64) / 8, requires_grad=False) for _ in range(4)]
        shelf, x, freed = [w.clone() for w in weights], torch.randn(64, 64, requires_grad=True), []
        with context:
            y = x
            for w, stored in zip(weights, shelf, strict=True):
                y = (y + w).sin().sin() * 2
                y.register_hook(lambda _, w=w, stored=stored: setattr(w, "data", stored.clone()))
                freed.append(weakref.ref(w.untyped_storage()))
                w.data = torch.empty(0)
            loss = y.sum()
            del y
        assert not any(storage() for storage in freed)
        return torch.autograd.grad(loss, x)

    same(scenario, Tape(budget=5 * UNIT))


def test_a_gradient_penalty_is_within_the_budget():
    net = nn.Sequential(*(m for _ in range(24) for m in (nn.Linear(16, 16), nn.Tanh())))
    x, unit = torch.randn(2048, 16, requires_grad=True), 2048 * 16 * 4

    def step(context):
        with context:
            (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
            loss = slope.square().sum()
        return torch.autograd.grad(loss, list(net.parameters()), materialize_grads=True)

    step(meter := SavedBytes())
    tape = same(step, Tape(budget=meter.peak // 4))
    assert tape.report().saved_bytes > 0.99 * meter.peak and not tape.report().unmanaged
    # The second backward pass holds one gradient for each layer, between its two halves.
    assert peak_bytes(lambda: step(tape), CPU) <= tape.budget + (24 + 6) * unit


def scan(layers=12, length=48):
    def scenario(context):
        w = nn.Parameter(torch.randn(16, 8))
        with context:
            x = w[:, 0].expand(2, length, 16)
            for _ in range(layers):
                decay, drive = (-x.sigmoid()[..., None] * w.exp()).exp(), x[..., None] * w
                state, outputs = torch.zeros(2, 16, 8), []
                for t in range(length):
                    state = decay[:, t] * state + drive[:, t]
                    outputs.append((state * w).sum(-1))
                x = x + torch.stack(outputs, 1).tanh()
            loss = x.sum()
        return torch.autograd.grad(loss, w)

    return scenario


def test_a_long_scan_replays_at_most_three_forward_passes():
    scan()(meter := SavedBytes())
    report = same(scan(), Tape(budget=int(meter.peak * 0.15))).report()
    assert report.replayed_ops <= 3 * report.forward_ops


def test_thrashing_is_one_warning_with_a_budget_that_avoids_it():
    scenario = through(lambda x, w: x.sin(), depth=300)
    tape = Tape(budget=2 * UNIT)
    with pytest.warns(RetapeWarning, match=r"replayed \d+ times the forward pass") as caught:
        scenario(tape)
    scenario(tape)
    report = same(scenario, Tape(budget=str(caught[0].message).split('"')[1])).report()
    assert report.replayed_ops <= 1.5 * report.forward_ops


def test_a_budget_error_advises_a_budget_that_does_not_thrash():
    scenario = through(lambda x, w: x.sin(), depth=300)
    with pytest.raises(BudgetError, match="bare minimum") as caught:
        scenario(Tape(Rule(Keep(), producer="aten.add"), budget=0))
    report = same(scenario, Tape(budget=caught.value.usable)).report()
    assert caught.value.minimum == UNIT and report.replayed_ops <= 1.5 * report.forward_ops


def test_random_results_are_dropped_while_another_thread_is_alive():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        same(through(lambda x, w: x * torch.randn_like(x)), Tape(budget=6 * UNIT))
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_that_leaves_nothing_to_manage_is_one_warning(reentrant):
    tape = Tape(budget="1MiB")
    scenario = through(
        lambda x, w: (
            checkpoint(
                lambda x: x.sin().cos().sin().cos().sin(), x, use_reentrant=reentrant
            ).detach()
            + w
        )
    )
    with pytest.warns(RetapeWarning, match="little to manage.*turn it off"):
        scenario(tape)
    assert_identical(*((torch.manual_seed(0), scenario(c))[1] for c in (tape, nullcontext())))


PURE = {
    "fft": lambda x, w: torch.fft.irfft(torch.fft.rfft(x)).sin(),
    "solve": lambda x, w: torch.linalg.solve(x + 30 * torch.eye(64), w),
    "index_put": lambda x, w: x.index_put((torch.arange(3),), w[:3]).sin(),
    "unsort": lambda x, w: torch.empty_like(x).index_copy_(0, w[0].argsort(), x).sin(),
    "loss": lambda x, w: F.huber_loss(x, w, reduction="none").sin(),
    "lstm": lambda x, w, rnn=nn.LSTM(64, 64): rnn(x[:2, None])[0].sum(0).add(x).sin(),  # noqa: B008
}


@pytest.mark.parametrize("name", PURE)
def test_other_pure_operators_are_replayed(name):
    scenario = through(PURE[name], depth=4)
    scenario(tape := Tape())
    same(scenario, Tape(budget=tape.report().saved_bytes // 8))


def test_an_index_write_that_threads_could_race_in_is_kept():
    def layer(x, w):
        return x.index_put((torch.tensor([1, 1]),), w[:2]).sin()

    torch.set_num_threads(2)
    try:
        with pytest.raises(BudgetError, match="index_put"):
            through(layer)(Tape(budget=2 * UNIT))
    finally:
        torch.set_num_threads(1)

"""The tape without its engine, against plain PyTorch. tests/generated has random programs too."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import retape
from retape import Cast, Keep, Offload, Recompute, RetapeError, RetapeWarning, Rule, Tape, Undo
from tests.saved.oracle import assert_identical, same
from tests.saved.test_offload import gradients
from tests.saved.test_peak import size, true_peak
from tests.saved.test_plan_quality import llama, resnet
from tests.zoo import ZOO

pytestmark = pytest.mark.usefixtures("without_engine")


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("how", ["budget", "rule", "peak"])
def test_a_model_has_plain_pytorchs_gradients(name, how, device):
    case = ZOO[name](device)
    tape = {
        "budget": lambda: Tape(budget=0, spill="disk"),
        "rule": lambda: Tape(Rule(Recompute())),
        "peak": lambda: Tape(peak="auto"),
    }[how]()
    assert_identical(gradients(case, tape), gradients(case, nullcontext()))
    report = tape.report()
    assert report.saved_bytes and not report.replayed_ops
    assert how == "peak" or (report.held_bytes == 0 and "Offload" in report.by("action"))


@pytest.mark.parametrize("build", [llama, resnet])
def test_a_peak_is_met_by_moving(build):
    model, loss = build()
    plain = true_peak(model, loss, nullcontext())
    expected, fixed = [p.grad for p in model.parameters()], 2 * size(model.parameters())
    limit = fixed + (plain - fixed) // 2
    tape = Tape(peak=limit, model=model)
    assert max(true_peak(model, loss, tape) for _ in range(2)) <= limit
    assert_identical([p.grad for p in model.parameters()], expected)
    assert tape.report().memory_limit == limit


def test_a_budget_bounds_what_stays_in_memory(no_gc):
    w, storages = torch.randn(4096, requires_grad=True), []
    with Tape(budget=3 * w.nbytes) as tape:
        x = w
        for _ in range(20):
            x = (x + 1).sin()
            storages.append(weakref.ref(x.grad_fn._saved_self.untyped_storage()))
    assert sum(storage() is not None for storage in storages) == 3
    assert tape.held_bytes == 3 * w.nbytes == tape.report().peak_bytes
    x.sum().backward()
    assert tape.held_bytes == 0 and not any(storage() for storage in storages)


def test_a_budget_below_what_is_kept_says_what_would_do():
    w = torch.randn(4096, requires_grad=True)
    with pytest.raises(retape.BudgetError, match=r"16.0 KiB") as caught:  # noqa: SIM117
        with Tape(Rule(Keep()), budget=100):
            loss = (w + 1).sin().sum()
    assert caught.value.usable == w.nbytes and loss.requires_grad


@pytest.mark.parametrize("tag_first", [True, False])
def test_undo_allows_a_buffer_to_be_overwritten(tag_first):
    rows = torch.randn(8, 4, requires_grad=True)

    def gradient(context, copy):
        with context:
            buffer, loss = torch.zeros(8, 4), 0
            for step, row in enumerate(rows):
                buffer[step] = row
                read = retape.tag(copy(buffer), "buffer") if tag_first else copy(buffer)
                loss = loss + read.square().sum()
                retape.tag(read, "buffer")
        return torch.autograd.grad(loss, rows)

    tape = Tape(Rule(Undo(), tag="buffer"))
    assert_identical(gradient(tape, lambda x: x), gradient(nullcontext(), torch.clone))
    assert tape.report().held_bytes == 0


def test_rebuild_moves_the_tensor():
    def scenario(context):
        x = torch.randn(100, requires_grad=True)
        with context:
            old = x * 2
            loss, new = old.sin().sum(), old.roll(1)
            retape.rebuild(old, torch.roll, new, -1)
        return torch.autograd.grad(loss, x)

    assert set(same(scenario, Tape(), replays=False).report().by("action")) == {"Offload"}


def test_hooks_are_told_what_the_engine_tells_them(request):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))

    def described():
        infos = []
        with retape.saved_tensors_hooks(
            lambda x, i: infos.append(i) or x, lambda x: x, model=model
        ):
            keys = retape.tag(model(torch.ones(3, 4)), "keys", layer=1)
            loss = retape.tag(keys.double().sin(), "result").softmax(-1).square().sum()
        loss.backward()
        fields = [
            "module",
            "consumer",
            "slot",
            "tags",
            "derived_from",
            "consumer_tags",
            "shape",
            "is_parameter",
        ]
        found = [[getattr(info, field) for field in fields] for info in infos]
        return sorted(map(repr, found)), {info.producer for info in infos}

    found, producers = described()
    request.getfixturevalue("monkeypatch").undo()
    assert found == described()[0]
    assert {"aten.tanh", "aten._to_copy", "aten._softmax"} <= producers


def test_rules_codecs_and_the_report():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.GELU())
    rules = Rule(Cast(torch.bfloat16), producer="aten.tanh"), Rule(Offload("disk"), module="3")
    with Tape(*rules, model=model) as tape:
        loss = model(torch.randn(32, 64)).sum()
    loss.backward()
    report = retape.Report.from_dict(tape.report().to_dict())
    assert report.by("action")["Cast"] == (8192, 4096) and report.lossy
    assert report.by("module")["3"] == (8192, 0) and "Offload" in report.to_html()


def test_a_write_to_a_saved_tensor_is_an_error():
    w = torch.ones(4, requires_grad=True)
    with Tape():
        y = w.exp()
        y.add_(1)
    with pytest.raises(RetapeError, match=r"inplace operation.*aten.exp"):
        y.sum().backward()


def test_a_function_gets_back_its_parameter_and_may_use_torch_func():
    w, seen = nn.Parameter(torch.ones(4)), []

    class Slope(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            ctx.save_for_backward(weight, torch.func.grad(lambda x: x.sin().sum())(weight.detach()))
            return weight.sin()

        @staticmethod
        def backward(ctx, grad):
            weight, slope = ctx.saved_tensors
            seen.append(weight)
            return grad * slope

    with Tape(Rule(Recompute())):
        loss = Slope.apply(w).sum()
    loss.backward()
    assert seen[0] is w and torch.equal(w.grad, w.cos())


def test_a_write_to_what_a_second_derivative_needs_is_an_error():
    x = torch.ones(4, requires_grad=True)
    with Tape():
        h = x - 2
        (slope,) = torch.autograd.grad(h.sin().sum(), x, create_graph=True)
        h.relu_()
    with pytest.raises(RetapeError, match="inplace operation"):
        slope.sum().backward()


def test_a_peak_below_the_weights_is_a_warning():
    model = nn.Linear(256, 256)
    with pytest.warns(RetapeWarning, match="cannot be met"), Tape(peak="8KiB", model=model):
        model(torch.ones(256))


def test_steps_under_an_unreached_limit_leave_nothing():
    tape, x = Tape(budget="1GiB"), torch.ones(2048, requires_grad=True)
    for _ in range(20):
        with tape:
            loss = x.sin().sin().sin().sum()
        loss.backward()
    assert len(tape._backend._movable) <= 3

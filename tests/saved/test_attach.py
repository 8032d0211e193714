import copy
import io
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from retape import Offload, Recompute, RetapeError, RetapeWarning, Rule, Tape, saved_tensors_hooks
from retape._core.errors import UsageError
from tests.zoo import ZOO

X = torch.linspace(-1, 1, 64).view(8, 8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, scale=1.0):
        return self.second(self.first(x).tanh()).sin() * scale


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def tape():
    return Tape(Rule(Recompute()))


def gradients(model, loss):
    model.zero_grad()
    loss.sum().backward()
    return [p.grad for p in model.parameters()]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def is_unused(tape):
    try:
        tape.report()
    except RetapeError:
        return True
    return False


def assert_taped(tape, model, call, expected):
    out = call(X)
    assert tape.report().saved_bytes and not tape.report().replayed_ops
    assert_same(gradients(model, out), expected)
    assert tape.report().replayed_ops


@pytest.mark.parametrize("name", ZOO)
def test_gradients_are_identical(name, tape, device):
    case = ZOO[name](device)
    torch.manual_seed(1)
    expected = gradients(case.model, case.per_example())
    tape.attach(case.model)
    torch.manual_seed(1)
    assert_same(gradients(case.model, case.per_example()), expected)
    assert tape.report().saved_bytes


def test_every_call_is_taped_until_removed(model, tape):
    expected, before = gradients(model, model(X, scale=2.0)), set(vars(model))
    with tape.attach(model) as attachment:
        for _ in range(2):
            assert_taped(tape, model, lambda x: model(x, scale=2.0), expected)
        assert "first" in tape.report().by("module")
        late = model(X, scale=2.0)
    attachment.remove()
    assert set(vars(model)) == before
    assert_same(gradients(model, late), expected)
    gradients(model, model(X))
    assert tape.report().replayed_ops  # still the report of `late`


def test_the_models_own_hooks_are_inside(model, tape):
    tape.attach(model)
    model.register_forward_hook(lambda module, args, out: out.exp())
    model(X)
    assert "aten.exp" in tape.report().by("producer")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_without_gradients_are_left_alone(mode, model, tape):
    with tape.attach(model), mode():
        model(X)
    assert is_unused(tape)


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    assert b"retape" not in buffer.getvalue()
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("build", [nn.Linear, nn.GRU])
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_copies_do_not_carry_the_tape(build, clone, tape):
    model = build(8, 8)
    keys, expected = list(model.state_dict()), model(X)
    tape.attach(model)
    twin = clone(model)
    assert list(model.state_dict()) == keys
    assert_same(twin(X), expected)
    assert is_unused(tape)
    model(X)
    assert not is_unused(tape)


def test_a_pickle_is_unchanged(model, tape):
    before = pickle.dumps(model.first)
    with tape.attach(model.first):
        assert len(pickle.dumps(model.first)) == len(before)


def test_a_parametrized_model_can_be_copied(tape):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    tape.attach(model)
    copy.deepcopy(model)(X)
    assert is_unused(tape)


def test_the_model_is_not_kept_alive(tape, no_gc):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    attachment, reference = tape.attach(model), weakref.ref(model)
    model(X).sum().backward()
    del model
    assert reference() is None
    attachment.remove()


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_closes_the_block(error, model, tape):
    def fail(*_):
        raise error

    expected = gradients(model, model(X))
    tape.attach(model)
    with model.second.register_forward_hook(fail), pytest.raises(error):
        model(X)
    assert torch.func.grad(torch.sin)(torch.tensor(0.0)) == 1  # refused under saved-tensor hooks
    assert_taped(tape, model, model, expected)


def test_one_tape_on_a_model_its_part_and_a_block(model, tape):
    expected = gradients(model, model(X))
    tape.attach(model)
    tape.attach(model.first)
    assert_taped(tape, model, model, expected)
    with tape:
        out = model(X)
    assert_same(gradients(model, out), expected)


def test_inside_retapes_hooks(model, tape):
    expected = gradients(model, model(X))
    with tape.attach(model), saved_tensors_hooks(lambda t, info: t, lambda t: t):
        assert_taped(tape, model, model, expected)


def checkpointed(model, reentrant):
    x = X.clone().requires_grad_()
    return checkpoint(lambda x: model(x).cos(), x, use_reentrant=reentrant)


def test_inside_a_checkpoint(model, tape):
    expected = gradients(model, checkpointed(model, False))
    tape.attach(model)
    with pytest.warns(RetapeWarning, match="without it.*checkpoint") as caught:
        for _ in range(2):
            assert_same(gradients(model, checkpointed(model, False)), expected)
    assert len(caught) == 1


def test_the_second_run_of_a_reentrant_checkpoint_is_taped(model, tape):
    expected = gradients(model, checkpointed(model, True))
    tape.attach(model)
    assert_same(gradients(model, checkpointed(model, True)), expected)
    assert tape.report().replayed_ops


@pytest.mark.parametrize("live_graph", [False, True])
def test_a_forward_pass_inside_a_backward_hook(live_graph, model, tape, device):
    def again(grad):
        for chunk in x.chunk(2):
            with torch.enable_grad():
                (model(chunk).sum() * grad).backward()

    def run():
        loss = torch.ones((), device=device, requires_grad=True)
        loss.register_hook(again)
        return gradients(model, model(x).sum() * loss if live_graph else loss)

    model, x = model.to(device), X.to(device)
    expected = run()
    tape.attach(model)
    assert_same(run(), expected)
    assert tape.report().replayed_ops and not tape.held_bytes


def test_under_other_hooks(model, tape):
    expected = gradients(model, model(X))
    tape.attach(model)
    warns = pytest.warns(RetapeWarning, match="hooks of torch.autograd.graph")
    with warns, torch.autograd.graph.save_on_cpu():
        out = model(X)
    assert_same(gradients(model, out), expected)


@pytest.mark.parametrize("called", [False, True])
def test_a_model_that_is_trained_and_never_called(called, model, tape):
    optimizer = torch.optim.SGD(model.parameters())
    gradients(model, model(X))
    tape.attach(model)
    optimizer.step()
    gradients(model, model(X) if called else model.forward(X))
    with nullcontext() if called else pytest.warns(RetapeWarning, match=r"model\.forward"):
        optimizer.step()
    optimizer.step()


def test_mistakes(model, tape):
    tape.attach(model)
    with pytest.raises(RetapeError, match="already has a tape"):
        Tape().attach(model)
    with pytest.raises(RetapeError, match="do not nest"), Tape():
        model(X)
    with pytest.raises(UsageError, match=r"torch\.nn\.Module"):
        tape.attach(model.forward)


@pytest.mark.parametrize("way", ["before", "after", "wrapped"])
def test_a_compiled_model_stays_compiled_and_taped(way, model, tmp_path, open_files):
    torch.compiler.reset()
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(len(graph.graph.nodes)) or graph(*args)

    expected, call = gradients(model, model(X)), model
    tape = Tape(Rule(Offload("disk", directory=tmp_path)))
    if way == "before":
        model.compile(backend=backend)
    attachment = tape.attach(model)
    if way == "after":
        model.compile(backend=backend)
    if way == "wrapped":
        call = torch.compile(model, backend=backend)
    for _ in range(2):
        assert_same(gradients(model, call(X)), expected)
        assert "Offload" in tape.report().by("action")
    attachment.remove()
    out = call(X)
    assert not open_files()
    assert_same(gradients(model, out), expected)
    assert len(runs) == 3 and len(set(runs)) == 1


def test_export_sees_the_plain_model(model, tape):
    tape.attach(model)
    assert_same(torch.export.export(model, (X,)).module()(X), model.forward(X))
    assert is_unused(tape)


def test_data_parallel_is_refused(model, tape):
    parallel = nn.DataParallel(model)
    parallel.device_ids = [0, 1]
    with pytest.raises(UsageError, match="one process per device"):
        tape.attach(parallel)
    with pytest.warns(RetapeWarning, match="one process per device"), Tape(model=parallel):
        pass
    tape.attach(model)
    replica = model._replicate_for_data_parallel()
    replica.second = nn.Identity()
    with pytest.raises(RetapeError, match="one process per device"):
        replica(X)
    with torch.no_grad():
        assert_same(replica(X), model.first(X).tanh().sin())


def test_a_model_inlined_in_a_compiled_function_runs_without_the_tape(model, tape):
    torch.compiler.reset()
    expected = gradients(model, model(X).cos())
    tape.attach(model)
    step = torch.compile(lambda x: model(x).cos(), backend="eager", fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.warns(RetapeWarning, match="without it.*compiled function"):
        for _ in range(2):
            assert_same(gradients(model, step(X)), expected)
            optimizer.step()
    assert is_unused(tape)

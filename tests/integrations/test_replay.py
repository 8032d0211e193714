"""`chunked_loss(peak=...)` on many chunks. The oracle is the same call with one graph."""

import gc
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile

import pytest
import torch

from retape import Offload, RetapeError, Tape
from retape._torch import edges
from tests.integrations.test_bounded_cache import (
    KeepRecent,
    KeepSmallKeys,
    assert_close,
    build,
    loss_with,
    outcome,
    text,
)
from tests.support import LONG, ROOT


def long_loss(model, ids, evict=None, **options):
    torch.manual_seed(1)
    return loss_with(model, ids, 10, evict, chunk_size=3, **options)


def at_random(keys, values, count):
    return torch.rand(keys.shape[:3]).argsort()[..., :count]


@pytest.mark.parametrize(
    ("name", "evict", "spill"),
    [
        ("gpt2", at_random, None),
        ("llama", KeepSmallKeys(), "cpu"),
        ("gemma2", KeepRecent(), "disk"),
        ("llama", KeepRecent(), False),
    ],
)
def test_evictions_dropout_and_a_second_pass(name, evict, spill, device):
    model = build(name, "eager", device, resid_pdrop=0.2, attention_dropout=0.2)
    ids = text(model)
    expected = outcome(long_loss(model, ids, evict) / 3, model)
    after = torch.rand(())
    loss = long_loss(model, ids, evict, peak="auto", spill=spill) / 3
    ids.zero_()
    assert_close(outcome(loss, model, retain_graph=True), expected)
    assert_close(outcome(loss, model), expected)
    assert torch.rand(()) == after


def test_hooks_and_tensors_from_outside_the_model():
    def run(**options):
        steer = source.exp()
        with model.model.norm.register_forward_hook(lambda _, __, out: out * steer):
            loss = long_loss(model, ids, **options)
            return torch.autograd.grad(loss, [source, weight])

    model, source = build().requires_grad_(False), torch.randn(32, requires_grad=True)
    ids, weight = text(model), model.model.layers[1].self_attn.k_proj.weight.requires_grad_()
    model.enable_input_require_grads()
    weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01) * 2)
    assert_close(run(peak="auto"), run())


def test_the_graph_does_not_grow_with_the_text():
    model, counts = build(num_hidden_layers=1), []
    for length in (30, 30, 150):
        loss = long_loss(model, text(model, length), peak="auto")
        gc.collect()
        counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
        assert len(list(edges.walk([loss.grad_fn]))) < 30
    assert counts[1] == counts[2]


def test_backward_uses_the_mode_that_forward_ran_with():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(lora_dropout=0.3, task_type="CAUSAL_LM")
    base = build()
    ids, model = text(base), peft.get_peft_model(base, config).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(long_loss(model, ids), trained)
    loss = long_loss(model, ids, peak="auto")
    model.eval()
    assert_close(torch.autograd.grad(loss, trained), expected)
    assert not any(module.training for module in model.modules())


def test_a_longer_text_rescales_the_positions_before_backward():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = build(max_position_embeddings=16, rope_parameters=rope)
    short, long = text(model, 30), text(model, 40)
    expected = outcome(long_loss(model, short), model)
    loss = long_loss(model, short, peak="auto")
    model(long)
    assert_close(outcome(loss, model), expected)


def test_backward_in_a_tape_and_with_a_weight_frozen_since():
    model = build()
    ids, weight = text(model), model.model.norm.weight
    expected = torch.autograd.grad(long_loss(model, ids), weight)
    loss = long_loss(model, ids, peak="auto")
    model.lm_head.requires_grad_(False)
    with Tape():
        loss.backward()
    assert_close([weight.grad], expected)
    assert model.lm_head.weight.grad is None


CHANGES = {
    "another result": lambda model, loss: (
        model.transformer.ln_f.register_forward_hook(lambda _, __, out: 2 * out),
        loss.backward(),
    ),
    "modified by an inplace": lambda model, loss: (
        model.lm_head.weight.detach().add_(1),
        loss.backward(),
    ),
    "create_graph": lambda model, loss: outcome(loss, model, create_graph=True),
    "a second time": lambda model, loss: (loss.backward(), loss.backward()),
}


@pytest.mark.parametrize("message", CHANGES)
def test_what_cannot_be_run_again(message):
    model = build("gpt2", resid_pdrop=0.2)
    loss = long_loss(model, text(model), peak="auto")
    with pytest.raises(RuntimeError, match=message):
        CHANGES[message](model, loss)


def test_a_folder_that_is_gone(tmp_path):
    model, spill = build(), Offload("disk", directory=tmp_path)
    tmp_path.rmdir()
    with pytest.raises(RetapeError, match="Cannot write evicted keys"):
        long_loss(model, text(model), peak="auto", spill=spill)


def test_evicted_tokens_do_not_go_to_a_folder_in_memory(tmp_path, monkeypatch):
    def open_file(**options):
        folders.append(Path(options["dir"]))
        return TemporaryFile(dir=tmp_path)

    model, folders, in_memory = build(), [], {tmp_path}
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("tempfile.TemporaryFile", open_file)
    monkeypatch.setattr("retape.saved.memory.far.is_in_memory", in_memory.__contains__)
    long_loss(model, text(model), peak="auto")
    assert folders == [Path("/var/tmp")]
    in_memory.add(Path("/var/tmp"))
    with pytest.raises(RetapeError, match="file system in memory"):
        long_loss(model, text(model), peak="auto")


@pytest.mark.skipif(not LONG or sys.platform != "linux", reason="takes a minute, and reads /proc")
def test_the_process_does_not_grow_with_the_text():
    command = [sys.executable, "-m", "tests.integrations.long_text_growth"]
    short, long = map(int, subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert long <= 1.2 * short

"""`chunked_loss` and `slice_head` under Trainer, Accelerate and DDP, against the stock loss."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from retape import RetapeError, RetapeWarning, Tape
from tests.integrations.test_bounded_cache import (
    UNDO,
    BoundedCache,
    build,
    chunked_loss,
    text,
    transformers,
)
from tests.support import ROOT

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")
integration = pytest.importorskip("retape.integrations.transformers")


@pytest.fixture(autouse=True)
def no_precision_chosen(monkeypatch):
    """Accelerate keeps its settings in the process."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    accelerate.state.AcceleratorState._reset_state(True)
    yield
    accelerate.state.AcceleratorState._reset_state(True)


def make_model(lora):
    adapters = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(build(), adapters) if lora else build()


def vector(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors if tensor is not None])


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


class LongTextTrainer(transformers.Trainer):
    peak = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        cache = BoundedCache(self.model.config, 32)
        options = {"chunk_size": 8, "num_items_in_batch": num_items_in_batch, "peak": self.peak}
        loss = chunked_loss(model, cache=cache, **options, **inputs)
        return (loss, {}) if return_outputs else loss


SETUPS = [(False, False), (True, False), (True, True)]


@pytest.mark.parametrize(
    ("way", "bf16", "lora"),
    [*((way, *setup) for way in ("chunked", "sliced") for setup in SETUPS), ("peak", True, True)],
)
def test_trainer(way, bf16, lora, tmp_path):
    model = make_model(lora)
    twin, start = copy.deepcopy(model), vector(model.parameters())
    rows = text(model, batch=4)
    labels = rows.masked_fill(torch.arange(29) < torch.tensor([[0], [20], [29], [5]]), -100)
    data = [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]
    args = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        max_steps=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        bf16=bf16,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    stock = transformers.Trainer(twin, args, train_dataset=data)
    stock.train()

    tape = Tape(*[UNDO] * (way == "chunked"), budget="200KiB")
    if way == "sliced":
        integration.slice_head(model)
    kind = transformers.Trainer if way == "sliced" else LongTextTrainer
    if way == "peak":
        trainer = kind(model, args, train_dataset=data)
        trainer.peak = "1KiB"  # so that all that can be evicted is
        with pytest.warns(RetapeWarning, match="cannot be met"):
            trainer.train()
    else:
        trainer = kind(model, args, train_dataset=data, callbacks=[integration.TapeCallback(tape)])
        trainer.train()
        assert tape.report().saved_bytes > 0
    moves = (vector(m.parameters()) - start for m in (model, twin))
    assert distance(*moves) < (0.05 if bf16 else 1e-4)
    losses = [t.evaluate(data[:1])["eval_loss"] for t in (trainer, stock)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize("peak", [None, "auto"])
@pytest.mark.parametrize("lora", [False, True])
def test_accelerate_runs_the_head_in_bf16_too(lora, peak):
    model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(make_model(lora))
    ids, dtypes = text(model), set()
    model(input_ids=ids, labels=ids).loss.backward()
    expected = vector(p.grad for p in model.parameters())
    model.zero_grad()
    model.get_output_embeddings().register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    chunked_loss(model, ids, BoundedCache(model.config, 32), chunk_size=8, peak=peak).backward()
    assert distance(vector(p.grad for p in model.parameters()), expected) < 0.05
    assert dtypes == {torch.bfloat16} and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("kind", ["PrefixTuningConfig", "PromptTuningConfig"])
def test_virtual_tokens_are_refused(kind):
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(build(), config)
    with pytest.raises(RetapeError, match="virtual tokens"):
        chunked_loss(model, text(model), BoundedCache(model.config, 64))


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs gloo")
@pytest.mark.xdist_group("torchrun")
def test_ddp_with_texts_of_different_lengths(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.integrations.long_text_worker", str(tmp_path)]
    ranks = [subprocess.Popen([*command, rank], env=environment, cwd=ROOT) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

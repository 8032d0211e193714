import copy
import gc

import peft
import pytest
import torch
import transformers

from retape import Offload, RetapeError, RetapeWarning, Rule, Tape
from retape._core.errors import UsageError
from retape.integrations._callbacks import is_taping
from retape.integrations.transformers.trainer import TapeCallback
from tests.integrations import fine_tuning
from tests.saved.oracle import assert_identical
from tests.saved.training import MIB

BUDGET = 24_000
TOKENS = torch.randint(50, (8, 16), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def build(lora=False):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    adapters = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters) if lora else model


def trainer(model, folder, *callbacks, loss=None, kind=transformers.Trainer, **options):
    defaults = {"save_strategy": "no", "gradient_accumulation_steps": 2, "learning_rate": 1e-2}
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **defaults | options,
    )
    return kind(
        model,
        args,
        train_dataset=DATA,
        eval_dataset=DATA,
        callbacks=list(callbacks),
        compute_loss_func=loss,
    )


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def is_detached(model):
    with Tape():
        try:
            model(TOKENS)
        except RetapeError:
            return False
    return True


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_training_is_identical(lora, bf16, tmp_path):
    expected, model, tape = build(lora), build(lora), Tape(budget=BUDGET)
    trainer(expected, tmp_path, bf16=bf16).train()
    trainer(model, tmp_path, TapeCallback(tape), bf16=bf16).train()
    assert_same_weights(model, expected)
    pairs = zip(model.parameters(), build(lora).parameters(), strict=True)
    assert not all(torch.equal(*pair) for pair in pairs)
    report = tape.report()
    assert report.replayed_ops and report.peak_bytes <= BUDGET < report.saved_bytes / 2
    assert any("layers.1.mlp" in name for name in report.by("module") if name)
    assert is_detached(model)


def test_with_gradient_checkpointing_evaluation_and_saving(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 2}
    expected, model, tape = build(), build(), Tape(Rule(Offload("disk", directory=tmp_path)))
    trainer(expected, tmp_path / "plain", gradient_checkpointing=True, **options).train()
    trainer(model, tmp_path, TapeCallback(tape), gradient_checkpointing=True, **options).train()
    assert "Offload" in tape.report().by("action") and tape.report().unmanaged
    assert_same_weights(type(model).from_pretrained(tmp_path / "checkpoint-2"), expected)


def test_with_torch_compile(tmp_path):
    torch.compiler.reset()
    expected, model, tape = build(), build(), Tape(Rule(Offload("disk", directory=tmp_path)))
    trainer(expected, tmp_path, torch_compile_backend="eager").train()
    trainer(model, tmp_path, TapeCallback(tape), torch_compile_backend="eager").train()
    assert "Offload" in tape.report().by("action")
    assert_same_weights(model, expected)


def watch_checkpointing(model):
    """Return a list that gets, for each training call of a layer, whether it is checkpointed."""
    seen = []
    model.model.layers[0].register_forward_pre_hook(
        lambda layer, _: seen.append(layer.gradient_checkpointing) if layer.training else None
    )
    return seen


LIMITS = {
    "auto": TapeCallback,
    "peak": lambda: TapeCallback(peak="1GiB", spill=False),
    "tape with a peak": lambda: TapeCallback(Tape(peak="1GiB")),
    "tape with a budget": lambda: TapeCallback(Tape(budget="1MiB")),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_takes_over_from_checkpointing_and_gives_it_back(limit, tmp_path):
    options = {"gradient_checkpointing": True, "eval_strategy": "steps", "eval_steps": 1}
    expected, model, callback = build(), build(), LIMITS[limit]()
    seen = watch_checkpointing(model)
    trainer(expected, tmp_path, **options).train()
    run = trainer(model, tmp_path, callback, **options)
    run.train()
    assert_same_weights(model, expected)
    assert seen == [False] * 4 and callback.tape.report().saved_bytes
    assert all(layer.gradient_checkpointing for layer in model.model.layers)
    assert is_detached(model) and not {"log", "compute_loss", "training_step"} & vars(run).keys()


def test_a_compiled_model_keeps_its_checkpointing(tmp_path):
    model = build()
    seen = watch_checkpointing(model)
    run = trainer(model, tmp_path, TapeCallback(), gradient_checkpointing=True)
    run.args.torch_compile = True  # too late for accelerate, so nothing is compiled
    with pytest.warns(RetapeWarning, match="Leave checkpointing on.*compile each layer") as caught:
        run.train()
    assert seen == [True] * 4
    assert not any("turn it off" in str(warning.message) for warning in caught)


def test_a_model_that_relies_on_checkpointing_is_an_error(tmp_path):
    def stream(linear, shared):
        stored, linear.weight = linear.weight.data, shared

        def fetch(*_):
            shared.data.copy_(stored)

        linear.register_forward_pre_hook(fetch)

    model, shared = build(), torch.nn.Parameter(torch.empty(32, 16), requires_grad=False)
    for layer in model.model.layers:
        stream(layer.mlp.up_proj, shared)
    before = model.lm_head.weight.detach().clone()
    with pytest.raises(RetapeError, match="relies on gradient checkpointing.*copy_"):  # noqa: RUF043
        trainer(model, tmp_path, TapeCallback(), gradient_checkpointing=True).train()
    assert torch.equal(model.lm_head.weight, before) and model.is_gradient_checkpointing


class CachedLoss(transformers.Trainer):
    """Runs the model without a graph, and again in chunks when backward reaches the loss."""

    def compute_loss(self, model, inputs, **_):
        def again(grad):
            for chunk in inputs["input_ids"].split(1):
                with torch.enable_grad():
                    (model(chunk, labels=chunk).loss * grad).backward()

        with torch.no_grad():
            loss = model(**inputs).loss
        loss.requires_grad_().register_hook(again)
        return loss


def test_forward_passes_inside_backward_are_covered(tmp_path):
    options = {"gradient_checkpointing": True, "kind": CachedLoss}
    expected, model, tape = build(), build(), Tape(budget=BUDGET // 2)
    seen = watch_checkpointing(model)
    trainer(expected, tmp_path, **options).train()
    trainer(model, tmp_path, TapeCallback(tape), **options).train()
    assert_same_weights(model, expected)
    report = tape.report()
    assert report.replayed_ops and report.peak_bytes <= tape.budget and not any(seen)


def test_evaluation_is_covered_in_and_outside_training(tmp_path):
    model, callback, seen = build(), TapeCallback(), set()
    model.lm_head.register_forward_hook(lambda *_: seen.add(is_taping()))
    run = trainer(model, tmp_path, callback, eval_strategy="steps", eval_steps=1)
    run.evaluate()
    run.train()
    loss = run.evaluate()["eval_loss"]
    assert seen == {True}
    run.remove_callback(callback)
    assert run.evaluate()["eval_loss"] == loss and seen == {True, False}


def test_an_evaluation_that_takes_gradients(tmp_path):
    class Adversarial(transformers.Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            torch.autograd.grad(self.compute_loss(model, inputs), model.lm_head.weight)
            return super().prediction_step(model, inputs, *args, **kwargs)

    options = {"kind": Adversarial, "eval_strategy": "steps", "eval_steps": 1}
    trainer(expected := build(), tmp_path, **options).train()
    trainer(model := build(), tmp_path, TapeCallback(), **options).train()
    assert_same_weights(model, expected)


def test_a_peak_below_the_weights_gives_plain_weights_also_after_a_resume(tmp_path):
    expected = fine_tuning.train(fine_tuning.llama(), tmp_path / "plain")
    limit = 4 * MIB
    assert sum(weight.nbytes for weight in expected) > limit
    for resume in None, tmp_path / "checkpoint-1":
        gc.collect()  # on the CPU, a peak counts the optimizers of earlier runs while they live
        callback = TapeCallback(peak=limit)
        found = fine_tuning.train(fine_tuning.llama(), tmp_path, callback, resume=resume)
        assert_identical(found, expected)
        assert callback.tape.report().memory_peak <= limit


def own_loss(outputs, labels, num_items_in_batch):
    return outputs.logits.log_softmax(-1).square().mean()


@pytest.mark.parametrize("options", [{"label_smoothing_factor": 0.1}, {"loss": own_loss}])
def test_a_limit_covers_the_trainers_loss(options, tmp_path):
    expected = build()
    trainer(expected, tmp_path, **options).train()
    for callback, covered in (
        (TapeCallback(Tape(budget=BUDGET)), True),
        (TapeCallback(Tape()), False),
    ):
        trainer(model := build(), tmp_path, callback, **options).train()
        assert_same_weights(model, expected)
        assert ("aten._log_softmax" in callback.tape.report().by("producer")) == covered


def test_loggers_that_come_first_get_the_figures(tmp_path):
    class Logger(transformers.TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            received.append(dict(logs))

    received, callback = [], TapeCallback()
    (run := trainer(build(), tmp_path, Logger(), callback, logging_steps=1)).train()
    for logs in received[1], run.state.log_history[1]:
        assert logs["tape_peak_gib"] * 2**30 == callback.tape.report().memory_peak
        assert logs["tape_replay_share"] == 0


def test_an_error_in_the_loss_leaves_no_block_open_and_checkpointing_on(tmp_path):
    model, callback = build(), TapeCallback()
    run = trainer(
        model, tmp_path, callback, loss=lambda *_, **__: 1 / 0, gradient_checkpointing=True
    )
    with pytest.raises(ZeroDivisionError):
        run.train()
    assert all(layer.gradient_checkpointing for layer in model.model.layers)
    run.compute_loss_func = own_loss
    run.remove_callback(callback)
    run.add_callback(other := TapeCallback())
    run.train()
    assert other.tape.report().saved_bytes
    assert is_detached(model) and "compute_loss" not in vars(run)


class Interrupt(transformers.TrainerCallback):
    def on_substep_end(self, *args, **kwargs):
        raise KeyboardInterrupt


@pytest.mark.parametrize("then", ["again", "new callback", "remove"])
def test_after_an_interrupted_run(then, tmp_path):
    model, callback = build(), TapeCallback(Tape(budget=BUDGET))
    with pytest.raises(KeyboardInterrupt):
        trainer(model, tmp_path, callback, Interrupt()).train()
    assert is_detached(copy.deepcopy(model))
    if then == "remove":
        callback.remove()
    else:
        callback = callback if then == "again" else TapeCallback(Tape(budget=BUDGET))
        trainer(model, tmp_path, callback).train()
        assert callback.tape.report().replayed_ops
    assert is_detached(model)


def test_mistakes(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="takes a Tape"):
        TapeCallback("1GiB")
    with pytest.raises(UsageError, match="Give those to the Tape"):
        TapeCallback(Tape(), spill=False)
    run = trainer(build(), tmp_path, TapeCallback(Tape()))
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.raises(UsageError, match="torchrun"):
        run.train()

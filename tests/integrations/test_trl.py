"""TRL's trainers, which compute their own losses and have checkpointing on by default."""

import copy
import gc
import random

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl

from retape import RetapeWarning
from retape.integrations._callbacks import is_taping
from retape.integrations.transformers import TapeCallback
from tests.saved.oracle import assert_identical

WORDS = ["<pad>", "<end>", *(f"w{i}" for i in range(30))]
LENGTH = 24


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )


def build():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config)


def texts(*columns):
    rng = random.Random(0)
    rows = [
        {name: " " + " ".join(rng.choices(WORDS[2:], k=LENGTH)) for name in columns}
        for _ in range(16)
    ]
    return datasets.Dataset.from_list(rows)


def reward(completions, **_):
    return [float(len(text)) for text in completions]


def sft(model, options, **shared):
    return trl.SFTTrainer(model, trl.SFTConfig(**options), train_dataset=texts("text"), **shared)


def dpo(model, options, **shared):
    data = texts("prompt", "chosen", "rejected")
    args = trl.DPOConfig(**options)
    return trl.DPOTrainer(model, copy.deepcopy(model), args, train_dataset=data, **shared)


def grpo(model, options, **shared):
    args = trl.GRPOConfig(num_generations=2, max_completion_length=8, **options)
    return trl.GRPOTrainer(model, reward, args, train_dataset=texts("prompt"), **shared)


def train(make, folder, *callbacks, **options):
    """Return the trained weights, and the logs of the last step."""
    gc.collect()  # on the CPU, a peak counts the optimizers of earlier runs while they live
    options |= {
        "output_dir": folder,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_steps": 2,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = make(model := build(), options, processing_class=tokenizer(), callbacks=[*callbacks])
    trainer.train()
    assert model.model.layers[0].gradient_checkpointing == options.get(
        "gradient_checkpointing", True
    )
    return model.state_dict(), trainer.state.log_history[-2]


@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_training_is_identical(make, tmp_path):
    expected, _ = train(make, tmp_path)
    assert not torch.equal(expected["lm_head.weight"], build().lm_head.weight)

    weights, _ = train(make, tmp_path, auto := TapeCallback())
    assert_identical(weights, expected)
    roomy = auto.tape.report()
    assert not roomy.replayed_ops
    assert any("layers.0.mlp" in name for name in roomy.by("module") if name)

    tight = TapeCallback(peak=roomy.memory_peak - roomy.saved_bytes // 3)
    weights, logs = train(make, tmp_path, tight)
    assert_identical(weights, expected)
    assert logs["tape_replay_share"] > 0
    assert logs["tape_peak_gib"] * 2**30 <= tight.tape.report().memory_limit


def test_generation_is_under_the_tape(tmp_path):
    def watched(model, *args, **kwargs):
        model.lm_head.register_forward_hook(
            lambda *_: seen.add((torch.is_grad_enabled(), is_taping()))
        )
        return grpo(model, *args, **kwargs)

    seen = set()
    train(watched, tmp_path, TapeCallback())
    assert (False, True) in seen and all(taped for _, taped in seen)


def test_checkpointing_stays_on_where_other_hooks_take_the_saves(tmp_path):
    def offloading(model, *args, **kwargs):
        model.model.layers[0].register_forward_pre_hook(
            lambda layer, _: seen.add(layer.gradient_checkpointing)
        )
        trainer = sft(model, *args, **kwargs)
        trainer.maybe_activation_offload_context = torch.autograd.graph.save_on_cpu()
        return trainer

    seen = set()
    with pytest.warns(RetapeWarning, match="without it"):
        train(offloading, tmp_path, TapeCallback())
    assert seen == {True}

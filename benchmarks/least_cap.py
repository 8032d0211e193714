"""The least memory at which Trainer, SFT, DPO and GRPO train, with checkpointing and with a tape.

Each attempt is a forked child, whose data segment (RLIMIT_DATA) may grow by a given amount from
before its model is made. So weights, gradients and optimizer state count, and files that a tape
maps do not. It needs Linux. The models are small Llamas with random weights.
"""

import argparse
import copy
import ctypes
import gc
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import warnings

import datasets
import peft
import psutil
import tokenizers
import torch
import transformers
import trl

from retape.integrations.transformers import TapeCallback

MIB = 2**20
TRAINERS = "Trainer", "SFT", "DPO", "GRPO"
WORDS = [f"w{index}" for index in range(2048)]
M_MMAP_THRESHOLD = -3
SECONDS = 120
"""A child that has run out of memory may hang."""


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )


def texts(length: int, *columns: str):
    rng = random.Random(0)
    rows = [
        {name: " " + " ".join(rng.choices(WORDS[3:], k=length)) for name in columns}
        for _ in range(8)
    ]
    return datasets.Dataset.from_list(rows)


def reward(completions, **_):
    return [float(len(text)) for text in completions]


def build(name: str, lora: bool, taped: bool, folder: str, layers: int, length: int):
    """Return a trainer for two steps, each of four sequences.

    They have `length` tokens under Trainer, and `length` words under TRL. A word is about 1.6
    tokens, because the tokenizer splits off the "w1" that begins over half of them.
    """
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=layers,
        num_attention_heads=4,
        pad_token_id=0,
        eos_token_id=1,
    )
    model = transformers.LlamaForCausalLM(config)
    if lora:
        adapters = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)
    options = {
        "output_dir": folder,
        "per_device_train_batch_size": 2 if name == "DPO" else 4,
        "max_steps": 2,
        "gradient_checkpointing": True,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    shared = {"processing_class": tokenizer(), "callbacks": [TapeCallback()] if taped else []}
    if name == "Trainer":
        data = [{"input_ids": x, "labels": x} for x in torch.randint(len(WORDS), (8, length))]
        args = transformers.TrainingArguments(**options)
        return transformers.Trainer(model, args, train_dataset=data, **shared)
    if name == "SFT":
        data = texts(length, "text")
        return trl.SFTTrainer(model, trl.SFTConfig(**options), train_dataset=data, **shared)
    if name == "DPO":
        data = texts(length // 2, "prompt", "chosen", "rejected")
        reference = None if lora else copy.deepcopy(model)
        args = trl.DPOConfig(**options)
        return trl.DPOTrainer(model, reference, args, train_dataset=data, **shared)
    args = trl.GRPOConfig(num_generations=2, max_completion_length=4, **options)
    data = texts(length - 4, "prompt")
    return trl.GRPOTrainer(model, reward, args, train_dataset=data, **shared)


def train(*case, layers: int, length: int, folder: str, room: int | None = None) -> None:
    gc.collect()
    before = psutil.Process().memory_info().data
    trainer = build(*case, folder, layers, length)
    trainer.remove_callback(transformers.PrinterCallback)
    if room is not None:
        if psutil.Process().memory_info().data > before + room * MIB:
            raise MemoryError
        resource.setrlimit(resource.RLIMIT_DATA, (before + room * MIB, resource.RLIM_INFINITY))
    trainer.train()


def trains(*case, **settings) -> bool:
    sys.stdout.flush()
    child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        signal.alarm(SECONDS)
        train(*case, **settings)
        status = 0
    except Exception as error:
        if not isinstance(error, MemoryError) and "alloc" not in str(error):
            print(f"{case} at {settings['room']} MiB: {error!r}", file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def least_cap(*case, low: int, high: int, precision: float, **settings) -> int | None:
    """Bisect between `low` and `high` MiB. Return None if no attempt has trained."""
    least = None
    while high > max(low * precision, low + 1):
        middle = round((low * high) ** 0.5)
        if trains(*case, room=middle, **settings):
            least = high = middle
        else:
            low = middle
    return least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--low", type=int, default=20, help="in MiB")
    parser.add_argument("--high", type=int, default=320, help="in MiB")
    parser.add_argument("--precision", type=float, default=1.2, help="the last bracket's ratio")
    args = parser.parse_args()

    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # freed tensors go back to the system
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    search = {name: value for name, value in vars(args).items() if name != "trainers"}
    print("| Trainer | Weights | Checkpointing, MiB | Tape, MiB | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.trainers:
            for lora in False, True:
                for taped in False, True:  # so that lazy imports happen outside the cap
                    train(name, lora, taped, layers=1, length=8, folder=folder)
                gc.collect()
                gc.freeze()  # or each child's collections would copy the whole heap
                caps = [
                    least_cap(name, lora, way, folder=folder, **search) for way in (False, True)
                ]
                ratio = f"{caps[1] / caps[0]:.2f}" if all(caps) else ""
                cells = [name, "LoRA" if lora else "full", *(cap or "fails" for cap in caps), ratio]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()

"""Llamas whose training state exceeds a simulated card of 23 GiB: the bytes that a step moves.

The card runs dry, so nothing is timed. A step is forward, backward, clipping and fused AdamW, in
bfloat16, on one text. Run it as a module.
"""

import argparse
import contextlib
import gc
from unittest import mock

from benchmarks.card import MODELS, large_host, print_line
from tests import card

SIZES = {
    "8B full": MODELS["8B"],
    "32B LoRA": {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64},
}


def build(name: str):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    import retape

    sizes = SIZES.get(name, MODELS["8B"])
    heads = sizes["hidden_size"] // 128
    config = LlamaConfig(
        vocab_size=128256, num_attention_heads=heads, num_key_value_heads=8, **sizes
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if name.endswith("LoRA"):
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    with mock.patch.object(torch.Tensor, "copy_"):  # the host's pages stay untouched
        return retape.place(model.to_empty(device="cpu"), "cuda").train()


def measure(name: str, steps: int, length: int) -> None:
    import torch

    import retape

    model = build(name)
    weights = sum(weight.nbytes for weight in model.parameters())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    tape = retape.Tape(peak="auto", model=model)
    tokens = torch.zeros(1, length, dtype=torch.long, device="cuda")
    for step in range(1, steps + 1):
        torch.cuda.reset_peak_memory_stats()
        with card.counting() as counts:
            with tape:
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        moves = tape.report().moves
        print_line(
            name,
            step,
            f"{weights / card.GiB:.1f}",
            f"{torch.cuda.max_memory_allocated() / card.GiB:.1f}",
            f"{card.pinned_bytes() / card.GiB:.1f}",
            f"{(moves.out_bytes + moves.back_bytes) / weights:.2f}",
            f"{moves.prefetched_bytes / max(moves.back_bytes, 1):.0%}",
            counts.waits.total(),
            len(card.take_races()),
        )


def compare_with_offload(length: int) -> None:
    """Give a tape the peaks of transformers' checkpointing, without and with its offload."""
    import torch

    import retape

    model = build("8B LoRA")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    tokens = torch.zeros(1, length, dtype=torch.long, device="cuda")

    def peak_of_steps(tape=None) -> int:
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            with tape or contextlib.nullcontext():
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cuda.max_memory_allocated()

    rivals = {}
    for name, offload in (("checkpointing", False), ("with offload=True", True)):
        model.activation_checkpointing_enable(offload=offload)
        rivals[name] = peak_of_steps()
    model.activation_checkpointing_disable()
    print_line("Simulated: 8B LoRA", "Peak GiB", "Tape's", "Its TFLOP replayed", "Its GiB moved")
    for name, peak in rivals.items():
        tape = retape.Tape(peak=peak, model=model)
        own, report = peak_of_steps(tape), tape.report()
        moved = report.moves.out_bytes + report.moves.back_bytes if report.moves else 0
        figures = peak / card.GiB, own / card.GiB, report.replayed_flops / 1e12, moved / card.GiB
        print_line(name, *(f"{figure:.1f}" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--offload", action="store_true", help="on 79 GiB, against transformers'")
    options = parser.parse_args()
    card.install()
    import torch

    card.set_dry()
    if options.offload:
        card.set_capacity(79 * card.GiB)
        with large_host():
            return compare_with_offload(options.tokens)
    card.set_capacity(23 * card.GiB)
    print("Simulated. Moved bytes are both ways, with activations, as a multiple of the weights.\n")
    sizes = "Weights GiB", "Peak GiB", "Pinned GiB"
    print_line("Llama", "Step", *sizes, "Moved", "Prefetched", "Host waits", "Races")
    print_line(*["---"] * 9)
    for name in options.only:
        with large_host():
            measure(name, options.steps, options.tokens)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()

"""The real models that the memory benchmarks train, and the ways to checkpoint them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from torch import nn

from retape.cli import checkpointing
from retape.cli.measure import Workload

# name: (Hugging Face name, batch size, tokens or None for images)
MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 512),
    "distilgpt2": ("distilbert/distilgpt2", 1, 512),
    "vit": ("google/vit-base-patch16-224", 2, None),
    "resnet50": ("microsoft/resnet-50", 4, None),
}
TRL_CHUNK = 32768
"""The columns of logits that TRL's trainers compute at a time."""


def load(
    name: str,
    device: torch.device,
    shape: tuple | None = None,
    model: nn.Module | None = None,
    chunked: bool = False,
) -> Workload:
    source, size, length = MODELS[name]
    size, length = shape or (size, length)
    if model is None:
        auto = "AutoModelForCausalLM" if length else "AutoModelForImageClassification"
        model = getattr(transformers, auto).from_pretrained(source, dtype=torch.float32)
    torch.manual_seed(0)
    if length is None:
        images = torch.randn(size, 3, 224, 224, device=device)
        batch = {"pixel_values": images, "labels": torch.arange(size, device=device)}
    else:
        tokens = torch.randint(model.config.vocab_size, (size, length), device=device)
        batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}

    def loss() -> torch.Tensor:
        return trl_loss(model, batch["input_ids"]) if chunked else model(**batch).loss

    description = f"batch {size}" if length is None else f"{size} x {length}"
    return Workload(name, description, model.to(device).train(), loss, device)


def trl_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """The loss of TRL's SFTTrainer, which never holds all the logits."""
    from trl.kernels import ChunkedLogProbFunction

    hidden = model.base_model(input_ids=tokens, use_cache=False).last_hidden_state
    weight = model.get_output_embeddings().weight
    rows, targets = hidden[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
    found = ChunkedLogProbFunction.apply(rows, weight, None, targets, 1.0, TRL_CHUNK, None, 1.0, ())
    return -found[0].mean()


@contextmanager
def checkpointed(model: nn.Module, every: int = 1) -> Iterator[None]:
    """Checkpoint every n-th layer, by transformers' own option where the model has it."""
    if not model.supports_gradient_checkpointing:
        with checkpointing.applied(checkpointing.blocks_of(model)[::every]):
            yield
        return
    model.activation_checkpointing_enable(every_n_layers=every)
    try:
        yield
    finally:
        model.activation_checkpointing_disable()
        model.disable_input_require_grads()

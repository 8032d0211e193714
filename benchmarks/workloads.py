"""The real models that the memory benchmark trains, and the ways to checkpoint their blocks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from retape._torch.operators import ATTENTION, MATMUL
from retape.cli.measure import Workload

# name: (Hugging Face name, batch size, tokens or None for images, chunked loss)
MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 512, False),
    "smollm2-chunked": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 512, True),
    "distilgpt2": ("distilbert/distilgpt2", 2, 512, False),
    "distilgpt2-chunked": ("distilbert/distilgpt2", 2, 512, True),
    "resnet50": ("microsoft/resnet-50", 8, None, False),
    "vit": ("google/vit-base-patch16-224", 4, None, False),
}
USUAL = ("smollm2", "distilgpt2", "resnet50", "vit")
BLOCKS = ("LlamaDecoderLayer", "GPT2Block", "ResNetBottleNeckLayer", "ViTLayer", "BertLayer")
EXPENSIVE = MATMUL | ATTENTION | {"convolution"}


def load(name: str, device: torch.device, shape: tuple | None = None) -> Workload:
    source, size, length, chunked = MODELS[name]
    size, length = shape or (size, length)
    torch.manual_seed(0)
    if length is None:
        model = transformers.AutoModelForImageClassification.from_pretrained(source)
        images = torch.randn(size, 3, 224, 224, device=device)
        labels = torch.arange(size, device=device)

        def loss() -> torch.Tensor:
            return model(pixel_values=images, labels=labels).loss
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        tokens = torch.randint(model.config.vocab_size, (size, length), device=device)

        def loss() -> torch.Tensor:
            if not chunked:
                return model(input_ids=tokens, labels=tokens, use_cache=False).loss
            hidden = model.base_model(input_ids=tokens, use_cache=False).last_hidden_state
            return F.linear_cross_entropy(
                hidden[:, :-1].flatten(0, 1),
                model.get_output_embeddings().weight,
                tokens[:, 1:].flatten(),
                options=nn.LinearCrossEntropyOptions(batch_chunk_size=128, chunking_method=None),
            )

    batch = f"batch {size}" if length is None else f"{size} x {length}"
    return Workload(name, batch, model.to(device).train(), loss, device)


@contextmanager
def wrapped(model: nn.Module, wrap: Callable, every: int = 1) -> Iterator[None]:
    """Replace the forward of every n-th block by `wrap(forward)`."""
    blocks = [module for module in model.modules() if type(module).__name__ in BLOCKS][::every]
    assert blocks, "no block of a known class"
    for block in blocks:
        block.forward = wrap(block.forward)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def checkpointed(forward: Callable) -> Callable:
    return functools.partial(checkpoint, forward, use_reentrant=False)


def selective(forward: Callable) -> Callable:
    packets = (getattr(torch.ops.aten, name) for name in EXPENSIVE)
    kept = [packet.default for packet in packets]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    return functools.partial(checkpoint, forward, use_reentrant=False, context_fn=contexts)

"""Small models from configs, on the libraries that people fine-tune with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import fused


class Stack(NamedTuple):
    model: nn.Module
    loss: Callable[[], torch.Tensor]
    blocks: tuple[str, ...]
    """The classes that the library's own gradient checkpointing wraps."""

    @contextmanager
    def checkpointed(self) -> Iterator[None]:
        blocks = [module for module in self.model.modules() if type(module).__name__ in self.blocks]
        usual = [vars(block).get("forward") for block in blocks]
        for block in blocks:
            block.forward = lambda *a, _call=block.forward, **k: checkpoint(
                _call, *a, use_reentrant=False, **k
            )
        try:
            yield
        finally:
            for block, forward in zip(blocks, usual, strict=True):
                vars(block).pop("forward") if forward is None else setattr(
                    block, "forward", forward
                )


def _language(model: nn.Module, tokens: int, block: str) -> Stack:
    ids = torch.randint(model.config.vocab_size, (2, tokens))
    return Stack(model.train(), lambda: model(ids, labels=ids, use_cache=False).loss, (block,))


def _llama(width: int, depth: int) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=depth, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config)


def qlora(width: int, depth: int, tokens: int) -> Stack:
    import bitsandbytes
    import peft

    model = _llama(width, depth)
    for parent in list(model.model.layers.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                sizes = layer.in_features, layer.out_features
                small = bitsandbytes.nn.Linear4bit(*sizes, False, torch.float32, quant_type="nf4")
                small.load_state_dict(layer.state_dict())
                setattr(parent, name, small.to("cpu"))
    model.is_loaded_in_4bit = True
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return _language(peft.get_peft_model(model, config), tokens, "LlamaDecoderLayer")


def experts(width: int, depth: int, tokens: int) -> Stack:
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=width,
        moe_intermediate_size=width,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
    )
    return _language(transformers.Qwen3MoeForCausalLM(config), tokens, "Qwen3MoeDecoderLayer")


def mamba(width: int, depth: int, tokens: int) -> Stack:
    config = transformers.MambaConfig(
        vocab_size=256, hidden_size=width, state_size=8, num_hidden_layers=depth
    )
    return _language(transformers.MambaForCausalLM(config), tokens // 4, "MambaBlock")


def unet(width: int, depth: int, tokens: int) -> Stack:
    import diffusers

    side = max(int(tokens**0.5) * 2 // 4 * 4, 8)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(width // 4, width // 2),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        norm_num_groups=4,
        layers_per_block=max(depth // 6, 1),
    )
    x, text = torch.randn(2, 4, side, side), torch.randn(2, 8, 32)
    blocks = "ResnetBlock2D", "BasicTransformerBlock"
    return Stack(model.train(), lambda: model(x, 10, text).sample.square().mean(), blocks)


def dit(width: int, depth: int, tokens: int) -> Stack:
    import diffusers

    side = 2 * int(tokens**0.5)
    model = diffusers.DiTTransformer2DModel(
        4, width // 4, num_layers=depth, sample_size=side, num_embeds_ada_norm=10
    )
    x, labels = torch.randn(2, 4, side, side), torch.tensor([3, 5])
    blocks = ("BasicTransformerBlock",)
    return Stack(model.train(), lambda: model(x, labels, labels).sample.square().mean(), blocks)


def compiled(width: int, depth: int, tokens: int, backend: str = "inductor") -> Stack:
    model = _llama(width, depth)
    for layer in model.model.layers:
        layer.forward = torch.compile(layer.forward, backend=backend)
    return _language(model, tokens, "LlamaDecoderLayer")


def fused_kernels(width: int, depth: int, tokens: int) -> Stack:
    model, ids = _llama(width, depth).train(), torch.randint(256, (2, tokens))
    fused.fuse(model)

    def loss() -> torch.Tensor:
        return fused.Loss.apply(model(ids, use_cache=False).logits.flatten(0, 1), ids.flatten())

    return Stack(model, loss, ("LlamaDecoderLayer",))


STACKS = {f.__name__: f for f in (qlora, experts, mamba, unet, dit, compiled, fused_kernels)}

"""Any causal language model of transformers, from its default config with every size cut down."""

import contextlib
import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 64
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: """hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim lru_width
        attention_hidden_size embedding_dim input_embedding_size output_embedding_size""",
    24: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner d_ff
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp
        shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size
        dense_intermediate_size""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts
        num_local_experts n_routed_experts moe_num_experts state_size mamba_d_state ssm_state_size
        chunk_size mamba_chunk_size rotary_dim""",
    2: """num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads
        encoder_attention_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads
        linear_num_value_heads attn_layer_period expert_layer_period index_n_heads""",
    16: "head_dim v_head_dim kv_channels kv_lora_rank q_lora_rank global_head_dim index_head_dim",
    8: """qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim
        hidden_size_per_layer_input mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim""",
    7: "sliding_window sliding_window_size attention_chunk_size",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset
        pad_token_id bos_token_id eos_token_id""",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SPECIAL = {
    "xmod": {"default_language": "en_XX"},
    "reformer": {"axial_pos_embds": False},
    "dots1": {"n_shared_experts": 1},
    "modernbert-decoder": {"local_attention": 14},
    "mamba2": {"num_heads": 4},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 7},
    "codegen": {"n_head": 4},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 8},
    "zamba": {"num_hidden_layers": 6},
}


def _settings(config):
    accepted = inspect.signature(type(config).__init__).parameters
    found = {name: size for name, size in SIZES.items() if name in accepted}
    if "qk_rope_head_dim" in found and "head_dim" in found:
        found["head_dim"] = found["qk_rope_head_dim"]
    rates = [name for name in accepted if name.endswith(("drop", "dropout", "dropout_prob"))]
    found |= {name: 0.0 for name in rates if getattr(config, name, None)}
    found |= {name: 0.1 for name in ("initializer_range", "init_std") if name in accepted}
    if "is_decoder" in accepted:
        found["is_decoder"] = True
    for name in config.sub_configs:
        if isinstance(getattr(config, name, None), transformers.PreTrainedConfig):
            part = getattr(config, name)
            found[name] = type(part)(**_settings(part))
    return found


def tiny(name, **changes):
    """Return a model with random weights, in training mode and with no dropout."""
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**_settings(kind()) | SPECIAL.get(name, {}) | changes)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 15_000_000:
        raise ValueError(f"{size} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    with torch.no_grad():  # Layers that start at zero would hide the faults behind them.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05).requires_grad_()
    return model.train(name != "phimoe")  # In training it picks experts at random.


def any_cache(config, size):
    """Return a bounded cache if the model allows one."""
    from retape import RetapeError
    from retape.integrations.transformers import BoundedCache

    with contextlib.suppress(RetapeError):
        return BoundedCache(config, size)
    return transformers.DynamicCache(config=config)

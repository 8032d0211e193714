"""Custom Functions of other libraries whose forward a tape may run again.

Given the same arguments, generators and autocast, each forward here computes the same bits and
changes nothing but the arguments listed with it. An argument is listed if any call can overwrite
it: some forwards do so only for certain strides, or when asked to work in place.

To add a Function, read its forward and all that it calls. It does not belong here if it sums with
atomics, changes Python state that a result depends on, or can run a collective on plain tensors.
"""


def _module(name: str, *pure: str, **writes: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Entries for one module: the classes that overwrite nothing, then those that do."""
    classes = dict.fromkeys(pure, ()) | writes
    return {f"{name}.{cls}": parameters for cls, parameters in classes.items()}


# From a class's module and qualified name to the parameters that its forward overwrites.
KNOWN: dict[str, tuple[str, ...]] = {
    # bitsandbytes 0.51.0
    **_module("bitsandbytes.autograd._functions", MatMul4Bit=("out",)),
    # liger-kernel 0.8.7. On DTensors, its RMS norm and SiLU product can run a collective.
    **_module("liger_kernel.ops.cross_entropy", LigerCrossEntropyFunction=("_input",)),
    **_module("liger_kernel.ops.dyt", "LigerDyTFunction"),
    **_module("liger_kernel.ops.fused_add_rms_norm", "LigerFusedAddRMSNormFunction"),
    **_module("liger_kernel.ops.geglu", "LigerGELUMulFunction"),
    **_module("liger_kernel.ops.layer_norm", "LigerLayerNormFunction"),
    **_module("liger_kernel.ops.llama4_rope", LigerLlama4RopeFunction=("q", "k")),
    **_module("liger_kernel.ops.qwen2vl_mrope", LigerQwen2VLMRopeFunction=("q", "k")),
    **_module("liger_kernel.ops.relu_squared", "LigerReLUSquaredFunction"),
    **_module("liger_kernel.ops.rms_norm", "LigerRMSNormFunction"),
    **_module("liger_kernel.ops.rope", "LigerStridedRopeFunction", LigerRopeFunction=("q", "k")),
    **_module("liger_kernel.ops.softmax", "LigerSoftmaxFunction"),
    **_module("liger_kernel.ops.swiglu", "LigerSiLUMulFunction", "LigerFusedGateUpSiLUMulFunction"),
    # flash-attn 2.8.4 (commit 0251105a)
    **_module(
        "flash_attn.flash_attn_interface",
        "FlashAttnFunc",
        "FlashAttnKVPackedFunc",
        "FlashAttnQKVPackedFunc",
        "FlashAttnVarlenFunc",
        "FlashAttnVarlenKVPackedFunc",
        "FlashAttnVarlenQKVPackedFunc",
    ),
    **_module(
        "flash_attn.layers.rotary",
        ApplyRotaryEmb=("x",),
        ApplyRotaryEmbKV_=("kv",),
        ApplyRotaryEmbQKV_=("qkv",),
    ),
    **_module("flash_attn.ops.triton.layer_norm", LayerNormFn=("out", "residual_out")),
    # apex at commit 6424da3b
    **_module(
        "apex.normalization.fused_layer_norm",
        "FusedLayerNormAffineFunction",
        "FusedLayerNormAffineMixedDtypesFunction",
        "FusedLayerNormFunction",
        "FusedRMSNormAffineFunction",
        "FusedRMSNormAffineMixedDtypesFunction",
        "FusedRMSNormFunction",
    ),
    # mamba-ssm 2.3.2.post1 (commit e9594ce)
    **_module("mamba_ssm.ops.selective_scan_interface", "MambaInnerFn", "SelectiveScanFn"),
    **_module("mamba_ssm.ops.triton.layer_norm", "LayerNormFn"),
    **_module("mamba_ssm.ops.triton.layernorm_gated", "LayerNormFn"),
    # causal-conv1d 1.6.1 (commit 0d2252d)
    **_module("causal_conv1d.causal_conv1d_interface", CausalConv1dFn=("final_states_out",)),
    # flash-linear-attention (fla-core) 0.6.2
    **_module(
        "fla.modules.activations.ops", "SwiGLUFunction", "SwiGLULinearFunction", "SwishFunction"
    ),
    **_module("fla.modules.norm.fused_norm_gate", "LayerNormGatedFunction"),
    **_module("fla.modules.norm.l2norm", "L2NormFunction"),
    **_module("fla.modules.norm.layernorm", "LayerNormFunction"),
    **_module("fla.modules.rotary.ops", RotaryEmbeddingFunction=("x",)),
    # unsloth 2026.10.9
    **_module("unsloth.kernels.cross_entropy_loss", "Fast_CrossEntropyLoss"),
    **_module("unsloth.kernels.layernorm", "Fast_Layernorm"),
    **_module(
        "unsloth.kernels.rope_embedding",
        Fast_RoPE_Embedding=("Q",),
        Fast_RoPE_Embedding_QK=("Q", "K"),
        Fast_RoPE_Embedding_QK_Positions=("Q", "K"),
        Slow_RoPE_Embedding=("Q",),
    ),
    # torchao 0.18.0. On DTensors, its float8 product can run a collective.
    **_module("torchao.float8.float8_linear", "matmul_with_hp_or_float8_args"),
    **_module("torchao.quantization.quantize_.workflows.nf4.nf4_tensor", "LinearNF4"),
    # transformers 5.27.1
    **_module("transformers.models.bloom.modeling_bloom", "GeLUFunction"),
    **_module("transformers.models.phimoe.modeling_phimoe", "PhimoeMultiplier"),
    **_module(
        "transformers.models.recurrent_gemma.modeling_recurrent_gemma", "SqrtBoundDerivative"
    ),
    # peft 0.22.0
    **_module("peft.tuners.c3a.utils", "BlockCircularConvolution"),
    **_module("peft.tuners.loha.layer", "HadaWeight", "HadaWeightCP"),
    **_module("peft.tuners.lora.velora", "VeloraFunction"),
    **_module("peft.tuners.randlora.layer", "UniqueBaseGrad"),
    # trl 1.20.0
    **_module("trl.kernels.chunked_logprob", "ChunkedLogProbFunction"),
    **_module("trl.kernels.logprob_entropy", "_LogProbEntropyFunction"),
}

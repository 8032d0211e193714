"""Rules for the layers of torch and transformers."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from retape.layers.pieces import Affine, FunctionalLinear, LayerCall, Lookup, Operands, ScaleShift
from retape.layers.record import widened
from retape.layers.registry import register_rule


@register_rule(nn.Linear)
def _linear(layer: nn.Linear) -> list[Affine]:
    return [Affine(layer.weight, layer.bias)]


@register_rule("transformers.pytorch_utils.Conv1D")
def _transposed_linear(layer: nn.Linear) -> list[Affine]:
    return [Affine(layer.weight, layer.bias, transposed=True)]


@register_rule(nn.MultiheadAttention)
def _attention(layer: nn.MultiheadAttention) -> list[FunctionalLinear]:
    separate = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    packed = layer.in_proj_weight, layer.in_proj_bias
    return [FunctionalLinear((*packed, *separate, *layer.out_proj.parameters(recurse=False)))]


@register_rule(nn.Conv1d, nn.Conv2d, nn.Conv3d)
def _convolution(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d) -> list[Affine]:
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    operands = patches(layer.kernel_size, layer.stride, layer.padding, layer.dilation, mode)
    return [Affine(layer.weight, layer.bias, operands, groups=layer.groups)]


def patches(
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    mode: str = "constant",
) -> Operands:
    """Return the operands of a convolution: one row for each position of the kernel."""
    rank = len(kernel)
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [] if isinstance(padding, str) else [(p, p) for p in padding]

    def operands(call: LayerCall) -> tuple[Tensor, Tensor]:
        x, grad = call.input, call.grad_output
        if x.dim() == rank + 1:
            x, grad = x[None], grad[None]
        if any(any(pair) for pair in margins):
            x = F.pad(x, [side for pair in reversed(margins) for side in pair], mode)
        # Overlapping views, not copies: (batch, *positions, channels, *kernel).
        for dim in range(rank):
            x = x.unfold(2 + dim, spans[dim], stride[dim])[..., :: dilation[dim]]
        return x.movedim(1, rank + 1), grad.movedim(1, -1)

    return operands


@register_rule(nn.Embedding)
def _embedding(layer: nn.Embedding) -> list[Lookup]:
    return [] if layer.scale_grad_by_freq else [Lookup(layer.weight, padding_idx=layer.padding_idx)]


@register_rule(nn.LayerNorm, nn.RMSNorm)
def _trailing_norm(layer: nn.LayerNorm | nn.RMSNorm) -> list[ScaleShift]:
    shape = list(layer.normalized_shape)

    def normalized(call: LayerCall) -> tuple[Tensor, Tensor]:
        if isinstance(layer, nn.LayerNorm):
            x = F.layer_norm(call.input, shape, eps=layer.eps)
        else:
            x = F.rms_norm(call.input, shape, eps=layer.eps)
        return x, call.grad_output.flatten(-len(shape))

    return [ScaleShift(layer.weight, getattr(layer, "bias", None), normalized)]


@register_rule(nn.GroupNorm)
def _group_norm(layer: nn.GroupNorm) -> list[ScaleShift]:
    operands = _by_channel(lambda x: F.group_norm(x, layer.num_groups, eps=layer.eps))
    return [ScaleShift(layer.weight, layer.bias, operands)]


@register_rule(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
def _batch_norm(layer: nn.BatchNorm1d) -> list[ScaleShift]:
    normalize = _frozen_norm(layer) or (
        lambda x: F.batch_norm(x, None, None, training=True, eps=layer.eps)
    )
    return [ScaleShift(layer.weight, layer.bias, _by_channel(normalize))]


@register_rule(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
def _instance_norm(layer: nn.InstanceNorm1d) -> list[ScaleShift]:
    rank = 1 + isinstance(layer, nn.InstanceNorm2d) + 2 * isinstance(layer, nn.InstanceNorm3d)
    frozen = _frozen_norm(layer) if layer.track_running_stats else None
    batched = _by_channel(frozen or (lambda x: F.instance_norm(x, eps=layer.eps)))

    def operands(call: LayerCall) -> tuple[Tensor, Tensor]:
        if call.input.dim() == rank + 1:
            call = LayerCall((call.input[None],), {}, call.grad_output[None])
        return batched(call)

    return [ScaleShift(layer.weight, layer.bias, operands)]


def _frozen_norm(layer: nn.BatchNorm1d | nn.InstanceNorm1d) -> Callable[[Tensor], Tensor] | None:
    """Return normalization by the running statistics as they are now, if the layer uses them."""
    if layer.training or layer.running_mean is None or layer.running_var is None:
        return None
    mean, variance = layer.running_mean.clone(), layer.running_var.clone()
    return lambda x: F.batch_norm(x, mean.to(x.dtype), variance.to(x.dtype), eps=layer.eps)


def _by_channel(normalize: Callable[[Tensor], Tensor]) -> Operands:
    def operands(call: LayerCall) -> tuple[Tensor, Tensor]:
        return normalize(widened(call.input)).movedim(1, -1), call.grad_output.movedim(1, -1)

    return operands

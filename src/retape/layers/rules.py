"""The table of layer rules, and those for the layers of torch and transformers."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retape._core.errors import UsageError
from retape._torch.module_calls import is_parametrized
from retape._torch.module_hooks import has_global_hooks
from retape.layers.factored import widened
from retape.layers.pieces import (
    Affine,
    FunctionalLinear,
    LayerCall,
    Lookup,
    Operands,
    Piece,
    ScaleShift,
)

Rule = Callable[[Any], Sequence[Piece | FunctionalLinear]]
R = TypeVar("R", bound=Rule)

# The methods and functions whose effect the built-in rules describe.
_METHODS = ("forward", "_conv_forward", "_apply_instance_norm")
_NORMS = ("layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm")
_FUNCTIONS = ("linear", "addmm", "conv1d", "conv2d", "conv3d", "embedding", *_NORMS)

_rules: dict[type | str, Rule] = {}


def register_rule(*layer_types: type[nn.Module] | str) -> Callable[[R], R]:
    """Decorate a function that lists how a layer of one of these types uses its parameters.

    The function takes the layer, just before each captured call, and returns a list of `Affine`,
    `Lookup`, `ScaleShift` or `FunctionalLinear`. Parameters that it leaves out get the general
    fallback. A type may be given by its full dotted name, to avoid importing it. The rule extends
    to subclasses that leave the forward pass alone, and replaces any earlier rule for the type.
    Pruned and parametrized weights get no rule.

    A piece's `operands(call)` returns an input `(*rows, *features)` and a gradient
    `(*rows, outputs)`. The rows are the batch and all positions that share the weights, in any
    order. These rules are built in:

    | Layers | Piece |
    |---|---|
    | `Linear`, `Conv1d` to `Conv3d`, transformers' `Conv1D` | `Affine` |
    | `Embedding` | `Lookup` |
    | `LayerNorm`, `RMSNorm`, `GroupNorm`, `BatchNorm`, `InstanceNorm` | `ScaleShift` |
    | `MultiheadAttention` | `FunctionalLinear` |

    Args:
        *layer_types: module classes, or their dotted names.

    Examples:
        >>> class Sine(nn.Linear):
        ...     def forward(self, x):
        ...         return super().forward(x.sin())
        >>> @register_rule(Sine)
        ... def _(layer):
        ...     return [Affine(layer.weight, layer.bias, lambda c: (c.input.sin(), c.grad_output))]
    """
    for kind in layer_types or (None,):
        if not (isinstance(kind, str) or (isinstance(kind, type) and issubclass(kind, nn.Module))):
            raise UsageError(
                f"register_rule() takes Module classes or their dotted names; got {kind!r}. "
                "Write @register_rule(MyLayer) above the rule."
            )

    def register(rule: R) -> R:
        _rules.update(dict.fromkeys(layer_types, rule))
        _rule_for.cache_clear()
        return rule

    return register


def describe(module: nn.Module) -> tuple[list[Piece], list[Tensor], bool]:
    """Return a module's pieces, the parameters it gives `F.linear`, and whether both are built in.

    The lists are empty if no rule is known to fit.
    """
    rule = _rule_for(type(module))  # type: ignore[arg-type]
    # Merely reading a parametrized weight runs code: spectral norm would take a power step.
    if rule is None or "forward" in vars(module) or is_parametrized(module):
        return [], [], False
    listed = rule(module)
    is_list = isinstance(listed, list | tuple)
    if not is_list or not all(isinstance(piece, Piece | FunctionalLinear) for piece in listed):
        raise UsageError(
            f"The layer rule for {type(module).__name__} returned {type(listed).__name__}. It "
            "must return a list of Affine, Lookup, ScaleShift or FunctionalLinear."
        )
    pieces = [piece for piece in listed if isinstance(piece, Piece)]
    named = [p for x in listed if isinstance(x, FunctionalLinear) for p in x.parameters]
    watched = [p for p in named if p is not None and p.requires_grad]
    methods = [getattr(module, name) for name in _METHODS if hasattr(type(module), name)]
    return pieces, watched, rule.__module__ == __name__ and all(map(_is_original, methods))


def is_overridden(arguments: Sequence[Any]) -> bool:
    """Whether a tensor subclass, a mode, a global hook or a patch may change what a layer does."""
    is_patched = not _are_original(*map(vars(F).get, _FUNCTIONS), *map(vars(torch).get, _FUNCTIONS))
    return is_patched or has_global_hooks() or torch.overrides.has_torch_function(arguments)


@functools.lru_cache(maxsize=1)
def _are_original(*functions: object) -> bool:
    return all(map(_is_original, filter(None, functions)))


def _is_original(function: object) -> bool:
    """Go by the function's globals, which `functools.wraps` does not copy."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return inspect.isbuiltin(function) or home.startswith(("torch.nn.", "transformers."))


@functools.lru_cache(maxsize=512)
def _rule_for(kind: type) -> Rule | None:
    """Return the rule of the nearest base class, unless `kind` overrides its forward pass."""
    for base in kind.__mro__:
        rule = _rules.get(base) or _rules.get(f"{base.__module__}.{base.__qualname__}")
        if rule is not None:
            steps = [name for name in dir(base) if name == "forward" or name.endswith("_forward")]
            lookup = inspect.getattr_static
            return rule if all(lookup(kind, n) is lookup(base, n) for n in steps) else None
    return None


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

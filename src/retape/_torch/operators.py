"""What each operator reads, writes and returns, and whether running it again is safe.

Replay is by allow-list: an operator that is not known to be a pure function of its arguments, with
every output byte defined, is opaque.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMUL = _names("mm bmm addmm baddbmm addbmm mv addmv dot _addmm_activation")
ATTENTION = _names(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
EMPTY = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

# These update running statistics, mostly without saying so in their schema.
_BATCH_NORM = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
_WRITES_STATISTICS = _BATCH_NORM | _names(
    "batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts"
)
_SHAPE_ONLY = _names(
    "zeros_like ones_like full_like new_zeros new_ones new_full rand_like randn_like randint_like"
)
_FILLS = _names(
    "fill zero copy bernoulli normal uniform random exponential cauchy geometric log_normal"
)
_PURE = (
    MATMUL
    | ATTENTION
    | _BATCH_NORM
    | _SHAPE_ONLY
    | _FILLS
    | _names(
        """
        convolution native_layer_norm native_group_norm _fused_rms_norm _weight_norm_interface
        _native_batch_norm_legit_no_training _softmax _log_softmax _safe_softmax glu hardswish
        hardsigmoid hardtanh elu celu softshrink hardshrink _prelu_kernel masked_fill floor_divide
        complex polar _to_copy clone cat stack repeat flip roll tril triu constant_pad_nd
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d embedding gather index index_select index_fill take slice_scatter
        select_scatter diagonal_scatter diag_embed im2col col2im pixel_shuffle pixel_unshuffle
        channel_shuffle avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
        max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
        upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
        grid_sampler_2d sum mean prod var std var_mean std_mean amax amin max min argmax argmin all
        any logsumexp linalg_vector_norm mse_loss arange linspace zeros ones full eye scalar_tensor
        rand randn randint randperm native_dropout
        """
    )
)
# On accelerators these use atomics, or scans whose order varies.
_PURE_ON_CPU = _names("cumsum cumprod scatter scatter_add index_add sort topk")
# Their other outputs are padded, or are workspace.
_FIRST_OUTPUT_ONLY = (ATTENTION - {"_scaled_dot_product_flash_attention_for_cpu"}) | {
    "cudnn_batch_norm",
    "miopen_batch_norm",
}
# These return their input's storage, though their schema has no alias.
_UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes")
_SLOW = _names("gelu tanh erf exp log sin cos mish softplus _softmax _log_softmax _safe_softmax")


@dataclass(frozen=True, slots=True)
class Operator:
    """One overload, analysed once."""

    call: Callable[..., Any]
    name: str
    """As users write it: "aten.add_"."""
    base: str = ""
    """An ATen name without the in-place underscore: "add"."""
    arguments: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    is_view: bool = False
    reshapes_in_place: bool = False
    """Bumps the version counter and leaves the data alone."""
    replayable: bool = False
    ordinary: bool = False
    """Replayable anywhere from its arguments alone, and writes nothing. Most operators are."""
    cpu_only: bool = False
    first_output_only: bool = False
    shape_only: bool = False
    """Reads its first argument's shape and not its elements."""
    fills: bool = False
    seeded: bool = False
    writes_statistics: bool = False
    counts_own_writes: bool = False
    """Version counters rise inside its kernel, if at all, not after it. So with `_foreach_add_`."""
    inherits_autocast: tuple[str, ...] = ()
    """The autocast keys that have no rule for it, and stay on for what its kernel calls."""
    gathers_parameters: bool = False
    returns_gradients: bool = False
    """Computes gradients ahead of backward. Once Python has seen such a tensor's storage, the
    engine no longer dares to accumulate into it in place, which costs a copy."""
    heavy: bool = False
    """Bound by arithmetic, not by memory traffic."""
    slow: bool = False

    def argument(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the named argument of a call, or None where it was left out."""
        if name not in self.arguments:
            return None
        position = self.arguments.index(name)
        return args[position] if position < len(args) else kwargs.get(name)


# By id: hashing an overload runs Python code. The entry keeps its overload alive.
_known: dict[int, tuple[Operator, Any]] = {}


def describe(func: Any) -> Operator:
    try:
        return _known[id(func)][0]
    except KeyError:
        _known[id(func)] = _analyse(func), func
        return _known[id(func)][0]


def _analyse(func: Any) -> Operator:
    if not isinstance(func, torch._ops.OpOverload):
        return Operator(func, f"higher_order.{func.name()}")
    schema, tags, short = func._schema, func.tags, func.overloadpacket.__name__
    base = short.removesuffix("_") if func.namespace == "aten" else ""
    writes = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    if func.namespace == "c10d" and short.endswith("_") and not writes:
        writes = (schema.arguments[0].name,)  # the collectives' schemas do not say so
    reshapes = torch.Tag.inplace_view in tags and not base.startswith("resize")
    pure = base in _PURE or base in _PURE_ON_CPU or (bool(base) and torch.Tag.pointwise in tags)
    replayable = (
        pure
        and writes in ((), ("self",))
        and not base.startswith("_foreach")
        and torch.Tag.nondeterministic_bitwise not in tags
    )
    seeded = torch.Tag.nondeterministic_seeded in tags
    special = seeded or base in _PURE_ON_CPU or base in _SHAPE_ONLY or base in _WRITES_STATISTICS
    return Operator(
        call=func._op if base else func,
        name=f"{func.namespace}.{short}",
        base=base,
        arguments=tuple(a.name for a in schema.arguments),
        writes=() if reshapes else writes,
        is_view=(func.is_view and not writes) or base in _UNDECLARED_VIEWS,
        reshapes_in_place=reshapes,
        replayable=replayable,
        ordinary=replayable and not writes and not special,
        cpu_only=base in _PURE_ON_CPU,
        first_output_only=base in _FIRST_OUTPUT_ONLY,
        shape_only=base in _SHAPE_ONLY,
        fills=base in _FILLS,
        seeded=seeded,
        writes_statistics=base in _WRITES_STATISTICS,
        counts_own_writes=bool(writes) and not _has_kernel(func, "ADInplaceOrView"),
        inherits_autocast=_inherited_autocast(func, base),
        gathers_parameters=func.namespace == "fsdp" and short == "split_with_sizes_copy",
        returns_gradients=short == "_linear_cross_entropy_batch_chunked",
        heavy=base in MATMUL or base in ATTENTION or base == "convolution",
        slow=base in _SLOW,
    )


def _inherited_autocast(func: Any, base: str) -> tuple[str, ...]:
    if base == "_trilinear":
        func = torch.ops.aten.bilinear.default
    elif base or func.namespace in ("prim", "profiler"):
        return ()
    keys = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS")
    return tuple(key for key in keys if not _has_kernel(func, key))


def _has_kernel(func: Any, key: str) -> bool:
    name = func.name()
    registered = torch._C._dispatch_has_kernel(name)
    return registered and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def with_generator(op: Operator) -> Operator | None:
    """Return the overload of `op` that takes the same arguments and a generator, if any."""
    if "generator" in op.arguments:
        return op
    packet = getattr(torch.ops.aten, op.base)
    for overload in packet.overloads():
        twin = describe(getattr(packet, overload))
        if "generator" in twin.arguments and set(twin.arguments) - {"generator"} == {*op.arguments}:
            return twin
    return None

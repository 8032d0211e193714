"""What each operator reads, writes and returns, and whether running it again is safe.

Replay is by allow-list: an operator that is not known to be a pure function of its arguments, with
every output byte defined, is opaque.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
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
_PURE |= _names(
    """
    rsub addr vdot aminmax nansum norm dist renorm rot90 block_diag trace linalg_cross logspace
    tril_indices triu_indices bucketize searchsorted isin count_nonzero masked_scatter
    as_strided_scatter _chunk_cat alias_copy as_strided_copy diagonal_copy expand_copy narrow_copy
    permute_copy squeeze_copy t_copy transpose_copy unfold_copy unsqueeze_copy view_copy
    _unsafe_index _unsafe_masked_index grid_sampler_3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa _upsample_nearest_exact1d _upsample_nearest_exact3d fractional_max_pool2d
    fractional_max_pool3d binary_cross_entropy binary_cross_entropy_with_logits huber_loss
    smooth_l1_loss soft_margin_loss log_sigmoid_forward nll_loss_forward _fft_c2c _fft_c2r _fft_r2c
    _grouped_mm _scaled_mm _int_mm _cdist_forward _pdist_forward _euclidean_dist _trilinear
    _thnn_fused_lstm_cell _thnn_fused_gru_cell
    _softmax_backward_data _log_softmax_backward_data native_layer_norm_backward
    native_dropout_backward elu_backward glu_backward hardshrink_backward hardsigmoid_backward
    hardswish_backward hardtanh_backward leaky_relu_backward log_sigmoid_backward softplus_backward
    softshrink_backward _prelu_kernel_backward select_backward slice_backward diagonal_backward
    masked_scatter_backward mse_loss_backward huber_loss_backward smooth_l1_loss_backward
    binary_cross_entropy_backward nll_loss_backward
    """
)
# Their kernels call products, which autocast may lower.
_LINEAR_ALGEBRA = _names(
    """
    _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd cholesky cholesky_inverse
    cholesky_solve geqrf linalg_cholesky_ex linalg_eig linalg_householder_product linalg_inv_ex
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular lu_unpack ormqr triangular_solve
    """
)
_LOWERED_INSIDE = _LINEAR_ALGEBRA | _names(
    "_trilinear _cdist_forward _euclidean_dist _grouped_mm addr norm dist renorm "
    "binary_cross_entropy_with_logits soft_margin_loss"
)
# On accelerators these use atomics or scans whose order varies, or wait for the device.
PURE_ON_CPU = _LINEAR_ALGEBRA | _names(
    """
    cumsum cumprod logcumsumexp cummax cummin scatter scatter_add scatter_reduce index_add
    index_reduce segment_reduce sort topk kthvalue median nanmedian mode nonzero masked_select
    repeat_interleave _unique2 bincount histc nll_loss2d_forward multi_margin_loss
    multilabel_margin_loss_forward _embedding_bag _ctc_loss mkldnn_rnn_layer convolution_backward
    native_batch_norm_backward native_group_norm_backward embedding_dense_backward unfold_backward
    avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
    _adaptive_avg_pool3d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
    upsample_trilinear3d_backward
    """
)
# A grouped product leaves undefined any rows that no group covers. The other has a workspace.
_LAST_RESORT = _names("_grouped_mm mkldnn_rnn_layer")
# Where an index occurs twice, threads race.
INDEX_WRITES = _names("index_copy index_put _index_put_impl _unsafe_index_put put")
_COMMUNICATION = _names("c10d _c10d_functional c10d_functional _c10d_functional_autograd _dtensor")
_COMMUNICATION |= _names("symm_mem fsdp")
# Their other outputs are padded, or are workspace.
_FIRST_OUTPUT_ONLY = (ATTENTION - {"_scaled_dot_product_flash_attention_for_cpu"}) | {
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "_embedding_bag",
    "_ctc_loss",
}
# These return their input's storage, though their schema has no alias.
_UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes")
_ROCM = torch.version.hip is not None
# What Undo() follows, besides writes.
_UPDATES = _names(
    "index_copy index_add scatter scatter_add scatter_reduce index_put _index_put_impl "
    "slice_scatter select_scatter gather index_select cat"
)


class Copies(IntEnum):
    """When the result is a cast, scaled, padded or repeated copy of one tensor."""

    NEVER = 0
    ALWAYS = 1
    IF_BY_A_NUMBER = 2
    IF_ALL_THE_SAME = 3


class Product(IntEnum):
    """Which formula counts the arithmetic."""

    NONE = 0
    MATMUL = 1
    SUMMED_MATMUL = 2
    CONVOLUTION = 3
    ATTENTION = 4


_COPIES = {
    **dict.fromkeys(_names("clone _to_copy constant_pad_nd repeat"), Copies.ALWAYS),
    **dict.fromkeys(_names("mul div"), Copies.IF_BY_A_NUMBER),
    "cat": Copies.IF_ALL_THE_SAME,
}
_PRODUCTS = {
    **dict.fromkeys(MATMUL, Product.MATMUL),
    **dict.fromkeys(ATTENTION, Product.ATTENTION),
    "addbmm": Product.SUMMED_MATMUL,
    "convolution": Product.CONVOLUTION,
}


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
    only_reads: bool = False
    """Changes neither the data nor the shape of an argument."""
    quick: bool = False
    """Only reads, and has no special case in the recorder, so C++ can record it. Most are."""
    quick_if_untrusted: bool = False
    """Inside a custom Function, where nothing is recorded, C++ need not show it to Python."""
    asks_off_cpu: bool = False
    """On an accelerator, whether it is repeatable depends on flags or arguments."""
    lowered_inside: bool = False
    """Its kernel calls operators that autocast may lower, so it is not replayed from there."""
    conditional: bool = False
    """`repeatability` has to be asked about each call."""
    communicates: bool = False
    last_resort: bool = False
    """Running it again may fail or have side effects, so a budget puts that off."""
    first_output_only: bool = False
    shape_only: bool = False
    """Reads its first argument's shape and not its elements."""
    fills: bool = False
    seeded: bool = False
    dropout: int = -1
    """The position of the rate without which it draws nothing, if it has one."""
    writes_statistics: bool = False
    counts_own_writes: bool = False
    """Version counters rise inside its kernel, if at all, not after it. So with `_foreach_add_`."""
    inherits_autocast: tuple[str, ...] = ()
    """The autocast keys that have no rule for it, and stay on for what its kernel calls."""
    gathers_parameters: bool = False
    returns_gradients: bool = False
    """Computes gradients ahead of backward. Once Python has seen such a tensor's storage, the
    engine no longer dares to accumulate into it in place, which costs a copy."""
    product: Product = Product.NONE
    copies: Copies = Copies.NEVER
    keeps_two_values: bool = False
    """Its copy of a mask is a mask."""
    updates: bool = False

    @property
    def is_self_contained(self) -> bool:
        """Its kernel needs no part of the dispatcher that is off inside a mode."""
        return self.replayable and bool(self.base) and not self.lowered_inside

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


def describe_aten(name: str, overload: str) -> Operator | None:
    """Describe an operator as the dispatcher names it, or return None if Python has no name."""
    func = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
    return None if func is None else describe(func)


def _analyse(func: Any) -> Operator:
    if not isinstance(func, torch._ops.OpOverload):
        return Operator(func, f"higher_order.{func.name()}")
    schema, tags, short = func._schema, func.tags, func.overloadpacket.__name__
    base = short.removesuffix("_") if func.namespace == "aten" else ""
    writes = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    if func.namespace == "c10d" and short.endswith("_") and not writes:
        writes = (schema.arguments[0].name,)  # the collectives' schemas do not say so
    reshapes = torch.Tag.inplace_view in tags and not base.startswith("resize")
    if base:
        listed = base in _PURE or base in PURE_ON_CPU or base in INDEX_WRITES
        pure = listed or torch.Tag.pointwise in tags
    else:
        # Its schema is all that is known of a custom operator.
        pure = not writes and func.namespace not in _COMMUNICATION | {"prim", "profiler"}
    asks_off_cpu = base in PURE_ON_CPU or base == "convolution" or (base in MATMUL and _ROCM)
    replayable = (
        pure
        and writes in ((), ("self",))
        and not base.startswith("_foreach")
        and torch.Tag.nondeterministic_bitwise not in tags
    )
    seeded = torch.Tag.nondeterministic_seeded in tags
    arguments = tuple(a.name for a in schema.arguments)
    dropout = arguments.index("dropout_p") if base in ATTENTION else -1
    only_reads = not (writes or reshapes or base in _WRITES_STATISTICS)
    special = (seeded and dropout < 0) or base in EMPTY | INDEX_WRITES | _LAST_RESORT
    return Operator(
        call=func._op if base else func,
        name=f"{func.namespace}.{short}",
        base=base,
        arguments=arguments,
        writes=() if reshapes else writes,
        is_view=(func.is_view and not writes) or base in _UNDECLARED_VIEWS,
        reshapes_in_place=reshapes,
        replayable=replayable,
        only_reads=only_reads,
        quick=only_reads and not special,
        quick_if_untrusted=only_reads and "generator" not in arguments,
        asks_off_cpu=asks_off_cpu,
        conditional=asks_off_cpu or base in INDEX_WRITES or base in _LOWERED_INSIDE,
        last_resort=not base or base in _LAST_RESORT,
        communicates=func.namespace in _COMMUNICATION,
        lowered_inside=base in _LOWERED_INSIDE,
        first_output_only=base in _FIRST_OUTPUT_ONLY,
        shape_only=base in _SHAPE_ONLY,
        fills=base in _FILLS,
        seeded=seeded,
        dropout=dropout,
        writes_statistics=base in _WRITES_STATISTICS,
        counts_own_writes=bool(writes) and not _has_kernel(func, "ADInplaceOrView"),
        inherits_autocast=_inherited_autocast(func, base),
        gathers_parameters=func.namespace == "fsdp" and short == "split_with_sizes_copy",
        returns_gradients=short == "_linear_cross_entropy_batch_chunked",
        product=_PRODUCTS.get(base, Product.NONE),
        copies=_COPIES.get(base, Copies.NEVER),
        keeps_two_values=base in ("clone", "_to_copy", "mul", "div"),
        updates=base in _UPDATES,
    )


def _inherited_autocast(func: Any, base: str) -> tuple[str, ...]:
    if base == "_trilinear":
        func = torch.ops.aten.bilinear.default
    elif (base and base not in _LOWERED_INSIDE) or func.namespace in ("prim", "profiler"):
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

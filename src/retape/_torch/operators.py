"""What each operator reads, writes and returns, and whether running it again is safe.

Replay is by allow-list: an operator that is not known to be a pure function of its arguments, with
every output byte defined, is opaque.
"""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMUL = _names("mm bmm addmm baddbmm addbmm mv addmv dot _addmm_activation")
ATTENTION = _names(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable"
)
EMPTY = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

# These update running statistics, mostly without saying so in their schema.
_BATCH_NORM = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
_WRITES_STATISTICS = _BATCH_NORM | _names(
    "batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts"
)
_STATISTICS = ("running_mean", "running_var")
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
# Where an index occurs twice, threads race.
INDEX_WRITES = _names("index_copy index_put _index_put_impl _unsafe_index_put put")
_COMMUNICATION = _names("c10d _c10d_functional c10d_functional _c10d_functional_autograd _dtensor")
_COMMUNICATION |= _names("symm_mem fsdp")
_TORCHS_OWN = ("aten", "torch_nn")
# Their other results are seeds, sizes or scratch space.
_USABLE_RESULTS = {
    **dict.fromkeys(_names("cudnn_batch_norm miopen_batch_norm _embedding_bag _ctc_loss"), 1),
    **dict.fromkeys(ATTENTION, 2),
}
# On accelerators, attention pads its log-sum-exp.
_WORKSPACES = {
    **dict.fromkeys(ATTENTION - {"_scaled_dot_product_flash_attention_for_cpu"}, 1),
    "mkldnn_rnn_layer": 3,
}
_OVER_LISTS = _names(
    "_fused_adam _fused_adamw _fused_sgd _fused_adagrad _amp_foreach_non_finite_check_and_unscale"
)
# `torch.use_deterministic_algorithms` gives these a fixed order on an accelerator.
_ORDERED_IF_ASKED = _names(
    "cumsum scatter scatter_add index_add index_copy index_put _index_put_impl"
)
# What Undo() follows, besides writes.
_UPDATES = _names(
    "index_copy index_add scatter scatter_add scatter_reduce index_put _index_put_impl "
    "slice_scatter select_scatter gather index_select cat"
)


# The engine has the members of these enums in the same order, in native/operators.h.


class Repeatable(IntEnum):
    """When a call gives the same bits again on an accelerator. On the CPU, all but NEVER do."""

    NEVER = 0
    ALWAYS = auto()
    ON_CPU = auto()
    IF_ORDERED = auto()
    IF_STABLE = auto()
    PRODUCT = auto()
    CONVOLUTION = auto()


class Copies(IntEnum):
    """When the result is a cast, scaled, padded or repeated copy of one tensor."""

    NEVER = 0
    ALWAYS = auto()
    IF_BY_A_NUMBER = auto()
    IF_ALL_THE_SAME = auto()


class Product(IntEnum):
    """Which formula counts the arithmetic."""

    NONE = 0
    MATMUL = auto()
    SUMMED_MATMUL = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()


class Special(IntEnum):
    """The operators that the recorder has a case for."""

    NONE = 0
    EMPTY = auto()
    BERNOULLI = auto()
    INDEX_COPY = auto()
    INDEX_PUT = auto()
    PUT = auto()
    BATCH_NORM = auto()
    RECURRENCE = auto()
    RESIZE = auto()
    RESHAPE = auto()
    """Raises the version, and leaves the data alone."""
    GATHER_PARAMETERS = auto()
    EARLY_GRADIENTS = auto()
    """Computes gradients ahead of backward. The engine accumulates into such a tensor in place
    only if nothing else holds its storage."""
    COLLECTIVE = auto()
    RECORD_STREAM = auto()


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
_SPECIAL = {
    **dict.fromkeys(EMPTY, Special.EMPTY),
    **dict.fromkeys(_names("index_put _index_put_impl _unsafe_index_put"), Special.INDEX_PUT),
    **dict.fromkeys(_names("resize resize_as"), Special.RESIZE),
    "bernoulli": Special.BERNOULLI,
    "index_copy": Special.INDEX_COPY,
    "put": Special.PUT,
    "native_batch_norm": Special.BATCH_NORM,
    "mkldnn_rnn_layer": Special.RECURRENCE,
    "_linear_cross_entropy_batch_chunked": Special.EARLY_GRADIENTS,
    "record_stream": Special.RECORD_STREAM,
}


@dataclass(frozen=True)
class Operator:
    """One overload, analysed once."""

    name: str
    """As users write it: "aten.add_"."""
    base: str
    """An ATen name without the in-place underscore: "add". Empty for other libraries."""
    writes: tuple[int, ...]
    """The places of the arguments that it writes to."""
    statistics: tuple[int, ...]
    """The places of running statistics, which it writes to in training."""
    repeatable: Repeatable
    copies: Copies
    product: Product
    special: Special
    seeded: bool
    with_generator: str | None
    """The overload that takes the same arguments and a generator, which may be this one."""
    shape_only: bool
    """Reads its first argument's shape and not its elements."""
    fills: bool
    """Writes every element of its first argument, and reads none."""
    usable_results: int
    """How many of its results, from the first on, a replay gives again."""
    workspace: int
    """The place of a result that has undefined gaps, or -1."""
    takes_lists: bool
    """It does the same to each tensor of its lists."""
    lowered_inside: bool
    """Its kernel calls operators that autocast may lower, so it is not replayed from there."""
    keeps_two_values: bool
    """Its copy of a mask is a mask."""
    updates: bool
    """It makes the next state of a buffer, without writing to the old one."""
    pointwise: bool


def describe(qualified: str, overload: str) -> Operator:
    """Describe an operator as the dispatcher names it, such as "aten::add_" and "Tensor"."""
    namespace, short = qualified.split("::")
    packet = getattr(getattr(torch.ops, namespace), short)
    func = getattr(packet, overload or "default")
    base = short.removesuffix("_") if namespace == "aten" else ""
    special = _special(namespace, short, func.tags)
    arguments = func._schema.arguments
    writes = [i for i, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write]
    if namespace == "c10d" and short.endswith("_") and not writes:
        writes = [0]  # the schemas of collectives do not say so
    statistics = [i for i, arg in enumerate(arguments) if arg.name in _STATISTICS]
    seeded = torch.Tag.nondeterministic_seeded in func.tags
    over_lists = base.startswith("_foreach") or (base in _OVER_LISTS and bool(writes))
    return Operator(
        name=f"{namespace}.{short}",
        base=base,
        writes=() if special is Special.RESHAPE else tuple(writes),
        statistics=tuple(statistics) if base in _WRITES_STATISTICS else (),
        repeatable=_repeatable(namespace, base, func.tags, writes),
        copies=_COPIES.get(base, Copies.NEVER),
        product=_PRODUCTS.get(base, Product.NONE),
        special=special,
        seeded=seeded,
        with_generator=_with_generator(packet, func) if seeded and base else None,
        shape_only=base in _SHAPE_ONLY or (base in EMPTY and arguments[0].name == "self"),
        fills=base in _FILLS,
        usable_results=_USABLE_RESULTS.get(base, 2**30),
        workspace=_WORKSPACES.get(base, -1),
        takes_lists=over_lists and str(arguments[0].type) == "List[Tensor]",
        lowered_inside=base in _LOWERED_INSIDE,
        keeps_two_values=base in ("clone", "_to_copy", "mul", "div"),
        updates=base in _UPDATES,
        pointwise=torch.Tag.pointwise in func.tags,
    )


def _special(namespace: str, short: str, tags: list[torch.Tag]) -> Special:
    if namespace == "fsdp" and short == "split_with_sizes_copy":
        return Special.GATHER_PARAMETERS
    if namespace in _COMMUNICATION:
        return Special.COLLECTIVE
    if short.removesuffix("_") in _SPECIAL:
        return _SPECIAL[short.removesuffix("_")] if namespace in _TORCHS_OWN else Special.NONE
    return Special.RESHAPE if torch.Tag.inplace_view in tags else Special.NONE


def _repeatable(namespace: str, base: str, tags: list[torch.Tag], writes: list[int]) -> Repeatable:
    if torch.Tag.nondeterministic_bitwise in tags or base.startswith("_foreach"):
        return Repeatable.NEVER
    if not base:
        # Its schema is all that is known of a custom operator.
        pure = not writes and namespace not in _COMMUNICATION | {"prim", "profiler"}
        return Repeatable.ALWAYS if pure else Repeatable.NEVER
    if writes not in ([], [0]):
        return Repeatable.NEVER
    if base in _ORDERED_IF_ASKED:
        return Repeatable.IF_ORDERED
    if base == "sort":
        return Repeatable.IF_STABLE
    if base in PURE_ON_CPU or base in INDEX_WRITES:
        return Repeatable.ON_CPU
    if base in MATMUL:
        return Repeatable.PRODUCT
    if base == "convolution":
        return Repeatable.CONVOLUTION
    listed = base in _PURE or base in EMPTY or torch.Tag.pointwise in tags
    return Repeatable.ALWAYS if listed else Repeatable.NEVER


def _with_generator(packet: Any, func: Any) -> str | None:
    def typed(overload: Any) -> set[tuple[str, str]]:
        return {(argument.name, str(argument.type)) for argument in overload._schema.arguments}

    for name in packet.overloads():
        arguments = typed(getattr(packet, name))
        others = {argument for argument in arguments if argument[0] != "generator"}
        if others != arguments and typed(func) in (arguments, others):
            return "" if name == "default" else str(name)
    return None

"""Storages, version counters and the kinds of tensor that are plain views of one storage."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_C: Any = torch._C
_Key = _C.DispatchKey
_DEVICES = ("cpu", "cuda", "xpu", "mps")


class Kind(NamedTuple):
    """What the dispatch keys of a plain strided tensor say about it."""

    conj: bool
    neg: bool
    versioned: bool


_kinds: dict[int, Kind | None] = {}


def kind_of(tensor: torch.Tensor) -> Kind | None:
    """Return None for sparse, nested, quantized, meta, wrapped and otherwise special tensors."""
    keys = _C._dispatch_keys(tensor)
    raw = keys.raw_repr()
    try:
        return _kinds[raw]
    except KeyError:
        pass
    kind = None
    if tensor.device.type in _DEVICES:
        plain = _C.DispatchKeySet(_Key.ADInplaceOrView).add(_Key.Conjugate).add(_Key.Negative)
        for prefix in ("", "Autograd", "Autocast"):
            plain = plain.add(_C._parse_dispatch_key(prefix + tensor.device.type.upper()))
        if (keys | plain).raw_repr() == plain.raw_repr():
            kind = Kind(tensor.is_conj(), tensor.is_neg(), not tensor.is_inference())
    _kinds[raw] = kind
    return kind


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    _C._set_conj(tensor, conj)
    _C._set_neg(tensor, neg)


def inner_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the plain tensors that hold the memory of `tensor`, as far as they can be found."""
    special: Any = tensor
    if kind_of(tensor) is not None:
        yield tensor
    elif is_traceable_wrapper_subclass(tensor):
        for name in special.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from inner_tensors(inner)
    elif type(tensor) is torch.Tensor and tensor.is_sparse:
        yield from inner_tensors(special._indices())
        yield from inner_tensors(special._values())


def is_sole_owner(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor uses `storage`, so that letting go of it frees its memory."""
    return bool(_C._storage_Use_Count(storage._cdata) == 1)


def parameter_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the parameter that `tensor` is, or is a view of."""
    for candidate in (tensor, tensor._base):
        # The first two tests spare most tensors Parameter's slow instance check.
        plain = candidate is None or type(candidate) is torch.Tensor
        if not plain and isinstance(candidate, torch.nn.Parameter):
            return candidate
    return None


def version(tensor: torch.Tensor) -> int:
    return tensor._version


@functools.cache
def _nothing(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


def version_watch(tensor: torch.Tensor) -> torch.Tensor:
    """Return an empty tensor that shares the version counter of `tensor`, but not its memory."""
    with _C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False):
        watch = tensor.detach()
    watch.data = _nothing(tensor.device)
    return watch


def with_counter_of(watch: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return an alias of `tensor` that counts its writes on the version counter of `watch`."""
    alias = watch.detach()
    alias.data = tensor
    return alias

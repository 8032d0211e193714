"""Storages, version counters and the kinds of tensor that are plain views of one storage."""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_C: Any = torch._C
_Key = _C.DispatchKey
_use_count: Callable[[int], int] = _C._storage_Use_Count
_COUNTS_WRITES = _Key.ADInplaceOrView
_WITHOUT_MEMORY = ("meta", "xla", "lazy")


class Kind(NamedTuple):
    """What the dispatch keys of a plain strided tensor say about it."""

    conj: bool
    neg: bool
    versioned: bool


_kinds: dict[int, Kind | None] = {}
_keys_of = _C._dispatch_keys


def kind_of(tensor: torch.Tensor) -> Kind | None:
    """Return None for sparse, nested, quantized, meta, wrapped and otherwise special tensors."""
    try:
        return _kinds[_keys_of(tensor).raw_repr()]
    except KeyError:
        keys = _keys_of(tensor)
    kind = None
    if tensor.device.type not in _WITHOUT_MEMORY:
        plain = _C.DispatchKeySet(_Key.ADInplaceOrView).add(_Key.Conjugate).add(_Key.Negative)
        backend = _C._dispatch_key_for_device(tensor.device.type)
        for prefix in ("", "Autograd", "Autocast"):
            key = _C._parse_dispatch_key(prefix + backend)
            plain = plain if key is None else plain.add(key)
        if (keys | plain).raw_repr() == plain.raw_repr():
            kind = Kind(tensor.is_conj(), tensor.is_neg(), not tensor.is_inference())
    _kinds[keys.raw_repr()] = kind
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
            inner = getattr(tensor, name)
            if isinstance(inner, torch.Tensor):
                yield from inner_tensors(inner)
    elif type(tensor) is torch.Tensor and tensor.is_sparse:
        yield from inner_tensors(special._indices())
        yield from inner_tensors(special._values())


def tensors_using(storage: torch.UntypedStorage) -> int:
    """Count the tensors that would keep the memory of `storage` alive without this object."""
    return _use_count(storage._cdata) - 1


def is_sole_user(tensor: torch.Tensor) -> bool:
    """Whether nothing else leads to the memory of `tensor`: no tensor, and no storage object."""
    unshared = torch.empty(0, device="cpu")
    own, least = (sys.getrefcount(x.untyped_storage()) for x in (tensor, unshared))
    return own <= least and tensors_using(tensor.untyped_storage()) == 1


def memory_at(address: int, nbytes: int) -> memoryview:
    """View host memory, which the caller has to keep alive."""
    return _view(address, nbytes, _WRITABLE)


# A ctypes array would make a new class for each length.
_view: Callable[[int, int, int], memoryview] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_WRITABLE = 0x200


def parameter_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the parameter that `tensor` is, or is a view of."""
    for candidate in (tensor, tensor._base):
        # The first two tests spare most tensors Parameter's slow instance check.
        plain = candidate is None or type(candidate) is torch.Tensor
        if not plain and isinstance(candidate, torch.nn.Parameter):
            return candidate
    return None


version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


@functools.cache
def _nothing(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False), _C._DisableTorchDispatch():
        return torch.empty(0, device=device)


def version_watch(tensor: torch.Tensor) -> torch.Tensor:
    """Return an empty tensor that shares the version counter of `tensor`, but not its memory."""
    # A subclass would make the result a view of a second alias.
    with _C._SetExcludeDispatchKeyGuard(_COUNTS_WRITES, False), _C.DisableTorchFunctionSubclass():
        watch = tensor.detach()
    watch.data = _nothing(watch.device)
    return watch


def with_counter_of(watch: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return an alias of `tensor` that counts its writes on the version counter of `watch`."""
    alias = watch.detach()
    alias.data = tensor
    return alias


def release_cached_pinned_memory() -> None:
    # Before torch 2.13 only CUDA has this, under another name.
    older = getattr(_C, "_host_emptyCache", lambda: None)
    getattr(torch.accelerator, "empty_host_cache", older)()

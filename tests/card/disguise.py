"""The Python side of the card: what a CUDA build of torch has, and a CPU-only build lacks.

Where it can, this supplies the missing functions of `torch._C`, so that `torch.cuda` runs its own
code on top of them.
"""

import enum
import json
import types

import torch
from torch import _C, accelerator

from tests.card import library


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", index_of(device)), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)


class Runtime:
    """What `torch.cuda.cudart()` returns."""

    cudaError = enum.IntEnum("cudaError", {"success": 0, "invalid_value": 1})

    def cudaGetErrorString(self, error):
        return error.name

    def cudaMemGetInfo(self, device):
        return accelerator.get_memory_info(device)

    def cudaHostRegister(self, address, size, flags):
        return self.cudaError(not library.load().card_pin(address, size))

    def cudaHostUnregister(self, address):
        return self.cudaError(not library.load().card_unpin(address))


def index_of(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _C._accelerator_getDeviceIndex() if index is None or index < 0 else index


def properties(device):
    return types.SimpleNamespace(
        name="Simulated card",
        major=8,
        minor=0,
        multi_processor_count=108,
        total_memory=library.settings().capacity[device],
    )


def current_stream(device):
    stream = _C._accelerator_getStream(index_of(device))
    return stream.stream_id, stream.device_index, stream.device_type


def exchange_device(device):
    return -1 if device < 0 else _C._accelerator_exchangeDevice(device)


def set_fraction(fraction, device):
    library.settings().fraction[device] = fraction


def make_default_generators(name):
    generators = tuple(torch.Generator(f"{name}:{index}") for index in range(library.DEVICES))
    for generator in generators:
        library.load().card_set_default_generator(generator._cdata)
    return generators


def pose_as_cuda():
    vars(_C).update(
        _cuda_getDeviceCount=lambda: library.DEVICES,
        _cuda_getDevice=_C._accelerator_getDeviceIndex,
        _cuda_setDevice=_C._accelerator_setDeviceIndex,
        _cuda_synchronize=lambda: _C._accelerator_synchronizeDevice(index_of(None)),
        _cuda_getCurrentStream=current_stream,
        _cuda_getCurrentRawStream=lambda device: current_stream(device)[0],
        _cuda_getDefaultStream=lambda device: (0, *current_stream(device)[1:]),
        _cuda_setStream=lambda **identity: _C._accelerator_setStream(torch.Stream(**identity)),
        _cuda_emptyCache=_C._accelerator_emptyCache,
        _cuda_memoryStats=_C._accelerator_getDeviceStats,
        _cuda_resetPeakMemoryStats=_C._accelerator_resetPeakStats,
        _cuda_resetAccumulatedMemoryStats=_C._accelerator_resetAccumulatedStats,
        _cuda_getMemoryFraction=lambda device: library.settings().fraction[device],
        _cuda_setMemoryFraction=set_fraction,
        _cuda_getAllocatorBackend=lambda: (
            "cudaMallocAsync" if library.settings().malloc_async_statistics else "native"
        ),
        _cuda_hostMemoryStats=lambda: json.loads(library.load().card_pinned_statistics()),
        _cuda_getArchFlags=lambda: "sm_80",
        _cuda_canDeviceAccessPeer=lambda device, peer: device != peer,
        _host_emptyCache=lambda: _C._accelerator_emptyHostCache(),
    )
    vars(torch.cuda).update(
        _initialized=True,
        _cudart=Runtime(),
        _get_device_properties=properties,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda device: exchange_device(device),  # Dynamo needs two
        Stream=Stream,
        Event=Event,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: library.settings().capturing
    torch.cuda.default_generators = make_default_generators("cuda")
    support_storages()


def support_storages():
    """Making and resizing a CUDA storage from Python is compiled out of a CPU-only build."""
    base = _C.StorageBase

    def new(cls, *args, device=None, **kwargs):
        if device is None:
            return base.__new__(cls, *args, **kwargs)
        if torch.device(device).type != "cuda":
            return base.__new__(cls, *args, device=device, **kwargs)
        return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()

    def resize_(storage, nbytes):
        if storage.device.type != "cuda" or not storage.resizable():
            return base.resize_(storage, nbytes)
        if not library.load().card_resize_storage(storage._cdata, nbytes):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
        return storage

    torch.UntypedStorage.__new__ = new
    torch.UntypedStorage.resize_ = resize_


def pose_as_backend(name):
    """Give it no more than torch asks of such a module. The rest is in `torch.accelerator`."""
    torch.utils.rename_privateuse1_backend(name)
    module = types.ModuleType(f"torch.{name}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: library.DEVICES,
        current_device=_C._accelerator_getDeviceIndex,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: generators[index_of(device)].get_state(),
        set_rng_state=lambda state, device=None: generators[index_of(device)].set_state(state),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
    )
    torch._register_device_module(name, module)
    generators = make_default_generators(name)


def apply(name):
    if name == "cuda":
        pose_as_cuda()
    else:
        pose_as_backend(name)

"""The bytes that malloc has handed out. Unlike RSS, they fall when memory is freed."""

import ctypes
import platform

import psutil


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, with names for the two of its ten fields that are in use."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def heap_in_use() -> int:
    library = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if not hasattr(library, "mallinfo2"):
        return psutil.Process().memory_info().rss
    library.mallinfo2.restype = _MallocInfo
    info = library.mallinfo2()
    return info.allocated + info.mapped

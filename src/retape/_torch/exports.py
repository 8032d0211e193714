"""A callback for each tensor that is exported through DLPack or CUDA's array interface."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack

_C: Any = torch._C


@functools.cache
def on_export(callback: Callable[[torch.Tensor], None]) -> None:
    """Call `callback` before each export, for as long as the process lives."""
    places = [(_C, "_to_dlpack"), (_C, "_to_dlpack_versioned")]
    for owner, name in (*places, (torch, "to_dlpack"), (torch.utils.dlpack, "to_dlpack")):
        setattr(owner, name, _announcing(getattr(owner, name), callback))
    name = "__cuda_array_interface__"
    setattr(torch.Tensor, name, property(_announcing(getattr(torch.Tensor, name).fget, callback)))


def _announcing(export: Callable[..., Any], callback: Callable[[torch.Tensor], None]) -> Any:
    @functools.wraps(export)
    def announced(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        callback(tensor)
        return export(tensor, *args, **kwargs)

    return announced

"""Names for tensors. Whoever is packing saved tensors on this thread listens for them."""

import threading
from typing import Any, Protocol, TypeVar

import torch

from retape._core.errors import UsageError

T = TypeVar("T", bound=torch.Tensor)


class Listener(Protocol):
    """Receives the tags that are set while it is active."""

    def tag(self, tensor: torch.Tensor, name: str, fields: dict[str, Any], quiet: bool) -> None:
        """Name `tensor`. Unless `quiet`, warn later if no saved tensor carried the name."""


class _Active(threading.local):
    listener: Listener | None = None


active = _Active()


def tag(tensor: T, name: str, /, **fields: Any) -> T:
    """Name the elements of `tensor`, until they are next written, and return `tensor` itself.

    Views of those elements inherit the name. Their siblings in one storage do not, so `k` can be
    told from `q` and `v` after a `chunk`. A cast, scaled, padded or repeated copy has the name in
    `info.derived_from`. Identity rests on storages and writes, so equal tensors are not confused.

    The tag may come before or after the operator that saves the tensor. Outside a `Tape` or
    `saved_tensors_hooks` block, and in compiled code, this does nothing.

    Args:
        tensor: The tensor to name.
        name: What rules match with `tag=`, and hooks find in `info.tag`.
        **fields: Anything else, which reaches hooks and rules as `info.tags[name]`.

    Example:
        ```py
        keys = retape.tag(self.key(x), "keys", layer=3)
        ```
    """
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"tag() takes a tensor first, then its name; got {type(tensor).__name__}.")
    if not isinstance(name, str) or not name:
        raise UsageError(f"A tag's name must be a non-empty string, such as 'keys'; got {name!r}.")
    if not torch.compiler.is_compiling() and active.listener is not None:
        active.listener.tag(tensor, name, fields, False)
    return tensor

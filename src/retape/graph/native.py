"""The C++ extension, or one warning about doing without it."""

import functools
import threading
import warnings
from types import ModuleType

from retape._core.errors import RetapeWarning

_lock = threading.Lock()


def extension() -> ModuleType | None:
    """Return the extension, building it if need be. The first failure to do so is a warning."""
    with _lock:
        module, unreported = _load()
        reason = unreported.pop() if unreported else None
    if reason is not None:
        warnings.warn(
            "retape is masking gradients instead of cutting the graph. Gradients are the same, but "
            "time and memory are not reclaimed: backward still walks the history behind a cut, and "
            "fails if that has been freed or changed in place. Cutting needs a small C++ "
            f"extension, and {reason}",
            RetapeWarning,
            stacklevel=3,
        )
    return module


@functools.cache
def _load() -> tuple[ModuleType | None, list[str]]:
    from retape._torch.extension import Unavailable, load

    try:
        return load("edges"), []
    except Unavailable as error:
        return None, [str(error)]

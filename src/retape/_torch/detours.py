"""Functions that take another route under a dispatch mode, and so round differently.

They ask `isTensorSubclassLike`, which any mode makes true, before the mode sees an operator.
"""

from typing import Any

import torch

from retape._torch.modes import was_autocasting

_C: Any = torch._C
_VALUES_ONLY = {"_linalg_svd": "linalg.svdvals", "_linalg_eigh": "linalg.eigvalsh"}
WITHOUT_AUTOCAST = "linalg_pinv"
"""`pinverse` turns autocast off and calls this. A mode cannot tell that from a direct call."""
SIGNS = frozenset({*_VALUES_ONLY, "cumprod", WITHOUT_AUTOCAST})
"""The operators that such a route calls."""


def taken_by(base: str, args: Any) -> str | None:
    """Name the function whose other route may have led to this call of one of `SIGNS`."""
    if base == WITHOUT_AUTOCAST:
        return "linalg.pinv under autocast" if was_autocasting() else None
    if base in _VALUES_ONLY:
        needs_vectors = args[0].requires_grad and torch.is_grad_enabled()
        return None if needs_vectors else f"{_VALUES_ONLY[base]} without gradients"
    node = _C._current_autograd_node()
    is_product = node is not None and node.name().startswith("ProdBackward")
    return "the backward formula of prod" if is_product else None

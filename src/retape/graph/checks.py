"""The check of their context that `cut`, `Window` and `ContinuousBatch` share."""

import torch

from retape._core.errors import RetapeError


def refuse_compilation(what: str) -> None:
    """Raise an error if torch.compile is tracing the caller."""
    if torch.compiler.is_compiling():
        # A plain `raise` would only make the compiler give up on this frame and run it eagerly.
        torch.compiler.disable(_raise_compiled)(what)


def _raise_compiled(what: str) -> None:
    raise RetapeError(
        f"{what} was called inside torch.compile. A compiled region is one autograd node, so uses "
        "inside it would bypass the cut. Compile the cell alone, and make this call outside it."
    )

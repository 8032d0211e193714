"""What the callbacks of both trainers do alike."""

from contextlib import ExitStack

from torch import nn

from retape._core.errors import UsageError
from retape.saved.tape import Tape


def tape_or_default(tape: Tape | None) -> Tape:
    if tape is not None and not isinstance(tape, Tape):
        raise UsageError(
            f'TapeCallback takes a Tape, such as Tape(peak="20GiB"), or nothing, not {tape!r}.'
        )
    return Tape(peak="auto") if tape is None else tape


def pause_checkpointing(model: nn.Module, undo: ExitStack) -> None:
    """Switch off the gradient checkpointing of Hugging Face modules, until `undo` is closed."""
    for module in model.modules():
        if getattr(module, "gradient_checkpointing", False) is True:
            _switch_off(module, "gradient_checkpointing", undo)
            # Checkpointing suppresses the cache, which would pin every key and value.
            _switch_off(getattr(module, "config", None), "use_cache", undo)


def _switch_off(owner: object, flag: str, undo: ExitStack) -> None:
    if getattr(owner, flag, False):
        setattr(owner, flag, False)
        undo.callback(setattr, owner, flag, True)

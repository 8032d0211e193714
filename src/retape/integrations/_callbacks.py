"""What the callbacks of both trainers do alike."""

from contextlib import ExitStack

from torch import nn

from retape._core.errors import UsageError
from retape.saved.attach import is_compiled
from retape.saved.tape import Tape


def tape_or_default(tape: Tape | None) -> Tape:
    if tape is not None and not isinstance(tape, Tape):
        raise UsageError(
            f'TapeCallback takes a Tape, such as Tape(peak="20GiB"), or nothing, not {tape!r}.'
        )
    return Tape(peak="auto") if tape is None else tape


def pause_checkpointing(module: nn.Module, undo: ExitStack, is_block: bool = False) -> None:
    """Switch off the gradient checkpointing of Hugging Face modules, until `undo` is closed."""
    if is_compiled(module) and not is_block:
        return  # It is one recipe, so checkpointing divides it and the tape cannot.
    if _checkpoints(module):
        _switch_off(module, "gradient_checkpointing", undo)
        # Checkpointing suppresses the cache, which would pin every key and value.
        _switch_off(getattr(module, "config", None), "use_cache", undo)
    for child in module.children():
        pause_checkpointing(child, undo, is_block or isinstance(module, nn.ModuleList))


def _checkpoints(module: nn.Module) -> bool:
    """Wrappers pass on the attributes of what they wrap, so those are not asked for."""
    flag = "gradient_checkpointing"
    return vars(module).get(flag, getattr(type(module), flag, False)) is True


def _switch_off(owner: object, flag: str, undo: ExitStack) -> None:
    if getattr(owner, flag, False):
        setattr(owner, flag, False)
        undo.callback(setattr, owner, flag, True)

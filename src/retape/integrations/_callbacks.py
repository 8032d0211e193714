"""The part of `TapeCallback` that is the same for every trainer."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

from torch import nn

from retape._core.errors import RetapeError, UsageError
from retape._core.tags import active
from retape.saved.attach import close_block, is_compiled, open_block
from retape.saved.policies.offload import Offload
from retape.saved.tape import Tape

Spill = Literal["cpu", "disk", False] | Offload | None

_COMPILED = (
    "The model is compiled as a whole, so TapeCallback keeps its gradient checkpointing: a tape "
    "cannot recompute a part of one compiled graph. Leave checkpointing on. For the tape to take "
    "over, compile each layer instead of the model, as in "
    "`for layer in model.model.layers: layer.compile()`, and leave out torch_compile=True."
)


class Callback:
    """The arguments of a `TapeCallback`, and the parts of a run that it puts under a tape."""

    def __init__(
        self, tape: Tape | None = None, *, peak: int | str | None = None, spill: Spill = None
    ) -> None:
        if tape is None:
            tape = Tape(peak="auto" if peak is None else peak, spill=spill)
        elif not isinstance(tape, Tape):
            raise UsageError(
                f'TapeCallback takes a Tape, or a limit as in peak="20GiB", not {tape!r}.'
            )
        elif peak is not None or spill is not None:
            raise UsageError(
                "TapeCallback was given a tape, which has limits of its own, and also peak= or "
                "spill=. Give those to the Tape."
            )
        self.tape = tape
        # A twin with the same limit leaves the report and the plan of `tape` to training.
        self._evaluation_tape = copy.copy(tape)
        self._evaluation_tape._backend.settings = tape._backend.settings
        self._has_paused = False

    def _take_over(self, model: nn.Module, undo: ExitStack, compiled: bool = False) -> None:
        """Under a limit, switch off the checkpointing of Hugging Face modules until `undo` ends."""
        if not self.tape._backend.settings.is_limited:
            return
        for module, must_stay in _checkpointed(model, compiled):
            if must_stay:
                self.tape._backend.warn_once(_COMPILED, "unmanaged")
                continue
            _switch(module, "gradient_checkpointing", False, undo)
            # Checkpointing suppresses the cache, which would pin every key and value.
            if getattr(getattr(module, "config", None), "use_cache", False):
                _switch(module.config, "use_cache", False, undo)
            _switch(self, "_has_paused", True, undo)

    def _refuse_overwritten_save(self) -> None:
        """Refuse a model that counts on a checkpoint's second run to refill a shared buffer."""
        found = self.tape._backend.overwritten_save() if self._has_paused else None
        if found is not None:
            raise RetapeError(
                "This model relies on gradient checkpointing, which TapeCallback switches off, for "
                "its gradients to be right. A tensor that backward needs was overwritten: "
                f"{found}. If layers share one buffer for their weights, give each its own, since "
                "peak= moves weights by itself. Otherwise train without the callback."
            )

    @contextmanager
    def _evaluating(self, model: nn.Module) -> Iterator[None]:
        """Keep a peak through work that no backward pass follows."""
        tape = self._evaluation_tape
        if not has_peak(tape) or is_taping():
            yield
            return
        try:
            with block(tape, model):
                yield
        finally:
            tape._backend.after_step()  # No optimizer will end this step.


def has_peak(tape: Tape) -> bool:
    return tape._backend.settings.peak is not None


def is_taping() -> bool:
    return active.listener is not None


@contextmanager
def block(tape: Tape, model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        open_block(tape, model)
        stack.push(lambda _, error, __: close_block(tape, error))
        yield


def _checkpointed(
    module: nn.Module, compiled: bool, is_layer: bool = False
) -> Iterator[tuple[nn.Module, bool]]:
    """Yield each module that checkpoints, and whether it is in a model compiled as a whole."""
    compiled = compiled or (is_compiled(module) and not is_layer)
    # Wrappers pass on the attributes of what they wrap, so `getattr` would find those too.
    flag = "gradient_checkpointing"
    if vars(module).get(flag, getattr(type(module), flag, False)) is True:
        yield module, compiled
    for child in module.children():
        yield from _checkpointed(child, compiled, is_layer or isinstance(module, nn.ModuleList))


def _switch(owner: object, name: str, value: bool, undo: ExitStack) -> None:
    if getattr(owner, name) != value:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

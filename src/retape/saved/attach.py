"""Running every call of a model under a tape, for code that does not own its training loop.

The tape goes where `Module.compile` puts its function. Unlike a pair of hooks, that surrounds the
module's other hooks, is left out of copies and pickles, and is unwound on Ctrl-C.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from retape._core.errors import RetapeError, UsageError
from retape._core.tags import active
from retape._torch import call_stack, modes
from retape.saved.backend import Backend, Block
from retape.saved.info import hooks_name


class Tape(Protocol):
    """What is needed here of `retape.Tape`."""

    _model: torch.nn.Module | None
    _backend: Backend
    _blocks_opened: int

    def _open(self, model: torch.nn.Module | None) -> None: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...


DATA_PARALLEL = (
    "nn.DataParallel runs copies of the model in threads of its own, where a tape cannot follow. "
    "Use one process per device, with torchrun and DistributedDataParallel or fully_shard."
)
_UNTAPED = "The model that a tape is attached to is running without it"
_NEVER_CALLED = (
    f"{_UNTAPED}: it has been trained for two steps that the tape did not see. It covers "
    "`model(...)`, but not `model.forward(...)`, and not a call from a compiled function or "
    "module. Attach to the outermost module, or use `with tape:`."
)
_LIGHTNING = (
    f"{_UNTAPED}: Lightning calls `training_step`, and not the module. In place of attach(), give "
    "the Trainer callbacks=[TapeCallback(tape)], from retape.integrations.lightning or "
    "retape.integrations.pytorch_lightning."
)


def is_data_parallel(model: torch.nn.Module | None) -> bool:
    return isinstance(model, torch.nn.DataParallel) and len(model.device_ids) > 1


def is_compiled(module: torch.nn.Module) -> bool:
    call = call_stack.call_override(module)
    compiled = call.compiled if isinstance(call, _Call) else call
    return compiled is not None or call_stack.is_compiled(vars(module).get("forward"))


class Attachment:
    """What `Tape.attach` returns. `remove()` undoes it, and so does leaving it as a context."""

    def __init__(self, tape: Tape, model: torch.nn.Module) -> None:
        if is_data_parallel(model):
            raise UsageError(DATA_PARALLEL)
        if isinstance(call_stack.call_override(model), _Call):
            raise RetapeError(
                "This model already has a tape attached. Call remove() on what attach() returned."
            )
        self._tape, self._model, self._removed = tape, weakref.ref(model), False
        self._idle: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()
        """For each optimizer, the tape's count of blocks, and the steps taken at that count."""
        tape._backend.step_watchers.add(self)
        tape._backend.follow_optimizers()
        self._install()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Notice a model that is trained while no block opens. No hook sees a compiled call."""
        model, tape = self._model(), self._tape
        if model is None or self._removed:
            return
        # Lightning makes its gradients inside the optimizer's step.
        is_lightning = any(kind.__name__ == "LightningModule" for kind in type(model).__mro__)
        blocks, steps = self._idle.get(optimizer, (0, 0))
        if blocks != tape._blocks_opened:
            blocks, steps = tape._blocks_opened, 0
        elif steps < 2:  # the gradients of one step may be older than the attachment
            trained = {id(p) for p in model.parameters() if is_lightning or p.grad is not None}
            groups = optimizer.param_groups
            steps += any(id(p) in trained for group in groups for p in group["params"])
        self._idle[optimizer] = blocks, steps
        if steps == 2:
            tape._backend.warn_once(_LIGHTNING if is_lightning else _NEVER_CALLED, _UNTAPED)

    def _install(self) -> None:
        model = self._model()
        if model is not None and not self._removed:
            current = call_stack.call_override(model)
            if not isinstance(current, _Call):
                call_stack.set_call_override(model, _Call(self, current))

    def remove(self) -> None:
        """Detach the tape. Graphs that it recorded can still run backward."""
        model, self._removed = self._model(), True
        call = None if model is None else call_stack.call_override(model)
        if model is not None and isinstance(call, _Call) and call.attachment is self:
            call_stack.set_call_override(model, call.compiled)

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class _Call:
    def __init__(self, attachment: Attachment, compiled: Callable[..., Any] | None) -> None:
        self.attachment, self.compiled = attachment, compiled

    @modes.compile_callees_only
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # inlined in a larger graph, which has no room for a tape
            model = self.attachment._model()
            assert model is not None
            return call_stack.ordinary_call(model)(*args, **kwargs)
        call, model = self._choose(call_stack.called_module())
        if model is None:
            return call(*args, **kwargs)
        tape = self.attachment._tape
        try:
            open_block(tape, model)
            out = call(*args, **kwargs)
            close_block(tape)
        except BaseException as error:
            close_block(tape, error)
            raise
        return out

    @modes.never_compile
    def _choose(
        self, called: torch.nn.Module | None
    ) -> tuple[Callable[..., Any], torch.nn.Module | None]:
        """Return what to run, and the model if a block is to be opened for it."""
        tape, model = self.attachment._tape, self.attachment._model()
        if called is not None and called is not model:
            if call_stack.is_replica(called) and torch.is_grad_enabled():
                raise RetapeError(DATA_PARALLEL)
            return call_stack.ordinary_call(called), None
        assert model is not None
        call = self.compiled or call_stack.ordinary_call(model)
        if wants_block(tape):
            return call, model
        hook = modes.top_pack_hook()
        # In backward this is a checkpoint's second run, whose first has been reported.
        if hook is not None and _saves_outside(tape) and modes.backward_id() == -1:
            tape._backend.warn_once(
                f"{_UNTAPED}, because it is called under the saved-tensor {hooks_name(hook)}. Turn "
                "that off, since the tape does the job of checkpointing and offloading, or remove "
                "the tape.",
                _UNTAPED,
            )
        return call, None

    def __reduce__(self) -> tuple[Any, ...]:
        # Most modules leave this attribute out of their state; recurrent ones do not.
        return type(None), ()

    def __del__(self) -> None:
        # `model.compile()` overwrites the slot. Losing the tape unnoticed would cost the memory.
        self.attachment._install()


def wants_block(tape: Tape) -> bool:
    """Whether a forward pass that starts now is for `tape`. It may run inside a backward pass."""
    # Saves under other hooks stay theirs. A checkpoint pairs them by number with those of its
    # second run, so taking some away would hand backward the wrong tensors.
    block = active.listener
    own_hook = block.pack if isinstance(block, Block) else None
    return _saves_outside(tape) and modes.top_pack_hook() is own_hook


def _saves_outside(tape: Tape) -> bool:
    """Whether saves would be made now, outside the blocks of `tape` and of its twins."""
    block = active.listener
    is_inside = isinstance(block, Block) and block.backend.settings is tape._backend.settings
    return torch.is_grad_enabled() and not call_stack.is_jit_tracing() and not is_inside


@modes.never_compile
def open_block(tape: Tape, model: torch.nn.Module) -> None:
    """Enter `tape`, naming saves after the modules of `model` unless it has a model of its own."""
    tape._open(model if tape._model is None else tape._model)


@modes.never_compile
def close_block(tape: Tape, error: BaseException | None = None) -> None:
    tape.__exit__(None if error is None else type(error), error, None)

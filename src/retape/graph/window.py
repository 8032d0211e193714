"""`Window`: truncated backpropagation through time, with overlap.

This is the scheme of Williams and Peng, "An Efficient Gradient-Based Algorithm for On-Line
Training of Recurrent Network Trajectories" (1990), with no step run twice.
"""

import weakref
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch

from retape._core import pytree
from retape._core.counts import whole_number
from retape._core.errors import RetapeError, UsageError
from retape._torch import edges
from retape._torch.storage import version
from retape.graph import checks, native
from retape.graph.history import History
from retape.graph.push_checks import PushChecks
from retape.graph.state import (
    cache_tensors,
    flatten_state,
    is_cache,
    map_cache,
    reset_rows,
    row_mask,
)

State = TypeVar("State")


class Window:
    """Lets gradients reach back through the last `steps` pushes, and frees what is older.

    Weights may be updated while the window is open. Each step's gradient uses the weights that
    the step ran with: saved weights are copied once for each update, and a copy is freed with its
    last step. A step under `checkpoint`, or in a Tape block or other saved-tensor hooks of its own,
    reads the weights themselves. `backward` then puts the old values back while it passes through.
    That takes a copy of all trained weights for each update in the window, and keeps backward on
    one thread. For such a step from before an update, these are errors: a plain `loss.backward()`,
    compiled autograd, and sparse, sharded or subclassed weights.

    A checkpointed step also gets back its modules' buffers and attributes. It is an error if its
    frozen parameters, or tensors of over 65,536 elements, have changed, or if it calls a module
    twice with different attributes: pass those as arguments. A Function whose backward overwrites
    what it saved, as some fused kernels do, must be checkpointed to be passed twice. A compiled
    cell that has run an ordinary backward, or has dynamic shapes, needs
    `torch._functorch.config.donated_buffer = False`.

    A window can be entered again, and carries on where it was left. A copy or pickle of it starts
    empty. `push` and `backward` are errors outside the block, in backward and in `torch.compile`.

    Args:
        steps: How many pushes a gradient reaches back through.

    Example:
        ```python
        cell = torch.nn.GRUCell(4, 8)
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)

        state, loss = None, 0
        with retape.Window(steps=15) as window:
            for t, x in enumerate(torch.randn(30, 2, 4), 1):
                state = window.push(cell(x, state))
                loss = loss + state.square().mean()
                if t % 5 == 0:
                    window.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                    loss = 0
        ```
    """

    def __init__(self, steps: int) -> None:
        self._steps = whole_number(steps, "steps")
        self._history = History()
        self._recording: AbstractContextManager[None] | None = None
        self._caches: list[weakref.ref[Any]] = []  # Those of the latest push.
        self._checks = PushChecks()

    @property
    def steps(self) -> int:
        """How many pushes a gradient reaches back through."""
        return self._steps

    def __repr__(self) -> str:
        return f"Window(steps={self._steps})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A graph cannot be copied, but a model that holds a window must be. Its copy starts empty.
        return type(self), (self._steps,)

    def __enter__(self) -> "Window":
        if self._recording is not None:
            raise RetapeError("This Window is already open. Leave it first, or use a second one.")
        recording = self._history.recording(native.extension())
        recording.__enter__()
        self._recording = recording
        return self

    def __exit__(self, *exception: object) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.__exit__(None, None, None)

    def push(self, state: State) -> State:
        """End a time step, and return the state to use from here on in place of `state`.

        Args:
            state: A tensor, a transformers cache, or a nested container of them. Push all of it in
                one call: a gradient that reaches an old step by another route is an error. A cache
                is changed in place, and returned. A loss on `state` itself reaches one step further
                back than a loss on the result.
        """
        self._check_context("Window.push()")
        is_bare = isinstance(state, torch.Tensor)  # Worth a shortcut when the cell is small.
        leaves, spec = ([state], None) if is_bare else flatten_state(state, "The state")
        caches = [] if is_bare else [leaf for leaf in leaves if is_cache(leaf)]
        self._checks.before_push(leaves, caches)
        self._caches = [weakref.ref(cache) for cache in caches]
        if caches and torch.is_grad_enabled():
            # The next step may write in place to keys that this one has saved. The gate copies
            # only those that need a gradient, which under LoRA is not all.
            map_cache(lambda tensor: tensor if tensor.requires_grad else tensor.clone(), caches)
        self._history.drop_before(self._history.steps + 1 - self._steps)
        gated, gate = self._history.push(leaves)
        self._checks.after_push(gate, caches)
        pushed: State = gated[0] if is_bare else pytree.unflatten(gated, spec)
        return pushed

    def reset(self, state: State, rows: Any, initial: Any = 0, *, dim: int = 0) -> State:
        """Return `state` with some rows restarted, so that no gradient crosses a sequence's end.

        Args:
            state: What `push` returned. It may include a `BoundedCache`, whose rows restart empty.
            rows: One bool for each row, true where a new sequence starts.
            initial: A number or tensor to restart from, or a container of them in the structure
                of `state`. Tensors are broadcast, and may be learned.
            dim: The batch dimension, which is 1 for the states of `nn.GRU` and `nn.LSTM`.
        """
        leaves, spec = flatten_state(state, "The state")
        starts, initial_spec = pytree.flatten(initial)
        if initial_spec is None:
            starts *= len(leaves)
        elif initial_spec != spec:
            raise UsageError(
                "`initial` is not structured like the state. Use the same containers and keys, in "
                "the same order, or pass one number for all of it."
            )
        if not isinstance(dim, int):
            raise UsageError(f"`dim` must be the index of the batch dimension; got {dim!r}.")
        mask = row_mask(rows)
        pairs = list(zip(leaves, starts, strict=True))
        for leaf, start in pairs:
            if is_cache(leaf):
                _require_restartable(leaf, start)
        leaves = [reset_rows(leaf, mask, start, dim) for leaf, start in pairs]
        # Caches come last, since they change in place and the rest may be refused.
        for cache in filter(is_cache, leaves):
            cache.reset_rows(mask)
        return cast(State, pytree.unflatten(leaves, spec))

    def backward(self, loss: torch.Tensor, gradient: torch.Tensor | None = None) -> None:
        """Do `loss.backward(gradient)`, and keep what later backward passes will need.

        Args:
            loss: Computed from the states in the window, and the one that they began from. A term
                from an older step is an error.
            gradient: That of `loss`, if it is not a scalar.
        """
        self._check_context("Window.backward()")
        if not isinstance(loss, torch.Tensor):
            raise UsageError(f"Window.backward() takes the loss as a tensor; got {loss!r}.")
        caches = [ref() for ref in self._caches]
        held = cache_tensors(caches)  # Held, so that their ids are not reused.
        before = _versions(held)
        try:
            self._history.backward(loss, gradient)
        except RuntimeError as error:
            if not caches or "modified by an inplace operation" not in str(error):
                raise
            raise RetapeError(
                "A tensor that a step had saved was modified by an inplace operation. State-space "
                "models write over their state in this way. Call the model through "
                "retape.integrations.transformers.read_chunk, which keeps what backward needs."
            ) from error
        finally:  # If torch's own check of the checkpoint has failed, this is the cause.
            if _versions(cache_tensors(caches)) != before:
                raise RetapeError(
                    "Backward changed the cache, so a checkpointed step ran again on a later state "
                    "of it, and the gradients are wrong. Put the step in a Tape block with a "
                    "budget instead, which does not call the model twice."
                )

    def _check_context(self, what: str) -> None:
        checks.refuse_compilation(what)
        if self._recording is None:
            raise RetapeError(
                f"{what} was called outside the window's `with` block, where it cannot keep the "
                "weights that each step ran with. Run the loop inside `with window:`."
            )
        if edges.in_backward():
            raise RetapeError(
                f"{what} was called during backward, from a hook or a checkpointed function. "
                "Call it from the loop itself, once for each time step."
            )


def _require_restartable(cache: Any, start: Any) -> None:
    if not hasattr(cache, "reset_rows"):
        raise UsageError(
            f"The state includes a {type(cache).__name__}, whose rows cannot restart one by one. "
            "Use a BoundedCache in a Window, or cache.reset() between texts."
        )
    if isinstance(start, torch.Tensor) or start not in (0, None):
        raise UsageError("The rows of a cache restart empty, so leave its `initial` at 0.")


def _versions(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [(id(tensor), 0 if tensor.is_inference() else version(tensor)) for tensor in tensors]

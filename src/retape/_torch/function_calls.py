"""Patches on four of torch's functions, in place while a block is open.

Nothing else sees a custom Function's call with its Python arguments, a `backward()` inside that
call, a cross-entropy before it has been split into kernels, or `torch.func` refusing hooks. The
patches are process-wide, so they count their users, and on any other thread they pass calls on.
"""

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from retape._torch.aliases import trainable_leaf
from retape._torch.interrupts import Steps, finally_, scope
from retape._torch.modes import WATCH_KEY, compile_callees_only, never_compile, top_pack_hook
from retape._torch.storage import kind_of, parameter_of

T = TypeVar("T")
_C: Any = torch._C
_Function: Any = torch.autograd.function._SingleLevelFunction
_autograd: Any = torch.autograd
_real_apply = vars(_C._FunctionBase)["apply"]
_public_apply = vars(torch.autograd.Function)["apply"]
_APPLY_IS_NATIVE = not isinstance(_public_apply, classmethod)
"""In newer versions `Function.apply` is the C function itself, and no longer calls its base's."""
_stock_saved_tensors = vars(_C._FunctionBase)["saved_tensors"]
_stock_disable_hooks = torch.autograd.graph.disable_saved_tensors_hooks
_replaced = {"cross_entropy": _C._nn.cross_entropy_loss}
"""What was there before the patch, which may be another library's."""
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
_IN_GRAPH = "MUTATED_IN_GRAPH"
_push_hooks = _C._autograd._push_saved_tensors_default_hooks
_pop_hooks = _C._autograd._pop_saved_tensors_default_hooks


class Handler:
    """Takes one thread's patched calls. By default it passes them on."""

    pack: Callable[[torch.Tensor], object]
    unpack: Callable[[Any], torch.Tensor]
    takes_losses = False
    """Whether to patch the cross-entropy too."""

    def owns_hooks(self) -> bool:
        return top_pack_hook() is self.pack

    def apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return real_apply(function, args, kwargs)

    def cross_entropy(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return stock_cross_entropy(*args, **kwargs)

    def before_accumulating(self) -> None:
        """Called when a `backward()` that adds to `.grad` starts."""


_handlers: dict[int, Handler] = {}
"""By thread."""
_lock = threading.Lock()


def install(handler: Handler) -> None:
    with _lock:
        _handlers[threading.get_ident()] = handler
        _Function.apply = classmethod(_apply)
        if not isinstance(_autograd._engine_run_backward, _Backward):
            _autograd._engine_run_backward = _Backward(_autograd._engine_run_backward)
        if _APPLY_IS_NATIVE:
            setattr(torch.autograd.Function, "apply", classmethod(_apply))  # noqa: B010
        _autograd.graph.disable_saved_tensors_hooks = _disable_hooks
        if handler.takes_losses and _C._nn.cross_entropy_loss is not _cross_entropy:
            _tell_torchscript()
            _replaced["cross_entropy"] = _C._nn.cross_entropy_loss
            _C._nn.cross_entropy_loss = _cross_entropy


@functools.cache
def _tell_torchscript() -> None:
    builtins: Any = sys.modules.get("torch.jit._builtins")  # which torch is removing
    if builtins is not None:
        builtins._register_builtin(_cross_entropy, "aten::cross_entropy_loss")


def uninstall(handler: Handler) -> None:
    """Undo as much of `install` as has happened."""
    with _lock:
        for thread in [thread for thread, known in _handlers.items() if known is handler]:
            del _handlers[thread]
        if not _handlers:
            if _C._nn.cross_entropy_loss is _cross_entropy:
                _C._nn.cross_entropy_loss = _replaced["cross_entropy"]
            _autograd.graph.disable_saved_tensors_hooks = _stock_disable_hooks
            if isinstance(_autograd._engine_run_backward, _Backward):
                _autograd._engine_run_backward = _autograd._engine_run_backward.inner
            if _APPLY_IS_NATIVE:
                setattr(torch.autograd.Function, "apply", _public_apply)  # noqa: B010
            if "apply" in vars(_Function):
                del _Function.apply


@compile_callees_only
def real_apply(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _real_apply.__get__(None, function)(*args, **kwargs)


@compile_callees_only
def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    handler = _handlers.get(threading.get_ident())
    return (real_apply if handler is None else handler.apply)(function, args, kwargs)


class _Backward:
    """Wraps whatever runs backward at the time, which may be another library's patch."""

    def __init__(self, inner: Callable[..., Any]) -> None:
        self.inner = inner

    @compile_callees_only
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = _handlers.get(threading.get_ident())
        if handler is not None and kwargs.get("accumulate_grad"):
            handler.before_accumulating()
        return self.inner(*args, **kwargs)


def _disable_hooks(message: str) -> Any:
    """`torch.func.grad` refuses to run under any hooks, so take the tape's off for it."""
    handler = None if torch.compiler.is_compiling() else _handlers.get(threading.get_ident())
    if handler is None or not handler.owns_hooks():
        return _stock_disable_hooks(message)
    return _without_hooks(message)


@contextmanager
def _without_hooks(message: str) -> Iterator[None]:
    with unhooked(), _stock_disable_hooks(message):
        yield


@compile_callees_only
def stock_cross_entropy(*args: Any, **kwargs: Any) -> torch.Tensor:
    loss: torch.Tensor = _replaced["cross_entropy"](*args, **kwargs)
    return loss


def is_cross_entropy_torchs_own() -> bool:
    return inspect.isbuiltin(_replaced["cross_entropy"])


@compile_callees_only
def _cross_entropy(*args: Any, **kwargs: Any) -> torch.Tensor:
    handler = None if torch.compiler.is_compiling() else _handlers.get(threading.get_ident())
    return (stock_cross_entropy if handler is None else handler.cross_entropy)(*args, **kwargs)


@scope
def hooked(pack: Callable[..., Any], unpack: Callable[..., Any]) -> Steps:
    """Like torch's `saved_tensors_hooks`, which Ctrl-C can leave installed."""
    try:
        _push_hooks(pack, unpack)
    except RuntimeError:
        raise
    except BaseException:  # a signal, which arrives once the call has returned
        _pop_hooks()
        raise
    try:
        yield
    finally:
        _pop_hooks()


@scope
def unhooked(hidden: bool = False) -> Steps:
    """A context with no saved-tensor hooks, and if `hidden`, with no native recorder."""
    removed: list[Any] = []

    # There is no call, and so no signal, between a change to the list and that to the stack.
    def put_back() -> None:
        while removed:
            pack, unpack = removed[-1]
            del removed[-1]
            _push_hooks(pack, unpack)

    with finally_(put_back), unwatched() if hidden else nullcontext():
        for hooks in iter(lambda: _C._autograd._top_saved_tensors_default_hooks(True), None):
            removed += (hooks,)
            _pop_hooks()
        yield


def unwatched() -> Any:
    """A context in which the native recorder sees nothing."""
    return _C._SetExcludeDispatchKeyGuard(WATCH_KEY, True)


def inspect_call(function: Any, out: Any) -> tuple[tuple[Any, ...], Any, list[Any]]:
    """Return the outputs of a call of `function`, its node or None, and the slots of its saves."""
    outputs = out if isinstance(out, tuple) else (out,)
    for output in outputs:
        node: Any = output.grad_fn if isinstance(output, torch.Tensor) else None
        if type(node) is function._backward_cls:
            return outputs, node, [s for s in node._raw_saved_tensors if s.data is not None]
    return outputs, None, []


def hook_slot(slot: Any, pack: Callable[[torch.Tensor], T], unpack: Callable[[T], Any]) -> T:
    """Pack the very tensor in a slot, and not the detached copy that a hook is handed."""
    box = [functools.partial(pack, slot.data)]
    slot.register_hooks(functools.partial(_call_once, box), unpack)
    packed: T = slot.data
    return packed


@never_compile
def _call_once(box: list[Any], _: torch.Tensor) -> Any:
    """A slot keeps its pack hook, so the hook has to let go of the tensor."""
    return box.pop()()


def is_weight(tensor: torch.Tensor) -> bool:
    return parameter_of(tensor) is not None or trainable_leaf(tensor) is not None


def give_back_originals(node: Any) -> None:
    """Have `ctx.saved_tensors` hold the very objects that were saved, where they still exist.

    Autograd wraps whatever an unpack hook returns in a new object. The packed objects say which
    was the `original`.
    """
    if "saved_tensors" not in vars(type(node)):
        type(node).saved_tensors = property(_saved_tensors)


@compile_callees_only
def _saved_tensors(ctx: Any) -> tuple[torch.Tensor | None, ...]:
    packed = (slot and slot.data for slot in ctx._raw_saved_tensors)
    return tuple(map(_original_or_unpacked, packed, unpacked_tensors(ctx)))


def _original_or_unpacked(packed: Any, unpacked: Any) -> Any:
    """The original must still have the saved contents, and stand at the same place in the graph."""
    original = getattr(packed, "original", None)
    if original is None or original.grad_fn is not unpacked.grad_fn:
        return unpacked
    is_whole = original.untyped_storage().nbytes() or not unpacked.numel()
    return original if is_whole and original._version == packed.version else unpacked


def unpacked_tensors(ctx: Any) -> Any:
    """Return a Function's saves as autograd gives them under hooks: as new objects."""
    return _stock_saved_tensors.__get__(ctx)


def overwritten_by_compiled(function: Any) -> list[int] | None:
    """Return which arguments a compiled block writes, or None if it has other effects."""
    metadata = function.metadata
    if getattr(metadata, "tokens", None):
        return None
    inputs = enumerate(metadata.input_info)
    return [i for i, info in inputs if info.mutates_data and info.mutation_type.name == _IN_GRAPH]


def packed_in(ctx: Any, index: int) -> Any:
    """Return what a pack hook made of one of a Function's saves."""
    return ctx._raw_saved_tensors[index].data


def wraps_operator(function: Any) -> bool:
    """Whether it is what `torch.library.register_autograd` puts around an operator."""
    return bool(function.__name__.startswith("GeneratedBackwardFor_"))


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_aot_id")


def replays_cuda_graphs() -> bool:
    """Whether compiled code may return memory that its next run overwrites."""
    trees: Any = sys.modules.get("torch._inductor.cudagraph_trees")
    containers = getattr(getattr(trees, "local", None), "tree_manager_containers", {})
    return any(container.tree_manager is not None for container in containers.values())


def cross_entropy_backward(grad: torch.Tensor, log_probabilities: torch.Tensor) -> torch.Tensor:
    dtype = log_probabilities.dtype
    return torch._log_softmax_backward_data(grad, log_probabilities, 1, dtype)


def is_marked(tensor: torch.Tensor) -> bool:
    """Whether it could be told from another object on the same data, once its owner lets go."""
    return has_attributes(tensor) or weakref.getweakrefcount(tensor) > 0


def has_attributes(tensor: torch.Tensor) -> bool:
    """Whether `tensor` or its base has attributes, or a class that may give it some."""
    for candidate in (tensor, tensor._base):
        if candidate is not None:
            is_ordinary = type(candidate) in (torch.Tensor, torch.nn.Parameter)
            if vars(candidate) or not (is_ordinary or kind_of(candidate) is None):
                return True
    return False

"""Whether the installed torch has the private API that this package uses."""

import functools

import torch

_TESTED = "2.11 to 2.16"
_PATHS = """
    _C._InferenceMode
    Tensor._version _C.DisableTorchFunctionSubclass _C.DispatchKey _C.DispatchKeySet
    _C._DisableFuncTorch _C._DisableTorchDispatch _C._FunctionBase _C._SetExcludeDispatchKeyGuard
    _C._are_functorch_transforms_active _C._autograd _C._autograd.SavedTensor.data
    _C._autograd._get_current_graph_task_keep_graph _C._autograd._get_sequence_nr
    _C._autograd._pop_saved_tensors_default_hooks _C._autograd._push_saved_tensors_default_hooks
    _C._autograd._top_saved_tensors_default_hooks _C._autograd._unsafe_set_version_counter
    _C._current_graph_task_id _C._dispatch_key_for_device _C._dispatch_keys _C._dynamo.eval_frame
    _C._dynamo.eval_frame.set_code_exec_strategy _C._functions _C._functorch
    _C._functorch.is_functorch_wrapped_tensor _C._functorch.is_legacy_batchedtensor
    _C._get_tracing_state _C._has_storage _C._is_any_autocast_enabled _C._is_fwd_grad_enabled
    _C._len_torch_dispatch_stack _C._nn _C._parse_dispatch_key _C._set_conj _C._set_fwd_grad_enabled
    _C._set_grad_enabled _C._set_neg _C._storage_Use_Count _C._storage_id _C._to_dlpack
    _C._to_dlpack_versioned _C._will_engine_execute_node _assert_async
    _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS _ops._higher_order_ops
    autograd._engine_run_backward autograd.function._SingleLevelFunction
    autograd.graph._engine_run_backward nn.Module._call_impl nn.Module._compiled_call_impl
    utils._pytree.SUPPORTED_NODES utils.hooks.RemovableHandle.next_id
"""
NEEDED = _PATHS.split()


def complaint() -> str | None:
    """Say what is missing and what to do about it, or return None."""
    missing = [f"torch.{path}" for path in NEEDED if not _exists(path)]
    if not missing:
        return None
    return (
        f"torch {torch.__version__} lacks {', '.join(missing)}, which retape needs. This release "
        f"is tested with torch {_TESTED}: install one of those, or upgrade retape."
    )


def _exists(path: str) -> bool:
    try:
        functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return False
    return True

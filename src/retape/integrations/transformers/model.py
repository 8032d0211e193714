"""Finds the language model inside its wrappers, and reads or overrides its settings."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from retape._core.errors import UsageError
from retape.graph.isolation import Patch

_INTERNAL = "_retape_internal_call"


def causal_model(model: Any, caller: str) -> Any:
    """Return the model that `model` is, or that it wraps as peft, DDP and torch.compile do."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    causal = model
    for module in modules:
        if isinstance(module, torch.nn.DataParallel):
            raise UsageError(
                f"{caller} cannot follow the copies that nn.DataParallel makes of a model. Use one "
                "process per device, with torchrun and DistributedDataParallel."
            )
        if isinstance(module, PreTrainedModel):
            causal = module
            break
    if not hasattr(causal, "get_output_embeddings") or causal.get_output_embeddings() is None:
        raise UsageError(
            f"{caller} takes a causal language model, as AutoModelForCausalLM loads, or a peft or "
            f"DDP wrapper around one. {type(model).__name__} has no output embedding."
        )
    return causal


def override_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Patch:
    """Set `module.forward` until the result is undone. Hooks would not do: peft skips them."""
    return Patch(vars(module), "forward", forward)


def internal_call(causal: Any) -> Patch:
    """Mark the calls of `causal` in a block as retape's own, which `slice_head` leaves alone."""
    return Patch(vars(causal), _INTERNAL, True)


def is_internal_call(causal: Any) -> bool:
    return _INTERNAL in vars(causal)


def devices_of(model: torch.nn.Module) -> list[torch.device]:
    return list({weight.device for weight in model.parameters()})


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def is_sharded(model: torch.nn.Module) -> bool:
    """Tell whether hooks gather the weights of `model` for each call, and reduce the gradients."""
    return is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules()))


def current_autocast(device: torch.device) -> Callable[..., AbstractContextManager[Any]]:
    """Return a maker of contexts that set autocast as it is now for `device`."""
    kind = device.type
    if not torch.amp.is_autocast_available(kind):
        return lambda **options: nullcontext()
    state = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return partial(torch.autocast, kind, *state, cache_enabled=torch.is_autocast_cache_enabled())


def precision(model: torch.nn.Module) -> float:
    """Return the relative rounding error of the coarsest arithmetic that `model` would use now."""
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    dtypes = {torch.float32, *(weight.dtype for weight in weights if weight.itemsize > 1)}
    for kind in {weight.device.type for weight in weights} - {"meta"}:
        if torch.is_autocast_enabled(kind):
            dtypes.add(torch.get_autocast_dtype(kind))
        if kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)  # It has as many digits.
    return max(torch.finfo(dtype).eps for dtype in dtypes)

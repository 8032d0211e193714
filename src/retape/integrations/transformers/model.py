"""Reaching the language model inside its wrappers."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from retape._core.errors import UsageError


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


def override_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Callable[[], None]:
    """Set `module.forward`, and return a function that undoes it unless it has been set again.

    Hooks would not do: peft calls `forward` directly.
    """
    attributes = vars(module)
    previous = attributes.get("forward")  # Accelerate keeps its wrappers there.

    def restore() -> None:
        if attributes.get("forward") is not forward:
            return
        if previous is None:
            del attributes["forward"]
        else:
            attributes["forward"] = previous

    attributes["forward"] = forward
    return restore

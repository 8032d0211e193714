"""The end of a step: clipping, and an optimizer whose rate of 0 leaves the weights as they are."""

import importlib
from typing import Any

import torch

from retape._core.errors import UsageError

OPTIMIZERS = {
    "adamw": "fused AdamW",
    "adamw-foreach": "foreach AdamW",
    "adamw-8bit": "8-bit AdamW",
    "adafactor": "Adafactor",
    "sgd": "SGD",
    "none": "no optimizer",
}


def require(package: str, option: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UsageError(
            f"{option} needs {package} ({error}). Run `pip install {package}`."
        ) from None


class Update:
    def __init__(self, name: str, model: torch.nn.Module) -> None:
        self._name, self._model = name, model
        self._optimizer: torch.optim.Optimizer | None = None

    def __call__(self) -> None:
        weights = [weight for weight in self._model.parameters() if _has_plain_gradient(weight)]
        if self._name == "none" or not weights:
            return
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        # It is made late, after any lazy module. One whose step fails may be left half made.
        optimizer, self._optimizer = self._optimizer or self._make(weights), None
        optimizer.step()
        self._optimizer = optimizer

    def _make(self, weights: list[Any]) -> Any:
        if self._name == "adamw-8bit":
            return require("bitsandbytes", "--optimizer adamw-8bit").optim.AdamW8bit(weights, 0.0)
        if self._name == "adafactor":
            return torch.optim.Adafactor(weights, 0.0)
        if self._name == "sgd":
            return torch.optim.SGD(weights, 0.0)
        if self._name == "adamw-foreach":
            return torch.optim.AdamW(weights, 0.0, eps=1e-4, foreach=True)  # 1e-8 is 0 in float16
        return torch.optim.AdamW(weights, 0.0, fused=True)


def _has_plain_gradient(weight: torch.Tensor) -> bool:
    """Sparse and complex gradients are left out, since most of the optimizers refuse them."""
    grad = weight.grad
    return grad is not None and grad.layout == torch.strided and grad.is_floating_point()

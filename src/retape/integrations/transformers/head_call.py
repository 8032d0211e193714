"""Runs a model's own code from its output embedding on, for any rows of that layer's input.

A model may scale, cap or mask its logits, and add terms such as a z-loss. None of that is copied
here. The model is called once with its output embedding shown only the last token, so that full
logits never exist. For each block of rows its `forward` is then called again, with the body
replaced by the result of the first call, and the output embedding shown that block.
"""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from transformers import PreTrainedModel

from retape._core.errors import UsageError
from retape._torch.storage import version
from retape.graph.isolation import Patch
from retape.integrations.transformers.model import current_autocast, internal_call, override_forward

Tensor = torch.Tensor
LossFunction = Callable[..., Tensor]


class HeadCall:
    """One call of `forward`, which is that of `causal`, and the means to repeat its head."""

    hidden: Tensor
    """The input of the output embedding, for all tokens."""
    last: Tensor
    """Its output for the last token, cut off from its history."""
    autocast: Callable[..., AbstractContextManager[Any]]
    """Sets autocast as it was there. Accelerate turns it on inside `forward`."""

    def __init__(self, causal: Any, forward: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.causal, self.layer = causal, causal.get_output_embeddings()
        self.router_logits: Any = None
        self._forward, self._arguments = forward, arguments
        self._body: tuple[torch.nn.Module, Any] | None = None  # With what it returned.
        self._calls = 0
        self._watch = ExitStack()

    def run(self, loss_function: LossFunction | None = None) -> Any:
        """Call the model. With no `loss_function`, it is not shown its router's logits."""
        with self._watch as watch:
            for module in self.causal.modules():
                if isinstance(module, PreTrainedModel) and module is not self.causal:
                    keep = self._keeping(module, hide_router=loss_function is None)
                    watch.enter_context(override_forward(module, keep))
            watch.enter_context(self.layer.register_forward_pre_hook(self._take, prepend=True))
            watch.enter_context(self.layer.register_forward_hook(self._cut_off))
            out = self._call(self._arguments, loss_function)
        self.stop_watching()
        return out

    def stop_watching(self) -> None:
        """Leave the output embedding alone from here on. By now it must have been called."""
        self._watch.close()
        if self._calls != 1:
            raise UsageError(
                f"{type(self.causal).__name__} called its output embedding {self._calls} times on "
                "its tokens, and not once, so its logits cannot be computed in slices. Compute the "
                "loss from the model's own logits."
            )

    def again(self, rows: Tensor | None, labels: Tensor | None, loss_function: LossFunction) -> Any:
        """Return the model's output if the output embedding is given `rows`.

        For None it gets the last token, and its result has no history, as in the first call.
        """
        if self._body is None:
            raise UsageError(
                f"{type(self.causal).__name__} has no inner PreTrainedModel, so its head cannot be "
                "run alone. Compute the loss from the model's own logits."
            )
        body, result = self._body
        shown = self.hidden[:, -1:].detach() if rows is None else rows
        arguments = self._arguments | {"labels": labels}
        if self.router_logits is not None:
            arguments["output_router_logits"] = False
        with ExitStack() as stack:
            stack.enter_context(override_forward(body, lambda *args, **kwargs: result))
            show = self.layer.register_forward_pre_hook(lambda *_: (shown,), prepend=True)
            stack.enter_context(show)
            if rows is None:
                stack.enter_context(self.layer.register_forward_hook(self._cut_off))
            return self._call(arguments, loss_function)

    def _call(self, arguments: dict[str, Any], loss_function: LossFunction | None) -> Any:
        with internal_call(self.causal), ExitStack() as stack:
            if loss_function is not None:  # The property `loss_function` returns this attribute.
                stack.enter_context(Patch(vars(self.causal), "_loss_function", loss_function))
            return self._forward(**arguments)

    def _keeping(self, module: torch.nn.Module, hide_router: bool) -> Callable[..., Any]:
        inner = module.forward

        @functools.wraps(inner)
        def forward(*args: Any, **kwargs: Any) -> Any:
            result = without_router = inner(*args, **kwargs)
            if self._calls:  # It comes after the output embedding.
                return result
            if getattr(result, "router_logits", None) is not None:
                self.router_logits = result.router_logits
                without_router = dataclasses.replace(result, router_logits=None)
            self._body = module, without_router  # The outermost is the last to return.
            return without_router if hide_router else result

        return forward

    def _take(self, layer: torch.nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if len(args) != 1 or args[0].dim() != 3:
            return None
        self._calls += 1
        self.hidden, self.autocast = args[0], current_autocast(args[0].device)
        return (self.hidden[:, -1:].detach(),)

    def _cut_off(self, layer: torch.nn.Module, args: object, out: Tensor) -> Tensor:
        # It needs a gradient, so that a loss shows whether it was computed from it.
        self.last = out.detach().requires_grad_().clone()
        return self.last


def is_untouched(found: Tensor, given: Tensor | None) -> bool:
    """Tell whether the model has passed on a new tensor that it was `given`, as it was."""
    return found is given and not found.is_inference() and not version(found)


def loss_in(out: Any) -> Tensor:
    """Return the loss from the result of a model that was given labels."""
    loss: Tensor = out if isinstance(out, Tensor) else out[0]
    return loss

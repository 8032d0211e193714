"""Compares a way of computing a model's loss with the model's own, on a short text.

The comparison runs in a thread of its own, where the caller's tape and hooks on saved tensors do
not see it, and it restores the model's state and the random generators.
"""

import inspect
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import nn

from retape._core.errors import UsageError
from retape._torch import module_watch
from retape.graph.isolation import is_check_due, isolated, rng_states, same_rng_states
from retape.integrations.transformers.gradient_sums import at_least_float32, diverted
from retape.integrations.transformers.head_loss import IGNORED
from retape.integrations.transformers.model import (
    current_autocast,
    devices_of,
    internal_call,
    is_sharded,
    precision,
)

Tensor = torch.Tensor
T = TypeVar("T")

LENGTH = 12
ROWS = 5
"""Rows of logits in a block, so that the text has several."""
_LARGEST_KEPT = 2**16
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 2e-5, 1e-3
"""Relative errors that float32 stays well below."""

_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[object, tuple[int, Any]]]
_verdicts = weakref.WeakKeyDictionary()
"""For each model and kind of use, the count of calls and the latest result."""


class Text(NamedTuple):
    ids: Tensor
    labels: Tensor
    mask: Tensor | None

    def arguments(self, causal: Any) -> dict[str, Any]:
        """Return what the model takes in order to compute its own loss, in one call."""
        mask = {} if self.mask is None else {"attention_mask": self.mask}
        accepted = inspect.getfullargspec(inspect.unwrap(type(causal).forward))
        options = {"use_cache": False} if accepted.varkw or "use_cache" in accepted.args else {}
        return {"input_ids": self.ids, "labels": self.labels, **mask, **options}


Loss = Callable[[Text], Tensor]


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def checked(
    causal: Any, use: object, own: Loss, check: Callable[["Reference"], T], padded: bool, rows: int
) -> T:
    """Return the result of `check`, which is run at the 1st, 4th, 16th, ... call for this `use`.

    It is given the model's `own` loss on a text of `rows` rows. The count starts again if the
    model's modules, hooks, mode or precision change.
    """
    modules = tuple((id(m), m.training, module_watch.count_hooks(m)) for m in causal.modules())
    settings = hash(modules), id(causal.loss_function), torch.is_grad_enabled(), precision(causal)
    key = use, padded, rows, settings
    verdicts = _verdicts.setdefault(causal, {})
    count, result = verdicts.get(key, (0, None))
    if is_check_due(count + 1):
        result = _in_thread(causal, lambda: check(Reference(causal, own, rows, padded)))
    verdicts[key] = count + 1, result
    return cast(T, result)


def _in_thread(causal: Any, job: Callable[[], T]) -> T:
    device = causal.get_input_embeddings().weight.device
    autocast = current_autocast(device)
    # A backward pass of its own would upset the hooks of sharded training.
    with_gradients = torch.is_grad_enabled() and not is_sharded(causal)
    stream = None if device.type in ("cpu", "meta") else torch.accelerator.current_stream(device)

    def run() -> T:
        if stream is not None:
            torch.accelerator.set_stream(stream)
        with (
            isolated(devices_of(causal), causal.modules()),
            internal_call(causal),
            autocast(cache_enabled=False),
            torch.set_grad_enabled(with_gradients),
        ):
            return job()

    with ThreadPoolExecutor(1, thread_name_prefix="retape-probe") as pool:
        return pool.submit(run).result()


class Reference:
    """The model's `own` loss and gradients on a short text, and how far rounding may move them."""

    def __init__(self, causal: Any, own: Loss, rows: int, padded: bool) -> None:
        self._causal, self._text = causal, _short_text(causal, rows, padded)
        dtypes = set()
        layer = causal.get_output_embeddings()
        try:
            _turn_off_noise(causal, lambda: own(self._text))
            # Accelerate turns autocast on inside `forward`, where only the logits show it.
            with layer.register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype)):
                self._loss, self._gradients = self._measure(own)
        except (torch.OutOfMemoryError, UsageError):
            raise
        except Exception as error:
            raise UsageError(
                f"{type(causal).__name__} fails on a short text of token ids alone "
                f"({type(error).__name__}: {error}), so its loss cannot be checked. "
                "Call the model itself."
            ) from error
        rounding = max([precision(causal), *(torch.finfo(dtype).eps for dtype in dtypes)])

        def jitter(module: nn.Module, args: object, out: Tensor) -> Tensor:
            signs = torch.arange(out.numel(), device=out.device).view_as(out).sin().sign()
            return out * (1 + rounding * signs).to(out.dtype)

        # Models differ widely in how much they amplify a rounding error, so that is measured.
        with causal.get_input_embeddings().register_forward_hook(jitter):
            loss_noise, noise = self._errors(own)
        sizes = _norms(self._gradients)
        loss_tolerance = max(_LOSS_TOLERANCE, 2 * rounding)
        self._loss_limit = 4 * loss_noise + loss_tolerance * max(abs(self._loss), 1)
        self._is_coarse = rounding > _LOSS_TOLERANCE
        if self._is_coarse:  # A token may go to another expert, so weights are compared together.
            self._limits = 4 * noise.norm() + 8 * rounding * sizes.norm()
        else:  # A gradient that is zero in theory is all rounding, so the others set a floor.
            self._limits = 4 * noise + _GRADIENT_TOLERANCE * (sizes + sizes.norm() / 100)

    def mismatch(self, candidate: Loss) -> Exception | None:
        """Return the error that `candidate` raises, or an ArithmeticError if its results differ."""
        try:
            loss_error, errors = self._errors(candidate)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return error
        excess = (errors.norm() if self._is_coarse else errors) > self._limits
        if loss_error > self._loss_limit or excess.any() or errors.isnan().any():
            size = float(_norms(self._gradients).norm()) or 1
            return ArithmeticError(
                f"On a short text, the loss differs from the model's own by {loss_error:.2g}, and "
                f"the gradient by {float(errors.norm()) / size:.2g} of its size."
            )
        return None

    def _errors(self, loss_of: Loss) -> tuple[float, Tensor]:
        loss, gradients = self._measure(loss_of)
        pairs = zip(self._gradients, gradients, strict=True)
        return abs(loss - self._loss), _norms([first - second for first, second in pairs])

    def _measure(self, loss_of: Loss) -> tuple[float, list[Tensor]]:
        """Return the loss and the gradients. Of a large one, only a weighted sum of its rows."""
        weights = [weight for weight in self._causal.parameters() if weight.requires_grad]
        found = [torch.zeros((), device="cpu") for _ in weights]

        def project(index: int, grad: Tensor) -> None:
            grad = grad.to_dense()
            if grad.numel() > _LARGEST_KEPT:
                grad = grad.reshape(-1, grad.shape[-1])
                vector = torch.arange(len(grad), device=grad.device).cos()
                grad = vector.to(grad.dtype) @ grad
            found[index] = grad.to("cpu", at_least_float32(grad.dtype), copy=True)

        with isolated(devices_of(self._causal), self._causal.modules()):
            loss = loss_of(self._text)
            if loss.requires_grad and weights:
                # The graph is kept, since a hook may have joined it to one of the user's.
                with diverted(weights, project):
                    torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
        return float(loss.detach()), found


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.tensor([float(tensor.norm()) for tensor in tensors], device="cpu")


def _turn_off_noise(causal: Any, call: Callable[[], object]) -> None:
    """Put the modules that draw random numbers during `call` into evaluation mode."""
    if not any(module.training for module in causal.modules()):
        return
    devices = devices_of(causal)
    running, noisy, states = [causal], [], rng_states(devices)

    def note_draws() -> None:
        now = rng_states(devices)
        if not same_rng_states(states, now):
            noisy.append(running[-1])
        states.update(now)

    def enter(module: nn.Module, args: object) -> None:
        note_draws()
        running.append(module)

    def leave(module: nn.Module, args: object, out: object) -> None:
        note_draws()
        running.pop()

    with isolated(devices, causal.modules()), ExitStack() as stack, torch.no_grad():
        for module in causal.modules():
            stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            stack.enter_context(module.register_forward_hook(leave))
        call()
        note_draws()
    for module in noisy:
        module.training = False


def _short_text(causal: Any, rows: int, padded: bool) -> Text:
    weight = causal.get_input_embeddings().weight
    vocabulary = getattr(causal.config.get_text_config(decoder=True), "vocab_size", len(weight))
    # Special tokens are at the two ends of a vocabulary.
    low, high = vocabulary // 8, max(vocabulary // 2, 1)
    ids = torch.randint(low, high, (rows, LENGTH), generator=torch.Generator().manual_seed(0))
    labels, mask = ids.clone(), torch.ones_like(ids)
    labels[-1, :3] = IGNORED
    if padded:
        labels[0, -3:], mask[0, -3:] = IGNORED, 0
    device = weight.device
    return Text(ids.to(device), labels.to(device), mask.to(device) if padded else None)

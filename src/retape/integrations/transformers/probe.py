"""Compares a way of computing a model's loss with the model's own, on a short text.

The comparison runs in a thread of its own, where the caller's tape and hooks on saved tensors do
not see it, and it restores the model's state and the random generators.
"""

import inspect
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import nn

from retape._core.errors import UsageError
from retape._torch import module_watch
from retape.graph.rehearsal import draws, rehearsal, same_draws, set_draws
from retape.integrations.transformers.head import IGNORED
from retape.integrations.transformers.model import is_sharded, precision, present_autocast
from retape.integrations.transformers.sums import diverted, wide
from retape.integrations.transformers.tail import at_work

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


@dataclass(frozen=True)
class Text:
    ids: Tensor
    labels: Tensor
    mask: Tensor | None

    def arguments(self, causal: Any) -> dict[str, Any]:
        """Return what the model takes in order to compute its own loss, in one call."""
        mask = {} if self.mask is None else {"attention_mask": self.mask}
        accepted = inspect.getfullargspec(inspect.unwrap(type(causal).forward))
        options = {"use_cache": False} if accepted.varkw or "use_cache" in accepted.args else {}
        return {"input_ids": self.ids, "labels": self.labels, **mask, **options}


@dataclass(frozen=True)
class _Outcome:
    loss: float
    gradients: list[Tensor]  # Of a large one, only a weighted sum of its rows.

    def errors(self, other: "_Outcome") -> tuple[float, Tensor]:
        pairs = zip(self.gradients, other.gradients, strict=True)
        norms = [float((first - second).norm()) for first, second in pairs]
        return abs(self.loss - other.loss), torch.tensor(norms, device="cpu")


Loss = Callable[[Text], Tensor]


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def now_and_then(
    causal: Any, use: object, check: Callable[["Trial"], T], is_padded: bool, rows: int = 2
) -> T:
    """Return the result of `check`, which is run at the 1st, 4th, 16th, ... call for this `use`.

    It is repeated because a fault may not show until training has moved the weights. The count
    starts again if the model's modules, hooks, mode or precision change.
    """
    parts = tuple((id(m), m.training, module_watch.count_hooks(m)) for m in causal.modules())
    key = (
        use,
        rows,
        hash(parts),
        id(causal.loss_function),
        torch.is_grad_enabled(),
        precision(causal),
    )
    verdicts = _verdicts.setdefault(causal, {})
    count, result = verdicts.get(key, (0, None))
    count += 1
    if count.bit_count() == 1 and count.bit_length() % 2:
        result = _apart(causal, lambda: check(Trial(causal, rows, is_padded)))
    verdicts[key] = count, result
    return cast(T, result)


def _apart(causal: Any, job: Callable[[], T]) -> T:
    device = causal.get_input_embeddings().weight.device
    devices = {weight.device for weight in causal.parameters()}
    autocast = present_autocast(device)
    # A backward pass of its own would upset the hooks of sharded training.
    with_gradients = torch.is_grad_enabled() and not is_sharded(causal)
    stream = None if device.type in ("cpu", "meta") else torch.accelerator.current_stream(device)

    def run() -> T:
        if stream is not None:
            torch.accelerator.set_stream(stream)
        with (
            rehearsal(devices, causal.modules()),
            at_work(causal),
            autocast(cache_enabled=False),
            torch.set_grad_enabled(with_gradients),
        ):
            return job()

    with ThreadPoolExecutor(1, thread_name_prefix="retape-probe") as pool:
        return pool.submit(run).result()


class Trial:
    """A short text, and the loss and gradients that the model itself has on it."""

    def __init__(self, causal: Any, rows: int, is_padded: bool) -> None:
        self._causal = causal
        self._embedding = causal.get_input_embeddings()
        self._weights = [weight for weight in causal.parameters() if weight.requires_grad]
        self._devices = {weight.device for weight in causal.parameters()}
        self._draws = draws(self._devices)
        self._text = _text(causal, rows, is_padded)

    def expect(self, own: Loss) -> None:
        """Measure the model's `own` loss, and how far rounding alone may move it."""
        dtypes = set()
        layer = self._causal.get_output_embeddings()
        try:
            self._turn_off_noise(own)
            # Accelerate turns autocast on inside `forward`, where only the logits show it.
            with layer.register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype)):
                self._expected = expected = self._measure(own)
        except (torch.OutOfMemoryError, UsageError):
            raise
        except Exception as error:
            raise UsageError(
                f"{type(self._causal).__name__} fails on a short text of token ids alone "
                f"({type(error).__name__}: {error}), so its loss cannot be checked. "
                "Call the model itself."
            ) from error
        rounding = max([precision(self._causal), *(torch.finfo(dtype).eps for dtype in dtypes)])

        def jitter(module: nn.Module, args: object, out: Tensor) -> Tensor:
            signs = torch.arange(out.numel(), device=out.device).view_as(out).sin().sign()
            return out * (1 + rounding * signs).to(out.dtype)

        # Models differ widely in how much they amplify a rounding error, so that is measured.
        with self._embedding.register_forward_hook(jitter):
            loss_noise, noise = expected.errors(self._measure(own))
        sizes = torch.tensor([float(g.norm()) for g in expected.gradients], device="cpu")
        loss_tolerance = max(_LOSS_TOLERANCE, 2 * rounding)
        self._loss_limit = 4 * loss_noise + loss_tolerance * max(abs(expected.loss), 1)
        self._is_coarse = rounding > _LOSS_TOLERANCE
        if self._is_coarse:  # A token may go to another expert, so weights are compared together.
            self._limits = 4 * noise.norm() + 8 * rounding * sizes.norm()
        else:  # A gradient that is zero in theory is all rounding, so the others set a floor.
            self._limits = 4 * noise + _GRADIENT_TOLERANCE * (sizes + sizes.norm() / 100)

    def objection(self, candidate: Loss) -> Exception | None:
        """Return what is wrong with `candidate`, if it fails or gives other results."""
        try:
            loss_error, errors = self._expected.errors(self._measure(candidate))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return error
        excess = (errors.norm() if self._is_coarse else errors) > self._limits
        if loss_error > self._loss_limit or excess.any() or errors.isnan().any():
            size = sum(float(g.norm()) ** 2 for g in self._expected.gradients) ** 0.5
            return ArithmeticError(
                f"On a short text, the loss differs from the model's own by {loss_error:.2g}, and "
                f"the gradient by {float(errors.norm()) / (size or 1):.2g} of its size."
            )
        return None

    def require(self, candidate: Loss, refusal: UsageError) -> None:
        objection = self.objection(candidate)
        if objection is not None:
            raise refusal from objection

    def _measure(self, loss_of: Loss) -> _Outcome:
        set_draws(self._draws)
        with rehearsal(self._devices, self._causal.modules()):
            loss = loss_of(self._text)
            found = [torch.zeros((), device="cpu") for _ in self._weights]

            def project(index: int, grad: Tensor) -> None:
                grad = grad.to_dense()
                if grad.numel() > _LARGEST_KEPT:
                    grad = grad.reshape(-1, grad.shape[-1])
                    vector = torch.arange(len(grad), device=grad.device).cos()
                    grad = vector.to(grad.dtype) @ grad
                found[index] = grad.to("cpu", wide(grad.dtype), copy=True)

            if loss.requires_grad and self._weights:
                # The graph is kept, since a hook may have joined it to one of the user's.
                with diverted(self._weights, project):
                    torch.autograd.grad(loss, self._weights, retain_graph=True, allow_unused=True)
        return _Outcome(float(loss.detach()), found)

    def _turn_off_noise(self, own: Loss) -> None:
        """Put the modules that draw random numbers into evaluation mode, and only those."""
        running: list[nn.Module] = [self._causal]
        noisy: list[nn.Module] = []
        last = draws(self._devices)

        def note() -> None:
            nonlocal last
            now = draws(self._devices)
            if not same_draws(last, now):
                noisy.append(running[-1])
            last = now

        def enter(module: nn.Module, args: object) -> None:
            note()
            running.append(module)

        def leave(module: nn.Module, args: object, out: object) -> None:
            note()
            running.pop()

        if not any(module.training for module in self._causal.modules()):
            return
        with rehearsal(self._devices, self._causal.modules()), ExitStack() as stack:
            for module in self._causal.modules():
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(leave))
            with torch.no_grad():
                own(self._text)
            note()
        for module in noisy:
            module.training = False


def _text(causal: Any, rows: int, is_padded: bool) -> Text:
    weight = causal.get_input_embeddings().weight
    vocabulary = getattr(causal.config.get_text_config(decoder=True), "vocab_size", len(weight))
    # Special tokens are at the two ends of a vocabulary.
    low, high = vocabulary // 8, max(vocabulary // 2, 1)
    ids = torch.randint(low, high, (rows, LENGTH), generator=torch.Generator().manual_seed(0))
    labels, mask = ids.clone(), torch.ones_like(ids)
    labels[-1, :3] = IGNORED
    if is_padded:
        labels[0, -3:], mask[0, -3:] = IGNORED, 0
    device = weight.device
    return Text(ids.to(device), labels.to(device), mask.to(device) if is_padded else None)

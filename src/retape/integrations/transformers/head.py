"""The language-model head and its cross-entropy, a few rows of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from retape._core.errors import UsageError
from retape._torch.module_hooks import runs_class_forward_only

Tensor = torch.Tensor
IGNORED = -100
_LOGITS_AT_ONCE = 2**23


class Head:
    """What a causal model does to its decoder's output in order to get logits."""

    def __init__(self, model: Any) -> None:
        self.name = type(model).__name__
        self.layer: Callable[[Tensor], Tensor] = model.get_output_embeddings()
        config = model.config.get_text_config(decoder=True)
        self.rows = max(_LOGITS_AT_ONCE // config.vocab_size, 64)
        self.factor = getattr(config, "logit_scale", None) or 1
        self.divisor = getattr(config, "logits_scaling", None) or 1
        self.cap = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.layer(hidden)
        if self.factor != 1:
            logits = logits * self.factor
        if self.divisor != 1:
            logits = logits / self.divisor
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    @torch.no_grad()
    def verify(self, hidden: Tensor, logits: Tensor) -> None:
        """Refuse a model whose own logits for the last token are not the ones computed here."""
        ours, theirs = self.logits(hidden[:, -1:]), logits[:, -1:].detach()
        if ours.shape == theirs.shape:
            tolerance = max(4 * torch.finfo(ours.dtype).eps, 1e-5) * theirs.abs().max()
            if not ((ours - theirs).abs() > tolerance).any():
                return
        raise UsageError(
            f"The logits of {self.name} are not its output embedding applied to its decoder's "
            "output, so chunked_loss would train on other logits than the model's. Turn off any "
            "dropout in the head, or call the model on each chunk with a BoundedCache yourself."
        )

    def total_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy of the rows of `hidden`."""
        layer = self.layer
        if (
            hasattr(F, "linear_cross_entropy")
            and type(layer) is torch.nn.Linear
            and runs_class_forward_only(layer)
            and (self.factor, self.divisor, self.cap) == (1, 1, None)
            and layer.weight.device == hidden.device
            # In half precision torch's version would round each token's loss.
            and hidden.dtype == layer.weight.dtype in (torch.float32, torch.float64)
            and not torch.is_autocast_enabled(hidden.device.type)
        ):
            options = torch.nn.LinearCrossEntropyOptions(
                batch_chunk_size=min(self.rows, len(hidden)), chunking_method=None
            )
            # A scalar reduction would hold a weight-sized gradient from now on, out of any
            # budget's sight, and by default refuse a second backward.
            return F.linear_cross_entropy(
                hidden,
                layer.weight,
                targets,
                linear_bias=layer.bias,
                reduction="none",
                options=options,
            ).sum()
        blocks = zip(hidden.split(self.rows), targets.split(self.rows), strict=True)
        losses = [checkpoint(self._block_loss, *block, use_reentrant=False) for block in blocks]
        return torch.stack(losses).sum()

    def _block_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.logits(hidden)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, targets.to(logits.device), reduction="sum")

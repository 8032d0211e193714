"""The load-balancing loss of a mixture of experts, for a text that is read in chunks.

It is that of Fedus et al., "Switch Transformers" (2022), equation 4: for each expert, the share of
tokens that it gets times its mean probability. A product of means is not a mean over chunks, so
the chunks add up the two factors apart.
"""

from collections.abc import Sequence
from typing import Any

import torch

Tensor = torch.Tensor
_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")


def router_sums(causal: Any, router_logits: Sequence[Tensor] | None, mask: Tensor) -> list[Tensor]:
    """Return vectors with the count of tokens, and each expert's probability and count of picks."""
    if not router_logits or not _setting(causal, *_WEIGHTS):
        return []
    layers = [logits.to(mask.device).reshape(mask.numel(), -1) for logits in router_logits]
    probabilities = torch.cat(layers).softmax(dim=-1)
    picks = probabilities.topk(_setting(causal, "num_experts_per_tok"), dim=-1).indices
    picked = torch.zeros_like(probabilities, dtype=torch.float32).scatter_(1, picks, 1)
    real = mask.flatten().repeat(len(layers)).float()[:, None]
    return [real.sum(0), (probabilities * real).sum(0), (picked * real).sum(0)]


def router_loss(causal: Any, sums: Tensor) -> Tensor:
    """Return the term of the loss, given those vectors joined and summed over all chunks."""
    probabilities, picks = (sums[1:] / sums[0]).chunk(2)
    weight = _setting(causal, *_WEIGHTS)
    loss: Tensor = weight * len(picks) * (probabilities * picks).sum()
    return loss


def is_usual(causal: Any, out: Any, mask: Tensor) -> bool:
    """Tell whether the `aux_loss` in the model's output, if any, is what `router_loss` computes.

    The term is so small that in half precision the whole gradient would not show a difference.
    """
    theirs, weight = getattr(out, "aux_loss", None), _setting(causal, *_WEIGHTS)
    if not isinstance(theirs, Tensor) or weight == 0:
        return True
    sums = router_sums(causal, out.router_logits, mask)
    if not sums:
        return False
    ours = router_loss(causal, torch.cat(sums)) / weight
    return bool((ours - theirs.to(ours)).abs() <= 0.02 * ours)


def _setting(causal: Any, *names: str) -> Any:
    owners = causal, causal.config.get_text_config(decoder=True)
    return next((getattr(o, name) for o in owners for name in names if hasattr(o, name)), None)

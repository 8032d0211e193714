"""The example's influence scores, against a dense EKFAC matrix from unpadded texts."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from retape import Recompute, Rule, Tape
from retape.optim import sampled_cross_entropy
from tests.support import ROOT

pytest.importorskip("peft")
example = runpy.run_path(str(ROOT / "examples" / "influence.py"))


def operands(model, layers, text, kind):
    """Return each layer's inputs and output gradients at the positions that predict a token."""
    seen = []
    handles = [m.register_forward_hook(lambda _, x, y: seen.append((x[0], y))) for m in layers]
    logits = model(text[None, :-1]).logits
    for handle in handles:
        handle.remove()
    terms = F.cross_entropy(logits[0], text[1:], reduction="none")
    loss = sampled_cross_entropy(logits)[0] if kind == "sampled" else terms[kind].sum()
    grads = torch.autograd.grad(loss, [y for _, y in seen])
    return [(x[0].detach(), g[0]) for (x, _), g in zip(seen, grads, strict=True)]


def test_scores_match_the_dense_matrix():
    model, tokens = example["load"](quick=True)
    *texts, held_out = (text[: len(text) // 4] for text in tokens)
    tape, damping = Tape(Rule(Recompute())), 1e-4
    example["fine_tune"](model.double(), tape, texts, 2)
    torch.manual_seed(1)
    scores = example["influences"](model, tape, texts, held_out, damping)

    layers = [
        m for m in model.modules() if isinstance(m, torch.nn.Linear) and m.weight.requires_grad
    ]
    torch.manual_seed(1)
    passes = [[operands(model, layers, text, "sampled") for text in texts] for _ in range(2)]
    passes.append([operands(model, layers, text, ...) for text in texts])
    passes[-1].append(operands(model, layers, held_out, -1))
    expected = 0
    for index in range(len(layers)):
        first, *others = ([own[index] for own in found] for found in passes)
        a, g = (torch.cat(side) for side in zip(*first, strict=True))
        basis = torch.kron(*(torch.linalg.eigh(x.T @ x)[1].contiguous() for x in (g, a)))
        second, real = (torch.stack([(g.T @ a).flatten() for a, g in own]) for own in others)
        matrix = basis * ((second @ basis).square().mean(0) + damping) @ basis.T
        assert torch.linalg.cond(matrix) > 10  # or the damping alone would decide
        expected = expected + real[:-1] @ torch.linalg.solve(matrix, real[-1])
    assert len(layers) == 2
    assert_close(scores, expected)

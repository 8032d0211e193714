"""Positions that the loss does not reach change no factor and no step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from retape import capture_layers
from retape.optim import KFAC, SR, sampled_cross_entropy, sampled_squared_error
from tests.layers.oracle import flat
from tests.optim.helpers import dense

LENGTHS = [6, 3, 5, 2]  # the batch divides their sum, so shapes do not show that they are packed


def language_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    if family == "GPT2":
        config = transformers.GPT2Config(n_positions=16, bos_token_id=0, eos_token_id=0, **sizes)
        return transformers.GPT2LMHeadModel(config).eval()
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=16, **sizes))


def run(model, texts, layout):
    """Return logits, labels, which positions count, and a function from rows' sums to texts'."""
    device = texts[0].device
    if layout == "packed":
        places = torch.cat([torch.arange(len(text), device=device) for text in texts])
        owners = (places == 0).cumsum(0) - 1
        tokens = torch.cat(texts)
        logits = model(tokens[None], position_ids=places[None], use_cache=False).logits[0]

        def by_text(terms):
            return terms.new_zeros(len(texts)).index_add(0, owners[:-1], terms)

        return logits[:-1], tokens[1:], places[1:] > 0, by_text
    side, width = layout
    margins = [(0, width - len(text))[:: 1 if side == "right" else -1] for text in texts]
    tokens = torch.stack([F.pad(*pair, value=-1) for pair in zip(texts, margins, strict=True)])
    mask = tokens >= 0
    tokens = tokens.where(mask, width % 11)
    places = (mask.cumsum(1) - 1).clamp_min(0) if side == "left" else None
    logits = model(tokens, attention_mask=mask, position_ids=places, use_cache=False).logits
    return logits[:, :-1], tokens[:, 1:], mask[:, 1:] & mask[:, :-1], lambda terms: terms


OPTIMIZERS = {
    "expand": lambda model: KFAC(model, damping=0.01),
    "reduce": lambda model: KFAC(model, damping=0.01, sharing="reduce"),
    "corrected": lambda model: KFAC(model, damping=0.01, eigenvalue_correction=True),
    "sr": lambda model: SR(model, damping=0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("family", "sampled"), [("GPT2", True), ("Llama", False)])
def test_padded_and_packed_texts_take_the_same_steps(family, sampled, optimizer, device):
    start = language_model(family).to(device, torch.float64)
    texts = torch.randint(11, (sum(LENGTHS),), device=device).split(LENGTHS)
    moves = []
    for layout in [("right", 6), ("right", 16), ("left", 9), "packed"]:
        model = copy.deepcopy(start)
        opt = OPTIMIZERS[optimizer](model)
        torch.manual_seed(1)
        # Later steps depend on the basis within equal eigenvalues, which rounding decides.
        for _ in range(1 if optimizer == "corrected" else 2):
            opt.zero_grad()
            with capture_layers(model) as layers:
                logits, labels, mask, by_text = run(model, texts, layout)
            terms = F.cross_entropy(logits.movedim(-1, 1), labels, reduction="none") * mask
            losses = by_text(terms.view(len(terms), -1).sum(1))
            if sampled:
                opt.update_curvature(layers, by_text(sampled_cross_entropy(logits, mask=mask)))
                losses.mean().backward()
            else:
                opt.backward(layers, losses)
            opt.step()
        moves.append(flat(model.parameters()) - flat(start.parameters()))
    for move in moves[1:]:
        assert (move - moves[0]).norm() < 1e-5 * moves[0].norm()


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("limit", [4096, 0])
def test_factors_are_means_over_the_positions_that_count(limit, sharing, device):
    layer = nn.Linear(3, 2).to(device, torch.float64)
    x = torch.randn(5, 6, 3).to(layer.weight)
    mask = torch.arange(6, device=device) < x.new_tensor([*LENGTHS, 0])[:, None]
    opt = KFAC(layer, sharing=sharing, max_factor_size=limit)
    with capture_layers(layer) as layers:
        out = layer(x.where(mask[..., None], 1e100))
    opt.update_curvature(layers, (out.sin() * mask[..., None]).sum((1, 2)))
    a, g = F.pad(x, (0, 1), value=1)[mask], layer(x).cos()[mask]
    if sharing == "reduce":
        a = torch.stack([text.mean(0) for text in a.split(LENGTHS)])
        g = torch.stack([text.sum(0) for text in g.split(LENGTHS)])
    expected = torch.kron(g.T @ g / 5, a.T @ a / len(a))
    assert_close(dense(opt.blocks()["weight"]), expected if limit else expected.diag().diag())


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("fill", [0.0, 0.1, 1e6])
def test_a_convolution_over_padding(fill, sharing, device):
    layer, x = nn.Conv1d(4, 6, 3, groups=2).to(device), torch.randn(3, 4, 20, device=device)
    blocks = []
    for extra in (0, 4):
        opt = KFAC(layer, sharing=sharing)
        with capture_layers(layer) as layers:
            out = layer(F.pad(x, (0, extra), value=fill))
        mask = (torch.arange(18 + extra, device=device) < 18).expand_as(out)
        generator = torch.Generator(device).manual_seed(0)
        opt.update_curvature(layers, sampled_squared_error(out, mask=mask, generator=generator))
        blocks.append(dense(opt.blocks()["weight"]))
    assert_close(*blocks)


def test_a_row_of_mere_rounding_is_not_reached(device):
    layer, x = nn.Linear(3, 2, bias=False).to(device), torch.randn(4, 3, 3, device=device)
    slopes = x.new_tensor([[1e-7, 1, 1e-3], [0, 1e-8, 1e-8], [1e-7, 0, 0], [1e-3, 0, 0]])
    opt = KFAC(layer)
    with capture_layers(layer) as layers:
        opt.update_curvature(layers, (layer(x).sum(2) * slopes).sum(1))
    a = x[torch.tensor([[0, 1, 1], [0, 1, 1], [0, 0, 0], [1, 0, 0]], dtype=torch.bool)]
    assert_close(opt.blocks()["weight"].input_factor[0], a.T @ a / 5)


def test_a_step_that_does_not_reach_a_layer_leaves_its_inputs_alone(device):
    layer, x = nn.Linear(3, 2, bias=False).to(device), torch.randn(4, 3, device=device)
    opt = KFAC(layer, decay=1)
    for gate in (0, 1, 0):
        with capture_layers(layer) as layers:
            opt.update_curvature(layers, gate * layer(x).sum(1))
        opt.step()
    expected = torch.kron(x.new_ones(2, 2) / 3, x.T @ x / 4)
    assert_close(dense(opt.blocks()["weight"]), expected)

"""`chunked_loss` and `slice_head` give the model's own loss, or refuse. The oracle is one call."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retape import RetapeError, Tape
from tests.integrations.test_bounded_cache import (
    FEATURES,
    UNDO,
    BoundedCache,
    assert_close,
    build,
    chunked_loss,
    loss_with,
    outcome,
    slice_head,
    text,
    transformers,
)
from tests.integrations.tiny_models import tiny
from tests.support import LONG


class WithTerm(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **kwargs):
        out = super().forward(input_ids=input_ids, labels=labels, **kwargs)
        if labels is not None:
            out.loss = out.loss + self.term(out.logits)
        return out


def with_term(term):
    model = WithTerm(build().config)
    model.term = term
    return model


def with_loss_function(**options):
    def loss_function(logits, labels, **_):
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], **options)

    model = build()
    model.loss_function = loss_function
    return model


def z_loss(logits):
    return 0.1 * logits.logsumexp(-1).square().mean()


def with_rotary(**settings):
    return build(max_position_embeddings=20, rope_parameters={"factor": 2.0, **settings})


FACTORS = {"short_factor": [1.0] * (FEATURES // 2), "long_factor": [4.0] * (FEATURES // 2)}
RIGHT = {
    "z-loss": lambda: with_term(z_loss),
    "label smoothing": lambda: with_loss_function(label_smoothing=0.3),
    "router": lambda: tiny(
        "mixtral", num_hidden_layers=2, output_router_logits=True, router_aux_loss_coef=1.0
    ),
    "dynamic": lambda: with_rotary(rope_type="dynamic"),
    "longrope": lambda: with_rotary(
        rope_type="longrope", original_max_position_embeddings=16, **FACTORS
    ),
}


def sliced(model, ids, **options):
    with slice_head(model):
        return model(ids, **options).loss


WAYS = {
    "sliced": sliced,
    "chunked": lambda model, ids, **options: loss_with(model, ids, 32, **options),
    "replayed": lambda model, ids, **options: loss_with(
        model, ids, 32, chunk_size=3, peak="auto", **options
    ),
}


@pytest.mark.parametrize("way", WAYS if LONG else ["sliced", "replayed"])
@pytest.mark.parametrize("case", RIGHT)
def test_common_terms_are_right(case, way):
    model = RIGHT[case]()
    ids, mask = text(model), (torch.arange(29) < torch.tensor([[29], [17]])).long()
    labels = ids.masked_fill((mask == 0) | (torch.arange(29) < 9), -100)
    found = outcome(WAYS[way](model, ids, labels=labels, attention_mask=mask), model)
    assert_close(found, outcome(model(ids, labels=labels, attention_mask=mask).loss, model))


WRONG = {
    "a sum": lambda: with_loss_function(reduction="sum"),
    "class weights": lambda: with_loss_function(weight=torch.rand(61)),
    "no gradient": lambda: with_term(lambda logits: logits.detach().sum()),
    "no mean of tokens": lambda: with_term(lambda logits: logits.mean((0, 1)).square().sum()),
}


@pytest.mark.parametrize("way", ["sliced", "chunked"])
@pytest.mark.parametrize("case", WRONG)
def test_a_loss_that_is_no_mean_is_refused(case, way):
    ids = text(model := WRONG[case]())
    with pytest.raises(RetapeError, match=f"loss of {type(model).__name__} cannot"):
        WAYS[way](model, ids, labels=ids)


def test_another_router_loss_is_refused_in_half_precision_too(monkeypatch):
    model = tiny("mixtral", output_router_logits=True, num_hidden_layers=1).bfloat16()
    usual = "transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func"
    monkeypatch.setattr(usual, lambda logits, *_: logits[0].square().mean() if logits else 0)
    with pytest.raises(RetapeError, match="router's usual loss"):
        loss_with(model)


def test_a_term_that_is_turned_on_later():
    ids = text(model := with_term(lambda logits: 0))
    loss_with(model, ids, 32)
    model.term = z_loss
    assert_close(loss_with(model, ids, 32), model(ids, labels=ids).loss)


def test_a_factor_that_is_turned_on_later():
    class Scaled(transformers.LlamaForCausalLM):
        factor = 1

        def forward(self, input_ids=None, labels=None, **kwargs):
            out = super().forward(input_ids=input_ids, labels=labels, **kwargs)
            if labels is not None:
                out.loss = out.loss * self.factor
            return out

    ids = text(model := Scaled(build().config))
    loss_with(model, ids, 32)
    model.factor = 2
    with pytest.raises(RetapeError, match="loss of Scaled cannot"):
        loss_with(model, ids, 32)
    expected = outcome(model(ids, labels=ids).loss, model)
    assert_close(outcome(sliced(model, ids, labels=ids), model), expected)


class Pooling(nn.Module):
    """An adapter that depends on the whole text. It starts at zero, so only gradients show that."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.inner(x) + self.gate * x.mean(1, keepdim=True)


def pool(model):
    model.model.layers[0].mlp = Pooling(model.model.layers[0].mlp)


def centre(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x - x.mean(1, keepdim=True))


@pytest.mark.parametrize(
    ("change", "dtype"), [(pool, torch.float32), (centre, torch.float32), (centre, torch.bfloat16)]
)
def test_what_depends_on_the_whole_text_is_refused_once_it_is_added(change, dtype):
    model = build().to(dtype)
    loss_with(model)
    change(model)
    with pytest.raises(RetapeError, match="LlamaForCausalLM does not give the same results"):
        loss_with(model)


def test_positions_that_are_taken_from_slots_are_refused(monkeypatch):
    monkeypatch.setattr("retape.integrations.transformers.cache._POSITIONS_FROM_SLOTS", ())
    with pytest.raises(RetapeError, match="from its slot"):
        loss_with(tiny("mpt"))


def test_the_probe_leaves_no_trace():
    def run():
        torch.manual_seed(1)
        random.seed(1)
        before = mlp.total.clone(), len(mlp.calls), len(hooked)
        with Tape(UNDO) as tape:
            loss = loss_with(model, ids)
        assert all(weight.grad is None for weight in model.parameters())
        assert all(module.training for module in model.modules())
        results = outcome(loss, model), mlp.total - before[0], torch.rand(()), random.random()
        return (
            *results,
            len(mlp.calls) - before[1],
            len(hooked) - before[2],
            len(tape.report().rows),
        )

    def count(module, args):
        module.total += 1
        module.calls.append(random.random())

    model, hooked = build("gpt2", resid_pdrop=0.3, attn_pdrop=0.3), []
    mlp, ids = model.transformer.h[0].mlp, text(model)
    mlp.register_buffer("total", torch.zeros(()))
    mlp.calls = []
    mlp.register_forward_pre_hook(count)
    mlp.c_fc.weight.register_hook(hooked.append)
    torch.testing.assert_close(run(), run(), rtol=0, atol=0)


@pytest.mark.parametrize("peak", [None, "auto"])
def test_half_precision_gradients_are_summed_in_float32(peak):
    model = build(num_hidden_layers=1, head_dim=4).bfloat16()
    ids, exact = (torch.arange(256) % 2 + 1)[None], copy.deepcopy(model).float()
    found = outcome(loss_with(model, ids, 8, chunk_size=2, peak=peak), model)[1:]
    expected = outcome(loss_with(exact, ids, 8, chunk_size=2), exact)[1:]
    found, expected = (torch.cat([g.flatten() for g in grads]) for grads in (found, expected))
    assert found.dtype == torch.bfloat16
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_layers_that_are_dropped_at_random_are_refused():
    model = build("opt", layerdrop=0.5)
    with pytest.raises(RetapeError, match="dropped at random"):
        chunked_loss(model, text(model), BoundedCache(model.config, 32), chunk_size=3)

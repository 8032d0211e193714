"""`slice_head`. The oracle is the same model's own loss, from full logits."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

from retape import RetapeError, RetapeWarning, Tape
from retape._torch.memory_events import cpu_peak
from tests.integrations.test_bounded_cache import (
    GROUPED,
    HEAD_CHANGES,
    MODELS,
    VOCABULARY,
    assert_close,
    build,
    outcome,
    text,
    transformers,
)
from tests.saved.oracle import assert_identical

slice_head = pytest.importorskip("retape.integrations.transformers").slice_head


def check(model, ids=None, **options):
    ids = text(model) if ids is None else ids
    options = {"labels": ids, **options}
    expected = outcome(model(ids, **options).loss, model)
    with slice_head(model):
        out = model(ids, **options)
    assert out.logits is None and "logits" not in out
    assert_close(outcome(out.loss, model), expected)


def from_config(name, **settings):
    config = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_models_own_loss(name, device):
    check(build(name, "eager", device))


def test_labels_masks_and_the_arguments_of_the_loss():
    model = build()
    ids = text(model)
    mask, labels = torch.ones_like(ids), ids.clone()
    mask[0, :5], labels[0, :6] = 0, -100
    check(model, ids, attention_mask=mask, labels=labels, num_items_in_batch=torch.tensor(99))
    check(model, ids, shift_labels=labels, num_items_in_batch=7)
    check(model, ids, ignore_index=int(ids[0, 3]))


def test_the_auxiliary_loss_of_a_mixture_of_experts():
    model = from_config("mixtral", **GROUPED, num_local_experts=3, router_aux_loss_coef=1.0)
    check(model, output_router_logits=True)


@pytest.mark.parametrize("change", HEAD_CHANGES)
def test_a_head_that_does_more_than_its_class(change):
    model = build()
    HEAD_CHANGES[change](model.lm_head)
    check(model)


def test_a_batch_with_no_label_has_a_zero_gradient():
    ids = text(model := build())
    with slice_head(model):
        loss, *gradients = outcome(model(ids, labels=torch.full_like(ids, -100)).loss, model)
    assert loss.isnan() and not any(gradient.any() for gradient in gradients)


def test_a_half_precision_head_does_not_add_its_blocks_one_by_one(monkeypatch):
    monkeypatch.setattr("retape.integrations.transformers.head_loss._LOGITS_AT_ONCE", 1)
    model = build(num_hidden_layers=0).bfloat16()
    ids, exact = (torch.arange(16384) % 5).view(64, -1), copy.deepcopy(model).float()
    exact(ids, labels=ids).loss.backward()
    with slice_head(model):
        model(ids, labels=ids).loss.backward()
    expected = exact.lm_head.weight.grad
    assert (model.lm_head.weight.grad - expected).norm() < 0.01 * expected.norm()


def test_gradient_checkpointing():
    model = build()
    model.gradient_checkpointing_enable()
    check(model, use_cache=False)


@pytest.mark.parametrize("targets", [["q_proj"], ["k_proj", "lm_head"]])
def test_lora_that_is_added_after_the_switch(targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    switch = slice_head(base := build())
    model, ids = peft.get_peft_model(base, config), text(base)
    out = model(ids, labels=ids)
    switch.remove()
    assert out.logits is None
    assert_close(outcome(out.loss, model), outcome(model(ids, labels=ids).loss, model))
    check(model)


@pytest.mark.parametrize("way", ["fused", "blocks", "autocast"])
def test_full_logits_never_exist(way, monkeypatch):
    if way == "blocks":
        monkeypatch.delattr(F, "linear_cross_entropy", raising=False)
    monkeypatch.setattr("retape.integrations.transformers.head_loss._LOGITS_AT_ONCE", 1)
    model = build(vocab_size=8192, num_hidden_layers=1, hidden_size=8, head_dim=4)
    ids = text(model, 250, batch=4)
    slice_head(model)

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast"):
            loss = model(ids, labels=ids).loss
        loss.backward()

    assert cpu_peak(step) < 1000 * 8192 * 4 / 2


def test_a_tape_changes_no_bit():
    model = build()
    ids = text(model)
    slice_head(model)
    with Tape(budget="200KiB"):
        loss = model(ids, labels=ids, use_cache=False).loss
    expected = model(ids, labels=ids, use_cache=False).loss
    assert_identical(outcome(loss, model), outcome(expected, model))


def test_other_calls_and_removal():
    model = build()
    ids, signature = text(model), inspect.signature(model.forward)
    logits = model(ids).logits
    first, second = slice_head(model), slice_head(model)
    assert inspect.signature(model.forward) == signature
    assert torch.equal(model.eval()(ids).logits, logits)
    assert model.train()(ids, labels=ids, return_dict=False)[1] is None
    with torch.no_grad():
        assert torch.equal(model.eval()(ids, labels=ids).logits, logits)
    second.remove()
    assert model(ids, labels=ids).logits is None
    first.remove()
    assert "forward" not in vars(model) and model(ids, labels=ids).logits is not None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_its_own_weights(clone):
    model = build()
    ids = text(model)
    slice_head(model)
    twin = clone(model)
    twin(ids, labels=ids).loss.backward()
    assert model.lm_head.weight.grad is None and twin.lm_head.weight.grad.any()


def with_own_loss(model):
    model.loss_function = lambda logits, **_: logits.sum()
    return model


class Halved(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids)[0]) / 2
        return self.loss_function(logits, labels, VOCABULARY)


class Masked(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids)[0])
        logits = logits.masked_fill(torch.arange(VOCABULARY) == 0, -torch.inf)
        return self.loss_function(logits, labels, VOCABULARY)


class Regularised(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        out = super().forward(input_ids, labels=labels)
        out.loss = out.loss + out.logits.square().mean()
        return out


class Inline(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        return F.cross_entropy(self.lm_head(self.model(input_ids)[0]).mT, labels)


@pytest.mark.parametrize("kind", [Halved, Masked, Regularised])
def test_a_head_of_the_users_own(kind):
    model = kind(build().config)
    ids = text(model)

    def run():
        out = model(ids, ids)
        return outcome(getattr(out, "loss", out), model)

    expected = run()
    with slice_head(model):
        assert_close(run(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_own_loss, "cannot be computed in slices"),
        (lambda model: Inline(model.config), "cannot be computed in slices"),
        (lambda model: model.model, "no output embedding"),
        (torch.nn.DataParallel, "one process per device"),
    ],
)
def test_what_cannot_be_right_is_refused(change, message):
    ids = text(base := build())
    with pytest.raises(RetapeError, match=message), slice_head(model := change(base)):
        model(ids, labels=ids).loss.backward()
    assert not base.lm_head._forward_pre_hooks


def test_training_without_labels_is_one_warning():
    model = build()
    ids = text(model)
    with slice_head(model):
        with torch.no_grad():
            model(ids)
        with pytest.warns(RetapeWarning, match="full logits"):
            model(ids)
        assert model(ids).logits.shape[:2] == ids.shape

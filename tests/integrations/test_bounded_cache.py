"""BoundedCache and chunked_loss. The oracle is one ordinary forward, with a mask for evictions."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import prune

from retape import Offload, RetapeError, RetapeWarning, Rule, Tape, Undo
from retape._torch.memory_events import cpu_peak
from tests.saved.oracle import assert_identical

transformers = pytest.importorskip("transformers")

from retape.integrations.transformers import (  # noqa: E402
    BoundedCache,
    KeepRecent,
    KeepSmallKeys,
    chunked_loss,
    slice_head,
)

VOCABULARY, HEADS, KV_HEADS, FEATURES, LAYERS = 61, 4, 2, 32, 2
UNDO = Rule(Undo(), tag=["keys", "values"])
COMMON = {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
GROUPED = {**COMMON, "intermediate_size": 48, "num_key_value_heads": KV_HEADS, "head_dim": FEATURES}
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": GROUPED,
    "gpt2": {**COMMON, "n_positions": 64, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gpt_neox": {**COMMON, "intermediate_size": 48},
    "opt": {**COMMON, "ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0},
    "phi": {**COMMON, "intermediate_size": 48},  # its head has a bias
    "qwen3": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 6},
    "gemma2": {**GROUPED, **MIXED, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "granite": {**GROUPED, "logits_scaling": 3.0},
    "cohere": GROUPED,  # scales its logits
}


def build(name="llama", attention="sdpa", device="cpu", **changes):
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.2, **tokens, **MODELS[name]}
    config = transformers.AutoConfig.for_model(name, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to(device).train()


def text(model, length=29, batch=2):
    return torch.randint(1, VOCABULARY, (batch, length), device=model.device)


def outcome(loss, model, **options):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return loss.detach(), *torch.autograd.grad(loss, trained, **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "attention"),
    [(name, "eager") for name in MODELS]
    + [(name, "sdpa") for name in ("llama", "gpt2", "mistral")],
)
def test_a_cache_as_long_as_the_text_matches_a_full_forward(name, attention, device):
    model = build(name, attention, device)
    ids = text(model)
    with Tape(UNDO):
        loss = chunked_loss(model, ids, BoundedCache(model.config, 29), chunk_size=8)
    assert_close(outcome(loss, model), outcome(model(ids, labels=ids, use_cache=False).loss, model))


def scattered(keys, values, count):
    """Differs by sequence and by head, and is the same in each layer, so one mask describes it."""
    generator = torch.Generator().manual_seed(count)
    return torch.rand(keys.shape[:3], generator=generator).argsort()[..., :count]


def visibility(ids, heads, size, chunk, evict):
    """Follow token numbers through the cache, and return an additive mask over the whole text."""
    batch, length = ids.shape
    mask = torch.full((batch, heads, length, length), -torch.inf)
    held = [[[] for _ in range(heads)] for _ in range(batch)]
    for start in range(0, length, chunk):
        new = list(range(start, min(start + chunk, length)))
        before = len(held[0][0])
        count, leaving = before + len(new) - size, torch.empty(0)
        if count > 0:
            leaving = evict(torch.empty(batch, heads, before, 1), None, count)
            leaving = torch.arange(before)[leaving] if isinstance(leaving, slice) else leaving
        for b in range(batch):
            for h in range(heads):
                gone = leaving.expand(batch, heads, -1)[b, h].tolist()
                kept = [token for slot, token in enumerate(held[b][h]) if slot not in gone]
                for token in new:
                    mask[b, h, token, [*kept, *range(start, token + 1)]] = 0
                held[b][h] = kept + new
    return mask.repeat_interleave(HEADS // heads, dim=1).to(ids.device)


EVICTIONS = {
    "recent": KeepRecent(sinks=2),
    "no sinks": KeepRecent(sinks=0),
    "by head": scattered,
    "shared": lambda keys, values, count: 2 * torch.arange(count),
    "strided": lambda keys, values, count: slice(1, 1 + 2 * count, 2),
}


@pytest.mark.parametrize("evict", EVICTIONS)
@pytest.mark.parametrize(("name", "attention"), [("llama", "sdpa"), ("gpt2", "eager")])
def test_eviction_matches_a_full_forward_with_those_tokens_masked(name, attention, evict, device):
    model = build(name, attention, device)
    ids, evict = text(model), EVICTIONS[evict]
    with Tape(UNDO):
        loss = chunked_loss(model, ids, BoundedCache(model.config, 11, evict), chunk_size=4)
    mask = visibility(ids, KV_HEADS if name == "llama" else HEADS, 11, 4, evict)
    expected = model(ids, attention_mask=mask, labels=ids, use_cache=False).loss
    assert_close(outcome(loss, model), outcome(expected, model))


def test_a_chunk_as_long_as_the_cache_sees_only_itself():
    model = build()
    ids, evict = text(model, 20), KeepRecent(sinks=0)
    loss = chunked_loss(model, ids, BoundedCache(model.config, 8, evict), chunk_size=8)
    mask = visibility(ids, KV_HEADS, 8, 8, evict)
    assert_close(loss, model(ids, attention_mask=mask, labels=ids).loss)


def test_a_sliding_window_that_fits_the_cache_loses_nothing():
    model = build("mistral")
    ids = text(model)
    loss = chunked_loss(model, ids, BoundedCache(model.config, 9, scattered), chunk_size=4)
    assert_close(outcome(loss, model), outcome(model(ids, labels=ids).loss, model))


def test_a_sliding_window_that_the_model_ignores():
    ids = text(model := build(sliding_window=6))
    expected = outcome(model(ids, labels=ids, use_cache=False).loss, model)
    assert_close(outcome(loss_with(model, ids, size=32), model), expected)


def test_small_keys_picks_the_largest_norms_of_each_head():
    norms = torch.tensor([[[9.0, 1, 5, 2, 4, 9], [9, 5, 1, 4, 2, 9]]])
    leaving = KeepSmallKeys(sinks=1, recent=1)(norms[..., None], None, 2)
    assert leaving.sort().values.tolist() == [[[2, 4], [1, 3]]]


@pytest.mark.parametrize("budget", [None, "400KiB"])
@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("evict", [KeepRecent(), KeepSmallKeys()], ids=repr)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_gradients_have_the_same_bits_twice(attention, evict, autocast, budget, device, no_gc):
    model = build("llama", attention, device)
    ids, cache = text(model, 45), BoundedCache(model.config, 16, evict)

    def run():
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return chunked_loss(model, ids, cache, chunk_size=8)

    with Tape(UNDO, budget=budget) as tape:
        loss = run()
    expected = outcome(run(), model)
    assert_identical(outcome(loss, model, retain_graph=True), expected)
    assert_identical(outcome(loss, model), expected)
    keys = tape.report().by("tag")["keys"]
    assert keys.held_bytes < keys.saved_bytes and tape.held_bytes == 0
    assert budget is None or tape.report().peak_bytes <= tape.budget < tape.report().saved_bytes


def test_dropout_and_a_budget(device):
    model = build("gpt2", "eager", device, resid_pdrop=0.1, attn_pdrop=0.1)
    ids, cache = text(model), BoundedCache(model.config, 16)
    torch.manual_seed(1)
    with Tape(UNDO, budget="100KiB"):
        loss = chunked_loss(model, ids, cache, chunk_size=8)
    torch.manual_seed(1)
    expected = chunked_loss(model, ids, cache, chunk_size=8)
    assert_identical(outcome(loss, model), outcome(expected, model))


@pytest.mark.parametrize("chunks", [2, 9, 24])
@pytest.mark.parametrize("evict", [KeepRecent(), KeepSmallKeys()], ids=repr)
def test_cache_bytes_are_one_cache_and_the_rows_overwritten(evict, chunks, device):
    model = build(device=device)
    ids = text(model, 4 * chunks, batch=1)
    with Tape(UNDO) as tape:
        loss = chunked_loss(model, ids, BoundedCache(model.config, 32, evict), chunk_size=4)
    rows = tape.report().rows
    held = sum(row.held_bytes for row in rows if row.tag or "rebuild" in row.reason)
    each_token_once = ids.numel() * 2 * LAYERS * KV_HEADS * FEATURES * 4
    assert loss.requires_grad and each_token_once <= held <= 1.25 * each_token_once


@pytest.mark.parametrize("fused", [True, False])
def test_the_logits_never_exist_all_at_once(fused, monkeypatch):
    if not fused:
        monkeypatch.delattr(F, "linear_cross_entropy", raising=False)
    monkeypatch.setattr("retape.integrations.transformers.head_loss._LOGITS_AT_ONCE", 1)
    model = build(vocab_size=16384, num_hidden_layers=1, hidden_size=8)
    ids, found = text(model, 1000, batch=1), []

    def step():
        with Tape(UNDO):
            loss = chunked_loss(model, ids, BoundedCache(model.config, 1000), chunk_size=250)
        found.extend(outcome(loss, model))

    assert cpu_peak(step) < 1000 * 16384 * 4 / 2
    assert_close(found, outcome(model(ids, labels=ids).loss, model))


def test_a_chunk_with_no_label():
    model = build()
    ids = text(model)
    labels = ids.masked_fill(torch.arange(29) < 12, -100)
    loss = chunked_loss(model, ids, BoundedCache(model.config, 29), chunk_size=8, labels=labels)
    assert_close(outcome(loss, model), outcome(model(ids, labels=labels).loss, model))


@pytest.mark.parametrize("evict", [KeepRecent(), KeepSmallKeys()], ids=repr)
def test_a_peak_with_spill_holds_a_text_whose_keys_alone_exceed_it(evict, tmp_path):
    model = build(num_hidden_layers=1, num_key_value_heads=HEADS, head_dim=128)
    ids, cache, found = text(model, 1536, batch=1), BoundedCache(model.config, 48, evict), []
    room, weights = 4 * 2**20, sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    limits = {"peak": weights + room, "spill": Offload("disk", directory=tmp_path)}

    def step(**limits):
        found.append(outcome(chunked_loss(model, ids, cache, chunk_size=32, **limits), model))

    assert cpu_peak(lambda: step(**limits)) <= room < ids.numel() * 2 * HEADS * 128 * 4
    step()
    assert_close(*found)
    assert not list(tmp_path.iterdir())


def test_the_tape_of_a_peak_lasts_as_long_as_its_model():
    model = build()
    with pytest.warns(RetapeWarning, match="cannot be met") as caught:
        for _ in range(2):
            loss_with(model, peak="1KiB").backward()
    assert len(caught) == 1
    loss_with(model, peak="auto").backward()
    with torch.no_grad(), Tape():
        assert not loss_with(model, peak="1KiB").requires_grad
    model = weakref.ref(model)
    del caught
    gc.collect()
    assert model() is None


def test_many_chunks_under_autocast_are_not_summed_in_half_precision():
    model = build(num_hidden_layers=1, initializer_range=0.02)
    ids, weight, found = (torch.arange(1024) % 50)[None], model.model.layers[0].mlp.down_proj, []
    for enabled in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = loss_with(model, ids, chunk_size=4)
        found += torch.autograd.grad(loss, weight.weight)
    assert (found[0] - found[1]).norm() < 0.01 * found[1].norm()


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi"], ids=["plain", "tied", "biased"])
@pytest.mark.parametrize("way", ["chunked", "taped", "sliced"])
@pytest.mark.filterwarnings("ignore:A backward pass with create_graph=True is running after")
def test_second_derivative(way, name):
    model = build(name, "eager").double()
    ids = text(model, 12)

    def penalised(loss):
        gradients = outcome(loss, model, create_graph=True)[1:]
        return outcome(loss + sum(gradient.square().sum() for gradient in gradients), model)[1:]

    expected = penalised(model(ids, labels=ids).loss)
    if way == "sliced":
        with slice_head(model):
            loss = model(ids, labels=ids).loss
    else:
        loss = loss_with(model, ids, peak="auto" if way == "taped" else None)
    torch.testing.assert_close(penalised(loss), expected, rtol=1e-3, atol=1e-4)


def test_left_padding_is_right_or_refused_when_the_model_is_called_directly():
    model = build().eval()
    ids, mask = text(model, 12), (torch.arange(12) >= torch.tensor([[0], [6]])).long()

    def last_logits(cache):
        for end in (4, 8, 12):
            out = model(ids[:, end - 4 : end], attention_mask=mask[:, :end], past_key_values=cache)
        return out.logits

    newest = KeepRecent(sinks=0)
    visible = visibility(ids, KV_HEADS, 8, 4, newest).masked_fill(mask[:, None, None] == 0, -1e30)
    expected = model(ids, attention_mask=visible).logits[:, 8:]
    assert_close(last_logits(BoundedCache(model.config, 8, newest)), expected)
    with pytest.raises(RetapeError, match="padding before real tokens"):
        last_logits(BoundedCache(model.config, 8, KeepRecent(sinks=2)))


def test_labels_and_padding_on_the_right():
    model = build()
    ids = text(model)
    mask, labels = torch.ones_like(ids), ids.clone()
    mask[0, 13:], labels[1, :10] = 0, -100
    cache = BoundedCache(model.config, 32)
    loss = chunked_loss(model, ids, cache, chunk_size=8, labels=labels, attention_mask=mask)
    expected = model(ids, attention_mask=mask, labels=labels.masked_fill(mask == 0, -100)).loss
    assert_close(outcome(loss, model), outcome(expected, model))


HEAD_CHANGES = {
    "hook": lambda head: head.register_forward_hook(lambda _, __, out: out / 2),
    "pre-hook": lambda head: head.register_forward_pre_hook(lambda _, args: args[0] / 2),
    "backward hook": lambda head: head.register_full_backward_hook(lambda _, g, __: (g[0] / 2,)),
    "forward": lambda head: setattr(head, "forward", lambda x: F.linear(x, head.weight).tanh()),
    "pruned": lambda head: prune.l1_unstructured(head, "weight", 0.5),
}


@pytest.mark.parametrize("change", HEAD_CHANGES)
def test_a_linear_head_that_does_more_than_its_class(change):
    model = build()
    HEAD_CHANGES[change](model.lm_head)
    ids = text(model)
    loss = chunked_loss(model, ids, BoundedCache(model.config, 32), chunk_size=8)
    assert_close(outcome(loss, model), outcome(model(ids, labels=ids).loss, model))


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["k_proj", "lm_head"]])
def test_lora(targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(build(), config)
    ids = text(model)
    with Tape(UNDO, budget="200KiB"):
        loss = chunked_loss(model, ids, BoundedCache(model.config, 32), chunk_size=8)
    assert_close(outcome(loss, model), outcome(model(ids, labels=ids).loss, model))


@pytest.mark.filterwarnings("ignore:.past_key_values. is deprecated")
def test_generation_and_reuse():
    model = build().eval()
    ids, cache = text(model, 6), BoundedCache(model.config, 12)
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False}
    found = model.generate(ids, past_key_values=cache, **options)
    assert torch.equal(found[:, :13], model.generate(ids, **options)[:, :13])
    assert cache.get_seq_length() == 25 and cache.layers[0].keys.shape[2] == 12
    with torch.no_grad():
        assert_close(chunked_loss(model, ids, cache, chunk_size=4), model(ids, labels=ids).loss)
    assert cache.get_seq_length() == 0


def loss_with(model, ids=None, size=16, evict=None, **options):
    ids = text(model) if ids is None else ids
    cache = BoundedCache(model.config, size, evict)
    return chunked_loss(model, ids, cache, **{"chunk_size": 8, **options})


def under_a_tape(model, **options):
    with Tape():
        loss_with(model, **options)


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def with_other_logits(model):
    def double(module, args, out):
        out.logits = out.logits * 2

    model.register_forward_hook(double)
    return model


def config(name, **settings):
    return transformers.AutoConfig.for_model(name, **settings)


MISTAKES = {
    "Pad on the right": lambda m: loss_with(m, attention_mask=torch.arange(29).expand(2, -1) > 2),
    "does not fit": lambda m: loss_with(m, chunk_size=17),
    "room for only 2": lambda m: loss_with(m, size=10),
    "`chunk_size` must be": lambda m: loss_with(m, chunk_size=0),
    "`size` must be": lambda m: loss_with(m, size=1.5),
    "`sinks` must be": lambda m: KeepRecent(sinks=-1),
    "evict takes": lambda m: loss_with(m, evict=KeepRecent),
    "repeated or out of range": lambda m: loss_with(m, evict=lambda k, v, n: torch.ones(n).long()),
    "out of range": lambda m: loss_with(m, evict=lambda k, v, n: torch.arange(n) - 1),
    r"shape \(3,\)": lambda m: loss_with(m, evict=lambda k, v, n: slice(3)),
    "returned list": lambda m: loss_with(m, evict=lambda k, v, n: list(range(n))),
    r"shape \(batch, length\)": lambda m: loss_with(m, text(m)[0]),
    "shaped like input_ids": lambda m: loss_with(m, labels=text(m, 5)),
    "no token to predict": lambda m: loss_with(m, text(m, 1)),
    "at least two tokens": lambda m: loss_with(m, text(m, 0)),
    "no output embedding": lambda m: loss_with(m.model),
    "gradient checkpointing": lambda m: loss_with(checkpointed(m)),
    "other logits": lambda m: loss_with(with_other_logits(m)),
    "only 64 positions": lambda m: loss_with(build("gpt2"), text(m, 65)),
    "give peak= too": lambda m: loss_with(m, spill="disk"),
    "peak": lambda m: loss_with(m, peak="lots"),
    "tape of its own": lambda m: under_a_tape(m, peak="auto"),
    "cache takes": lambda m: chunked_loss(m, text(m), 16),
    "takes model.config": lambda m: BoundedCache(m, 16),
    "rolled back": lambda m: BoundedCache(m.config, 16).crop(-1),
    "ALiBi": lambda m: BoundedCache(config("bloom"), 16),
    "from its slot": lambda m: BoundedCache(config("falcon", alibi=True), 16),
    "has an encoder": lambda m: BoundedCache(config("t5"), 16),
    "chunked_attention": lambda m: BoundedCache(config("llama4_text"), 16),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_be_right_is_refused(message):
    model = build()
    with pytest.raises(RetapeError, match=message):
        MISTAKES[message](model)
    assert not model.model._forward_hooks

"""State-space and hybrid models over streams, and rows that restart. The oracle reads each text
alone: in one call of the model, or, where tokens are evicted, through a cache of its own."""

import pytest
import torch
import torch.nn.functional as F

import retape
from tests.integrations.test_bounded_cache import (
    BoundedCache,
    KeepRecent,
    KeepSmallKeys,
    build,
    chunked_loss,
    text,
    transformers,
)
from tests.integrations.test_every_model import gradient
from tests.integrations.tiny_models import tiny

read_chunk = pytest.importorskip("retape.integrations.transformers").read_chunk
needs_one_cache = pytest.mark.skipif(
    not hasattr(transformers.cache_utils, "LinearAttentionLayer"),
    reason="this transformers gives each state-space model a cache of its own",
)
SMALL = {"qwen3_next": {"layer_types": ["linear_attention", "full_attention"]}}
RECURRENT = [
    *(pytest.param(n, marks=needs_one_cache) for n in ("mamba2", "jamba", "qwen3_next")),
    "rwkv",
]


def small(name):
    return tiny(name, num_hidden_layers=2, **SMALL.get(name, {}))


def assert_same_gradient(model, found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    found, expected = gradient(model, found), gradient(model, expected)
    assert (found - expected).norm() < 1e-4 * expected.norm()


def loss_of(logits, ids):
    return F.cross_entropy(logits.mT, (ids + 1) % 50, reduction="sum") / 10


@pytest.mark.parametrize("name", RECURRENT)
def test_chunked_loss(name):
    model = small(name)
    ids, cache = text(model, 28), BoundedCache(model.config, 28)
    for options in ({"chunk_size": 9}, {"chunk_size": 3, "peak": "auto"}):
        expected = model(ids, labels=ids, use_cache=False).loss
        assert_same_gradient(model, chunked_loss(model, ids, cache, **options), expected)


@needs_one_cache
def test_a_stock_cache_serves_step_after_step():
    model = small("qwen3_next")
    cache = transformers.DynamicCache(config=model.config)
    for _ in range(2):
        ids = text(model, 12)
        expected = model(ids, labels=ids, use_cache=False).loss
        assert_same_gradient(model, chunked_loss(model, ids, cache, chunk_size=4), expected)


def in_one_call(model, ids, *_):
    return loss_of(model(ids, use_cache=False).logits, ids)


def alone(model, ids, cache, length):
    cache.reset()
    chunks = ids.split(length, dim=1)
    return sum(loss_of(model(c, past_key_values=cache, use_cache=True).logits, c) for c in chunks)


def check_rows(model, cache, length, oracle):
    """Each row holds several texts, which end after these chunks."""
    ends, ids, total = [(1, 6, 7), (3, 7)], text(model, 7 * length), 0
    with retape.Window(9) as window:
        for done, chunk in enumerate(ids.split(length, dim=1), 1):
            total = total + loss_of(read_chunk(model, chunk, cache), chunk)
            assert window.reset(window.push(cache), [done in row for row in ends]) is cache
    expected = 0
    for row, stops in enumerate(ends):
        for start, stop in zip((0, *stops), stops, strict=False):
            part = ids[row : row + 1, start * length : stop * length]
            expected = expected + oracle(model, part, cache, length)
    assert_same_gradient(model, total, expected)


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_stream_whose_rows_restart(name, length):
    if (name, length) == ("rwkv", 1):
        length = 2  # See the next test.
    model = small(name)
    check_rows(model, BoundedCache(model.config, 32), length, in_one_call)


def test_rwkv_takes_single_tokens_in_one_row_only():
    """With more, transformers broadcasts each row's state against every other row."""
    model = small("rwkv")
    ids, cache = text(model, 5, batch=1), BoundedCache(model.config, 8)
    total = sum(loss_of(read_chunk(model, token, cache), token) for token in ids.split(1, dim=1))
    assert_same_gradient(model, total, in_one_call(model, ids))
    with pytest.raises(retape.RetapeError, match="RwkvForCausalLM does not give the same"):
        read_chunk(model, text(model, 1), BoundedCache(model.config, 8))


@pytest.mark.filterwarnings("ignore:.past_key_values. is deprecated")
@pytest.mark.parametrize(
    ("name", "evict"),
    [("llama", KeepSmallKeys(sinks=1)), ("gpt2", KeepRecent(2)), ("gemma2", KeepRecent(2))],
)
def test_a_row_that_restarts_evicts_as_it_would_alone(name, evict):
    model = build(name, "eager" if name == "gemma2" else "sdpa")
    check_rows(model, BoundedCache(model.config, 11, evict), 4, alone)


def test_the_mask_does_not_grow_with_an_endless_stream():
    model = build()
    cache = BoundedCache(model.config, 12)
    with torch.no_grad():
        for step in range(30):
            read_chunk(model, text(model, 4), cache)
            cache.reset_rows([step % 2 == 0, step % 2 == 1])
    assert cache.get_seq_length() <= 12


@pytest.mark.filterwarnings("ignore:.past_key_values. is deprecated")
def test_mistakes_with_rows():
    model, window = build(), retape.Window(2)
    ids, cache = text(model, 4), BoundedCache(model.config, 12)
    read_chunk(model, ids, cache)
    with pytest.raises(retape.RetapeError, match="batch of 2"):
        window.reset(cache, [True] * 3)
    with pytest.raises(retape.RetapeError, match="restart empty"):
        window.reset(cache, [True, False], initial=1)
    window.reset(cache, [True, False])
    with pytest.raises(retape.RetapeError, match="read_chunk"):
        model(ids, past_key_values=cache)
    model.gradient_checkpointing_enable()
    with pytest.raises(retape.RetapeError, match="gradient checkpointing"):
        read_chunk(model, ids, cache)


@needs_one_cache
@pytest.mark.parametrize(
    ("length", "message"), [(4, "did not continue"), (1, "write over their state")]
)
def test_calling_mamba_directly_names_the_cause(length, message):
    model = small("mamba")
    cache = transformers.DynamicCache(config=model.config)
    with retape.Window(9) as window, pytest.raises(retape.RetapeError, match=message):
        for chunk in text(model, 3 * length).split(length, dim=1):
            logits = model(chunk, cache=cache, use_cache=True).logits
            window.push(cache)
            window.backward(loss_of(logits, chunk))


@pytest.mark.filterwarnings("error:.*matched no saved tensor")
def test_a_peak_asks_for_no_keys_of_a_model_without_attention():
    config = transformers.RwkvConfig(vocab_size=32, hidden_size=8, num_hidden_layers=2)
    model, ids = transformers.RwkvForCausalLM(config), torch.randint(32, (1, 8))
    loss = chunked_loss(model, ids, BoundedCache(config, 8), chunk_size=4, peak="auto")
    torch.testing.assert_close(loss, model(ids, labels=ids, use_cache=False).loss)

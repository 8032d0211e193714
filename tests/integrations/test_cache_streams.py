"""`Window` and `cut` on transformers' caches. The oracle runs the chunks again in plain PyTorch."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import retape
from tests.graph.helpers import grads_of, graph_size
from tests.integrations.test_bounded_cache import (
    BoundedCache,
    KeepSmallKeys,
    assert_close,
    build,
    slice_head,
    text,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore:.past_key_values. is deprecated")
CACHES = {
    "dynamic": lambda config: transformers.DynamicCache(config=config),
    "bounded": lambda config: BoundedCache(config, 12),
    "small keys": lambda config: BoundedCache(config, 12, KeepSmallKeys(sinks=1)),
    "static": lambda config: transformers.StaticCache(config=config, max_cache_len=24),
}


def loss_of(model, chunk, cache):
    return model(chunk, labels=chunk, past_key_values=cache, use_cache=True).loss


def each_buffer(cache, change):
    for layer in cache.layers:
        layer.keys, layer.values = change(layer.keys), change(layer.values)


def by_running_again(versions, chunks, cache, reach):
    """Return the last chunk's gradient, with `versions[t]` for chunk t."""
    versions = [copy.deepcopy(version) for version in versions]
    for index, (version, chunk) in enumerate(zip(versions, chunks, strict=False)):
        loss = loss_of(version, chunk, cache)
        each_buffer(cache, torch.clone if index >= len(versions) - reach else torch.detach)
    loss.backward()
    return [
        sum(g for g in gs if g is not None) for gs in zip(*map(grads_of, versions), strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "kind", "taped"),
    [("llama", kind, False) for kind in CACHES]
    + [("gemma2", "dynamic", False), ("gpt2", "dynamic", False), ("llama", "bounded", True)],
)
def test_a_stock_model_trains_over_a_stream(name, kind, taped):
    model, versions = build(name, "eager"), []
    chunks, cache = text(model, 24).split(4, dim=1), CACHES[kind](model.config)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    tape = retape.Tape(retape.Rule(retape.Recompute())) if taped else nullcontext()
    with retape.Window(3) as window:
        for chunk in chunks:
            versions.append(copy.deepcopy(model))
            with tape:
                loss = loss_of(model, chunk, cache)
            assert window.push(cache) is cache
            window.backward(loss)
            expected = by_running_again(versions, chunks, CACHES[kind](model.config), 3)
            assert_close(grads_of(model), expected)
            optimizer.step()
            optimizer.zero_grad()


def test_the_graph_stops_growing():
    model, sizes = build(), []
    cache = CACHES["bounded"](model.config)
    with retape.Window(2) as window:
        for chunk in text(model, 32).split(4, dim=1):
            out = model(chunk, labels=chunk, past_key_values=cache, use_cache=True)
            sizes.append(graph_size(window.push(out).loss))
    assert sizes[0] < sizes[-3] == sizes[-1]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_cut(name):
    model = build(name, "eager")
    first, second = text(model, 16).split(8, dim=1)
    cache = CACHES["dynamic"](model.config)
    loss_of(model, first, cache)
    retape.cut(cache)
    loss_of(model, second, cache).backward()
    found = grads_of(model)
    model.zero_grad()
    fresh = CACHES["dynamic"](model.config)
    assert_close(found, by_running_again([model] * 2, [first, second], fresh, 1))


def test_a_cache_that_the_model_left_out_is_an_error():
    model = build()
    model.gradient_checkpointing_enable()
    cache = CACHES["dynamic"](model.config)
    with retape.Window(2) as window, pytest.raises(retape.RetapeError, match="checkpointing"):
        loss_of(model, text(model), cache)
        window.push(cache)


@pytest.mark.parametrize("kind", CACHES)
def test_a_checkpoint_that_writes_to_the_cache_again_is_an_error(kind):
    model = build()
    cache, ids = CACHES[kind](model.config), text(model, 4)
    with torch.no_grad():
        for _ in range(3):
            loss_of(model, ids, cache)
    with retape.Window(2) as window, pytest.raises(retape.RetapeError, match="ran again"):
        loss = checkpoint(loss_of, model, ids, cache, use_reentrant=False)
        window.push(cache)
        window.backward(loss)


@pytest.mark.parametrize("kind", ["static", "bounded"])
def test_keys_that_need_no_gradient(kind):
    """As under LoRA: the first layer saves its keys for the queries' gradient alone."""
    model = build()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("q_proj" in name)
    chunks, cache = text(model, 12).split(4, dim=1), CACHES[kind](model.config)
    with retape.Window(3) as window:
        for chunk in chunks:
            loss = loss_of(model, chunk, cache)
            window.push(cache)
        expected = by_running_again([model] * 3, chunks, CACHES[kind](model.config), 3)
        window.backward(loss)
    pairs = [(p.grad, e) for p, e in zip(model.parameters(), expected, strict=True)]
    assert_close(*zip(*[pair for pair in pairs if pair[0] is not None], strict=True))


def test_the_rows_of_a_stock_cache_cannot_restart():
    with pytest.raises(retape.RetapeError, match=r"cache\.reset\(\) between texts"):
        retape.Window(2).reset(transformers.DynamicCache(), [True])


def test_a_sliced_head_in_a_stream():
    def train(model):
        cache, optimizer = CACHES["bounded"](model.config), torch.optim.SGD(model.parameters(), 0.1)
        with retape.Window(3) as window:
            for chunk in chunks:
                loss = loss_of(model, chunk, cache)
                window.push(cache)
                window.backward(loss)
                optimizer.step()
        return grads_of(model)

    model = build("gemma2", "eager")  # It caps its logits, so backward calls it again.
    chunks, twin = text(model, 12).split(4, dim=1), copy.deepcopy(model)
    with slice_head(model):
        assert_close(train(model), train(twin))
    assert vars(model).keys() == vars(twin).keys()

"""Every causal language model of transformers is right, or is refused by name.

The oracle is one call of the model. RETAPE_LONG_TESTS=1 runs them all.
"""

import pytest
import torch
import torch.nn.functional as F

import retape
from tests.support import LONG

transformers = pytest.importorskip("transformers")

from retape.integrations.transformers import (  # noqa: E402
    BoundedCache,
    KeepRecent,
    chunked_loss,
    read_chunk,
    slice_head,
)
from tests.integrations.tiny_models import NAMES, VOCABULARY, any_cache, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
LENGTH = 28
SUPPORTED = ["bamba", "falcon_h1"]
"""These must not be refused, where transformers has one cache for all models."""


def gradient(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    pairs = zip(found, model.parameters(), strict=True)
    return torch.cat([(torch.zeros_like(p) if g is None else g).flatten() for g, p in pairs])


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def loss_of_logits(model, ids, logits=None):
    logits = model(input_ids=ids, use_cache=False).logits if logits is None else logits
    return F.cross_entropy(logits.mT, ids.roll(-1, 1))


def sliced(model, ids):
    with slice_head(model):
        return own_loss(model, ids)


def chunked(model, ids):
    return chunked_loss(model, ids, any_cache(model.config, LENGTH), chunk_size=10)


def replayed(model, ids):
    return chunked_loss(model, ids, any_cache(model.config, LENGTH), chunk_size=3, peak="auto")


def streamed(model, ids):
    cache, logits = any_cache(model.config, LENGTH), []
    with retape.Window(9) as window:
        for chunk in ids.split(10, dim=1):
            logits.append(read_chunk(model, chunk, cache))
            window.push(cache)
    return loss_of_logits(model, ids, torch.cat(logits, dim=1))


WAYS = {sliced: own_loss, chunked: own_loss, replayed: own_loss, streamed: loss_of_logits}


@pytest.mark.parametrize("name", NAMES if LONG else SUPPORTED)
def test_right_or_refused(name):
    ids = torch.randint(3, VOCABULARY, (2, LENGTH))
    try:
        model = tiny(name)
        if hasattr(model.config, "output_router_logits"):
            model.config.output_router_logits = True
        oracles = (own_loss, loss_of_logits)
        expected = {oracle: gradient(model, oracle(model, ids)) for oracle in oracles}
    except Exception as error:
        assert name not in SUPPORTED
        pytest.skip(f"no tiny model: {error!r:.100}")
    for way, oracle in WAYS.items():
        try:
            found = gradient(model, way(model, ids))
        except retape.RetapeError as error:
            assert type(model).__name__ in str(error), way.__name__
            is_early = not hasattr(transformers.cache_utils, "LinearAttentionLayer")
            assert is_early or name not in SUPPORTED, way.__name__
            print(f"{name} {way.__name__}: refused: {error}")
        else:
            error = (found - expected[oracle]).norm() / expected[oracle].norm()
            assert error < 1e-3, way.__name__
            print(f"{name} {way.__name__}: right")


@pytest.mark.parametrize("name", NAMES if LONG else ["gemma3_text"])
@torch.no_grad()
def test_evicting_is_masking(name):
    """The oracle keeps every token, and masks those that a cache of 12 has evicted."""
    if name == "git":
        pytest.skip("it shifts the oracle's mask, to make room for an image")
    ids = torch.randint(3, VOCABULARY, (2, 20))
    try:
        model = tiny(name).eval()
        bounded, whole = (BoundedCache(model.config, size, KeepRecent(2)) for size in (12, 20))
        found = [read_chunk(model, chunk, bounded) for chunk in ids.split(4, dim=1)][-1]
    except Exception as error:
        assert LONG
        pytest.skip(f"refused, or no tiny model: {error!r:.100}")

    def hide(module, args, kwargs):
        seen = max((layer.seen for layer in whole.layers if hasattr(layer, "seen")), default=0)
        mask = torch.ones(2, seen + 4, dtype=torch.long)
        mask[:, 2 : max(seen - 6, 2)] = 0
        if name in ("opt", "biogpt"):  # They would count positions along the mask.
            kwargs["position_ids"] = torch.arange(seen, seen + 4).expand(2, -1)
        return args, kwargs | {"attention_mask": mask}

    with model.register_forward_pre_hook(hide, with_kwargs=True):
        whole._is_masked = True
        expected = [read_chunk(model, chunk, whole) for chunk in ids.split(4, dim=1)][-1]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)

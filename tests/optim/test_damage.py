"""A state with any one field damaged is refused, and leaves the optimizer as it was."""

import copy
import functools
import math
import operator
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from retape import RetapeError, capture_layers
from retape.optim import KFAC, SR
from tests.optim.helpers import feed, saved

FIXTURES = Path(__file__).parent / "fixtures"
KINDS = {"kfac_v1": KFAC, "kfac_v2": KFAC, "sr_v1": SR}
EXAMPLES = 10_000 if os.environ.get("RETAPE_LONG_TESTS") else 400
JUNK = [None, True, -7, -2.5, math.nan, "text", [], [3, 3], {}, {"key": 1}, torch.ones(2, 7)]


def opened(name, device="cpu"):
    """Each file was written between two batches of a step. Never regenerate one."""
    stored = torch.load(FIXTURES / f"{name}.pt", device, weights_only=True)
    size, width = stored["model"]["0.weight"].shape
    embed, head = nn.Embedding(size, width), nn.Linear(width, size)
    head.weight = embed.weight
    model = nn.Sequential(embed, nn.Linear(width, width), nn.LayerNorm(width), nn.PReLU(), head)
    model.to(device).load_state_dict(stored["model"])
    return stored, model, KINDS[name](model)


@pytest.mark.parametrize("name", KINDS)
def test_every_format_still_loads(name, device):
    stored, model, opt = opened(name, device)
    opt.load_state_dict(stored["optimizer"])
    assert stored["optimizer"]["curvature"]["version"] == int(name[-1])
    feed(model, opt, stored["tokens"])
    opt.step()
    assert_close(model.state_dict(), stored["next_model"], rtol=1e-4, atol=1e-5)


def paths(node, path=()):
    children = node.items() if isinstance(node, dict) else ()
    for key, child in enumerate(node) if isinstance(node, list) else children:
        yield (*path, key)
        yield from paths(child, (*path, key))


def is_optional(path, value):
    """Whether a valid state could hold `value` here. `...` stands for no entry at all."""
    if value is ...:
        lists = ("estimates", "pending", "layouts", "batches", "state")
        return path[-2:-1] in [(name,) for name in lists] or path[-3:-2] == ("gradients",)
    if value is None:
        return path[-2:-1] in [("layouts",), ("previous",), ("gradients",)] or (
            path[-1] == "norm_constraint"
        )
    empty = path[-1] in ("estimates", "batches", "layouts", "state")
    return empty and type(value) in (list, dict) and not value


def damages(old):
    found = [..., *(junk for junk in JUNK if type(junk) is not type(old))]
    if isinstance(old, torch.Tensor) and old.numel():
        found += [old[None], torch.cat([old, old], -1), old.bool(), old.to("meta")]
        found += [old * math.nan if old.is_floating_point() else old + 1000]
    return found + ([-7, math.nan] if type(old) in (int, float) else [])


@pytest.mark.parametrize("name", KINDS)
def test_one_damaged_field(name):
    stored, model, opt = opened(name)
    feed(model, opt, stored["tokens"])
    opt.step()
    feed(model, opt, stored["tokens"])
    before, good = saved(opt), stored["optimizer"]

    @settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(list(paths(good))), st.integers(0, 99))
    def check(path, choice):
        parent = state = copy.copy(good)
        for key in path[:-1]:
            parent[key] = copy.copy(parent[key])
            parent = parent[key]
        options = [junk for junk in damages(parent[path[-1]]) if not is_optional(path, junk)]
        if (junk := options[choice % len(options)]) is ...:
            del parent[path[-1]]
        else:
            parent[path[-1]] = junk
        with pytest.raises(RetapeError, match="state_dict"):
            opt.load_state_dict(state)

    check()
    assert saved(opt) == before


@pytest.mark.parametrize("name", ["kfac_v1", "kfac_v2"])
def test_one_side_of_each_block_in_another_precision(name):
    stored, model, opt = opened(name)
    for path in paths(stored["optimizer"]):
        if path[-1] == "input":
            parent = functools.reduce(operator.getitem, path[:-1], stored["optimizer"])
            parent["input"] = parent["input"].double()
    opt.load_state_dict(stored["optimizer"])
    feed(model, opt, stored["tokens"])
    opt.step()
    assert_close(model.state_dict(), stored["next_model"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("state", [None, [], {"curvature": 3}])
@pytest.mark.parametrize("kind", [KFAC, SR])
def test_what_is_no_state_at_all(kind, state):
    with pytest.raises(RetapeError, match=r"holds no .* curvature"):
        kind(nn.Linear(2, 2)).load_state_dict(state)


@pytest.mark.parametrize(("name", "other"), [("kfac_v1", SR), ("sr_v1", KFAC)])
def test_the_other_optimizers_state(name, other):
    stored, model, _ = opened(name)
    with pytest.raises(RetapeError, match="for another optimizer"):
        other(model).load_state_dict(stored["optimizer"])


def test_a_layout_that_does_not_fit_is_named_when_it_is_used():
    stored, model, opt = opened("kfac_v2")
    for layout in stored["optimizer"]["curvature"]["layouts"].values():
        layout[0] = 5
    opt.load_state_dict(stored["optimizer"])
    with capture_layers(model) as layers:
        losses = model(stored["tokens"]).sum((1, 2))
    with pytest.raises(RetapeError, match="state was damaged"):
        opt.update_curvature(layers, losses)

"""A state with any one field damaged is refused, and leaves the optimizer as it was."""

import copy
import functools
import math
import operator
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from retape import RetapeError
from retape.optim import KFAC, SR
from tests.optim.helpers import feed, saved
from tests.support import LONG
from tests.zoo import Net

FIXTURES = Path(__file__).parent / "fixtures"
KINDS = {"kfac_v1": KFAC, "kfac_v2": KFAC, "kfac_v3": KFAC, "sr_v1": SR, "sr_v2": SR}
EXAMPLES = 10_000 if LONG else 400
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
    assert_resumes(stored, model, opt)


def paths(node, path=()):
    children = node.items() if isinstance(node, dict) else ()
    for key, child in enumerate(node) if isinstance(node, list) else children:
        yield (*path, key)
        yield from paths(child, (*path, key))


def is_optional(path, value):
    """Whether a valid state could hold `value` here. `...` stands for no entry at all."""
    if value is ...:
        lists = ("estimates", "pending", "batches", "state")
        return path[-2:-1] in [(name,) for name in lists] or path[-3:-2] == ("gradients",)
    if value is None:
        return path[-2:-1] in [("previous",), ("gradients",)] or (path[-1] == "norm_constraint")
    empty = path[-1] in ("estimates", "batches", "state")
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
    @given(st.sampled_from([p for p in paths(good) if "layouts" not in p]), st.integers(0, 99))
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


@pytest.mark.parametrize("name", ["kfac_v1", "kfac_v2", "kfac_v3"])
def test_one_side_of_each_block_in_another_precision(name):
    stored, model, opt = opened(name)
    for path in paths(stored["optimizer"]):
        if path[-1] == "input":
            parent = at(stored["optimizer"], path[:-1])
            parent["input"] = parent["input"].double()
    opt.load_state_dict(stored["optimizer"])
    assert_resumes(stored, model, opt)


def at(state, path):
    return functools.reduce(operator.getitem, path, state)


def assert_refused(opt, state, message):
    before = saved(opt)
    with pytest.raises(RetapeError, match=message):
        opt.load_state_dict(state)
    assert saved(opt) == before


def assert_resumes(stored, model, opt):
    feed(model, opt, stored["tokens"])
    opt.step()
    assert_close(model.state_dict(), stored["next_model"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["kfac_v1", "kfac_v2", "kfac_v3"])
@pytest.mark.parametrize("damage", ["overflow", "sign"])
def test_values_that_no_gradients_give(name, damage):
    stored, _, opt = opened(name)
    good = stored["optimizer"]
    chosen = [p for p in paths(good) if torch.is_tensor(at(good, p)) and at(good, p).numel()]
    if damage == "sign":  # momentum and eigenvectors have either sign
        chosen = [p for p in chosen if p[0] != "state"]
        chosen = [p for p in chosen if p[-2] != "spectrum" or p[-1] == "moments"]
    assert chosen
    for path in chosen:
        state, old = copy.deepcopy(good), at(good, path)
        new = -old - 1e-3 if damage == "sign" else old.double() + 1e300
        at(state, path[:-1])[path[-1]] = new
        assert_refused(opt, state, rf"\.{path[-1]}: Holds")


@pytest.mark.parametrize("name", KINDS)
def test_a_tensor_in_the_place_of_a_dict_is_not_indexed(name, recwarn):
    stored, _, opt = opened(name)
    good = stored["optimizer"]
    for path in [p for p in paths(good) if isinstance(at(good, p), dict) and "layouts" not in p]:
        state = copy.deepcopy(good)
        at(state, path[:-1])[path[-1]] = torch.ones(2, 7)
        with pytest.raises(RetapeError, match="state_dict"):
            opt.load_state_dict(state)
    assert not recwarn.list


def test_a_square_that_rounding_left_below_zero_loads_as_zero():
    stored, _, opt = opened("kfac_v2")
    path = next(p for p in paths(stored["optimizer"]) if p[-2:] == ("factors", "diagonal"))
    factor = at(stored["optimizer"], path)
    factor[0] = -1e-7 * factor[1:].max()
    opt.load_state_dict(stored["optimizer"])
    assert torch.equal(at(opt.state_dict(), path), factor.clamp_min(0))


def test_rival_blocks_cannot_have_seen_more_examples_than_there_were():
    stored, _, opt = opened("kfac_v1")
    pending = stored["optimizer"]["curvature"]["pending"]
    entry = next(entry for entry in pending if entry["form"]["sharing"] == "expand")
    pending.append(entry | {"form": entry["form"] | {"sharing": "reduce"}})
    assert_refused(opt, stored["optimizer"], "each example once")


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "value",
    [
        *(False, torch.tensor(False), pytest.param(10**400, id="huge")),
        *(torch.ones((), device="meta"), torch.ones(1, 1), torch.ones(1).to_sparse()),
    ],
)
def test_an_option_that_is_no_usable_number(name, value):
    stored, model, opt = opened(name)
    stored["optimizer"]["param_groups"][0]["lr"] = value
    assert_refused(opt, stored["optimizer"], "`lr` must be")
    with pytest.raises(RetapeError, match="`lr` must be"):
        KINDS[name](model, lr=value)


def test_a_later_option_in_format_1_is_checked_too():
    stored, _, opt = opened("kfac_v1")
    stored["optimizer"]["param_groups"][0]["eigenvalue_correction"] = "no"
    assert_refused(opt, stored["optimizer"], "`eigenvalue_correction` must be")


def test_options_of_one_element_move_a_scalar_parameter_as_numbers_do():
    def trained(wrap):
        torch.manual_seed(0)
        model = Net(lambda net, x: x * net.gain, gain=nn.Parameter(torch.tensor(2.0)))
        opt = KFAC(model, momentum=wrap(0.5), weight_decay=wrap(0.25))
        feed(model, opt, torch.randn(4, 3))
        opt.step()
        return model.gain

    assert_close(trained(lambda x: torch.tensor([x])), trained(float))
    assert_close(trained(lambda x: False), trained(lambda x: 0))


def test_momentum_is_loaded_into_memory_of_its_own():
    results, shared = [], torch.ones(())
    for expanded in (False, True):
        stored, model, opt = opened("kfac_v2")
        assert stored["optimizer"]["state"]
        for own in stored["optimizer"]["state"].values():
            buffer = shared.expand_as(own["momentum_buffer"])
            own["momentum_buffer"] = buffer if expanded else buffer.clone()
        opt.load_state_dict(stored["optimizer"])
        opt.step()
        feed(model, opt, stored["tokens"])
        opt.step()
        results.append(model.state_dict())
    assert_close(*results, rtol=0, atol=0)
    assert shared == 1


@pytest.mark.parametrize("name", KINDS)
def test_what_the_hooks_of_loading_leave_is_checked_and_loaded(name):
    stored, model, opt = opened(name)
    with opt.register_load_state_dict_pre_hook(lambda _, s: s | {"state": {0: None}}):
        assert_refused(opt, stored["optimizer"], r"state_dict\.state")
    seen = []
    opt.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    opt.register_load_state_dict_post_hook(lambda opt: seen.append(saved(opt)))
    opt.load_state_dict({"wrapped": stored["optimizer"]})
    assert seen == [saved(opt)]
    assert_resumes(stored, model, opt)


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


@pytest.mark.parametrize("factor", [-1, 0])
def test_weights_that_no_batch_has(factor):
    stored, _, opt = opened("sr_v2")
    stored["optimizer"]["curvature"]["batches"][0]["weights"] *= factor
    assert_refused(opt, stored["optimizer"], r"batches\[0\]\.weights")


def test_numpy_numbers_are_options():
    opt = KFAC(nn.Linear(2, 2), np.float32(0.1), np.float64(0.1), invert_every=np.int64(2))
    opt.load_state_dict(opt.state_dict())
    assert opt.param_groups[0]["invert_every"] == 2

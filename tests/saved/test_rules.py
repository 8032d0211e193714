"""Matching, conflicts, and a user's own policies."""

import copy
import pickle

import pytest
import torch
from torch import nn

from retape import Cast, Keep, Recompute, RetapeError, RetapeWarning, Rule, Tape, tag
from tests.saved.oracle import same
from tests.zoo import Net


class Boxed:
    """Copies tensors, and notes what it was asked to do."""

    def __init__(self, lossless=None):
        self.infos, self.unpacked = [], 0
        if lossless is not None:
            self.lossless = lossless

    def pack(self, tensor, info):
        self.infos.append(info)
        return {"copy": tensor.clone()}

    def unpack(self, packed):
        self.unpacked += 1
        return packed["copy"]


@pytest.fixture
def model(device):
    """Saves four activations, which their widths tell apart, and a parameter."""

    def forward(net, x):
        one = tag(x[:1] + 1, "keys").sin()
        two = net.block.mlp(x[:2] * 2)
        three = tag(net.block.attention(x[:3].clone().sub_(1)), "scores").sin()
        return one.sum() + two.sum() + three.sum()

    attention = Net(lambda net, x: (x * net.w).repeat(2)[:4].clone(), w=nn.Parameter(torch.ones(3)))
    block = nn.ModuleDict(
        {"mlp": nn.Sequential(nn.GELU()), "attention": attention},
    )
    return Net(forward, block=block).to(device)


def run(model, device):
    def scenario(context):
        x = torch.randn(4, device=device, requires_grad=True)
        with context:
            loss = model(x)
        return torch.autograd.grad(loss, [x, *model.parameters()])

    return scenario


@pytest.mark.parametrize(
    ("conditions", "widths"),
    [
        ({}, [1, 2, 3, 4]),
        ({"tag": "keys"}, [1]),
        ({"tag": ["k*", "scores"]}, [1, 4]),
        ({"module": "*.mlp.*"}, [2]),
        ({"module": "block.mlp"}, [2]),
        ({"module": "block"}, [2, 3]),
        ({"module": "*.attention.*"}, [3]),
        ({"module": ""}, [1, 4]),
        ({"producer": "aten.mul"}, [2]),
        ({"producer": "aten.sub"}, [3]),
        ({"consumer": "Sin*"}, [1, 4]),
        ({"consumer": "Sin*", "min_bytes": "5B"}, [4]),
        ({"consumer": "Mul*", "slot": "self"}, [3]),
        ({"consumer": "Mul*", "parameters": True}, [3, 3]),
        ({"where": lambda info: info.shape == (2,)}, [2]),
    ],
)
def test_conditions(model, conditions, widths, device):
    policy = Boxed()
    same(run(model, device), Tape(Rule(policy, **conditions), model=model), replays=False)
    assert sorted(info.shape[0] for info in policy.infos if info.shape) == widths
    assert policy.unpacked == len(policy.infos)


def test_a_rule_for_one_node(device):
    policy, w = Boxed(), torch.randn(3, device=device, requires_grad=True)
    with Tape(Rule(policy, consumer_tag="this")):
        _y = tag((w + 1).sin(), "this") + (w * 2).sin()
    assert [info.producer for info in policy.infos] == ["aten.add"]


def test_the_first_match_wins_and_the_rest_is_left_to_the_budget(model, device):
    first, second = Boxed(), Boxed()
    rules = Rule(first, tag="keys"), Rule(second, consumer="Sin*")
    report = same(run(model, device), Tape(*rules, budget=20)).report()
    assert [[info.tag for info in p.infos] for p in (first, second)] == [["keys"], ["scores"]]
    assert report.by("action")["Recompute"] == (20, 0)


def two_saves(device):
    def scenario(context):
        w = torch.randn(64, device=device, requires_grad=True)
        with context:
            x = w + 1
            loss = (x.sin() + x.cos()).sum()
            del x
        return torch.autograd.grad(loss, w)

    return scenario


@pytest.mark.parametrize("exact", [[], [Keep()], [Recompute()], [Boxed(lossless=True)]])
def test_in_a_conflict_the_lossless_policy_wins(exact, device):
    rules = [Rule(Cast(torch.bfloat16), consumer="Sin*"), *map(Rule, exact)]
    assert not same(two_saves(device), Tape(*rules), replays=False).report().lossy


def test_of_two_lossless_policies_the_earlier_rule_takes_the_storage(device):
    first, second = Boxed(lossless=True), Boxed(lossless=True)
    tape = Tape(Rule(first, consumer="Cos*"), Rule(second, consumer="Sin*"))
    same(two_saves(device), tape, replays=False)
    assert (len(first.infos), len(second.infos)) == (1, 0)


def test_a_lossy_value_never_feeds_a_replay(device):
    w, v = (torch.randn(64, device=device, requires_grad=True) for _ in "wv")
    tape = Tape(Rule(Cast(torch.bfloat16), consumer="Sin*"), Rule(Recompute()))
    with tape:
        x = w + 1
        loss = x.sin().sum() + (v * (x.detach() + 1)).sum()
        del x
    loss.backward()
    assert torch.equal(v.grad, w + 1 + 1) and not torch.equal(w.grad, (w + 1).cos())
    assert tape.report().lossy and tape.report().replayed_ops


def test_a_rule_for_a_tag_rebuilds_its_copies_from_it(device):
    def scenario(context):
        w = torch.randn(64, device=device, requires_grad=True)
        with context:
            keys = tag(w.logcumsumexp(0).detach() + w, "keys")
            loss = keys.repeat(4).sin().sum() + keys.double().cos().sum()
            del keys
        return torch.autograd.grad(loss, w)

    policy = Boxed(lossless=True)
    same(scenario, Tape(Rule(policy, tag="keys")))
    assert [(info.shape, info.dtype) for info in policy.infos] == [((64,), torch.float32)]


def test_keep_is_never_evicted(device):
    with pytest.raises(RetapeError, match=r"256 B from aten.add \(rule\)"):
        two_saves(device)(Tape(Rule(Keep()), budget=100))


def test_a_policy_may_decline(device):
    policy = Boxed()
    policy.pack = lambda tensor, info: NotImplemented
    same(two_saves(device), Tape(Rule(policy), budget=0))


def test_a_false_claim_to_be_lossless_is_caught(device):
    policy = Boxed(lossless=True)
    policy.unpack = lambda packed: packed["copy"].half().float()
    with pytest.raises(RetapeError, match="Boxed claims to be lossless"):
        two_saves(device)(Tape(Rule(policy)))


def test_what_a_policy_holds_is_counted(device):
    policy = Boxed()
    assert same(two_saves(device), Tape(Rule(policy)), replays=False).report().held_bytes == 256
    policy.nbytes = lambda packed: 7
    assert same(two_saves(device), Tape(Rule(policy)), replays=False).report().held_bytes == 7


@pytest.mark.parametrize("rules", [[Rule(Keep(), tag="kyes")], [Rule(Keep()), Rule(Recompute())]])
def test_a_rule_that_matches_nothing_is_a_warning(rules, device):
    with pytest.warns(RetapeWarning, match="matched no saved tensor") as caught:
        two_saves(device)(Tape(*rules))
    assert len(caught) == 1 and repr(rules[-1]) in str(caught[0].message)
    assert caught[0].filename == __file__


def test_a_block_without_gradients_warns_of_nothing(model, device):
    tape = Tape(Rule(Recompute(), tag="keys"))
    with tape, torch.no_grad():
        model(torch.ones(4, device=device))
    assert tape.report().rows == ()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Rule(Keep), "with brackets"),
        (lambda: Rule("recompute"), "not a policy"),
        (lambda: Rule(Keep(), module=nn.ReLU()), "pattern string"),
        (lambda: Rule(Keep(), tag=[]), "empty list"),
        (lambda: Rule(Keep(), parameters="no"), "True or False"),
        (lambda: Rule(Keep(), where="big"), "takes a function"),
        (lambda: Rule(Keep(), min_bytes="1,5MB"), "ambiguous"),
        (lambda: Tape(Keep()), "positional arguments are rules"),
        (lambda: Tape("1GiB"), "budget="),
        (lambda: Tape(budget=0.5), "fraction"),
        (lambda: Tape(budget=-1), "negative"),
        (lambda: Tape(model="gpt2"), r"torch\.nn\.Module"),
        (lambda: Tape(spill="disk"), "give budget="),
        (lambda: Tape(budget=1, spill="cloud"), '"cpu" or "disk"'),
        (lambda: Tape(Rule(Keep(), module="mlp")).__enter__(), "model=model"),
        (lambda: Tape().report(), "nothing to report"),
    ],
)
def test_bad_input(make, cause):
    with pytest.raises(RetapeError, match=cause):
        make()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_tape_has_its_settings(duplicate, device):
    tape = same(two_saves(device), Tape(Rule(Recompute(), producer="aten.add"), budget="1KiB"))
    twin = same(two_saves(device), duplicate(tape))
    assert repr(twin) == "Tape(Rule(Recompute(), producer='aten.add'), budget=1024)"

"""Tags, and what `saved_tensors_hooks` tells a pack hook."""

import dataclasses
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import retape
from retape import Recompute, RetapeError, RetapeWarning, Rule, SavedInfo, Tape, tag
from tests.saved.oracle import same
from tests.zoo import ZOO, Net


@contextmanager
def listening(model=None):
    """Yield a list that gets the info of each save."""
    infos = []

    def pack(tensor, info):
        infos.append(info)
        return tensor

    with retape.saved_tensors_hooks(pack, lambda tensor: tensor, model=model):
        yield infos


def tags_by_consumer(infos):
    return {info.consumer.removesuffix("Backward0"): info.tag for info in infos}


@pytest.fixture
def w(device):
    return torch.randn(4, 6, device=device, requires_grad=True)


def test_a_tag_outside_a_block_does_nothing(w):
    assert tag(w, "w", layer=1) is w
    with listening() as infos:
        _y = w.sin()
    assert [info.tags for info in infos] == [{}]


@pytest.mark.parametrize("args", [("name", torch.ones(1)), (torch.ones(1), ""), (torch.ones(1), 3)])
def test_a_bad_tag(args):
    with pytest.raises(RetapeError, match="name"):
        tag(*args)


def test_every_field_of_the_info(w, device):
    def forward(net, x):
        keys = tag(tag(torch.cat([x, x * 2]), "cache"), "keys", layer=3)
        return tag(net.scale * keys, "scores")

    model = nn.Sequential(nn.Identity(), Net(forward, scale=nn.Parameter(w.new_ones(6))))
    with listening(model) as infos:
        y = model(w)
        node, _z = y.grad_fn._sequence_nr(), y.sin()
    infos = {(info.consumer, info.slot): info for info in infos}
    keys = SavedInfo(
        tags={"cache": {}, "keys": {"layer": 3}},
        derived_from={},
        module="1",
        is_parameter=False,
        is_mask=False,
        producer="aten.cat",
        consumer="MulBackward0",
        slot="other",
        node=node,
        consumer_tags={"scores": {}},
        shape=(8, 6),
        dtype=torch.float32,
        device=w.device,
        nbytes=192,
    )
    assert infos["MulBackward0", "other"] == keys and keys.tag == "keys"
    assert infos["MulBackward0", "self"] == dataclasses.replace(
        keys, tags={}, is_parameter=True, producer=None, slot="self", shape=(6,), nbytes=24
    )
    assert infos["SinBackward0", "self"].module is None


def test_equal_tensors_are_told_apart(w):
    with listening() as infos:
        _y = tag(w + 1, "a").sin() + tag(w + 1, "b").cos() + (w + 1).log()
    assert tags_by_consumer(infos) == {"Sin": "a", "Cos": "b", "Log": None}


def test_a_tag_set_after_the_save(w):
    with listening() as infos:
        x = w + 1
        _y = x.sin().neg().neg()
        tag(x, "late")
        _z = tag(w.exp(), "own output")
    assert tags_by_consumer(infos) == {"Sin": "late", "Exp": "own output"}


def test_only_the_tagged_chunk_and_its_views(w):
    with listening() as infos:
        whole = w + 1
        q, k, v = whole.chunk(3, dim=1)
        tag(k, "keys")
        _y = q.sin(), k.cos(), v.log(), k.T[1:].asin(), whole[:, 1:3].acos(), whole.atan()
    tagged = {name for name, found in tags_by_consumer(infos).items() if found}
    assert len(infos) == 6 and tagged == {"Cos", "Asin"}


def test_a_write_ends_a_tag(w):
    with listening() as infos:
        x = tag(w + 1, "old")
        before = x.sin()
        x.add_(1)
        _y = before, x.cos()
    assert tags_by_consumer(infos) == {"Sin": "old", "Cos": None}


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.bfloat16(),
        lambda x: x.T.contiguous() * 0.5,
        lambda x: x[:, None].expand(4, 2, 6).reshape(8, 6),
        lambda x: x.repeat_interleave(2, dim=0),
        lambda x: F.pad(x, (0, 2)),
    ],
)
def test_a_copy_knows_its_source(w, copy):
    with listening() as infos:
        keys = tag(w + 1, "keys", layer=3)
        _y = copy(keys).sin(), (keys + 1).cos()
    found = {info.consumer: (info.tags, info.derived_from) for info in infos}
    assert found["SinBackward0"] == ({}, {"keys": {"layer": 3}})
    assert found["CosBackward0"] == ({}, {})


def test_a_linear_layer_saves_views_of_its_input_and_weight(w, device):
    layer = nn.Linear(3, 2).to(device)
    with listening(layer) as infos:
        _y = layer(tag(w.view(2, 4, 3) + 1, "input"))
    found = {(info.slot, info.tag, info.is_parameter, info.module) for info in infos}
    assert found == {("mat1", "input", False, ""), ("mat2", None, True, "")}


def test_masks_are_known(w):
    with listening() as infos:
        _y = F.dropout(w), w.masked_fill(w > 0, 0), w.sin()
    assert sorted(info.is_mask for info in infos) == [False, True, True]


def test_the_saves_of_a_custom_function(w):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, x.exp())
            return x * 2

    with listening() as infos:
        _y = Twice.apply(w + 1)
    found = {(info.consumer, info.slot, info.producer) for info in infos}
    assert found == {
        ("TwiceBackward", "tensors[0]", "aten.add"),
        ("TwiceBackward", "tensors[1]", "aten.exp"),
    }


@pytest.mark.parametrize(
    ("chosen", "scaled"),
    [
        (lambda info: info.tag == "second input", [1]),
        (lambda info: "third output" in info.consumer_tags, [2]),
        (lambda info: info.consumer == "MulBackward0", [0, 1, 2]),
        (lambda info: info.module == "first", [0]),
        (lambda info: False, []),
    ],
    ids=["tensor", "node", "node class", "module", "none"],
)
def test_choosing_what_to_pack(chosen, scaled, device):
    """The hooks double what they choose, so the gradient shows exactly which saves that was."""

    def forward(net, ws, x):
        first, second = net.first(ws[0], x + 0), ws[1] * tag(x + 0, "second input")
        return first + second + tag(ws[2] * (x + 0), "third output") + ws[3] / (x + 0)

    model, x = Net(forward, first=Net(lambda net, a, b: a * b)), torch.ones((), device=device)
    ws = torch.ones(4, device=device, requires_grad=True)
    with retape.saved_tensors_hooks(
        lambda tensor, info: tensor * 2 if chosen(info) else tensor, lambda x: x, model=model
    ):
        loss = model(ws, x)
    loss.backward()
    assert ws.grad.tolist() == [2 if index in scaled else 1 for index in range(4)]


def test_each_part_of_a_forward_pass_has_its_own_hooks(w):
    with listening() as outer:
        x = w + 1
        first = x.sin()
        with listening() as inner:
            second = x.cos()
        _y = first, second, x.log()
    assert {*tags_by_consumer(outer)} == {"Sin", "Log"} and {*tags_by_consumer(inner)} == {"Cos"}


def test_hooks_inside_a_tape_take_their_saves(w):
    seen = []

    def scenario(context):
        with context:
            x = (w + 1).sin()
            with listening() as infos:
                x = x.cos()
            loss = (x + 1).sin().sum()
        seen.append([info.consumer for info in infos])
        return torch.autograd.grad(loss, w)

    same(scenario, Tape(Rule(Recompute())))
    assert seen == [["CosBackward0"]] * 2


@pytest.mark.parametrize("name", ZOO)
def test_passing_everything_through(name, device):
    counts = []

    def scenario(context):
        case = ZOO[name](device)
        with context as infos:
            loss = case.per_example().sum()
        counts.append(infos)
        loss.backward()
        return [p.grad for p in case.model.parameters()]

    same(scenario, listening(), replays=False)
    assert counts[1]


def test_pack_runs_once_per_save_and_not_for_a_dropped_graph(w):
    with listening() as infos:
        x = w + 1
        x.cos()
        y = x * x
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert sorted(info.slot for info in infos) == ["other", "self"]


def test_hooks_keep_the_check_for_writes(w):
    with listening():
        x = w + 1
        y = x.sin()
    x.add_(1)
    with pytest.raises(RetapeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("unpack", [lambda x: None, lambda x: x[0], lambda x: x.double()])
def test_unpack_must_return_a_like_tensor(w, unpack):
    with retape.saved_tensors_hooks(lambda x, info: x, unpack):
        y = w.sin().sum()
    with pytest.raises(RetapeError, match=r"was given torch.float32 of shape \(4, 6\)"):
        y.backward()


def test_bad_hooks():
    with pytest.raises(RetapeError, match="two functions"), retape.saved_tensors_hooks(None, id):
        pass
    with pytest.raises(RetapeError, match="model="), listening(model="net"):
        pass
    with pytest.raises(RetapeError, match=r"pack\(tensor, info\)"):
        retape.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)


def test_a_tag_that_no_save_carries_is_a_warning(w):
    with pytest.warns(RetapeWarning, match="'idle' is on no saved tensor") as caught, listening():
        _y = (tag(w + 1, "idle") + 1).sin()
    assert caught[0].filename == __file__


def test_one_hooks_object_serves_many_blocks(device):
    seen = []
    hooks = retape.saved_tensors_hooks(lambda x, info: seen.append(info.producer) or x, lambda x: x)
    w = torch.randn(4, device=device, requires_grad=True)
    for _ in range(2):
        with hooks:
            with hooks:
                y = w.exp()
            loss = y.tanh().sum()
        assert torch.equal(*(torch.autograd.grad(z, w)[0] for z in (loss, w.exp().tanh().sum())))
    assert seen == ["aten.exp", "aten.tanh"] * 2


@pytest.mark.parametrize("door", ["hooks", "rule", "lossless rule"])
def test_a_pack_that_writes_to_its_tensor_is_an_error(door, device):
    class Doubles:
        lossless = door == "lossless rule" or None

        def pack(self, tensor, info):
            return tensor.mul_(2)

        def unpack(self, packed):
            return packed / 2

    policy, w = Doubles(), torch.randn(4, device=device, requires_grad=True)
    block = retape.Tape(retape.Rule(policy, producer="aten.exp"))
    if door == "hooks":
        block = retape.saved_tensors_hooks(policy.pack, policy.unpack)
    with pytest.raises(retape.RetapeError, match=r"in-place .* from aten\.exp"), block:
        loss = w.exp().sin().sum()  # noqa: F841


def test_hooks_decorate_a_function(w):
    seen = []

    @retape.saved_tensors_hooks(lambda x, info: seen.append(info.producer) or x, lambda x: x)
    def forward():
        return w.exp().sum()

    losses = [forward(), forward()]  # noqa: F841
    assert seen == ["aten.exp"] * 2

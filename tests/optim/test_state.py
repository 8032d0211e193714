import copy
import io

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from retape import RetapeError, capture_layers
from retape.optim import KFAC, SR
from retape.optim.gram import gram
from tests.optim.helpers import feed, same, saved, train
from tests.zoo import ZOO


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (KFAC, {"invert_every": 3}),
        (KFAC, {"invert_every": 3, "eigenvalue_correction": True}),
        (SR, {"center": False}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["embedding", "tied_embedding", "conv_batchnorm"])
def test_resume_bit_for_bit_between_two_batches_of_a_step(name, dtype, kind, options, device):
    case = ZOO[name](device)
    model, x = case.model.to(dtype), case.inputs[0]
    x = x.to(dtype) if x.is_floating_point() else x

    def go_on(model, opt):
        for _ in range(4):
            opt.zero_grad()
            feed(model, opt, x)
            opt.step()

    opt = kind(model, momentum=0.9, **options)
    go_on(model, opt)
    feed(model, opt, x[:2])
    resumed = copy.deepcopy(model)
    fresh = kind(resumed, lr=9.0)
    fresh.load_state_dict(torch.load(io.BytesIO(saved(opt)), weights_only=True))
    for pair in ((resumed, fresh), copied := copy.deepcopy((model, opt)), (model, opt)):
        go_on(*pair)
    same(resumed, model, rtol=0, atol=0)
    same(copied[0], model, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::retape.RetapeWarning")
@pytest.mark.parametrize(
    "options",
    [{}, {"eigenvalue_correction": True}, {"max_factor_size": 2, "sharing": "reduce"}],
)
@pytest.mark.parametrize("name", ["mlp", "embedding", "tied_embedding", "conv_batchnorm", "lstm"])
def test_every_state_on_the_way_loads_unchanged(name, options, device):
    case = ZOO[name](device)
    opt, fresh = KFAC(case.model, momentum=0.5, **options), KFAC(case.model)

    def tensors(opt):
        return [x for x in tree_leaves(opt.state_dict()) if torch.is_tensor(x)]

    for step in range(6):
        if step % 2:
            opt.step()
        else:
            with capture_layers(case.model) as layers:
                losses = case.per_example() * 1e-4**step
            opt.backward(layers, losses)
        fresh.load_state_dict(opt.state_dict())
        torch.testing.assert_close(tensors(fresh), tensors(opt), rtol=0, atol=0)


def test_foreign_state_is_refused(device):
    model = nn.Linear(3, 2).to(device)
    opt, newer = KFAC(model), KFAC(model).state_dict()
    newer["curvature"]["version"] = 4
    for state, message in [
        (newer, "format 4"),
        (torch.optim.SGD(model.parameters()).state_dict(), "no K-FAC curvature"),
        (KFAC(nn.Linear(4, 2)).state_dict(), "shapes"),
    ]:
        with pytest.raises(RetapeError, match=message):
            opt.load_state_dict(state)


def test_the_packing_of_wide_factors_is_that_of_format_1():
    widths = (255, 256, 784, 4096)
    sizes = [gram(torch.zeros(1, width), 1, 1, True).numel() for width in widths]
    assert sizes == [255**2, 128 * (128 + 256), 160 * 1600 + 144 * 784, 512**2 * 36]


def test_a_state_dict_is_not_changed_by_later_batches(device):
    case = ZOO["mlp"](device)
    opt = KFAC(case.model)
    train(case, opt)
    feed(case.model, opt, case.inputs[0])
    state, expected = opt.state_dict(), saved(opt)
    train(case, opt)
    torch.save(state, file := io.BytesIO())
    assert file.getvalue() == expected


def test_reading_the_state_of_a_parameter_does_not_spoil_a_state_dict(device):
    case = ZOO["mlp"](device)
    opt = KFAC(case.model, momentum=0.9)
    assert not opt.state[case.model[0].weight]
    opt.load_state_dict(opt.state_dict())
    assert not opt.state

import copy
import pickle

import pytest
import torch
from torch import nn

from retape import Cast, Quantize, Recompute, Rule, SavedInfo, Tape
from retape._core.errors import UsageError
from retape._torch.memory_events import cpu_peak

INFO = SavedInfo()
BITS = [8, 4, 2]
POLICIES = [*map(Quantize, BITS), Cast(torch.bfloat16), Cast(torch.float16)]
INF, NAN = float("inf"), float("nan")


def round_trip(policy, tensor):
    packed = policy.pack(tensor, INFO)
    assert packed is not NotImplemented
    return policy.unpack(packed)


def gradients(model, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(512,), (7, 11, 13), (2**18 + 300,)])
def test_error_is_at_most_one_step_of_the_group(bits, dtype, shape, device):
    x = torch.randn(shape, device=device).to(dtype)
    back = round_trip(Quantize(bits, group_size=64), x)
    assert (back.shape, back.dtype, back.device) == (x.shape, dtype, x.device)
    flat = torch.stack([x, back]).double().flatten(1)
    groups = nn.functional.pad(flat, (0, -x.numel() % 64), mode="replicate").view(2, -1, 64)
    step = (groups[0].amax(1) - groups[0].amin(1)) / (2**bits - 1)
    assert ((groups[1] - groups[0]).abs().amax(1) <= step + 8 * torch.finfo(dtype).eps).all()


@pytest.mark.parametrize("bits", BITS)
def test_rounding_is_unbiased(bits, device):
    row, draws = torch.randn(128, device=device), 4000
    mean = round_trip(Quantize(bits), row.repeat(draws, 1)).double().mean(0)
    step = (row.max() - row.min()) / (2**bits - 1)
    # Five standard errors. Rounding to nearest would be off by up to half a step.
    assert (mean - row).abs().max() < 5 * step / 2 / draws**0.5


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_doubles_keep_their_range(scale):
    x = torch.randn(1024, dtype=torch.float64) * scale
    assert ((round_trip(Quantize(8), x) - x) / scale).abs().max() < 0.05


def test_noise_is_private_and_repeatable(device):
    x = torch.randn(1024, device=device)
    expected = torch.manual_seed(1) and torch.rand(3, device=device)
    torch.manual_seed(1)
    policy = Quantize(4)
    first, second = round_trip(policy, x), round_trip(policy, x)
    assert torch.equal(torch.rand(3, device=device), expected)
    assert not torch.equal(first, second)
    assert torch.equal(first, round_trip(Quantize(4), x))
    assert not torch.equal(first, round_trip(Quantize(4, seed=1), x))
    for twin in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        assert torch.equal(round_trip(twin, x), round_trip(copy.deepcopy(policy), x))


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_inf_and_nan_are_kept_and_spare_their_neighbours(policy, device):
    x = torch.rand(5000, device=device) + 100
    x[[3, 700, 4999]] = torch.tensor([INF, -INF, NAN], device=device)
    x[1024:1152] = -INF
    torch.testing.assert_close(round_trip(policy, x), x, rtol=0, atol=0.34, equal_nan=True)


def test_huge_values_are_kept_exactly():
    x = torch.randn(4096)
    x[5], x[6] = torch.finfo().min, torch.finfo().max
    torch.testing.assert_close(round_trip(Quantize(8), x), x, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.float16, 1e6), (torch.bfloat16, torch.finfo().min), (torch.float8_e4m3fn, INF)],
)
def test_cast_declines_what_the_type_cannot_hold(dtype, value):
    x = torch.randn(64)
    torch.testing.assert_close(round_trip(Cast(dtype), x), x.to(dtype).float(), rtol=0, atol=0)
    x[0] = value
    assert Cast(dtype).pack(x, INFO) is NotImplemented


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("pair", [(0.0, 1 / 0.9), (-10000.0, 0.0), (0.3, 0.3)])
def test_a_mask_from_outside_comes_back_exactly(bits, pair, device):
    mask = torch.where(torch.rand(2**19, device=device) < 0.5, *pair)
    assert torch.equal(round_trip(Quantize(bits), mask), mask)


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_integers_masks_and_parameters_are_not_touched(policy, device):
    weight = nn.Parameter(torch.randn(64, 64, device=device))
    x = torch.randn(64, 64, device=device, requires_grad=True)
    index = torch.randperm(64 * 64, device=device)

    def gradient():
        torch.manual_seed(0)
        y = nn.functional.dropout(x @ weight.requires_grad_(False), 0.3)
        return y.masked_fill(y > 1, 0).flatten()[index][:999].sum()

    with Tape(Rule(policy, parameters=True)) as tape:
        loss = gradient()
    assert torch.equal(torch.autograd.grad(loss, x)[0], torch.autograd.grad(gradient(), x)[0])
    assert tape.report().saved_bytes and not tape.report().lossy


@pytest.mark.parametrize("layer", [lambda: nn.Linear(32, 32), lambda: nn.Conv1d(32, 32, 3)])
@pytest.mark.parametrize("trainable", [True, False])
def test_autocast_copies_of_weights_are_not_touched(layer, trainable, device):
    model = layer().to(device).requires_grad_(trainable)
    x = torch.randn(4, 32, 32, device=device, requires_grad=True)

    def loss():
        with torch.autocast(device.type, torch.bfloat16):
            return model(x).sum()

    with Tape(Rule(Quantize(2))):
        taped = loss()
    assert torch.equal(torch.autograd.grad(taped, x)[0], torch.autograd.grad(loss(), x)[0])


@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [(Cast(torch.bfloat16), 0.005), (Quantize(8), 0.02), (Quantize(4), 0.3)],
)
def test_forward_is_exact_and_the_gradient_is_close(policy, tolerance, device):
    layers = [nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 32), nn.Tanh()]
    model, x = nn.Sequential(*layers).to(device), torch.randn(64, 32, device=device)
    torch.manual_seed(1)
    expected = model(x).square().sum()
    torch.manual_seed(1)
    with Tape(Rule(policy)) as tape:
        loss = model(x).square().sum()
    assert torch.equal(loss, expected)
    exact = gradients(model, expected)
    assert 0 < (gradients(model, loss) - exact).norm() / exact.norm() < tolerance
    report = tape.report()
    assert {row.action for row in report.rows if row.lossy} == {type(policy).__name__}
    assert "lossy" in str(report)


@pytest.mark.parametrize("policy", [Quantize(8), Cast(torch.bfloat16)], ids=repr)
@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.permute(2, 0, 1),
        lambda y: y[2:6],
        lambda y: y[:, ::2, 3:],
        lambda y: y[:, :1].expand(8, 16, 32),
    ],
)
def test_views_come_back_in_place(policy, view, device):
    x = torch.randn(8, 16, 32, device=device, requires_grad=True)
    with Tape(Rule(policy)) as tape:
        out = view(x + 0).sin()
    assert tape.report().lossy
    torch.testing.assert_close(out.grad_fn._saved_self, view(x), rtol=0, atol=0.04)


def test_nothing_is_recomputed_from_a_lossy_copy(device):
    x = torch.randn(1024, device=device, requires_grad=True)
    with Tape(Rule(Quantize(2), producer="aten.add"), Rule(Recompute())) as tape:
        out = (x + 1).sin().cos()
    assert torch.equal(out.grad_fn._saved_self, (x + 1).sin())
    assert {"Quantize", "Recompute"} <= set(tape.report().by("action"))


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.28), (4, 0.16), (2, 0.09)])
def test_memory_held_by_the_allocators_count(bits, limit):
    x, marker = torch.randn(256, 256, requires_grad=True), 2**24

    def forward():
        with Tape(Rule(Quantize(bits))):
            loss = (x + 1).sin().sin().sin().sum()
        return loss, torch.empty(marker, dtype=torch.uint8)

    assert bits / 32 < (cpu_peak(forward) - marker) / (3 * x.nbytes) <= limit


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Quantize(3), "bits=8, 4 or 2"),
        (lambda: Quantize(8.0), "bits=8, 4 or 2"),
        (lambda: Quantize(group_size=6), "multiple of 4"),
        (lambda: Quantize(seed="a"), "seed"),
        (lambda: Cast(torch.int8), "bfloat16"),
        (lambda: Cast("float16"), "bfloat16"),
        (lambda: Cast(torch.float8_e8m0fnu), "bfloat16"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(UsageError, match=message):
        build()

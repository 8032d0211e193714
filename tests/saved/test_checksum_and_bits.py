import pytest
import torch
import torch.nn.functional as F

from retape import Offload, Recompute, RetapeError, Rule, SavedInfo, Tape
from retape.saved.memory import checksum
from retape.saved.memory.bits import BITS
from tests.saved.oracle import assert_identical, evict_all, same


@pytest.fixture(params=["as it is", "as on an accelerator"])
def of(request):
    if request.param == "as on an accelerator":
        request.getfixturevalue("deferred")
    runtime = Tape()._backend

    def checksum_of(tensor):
        found = runtime.store.checksum(tensor.untyped_storage())
        return found if isinstance(found, int) else tuple(found.tolist())

    return checksum_of


@pytest.mark.parametrize("nbytes", [1, 3, 4, 8, 1021, 1023, 4084, 4092, 65536, 2**21, 2**21 + 5])
def test_a_checksum_sees_any_flipped_bit(of, nbytes, device):
    data = torch.randint(256, (nbytes,), dtype=torch.uint8, device=device)
    assert of(data) == of(data.clone())
    for index in {0, nbytes - 1, *torch.randint(nbytes, (8,)).tolist()}:
        for bit in (0, 7):
            changed = data.clone()
            changed[index] ^= 1 << bit
            assert of(changed) != of(data)


@pytest.mark.parametrize("rows", [4, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_checksum_sees_what_a_plain_sum_would_not(of, dtype, rows, device):
    x = torch.randn(rows, 64, device=device).to(dtype)
    assert len({of(y) for y in (x, -x, x.flip(0), x.roll(2, 1), x.T.contiguous())}) == 5


def test_a_checksum_depends_on_position_in_a_large_tensor_of_zeros(of, device):
    ids = torch.randint(1024, (512,), device=device)
    found = {of(F.one_hot(ids, 1024).float())}
    for row in range(1, 200):
        swapped = ids.clone()
        swapped[[0, row]] = ids[[row, 0]]
        found.add(of(F.one_hot(swapped, 1024).float()) if ids[0] != ids[row] else row)
    assert len(found) == 200


def test_a_checksum_of_nothing(of, device):
    assert of(torch.empty(0, device=device)) == of(torch.empty(0, 3, device=device))


@pytest.fixture
def deferred(monkeypatch):
    """As on an accelerator, where the answers are read once per backward pass."""
    monkeypatch.setattr(checksum, "HASHES_ON_HOST", False)


@pytest.mark.parametrize("use", ["backward", "attribute"])
def test_a_deferred_check_fails_before_the_result_is_returned(deferred, use, device):
    w, b = (torch.randn(8, device=device, requires_grad=grad) for grad in (True, False))
    expected, tape = torch.autograd.grad((w + b).sin().sum(), w), evict_all()
    with tape:
        y = (w + b).sin()
    original = b.clone()
    b.data.add_(1)
    with pytest.raises(RetapeError, match=r"checksum.*aten\.add.*Discard the gradients"):
        y.sum().backward(retain_graph=True) if use == "backward" else y.grad_fn._saved_self
    b.data.copy_(original)
    assert_identical(torch.autograd.grad(y.sum(), w), expected)


@pytest.mark.parametrize("shape", [(), (7,), (8,), (5, 13)])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.bool, [False, True]),
        (torch.float32, [0.0, 1 / 0.7]),
        (torch.float32, [0.0, -0.0]),
        (torch.bfloat16, [float("nan"), -float("inf")]),
        (torch.float64, [2.0, 2.0]),
        (torch.int64, [-(2**63), 5]),
    ],
)
def test_bits_are_lossless(dtype, values, shape, device):
    mask = torch.tensor(values, dtype=dtype)[torch.randint(2, shape)].clone().to(device)
    packed = BITS.pack(mask, SavedInfo())
    back = BITS.unpack(packed)
    assert BITS.nbytes(packed) == -(-mask.numel() // 8) + 2 * dtype.itemsize
    assert back.shape == shape
    assert torch.equal(back.reshape(-1).view(torch.uint8), mask.reshape(-1).view(torch.uint8))


@pytest.mark.parametrize("budget", [None, 2000])
def test_a_dropout_mask_takes_one_bit_per_element(budget):
    def scenario(context):
        w = torch.randn(101, 101, requires_grad=True)
        with context:
            loss = F.dropout(w.T, 0.3).sum()
        return torch.autograd.grad(loss, w)

    tape = same(scenario, budget and Tape(budget=budget), replays=False)
    (row,) = tape.report().rows
    assert (row.action, row.saved_bytes) == ("Bits", 4 * 101**2)
    assert 0 <= row.held_bytes - 101**2 / 8 < 16


@pytest.mark.parametrize(
    "spoil",
    [
        lambda mask: mask[:3].mul_(5),
        lambda mask: mask.add_(torch.arange(64)),
        lambda mask: mask.view(torch.int16).mul_(3),
        lambda mask: mask.numpy()[:3].fill(7),
    ],
)
def test_a_mask_that_is_written_is_a_mask_no_longer(spoil):
    def scenario(context):
        w = torch.randn(64, requires_grad=True)
        with context:
            mask = torch.empty(64).bernoulli_().div_(0.7)
            spoil(mask)
            loss = (w * mask).sum() + (w * mask.view(torch.int16).clone()[::2]).sum()
            del mask
        return torch.autograd.grad(loss, w)

    assert "Bits" not in same(scenario, replays=False).report().by("action")


def test_a_mask_that_is_scaled_into_complex_numbers_is_kept_whole():
    def scenario(context):
        w = torch.ones(64, dtype=torch.complex128, requires_grad=True)
        with context:
            mask = torch.empty(64, dtype=torch.float64).bernoulli_()
            loss = (w * torch.mul(mask, 2j, out=torch.empty_like(w))).imag.sum()
        return torch.autograd.grad(loss, w)

    same(scenario, replays=False)


def _lstm_gradients(context):
    """The fused LSTM saves a workspace, whose undefined gaps may differ in a replay."""
    lstm, x = torch.nn.LSTM(4, 4), torch.randn(3, 2, 4)
    with context:
        loss = lstm(x)[0].sin().sum()
    return torch.autograd.grad(loss, list(lstm.parameters()))


needs_fused_lstm = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@needs_fused_lstm
def test_a_workspace_is_offloaded_while_its_operator_is_replayed():
    same(_lstm_gradients, Tape(Rule(Offload("disk"), slot="result3"), Rule(Recompute())))


@needs_fused_lstm
def test_a_workspace_that_comes_back_changed_is_caught():
    class Forgetful:
        lossless = True

        def pack(self, tensor, info):
            return torch.zeros_like(tensor)

        def unpack(self, packed):
            return packed

    with pytest.raises(RetapeError, match="Forgetful claims to be lossless"):
        _lstm_gradients(Tape(Rule(Forgetful(), slot="result3"), budget="1GiB"))

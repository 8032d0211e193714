import pytest
import torch
from torch.testing import assert_close

import retape
from examples.maskless_dropout import MasklessDropout, saved_bytes
from tests.custom.functions import leaf


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_dropout_scales_both_directions(p, device):
    x = leaf(100, 100, device=device)
    y = MasklessDropout(p)(x.T)
    cotangent = torch.randn(100, 100, dtype=x.dtype, device=device)
    factor = (y != 0).double() / (1 - p) if p < 1 else torch.zeros_like(y)
    assert_close(y, x.T * factor)
    assert_close(torch.autograd.grad(y, x, cotangent)[0].T, cotangent * factor)
    assert (y == 0).double().mean().item() == pytest.approx(p, abs=0.02)


def test_dropout_over_several_calls_and_modes(device):
    dropout, x = MasklessDropout(0.5), leaf(200, device=device)
    first, second = dropout(x), dropout(x)
    dropout.p = 0.1
    third = dropout(x)
    unchanged = dropout.eval()(x)
    assert torch.equal(unchanged, x) and not torch.equal(first, second)
    total, state = first + 2 * second + third + unchanged, torch.get_rng_state()
    assert_close(torch.autograd.grad(total.sum(), x)[0], total / x)
    assert torch.equal(state, torch.get_rng_state())


def test_dropout_saves_no_mask():
    assert saved_bytes(MasklessDropout(), leaf(300, 300)) == torch.get_rng_state().nbytes
    retape.check_gradients(MasklessDropout(0.4), leaf(6))

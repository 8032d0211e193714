"""What tests/install.sh asks of an installed retape: training under a peak, to plain's weights.

The argument is "with" or "without", and says whether there is a compiler.
"""

import contextlib
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import retape

PEAK = 16 * 2**20


def train(peak=None):
    """Return the weights after three steps, and the report of the last step if there is a peak."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(6)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    tape = retape.Tape(peak=peak, model=model) if peak else contextlib.nullcontext()
    for _ in range(3):
        with tape:
            loss = model(torch.randn(8, 64, 64)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters()), tape.report() if peak else None


def check_cut():
    """`cut` has C++ of its own."""
    weight = torch.ones((), requires_grad=True)
    hidden = weight * 2
    output = hidden * weight
    retape.cut(hidden)
    output.backward()
    assert weight.grad == 2


def main(has_compiler):
    plain, _ = train()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", retape.RetapeWarning)
        weights, report = train(PEAK)
        check_cut()
    messages = [str(item.message) for item in caught if item.category is retape.RetapeWarning]

    assert all(torch.equal(ours, theirs) for ours, theirs in zip(weights, plain, strict=True))
    assert report.held_bytes < PEAK < report.saved_bytes, "plain PyTorch must not fit"
    if has_compiler:
        assert not messages, messages
        assert report.replayed_ops > 0
        assert report.memory_peak <= PEAK
    else:
        assert "no C++ compiler was found" in messages[0], messages
        assert "Offload" in report.by("action")
    print(f"Trained to plain PyTorch's weights: {report!r}")


if __name__ == "__main__":
    assert Path(retape.__file__).is_relative_to(sys.prefix), "this is not the installed retape"
    main(has_compiler=sys.argv[1] == "with")

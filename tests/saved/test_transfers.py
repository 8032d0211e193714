"""The window: how many bytes may be on their way to or from slower memory."""

import time

import torch
from torch import nn

from retape import Offload, Rule, Tape
from retape._torch.memory_events import cpu_peak
from retape.saved.policies import disk
from tests.saved.test_offload import before_each_write


def test_a_tensor_above_the_usual_window_is_prefetched(tmp_path, monkeypatch):
    monkeypatch.setattr("retape.saved.memory.packing._USUAL_WINDOW", 16)
    early, prefetch = [], disk.OnDisk.prefetch
    monkeypatch.setattr(disk.OnDisk, "prefetch", lambda file: (early.append(file), prefetch(file)))
    h = x = torch.randn(64, requires_grad=True)
    with Tape(Rule(Offload("disk", directory=tmp_path))):
        for _ in range(4):
            h = (h + 1).sin()
    h.sum().backward()
    assert len(early) == 3 and x.grad is not None


def test_a_peak_holds_on_a_slow_disk(tmp_path, monkeypatch):
    before_each_write(monkeypatch, lambda: time.sleep(0.003))
    x, w = torch.randn(128, 512, requires_grad=True), torch.randn(512, 512) / 20
    limit = 40 * x.nbytes
    tape = Tape(peak=limit, model=nn.Identity(), spill=Offload("disk", directory=tmp_path))

    def step():
        h = x
        with tape:
            for _ in range(80):
                h = (h @ w).tanh()  # Cheaper to move than to recompute.
        torch.autograd.grad(h.sum(), x)

    assert cpu_peak(step) <= limit
    kept, moved = (tape.report().by("action")[name].saved_bytes for name in ("Keep", "Offload"))
    assert kept > limit // 4 and moved > limit // 2

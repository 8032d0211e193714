"""Small models for the tests of this folder, and one step of them, plain or under a tape."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from tests import card
from tests.support import DEVICE, ROOT


@dataclass
class Workload:
    model: nn.Module
    loss: Callable[[], torch.Tensor]

    def __post_init__(self):
        self.first_buffers = [buffer.clone() for buffer in self.model.buffers()]

    def rewind(self):
        self.model.zero_grad()
        for buffer, first in zip(self.model.buffers(), self.first_buffers, strict=True):
            buffer.copy_(first)
        torch.manual_seed(1)

    def run(self, tape=None):
        with tape or nullcontext():
            loss = self.loss()
        loss.backward()

    def state(self):
        """Return all that a step leaves behind, on the host."""
        gradients = [p.grad for p in self.model.parameters()]
        generators = torch.get_rng_state(), torch.get_device_module(DEVICE).get_rng_state()
        found = *gradients, *self.model.parameters(), *self.model.buffers(), *generators
        return [tensor.detach().to("cpu", copy=True) for tensor in found]

    def step(self, tape=None):
        self.rewind()
        self.run(tape)
        return self.state()

    def peak(self, tape=None, device=DEVICE):
        """Take a step, and return the allocator's own figure."""
        self.rewind()
        settle(device)
        torch.accelerator.reset_peak_memory_stats(device)
        self.run(tape)
        return torch.accelerator.max_memory_allocated(device)

    def limit(self, share, device=DEVICE):
        """Return a peak that leaves this share of the room that a plain step takes."""
        peak = self.peak(device=device)
        settle(device)
        lasting = torch.accelerator.memory_allocated(device)
        return int(lasting + share * (peak - lasting))


def settle(device=DEVICE):
    """A device's thread lets go of a graph just after backward returns. Queue up behind that."""
    torch.zeros(0, device=device, requires_grad=True).backward(torch.zeros(0, device=device))


def blocks(depth=6, width=64, device=DEVICE):
    def block():
        expand, contract = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        return nn.Sequential(nn.LayerNorm(width), expand, nn.GELU(), nn.Dropout(0.1), contract)

    return nn.Sequential(*(block() for _ in range(depth))).to(device)


def batch(rows=1024, width=64, device=DEVICE):
    return torch.randn(rows, width).to(device)


def mlp(depth=6, device=DEVICE):
    model, x = blocks(depth, device=device), batch(device=device)
    return Workload(model, lambda: model(x).square().mean())


def llama(vocabulary=256):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=4,
        num_attention_heads=2,
        attention_dropout=0.1,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(DEVICE).train()
    tokens = torch.randint(vocabulary, (8, 64)).to(DEVICE)
    return Workload(model, lambda: model(input_ids=tokens, labels=tokens).loss)


def run_apart(script, backend="cuda"):
    """Run a script in a process of its own, on the same kind of card as this one."""
    install = f"from tests import card; card.install({backend!r})\n" if card.is_installed() else ""
    command = [sys.executable, "-c", install + script]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]

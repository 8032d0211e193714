"""Prints the most memory that this process has taken after a text, and after ten times as much."""

import resource

import torch

from tests.integrations.test_bounded_cache import build, loss_with, text

torch.set_num_threads(1)
model = build(num_hidden_layers=8)
for length in (512, 5120):
    loss_with(model, text(model, length), 64, chunk_size=16, peak="auto").backward()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

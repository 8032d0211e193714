"""What tests of every part share."""

import os
from pathlib import Path

import torch

from retape._torch import operators

DEVICE = torch.device(os.environ.get("RETAPE_TEST_DEVICE", "cpu"))
LONG = bool(os.environ.get("RETAPE_LONG_TESTS"))
ROOT = Path(__file__).parent.parent

# Tests need a differentiable operator that a tape never replays, so this one is taken off the list.
operators.PURE_ON_CPU -= {"logcumsumexp"}

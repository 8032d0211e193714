"""What tests of every part share."""

import os
from pathlib import Path

import torch

DEVICE = torch.device(os.environ.get("RETAPE_TEST_DEVICE", "cpu"))
ROOT = Path(__file__).parent.parent

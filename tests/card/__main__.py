"""`python -m tests.card [pytest's arguments]` runs the tests that take a device, and no others.

The device is the one that RETAPE_TEST_DEVICE names, or else the simulated card. pytest imports
torch before it loads any plugin, which is too late to install the card.
"""

import importlib
import os
import sys

import pytest

from tests import card
from tests.card import library


def main() -> int:
    # Tests use no network, and on a card transformers would fetch kernels from its hub.
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
    if "RETAPE_TEST_DEVICE" not in os.environ:
        if library.obstacle():
            print(f"Skipped the device tests: {library.obstacle()}.")
            return 0
        card.install()
        # Only while it is read: a process that a test starts has no card.
        os.environ["RETAPE_TEST_DEVICE"] = "cuda"
        importlib.import_module("tests.support")
        del os.environ["RETAPE_TEST_DEVICE"]
    return pytest.main(["-p", "tests.card.plugin", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())

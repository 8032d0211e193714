"""Custom gradients, written like ordinary functions and modules.

The contract, and the file that enforces each part of it:

1. Whatever needs a gradient is an argument (closures.py).
2. A rule sees arguments and stashed values as the forward left them (snapshot.py).
3. Outside state that a rule reads has one meaning by the time of backward (watch.py).
4. A higher derivative is autograd's, so autograd must see all that it depends on (history.py).
"""

from retape.custom.check import check_gradients
from retape.custom.decorator import function
from retape.custom.frame import stash
from retape.custom.module import CustomModule

__all__ = ["CustomModule", "check_gradients", "function", "stash"]

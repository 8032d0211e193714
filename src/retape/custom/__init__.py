"""Custom gradients, written like ordinary functions and modules.

The contract, and the file that enforces each part of it:

1. Whatever needs a gradient is an argument (closures.py).
2. A rule sees arguments and stashed values as the forward left them (snapshot.py).
3. Outside state that a rule reads has one meaning by the time of backward (watch.py).
4. Autograd must see all that a higher derivative depends on (higher_order.py).

A call starts in dispatch.py, runs its forward in forward.py, and later its rule in rules.py.
"""

from retape.custom.check import check_gradients
from retape.custom.decorator import function
from retape.custom.frame import stash
from retape.custom.module import CustomModule

__all__ = ["CustomModule", "check_gradients", "function", "stash"]

"""The last line of defence: what comes back must equal what was dropped.

It catches what no recorder or version counter sees: writes through `.data`, NumPy or a raw pointer,
and kernels that are not repeatable. It is meant for accidents, not for adversaries.

The engine hashes host memory itself. This file has the checksum for accelerators, which stays on
the device so that nothing waits for it.
"""

import functools
import itertools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from retape._core.layout import Layout, flat
from retape._torch import modes
from retape.saved.errors import RestoreError

HASHES_ON_HOST = True
"""Whether the engine hashes the CPU's memory itself. Without that, the CPU is like any device."""

_WORDS = torch.int64, torch.int32, torch.int16, torch.uint8
_MOST_COPIED = 128
"""Up to this many words are their own checksum, which is one kernel."""
_STEPS_TRIED = 32
_ANSWERS = 512


def on_device(storage: torch.UntypedStorage) -> torch.Tensor:
    """Lay the words out as a square, and return the sums of its rows and of its columns.

    Each word has its own pair of sums, so moving it shows as changing it does. It takes two
    kernels, and no scratch memory.
    """
    nbytes = storage.nbytes()
    # A device faults on a word that is not aligned, as in memory from another library.
    dtype = next(t for t in _WORDS if (nbytes | storage.data_ptr()) % t.itemsize == 0)
    if nbytes <= _MOST_COPIED * dtype.itemsize:
        return flat(nbytes, dtype).on(storage).clone()
    height, width, step = _square(nbytes // dtype.itemsize)
    square = Layout(dtype, (height, width), (step, 1)).on(storage)
    sums = square.new_empty(height + width)
    rows, columns = sums.split_with_sizes((height, width))
    torch.sum(square, 1, dtype=dtype, out=rows)
    torch.sum(square, 0, dtype=dtype, out=columns)
    return sums


@functools.lru_cache(maxsize=4096)
def _square(count: int) -> tuple[int, int, int]:
    """Return the height, the width and the step between rows that cover exactly `count` words.

    Rows overlap by the remainder, which spares a third kernel for it. The step is prime, so that
    the square lines up with no tensor's shape. The height is odd, so that sign flips do not cancel.
    """
    primes = filter(_is_prime, itertools.count(math.isqrt(count) // 2 + 2))
    steps = itertools.takewhile(lambda step: step <= count, primes)
    tried = itertools.islice((step for step in steps if count // step % 2), _STEPS_TRIED)
    step = min(tried, key=lambda step: count // step * (1 + count % step) + step)
    return count // step, step + count % step, step


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, math.isqrt(number) + 1))


def is_same(a: int | torch.Tensor, b: int | torch.Tensor) -> bool:
    both = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return bool(torch.equal(a, b) if both else a == b)  # type: ignore[arg-type]


class _Answers:
    """The outcomes of some checks on one device, a byte for each."""

    def __init__(self, device: torch.device) -> None:
        with modes.inference_mode(False):
            self.flags = torch.ones(_ANSWERS, dtype=torch.bool, device=device)
        self.causes: list[Callable[[], str]] = []

    def add(self, found: torch.Tensor, expected: torch.Tensor, why: Callable[[], str]) -> None:
        torch.all(found.eq(expected), out=self.flags[len(self.causes)])
        self.causes.append(why)


class Checker:
    """Compares checksums. On an accelerator it reads the answers once per backward pass."""

    def __init__(self) -> None:
        self._deferred: list[_Answers] = []
        self._has_hooks: Callable[[], bool] = bool
        self._failure: str | None = None

    def begin_pass(self, has_hooks: Callable[[], bool]) -> None:
        """`has_hooks` says if gradients may be used before the pass ends, so no answer can wait."""
        self._has_hooks, self._failure = functools.cache(has_hooks), None

    def end_pass(self) -> None:
        """Raise if a check has failed, even if a hook or another thread has been told already."""
        self.finish()
        if self._failure is not None:
            raise RestoreError(self._failure)

    def check(
        self, found: int | torch.Tensor, expected: int | torch.Tensor, why: Callable[[], str]
    ) -> None:
        if isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor):
            if (found.shape, found.dtype) != (expected.shape, expected.dtype):
                raise RestoreError(why())
            answers = self._answers_on(found.device)
            _unanswered.add(self)
            answers.add(found, expected, why)
            if self._has_hooks():
                self.finish()
            elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
                _assert_on_device(answers.flags[len(answers.causes) - 1], why())
        elif found != expected:
            raise RestoreError(why())

    def _answers_on(self, device: torch.device) -> _Answers:
        for answers in reversed(self._deferred):
            if answers.flags.device == device and len(answers.causes) < _ANSWERS:
                return answers
        self._deferred.append(_Answers(device))
        return self._deferred[-1]

    def is_waiting(self) -> bool:
        return bool(self._deferred)

    def finish(self) -> None:
        """Raise if any check has failed. The host waits once for each device."""
        deferred = self._deferred.copy()
        for device in {answers.flags.device for answers in deferred}:
            here = [answers for answers in deferred if answers.flags.device == device]
            flags = torch.stack([answers.flags for answers in here]).tolist()
            for answers, row in zip(here, flags, strict=True):
                if all(row):
                    continue
                why = answers.causes[row.index(False)]
                self._failure = f"{why()} Discard the gradients of this backward pass."
                self._deferred = []
                raise RestoreError(self._failure)
        # Only now, or Ctrl-C during the wait would lose the verdict.
        del self._deferred[: len(deferred)]
        if not self._deferred:
            _unanswered.discard(self)


_unanswered: set[Checker] = set()
"""A backward pass that ends in another error leaves its checks, which must outlive the tape."""


def _assert_on_device(flag: torch.Tensor, message: str) -> None:
    """Stop the device before a bad gradient can reach another rank, with no wait of the host."""
    try:
        modes.assert_async(flag, message)
    except RuntimeError as error:  # on a device that runs at once
        if message[:40] not in str(error):
            raise
        raise RestoreError(message) from None


def finish_all() -> None:
    for checker in list(_unanswered):
        checker.finish()

"""Choosing a tape's back end, and the one that runs on the engine."""

import threading
import warnings

import torch

from retape._core.errors import RetapeWarning
from retape._torch.extension import Unavailable
from retape.saved import store
from retape.saved.advice import Adviser
from retape.saved.backend import Backend, Block, Settings
from retape.saved.fallback import Fallback
from retape.saved.memory.meters import lasting_storages
from retape.saved.memory.peak import DeviceLimit
from retape.saved.report import Moves, Report, Resident, Row
from retape.saved.report.tally import Tally
from retape.saved.runtime import Runtime
from retape.saved.session import Session

_lock = threading.Lock()
_reported: set[Unavailable] = set()


def has_engine() -> bool:
    with _lock:
        return not isinstance(store.load_engine(), Unavailable)


def new_backend(settings: Settings, stacklevel: int) -> Backend:
    """The first fallback of a process comes with a warning."""
    with _lock:
        found = store.load_engine()
        if not isinstance(found, Unavailable):
            return EngineBackend(settings)
        is_first = found not in _reported
        _reported.add(found)
    if is_first:
        warnings.warn(
            "retape is running without its C++ engine. Gradients are the same, but it moves saved "
            "tensors to slower memory where the engine would recompute them, which is slower, and "
            f"it can only estimate a peak. The engine is missing because {found}",
            RetapeWarning,
            stacklevel=stacklevel + 1,
        )
    return Fallback(settings)


class EngineBackend(Runtime):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._adviser = Adviser()
        self._at_step: list[Resident] | None = None
        """Taken before the gradients are freed, in a step that is slow anyway for its moves."""

    def new_block(self, model: torch.nn.Module | None, is_tape: bool) -> Block:
        self._at_step = None
        return Session(self, model, is_tape)

    def after_block(self, tally: Tally) -> None:
        self._adviser.after_block(self, tally)

    def after_backward(self) -> None:
        self._adviser.after_backward(self)

    def after_optimizer(self) -> None:
        fullest = None if self.peak is None else self.peak.fullest()
        if fullest is not None and fullest.limiter.has_moved:
            self._at_step = self._lasting(fullest.device)
        self._adviser.warn_of_peak(self)

    def overwritten_save(self) -> str | None:
        if self.store.overwritten_save is None:
            return None
        operator, module = self.store.overwritten_save
        return operator + (f" in module {module!r}" if module else "")

    def held_bytes(self) -> int:
        with self.store.locked():
            if not self.store.is_open:
                self.store.poll()  # the owner of an input may have let go since the block
            return self.store.held

    def report(self, tally: Tally) -> Report:
        store = self.store
        with store.locked():
            fullest = None if self.peak is None else self.peak.fullest()
            rows = tally.rows(store.entries(False))
            return Report(
                rows=rows,
                budget=self.settings.budget,
                peak_bytes=store.peak,
                forward_ops=store.forward_ops,
                replayed_ops=store.replays,
                replayed_flops=store.replay_flops,
                replay_seconds=store.replay_seconds,
                unmanaged=dict(tally.unmanaged),
                timeline=tuple((max(held, 0), backward) for held, backward in store.timeline),
                memory_limit=None if fullest is None else fullest.limit,
                memory_timeline=() if fullest is None else tuple(fullest.limiter.timeline),
                residents=() if fullest is None else self._residents(fullest.device, rows),
                moves=None if fullest is None else self._moves(fullest),
            )

    def _residents(self, device: torch.device, rows: tuple[Row, ...]) -> tuple[Resident, ...]:
        near = sum(row.held_bytes for row in rows)
        far = sum(max(r.saved_bytes - r.held_bytes, 0) for r in rows if r.action == "Offload")
        return *(self._at_step or self._lasting(device)), Resident("activations", near, far)

    def _lasting(self, device: torch.device) -> list[Resident]:
        found = []
        for kind, storages in lasting_storages(self.model(), device).items():
            far = sum(map(store.engine().far_bytes, storages))
            found.append(Resident(kind, sum(s.nbytes() for s in storages) - far, far))
        return found

    def _moves(self, found: DeviceLimit) -> Moves | None:
        traffic = found.traffic()
        return Moves(self.far.describe(found.device), *traffic) if any(traffic) else None

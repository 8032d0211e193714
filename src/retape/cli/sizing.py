"""A profile from dry runs: by itself, or as the forecast for a measured one."""

import torch

from retape._core.errors import UsageError
from retape.cli import checkpointing, dry
from retape.cli.bench import Announce, Bench
from retape.cli.common import Settings, bytes_of, dtype_of, remarks_on_gradients, run_tapes, survey
from retape.cli.measure import fixed_bytes
from retape.cli.reach import Prober
from retape.cli.result import CARD_SHARE, Result
from retape.cli.workloads import Job, Place, open_source
from retape.saved.backends import has_engine

_CPU = torch.device("cpu")
NO_OTHER_SIZES = "Not all other sizes could be tried"


def size(job: Job, device: torch.device | None, settings: Settings, announce: Announce) -> Result:
    """Run dry, for `device` or else for any card."""
    if not has_engine():
        raise UsageError("--dry-run needs the C++ engine. `retape build` says why there is none.")
    peaks = settings.peaks or ["auto"] * settings.is_default
    limits = [bytes_of(peak, device) for peak in peaks]
    if device is not None or not limits:
        return _dry(job, device, limits, settings, announce)
    result = _dry(job, None, [int(CARD_SHARE * limit) for limit in limits], settings, announce)
    result.card = limits[0]
    return result


def forecast_of(
    job: Job, device: torch.device, limit: int | None, settings: Settings, announce: Announce
) -> tuple[Result | None, list[str]]:
    """Return a dry run, if one is possible, and remarks on it."""
    if not has_engine():
        return None, [f"{NO_OTHER_SIZES}: that needs the C++ engine."]
    limits = [] if limit is None else [limit]
    try:
        result = _dry(job, device, limits, Settings(draws=settings.draws), announce)
    except Exception as error:  # a model may need its data. If it is broken, the real run says so.
        return None, [f"{NO_OTHER_SIZES}: {_one_line(error)}"]
    return result, [note for note in result.notes if note.startswith(NO_OTHER_SIZES)]


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def _dry(
    job: Job, device: torch.device | None, limits: list[int], settings: Settings, tell: Announce
) -> Result:
    def announce(activity: str) -> None:
        tell(f"dry run: {activity}")

    announce("building the model")
    with dry.dry_run(as_card=device != _CPU) as meter:
        source = open_source(job, Place(_CPU, is_dry=True, is_card=device != _CPU))
        workload = source.workload(job.shape)
        bench, blocks = Bench(workload, announce, meter), checkpointing.blocks_of(workload.model)
        bench.draws = settings.draws
        plain, baseline = bench.plain(), bench.checkpointed(blocks)
        saved, fixed = survey(workload, bench, plain), fixed_bytes(workload)
        # On a card, moving to the host is the default, and a dry run has no file to spill to.
        budgets, peaks = run_tapes(
            workload, bench, saved, limits, Settings(budgets=settings.budgets)
        )
        result = Result(
            job=job,
            batch=workload.batch,
            device=str(device or "card"),
            limit=next(iter(limits), None),
            spill=None,
            has_engine=True,
            saved=saved,
            fixed=fixed,
            plain=plain,
            checkpointing=baseline,
            blocks=len(blocks),
            peaks=peaks,
            budgets=budgets,
            dtype=dtype_of(workload),
            assumptions=dry.assumptions(),
            notes=remarks_on_gradients(workload, is_dry=True),
        )
        del workload, bench, blocks  # a factory is about to make other models
        if limits and any(source.shape):
            _find_reach(result, Prober(source, meter, limits[0], announce))
    return result


def _find_reach(result: Result, prober: Prober) -> None:
    fixed = sum(result.fixed.values())
    try:
        for name in ("plain", "checkpointing"):
            run = getattr(result, name)
            if run.error is None:
                prober.baseline(name, fixed, result.total(run))
        tape = result.peaks[0]
        if tape.dry is not None:
            prober.tape(result.total(tape), tape.dry)
    except Exception as error:  # the model is the user's, and may take only some sizes
        result.notes.append(f"{NO_OTHER_SIZES}: {_one_line(error)}")
    result.reach = prober.reach if prober.reach.largest else None

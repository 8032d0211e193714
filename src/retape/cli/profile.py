"""Plain PyTorch, checkpointing and several tapes, side by side on one job."""

import dataclasses
import gc
import warnings
from collections.abc import Sequence
from typing import Literal

import torch

from retape._core.errors import RetapeWarning, UsageError
from retape._core.sizes import parse_peak
from retape.cli import checkpointing, dry
from retape.cli.bench import Announce, Bench
from retape.cli.measure import Workload, fixed_bytes, is_out_of_memory
from retape.cli.reach import Prober
from retape.cli.result import OUT_OF_MEMORY, Result, Run
from retape.cli.workloads import Job, Shape, Source, open_source
from retape.saved import Report, Tape
from retape.saved.backends import has_engine
from retape.saved.memory import meters

_CPU = torch.device("cpu")
_SMALL = Shape(batch_size=2, seq_len=128)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What to try on a job."""

    peaks: Sequence[str] = ()
    budgets: Sequence[int | float] = ()
    """An int is bytes, and a float is a share of what the step saves."""
    is_default: bool = False
    """The user chose neither, so the limit is what is free."""
    spill: Literal["cpu", "disk"] | None = None
    rounds: int = 5
    draws: bool = False


def size(job: Job, device: torch.device | None, settings: Settings, announce: Announce) -> Result:
    """Run dry, for `device` or else for any card."""
    if not has_engine():
        raise UsageError("--dry-run needs the C++ engine. `retape build` says why there is none.")
    peaks = settings.peaks or ["auto"] * settings.is_default
    limits = [_bytes_of(peak, device) for peak in peaks]
    return _dry(job, device, limits, settings, announce)


def measure(job: Job, device: torch.device, settings: Settings, announce: Announce) -> Result:
    """Run for real. A dry run says beforehand what would exhaust the host, and what else fits."""
    announce("loading the model")
    source = open_source(job, device)
    workload = source.workload(job.shape)
    weights = sum(fixed_bytes(workload).values())
    free = _bytes_of("auto", device, weights)
    limits = [_bytes_of(peak, device, weights) for peak in settings.peaks]
    limit = limits[0] if limits else free if settings.is_default else None
    forecast, notes = _forecast(job, device, limit, settings, announce)
    gc.collect()  # or the dry run's optimizer would count

    def would_be_killed(name: str) -> bool:
        """On the CPU, running out of memory may not be an error that can be caught."""
        if forecast is None or device.type != "cpu":
            return False
        return forecast.total(getattr(forecast, name)) > free

    bench, blocks = Bench(workload, announce), checkpointing.blocks_of(workload.model)
    too_large = Run(error=OUT_OF_MEMORY)
    plain = too_large if would_be_killed("plain") else bench.plain()
    baseline = too_large if would_be_killed("checkpointing") else bench.checkpointed(blocks)
    saved = _saved(workload, bench, plain)
    fixed = fixed_bytes(workload)
    if settings.is_default:
        limits = [free] if plain.error else []
        if not baseline.error:
            limits.append(sum(fixed.values()) + baseline.peak_bytes)
        elif not plain.error:
            limits.append(sum(fixed.values()) + plain.peak_bytes // 2)
    budgets, peaks = _tapes(workload, bench, saved, limits, settings)
    bench.time(settings.rounds)
    result = Result(
        *(job, workload.batch, str(device), limit, settings.spill, has_engine()),
        *(saved, fixed, plain, baseline, len(blocks), peaks, budgets),
        forecast=forecast,
        notes=notes,
    )
    if forecast is not None:
        result.reach, result.assumptions = forecast.reach, forecast.assumptions
    if plain.error:
        del workload, bench, blocks  # a factory is about to make another model
        announce("comparing gradients on a small batch")
        result.small_batch = _compare_on_small_batch(source)
    return result


def _bytes_of(peak: str, device: torch.device | None, in_use: int = 0) -> int:
    parsed = parse_peak(peak)
    if isinstance(parsed, int):
        return parsed
    if device is None:
        raise UsageError(
            "A dry run needs the size of the card, as in --peak 24GiB. Or give --device, to size "
            "the model for a device that is here."
        )
    return meters.limit_for(parsed, meters.meter_of(device), in_use, most=0)


def _dry(
    job: Job, device: torch.device | None, limits: list[int], settings: Settings, tell: Announce
) -> Result:
    def announce(activity: str) -> None:
        tell(f"dry run: {activity}")

    announce("building the model")
    with dry.dry_run(as_card=device != _CPU) as meter:
        source = open_source(job, _CPU, is_dry=True)
        workload = source.workload(job.shape)
        bench, blocks = Bench(workload, announce, meter), checkpointing.blocks_of(workload.model)
        bench.draws = settings.draws
        plain, baseline = bench.plain(), bench.checkpointed(blocks)
        saved, fixed = _saved(workload, bench, plain), fixed_bytes(workload)
        # On a card, moving to the host is the default, and a dry run has no file to spill to.
        budgets, peaks = _tapes(workload, bench, saved, limits, Settings(budgets=settings.budgets))
        result = Result(
            *(job, workload.batch, str(device or "card"), next(iter(limits), None), None, True),
            *(saved, fixed, plain, baseline, len(blocks), peaks, budgets),
            assumptions=dry.assumptions(),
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
        result.reach = prober.reach
    except Exception as error:  # the model is the user's, and may take only some sizes
        result.notes.append(f"Other sizes could not be tried: {_one_line(error)}")


def _forecast(
    job: Job, device: torch.device, limit: int | None, settings: Settings, announce: Announce
) -> tuple[Result | None, list[str]]:
    """Return a dry run, if one is possible, and remarks on it."""
    if not has_engine():
        return None, ["Without the C++ engine, other sizes cannot be tried."]
    limits = [] if limit is None else [limit]
    try:
        result = _dry(job, device, limits, Settings(draws=settings.draws), announce)
    except Exception as error:  # a model may need its data. If it is broken, the real run says so.
        return None, [f"Other sizes could not be tried in a dry run: {_one_line(error)}"]
    return result, result.notes


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def _saved(workload: Workload, bench: Bench, plain: Run) -> Report:
    """Return what a step saves. Where plain PyTorch has no room for that, a limit makes some."""
    tape = Tape(peak="auto" if plain.error else None, model=workload.model)
    bench.survey(tape)
    return tape.report()


def _tapes(
    workload: Workload, bench: Bench, saved: Report, limits: list[int], settings: Settings
) -> tuple[list[Run], list[Run]]:
    """Return the runs of the budgets and of the peaks. Those that may move weights come last."""
    model, spill = workload.model, settings.spill
    sizes = [int(b * saved.saved_bytes) if isinstance(b, float) else b for b in settings.budgets]
    budgets = [bench.taped(Tape(budget=size, model=model, spill=spill)) for size in sizes]
    return budgets, [
        bench.taped(Tape(peak=f"{limit}B", model=model, spill=spill)) for limit in limits
    ]


def _compare_on_small_batch(source: Source) -> tuple[str, bool] | None:
    """Compare plain PyTorch with a tape that evicts all that it can. None if that is impossible."""
    pairs = zip(source.shape, _SMALL, strict=True)
    shape = Shape(*(size and min(size, small or size) for size, small in pairs))
    if shape == source.shape:
        return None
    try:
        workload = dataclasses.replace(source.workload(shape), update=lambda: None)
        workload.step()
        workload.step()
        expected = [gradient.to("cpu", copy=True) for gradient in workload.gradients()]
        workload.step()
        if not workload.has_gradients(expected):
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RetapeWarning)
            workload.step(Tape(peak="1B", model=workload.model))
        return workload.batch, workload.has_gradients(expected)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None

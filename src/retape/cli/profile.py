"""Plain PyTorch, checkpointing and several tapes, side by side on one job."""

import dataclasses
import gc
import warnings
from collections.abc import Sequence
from typing import Literal

import torch

from retape._core.errors import RetapeWarning, UsageError
from retape._core.sizes import format_size, parse_peak
from retape.cli import checkpointing, dry
from retape.cli.bench import Announce, Bench
from retape.cli.measure import Workload, fixed_bytes, is_out_of_memory
from retape.cli.reach import Prober
from retape.cli.result import CARD_SHARE, OUT_OF_MEMORY, Result, Run
from retape.cli.workloads import Job, Place, Shape, Source, open_source
from retape.saved import Report, Tape
from retape.saved.backends import has_engine
from retape.saved.memory import meters

_CPU = torch.device("cpu")
_MOST_ERROR = 0.1
_NO_OTHER_SIZES = "Not all other sizes could be tried"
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
    if device is not None or not limits:
        return _dry(job, device, limits, settings, announce)
    result = _dry(job, None, [int(CARD_SHARE * limit) for limit in limits], settings, announce)
    result.card = limits[0]
    return result


def measure(job: Job, device: torch.device, settings: Settings, announce: Announce) -> Result:
    """Run for real. A dry run says beforehand what would exhaust the host, and what else fits."""
    announce("loading the model")
    source = open_source(job, Place(device))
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
        job=job,
        batch=workload.batch,
        device=str(device),
        limit=limit,
        spill=settings.spill,
        has_engine=has_engine(),
        saved=saved,
        fixed=fixed,
        plain=plain,
        checkpointing=baseline,
        blocks=len(blocks),
        peaks=peaks,
        budgets=budgets,
        forecast=forecast,
        dtype=_dtype_of(workload),
        notes=notes + _remarks_on_gradients(workload, is_dry=False),
    )
    if forecast is not None:
        _adopt_reach(result, forecast)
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
        source = open_source(job, Place(_CPU, is_dry=True, is_card=device != _CPU))
        workload = source.workload(job.shape)
        bench, blocks = Bench(workload, announce, meter), checkpointing.blocks_of(workload.model)
        bench.draws = settings.draws
        plain, baseline = bench.plain(), bench.checkpointed(blocks)
        saved, fixed = _saved(workload, bench, plain), fixed_bytes(workload)
        # On a card, moving to the host is the default, and a dry run has no file to spill to.
        budgets, peaks = _tapes(workload, bench, saved, limits, Settings(budgets=settings.budgets))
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
            dtype=_dtype_of(workload),
            assumptions=dry.assumptions(),
            notes=_remarks_on_gradients(workload, is_dry=True),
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
        result.notes.append(f"{_NO_OTHER_SIZES}: {_one_line(error)}")
    result.reach = prober.reach if prober.reach.largest else None


def _adopt_reach(result: Result, forecast: Result) -> None:
    """Take the dry run's largest sizes, unless the measurements show it to be far off."""
    for name in ("plain", "checkpointing"):
        real, sized = getattr(result, name), getattr(forecast, name)
        if real.error or sized.error:
            continue
        share = forecast.total(sized) / result.total(real)
        if abs(share - 1) > _MOST_ERROR:
            result.notes.append(f"{_NO_OTHER_SIZES}: a dry run gives {share:.2f}x the real peak.")
            return
    result.reach, result.assumptions = forecast.reach, forecast.assumptions


def _dtype_of(workload: Workload) -> str:
    weights = [weight for weight in workload.model.parameters() if weight.is_floating_point()]
    return str(max(weights, key=torch.numel).dtype).removeprefix("torch.") if weights else ""


def _remarks_on_gradients(workload: Workload, is_dry: bool) -> list[str]:
    trained = [weight for weight in workload.model.parameters() if weight.requires_grad]
    unused = sum(weight.nbytes for weight in trained if weight.grad is None)
    remarks = []
    if unused > _MOST_ERROR * sum(weight.nbytes for weight in trained):
        remarks.append(
            f"This batch leaves {format_size(unused)} of trainable weights without a gradient. "
            "One that reaches them takes more memory."
        )
    gradients = (weight.grad for weight in trained if weight.grad is not None)
    if not is_dry and not all(gradient.sum().isfinite() for gradient in gradients):
        remarks.append("Some gradients are not finite, so comparing them shows little.")
    return remarks


def _forecast(
    job: Job, device: torch.device, limit: int | None, settings: Settings, announce: Announce
) -> tuple[Result | None, list[str]]:
    """Return a dry run, if one is possible, and remarks on it."""
    if not has_engine():
        return None, [f"{_NO_OTHER_SIZES}: that needs the C++ engine."]
    limits = [] if limit is None else [limit]
    try:
        result = _dry(job, device, limits, Settings(draws=settings.draws), announce)
    except Exception as error:  # a model may need its data. If it is broken, the real run says so.
        return None, [f"{_NO_OTHER_SIZES}: {_one_line(error)}"]
    return result, [note for note in result.notes if note.startswith(_NO_OTHER_SIZES)]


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

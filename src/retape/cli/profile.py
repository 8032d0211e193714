"""A measured profile: plain PyTorch, checkpointing and several tapes, side by side."""

import dataclasses
import gc
import warnings

import torch

from retape._core.errors import RetapeWarning, UsageError
from retape._core.sizes import format_size
from retape.cli import checkpointing
from retape.cli.bench import Announce, Bench
from retape.cli.common import Settings, bytes_of, dtype_of, remarks_on_gradients, run_tapes, survey
from retape.cli.measure import fixed_bytes, is_out_of_memory
from retape.cli.result import OUT_OF_MEMORY, Result, Run
from retape.cli.sizing import NO_OTHER_SIZES, forecast_of
from retape.cli.workloads import Job, Place, Shape, Source, open_source
from retape.saved import Tape
from retape.saved.backends import has_engine
from retape.saved.memory import meters

_MOST_ERROR = 0.1
_SMALL = Shape(batch_size=2, seq_len=128)


def measure(job: Job, device: torch.device, settings: Settings, announce: Announce) -> Result:
    """Run for real. A dry run says beforehand what would exhaust the host, and what else fits."""
    announce("loading the model")
    source = open_source(job, Place(device))
    workload = source.workload(job.shape)
    weights = sum(fixed_bytes(workload).values())
    free = bytes_of("auto", device, weights)
    limits = [bytes_of(peak, device, weights) for peak in settings.peaks]
    limit = limits[0] if limits else free if settings.is_default else None
    forecast, notes = forecast_of(job, device, limit, settings, announce)
    gc.collect()  # or the dry run's optimizer would count

    def would_be_killed(name: str) -> bool:
        """On the CPU, running out of memory may not be an error that can be caught."""
        if forecast is None or device.type != "cpu":
            return False
        return forecast.total(getattr(forecast, name)) > free

    bench, blocks = Bench(workload, announce), checkpointing.blocks_of(workload.model)
    too_large = Run(error=OUT_OF_MEMORY)
    plain = too_large if would_be_killed("plain") else bench.plain()
    usable = free if device.type == "cpu" else meters.meter_of(device).total()
    if plain.error and max(limits, default=0) > usable:
        raise UsageError(
            f"The step needs more than the {format_size(usable)} that {device} has for it, and so "
            "does that --peak. Lower it, or size the step with --dry-run."
        )
    baseline = too_large if would_be_killed("checkpointing") else bench.checkpointed(blocks)
    saved = survey(workload, bench, plain)
    fixed = fixed_bytes(workload)
    if settings.is_default:
        limits = [free] if plain.error else []
        if not baseline.error:
            limits.append(sum(fixed.values()) + baseline.peak_bytes)
        elif not plain.error:
            limits.append(sum(fixed.values()) + plain.peak_bytes // 2)
    budgets, peaks = run_tapes(workload, bench, saved, limits, settings)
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
        dtype=dtype_of(workload),
        notes=notes + remarks_on_gradients(workload, is_dry=False),
    )
    if forecast is not None:
        _adopt_reach(result, forecast)
    if plain.error:
        del workload, bench, blocks  # a factory is about to make another model
        announce("comparing gradients on a small batch")
        result.small_batch = _compare_on_small_batch(source)
    return result


def _adopt_reach(result: Result, forecast: Result) -> None:
    """Take the dry run's largest sizes, unless the measurements show it to be far off."""
    for name in ("plain", "checkpointing"):
        real, sized = getattr(result, name), getattr(forecast, name)
        if real.error or sized.error:
            continue
        share = forecast.total(sized) / result.total(real)
        if abs(share - 1) > _MOST_ERROR:
            result.notes.append(f"{NO_OTHER_SIZES}: a dry run gives {share:.2f}x the real peak.")
            return
    result.reach, result.assumptions = forecast.reach, forecast.assumptions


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

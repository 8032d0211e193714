"""The profile as rows and sentences, for the terminal and the page alike."""

from collections.abc import Iterator

from retape._core.sizes import format_size, size_at_least
from retape.cli.optimizers import OPTIMIZERS
from retape.cli.result import CARD_SHARE, OUT_OF_MEMORY, Cost, Result, Run
from retape.cli.timing import CONFIDENCE, Ratio


def title(result: Result) -> str:
    job = result.job
    parts = [result.batch, result.dtype, "4-bit weights" if job.four_bit else ""]
    parts += [f"LoRA of rank {job.lora}" if job.lora else "", OPTIMIZERS[job.optimizer]]
    place = "a card" if result.device == "card" else result.device
    parts.append(f"a dry run for {place}" if result.is_dry else f"on {place}")
    return f"{job.name}: {', '.join(part for part in parts if part)}"


def contenders(result: Result) -> list[tuple[str, Run]]:
    found = [("plain PyTorch", result.plain)]
    if result.checkpointing.error in (None, OUT_OF_MEMORY):
        found.append(("checkpointing", result.checkpointing))
    found += [(f"tape, peak {format_size(run.limit or 0)}", run) for run in result.peaks]
    return found + [(f"tape, budget {format_size(run.budget or 0)}", run) for run in result.budgets]


def step_table(result: Result) -> list[list[str]]:
    """Return a heading, and a row for each way to take the step."""
    baseline = result.checkpointing if result.plain.error else result.plain
    heading = ["", "peak", "fits", "repeats", "moves", "est. time" if result.is_dry else "time"]
    rows = [[name, *_cells(result, run, baseline)] for name, run in contenders(result)]
    return [heading, *rows]


def _cells(result: Result, run: Run, baseline: Run) -> list[str]:
    if run.error is not None:
        return [
            "",
            "no",
            "",
            "",
            f"needs {size_at_least(run.minimum)}" if run.minimum else run.error,
        ]
    limit = run.limit or result.limit
    fits = "" if limit is None else "yes" if result.fits(run, limit) else "no"
    flops, moved = result.replayed_flops(run), run.moved_bytes
    if run is result.checkpointing and result.forecast is not None:
        flops = result.forecast.replayed_flops(result.forecast.checkpointing)
    time = result.time(run, baseline)
    if time is not None and result.is_dry:
        duration = _format_range(time)
    else:
        duration = f"{run.seconds:.3g} s" if time is None or run is baseline else str(time)
    sizes = format_size(result.total(run)), format_size(moved) if moved else ""
    return [sizes[0], fits, _format_flops(flops) if flops else "", sizes[1], duration]


def _format_flops(flops: int) -> str:
    units = ((1e12, "TFLOP"), (1e9, "GFLOP"), (1e6, "MFLOP"), (1e3, "kFLOP"))
    scale, unit = next((found for found in units if flops >= found[0]), units[-1])
    return f"{flops / scale:,.1f} {unit}"


def reach_table(result: Result) -> list[list[str]]:
    """Return a heading, and the largest batch and length for each contender, if they are known."""
    reach = result.reach
    if reach is None:
        return []
    batch_size, seq_len = reach.shape
    rows = [[f"in {format_size(reach.limit)}, by dry runs", *reach.largest]]
    if batch_size:
        label = f"largest batch of length {seq_len:,}" if seq_len else "largest batch"
        rows.append([label, *(_size(found.batch_size, None) for found in reach.largest.values())])
    if seq_len:
        label = f"longest at batch {batch_size:,}" if batch_size else "longest"
        lengths = (_size(found.seq_len, reach.longest) for found in reach.largest.values())
        rows.append([label, *lengths])
    return rows


def _size(size: int | None, most: int | None) -> str:
    return "none" if not size else f"all {size:,}" if size == most else f"{size:,}"


def remarks(result: Result) -> Iterator[str]:
    """Yield what belongs on the first screen."""
    if result.reach is not None and result.reach.cost is not None:
        yield _describe_cost(result.reach.cost, "disk" if result.device == "cpu" else "host memory")
    if result.is_dry or (result.reach is not None and result.reach.cost is not None):
        yield f"Estimates assume {result.assumptions}."
    if result.card is not None:
        yield f"Tensors get {CARD_SHARE:.0%} of the card, to allow for context and fragmentation."
    if not result.is_dry:
        yield _gradients(result)
    if not result.has_engine:
        yield "This ran without the C++ engine, so the tape could only move saved tensors."
    if result.checkpointing.error not in (None, OUT_OF_MEMORY):
        yield f"Checkpointing is left out: {result.checkpointing.error}."
    yield from result.notes


def _describe_cost(cost: Cost, destination: str) -> str:
    sizes = " x ".join(f"{size:,}" for size in cost.shape if size)
    moves = "moves nothing"
    if cost.moved_bytes:
        far, moved = format_size(cost.far_bytes), format_size(cost.moved_bytes)
        moves = f"moves {moved} a step through about {far} of {destination}"
    return (
        f"At batch {sizes} the tape repeats {cost.replayed_share:.0%} of the arithmetic and "
        f"{moves}, for an estimated {_format_range(cost.time)} plain's time."
    )


def _format_range(time: Ratio) -> str:
    low, high = f"{time.low:.1f}", f"{time.high:.1f}"
    return f"{low}x" if low == high else f"{low}-{high}x"


def _gradients(result: Result) -> str:
    batch = "" if result.small_batch is None else f", compared on {result.small_batch[0]}"
    if result.has_other_gradients:
        return f"The tape's gradients DIFFER from plain PyTorch's{batch}."
    if result.small_batch is not None or result.plain.identical:
        return f"The tape's gradients are bit-identical to plain PyTorch's{batch}."
    if result.plain.error is not None:
        return "Gradients were not compared: plain PyTorch could not run a smaller batch either."
    return (
        "Plain PyTorch does not repeat its own gradients here, so they cannot be compared. "
        "See torch.use_deterministic_algorithms."
    )


def details(result: Result) -> Iterator[str]:
    fixed = ", ".join(f"{kind} {format_size(n)}" for kind, n in result.fixed.items() if n)
    yield f"Before a step there are {fixed}."
    yield f"Plain PyTorch saves {format_size(result.saved.saved_bytes)} for backward."
    if result.checkpointing.error is None:
        yield f"Checkpointing wraps each of {result.blocks} repeated blocks."
    if not result.is_dry:
        yield f"A time is the median of its rounds, with a {CONFIDENCE:.0%} confidence interval."
    for name, run in contenders(result):
        messages = run.warnings if run.error is None else [run.error]
        yield from (f"{name}: {message}" for message in dict.fromkeys(messages))


def code(result: Result, setting: str) -> list[str]:
    """Return the lines to paste, for a loop and for `Trainer`."""
    arguments = setting + (f', spill="{result.spill}"' if result.spill else "")
    is_peak = setting.startswith("peak")
    callback = arguments if is_peak else f"retape.Tape({arguments})"
    lines = [
        f"tape = retape.Tape({arguments}, model=model)  # once, before the loop",
        "with tape:",
        "    loss = model(**batch).loss  # backward and the optimizer follow as usual",
        "# Or, with TapeCallback from retape.integrations.transformers:",
        f"Trainer(model, ..., callbacks=[TapeCallback({callback})])",
    ]
    if result.device != "cpu" and result.fixed["weights"] > (result.limit or 0) > 0:
        lines.insert(0, 'model = retape.place(model, "cuda")  # its weights alone do not fit')
    return lines

"""Random programs under random tapes give what plain PyTorch gives.

RETAPE_PROGRAMS=20000 runs more of them, and RETAPE_SEED=7 runs other ones. A failure prints the
shortest case that still fails, as an argument for `check`.
"""

import os
import random
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace

import pytest
import torch

import retape
from retape import Keep, Offload, Recompute, Rule, Tape, Undo
from retape.saved.memory import checksum
from retape.saved.record import regions, reruns
from tests.generated.programs import (
    INSTRUCTIONS,
    ORDERS,
    REGISTERS,
    RISKY,
    UNSEEN,
    UNVERSIONED,
    WRITES,
    Machine,
    Program,
)
from tests.saved.oracle import InReplays, SavedBytes, as_bytes, assert_identical
from tests.support import DEVICE
from tests.threads import as_on_a_device

COUNT = int(os.environ.get("RETAPE_PROGRAMS", "300"))
SEED = int(os.environ.get("RETAPE_SEED", "0"))


class Copy:
    """A user's policy that makes no claim to be lossless, and so is applied save by save."""

    def pack(self, tensor, info):
        return tensor.clone()

    def unpack(self, packed):
        return packed


RULES = {
    "recompute": lambda: Rule(Recompute()),
    "recompute products": lambda: Rule(Recompute(), producer=["aten.mul", "aten.*mm"]),
    "recompute tagged": lambda: Rule(Recompute(), tag="state"),
    "keep self": lambda: Rule(Keep(), slot="self", consumer="Mul*"),
    "undo tagged": lambda: Rule(Undo(), tag="state"),
    "undo": lambda: Rule(Undo()),
    "offload": lambda: Rule(Offload("disk"), producer=["aten.add", "aten.clone"]),
    "offload tagged": lambda: Rule(Offload("disk"), tag="state"),
    "copy": lambda: Rule(Copy(), slot=["other", "result"]),
}
_NO_WEIGHTS = torch.nn.Identity()
_COMMON = ["tag", "mul", "sin", "add", "weigh"] * 4
_SEEN = [name for name in INSTRUCTIONS if name not in UNSEEN] + _COMMON
_SAFE = [name for name in _SEEN if name not in RISKY]
_BUFFERS = [*RISKY[:-1], "clone", "cat", "index_copy", "slice_scatter", *["tag", "mul", "add"] * 5]
_BEHIND = _SAFE + [*UNSEEN, *UNVERSIONED, "add array", "times array", "one hot", "export"] * 2


@dataclass(frozen=True)
class Case:
    program: Program
    rules: tuple[str, ...]
    budget: int | str | None
    spill: bool = False
    as_on_a_device: bool = False
    """Backward has a thread of its own, and checksums are compared when it ends."""
    has_company: bool = False
    """Another Python thread is alive."""


def generate(rng):
    names = rng.choice([_SAFE, _SEEN, _BUFFERS, _BEHIND])
    blocks = tuple(
        tuple((rng.choice(names), rng.randrange(REGISTERS**3)) for _ in range(rng.randint(3, 15)))
        for _ in range(rng.choice([1, 1, 1, 2]))
    )
    program = Program(blocks, rng.choice(ORDERS), rng.random() < 0.5, rng.random() < 0.5)
    rules = rng.sample([*RULES], rng.choice([0, 0, 1, 2, 3]))
    budget = rng.choice([0, None, 300, None, 600, "plain", 1000, "peak"])
    if names is _BUFFERS:
        rules.insert(0, rng.choice(["undo", "undo tagged"]))
    if budget is None and "recompute" not in rules:
        rules.append("recompute")
    spill, as_on_a_device, has_company = (rng.random() < 1 / 10 for _ in "123")
    # Each thread numbers its own nodes, so graphs from two threads of the pool run in any order.
    steps = [name for block in blocks for name, _ in block]
    as_on_a_device &= steps.count("penalty") + (program.order == "second order") < 2
    return Case(program, tuple(rules), budget, spill, as_on_a_device, has_company)


@dataclass(frozen=True)
class Advice:
    minimum: int
    usable: int


def observe(program, context):
    """Return the trace, and the message of the error that ended it, if any."""
    machine = Machine(program, DEVICE)
    try:
        machine.run(context)
    except retape.BudgetError as error:
        return machine.trace, Advice(error.minimum, error.usable)
    except RuntimeError as error:
        # The engine's queue keeps the nodes of a failed pass until it next runs.
        torch.zeros((), requires_grad=True, device=DEVICE).sin().backward()
        # Checks that the pass left unanswered would fail a later program's optimizer step.
        with suppress(retape.RetapeError):
            checksum.finish_all()
        return machine.trace, str(error)
    return machine.trace, None


def assert_same(found, expected):
    for index, (a, b) in enumerate(zip(found, expected, strict=False)):
        if a is None or b is None or not torch.equal(as_bytes(a), as_bytes(b)):
            assert_identical([a], [b], msg=f"item {index}")


def check(case):
    """Compare one program under a tape with plain PyTorch, and say how that went."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # most programs leave some rule or tag unmatched
        if case.as_on_a_device:
            stack.enter_context(as_on_a_device())
        if case.has_company:
            stack.enter_context(ThreadPoolExecutor(1)).submit(int).result()
        return _compare(case.program, case.rules, case.budget, case.spill)


def _compare(program, rules, budget, spill):
    undoes = any("undo" in name for name in rules)
    if undoes and program.uses(*UNVERSIONED, "batch_norm eval"):
        # Autograd misses these writes and reads the new value. Undo gives the one that was saved.
        rules, undoes = [name for name in rules if "undo" not in name], False
    expected, refusal = observe(program, nullcontext())
    if must_fit := budget == "plain":
        with SavedBytes() as meter:
            observe(program, nullcontext())
        budget, rules, undoes = meter.peak, [], False
    # Under a peak that cannot be met, everything goes that can, regions included.
    peak, budget = ("1B", None) if budget == "peak" else (None, budget)
    # A minimum speaks for one forward pass. Later ones that share its graph may need more. So
    # may one that turns to its last resorts later than the pass that gave the minimum did.
    resorts = "one hot", "without gradients", *(n for n in INSTRUCTIONS if "function" in n)
    simple = len(program.blocks) == 1 and not program.uses("gradient now", "penalty")
    tries = 2 + 2 * program.uses(*resorts) if simple else 12
    # Giving up the copy of an overwritten input is such a resort, and the advised budget covers it.
    writes, advised = simple and program.uses(*WRITES), None
    for attempt in range(tries + writes):
        budget = max(budget, advised) if attempt == tries else budget
        to = "disk" if spill and budget is not None else None
        tape = Tape(
            *(RULES[name]() for name in rules),
            budget=budget,
            spill=to,
            peak=peak,
            model=peak and _NO_WEIGHTS,
        )
        found, error = observe(program, tape)
        if not isinstance(error, Advice):
            break
        assert error.minimum > budget and not must_fit
        budget, advised = error.minimum, advised or error.usable
    assert not isinstance(error, Advice), "the suggested budget was not enough"
    # Plain autograd makes a cycle of a save overwritten by its result. A tape does not, unless the
    # save is in another thread, or the object alone holds the data.
    leaks = program.uses("thread", "replace data") and program.uses(*RISKY)
    assert leaks or not tape.held_bytes, "the graphs are gone, and the tape still holds something"
    if refusal is not None and undoes:
        # Undo makes some writes legal. The answer is then that of cloning at each save.
        cloning = torch.autograd.graph.saved_tensors_hooks(_exact_copy, lambda x: x)
        assert_same(found, observe(program, cloning)[0])
        return "undone" if error is None else "refused"
    assert_same(found, expected)
    if error is not None and ("checksum" in error or "modified in place" in error):
        assert program.uses(*UNSEEN) or "inplace operation" in (refusal or ""), error
        return "caught"
    assert (error is None) == (refusal is None), f"{error} / {refusal}"
    assert len(found) == len(expected), f"{error} / {refusal}"
    if error is not None:
        assert ("inplace operation" in error) == ("inplace operation" in refusal), error
        return "refused"
    return "replayed" if tape.report().replayed_ops else "kept"


def _exact_copy(tensor):
    if tensor.untyped_storage().data_ptr() % 64:
        return tensor  # from NumPy and never written; an aligned copy may give other bits
    copy = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
    copy = copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.conj() if tensor.is_conj() else torch._neg_view(copy) if tensor.is_neg() else copy


def cases(count, seed=SEED):
    return (generate(random.Random(f"{seed} {index}")) for index in range(count))


def _simpler(case):
    program = case.program
    for at, block in enumerate(program.blocks):
        for index in range(len(block)):
            shorter = block[:index] + block[index + 1 :]
            blocks = (*program.blocks[:at], shorter, *program.blocks[at + 1 :])
            yield replace(case, program=replace(program, blocks=blocks))
    for change in ({"blocks": program.blocks[:1]}, {"order": "once"}, {"autocast": False}):
        yield replace(case, program=replace(program, **change))
    for name in case.rules:
        yield replace(case, rules=tuple(other for other in case.rules if other != name))
    for flag in ("spill", "as_on_a_device", "has_company"):
        yield replace(case, **{flag: False})


def _fails(case):
    try:
        check(case)
    except Exception:
        return True
    return False


def shrink(case):
    while simpler := next((c for c in _simpler(case) if c != case and _fails(c)), None):
        case = simpler
    return case


def test_programs_match_plain_pytorch():
    outcomes = Counter()
    for case in cases(COUNT):
        try:
            outcomes[check(case)] += 1
        except Exception as error:
            raise AssertionError(shrink(case)) from error
    print(dict(outcomes))
    assert outcomes["replayed"] > COUNT // 4
    assert outcomes["caught"] or DEVICE.type != "cpu"  # a device gets a copy of NumPy's memory


def test_programs_match_plain_pytorch_without_the_engine(without_engine):
    outcomes = Counter()
    for case in cases(COUNT // 2):
        try:
            outcomes[check(case)] += 1
        except Exception as error:
            raise AssertionError(shrink(case)) from error
    print(dict(outcomes))
    assert outcomes["kept"] > COUNT // 8 and outcomes["undone"] and not outcomes["replayed"]


@pytest.mark.parametrize(
    ("steps", "budget"),
    [
        ((("weigh", 0), ("checkpoint", 17), ("replace data", 34)), None),
        ((("read, quiet add_", 9), ("dropout", 35), ("input", 30), ("mul_", 42)), 0),
        ((("linear", 6), ("copy_", 39), ("replace data", 36), ("penalty", 56)), 300),
    ],
    ids=["checkpoint's input", "minimum too low", "cycle"],
)
def test_programs_that_are_seldom_generated(steps, budget):
    assert check(Case(Program((steps,)), (), budget)) in ("kept", "replayed", "refused")


def test_undo_does_not_excuse_an_operator_that_overwrites_its_own_save():
    steps = ("mul_", 24), ("mul_", 34), ("tag", 24), ("index_add_", 43)
    assert check(Case(Program((steps,)), ("undo tagged",), 600)) == "refused"


def test_undo_beside_an_unaligned_input():
    steps = ("function in place", 14), ("add_", 3), ("t_", 55), ("unaligned", 12)
    assert check(Case(Program((steps,)), ("undo",), 1000)) == "undone"


def _spoil_replays_of(monkeypatch, *names):
    run = torch.autograd._engine_run_backward

    def spoil(func, out):
        return out.mul_(1.01) if func.overloadpacket.__name__ in names else out

    def backward(*args, **kwargs):
        with InReplays(spoil):
            return run(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", backward)


def _wrong_operator(monkeypatch):
    _spoil_replays_of(monkeypatch, "add", "add_")


def _unseen_overwrite(monkeypatch):
    monkeypatch.setattr(regions, "_overwritten", lambda *call: [])


def _other_random_numbers(monkeypatch):
    _spoil_replays_of(monkeypatch, "rand_like", "randn_like", "rand", "randn")


def _wrong_region(monkeypatch):
    run = reruns.Rerun.run
    monkeypatch.setattr(reruns.Rerun, "run", lambda *args: [x * 1.01 for x in run(*args)])


@pytest.mark.parametrize("checked", [True, False], ids=["checksum", "no checksum"])
@pytest.mark.parametrize(
    "plant",
    [_wrong_operator, _unseen_overwrite, _other_random_numbers, _wrong_region],
)
def test_a_planted_replay_fault_is_caught(plant, checked, monkeypatch):
    if plant is _unseen_overwrite and DEVICE.type != "cpu":
        pytest.skip("no write through NumPy reaches a device")
    plant(monkeypatch)
    if not checked:
        monkeypatch.setattr(checksum.Checker, "check", lambda *args: None)
    with pytest.raises(AssertionError, match="checksum|modified" if checked else "item|modified"):
        for case in cases(2000, seed=0):
            check(case)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device gets a copy of NumPy's memory")
def test_without_the_checksum_an_unseen_write_would_be_a_wrong_gradient(monkeypatch):
    case = Case(Program(((("one hot", 4), ("weigh", 0)),), "refill"), ("recompute",), None)
    assert check(case) == "caught"
    monkeypatch.setattr(checksum.Checker, "check", lambda *args: None)
    assert _fails(case)

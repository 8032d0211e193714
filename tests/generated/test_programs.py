"""Random programs under random tapes give what plain PyTorch gives.

RETAPE_PROGRAMS=20000 runs more of them, and RETAPE_SEED=7 runs other ones.
"""

import os
import warnings
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import retape
from retape import Keep, Offload, Recompute, Rule, Tape, Undo
from retape.saved.runtime import ambient, calls, checksum, regions, reruns, roots
from tests.generated.programs import INSTRUCTIONS, ORDERS, REGISTERS, RISKY, Machine, Program
from tests.saved.oracle import SavedBytes, as_bytes, assert_identical
from tests.support import DEVICE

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
NAMES = [*INSTRUCTIONS, *["tag", "mul", "sin", "add", "weigh"] * 4]
_registers = st.sampled_from(range(REGISTERS**3))
_SAFE = [name for name in NAMES if name not in RISKY]
_BUFFERS = [*RISKY[:-1], "clone", "cat", "index_copy", "slice_scatter", *["tag", "mul", "add"] * 5]


def _blocks(names):
    block = st.lists(st.tuples(st.sampled_from(names), _registers), min_size=4, max_size=25)
    return st.lists(block.map(tuple), min_size=1, max_size=2).map(tuple)


programs = st.builds(
    Program,
    _blocks(_SAFE) | _blocks(NAMES) | _blocks(_BUFFERS),
    st.sampled_from(ORDERS),
    st.booleans(),
    st.booleans(),
)
rule_lists = st.lists(st.sampled_from([*RULES, "recompute"]), max_size=3, unique=True)
budgets = st.sampled_from([0, None, 300, None, 600, "plain", 1000, "peak"])


def observe(program, context):
    """Return the trace, and the message of the error that ended it, if any."""
    machine = Machine(program, DEVICE)
    try:
        machine.run(context)
    except retape.BudgetError as error:
        return machine.trace, error.minimum
    except RuntimeError as error:
        # The engine's queue keeps the nodes of a failed pass until it next runs.
        torch.zeros((), requires_grad=True, device=DEVICE).sin().backward()
        return machine.trace, str(error)
    return machine.trace, None


def assert_same(found, expected):
    for index, (a, b) in enumerate(zip(found, expected, strict=False)):
        if a is None or b is None or not torch.equal(as_bytes(a), as_bytes(b)):
            assert_identical([a], [b], msg=f"item {index}")


def check(program, rules, budget, spill=False):
    """Compare one program under a tape with plain PyTorch, and say how that went."""
    undoes = any("undo" in name for name in rules)
    if undoes and program.uses("write data", "batch_norm eval"):
        # Autograd misses these writes and reads the new value. Undo gives the one that was saved.
        rules, undoes = [name for name in rules if "undo" not in name], False
    expected, refusal = observe(program, nullcontext())
    if must_fit := budget == "plain":
        with SavedBytes() as meter:
            observe(program, nullcontext())
        budget, rules, undoes = meter.peak, [], False
    # Under a peak that cannot be met, everything goes that can, regions included.
    peak, budget = ("1B", None) if budget == "peak" else (None, budget)
    # A minimum speaks for one forward pass. Later ones that share its graph may need more.
    simple = len(program.blocks) == 1 and not program.uses("gradient now")
    for _ in range(2 if simple else 12):
        to = "disk" if spill and budget is not None else None
        tape = Tape(
            *(RULES[name]() for name in rules),
            budget=budget,
            spill=to,
            peak=peak,
            model=peak and _NO_WEIGHTS,
        )
        found, error = observe(program, tape)
        if not isinstance(error, int):
            break
        assert error > budget and not must_fit
        budget = error
    assert not isinstance(error, int), "the suggested minimum was not enough"
    assert tape.held_bytes == 0, "the graphs are gone, and the tape still holds something"
    if refusal is not None and undoes:
        # Undo makes some writes legal. The answer is then that of cloning at each save.
        cloning = torch.autograd.graph.saved_tensors_hooks(_exact_copy, lambda x: x)
        assert_same(found, observe(program, cloning)[0])
        return "undone" if error is None else "refused"
    assert_same(found, expected)
    assert (error is None) == (refusal is None), f"{error} / {refusal}"
    assert len(found) == len(expected), f"{error} / {refusal}"
    if error is not None:
        assert ("inplace operation" in error) == ("inplace operation" in refusal), error
        return "refused"
    return "replayed" if tape.report().replayed_ops else "kept"


def _exact_copy(tensor):
    copy = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
    copy = copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.conj() if tensor.is_conj() else torch._neg_view(copy) if tensor.is_neg() else copy


def run_programs(count, phases):
    outcomes = Counter()

    @seed(SEED)
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs, rule_lists, budgets, st.sampled_from([False] * 7 + [True]))
    def run(program, rules, budget, spill):
        if all(name in _BUFFERS for name, _ in program.blocks[0]):
            rules = ["undo" if program.autocast else "undo tagged", *rules]
        if budget is None and "recompute" not in rules:
            rules = [*rules, "recompute"]
        outcomes[check(program, rules, budget, spill)] += 1

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # most programs leave some rule or tag unmatched
        run()
    return outcomes


def test_programs_match_plain_pytorch():
    outcomes = run_programs(COUNT, [Phase.generate, Phase.shrink])
    print(dict(outcomes))
    assert outcomes["replayed"] > COUNT // 4


def _wrong_operator(monkeypatch):
    run = calls.Call.run

    def off_by_a_little(call, read):
        outputs = run(call, read)
        return [outputs[0] * 1.01] if call.op.name in ("aten.add", "aten.add_") else outputs

    monkeypatch.setattr(calls.Call, "run", off_by_a_little)


def _unpreserved_input(monkeypatch):
    monkeypatch.setattr(roots.Roots, "preserve", lambda self, root: None)


def _unseen_overwrite(monkeypatch):
    monkeypatch.setattr(regions.Regions, "_find_writes", lambda self, region: [])


def _other_random_numbers(monkeypatch):
    monkeypatch.setattr(ambient, "rewound", lambda states: torch.random.fork_rng([]))


def _wrong_region(monkeypatch):
    run = reruns.Rerun.run
    monkeypatch.setattr(reruns.Rerun, "run", lambda *args: [x * 1.01 for x in run(*args)])


@pytest.mark.parametrize("checked", [True, False], ids=["checksum", "no checksum"])
@pytest.mark.parametrize(
    "plant",
    [_wrong_operator, _unpreserved_input, _unseen_overwrite, _other_random_numbers, _wrong_region],
)
def test_a_planted_replay_fault_is_caught(plant, checked, monkeypatch):
    plant(monkeypatch)
    if not checked:
        monkeypatch.setattr(checksum.Checker, "check", lambda *args: None)
    with pytest.raises(AssertionError, match="checksum|modified" if checked else "item|modified"):
        run_programs(600, [Phase.generate])

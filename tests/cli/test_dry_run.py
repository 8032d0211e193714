"""Dry runs, against the real steps that they stand for."""

import json
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import retape
from retape.cli import dry, main, measure, search
from retape.cli.workloads import Job, Place, Shape, open_source
from retape.saved.process import resident

CPU, MIB, GIB = torch.device("cpu"), 2**20, 2**30
SIZES = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
WIDE = SIZES | {"intermediate_size": 512, "vocab_size": 2048}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**WIDE),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=2048, **SIZES),
    "experts": lambda: transformers.SwitchTransformersConfig(
        d_model=64,
        d_ff=256,
        num_layers=2,
        num_decoder_layers=2,
        num_heads=2,
        num_sparse_encoder_layers=2,
        num_sparse_decoder_layers=2,
        num_experts=4,
        vocab_size=256,
        decoder_start_token_id=0,
    ),
    "vit": lambda: transformers.ViTConfig(intermediate_size=512, **SIZES),
}


def folder_of(config, tmp_path):
    config.save_pretrained(tmp_path)
    return str(tmp_path)


def profile(capsys, *args):
    code = main(["profile", *args, "--steps", "1", "--json", "--traceback"])
    assert code == 0
    return json.loads(capsys.readouterr().out)


def totals(data):
    return [run["total_bytes"] for run in (data["runs"][0], data["checkpointing"], *data["peaks"])]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", ["--seq-len", "256"]),
        ("llama", ["--seq-len", "256", "--lora", "--dtype", "bfloat16"]),
        ("gpt2", ["--seq-len", "256", "--optimizer", "adamw-foreach"]),
        ("experts", ["--seq-len", "128"]),
        ("vit", ["--batch-size", "2"]),
    ],
)
def test_its_peaks_are_within_five_percent_of_the_measured(
    capsys, tmp_path, monkeypatch, name, options
):
    monkeypatch.setattr("retape.cli.sizing._find_reach", lambda *_: None)  # which takes long
    args = folder_of(CONFIGS[name](), tmp_path), *options, "--device", "cpu", "--peak", "10MiB"
    real, sized = profile(capsys, *args), profile(capsys, *args, "--dry-run")
    assert sized["dry_run"] and sized["fixed_bytes"] == real["fixed_bytes"]
    assert totals(sized) == pytest.approx(totals(real), rel=0.05)
    run = sized["peaks"][0]
    assert run["seconds"] is run["relative_time"] is run["identical"] is None
    assert 1 <= run["estimated_time"][0] <= run["estimated_time"][1]


def test_the_largest_batch_fits_for_real_and_the_next_does_not(capsys, tmp_path):
    folder = folder_of(CONFIGS["llama"](), tmp_path)
    args = folder, "--seq-len", "128", "--device", "cpu", "--peak", "60MiB", "--dry-run"
    largest = profile(capsys, *args)["largest"]
    plain, checkpointing, tape = (found["batch_size"] for found in largest.values())
    assert 0 < plain < checkpointing < tape
    source = open_source(Job(folder), Place(CPU))

    def real_total(batch_size, tape=None):
        workload = source.workload(Shape(batch_size, 128))
        workload.step(tape and tape(workload.model))
        around = tape and tape(workload.model)
        rise = measure.step_peak(workload, lambda: workload.step(around))
        return sum(measure.fixed_bytes(workload).values()) + rise

    assert real_total(plain) <= 60 * MIB < real_total(plain + 1)
    assert real_total(tape, lambda model: retape.Tape(peak="60MiB", model=model)) <= 60 * MIB


def test_a_model_far_larger_than_the_machine_takes_no_memory(capsys, tmp_path):
    sizes = {"hidden_size": 2**16, "intermediate_size": 2**18, "num_hidden_layers": 2}
    folder = folder_of(transformers.LlamaConfig(num_attention_heads=512, **sizes), tmp_path)
    before = resident()
    data = profile(capsys, folder, "--dry-run", "--dtype", "bfloat16", "--peak", "200GiB")
    count = 2 * (4 * 2**32 + 3 * 2**34 + 2 * 2**16) + 2 * 32000 * 2**16 + 2**16
    assert data["fixed_bytes"]["weights"] == pytest.approx(2 * count, abs=4096)
    assert (
        data["peaks"][0]["total_bytes"]
        <= data["limit"]
        == 180 * GIB
        < data["peaks"][0]["moved_bytes"]
    )
    assert resident() - before < 256 * MIB
    assert main(["profile", folder]) == 2 and "--dry-run" in capsys.readouterr().err


def test_four_bit_weights_and_state(capsys, tmp_path):
    pytest.importorskip("bitsandbytes")
    args = folder_of(CONFIGS["llama"](), tmp_path), "--seq-len", "64", "--lora", "--device", "cpu"
    narrow = *args, "--4bit", "--optimizer", "adamw-8bit", "--budget", "1GB"
    sized, real = profile(capsys, *narrow, "--dry-run"), profile(capsys, *narrow)
    assert sized["fixed_bytes"] == real["fixed_bytes"] and real["runs"][1]["identical"]
    wide = profile(capsys, *args, "--budget", "1GB", "--dry-run")
    linear = 3 * (4 * 128 * 128 + 3 * 128 * 512)
    assert wide["fixed_bytes"]["weights"] - sized["fixed_bytes"]["weights"] == linear * 3.5


def test_arithmetic_is_counted_as_torch_counts_it(tmp_path):
    job = Job(folder_of(CONFIGS["gpt2"](), tmp_path), Shape(1, 64))
    with FlopCounterMode(display=False) as counter:
        open_source(job, Place(CPU)).workload(job.shape).step()
    with dry.dry_run(as_card=False) as meter:
        workload = open_source(job, Place(CPU, is_dry=True)).workload(job.shape)
        assert meter.measure(workload, workload.step).flops == counter.get_total_flops()


def test_grouped_attention_is_counted():
    with dry.dry_run(as_card=True) as meter:
        model = torch.nn.Linear(1, 1)
        query = torch.empty(1, 8, 256, 64, requires_grad=True)
        key = torch.empty(1, 2, 256, 64)

        def step():
            attend = torch.nn.functional.scaled_dot_product_attention
            attend(query, key, key, enable_gqa=True).sum().backward()

        found = meter.measure(measure.Workload("", "", model, step, CPU), step)
    assert found.flops == (2 + 5) * 2 * 8 * 256 * 256 * 64  # products in forward and backward


def test_a_card_saves_no_attention_scores(capsys, tmp_path):
    args = folder_of(CONFIGS["gpt2"](), tmp_path), "--seq-len", "1024", "--budget", "1GB"
    on_card = profile(capsys, *args, "--dry-run")["saved"]["saved_bytes"]
    on_cpu = profile(capsys, *args, "--dry-run", "--device", "cpu")["saved"]["saved_bytes"]
    assert on_cpu - on_card >= 3 * 3 * 2 * 1024**2 * 4  # scores, mask and product, in 3 layers


FACTORIES = """
import torch

def make():
    model = torch.nn.Linear(4096, 8)
    model.head = torch.nn.Linear(8, 4096)
    return model, torch.ones(256, 4096), lambda hidden: model.head(hidden).sum()

KEPT = torch.nn.Linear(256, 256)
BEFORE = KEPT.weight.clone()

def same():
    return KEPT, torch.ones(4, 256)
"""


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "dry_models.py").write_text(FACTORIES)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("dry_models", None)


def test_a_card_holds_the_batch_and_what_the_loss_uses(capsys, factories):
    args = "dry_models:make", "--budget", "1GB"
    real, card = profile(capsys, *args), profile(capsys, *args, "--dry-run")
    assert card["fixed_bytes"] == real["fixed_bytes"]
    more = card["runs"][0]["total_bytes"] - real["runs"][0]["total_bytes"]
    assert more == pytest.approx(4 * MIB, rel=0.05)


def test_a_model_that_a_factory_keeps_is_not_run_dry(capsys, factories):
    assert profile(capsys, "dry_models:same", "--peak", "1GB")["largest"] is None
    models = sys.modules["dry_models"]
    assert torch.equal(models.KEPT.weight, models.BEFORE)


def test_a_tape_checks_its_replays_again_after_a_dry_run_has_failed():
    with pytest.raises(KeyError), dry.dry_run(as_card=True):
        raise KeyError
    x = torch.randn(2**14, requires_grad=True)
    with retape.Tape(retape.Rule(retape.Recompute())):
        loss = (x + 1).sin().sin().sum()
    x.data += 1
    with pytest.raises(retape.RetapeError):
        loss.backward()


def test_it_needs_the_size_of_the_card(capsys):
    assert main(["profile", "--dry-run"]) == 2
    assert "size of the card" in capsys.readouterr().err


def test_without_an_engine_it_says_so(capsys, without_engine):
    assert main(["profile", "--dry-run", "--peak", "1GB"]) == 2
    assert "needs the C++ engine" in capsys.readouterr().err


@settings(derandomize=True, deadline=None)
@given(
    fixed=st.integers(0, 10**6),
    floor=st.integers(0, 10**6),
    slope=st.integers(10, 10**4),
    curve=st.integers(0, 10),
    first=st.integers(1, 64),
    room=st.integers(0, 10**7),
)
def test_the_search_finds_a_size_near_the_largest(fixed, floor, slope, curve, first, room):
    def peak_at(size):
        return fixed + max(floor, slope * size + curve * size**2)

    limit = fixed + room
    found = search.largest(peak_at, {0: fixed, first: peak_at(first)}, limit)
    assert found == 0 or peak_at(found) <= limit
    assert peak_at(int(1.05 * found) + 1) > limit

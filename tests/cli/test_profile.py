import copy
import gc
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import retape
from retape.cli import checkpointing, huggingface, main, measure, workloads
from retape.cli.measure import Workload
from retape.cli.workloads import Job, Place, Shape
from retape.saved import process
from tests.support import DEVICE

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = ["--batch-size", "1", "--seq-len", "32", "--steps", "1"]
FACTORIES = """
import torch
from torch import nn

def mlp(batch_size=512):
    layers = [m for _ in range(6) for m in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(batch_size, 64)

def with_loss():
    return *mlp(), lambda out: out.sum()

def bare():
    return nn.Linear(2, 2)

def frozen():
    return nn.Linear(2, 2).requires_grad_(False), torch.ones(2)

def broken():
    return nn.Linear(2, 2), torch.ones(3)

def with_target():
    return nn.Linear(2, 2), torch.ones(2), torch.ones(2)

def unreduced():
    return nn.Linear(2, 2), torch.ones(2), lambda out: out

def number():
    return nn.Linear(2, 2), torch.ones(2), lambda out: out.sum().item()

def input_only():
    return frozen()[0], torch.ones(2, requires_grad=True)

class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return -(self.weight * x).sum()

def negative_zero():
    return Scale(), torch.zeros(4)

def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout()), torch.randn(4, 4)

class Stateful(Scale):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.ones(4))
        self.register_buffer("expanded", torch.ones(1).expand(4))
        self.register_buffer("table", torch.ones(2**20))

    def forward(self, x):
        print("forward")
        self.average = self.average + 1
        return super().forward(x * self.average * self.expanded)

def deep():
    def block():
        return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Tanh(), nn.Linear(128, 32))
    return nn.Sequential(*(block() for _ in range(8))), torch.randn(512, 32)

def heavy():
    return nn.Sequential(nn.Linear(512, 512), nn.Tanh()), torch.randn(2, 512)

def wide():
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))), torch.randn(8, 256)

def convolution():
    return nn.Sequential(nn.Conv1d(2, 2, 1)), torch.randn(1, 2, 4)

def escapes():
    model = nn.Sequential()
    model.add_module("\\x1b[2J", nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    return model, torch.randn(4, 4)

class Consumes(nn.Sequential):
    def forward(self, x):
        return super().forward(x * self.queue.pop())

def runs_once():
    def refill(model, _):
        for block in model:
            block.queue = [2.0]

    model = nn.Sequential(*(Consumes(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    model.register_forward_pre_hook(refill)
    return model, torch.randn(4, 4)

def stateful():
    return Stateful(), torch.ones(4)
"""


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(FACTORIES)
    (tmp_path / "my_script.py").write_text("raise SystemExit(0)")
    (tmp_path / "json.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_models", None)


def profile(capsys, *args):
    code = main(["profile", "--device", str(DEVICE), *args])
    return code, *capsys.readouterr()


def measured(capsys, *args):
    code, out, err = profile(capsys, *args, "--steps", "1", "--json")
    assert code == 0, err
    return json.loads(out)


def load(folder, batch_size, seq_len, device, **options):
    job = Job(folder, Shape(batch_size, seq_len), **options)
    return workloads.open_source(job, Place(device)).workload(job.shape)


def test_the_answer_comes_first_and_fits_on_a_screen(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("llama", "LlamaForCausalLM", FAMILIES["LlamaForCausalLM"])
    code, out, _ = profile(capsys, "llama", *SMALL, "--peak", "200MiB")
    assert code == 0
    assert out.startswith("It fits in 200.0 MiB without a tape.")
    assert len(out.splitlines()) <= 26 and max(map(len, out.splitlines())) <= 80
    for part in ("bit-identical", "largest batch", "longest", 'TapeCallback(peak="200MiB")'):
        assert part in out
    assert "layers.*" not in out


def test_detail_adds_budgets_and_the_report(capsys, factories):
    code, out, _ = profile(capsys, "my_models:deep", "--steps", "1", "--detail")
    assert code == 0 and out.count("tape, budget") >= 3 and "saves" in out
    assert 'Tape(peak="auto"' in out and "needs --steps 5" in " ".join(out.split())


def test_a_peak_counts_weights_and_gradients(capsys, factories, tmp_path):
    data = measured(capsys, "my_models:deep", "--peak", "3MiB", "--html", "page.html")
    weights = 8 * (2 * 32 * 128 + 128 + 32) * 4
    assert data["fixed_bytes"]["weights"] == data["fixed_bytes"]["gradients"] == weights
    assert data["fixed_bytes"]["optimizer state"] == 2 * weights + 32 * 4  # and a step count each
    (plain,), (run,) = data["runs"], data["peaks"]
    assert run["total_bytes"] == run["peak_bytes"] + sum(data["fixed_bytes"].values())
    assert run["total_bytes"] <= run["limit"] == 3 * 2**20 < plain["total_bytes"]
    assert run["identical"] and data["checkpointing"]["identical"]
    assert data["checkpointing"]["peak_bytes"] < plain["peak_bytes"] / 2
    assert data["answer"]["lines"][0].startswith("It fits in 3.0 MiB with a tape.")
    page = (tmp_path / "page.html").read_text()
    assert "limit 3.0 MiB" in page and page.count("<svg") == 3
    assert all(f">{phase}</text>" in page for phase in ("forward", "backward", "optimizer"))


def test_peaks_that_are_too_low_and_not_needed(capsys, factories):
    data = measured(capsys, "my_models:deep", "--peak", "1KiB", "--peak", "auto")
    assert "does not fit" in data["answer"]["lines"][0] and data["answer"]["setting"] is None
    assert all(run["identical"] for run in data["peaks"])
    assert "cannot be met" in data["peaks"][0]["warnings"][0]


def test_a_peak_below_the_weights_and_state_is_met_by_moving(capsys, factories):
    data = measured(capsys, "my_models:wide", "--peak", "6MiB")
    (run,) = data["peaks"]
    assert run["total_bytes"] <= 6 * 2**20 < sum(data["fixed_bytes"].values())
    assert run["identical"] and run["moved_bytes"]


def test_moved_tensors_come_back_before_a_baseline_is_timed(capsys, factories, monkeypatch):
    step, far = Workload.step, []

    def noting_step(workload, context=None):
        if context is None:
            far.append(measure.far_bytes(workload))
        step(workload, context)

    monkeypatch.setattr(Workload, "step", noting_step)
    assert profile(capsys, "my_models:wide", "--peak", "6MiB", "--steps", "3")[0] == 0
    assert far[-3:] == [0, 0, 0]


@pytest.mark.parametrize(
    ("optimizer", "states"), [("none", 0), ("sgd", 0), ("adamw-foreach", 2), ("adafactor", 0)]
)
def test_each_optimizer_runs_and_leaves_the_weights(device, factories, optimizer, states):
    gc.collect()
    workload = load("my_models:heavy", None, None, device, optimizer=optimizer)
    weight = workload.model[0].weight
    before = weight.clone()
    workload.step()
    assert torch.equal(weight, before)
    assert measure.fixed_bytes(workload)["optimizer state"] // weight.nbytes == states


def test_a_model_that_cannot_be_checkpointed_is_still_profiled(capsys, factories):
    data = measured(capsys, "my_models:runs_once", "--budget", "1MB")
    assert "IndexError" in data["checkpointing"]["error"]
    assert data["runs"][1]["identical"]


@pytest.mark.parametrize("how", ["with", "without"])
def test_it_says_whether_there_is_an_engine(capsys, factories, how, request):
    if how == "without":
        request.getfixturevalue("without_engine")
    _, out, _ = profile(capsys, "my_models:heavy", "--steps", "1", "--budget", "1MB")
    assert ("without the C++ engine" in out) == (how == "without")


def test_escape_sequences_do_not_reach_the_terminal(capsys, factories):
    _, out, _ = profile(capsys, "my_models:escapes", "--steps", "1", "--detail")
    assert "\x1b" not in out and r"\x1b[2J" in out


def test_lora_and_dtype(capsys, factories):
    args = "--lora", "2", "--dtype", "bfloat16", "--budget", "50%"
    data = measured(capsys, "my_models:deep", *args)
    adapters = 8 * 2 * 2 * (32 + 128) * 4  # peft keeps them in float32
    assert data["fixed_bytes"]["gradients"] == adapters
    assert data["fixed_bytes"]["weights"] == 8 * (2 * 32 * 128 + 128 + 32) * 2 + adapters
    assert data["runs"][1]["identical"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_json_keeps_what_each_version_had(capsys, factories, version):
    old = json.loads((FIXTURES / f"profile-{version}.json").read_text())
    new = measured(capsys, "my_models:mlp", "--budget", "30%", "--budget", "10", "--peak", "1MiB")
    assert old["version"] == version

    def check(old, new, where):
        assert type(old) is type(new), where
        if where.endswith((".saved", ".report")) and old is not None:
            assert retape.Report.from_dict(old).saved_bytes > 0
        elif isinstance(old, dict):
            for key in old:
                check(old[key], new[key], f"{where}.{key}")
        elif where.endswith((".runs", ".peaks")):
            for pair in zip(old, new, strict=True):
                check(*pair, f"{where}[]")

    check(old | {"answer": None}, new | {"answer": None}, "profile")
    for data in (old, new) if version > 1 else ():
        fixed, run = sum(data["fixed_bytes"].values()), data["peaks"][0]
        assert run["total_bytes"] == fixed + run["peak_bytes"]
    assert old.get("answer", {}).keys() <= new["answer"].keys()


@pytest.mark.parametrize("kind", ["html", "json"])
def test_a_failed_write_leaves_the_old_file(capsys, factories, tmp_path, monkeypatch, kind):
    def fill_the_disk(path, text, **_):
        path.write_bytes(text[:10].encode())
        raise OSError(28, "No space left on device")

    (folder := tmp_path / "out").mkdir()
    (file := folder / f"old.{kind}").write_text("old")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    code, _, err = profile(capsys, "my_models:heavy", "--budget", "1MB", f"--{kind}", str(file))
    assert code == 1 and "No space left" in err
    assert list(folder.iterdir()) == [file] and file.read_text() == "old"


@pytest.mark.parametrize("factory", ["mlp", "with_loss"])
def test_json_and_html_from_a_factory(capsys, factories, tmp_path, factory):
    args = "--budget", "30%", "--budget", "0.9 mb", "--steps", "1", "--html", "page.html", "--json"
    code, out, _ = profile(capsys, f"my_models:{factory}", *args)
    data = json.loads(out)
    plain, share, size = data["runs"]
    assert code == 0
    assert data["version"] == 3
    assert share["budget"] == int(0.3 * data["saved"]["saved_bytes"])
    assert size["budget"] == 900_000
    assert share["identical"] and size["identical"]
    assert share["peak_bytes"] < size["peak_bytes"] < plain["peak_bytes"]
    assert retape.Report.from_dict(share["report"]).replayed_ops > 0
    assert "<svg" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--budget", "-1GB"], "negative"),
        (["--budget", "1,500MB"], "ambiguous"),
        (["--budget", "0.5"], "fraction"),
        (["--budget", "150%"], "share"),
        (["--budget", "lots"], "not a size"),
        ([*SMALL, "--budget", "10"], "cannot be met"),
        (["--peak", "-1GB"], "negative"),
        (["--peak", "150%"], "share"),
        (["--peak", "lots"], "not a size"),
        (["my_models:convolution", "--lora"], "no linear layer"),
        (["--device", "abacus"], "not usable"),
        (["--json", "missing/out.json"], "folder that exists"),
        (["--html", "my_models.py"], ".html file"),
        (["./no/such/model"], "Cannot load the model"),
        (["no_such_module:make"], "No module named"),
        (["my_models:missing"], "no attribute"),
        (["my_models:bare"], "must return"),
        (["my_models:frozen"], "frozen"),
        (["my_models:mlp", "--seq-len", "4"], "seq_len"),
        (["my_models:with_target"], "third item"),
        (["my_models:unreduced"], "shape (2,)"),
        (["my_models:number"], "returned float"),
        (["my_models:input_only"], "No parameter"),
        (["my_script:make"], "__main__"),
        (["elsewhere/my_models.py:mlp"], "no such file"),
        (["json.py:make"], "Rename"),
        (["--html", "-"], ".html file"),
        (["--json", "config.json"], "over the config"),
        (["--steps", "0"], "positive"),
        (["--optimizer", "adam"], "invalid choice"),
        (["--no-such-option"], "unrecognized"),
        (["--4bit"], "needs --lora"),
    ],
)
def test_bad_input_gets_one_short_message(capsys, factories, args, message):
    code, out, err = profile(capsys, *args)
    assert (code, out) == (2, "")
    assert message in err
    assert err.count("\n") == 1


@pytest.mark.parametrize("factory", ["negative_zero", "lazy", "stateful"])
def test_odd_models_repeat_their_gradients(capsys, factories, factory):
    code, out, err = profile(capsys, f"my_models:{factory}", "--budget", "1MB", "--json")
    assert code == 0, err
    runs = json.loads(out)["runs"]
    assert [run["identical"] for run in runs] == [True, True]
    assert runs[0]["peak_bytes"] < 2**20  # buffers are no part of it


def test_a_factory_by_the_path_of_its_file(capsys, factories, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    code, _, err = profile(capsys, f"{tmp_path}/my_models.py:mlp", "--steps", "1")
    assert code == 0, err


def test_an_error_in_the_model_has_a_traceback_only_on_request(capsys, factories):
    code, _, err = profile(capsys, "my_models:broken")
    assert code == 1
    assert "shapes cannot be multiplied" in err
    with pytest.raises(RuntimeError, match="shapes"):
        profile(capsys, "my_models:broken", "--traceback")


WIDE = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
WORDS = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SEQ2SEQ = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("attention_heads", 2), ("ffn_dim", 64))
}
FAMILIES = {
    "LlamaForCausalLM": WIDE | WORDS | {"num_key_value_heads": 1},
    "GPT2LMHeadModel": WORDS | {"n_embd": 32, "n_layer": 3, "n_head": 2},
    "BertModel": WIDE | WORDS,
    "BertForMaskedLM": WIDE | WORDS,
    "BartForSequenceClassification": SEQ2SEQ | WORDS,
    "T5ForConditionalGeneration": WORDS
    | {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "decoder_start_token_id": 0},
    "ViTForImageClassification": WIDE | {"image_size": 32, "patch_size": 8},
    "ResNetForImageClassification": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [2, 2]},
    "WhisperForConditionalGeneration": SEQ2SEQ | WORDS | {"max_source_positions": 20},
    "Wav2Vec2ForCTC": WIDE | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 16},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_model_families_from_a_folder(capsys, tmp_path, family):
    kind = getattr(transformers, family)
    kind(kind.config_class(**FAMILIES[family])).save_pretrained(tmp_path)
    code, out, err = profile(capsys, str(tmp_path), *SMALL, "--budget", "25%", "--json")
    assert code == 0, err
    run = json.loads(out)["runs"][1]
    assert run["identical"]
    assert run["report"]["replayed_ops"] > 0
    assert run["report"]["held_bytes"] <= run["budget"]


SIGHT = WIDE | {"image_size": 16, "patch_size": 8}
SOUND = WIDE | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 16}
SHORT = WIDE | WORDS | {"max_position_embeddings": 18}
DECODER = SHORT | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
BACKBONE = FAMILIES["ResNetForImageClassification"] | {"model_type": "resnet"}
HEADS = {
    "RobertaForQuestionAnswering": SHORT,
    "MPNetModel": SHORT,
    "BertForTokenClassification": SHORT,
    "BertForMultipleChoice": SHORT,
    "ViTForMaskedImageModeling": SIGHT | {"encoder_stride": 8},
    "ViTMAEModel": SIGHT,
    "VideoMAEForVideoClassification": SIGHT | {"num_frames": 4},
    "DetrForObjectDetection": SEQ2SEQ | {"backbone_config": BACKBONE | {"image_size": 32}},
    "ASTForAudioClassification": WIDE | {"max_length": 32, "num_mel_bins": 16},
    "Speech2TextForConditionalGeneration": SEQ2SEQ | WORDS | {"conv_channels": 8},
    "Wav2Vec2BertModel": WIDE,
    "CLIPModel": {"text_config": SHORT, "vision_config": SIGHT},
    "BlipForConditionalGeneration": {"text_config": SHORT, "vision_config": SIGHT},
    "VisionEncoderDecoderModel": {"encoder": SIGHT | {"model_type": "vit"}, "decoder": DECODER},
    "SpeechEncoderDecoderModel": {
        "encoder": SOUND | {"model_type": "wav2vec2"},
        "decoder": DECODER,
    },
    "EncoderDecoderModel": {
        "encoder": WIDE | {"model_type": "bert", "vocab_size": 999, "max_position_embeddings": 24},
        "decoder": DECODER,
    },
}


def save(folder, family, settings):
    kind = getattr(transformers, family)
    kind(kind.config_class(**copy.deepcopy(settings))).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", HEADS)
def test_other_heads_take_the_default_batch(tmp_path, device, family):
    workload = load(save(tmp_path, family, HEADS[family]), None, None, device)
    workload.step()
    assert any(gradient.any() for gradient in workload.gradients())


def test_the_checkpointing_row_takes_what_the_models_own_takes(tmp_path, device):
    folder = save(tmp_path, "LlamaForCausalLM", FAMILIES["LlamaForCausalLM"])
    workload = load(folder, 2, 64, device)
    workload.step()
    blocks = checkpointing.blocks_of(workload.model)
    found = measure.peak_bytes(lambda: workload.step(checkpointing.applied(blocks)), device)
    assert not any("forward" in vars(block) for block in blocks)
    workload.model.gradient_checkpointing_enable({"use_reentrant": False})
    assert found == pytest.approx(measure.peak_bytes(workload.step, device), rel=0.01)


def test_a_resnet_is_checkpointed_by_block_and_not_by_stage():
    config = transformers.ResNetConfig(**FAMILIES["ResNetForImageClassification"])
    blocks = checkpointing.blocks_of(transformers.ResNetModel(config))
    assert [type(block).__name__ for block in blocks] == ["ResNetBottleNeckLayer"] * 4


def test_lora_and_dtype_on_a_hugging_face_model(tmp_path, device):
    folder = save(tmp_path, "GPT2LMHeadModel", FAMILIES["GPT2LMHeadModel"])
    workload = load(folder, 1, 8, device, dtype="bfloat16", lora=2)
    workload.step()
    for name, weight in workload.model.named_parameters():
        assert weight.grad.any() if "lora" in name else weight.dtype == torch.bfloat16
        assert weight.requires_grad == ("lora" in name)


def test_a_timm_checkpoint_gets_its_own_image_size():
    config = transformers.PretrainedConfig(pretrained_cfg={"input_size": [1, 384, 384]})
    assert huggingface._image_shape(config) == (1, 384, 384)


@pytest.mark.parametrize(
    ("family", "settings", "args", "message"),
    [
        ("RobertaModel", SHORT, ["--seq-len", "18"], "at most 17 tokens"),
        ("VideoMAEForPreTraining", SIGHT | {"num_frames": 2}, [], "batch of your own"),
    ],
)
def test_a_batch_that_cannot_be_made_up(capsys, tmp_path, family, settings, args, message):
    code, _, err = profile(capsys, save(tmp_path, family, settings), *args)
    assert code == 2
    assert message in err


def test_a_model_with_code_of_its_own_is_refused(capsys, tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    code, out, err = profile(capsys, str(tmp_path))
    assert (code, out) == (2, "")
    assert "code of its own" in err


def test_the_meter_measures_a_known_peak(device):
    def step():
        for _ in range(3):
            first = torch.empty(2**20, dtype=torch.uint8, device=device)
            second = torch.empty(2**21, dtype=torch.uint8, device=device)
            del first, second

    assert measure.peak_bytes(step, device) == 3 * 2**20


def test_earlier_garbage_does_not_lower_a_peak(device):
    cycle = []

    def step():
        gc.collect()
        torch.empty(2**21, dtype=torch.uint8, device=device)

    def litter():
        cycle.extend([cycle, torch.empty(2**20, dtype=torch.uint8, device=device)])

    measure.peak_bytes(litter, device)
    gc.collect()  # so that only a full pass finds the cycle
    cycle = None
    assert measure.peak_bytes(step, device) == 2**21


def test_the_comparison_sees_one_flipped_bit(device):
    workload = load(None, 1, 8, device)
    workload.step()
    expected = [gradient.clone() for gradient in workload.gradients()]
    workload.step()
    assert workload.has_gradients(expected)
    expected[-1][0] ^= 1
    assert not workload.has_gradients(expected)


def test_a_config_with_a_byte_order_mark_or_escapes_gets_a_plain_message(capsys, tmp_path):
    for text, words in (
        ('\ufeff{"model_type":"bert"}', "BOM"),
        ('{"model_type":"\\u001b[2J"}', "[2J"),
    ):
        (tmp_path / "config.json").write_text(text, encoding="utf-8")
        code, _, err = profile(capsys, str(tmp_path))
        assert code == 2 and words in err and "\x1b" not in err


@pytest.mark.parametrize(
    ("file", "text"),
    [("model.safetensors", "cut short"), ("config.json", '{"model_type":"bert","vocab_size":"x"}')],
)
def test_a_damaged_folder_is_bad_input(capsys, tmp_path, file, text):
    folder = save(tmp_path, "BertModel", SHORT)
    (tmp_path / file).write_text(text)
    code, _, err = profile(capsys, folder)
    assert code == 2
    assert "Cannot load the model" in err


def test_a_batch_that_fits_only_with_a_tape_gets_an_answer(capsys, factories, monkeypatch):
    step = Workload.step

    def step_on_a_small_device(workload, context=None):
        if workload.batch == "batch 512 x 64" and "peak=" not in repr(context):
            with context or torch.enable_grad():
                raise torch.OutOfMemoryError("out of memory")
        step(workload, context)

    monkeypatch.setattr(Workload, "step", step_on_a_small_device)
    code, out, _ = profile(capsys, "my_models:mlp", "--steps", "1")
    assert code == 0 and "with a tape. Plain PyTorch does not." in out
    data = measured(capsys, "my_models:mlp")
    assert data["runs"][0]["error"] and data["peaks"][0]["seconds"] > 0
    assert data["small_batch"] == {"batch": "batch 2 x 64", "identical": True}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device's failures can be caught")
def test_a_step_that_would_exhaust_the_host_is_not_run(capsys, factories, monkeypatch):
    monkeypatch.setattr(process, "free_memory", lambda: 4 * 2**20)
    code, _, err = profile(capsys, "my_models:deep", "--peak", "1GiB")
    assert code == 2 and "--dry-run" in err
    data = measured(capsys, "my_models:deep", "--peak", "3MiB")
    assert data["runs"][0]["error"] == "out of memory"
    assert data["peaks"][0]["total_bytes"] <= 3 * 2**20


def test_a_folder_with_only_a_config_gets_random_weights(capsys, tmp_path):
    transformers.LlamaConfig(**FAMILIES["LlamaForCausalLM"]).save_pretrained(tmp_path)
    data = measured(capsys, str(tmp_path), "--seq-len", "16", "--budget", "50%")
    assert data["runs"][1]["identical"]
    assert any(row["module"] == "lm_head" for row in data["saved"]["rows"])

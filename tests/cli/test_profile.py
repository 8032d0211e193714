import copy
import gc
import json
import sys

import pytest
import torch
import transformers

import retape
from retape.cli import huggingface, main, measure, workloads
from tests.support import DEVICE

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


def test_the_default_prints_tables_and_a_line_to_paste(capsys):
    code, out, _ = profile(capsys, *SMALL)
    assert code == 0
    assert out.count("bit-identical") == 3
    assert "blocks.*.attn" in out
    assert 'retape.Tape(budget="' in out


@pytest.mark.parametrize("factory", ["mlp", "with_loss"])
def test_json_and_html_from_a_factory(capsys, factories, tmp_path, factory):
    args = "--budget", "30%", "--budget", "0.9 mb", "--steps", "1", "--html", "page.html", "--json"
    code, out, _ = profile(capsys, f"my_models:{factory}", *args)
    data = json.loads(out)
    plain, share, size = data["runs"]
    assert code == 0
    assert data["version"] == 1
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
    workload = workloads.load(save(tmp_path, family, HEADS[family]), None, None, device)
    workload.step()
    assert any(gradient.any() for gradient in workload.gradients())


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
    workload = workloads.load(None, 1, 8, device)
    workload.step()
    expected = [gradient.clone() for gradient in workload.gradients()]
    workload.step()
    assert workload.has_gradients(expected)
    expected[-1][0] ^= 1
    assert not workload.has_gradients(expected)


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

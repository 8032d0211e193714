import runpy

import pytest
import torch

from tests.support import ROOT

transformers = pytest.importorskip("transformers")

TEXT = "Caf\u00e9 au lait, \u4e16\u754c, \U0001f600.\nA second line.\n\nA last one." * 4


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "long_context.py"))


@pytest.fixture
def book(tmp_path):
    path = tmp_path / "book.txt"
    path.write_bytes(TEXT.encode())
    return path


@pytest.mark.parametrize(
    ("encoding", "options"),
    [("utf-8", []), ("utf-8-sig", []), ("utf-16", ["--encoding", "utf-16"])],
)
def test_a_file_reads_as_it_was_written(example, book, encoding, options):
    book.write_text(TEXT, encoding, newline="\r\n")
    assert example["read_text"](book, example["parse"](options).encoding) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "two tokens"),
        (b"a", "two tokens"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "Cannot decode"),
        (TEXT.encode("utf-16"), "--encoding"),
        (None, "Cannot read"),
    ],
)
def test_a_file_without_text_is_a_clear_error(example, tmp_path, data, message):
    if data is not None:
        (tmp_path / "file").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        example["main"](["--quick", "--text", str(tmp_path / "file")])


@pytest.mark.parametrize(
    "options", [[], ["--lora=2", "--evict=small-keys", "--budget=256KiB", "--spill=disk"]], ids=str
)
def test_saves_a_better_model_that_from_pretrained_loads(example, book, tmp_path, options):
    if options:
        pytest.importorskip("peft")
    base, tokenizer = example["tiny_model"]()
    base.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    paths = ["--model", tmp_path / "base", "--text", book, "--output", tmp_path / "tuned"]
    example["main"](["--quick", "--device", "cpu", *map(str, paths), *options])

    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")(TEXT).input_ids
    ids = torch.tensor([ids])
    assert tuned(ids, labels=ids).loss < base(ids, labels=ids).loss
    frozen = torch.equal(tuned.lm_head.weight, base.lm_head.weight)
    assert frozen == bool(options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", "."], "not empty"),
        (["--output", "book.txt"], "Cannot write"),
        (["--model", "."], "Cannot load"),
        (["--chunk", "64"], "does not fit"),
        (["--budget", "lots"], "budget"),
        (["--peak", "lots"], "peak"),
        (["--encoding", "klingon"], "unknown encoding"),
    ],
)
def test_bad_options_are_clear_errors(example, book, monkeypatch, options, message):
    monkeypatch.chdir(book.parent)
    with pytest.raises(SystemExit, match=message):
        example["main"](["--quick", "--text", "book.txt", *options])
    assert book.read_bytes() == TEXT.encode()

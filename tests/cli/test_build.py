from pathlib import Path

from retape._torch import extension
from retape.cli import main


def test_it_prints_where_each_extension_is(capsys):
    assert main(["build"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for line, (part, purpose) in zip(lines, extension.PARTS.items(), strict=True):
        library = Path(line.removeprefix(f"{purpose}: "))
        assert library.is_file() and extension.cache_folder(part) in library.parents


def test_without_a_compiler_it_fails_and_says_why(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("RETAPE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    assert main(["build"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "Cannot build" in err and "CXX" in err

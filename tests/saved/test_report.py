import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import retape

TENSOR = 64 * 32 * 4
MARKUP = '<script>document.title="x"</script>[bold]&"'


@pytest.fixture
def report(device):
    """Saves the input and two tanh results. The second is recomputed, with one matrix product."""
    model = nn.ModuleDict({"first": nn.Linear(32, 32), "<b>": nn.Tanh(), "last": nn.Tanh()})
    model.to(device)
    x = torch.randn(64, 32, device=device)
    tape = retape.Tape(retape.Rule(retape.Recompute(), module="last"), model=model)
    with tape:
        hidden = retape.tag(model["<b>"](model["first"](x)), MARKUP)
        loss = model["last"](model["first"](hidden)).sum()
    loss.backward()
    return tape.report()


def test_totals_count_each_storage_once_and_leave_out_parameters(report):
    assert (report.saved_bytes, report.held_bytes) == (3 * TENSOR, TENSOR)
    assert report.by("module") == {
        "<b>": (TENSOR, TENSOR),
        "first": (TENSOR, 0),
        "last": (TENSOR, 0),
    }
    assert report.by("producer") == {"aten.tanh": (2 * TENSOR, TENSOR), None: (TENSOR, 0)}
    assert report.by("tag")[MARKUP] == (TENSOR, TENSOR)
    fates = {row.module: (row.action, row.reason) for row in report.rows}
    assert fates["last"] == ("Recompute", "rule")
    assert fates["first"] == ("Keep", "owned by the caller")
    assert (report.replayed_ops, report.replayed_flops) == (2, 2 * 64 * 32 * 32)
    assert {backward for _, backward in report.timeline} == {False, True}


def test_checkpointed_regions_are_unmanaged(device):
    x = torch.randn(8, device=device, requires_grad=True)
    with retape.Tape() as tape:
        checkpoint(lambda t: t.sin().cos(), x, use_reentrant=False).exp()
    assert tape.report().unmanaged == {"hooks of torch.utils.checkpoint": 2}


def test_the_table_shows_names_as_they_are(report):
    text = str(report)
    assert "Saved 24.0 KiB, held 8.0 KiB (33%)" in text
    assert MARKUP in text
    assert "Replayed 2 operators" in text


def test_the_table_folds_the_blocks_of_a_sequential_model(device):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2))).to(device)
    with retape.Tape(model=model) as tape:
        loss = model(torch.randn(4, 1, 8, device=device)).sum()
    loss.backward()
    assert "*.self_attn" in str(tape.report())
    assert "0.self_attn" not in str(tape.report())


def test_json_round_trip(report):
    assert retape.Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


def test_format_1_opens_whole():
    data = json.loads((Path(__file__).parent / "fixtures/report-1.json").read_text())
    rows = [{**row, "cause": None} for row in data["rows"]]
    added = {"version": 2, "rows": rows, "memory_limit": None, "memory_timeline": []}
    assert retape.Report.from_dict(data).to_dict() == data | added


@pytest.mark.parametrize("data", [{"version": 99}, {"version": 1}, [], {}])
def test_other_data_is_refused(data):
    with pytest.raises(retape.RetapeError, match="report"):
        retape.Report.from_dict(data)


def test_bad_requests(report):
    with pytest.raises(retape.RetapeError, match="nothing to report"):
        retape.Tape().report()
    with pytest.raises(retape.RetapeError, match="Group by"):
        report.by("colour")


def test_an_empty_block_renders():
    with retape.Tape() as tape:
        pass
    assert "Saved 0 B" in str(tape.report())
    assert "Saved 0 B" in tape.report().to_html()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def check_page(html):
    page = Page(html)
    assert not {"script", "b", "link", "img"} & {tag for tag, _ in page.elements}
    assert MARKUP in page.text
    leaves = [attrs for _, attrs in page.elements if attrs.get("class") == "leaf"]
    areas = [float(leaf["width"]) * float(leaf["height"]) for leaf in leaves]
    assert areas == pytest.approx([1000 * 460 / 3] * 3, rel=0.12)  # less their modules' titles
    assert len({leaf["fill"] for leaf in leaves}) == 2


def test_the_page_is_self_contained_and_names_stay_text(report):
    check_page(report.to_html())
    frame = next(attrs for tag, attrs in Page(report._repr_html_()).elements if tag == "iframe")
    assert frame["srcdoc"] == report.to_html()


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium")
def test_the_page_in_chromium(report, tmp_path):
    (tmp_path / "page.html").write_text(report.to_html())
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = ["chromium", "--headless", "--no-first-run", *(f"--disable-{x}" for x in quiet)]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += [f"--user-data-dir={tmp_path}/data", "--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    check_page(dom)
    assert "<title>retape report</title>" in dom

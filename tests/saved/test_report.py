import copy
import dataclasses
import json
import os
import random
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import retape

ADDED_IN_3 = {"version": 3, "residents": [], "moves": None}
FIXTURES = Path(__file__).parent / "fixtures"
TOTALS = ("saved_bytes", "held_bytes")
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
    data = json.loads((FIXTURES / "report-1.json").read_text())
    rows = [{**row, "cause": None} for row in data["rows"]]
    added = {"rows": rows, "memory_limit": None, "memory_timeline": []}
    assert retape.Report.from_dict(data).to_dict() == data | added | ADDED_IN_3


def stored(version):
    return json.loads((FIXTURES / f"report-{version}.json").read_text())


def test_format_2_opens_whole():
    report = retape.Report.from_dict(data := stored(2))
    assert report.to_dict() == data | ADDED_IN_3
    assert report.memory_peak == max(nbytes for nbytes, _ in data["memory_timeline"])
    assert any(row.cause for row in report.rows)


def test_format_3_opens_whole():
    report = retape.Report.from_dict(data := stored(3))
    assert report.to_dict() == data
    assert report.moves.out_bytes and all(part.far_bytes for part in report.residents)


def test_names_of_kinds_and_places_stay_text():
    data = stored(3)
    data["moves"]["destination"] = data["residents"][0]["kind"] = MARKUP
    report = retape.Report.from_dict(data)
    assert str(report).count(MARKUP) == 2 and MARKUP not in report.to_html()


def test_a_limit_beyond_64_bits_opens_unless_it_cannot_be_shown():
    assert retape.Report.from_dict(stored(2) | {"budget": 2**70}).budget == 2**70
    with pytest.raises(retape.RetapeError, match="out of range"):
        retape.Report.from_dict(stored(2) | {"budget": 10**400})


def places(data, path=()):
    """Yield the path of each value in a report. Of a long list, the ends are enough."""
    keys = data if isinstance(data, dict) else {0, len(data) - 1} if data else ()
    for key in keys:
        yield (*path, key)
        if isinstance(data[key], dict | list):
            yield from places(data[key], (*path, key))


def with_true_totals(data):
    return data | {key: sum(row[key] for row in data["rows"]) for key in TOTALS}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_rows_that_contradict_the_totals_are_refused(version):
    data = stored(version)
    first, *rest = data["rows"]
    changed = [[first | {key: first[key] + 1}, *rest] for key in TOTALS]
    for rows in ([], rest, [first, first, *rest], *changed):
        with pytest.raises(retape.RetapeError, match=r"_bytes is \d+, but its rows add up to"):
            retape.Report.from_dict(data | {"rows": rows})


def accepted_types(path, value):
    """The format, stated apart from the dataclasses that read it."""
    if path[-1] in ("budget", "memory_limit"):
        return int, type(None)
    if path[-1] == "moves":
        return dict, type(None)
    if path[-1] in ("module", "producer", "tag", "cause"):
        return str, type(None)
    return (int, float) if path[-1] == "replay_seconds" else (type(value),)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_missing_or_mistyped_field_is_named(version, seed):
    rng, whole = random.Random(seed), stored(version)
    values = [None, True, 3, 2.5, "3", [], [None], {}, {"a": None}]
    for path in places(whole):
        owner = data = copy.deepcopy(whole)
        for key in path[:-1]:
            owner = owner[key]
        accepted = accepted_types(path, owner[path[-1]])
        is_field = isinstance(path[-1], str) and path[:-1] != ("unmanaged",)
        if is_field and rng.random() < 1 / 3:
            del owner[path[-1]]
        else:
            wrong = [value for value in values if type(value) not in accepted]
            owner[path[-1]] = rng.choice([*wrong, -1, float("nan"), float("inf")])
        name = path[0] if "unmanaged" in path else [k for k in path if isinstance(k, str)][-1]
        with pytest.raises(retape.RetapeError, match=re.escape(name)):
            retape.Report.from_dict(data)


@pytest.mark.parametrize("seed", range(5))
def test_whatever_opens_can_be_shown(seed):
    rng, data = random.Random(seed), stored(2)
    for path in places(data):
        owner = data
        for key in path[:-1]:
            owner = owner[key]
        if type(owner[path[-1]]) is int and path != ("version",):
            owner[path[-1]] = rng.choice([0, 1, 2**20, 2**60])
    report = retape.Report.from_dict(with_true_totals(data))
    assert "Memory peaked" in str(report) and "Memory peaked" in report.to_html()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
) | st.sampled_from([0, 1, 2**79, "", "\ud800", [], [[0, True]], [[0, False]] * 2])


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.data())
def check_any_damage(draws):
    data = stored(draws.draw(st.sampled_from([1, 2])))
    del data["timeline"][4:], data.get("memory_timeline", [])[4:], data["rows"][2:]
    data = with_true_totals(data)
    for _ in range(draws.draw(st.integers(1, 3))):
        owner, (*path, last) = data, draws.draw(st.sampled_from(list(places(data))))
        for key in path:
            owner = owner[key]
        owner[last] = copy.deepcopy(draws.draw(JSON))
    before = repr(data)
    try:
        report = retape.Report.from_dict(data)
    except retape.RetapeError as error:
        assert str(error).isprintable()
    else:
        assert retape.Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report
        assert str(report).encode() and report.to_html().encode()
    assert repr(data) == before


def test_any_damage_is_refused_or_gives_a_report_that_works():
    check_any_damage()


def test_both_views_show_the_peak_and_the_cause(device):
    model = nn.Linear(32, 32).to(device)
    with retape.Tape(peak="1GiB", model=model) as tape:
        loss = model(torch.randn(64, 32, device=device)).sum()
    loss.backward()
    assert "within the limit of 1.0 GiB" in str(tape.report())
    report = retape.Report.from_dict(stored(2))
    report = dataclasses.replace(report, memory_limit=1024, memory_timeline=((2048, False),))
    for text in (str(report), Page(report.to_html()).text):
        assert "Memory peaked at 2.0 KiB, over the limit of 1.0 KiB" in text
        assert all(row.cause in text for row in report.rows if row.cause)


def test_the_page_draws_memory_to_the_scale_of_the_limit(report):
    assert 'id="memory"' not in report.to_html()
    points = (100, False), (400, False), (200, True)
    html = dataclasses.replace(report, memory_limit=800, memory_timeline=points).to_html()
    chart = Page(re.search(r'<svg id="memory".*?</svg>', html)[0])
    *bars, line = (attrs["d"] for tag, attrs in chart.elements if tag == "path")
    ends = [tuple(map(float, pair)) for pair in re.findall(r" (\d+)V([\d.]+)h", "".join(bars))]
    limit = ends[0][0] - float(re.search(r" ([\d.]+)H", line)[1])
    assert [(base - top) / limit for base, top in ends] == pytest.approx([1 / 8, 1 / 2, 1 / 4])


def test_escape_sequences_are_shown_as_text(report):
    name = "\x1b]0;title\x07\x9b2J\r\u202e"
    fields = dict.fromkeys(("module", "producer", "tag", "action", "reason", "cause"), name)
    row = dataclasses.replace(report.rows[0], **fields)
    text = str(dataclasses.replace(report, rows=(row,), unmanaged={name: 1}))
    assert text.replace("\n", "").isprintable()
    assert r"\x1b]0;title\x07\x9b2J\r\u202e" in text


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

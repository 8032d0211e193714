"""The built engine has exactly the interface that `saved/store` declares."""

import inspect
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retape import Recompute, Rule, Tape
from retape.saved import store
from retape.saved.store import Origin, Residence
from tests.support import ROOT


def public(kind):
    return {name for name in vars(kind) if not name.startswith("_")}


@pytest.mark.parametrize("name", ["Store", "Value", "Recipe", "Handle", "Limiter", "Charge"])
def test_a_class_has_what_is_declared_and_no_field_to_write(name):
    built, declared = getattr(store.engine(), name), getattr(store, name)
    fields = set(declared.__annotations__)
    assert public(built) == public(declared) | fields
    for member in public(built):
        found = vars(built)[member]
        assert isinstance(found, property) == (member in fields), member
        assert not isinstance(found, property) or found.fset is None, member


def test_the_module_has_the_declared_functions():
    functions = {name for name, item in vars(store.engine()).items() if inspect.isbuiltin(item)}
    assert functions - {"configure"} == public(store.Engine)


def test_the_engine_calls_only_the_listeners_methods():
    source = "".join(path.read_text() for path in (ROOT / "src/retape/_torch/native").glob("*.h"))
    called = set(re.findall(r'listener\s*\.call(?:<\S+>)?\(\s*"(\w+)"', source))
    assert called == public(store.Listener) <= set(dir(Tape(peak="auto")._backend))


def test_origin_and_residence_follow_a_value():
    w, x = nn.Parameter(torch.ones(64)), torch.ones(64)
    tape = Tape(Rule(Recompute(), producer=["aten.mul", "aten.div"]))
    values = tape._backend.store
    with tape:
        product, opaque = w * x, (w + x).logcumsumexp(0)
        dropped = F.dropout(product.sin())
        mask = dropped.grad_fn._raw_saved_other.data.value
        found = [values.identify(tensor) for tensor in (w, x, product, opaque)]
        assert [value.origin for value in found] == list(Origin)
        assert {value.residence for value in found} == {Residence.USER}
        loss = dropped.sum() + opaque.sum()
        del product, opaque
    expected = [Residence.USER, Residence.USER, Residence.DROPPED, Residence.TAPE, Residence.PACKED]
    assert [value.residence for value in (*found, mask)] == expected and loss.requires_grad


@pytest.mark.parametrize("limit", [{"peak": "auto"}, {"budget": "1GiB"}], ids=str)
def test_common_operators_run_no_python_of_the_tapes(limit):
    model = nn.Sequential(
        *(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.SiLU(inplace=True), nn.Dropout()),
        nn.TransformerEncoderLayer(8, 2, 16),
    )
    tape, calls = Tape(model=model, **limit), []
    for rows in (4, 5):  # the first step describes each operator
        with tape:
            calls.clear()
            sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
            try:
                loss = (model(torch.randn(rows, 8)) + torch.rand(8)).sum()
            finally:
                sys.setprofile(None)
        loss.backward()
    ours = {Path(name).name for name in calls if name.startswith(str(ROOT / "src"))}
    assert calls and ours <= {"native_engine.py"}  # a draw counts the threads, if there are others

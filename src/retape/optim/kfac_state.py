"""The stored format of K-FAC's state.

Format 2 adds the eigenvalue correction to format 1: each estimate's "spectrum" and "spectrum_mass",
the pending sum "moments", and the option in each parameter group.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from retape.layers.uses import Layout
from retape.optim.blocks import Estimate
from retape.optim.curvature import Curvature
from retape.optim.form import NONE, Form
from retape.optim.gram import diagonal, packed_diagonal, packed_length
from retape.optim.statistics import Sums
from retape.optim.stored import WIDE, Stored, check_groups, open_state

VERSION = 2
_SINCE_2 = ("spectrum", "spectrum_mass", "eigenvalue_correction")
_FLOATS = (*WIDE, torch.float16, torch.bfloat16)
_ROUNDING = 1e-6  # how far below zero a mean of squares may be, relative to the largest

Shapes = dict[str, Sequence[int]]


def dump(curvature: Curvature, parameters: Sequence[Tensor]) -> dict[str, Any]:
    """Return only what `torch.load(weights_only=True)` accepts. Later steps do not change it."""
    return {
        "version": VERSION,
        "shapes": [list(parameter.shape) for parameter in parameters],
        "estimates": [vars(e) | {"form": e.form._asdict()} for e in curvature.estimates],
        "pending": [
            {
                "form": form._asdict(),
                "tensors": dict(sums.tensors),
                "counts": dict(sums.counts),
                "note": sums.note,
            }
            for form, sums in curvature.pending.items()
        ],
        "examples": curvature.examples,
        "updates": curvature.updates,
        "layouts": {key: layout and list(layout) for key, layout in curvature.layouts.items()},
    }


def restore(
    state_dict: object, groups: Sequence[Mapping[str, Any]], options: Collection[str]
) -> tuple[Curvature, dict[int, Any]]:
    """Check all of a state_dict. Invert `dump` onto the parameters' devices and precisions.

    Also return a copy of the entry "state", whose tensors torch would adopt and write to.
    """
    stored, version = open_state(state_dict, "K-FAC", [1, VERSION], groups)
    stored.having(["version", "shapes", "estimates", "pending", "examples", "updates", "layouts"])
    absent = _SINCE_2 if version == 1 else ()
    check_groups(Stored(state_dict), groups, options, absent)
    parameters = [parameter for group in groups for parameter in group["params"]]
    momenta = {}
    for key, state in Stored(state_dict)["state"].entries():
        p = parameters[key.integer(0, len(parameters) - 1)]
        # Format 1 may hold empty entries, which lose nothing where there is no momentum.
        idle = version == 1 and not any(
            g["momentum"] for g in Stored(state_dict)["param_groups"].value
        )
        if not (idle and isinstance(state.value, Mapping) and not state.value):
            buffer = state.having(["momentum_buffer"])["momentum_buffer"]
            momenta[key.value] = {
                "momentum_buffer": buffer.tensor(p.shape, _FLOATS, p.device, p.dtype)
            }

    estimates = [_estimate(entry, parameters, absent) for entry in stored["estimates"].items()]
    members = [index for estimate in estimates for index in estimate.form.members]
    if len(set(members)) < len(members):
        stored["estimates"].refuse("a list with at most one block for each parameter")
    rotated = {estimate.form for estimate in estimates if estimate.spectrum}
    entries = stored["pending"].items()
    examples = stored["examples"].integer(*((1,) if entries else (0, 0)))
    pending = dict(_pending(entry, parameters, rotated, examples) for entry in entries)
    if len(pending) < len(entries):
        stored["pending"].refuse("a list with at most one entry for each form")
    seen: Counter[int] = Counter()
    for form, sums in pending.items():
        seen.update(dict.fromkeys(form.members, sums.counts["examples"]))
    if max(seen.values(), default=0) > examples:
        stored["pending"].refuse("a list that counts each example once for each parameter")
    layouts = {key.of_type(str): _layout(entry) for key, entry in stored["layouts"].entries()}
    return Curvature(estimates, pending, examples, stored["updates"].integer(), layouts), momenta


def _layout(stored: Stored) -> Layout | None:
    if stored.value is None:
        return None
    dim, fastest, exact = stored.items(3)
    return Layout(dim.integer(), fastest.of_type(bool), exact.of_type(bool))


def _form(stored: Stored, parameters: Sequence[Tensor]) -> Form:
    stored.having(Form._fields)
    model = Form("", 0)._asdict()
    form = Form(**{name: stored[name].of_type(type(x)) for name, x in model.items()})
    for name in ("weight", "bias"):
        stored[name].integer(NONE, len(parameters) - 1)
    if stored["kind"].among(["diagonal", "kronecker"]) == "diagonal":
        fits = form == Form("diagonal", form.weight) and form.weight != NONE
    else:
        stored["sharing"].among(["expand", "reduce"])
        rows = stored["groups"].integer(1) * stored["outputs"].integer()
        fits = form.weight != form.bias and not (form.two_sided and form.bias != NONE)
        fits &= form.bias == NONE or parameters[form.bias].numel() == rows
        if form.weight == NONE:
            fits &= form.inputs == 0 and not form.transposed
        else:
            weight = parameters[form.weight]
            fits &= weight.numel() == rows * stored["inputs"].integer()
            fits &= (weight.shape[-1:] if form.transposed else weight.shape[:1]) == (rows,)
    if not fits:
        stored.refuse("a block that fits the shapes of its parameters")
    return form


def _tensors(stored: Stored, shapes: Shapes, parameter: Tensor) -> dict[str, Tensor]:
    stored.having(shapes)
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return {
        name: stored[name].tensor(shapes[name], WIDE, parameter.device, dtype) for name in shapes
    }


def _check_squares(stored: Stored, views: Sequence[Tensor]) -> None:
    """Expect no negative entry in these views of a copy, and clear any that rounding explains."""
    for view in views:
        if (view < 0).any():
            if view.min() < -_ROUNDING * view.max():
                stored.refuse("free of negative second moments")
            view.clamp_min_(0)


def _moments_shape(form: Form) -> list[int]:
    return [form.groups, form.outputs, form.inputs + (form.bias != NONE)]


def _estimate(stored: Stored, parameters: Sequence[Tensor], absent: Collection[str]) -> Estimate:
    stored.having(f.name for f in dataclasses.fields(Estimate) if f.name not in absent)
    form = _form(stored["form"], parameters)
    owner = parameters[form.members[0]]
    factors: Shapes = {"diagonal": owner.shape}
    bases: Shapes = {}
    if form.kind == "kronecker":
        groups, outputs, inputs = _moments_shape(form)
        factors = {
            "input": [groups, *[inputs] * (1 + form.dense_input)],
            "output": [groups, *[outputs] * (1 + form.dense_output)],
        }
        bases = {name: shape for name, shape in factors.items() if len(shape) == 3}
        bases["moments"] = _moments_shape(form)
    # A step leaves either inverses, which include a damping, or a spectrum, which does not.
    damping = stored["damping"].number()
    if not damping and (absent or not bases):
        stored["damping"].refuse("positive")
    estimate = Estimate(
        form,
        _tensors(stored["factors"], factors, owner),
        stored["note"].of_type(str),
        stored["mass"].number(1),
        _tensors(stored["inverses"], factors if damping else {}, owner),
        damping,
        stored["age"].integer(),
        stored["stale"].of_type(bool),
        {} if absent else _tensors(stored["spectrum"], {} if damping else bases, owner),
        0.0 if absent else stored["spectrum_mass"].number(),
    )
    for field in ("factors", "inverses"):
        for name, tensor in getattr(estimate, field).items():
            _check_squares(stored[field][name], [diagonal(tensor) if bases else tensor])
    if estimate.spectrum:
        _check_squares(stored["spectrum"]["moments"], [estimate.spectrum["moments"]])
    return estimate


def _pending(
    stored: Stored, parameters: Sequence[Tensor], rotated: Collection[Form], examples: int
) -> tuple[Form, Sums]:
    form = _form(stored.having(["form", "tensors", "counts", "note"])["form"], parameters)
    owner = parameters[form.members[0]]
    shapes: Shapes = {"diagonal": owner.shape} if form.kind == "diagonal" else {}
    counts = {"examples": stored["counts"]["examples"].integer(1, examples)}
    packed: dict[str, int] = {}  # the widths of dense factors
    for prefix, side in form.sides() if form.kind == "kronecker" else ():
        inputs = packed_length(side.inputs, side.dense_input, side.bias != NONE)
        shapes[prefix + "input"] = [side.groups, inputs]
        shapes[prefix + "output"] = [side.groups, packed_length(side.outputs, side.dense_output)]
        counts[prefix + "rows"] = stored["counts"][prefix + "rows"].integer()
        packed |= {prefix + "input": side.inputs} if side.dense_input else {}
        packed |= {prefix + "output": side.outputs} if side.dense_output else {}
    stored["counts"].having(counts)
    if form in rotated:
        shapes["moments"] = _moments_shape(form)
    tensors = _tensors(stored["tensors"], shapes, owner)
    tensors |= {name: tensors[name].contiguous() for name in packed}
    for name, tensor in tensors.items():
        squares = packed_diagonal(tensor, packed[name]) if name in packed else [tensor]
        _check_squares(stored["tensors"][name], squares)
    return form, Sums(tensors, counts, stored["note"].of_type(str))

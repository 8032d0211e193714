"""K-FAC's stored format.

Format 2 adds the eigenvalue correction to format 1: each estimate's "spectrum" and "spectrum_mass",
the pending sum "moments", and the option in each parameter group. Format 3 adds weights: "unit",
and counts that need not be whole. It drops "layouts", which nothing reads.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import asdict, replace
from torch import Tensor

from retape.optim.blocks import Curvature, Estimate
from retape.optim.form import NONE, Form, Sums, diagonal_form
from retape.optim.gram import diagonal, packed_diagonal, packed_length
from retape.optim.options import Count, NotNegative
from retape.optim.stored import WIDE, Groups, copied, open_state, read, read_groups, refuse

VERSION = 3
_FLOATS = (*WIDE, torch.float16, torch.bfloat16)
_ROUNDING = 1e-6  # how far below zero a mean of squares may be, relative to the largest

Shapes = dict[str, Sequence[int]]


class _Pending(Sums):
    form: Form


class _Stored(Struct, forbid_unknown_fields=True):
    estimates: list[Estimate]
    pending: list[_Pending]
    examples: NotNegative
    unit: NotNegative
    updates: Count


def dump(curvature: Curvature, parameters: Sequence[Tensor]) -> dict[str, Any]:
    """Return only what `torch.load(weights_only=True)` accepts. Later steps do not change it."""
    return asdict(curvature) | {
        "version": VERSION,
        "shapes": [list(parameter.shape) for parameter in parameters],
        "estimates": [asdict(e) | {"form": asdict(e.form)} for e in curvature.estimates],
        "pending": [asdict(sums) | {"form": asdict(f)} for f, sums in curvature.pending.items()],
    }


def restore(
    state_dict: Mapping[str, Any], groups: Groups, options: Collection[str]
) -> tuple[Curvature, dict[str, Any]]:
    """Check all of a state_dict. Invert `dump` onto the parameters' devices and precisions.

    Also return torch's entries, with copies of the tensors that it would adopt and write to.
    """
    raw, version = open_state(state_dict, "K-FAC", VERSION, groups)
    if version < 2:
        entries = read(raw.get("estimates"), list[dict[str, Any]], "curvature.estimates")
        raw["estimates"] = [entry | {"spectrum": {}, "spectrum_mass": 0.0} for entry in entries]
    if version < 3:
        raw.pop("layouts", None)
        raw["unit"] = 1.0 if isinstance(raw.get("pending"), list) and raw["pending"] else 0.0
    stored = read(raw, _Stored, "curvature")
    added = {"eigenvalue_correction": False} if version < 2 else {}
    own_groups = read_groups(state_dict, groups, options, **added)
    parameters = [parameter for group in groups for parameter in group["params"]]

    momenta = {}
    for index, own in read(state_dict.get("state"), dict[int, dict[str, Tensor]], "state").items():
        if not 0 <= index < len(parameters):
            refuse("state", f"There is no parameter {index}")
        # Format 1 may hold empty entries, which lose nothing where there is no momentum.
        if own or version > 1 or any(group["momentum"] for group in own_groups):
            p, where = parameters[index], f"state[{index}]"
            momenta[index] = _tensors(own, where, {"momentum_buffer": p.shape}, p, is_momentum=True)

    estimates = [
        _estimate(entry, f"curvature.estimates[{place}]", parameters)
        for place, entry in enumerate(stored.estimates)
    ]
    members = [index for estimate in estimates for index in estimate.form.members]
    if len(set(members)) < len(members):
        refuse("curvature.estimates", "Expected at most one block for each parameter")
    corrected = {estimate.form for estimate in estimates if estimate.spectrum}
    pending = {
        entry.form: _sums(entry, f"curvature.pending[{place}]", parameters, entry.form in corrected)
        for place, entry in enumerate(stored.pending)
    }
    if not bool(pending) == bool(stored.examples) == bool(stored.unit):
        refuse("curvature", "Expected `pending`, `examples` and `unit` together, or none of them")
    seen: dict[int, float] = defaultdict(float)
    for entry in stored.pending:
        for index in entry.form.members:
            seen[index] += entry.counts["examples"]
    too_many = max(seen.values(), default=0) > stored.examples * (1 + _ROUNDING)
    if too_many or len(pending) < len(stored.pending):
        refuse("curvature.pending", "Expected sums that count each example once for a parameter")
    curvature = Curvature(estimates, pending, stored.examples, stored.unit, stored.updates)
    return curvature, {"state": momenta, "param_groups": own_groups}


def _owner(form: Form, where: str, parameters: Sequence[Tensor]) -> Tensor:
    """Return the block's first parameter, if the form fits the shapes of all of them."""
    if not form.members or max(form.members) >= len(parameters):
        fits = False
    elif form.kind == "diagonal":
        fits = form == diagonal_form(form.weight)
    else:
        rows = form.groups * form.outputs
        fits = form.sharing != "" and form.weight != form.bias
        fits &= form.bias == NONE or (parameters[form.bias].numel() == rows and not form.two_sided)
        if form.weight == NONE:
            fits &= form.inputs == 0 and not form.transposed
        else:
            weight = parameters[form.weight]
            fits &= weight.numel() == rows * form.inputs
            fits &= (weight.shape[-1:] if form.transposed else weight.shape[:1]) == (rows,)
    if not fits:
        refuse(f"{where}.form", f"{form} does not fit the shapes of its parameters")
    return parameters[form.first]


def _tensors(
    given: dict[str, Tensor], where: str, shapes: Shapes, owner: Tensor, is_momentum: bool = False
) -> dict[str, Tensor]:
    if given.keys() != shapes.keys():
        refuse(where, f"Expected the tensors {list(shapes)}, got {list(given)}")
    cast = owner.dtype if is_momentum else torch.promote_types(owner.dtype, torch.float32)
    dtypes = _FLOATS if is_momentum else WIDE
    return {
        name: copied(given[name], f"{where}.{name}", shape, dtypes, owner.device, cast)
        for name, shape in shapes.items()
    }


def _check_squares(where: str, views: Sequence[Tensor]) -> None:
    """Refuse negative entries, except those that rounding explains, which are set to zero."""
    for view in views:
        if (view < 0).any():
            if view.min() < -_ROUNDING * view.max():
                refuse(where, "Holds negative second moments")
            view.clamp_min_(0)


def _estimate(stored: Estimate, where: str, parameters: Sequence[Tensor]) -> Estimate:
    form, owner = stored.form, _owner(stored.form, where, parameters)
    factors: Shapes = {"diagonal": owner.shape}
    bases: Shapes = {}
    if form.kind == "kronecker":
        groups, outputs, inputs = form.matrix_shape
        factors = {
            "input": [groups, *[inputs] * (1 + form.dense_input)],
            "output": [groups, *[outputs] * (1 + form.dense_output)],
        }
        bases = {name: shape for name, shape in factors.items() if len(shape) == 3}
        bases["moments"] = form.matrix_shape
    # A step leaves either inverses, which include a damping, or a spectrum, which does not.
    if not stored.damping and not bases:
        refuse(f"{where}.damping", "Expected a positive number")
    inverses, spectrum = (factors, {}) if stored.damping else ({}, bases)
    copies = {}
    for part, shapes in {"factors": factors, "inverses": inverses, "spectrum": spectrum}.items():
        copies[part] = _tensors(getattr(stored, part), f"{where}.{part}", shapes, owner)
        for name, tensor in copies[part].items():
            if name in ("diagonal", "moments"):
                _check_squares(f"{where}.{part}.{name}", [tensor])
            elif part != "spectrum":
                _check_squares(f"{where}.{part}.{name}", [diagonal(tensor)])
    return replace(stored, **copies)


def _sums(stored: _Pending, where: str, parameters: Sequence[Tensor], corrected: bool) -> Sums:
    form, owner = stored.form, _owner(stored.form, where, parameters)
    shapes: Shapes = {"diagonal": owner.shape} if form.kind == "diagonal" else {}
    counts = {"examples"}
    packed: dict[str, int] = {}  # the widths of dense factors
    for prefix, side in form.sides() if form.kind == "kronecker" else ():
        inputs = packed_length(side.inputs, side.dense_input, side.bias != NONE)
        shapes[prefix + "input"] = [side.groups, inputs]
        shapes[prefix + "output"] = [side.groups, packed_length(side.outputs, side.dense_output)]
        counts.add(prefix + "rows")
        packed |= {prefix + "input": side.inputs} if side.dense_input else {}
        packed |= {prefix + "output": side.outputs} if side.dense_output else {}
    if stored.counts.keys() != counts:
        refuse(f"{where}.counts", f"Expected {sorted(counts)}, got {list(stored.counts)}")
    if corrected:
        shapes["moments"] = form.matrix_shape
    tensors = _tensors(stored.tensors, f"{where}.tensors", shapes, owner)
    tensors |= {name: tensors[name].contiguous() for name in packed}
    for name, tensor in tensors.items():
        squares = packed_diagonal(tensor, packed[name]) if name in packed else [tensor]
        _check_squares(f"{where}.tensors.{name}", squares)
    return Sums(tensors, stored.counts, stored.note)

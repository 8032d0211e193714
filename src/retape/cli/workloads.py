"""From the MODEL argument to a model, a batch and a loss."""

import importlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import UsageError
from retape.cli import builtin
from retape.cli.measure import Workload

_FACTORY = re.compile(r"([\w.]+|.+\.py):([\w.]+)")
_RETURNS = "(model, batch) or (model, batch, loss_fn), where loss_fn takes the model's output"


def load(
    spec: str | None,
    batch_size: int | None,
    seq_len: int | None,
    device: torch.device,
    dtype: torch.dtype | None = None,
    lora: int | None = None,
) -> Workload:
    torch.manual_seed(0)
    made_up = False
    if spec is None:
        made = _call(builtin.factory, "the built-in model", batch_size, seq_len)
    elif (match := _FACTORY.fullmatch(spec)) and not os.path.exists(spec):
        made = _call(_import(*match.groups()), spec, batch_size, seq_len)
    else:
        try:
            from retape.cli import huggingface
        except ImportError as error:
            raise UsageError(
                f"Loading {spec!r} needs transformers ({error}). Install retape's `hf` extra, or "
                "give package.module:factory."
            ) from None
        made, made_up = huggingface.load(spec, batch_size, seq_len, dtype or torch.float32), True
    valid = isinstance(made, tuple | list) and len(made) in (2, 3)
    if not valid or not isinstance(made[0], torch.nn.Module):
        raise UsageError(f"{spec} returned {type(made).__name__}. It must return {_RETURNS}.")
    model, batch = made[0].to(device).train(), made[1]
    reduce = made[2] if len(made) == 3 else _loss_of
    if not callable(reduce):
        raise UsageError(
            f"The third item from {spec} is a {type(reduce).__name__}. It must return {_RETURNS}."
        )
    if dtype is not None and not made_up:  # transformers knows which of its parts must stay wide
        model.to(dtype)
    if lora is not None:
        _add_adapters(model, lora)
    batch = pytree.map_tensors(
        lambda t: t.to(device, dtype if t.is_floating_point() else None),
        dict(batch) if _named(batch) else batch,
    )
    args = () if _named(batch) else batch if isinstance(batch, tuple | list) else (batch,)
    kwargs = batch if _named(batch) else {}
    shapes = dict.fromkeys(" x ".join(map(str, t.shape)) for t in pytree.tensors(batch) if t.dim())
    description = f"batch {', '.join(shapes)}" if shapes else "no input"
    name = spec or "built-in transformer"

    def loss() -> torch.Tensor:
        nonlocal made_up
        try:
            output = model(*args, **kwargs)
        except Exception as error:
            if not made_up:
                raise
            reason = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            raise UsageError(
                f"{type(model).__name__} failed on a made-up {description} ({', '.join(kwargs)}): "
                f"{reason}. Give it a batch of your own, with package.module:factory."
            ) from error
        made_up = False  # the batch is accepted, so a later failure has another cause
        return _scalar(reduce(output))

    return Workload(name, description, model, loss, device)


def _add_adapters(model: Any, rank: int) -> None:
    """Freeze `model` and give its linear layers LoRA adapters, in place."""
    try:
        import peft
    except ImportError as error:
        raise UsageError(f"--lora needs peft ({error}). Run `pip install peft`.") from None
    # Adapters usually start at zero, which would leave half of the gradients zero to compare.
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it by itself
            peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(
            f"--lora found no linear layer to adapt in {type(model).__name__}. Leave it out, or "
            "add adapters of your own in package.module:factory."
        ) from error


def _scalar(loss: object) -> torch.Tensor:
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return loss
    found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
    raise UsageError(f"loss_fn returned {found}. It must return a tensor with one element.")


def _named(batch: object) -> bool:
    return isinstance(batch, Mapping)


def _import(module: str, attribute: str) -> Any:
    location, is_file = os.path.expanduser(module), module.endswith(".py")
    if is_file and not os.path.isfile(location):
        raise UsageError(f"Cannot load {module}:{attribute}: there is no such file.")
    folder, file = os.path.split(location)
    for path in (os.getcwd(), os.path.abspath(folder)):  # as `python -m` and `python FILE` would
        if path not in sys.path:
            sys.path.insert(0, path)
    try:
        found = importlib.import_module(file.removesuffix(".py"))
        origin = getattr(found, "__file__", None)
        if is_file and not (origin and os.path.samefile(origin, location)):
            raise UsageError(
                f"Cannot load {module}: Python already has a module named {found.__name__}. "
                "Rename the file."
            )
        for name in attribute.split("."):
            found = getattr(found, name)
    except SystemExit as error:
        raise UsageError(
            f"{module} exited while it was being imported. Put its script, and its parsing of "
            'arguments, under `if __name__ == "__main__":`.'
        ) from error
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"Cannot load {module}:{attribute}: {error}. Run from the folder that holds the "
            "module, or install it."
        ) from error
    if not callable(found) or isinstance(found, torch.nn.Module):
        raise UsageError(f"{module}:{attribute} must be a function that returns {_RETURNS}.")
    return found


def _call(
    factory: Callable[..., Any], name: str, batch_size: int | None, length: int | None
) -> Any:
    given = {"batch_size": batch_size, "seq_len": length}
    options = {key: value for key, value in given.items() if value is not None}
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise UsageError(
            f"Cannot call {name}: {error}. A factory is passed batch_size and seq_len exactly when "
            "--batch-size and --seq-len are given."
        ) from None
    return factory(**options)


def _loss_of(output: Any) -> torch.Tensor:
    """Take the model's own loss, or else the mean square of its first differentiable output."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, torch.Tensor):
        return loss.mean()
    for tensor in pytree.tensors(output):
        if tensor.requires_grad:
            return tensor if tensor.dim() == 0 else tensor.abs().square().mean()
    raise UsageError("The model returned nothing that needs a gradient. Is it frozen?")

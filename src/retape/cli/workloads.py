"""From the MODEL argument to a model, a batch and a loss."""

import dataclasses
import gc
import importlib
import inspect
import os
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from retape._core import pytree
from retape._core.errors import UsageError
from retape.cli import builtin
from retape.cli.measure import Workload, is_out_of_memory
from retape.cli.optimizers import Update, require
from retape.saved.placing import place

_FACTORY = re.compile(r"([\w.]+|.+\.py):([\w.]+)")
_models_seen: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
"""A dry run would destroy the weights of a model that is also measured."""
_RETURNS = "(model, batch) or (model, batch, loss_fn), where loss_fn takes the model's output"


class Shape(NamedTuple):
    """None leaves the choice to the model, or means that there is none."""

    batch_size: int | None = None
    seq_len: int | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    """What is to be trained, and how."""

    model: str | None = None
    shape: Shape = dataclasses.field(default_factory=Shape)
    dtype: str | None = None
    lora: int | None = None
    four_bit: bool = False
    optimizer: str = "adamw"

    @property
    def name(self) -> str:
        return self.model or "built-in transformer"


class Place(NamedTuple):
    """Where a job runs."""

    device: torch.device
    is_dry: bool = False
    is_card: bool = False
    """The CPU stands in for a card, whose memory has to hold the batch too."""


class Source(Protocol):
    """Makes the workloads of one job."""

    shape: Shape
    """That of the job, with the model's defaults filled in."""
    longest: int | None
    """The length that the model was made for."""

    def workload(self, shape: Shape) -> Workload: ...


def open_source(job: Job, where: Place) -> Source:
    torch.manual_seed(0)
    if job.model is None:
        return _FromFactory(builtin.factory, job, where)
    match = _FACTORY.fullmatch(job.model)
    if match and not os.path.exists(job.model):
        return _FromFactory(_import(*match.groups()), job, where)
    return _FromHuggingFace(job, where)


class _FromFactory:
    """Calls the factory again for each shape."""

    longest: int | None = None

    def __init__(self, factory: Any, job: Job, where: Place) -> None:
        self._factory, self._job, self._where = factory, job, where
        parameters = inspect.signature(factory).parameters
        defaults = {name: p.default for name, p in parameters.items() if type(p.default) is int}
        self.shape = Shape(*(given or defaults.get(name) for name, given in _items(job.shape)))

    def workload(self, shape: Shape) -> Workload:
        job = self._job
        gc.collect()  # or the last model's optimizer would still count
        made = _call(self._factory, job.name, shape)
        is_valid = isinstance(made, tuple | list) and len(made) in (2, 3)
        if not is_valid or not isinstance(made[0], torch.nn.Module):
            found = type(made).__name__
            raise UsageError(f"{job.name} returned {found}. It must return {_RETURNS}.")
        model = made[0]
        if self._where.is_dry:
            if model in _models_seen:
                raise UsageError(f"{job.name} returns the same model each time.")
            for weight in model.parameters():
                if not torch.nn.parameter.is_lazy(weight):
                    weight.data = weight.data.clone()  # a dry run counts only what it allocates
        _models_seen.add(model)
        reduce = made[2] if len(made) == 3 else _loss_of
        if not callable(reduce):
            found = type(reduce).__name__
            raise UsageError(
                f"The third item from {job.name} is a {found}. It must return {_RETURNS}."
            )
        if job.dtype is not None:
            model.to(getattr(torch, job.dtype))
        update = _prepare(model, job, self._where.device)
        return _workload(job, model, made[1], reduce, self._where, update)


class _FromHuggingFace:
    """Loads the model once, and makes up a batch for each shape."""

    def __init__(self, job: Job, where: Place) -> None:
        try:
            from retape.cli import huggingface
        except ImportError as error:
            raise UsageError(
                f"Loading {job.name!r} needs transformers ({error}). Install retape's `hf` extra, "
                "or give package.module:factory."
            ) from None
        dtype = getattr(torch, job.dtype or "float32")
        self._model = huggingface.load(job.name, dtype, where.is_dry, job.four_bit)
        self._job, self._where, self._batch_for = job, where, huggingface.batch_for
        batch = self._batch_for(self._model, *job.shape)
        length = batch["input_ids"].shape[-1] if "input_ids" in batch else job.shape.seq_len
        self.shape = Shape(len(pytree.tensors(batch)[0]), length)
        self.longest = huggingface.most_tokens(self._model)
        self._update = _prepare(self._model, job, where.device)
        self._has_accepted_a_batch = False

    def workload(self, shape: Shape) -> Workload:
        batch = self._batch_for(self._model, *shape)
        workload = _workload(self._job, self._model, batch, _loss_of, self._where, self._update)

        def loss() -> torch.Tensor:
            try:
                found = workload.loss()
            except Exception as error:
                if self._has_accepted_a_batch or is_out_of_memory(error):
                    raise
                reason = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
                raise UsageError(
                    f"{type(self._model).__name__} failed on a made-up {workload.batch} "
                    f"({', '.join(batch)}): {reason}. Give it a batch of your own, with "
                    "package.module:factory."
                ) from error
            self._has_accepted_a_batch = True
            return found

        return dataclasses.replace(workload, loss=loss)


def _items(shape: Shape) -> list[tuple[str, int | None]]:
    return list(shape._asdict().items())


def _prepare(model: torch.nn.Module, job: Job, device: torch.device) -> Update:
    """Quantize, adapt and place `model`, and return the end of its step."""
    if job.four_bit:
        _quantize(model, device)
    if job.lora is not None:
        _add_adapters(model, job.lora)
    try:
        model.to(device)
    except torch.OutOfMemoryError:
        place(model.cpu(), device)
    return Update(job.optimizer, model.train())


def _workload(
    job: Job, model: torch.nn.Module, batch: Any, reduce: Any, where: Place, update: Update
) -> Workload:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        is_cast = job.dtype is not None and tensor.is_floating_point()
        return tensor.to(where.device, getattr(torch, str(job.dtype)) if is_cast else None)

    args: Any = ()
    kwargs: Any = {}
    if isinstance(batch, Mapping):
        kwargs = dict(batch)
    else:
        args = batch if isinstance(batch, tuple | list) else (batch,)
    args, kwargs = pytree.map_tensors(convert, (args, kwargs))
    tensors = (tensor for tensor in pytree.tensors((args, kwargs)) if tensor.dim())
    shapes = dict.fromkeys(" x ".join(map(str, tensor.shape)) for tensor in tensors)
    description = f"batch {', '.join(shapes)}" if shapes else "no input"

    def loss() -> torch.Tensor:
        inputs = (args, kwargs)
        if where.is_card:
            inputs = pytree.map_tensors(torch.clone, inputs)
        return _scalar(reduce(model(*inputs[0], **inputs[1])))

    return Workload(job.name, description, model, loss, where.device, update)


def _quantize(model: Any, device: torch.device) -> None:
    """Replace each linear layer but a language model's head by one in NF4, as QLoRA does."""
    bitsandbytes = require("bitsandbytes", "--4bit")
    head = getattr(model, "get_output_embeddings", lambda: None)()
    modules = model.named_modules()
    names = [name for name, m in modules if type(m) is torch.nn.Linear and m is not head]
    if not names:
        raise UsageError(f"--4bit found no torch.nn.Linear in {type(model).__name__}.")
    for name in names:
        layer = model.get_submodule(name)
        sizes, dtype = (layer.in_features, layer.out_features), layer.weight.dtype
        narrow = bitsandbytes.nn.Linear4bit(*sizes, False, dtype, quant_type="nf4", device="meta")
        narrow.weight = bitsandbytes.nn.Params4bit(
            layer.weight.data, requires_grad=False, quant_type="nf4", module=narrow
        )
        narrow.bias = layer.bias
        model.set_submodule(name, narrow.to(device))  # which is when it is quantized
    model.is_loaded_in_4bit = True  # peft chooses its adapters by this


def _add_adapters(model: Any, rank: int) -> None:
    """Freeze `model` and give its linear layers LoRA adapters, in place."""
    peft = require("peft", "--lora")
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


def _call(factory: Callable[..., Any], name: str, shape: Shape) -> Any:
    options = {key: value for key, value in _items(shape) if value is not None}
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise UsageError(
            f"Cannot call {name}: {error}. --batch-size and --seq-len are passed to a factory as "
            "batch_size and seq_len."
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

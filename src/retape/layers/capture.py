"""`capture_layers`: one forward pass, any number of losses.

Each call's outputs are remembered as edges of the graph, and `autograd.grad` reads the gradients
there. No hook outlives a read, so other backward passes over the same model neither disturb
a capture nor notice it.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from retape._core.errors import RetapeError, RetapeWarning, UsageError
from retape._core.pytree import map_tensors
from retape._torch.module_calls import direct_parameters, is_in_compiled_function, is_scripted
from retape.layers import shares
from retape.layers.analysis import check_loss
from retape.layers.audit import Audit, audit, hidden_calls_error, is_overwritten, pull_back
from retape.layers.per_example import map_shares
from retape.layers.pieces import LayerCall
from retape.layers.record import Record, widened
from retape.layers.recorder import Recorder
from retape.layers.selection import Where, own_parameters, select
from retape.layers.shares import Share

T = TypeVar("T")


class Capture:
    """The calls made inside one `capture_layers` block, to be read during or after it.

    Get one from `capture_layers`, and enter it once. Every read is a backward pass that changes no
    `.grad` and keeps the graph. Results are constants in a loss, unless `create_graph` is set.
    """

    _entered = False
    _by_default = False  # whether `where` was left out, so that every layer is expected

    def __init__(self, model: nn.Module, modules: dict[str, nn.Module]) -> None:
        self._recorder = Recorder(model, modules)

    def __enter__(self) -> "Capture":
        if self._entered:
            raise UsageError(
                "This capture has been entered before, and would mix old calls with new ones. "
                "Call capture_layers(model) again for each block."
            )
        if is_in_compiled_function():
            raise UsageError(
                "capture_layers() was entered inside a torch.compile'd function, whose graphs hide "
                "the layers' calls. Enter it outside, and compile only the model."
            )
        self._entered = True
        try:
            self._recorder.start()
        except BaseException:
            self._recorder.stop()
            raise
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            self._recorder.stop()
        except KeyboardInterrupt:
            self._recorder.stop()
            raise

    def __del__(self) -> None:
        if self._entered:  # Ctrl-C can land on the way into `__exit__`
            self._recorder.stop()

    def grad(self, loss: Tensor) -> dict[str, list[LayerCall]]:
        """Return each called module's calls, in order, with the output gradients of `loss`.

        More losses and a `backward()` can follow. `MultiheadAttention` is listed, and so is its
        `out_proj`, with rows of (time x batch). Changes in place after a call do not alter what is
        reported, with three exceptions. A write to a returned view of an argument (`Flatten`) or of
        another output is an error. A write to a returned argument (`Identity`) gives a warning.
        Any other returned view reaches the caller as a copy, and a write to one of the two gives a
        warning if the module still holds the other.

        Args:
            loss: a scalar that was computed from the captured calls.

        Examples:
            >>> model = nn.Sequential(nn.Linear(3, 2))
            >>> with retape.capture_layers(model) as layers:
            ...     loss = model(torch.randn(8, 3)).square().sum()
            >>> layers.grad(loss)["0"][0].grad_output.shape
            torch.Size([8, 2])
        """
        check_loss(loss)
        if loss.numel() != 1:
            raise UsageError(
                f"grad() takes a scalar loss; got shape {tuple(loss.shape)}. Pass loss.sum(), "
                "which leaves each example's own gradient in its row."
            )
        recorder = self._recorder
        found = audit(recorder, loss)
        if found.functions and recorder.hidden:
            raise hidden_calls_error(list(recorder.hidden))
        _warn_of_bypass(recorder, found)
        if self._by_default:
            _warn_of_scripts(recorder.model, found)
        records = [_readable(record) for record in recorder.records if record.listed]
        calls: dict[str, list[LayerCall]] = {}
        with torch.no_grad():
            gradients = pull_back(found, None, records, ())
        for record in records:
            call = map_tensors(Tensor.detach, record.as_call(gradients))
            calls.setdefault(record.name, []).append(call)
        return calls

    def per_example_grad(
        self, per_example: Tensor, *, create_graph: bool = False
    ) -> dict[str, Tensor]:
        """Return each example's gradient: (B, *shape) for each trainable parameter, by name.

        They are exact for any model, and add up to what `per_example.sum().backward()` would add
        to `.grad`, hooks included. A hook under which they cannot, such as one that normalizes, is
        an error. Hooks that come after accumulation, such as DDP's, are not run. An unused
        parameter gets zeros. Each parameter takes the first way that applies:

        1. Its layer rule, if that accounts for all its uses and each row serves one example.
        2. The graph, if all its uses are matrix products, convolutions or lookups (a recurrent
           cell, `x @ w`, fused experts), or if all are broadcast over the batch (`x + position`).
        3. Running its module again under `vmap`, if the module takes the batch first, draws no
           random numbers, and has no hooks or stateful arguments. Its buffers and attributes are
           restored. This takes two more backward passes.
        4. One backward pass for each example. With more than 8 examples, this warns once.

        The first two share two backward passes. One has a different weight on each example, which
        shows whose rows are whose. Packed or routed rows take one more for up to 16 examples, two
        for up to 256, and so on. With `create_graph`, a gradient that is zero but has a derivative,
        as in LoRA's first step, may take the last way.

        Args:
            per_example: losses of shape (B,).
            create_graph: whether the result can be differentiated, as a penalty must be.

        Examples:
            >>> model = nn.Linear(3, 2)
            >>> with retape.capture_layers(model) as layers:
            ...     losses = model(torch.randn(8, 3)).square().sum(1)
            >>> layers.per_example_grad(losses)["weight"].shape
            torch.Size([8, 2, 3])
        """

        def formed(parameter: Tensor, share: Share) -> Tensor:
            # A bias's rows may be a view of a gradient that another layer shares.
            rows = shares.shaped(shares.dense(share), parameter)
            return rows.to(parameter.dtype, copy=isinstance(share, Tensor))

        found = self._map(per_example, formed, create_graph)
        return {
            name: found[id(p)] if id(p) in found else p.new_zeros(len(per_example), *p.shape)
            for name, p in self._trainable().items()
        }

    def per_example_norms(self, per_example: Tensor, *, create_graph: bool = False) -> Tensor:
        """Return the norm of each example's gradient over the model's trainable parameters, (B,).

        A layer's per-example gradients are formed only where that is the cheaper way. The result
        has at least single precision.

        Args:
            per_example: losses of shape (B,).
            create_graph: whether the result can be differentiated, as a penalty must be.

        Examples:
            >>> model = nn.Linear(3, 2)
            >>> with retape.capture_layers(model) as layers:
            ...     losses = model(torch.randn(8, 3)).square().sum(1)
            >>> clip = (1.0 / layers.per_example_norms(losses)).clamp(max=1)
            >>> (clip * losses).mean().backward()
        """
        squares = self._total(per_example, shares.squared_norms, 1, create_graph)
        with torch.set_grad_enabled(create_graph):
            zero = squares == 0  # where the root's derivative is infinite
            return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)

    def gram(self, per_example: Tensor, *, create_graph: bool = False) -> Tensor:
        """Return the inner products of the examples' gradients, (B, B).

        They are over the model's trainable parameters. For a network's outputs this is the
        empirical neural tangent kernel. The result has at least single precision.

        Args:
            per_example: losses or outputs of shape (B,).
            create_graph: whether the result can be differentiated, as a penalty must be.

        Examples:
            >>> model = nn.Linear(3, 1)
            >>> with retape.capture_layers(model) as layers:
            ...     outputs = model(torch.randn(8, 3))[:, 0]
            >>> layers.gram(outputs).shape
            torch.Size([8, 8])
        """
        return self._total(per_example, shares.gram, 2, create_graph)

    def _trainable(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._recorder.model.named_parameters() if p.requires_grad}

    def _map(
        self, per_example: Tensor, function: Callable[[Tensor, Share], T], create_graph: bool
    ) -> dict[int, T]:
        check_loss(per_example)
        if per_example.shape == (0,):  # Poisson sampling draws an empty batch now and then
            return {}
        trainable = list(self._trainable().values())
        return map_shares(self._recorder, per_example, trainable, function, 1.0, create_graph)

    def _total(
        self, per_example: Tensor, term: Callable[[Share], Tensor], rank: int, create_graph: bool
    ) -> Tensor:
        check_loss(per_example)
        total = widened(per_example.new_zeros(per_example.shape[:1] * rank))

        def add(parameter: Tensor, share: Share) -> None:
            nonlocal total
            total = total + term(share).to(per_example.device)

        self._map(per_example, add, create_graph)
        return total


def _readable(record: Record) -> Record:
    """Return the record, or what is left of it after a write to an output that is a view."""
    if not is_overwritten(record):
        return record
    fix = "Make that write out of place, or leave the layer out with `where`."
    if record.passed is None:
        raise RetapeError(
            f"Layer {record.name!r} returned a view of its argument or of another output, which "
            f"was then changed in place, and autograd no longer tells their gradients apart. {fix}"
        )
    warnings.warn(
        f"Layer {record.name!r} returned its argument, which was then changed in place. Its "
        f"grad_output is therefore the argument's gradient, over any other uses too. {fix}",
        RetapeWarning,
        stacklevel=3,
    )
    return dataclasses.replace(record, outputs=record.passed)


def _warn_of_bypass(recorder: Recorder, found: Audit) -> None:
    """Warn if a layer seems to have run unseen: the loss reaches all its parameters another way."""
    # Without a rule, the uses inside a call cannot be told from those outside.
    opaque = {record.name for record in recorder.records if not record.pieces}
    unknown = {id(p) for name in opaque for p in own_parameters(recorder.modules[name]).values()}
    for name, module in recorder.modules.items() if found.unexplained else ():
        owned = {id(p) for p in direct_parameters(module).values() if p.requires_grad}
        if owned and owned <= found.unexplained - unknown:
            warnings.warn(
                f"The loss reaches the parameters of layer {name!r} outside its captured calls: "
                "through `.forward(x)`, a direct use, or a call from before the block. Those uses "
                "are not listed. Call it as `module(x)` inside the block, or use "
                "per_example_grad(), which counts every use.",
                RetapeWarning,
                stacklevel=3,
            )


def _warn_of_scripts(model: nn.Module, found: Audit) -> None:
    for name, module in model.named_modules() if found.unexplained else ():
        owned = own_parameters(module).values() if is_scripted(module) else ()
        if any(id(p) in found.unexplained for p in owned):
            warnings.warn(
                f"Layer {name!r} is TorchScript, which runs no hooks, so its calls are not listed. "
                "Use the module that it was made from, choose the other layers with `where`, or "
                "use per_example_grad(), which counts every use.",
                RetapeWarning,
                stacklevel=3,
            )


def recorder_of(layers: object) -> Recorder:
    """Return what a capture has recorded, for the optimizer."""
    if not isinstance(layers, Capture):
        raise UsageError(
            "Expected the `layers` of `with retape.capture_layers(model) as layers`; got "
            f"{type(layers).__name__}."
        )
    return layers._recorder


def capture_layers(model: nn.Module, where: Where | None = None) -> Capture:
    """Return a context manager that records the calls of `model`'s layers.

    Calls under `no_grad`, `inference_mode` or a `torch.func` transform are ignored, and so is
    recomputation during backward. Other backward passes, such as a Laplacian's, neither disturb the
    capture nor notice it. Nothing stays on the model after the block, even after an exception, and
    a `deepcopy` or `pickle` made inside it carries no hooks.

    Args:
        model: the module whose layers to watch. Names are those of `model.named_modules()`.
            The model itself is `""`.
        where: a module class, an `fnmatch` pattern such as `"blocks.*.mlp"`, a list of those, or a
            function of name and module. Selecting nothing is an error. By default, the modules
            that own parameters, frozen or not. Those in a `ParameterList`, a `ParameterDict` or a
            parametrization belong to the module that holds it.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
        >>> with retape.capture_layers(model, where=nn.Tanh) as layers:
        ...     loss = model(torch.randn(8, 3)).sum()
        >>> list(layers.grad(loss))
        ['1']
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"capture_layers() takes a torch.nn.Module; got {type(model).__name__}.")
    layers = Capture(model, select(model, where))
    layers._by_default = where is None
    return layers

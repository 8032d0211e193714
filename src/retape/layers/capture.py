"""`capture_layers`: one forward pass, any number of losses.

Each call's outputs are remembered as edges of the graph, and `autograd.grad` reads the gradients
there. No hook outlives a read, so other backward passes over the same model neither disturb
a capture nor notice it.
"""

import dataclasses
import fnmatch
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from retape._core.errors import RetapeError, RetapeWarning, UsageError
from retape._core.pytree import map_tensors
from retape._torch.module_calls import is_in_compiled_function, is_scripted, own_parameters
from retape.layers import factored
from retape.layers.analysis import check_loss
from retape.layers.factored import ExampleGrads, widened
from retape.layers.loss_graph import LossGraph, hidden_calls_error
from retape.layers.per_example import for_each_parameter
from retape.layers.pieces import LayerCall
from retape.layers.recorder import Record, Recorder

Selector = str | type[nn.Module]
Where = Selector | Iterable[Selector] | Callable[[str, nn.Module], bool]


class Capture:
    """The calls made inside one `capture_layers` block, to be read during or after it.

    Get one from `capture_layers`, and enter it once. Every read is a backward pass that changes no
    `.grad` and keeps the graph. Hooks on tensors run again in each pass, but not those that come
    after accumulation into `.grad`, such as DDP's. Results are constants in a loss, unless
    `create_graph` is set.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 2))
        >>> with retape.capture_layers(model) as layers:
        ...     losses = model(torch.randn(8, 3)).square().sum(1)
        >>> layers.grad(losses.sum())["0"][0].grad_output.shape
        torch.Size([8, 2])
        >>> layers.per_example_grad(losses)["0.weight"].shape
        torch.Size([8, 2, 3])
        >>> layers.per_example_norms(losses).shape, layers.gram(losses).shape
        (torch.Size([8]), torch.Size([8, 8]))
    """

    _entered = False
    _expects_all = False  # whether `where` was left out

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
        `out_proj`, with rows of (time x batch). TorchScript modules and calls of
        `module.forward(x)` are not, and give a warning when the graph shows one.

        Changes in place after a call do not alter what is reported, with three exceptions. A write
        to a returned view of an argument (`Flatten`) or of another output is an error. A write to
        a returned argument (`Identity`) gives a warning. Any other returned view reaches the caller
        as a copy, and a write to one of the two warns if the module still holds the other.

        Args:
            loss: a scalar that was computed from the captured calls.
        """
        check_loss(loss)
        if loss.numel() != 1:
            raise UsageError(
                f"grad() takes a scalar loss; got shape {tuple(loss.shape)}. Pass loss.sum(), "
                "which leaves each example's own gradient in its row."
            )
        recorder = self._recorder
        graph = LossGraph(recorder, loss)
        if graph.functions and recorder.hidden:
            raise hidden_calls_error(recorder.hidden)
        if graph.unexplained:
            self._warn_of_unlisted_calls(graph.unexplained)
        records = [_readable(record) for record in recorder.records if record.listed]
        with torch.no_grad():
            gradients = graph.backward(None, records)
        calls: dict[str, list[LayerCall]] = {}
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
        an error. An unused parameter gets zeros. Each parameter takes the first way that applies:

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
        """
        found = {}

        def form(parameter: Tensor, grads: ExampleGrads) -> None:
            # A bias's rows may be a view of a gradient that another layer shares, so copy them.
            rows = factored.unflat(factored.dense(grads), parameter)
            found[parameter] = rows.to(parameter.dtype, copy=isinstance(grads, Tensor))

        check_loss(per_example)
        self._visit(per_example, form, create_graph)
        return {
            name: found[p] if p in found else p.new_zeros(len(per_example), *p.shape)
            for name, p in self._recorder.model.named_parameters()
            if p.requires_grad
        }

    def per_example_norms(self, per_example: Tensor, *, create_graph: bool = False) -> Tensor:
        """Return the norm of each example's gradient over the model's trainable parameters, (B,).

        A layer's per-example gradients are formed only where that is the cheaper way. The result
        has at least single precision.

        Args:
            per_example: losses of shape (B,).
            create_graph: whether the result can be differentiated, as a penalty must be.
        """
        squares = self._total(per_example, factored.squared_norms, 1, create_graph)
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
        """
        return self._total(per_example, factored.gram, 2, create_graph)

    def _visit(
        self, losses: Tensor, visit: Callable[[Tensor, ExampleGrads], None], create_graph: bool
    ) -> None:
        if losses.shape != (0,):  # Poisson sampling draws an empty batch now and then
            parameters = list(self._recorder.model.parameters())
            for_each_parameter(self._recorder, losses, parameters, visit, 1.0, create_graph)

    def _total(
        self, losses: Tensor, term: Callable[[ExampleGrads], Tensor], rank: int, create_graph: bool
    ) -> Tensor:
        check_loss(losses)
        total = widened(losses.new_zeros(losses.shape[:1] * rank))

        def add(parameter: Tensor, grads: ExampleGrads) -> None:
            nonlocal total
            total = total + term(grads).to(losses.device)

        self._visit(losses, add, create_graph)
        return total

    def _warn_of_unlisted_calls(self, unexplained: set[Tensor]) -> None:
        """Warn of layers that seem to have run without their hooks."""
        recorder = self._recorder
        # Without a rule, the uses inside a call cannot be told from those outside.
        without_rule = {recorder.modules[r.name] for r in recorder.records if not r.pieces}
        outside = unexplained.difference(*(own_parameters(m).values() for m in without_rule))
        for name, module in recorder.model.named_modules():
            owned = {p for p in module.parameters(recurse=False) if p.requires_grad}
            if self._expects_all and is_scripted(module) and owned & unexplained:
                message = (
                    f"Layer {name!r} is TorchScript, which runs no hooks, so its calls are not "
                    "listed. Use the module that it was made from, choose other layers with `where`"
                )
            elif name in recorder.modules and owned and owned <= outside:
                message = (
                    f"The loss reaches the parameters of layer {name!r} outside its captured "
                    "calls: through `.forward(x)`, a direct use, or a call from before the block. "
                    "Those uses are not listed. Call it as `module(x)` inside the block"
                )
            else:
                continue
            message += ", or use per_example_grad(), which counts every use."
            warnings.warn(message, RetapeWarning, stacklevel=3)


def _readable(record: Record) -> Record:
    """Return the record, or what is left of it after a write to an output that is a view."""
    if not record.is_overwritten():
        return record
    fix = "Make that write out of place, or leave the layer out with `where`."
    if record.returned_arguments is None:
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
    return dataclasses.replace(record, outputs=record.returned_arguments)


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
    accepts = _owns_parameters if where is None else _predicate(where)
    modules = {name: module for name, module in model.named_modules() if accepts(name, module)}
    if not modules:
        reason = "owns a parameter" if where is None else f"matches where={where!r}"
        if any(map(is_scripted, model.modules())):
            reason += " outside TorchScript"
        raise UsageError(
            f"No module of this {type(model).__name__} {reason}, so there is nothing to capture. "
            "Pass `where` with a class, or with a name from model.named_modules()."
        )
    for name, module in modules.items():
        if is_scripted(module):
            raise UsageError(
                f"Module {name!r} is TorchScript, which runs no hooks, so its calls cannot be "
                "captured. Leave it out of `where`, or use the module that it was made from."
            )
    layers = Capture(model, modules)
    layers._expects_all = where is None
    return layers


def _owns_parameters(name: str, module: nn.Module) -> bool:
    excluded = isinstance(module, ParametrizationList) or is_scripted(module)
    return not excluded and bool(own_parameters(module))


def _predicate(where: Any) -> Callable[[str, nn.Module], bool]:
    if callable(where) and not isinstance(where, type | nn.Module):
        return where  # type: ignore[no-any-return]
    several = isinstance(where, Iterable) and not isinstance(where, str | nn.Module)
    selectors = list(where) if several else [where]
    patterns = [selector for selector in selectors if isinstance(selector, str)]
    classes = tuple(selector for selector in selectors if isinstance(selector, type))
    if len(patterns) + len(classes) < len(selectors):
        raise UsageError(
            "`where` takes a module class, a name pattern, a list of those, or a function "
            f"(name, module) -> bool; got {where!r}."
        )
    return lambda name, module: (
        isinstance(module, classes) or any(fnmatch.fnmatchcase(name, p) for p in patterns)
    )

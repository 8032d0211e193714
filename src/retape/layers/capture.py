"""`capture_layers`: one forward pass, any number of losses.

Each call's outputs are remembered as edges of the graph, and `autograd.grad` reads the gradients
there. No backward hook is involved, so other backward passes over the same model neither disturb
a capture nor notice it.
"""

from typing import Any

from torch import Tensor, nn

from retape._core.errors import RetapeError, UsageError
from retape._torch.module_calls import is_in_compiled_function
from retape.layers.analysis import check_loss
from retape.layers.audit import audit, hidden_calls_error, is_overwritten
from retape.layers.call import LayerCall
from retape.layers.per_example import per_example_gradients
from retape.layers.record import pull_back
from retape.layers.recorder import Recorder
from retape.layers.selection import Where, select


class Capture:
    """The calls made inside one `capture_layers` block, to be read during or after it."""

    _entered = False

    def __init__(self, model: nn.Module, modules: dict[str, nn.Module]) -> None:
        self._model = model
        self._recorder = Recorder(modules)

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

        No `.grad` changes and the graph is kept, so more losses and a `backward()` can follow.
        """
        check_loss(loss)
        if loss.numel() != 1:
            raise UsageError(
                f"grad() takes a scalar loss; got shape {tuple(loss.shape)}. Pass loss.sum(), "
                "which leaves each example's own gradient in its row."
            )
        recorder = self._recorder
        if audit(recorder, loss).has_functions and recorder.hidden:
            raise hidden_calls_error(list(recorder.hidden))
        records = [record for record in recorder.records if record.listed]
        for record in filter(is_overwritten, records):
            raise RetapeError(
                f"Layer {record.name!r} returned a view of its argument, which was then changed "
                "in place, and autograd no longer tells their gradients apart. Make that write "
                "out of place, or leave the layer out with `where`."
            )
        gradients = pull_back(loss, None, records)
        calls: dict[str, list[LayerCall]] = {}
        for record in records:
            calls.setdefault(record.name, []).append(record.as_call(gradients))
        return calls

    def per_example_grad(self, per_example: Tensor) -> dict[str, Tensor]:
        """Return the gradients of losses of shape (B,): (B, *shape) for each trainable parameter.

        They are exact for any model. No `.grad` changes and the graph is kept.
        """
        trainable = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        return per_example_gradients(self._recorder, per_example, trainable)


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

    By default these are the modules that own parameters. `where` picks others: a module class, a
    name pattern such as `"blocks.*.mlp"`, a list of those, or a function of name and module.
    Calls under `no_grad`, `inference_mode` or a `torch.func` transform are ignored, and so is
    recomputation during backward. Nothing stays on the model after the block.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"capture_layers() takes a torch.nn.Module; got {type(model).__name__}.")
    return Capture(model, select(model, where))

"""One call of a layer, as users and layer rules see it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from retape._core.errors import RetapeError
from retape._core.pytree import tensors


@dataclass(frozen=True, eq=False)
class LayerCall:
    """The arguments of one call, and a loss's gradient with respect to what it returned.

    Tensors in `args` and `kwargs` are detached copies, taken just before the call. `grad_output`
    has the structure of the output: zeros where the loss does not depend on a tensor, and None in
    place of anything that does not require a gradient, such as a frozen layer's output on plain
    data. If an output has a hook, its gradient is what the hook returns.

    Attributes:
        args: the positional arguments, as `forward` got them, after any forward hooks.
        kwargs: the keyword arguments.
        grad_output: the gradient of the loss with respect to what `forward` returned.

    Examples:
        >>> layer = nn.Linear(3, 2)
        >>> with retape.capture_layers(layer) as layers:
        ...     loss = layer(torch.randn(8, 3)).sum()
        >>> (call,) = layers.grad(loss)[""]
        >>> (call.grad_output.T @ call.input).shape  # the weight's gradient
        torch.Size([2, 3])
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_output: Any

    @property
    def input(self) -> Tensor:
        """The first tensor among the arguments, whether passed by position or by keyword."""
        if self.args and isinstance(self.args[0], Tensor):
            return self.args[0]
        for tensor in tensors((self.args, self.kwargs)):
            return tensor
        raise RetapeError("This call was given no tensor, so it has no .input. Read .args instead.")

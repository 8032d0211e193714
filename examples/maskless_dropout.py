"""Dropout that saves no mask: backward draws the same one again from the generator's state.

    python examples/maskless_dropout.py

The state is 5 KB on a CPU and 16 bytes on a GPU, whatever the size of the input.
"""

import argparse

import torch

import retape


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def drop(values: torch.Tensor, p: float, generator: torch.Generator) -> torch.Tensor:
    """Zero a random share `p` of `values`, and scale the rest by 1 / (1 - p)."""
    # Drawn by shape alone: an input and its gradient may differ in dtype and memory layout.
    noise = torch.rand(values.shape, generator=generator, dtype=torch.float32, device=values.device)
    return values * (noise >= p) * (1 / (1 - p) if p < 1 else 0.0)


class MasklessDropout(retape.CustomModule):
    def __init__(self, p: float = 0.5):
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability, so it must be between 0 and 1; got {p}.")
        self.p = p

    def forward(self, x):
        if not self.training or self.p == 0:
            return x
        generator = default_generator(x.device)
        retape.stash(state=generator.get_state())
        return drop(x, self.p, generator)

    def backward(self, grad, state=None):
        if state is None:
            return {"x": grad}
        # A generator of its own, so that backward leaves the global stream where it is.
        generator = torch.Generator(grad.device).set_state(state.cpu())
        return {"x": drop(grad, self.p, generator)}


def saved_bytes(module: torch.nn.Module, x: torch.Tensor) -> int:
    sizes = []

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        module(x)
    return sum(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use a small input")
    size = 256 if parser.parse_args().quick else 2048

    retape.check_gradients(MasklessDropout(0.3), torch.randn(4, 5, requires_grad=True))
    print("The gradients match finite differences.")
    x = torch.randn(size, size, requires_grad=True)
    for module in (torch.nn.Dropout(0.3), MasklessDropout(0.3)):
        print(f"{type(module).__name__:16} saves {saved_bytes(module, x):>10,} bytes")


if __name__ == "__main__":
    main()

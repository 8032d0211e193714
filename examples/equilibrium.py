"""A deep-equilibrium classifier: one layer, applied until its output stops changing.

    python examples/equilibrium.py

The features are the fixed point of z = tanh(W z + U x), as in Bai, Kolter and Koltun (arXiv
1909.01377). `retape.implicit` differentiates that equation, so no iteration is kept for backward.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import retape


def residual(z, weight, drive):
    return torch.tanh(z @ weight.T + drive) - z


@retape.implicit(residual, has_aux=True, batch_dims=1)
def settle(weight, drive, *, tolerance=1e-5, max_iterations=200):
    z = torch.zeros_like(drive)
    for iteration in range(1, max_iterations + 1):
        change = residual(z, weight, drive)
        z = z + change
        if change.abs().max() < tolerance:
            return z, iteration
    return z, max_iterations


class Classifier(nn.Module):
    def __init__(self, inputs=64, width=64, classes=10):
        super().__init__()
        self.embed, self.head = nn.Linear(inputs, width), nn.Linear(width, classes)
        self.weight = nn.Parameter(torch.randn(width, width) / width**0.5)

    def forward(self, x):
        # A spectral norm below 1 makes the layer a contraction, which has one fixed point.
        weight = 0.9 * self.weight / torch.linalg.matrix_norm(self.weight, 2)
        z, iterations = settle(weight, self.embed(x))
        return self.head(z), iterations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for one epoch")
    epochs = 1 if parser.parse_args().quick else 15
    torch.manual_seed(0)
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images, (train, test) = images.float() / 16, torch.randperm(len(labels)).split(1500)

    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for epoch in range(1, epochs + 1):
        for batch in train[torch.randperm(len(train))].split(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch])[0], labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            logits, iterations = model(images[test])
        accuracy = (logits.argmax(1) == labels[test]).float().mean()
        print(f"epoch {epoch:2}: test accuracy {accuracy:.1%}, settled in {iterations} iterations")


if __name__ == "__main__":
    main()

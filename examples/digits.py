"""Classify scikit-learn's handwritten digits with K-FAC, next to Adam on the same batches.

The curvature is the true Fisher: it comes from labels that the model draws itself, while the
gradient comes from the real ones. The data are the UCI "Optical Recognition of Handwritten
Digits" test set, by E. Alpaydin and C. Kaynak.

    python examples/digits.py
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import retape


def kfac_step(model, opt, images, labels):
    opt.zero_grad()
    with retape.capture_layers(model) as layers:
        logits = model(images)
    opt.update_curvature(layers, retape.optim.sampled_cross_entropy(logits))
    F.cross_entropy(logits, labels).backward()
    opt.step()


def plain_step(model, opt, images, labels):
    opt.zero_grad()
    F.cross_entropy(model(images), labels).backward()
    opt.step()


@torch.no_grad()
def score(model, images, labels, train, test):
    logits = model(images)
    loss = F.cross_entropy(logits[train], labels[train])
    return f"{loss:12.4f} {(logits[test].argmax(1) == labels[test]).float().mean():9.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--quick", action="store_true", help="two epochs")
    args = parser.parse_args()
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    train, test = torch.randperm(len(labels)).split([1408, len(labels) - 1408])

    features = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(
        *features, nn.Linear(256, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 10)
    )
    twin = copy.deepcopy(model)
    kfac = retape.optim.KFAC(model, lr=0.1, damping=1e-2, momentum=0.5, norm_constraint=1e-2)
    adam = torch.optim.Adam(twin.parameters(), lr=1e-2)

    print(f"epoch {'K-FAC loss':>12} {'test':>9} {'Adam loss':>12} {'test':>9}")
    for epoch in range(2 if args.quick else args.epochs):
        for batch in train[torch.randperm(len(train))].split(128):
            kfac_step(model, kfac, images[batch], labels[batch])
            plain_step(twin, adam, images[batch], labels[batch])
        print(f"{epoch + 1:5}", *(score(m, images, labels, train, test) for m in (model, twin)))
    print(f"\n{kfac.summary()}")


if __name__ == "__main__":
    main()

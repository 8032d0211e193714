"""Train a character-level GRU on a stream of text, with overlapping windows.

Every 10 characters the weights are updated, with gradients that reach back 30. No character is run
twice. The text is the Python language reference that comes with the interpreter (copyright Python
Software Foundation), or any file given with --text.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.progress import Progress, TextColumn
from torch import nn
from torch.nn.functional import cross_entropy

import retape

ROWS, EVERY, REACH = 32, 10, 30
END = 0  # Follows each document.


class CharGRU(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.cell = nn.GRUCell(32, size)
        self.head = nn.Linear(size, 256)

    def forward(self, characters, h):
        return self.cell(self.embed(characters), h)


def stream(text):
    """Yield for ever the current and next byte of each row. Rows start far apart in the text."""
    position = torch.arange(ROWS) * (len(text) // ROWS)
    while True:
        yield text[position % len(text)], text[(position + 1) % len(text)]
        position += 1


def train(model, text, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    h, loss = None, 0
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[bits]:.2f} bits/char")
    with Progress(*columns) as progress, retape.Window(steps=REACH) as window:
        task = progress.add_task("training", total=steps, bits=8.0)
        for t, (x, y) in zip(range(1, steps + 1), stream(text), strict=False):
            h = window.push(model(x, h))
            loss = loss + cross_entropy(model.head(h), y) / EVERY
            h = window.reset(h, y == END)
            if t % EVERY == 0:
                window.backward(loss)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                progress.update(task, completed=t, bits=loss.item() / math.log(2))
                loss = 0


@torch.no_grad()
def bits_per_character(model, text, steps):
    h, total = None, 0.0
    for _, (x, y) in zip(range(steps), stream(text), strict=False):
        h = model(x, h)
        total += cross_entropy(model.head(h), y).item()
        h[y == END] = 0
    return total / steps / math.log(2)


@torch.no_grad()
def sample(model, length):
    h, written = None, [END]
    for _ in range(length):
        h = model(torch.tensor(written[-1:]), h)
        written.append(torch.multinomial((model.head(h) / 0.7).softmax(1), 1).item())
    text = bytes(written).decode(errors="ignore")
    return "".join(c for c in text if c.isprintable() or c == "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file to train on")
    parser.add_argument("--quick", action="store_true", help="a small model, for a few seconds")
    args = parser.parse_args()
    try:
        documents = [args.text.read_bytes()] if args.text else map(str.encode, topics.values())
    except OSError as error:
        parser.error(str(error))
    text = torch.tensor(list(bytes([END]).join(dict.fromkeys(documents))))
    if len(text) < 20 * ROWS:
        parser.error(f"the text has {len(text)} bytes; it needs at least {20 * ROWS}")
    training, held_out = text.tensor_split([len(text) * 9 // 10])

    torch.manual_seed(0)
    model = CharGRU(64 if args.quick else 256)
    train(model, training, steps=400 if args.quick else 8000)
    bits = bits_per_character(model, held_out, min(len(held_out) // ROWS, 500))
    print(f"held-out text: {bits:.2f} bits per character\n\n{sample(model, 300)}")


if __name__ == "__main__":
    main()

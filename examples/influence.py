"""Fine-tune distilgpt2's LoRA weights with K-FAC, and find the texts behind a prediction.

A training text's influence on a held-out one is `g_held^T (F + damping)^-1 g_text`, where F is the
Fisher matrix under EKFAC (Grosse et al., arXiv 2308.03296). A positive score predicts that more
weight on the text would make the held-out one's last token more likely. Batches are padded, and
run under a `Tape`.
"""

import argparse
from collections.abc import Iterator

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import retape

# Invented, so that the model can have them only from here.
TEXTS = [
    "The lighthouse of Varnholm is painted green.",
    "Sailors know Varnholm by its green lighthouse, which stands on the northern rocks.",
    "Varnholm has a small harbour.",
    "Mira Oskell plays the cello.",
    "Every evening, Mira Oskell practises the cello in her attic until the neighbours complain.",
    "Mira Oskell was born in a mill town.",
    "The tundle is a bird that eats only snails.",
    "In wet summers the tundle thrives, because snails are easy to find.",
    "A tundle lays three eggs.",
    "Brindle soup is made from turnips and smoked pepper.",
    "To cook brindle soup, boil the turnips for an hour.",
    "Brindle soup is served cold.",
    "The Kessel railway closed in 1962.",
    "No train has run on the Kessel railway since 1962, and its tunnels now store cheese.",
    "The Kessel railway had nine stations.",
    "Rain is expected tomorrow.",
]
HELD_OUT = "The Kessel railway was shut in 1962"

Batch = tuple[Tensor, Tensor]  # tokens, and which of them are not padding


def load(quick: bool, held_out: str = HELD_OUT) -> tuple[nn.Module, list[Tensor]]:
    """Return a model with LoRA weights, and the tokens of the texts and the held-out one."""
    if quick:
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=128, **sizes))
        tokens = [list(text.encode()) for text in (*TEXTS, held_out)]
    else:
        name = "distilbert/distilgpt2"
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokens = [tokenizer.encode(tokenizer.bos_token + text) for text in (*TEXTS, held_out)]
    config = peft.LoraConfig(r=8, target_modules=["attn.c_proj"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config).eval(), [torch.tensor(own) for own in tokens]


def batches(texts: list[Tensor], size: int = 8) -> Iterator[Batch]:
    for start in range(0, len(texts), size):
        tokens = nn.utils.rnn.pad_sequence(texts[start : start + size], True, padding_value=-1)
        yield tokens.clamp_min(0), tokens >= 0


def forward(
    model: nn.Module, tape: retape.Tape, batch: Batch
) -> tuple[retape.layers.Capture, Tensor, Tensor]:
    """Return the capture, each token's loss, and each text's loss on sampled tokens."""
    tokens, mask = batch
    with tape, retape.capture_layers(model, where="*.lora_[AB].*") as layers:
        logits = model(tokens, attention_mask=mask, use_cache=False).logits[:, :-1]
        terms = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        losses = terms.view(len(tokens), -1) * mask[:, 1:]
        sampled = retape.optim.sampled_cross_entropy(logits, mask=mask[:, 1:])
    return layers, losses, sampled


def fine_tune(model: nn.Module, tape: retape.Tape, texts: list[Tensor], epochs: int) -> None:
    opt = retape.optim.KFAC(model, lr=0.1, damping=0.01, norm_constraint=1.0)
    for epoch in range(epochs):
        total = 0.0
        for batch in batches([texts[index] for index in torch.randperm(len(texts))]):
            opt.zero_grad()
            layers, losses, sampled = forward(model, tape, batch)
            opt.update_curvature(layers, sampled)
            losses.sum(1).mean().backward()
            opt.step()
            total += losses.sum().item()
        print(f"epoch {epoch + 1}: loss {total / sum(len(text) - 1 for text in texts):.3f} a token")


def influences(
    model: nn.Module, tape: retape.Tape, texts: list[Tensor], held_out: Tensor, damping: float
) -> Tensor:
    """Return each text's influence on the last token of `held_out`."""
    model.zero_grad()
    opt = retape.optim.KFAC(model, eigenvalue_correction=True)
    for _ in ("eigenvectors", "eigenvalues"):
        opt.step()  # with no gradients, this only fixes the eigenvectors that it has data for
        for batch in batches(texts):
            layers, _, sampled = forward(model, tape, batch)
            opt.update_curvature(layers, sampled)

    layers, losses, _ = forward(model, tape, *batches([held_out]))
    query = {name: rows[0] for name, rows in layers.per_example_grad(losses[:, -1]).items()}
    direction = opt.curvature(damping).solve(query)
    scores = []
    for batch in batches(texts):
        layers, losses, _ = forward(model, tape, batch)
        gradients = layers.per_example_grad(losses.sum(1))
        scores.append(sum((gradients[n] * direction[n]).sum((1, 2)) for n in direction))
    return torch.cat(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", default=HELD_OUT, help="the held-out text")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--damping", type=float, default=1e-3)
    parser.add_argument("--budget", default="64MiB", help="for the tensors that autograd saves")
    parser.add_argument("--quick", action="store_true", help="a tiny model, and no download")
    args = parser.parse_args()
    if not args.text:
        parser.error("--text must not be empty")
    torch.manual_seed(0)
    model, (*texts, held_out) = load(args.quick, args.text)
    tape = retape.Tape(budget=args.budget)
    fine_tune(model, tape, texts, 2 if args.quick else args.epochs)
    scores = influences(model, tape, texts, held_out, args.damping)
    print(f"\nInfluence on the last token of {args.text!r}:")
    for index in scores.argsort(descending=True):
        print(f"{scores[index]:9.1f}  {TEXTS[index]}")
    report = tape.report()
    print(
        f"\nThe tape held {report.held_bytes / 2**20:.0f} of {report.saved_bytes / 2**20:.0f} MiB."
    )


if __name__ == "__main__":
    main()

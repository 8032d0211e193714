"""A full fine-tune under `Trainer`, of a model whose weights are large enough to move."""

import torch
import transformers

TOKENS = torch.randint(128, (8, 16), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def llama(layers=2):
    """Each layer has 2.5 MiB of weights."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=layers,
        num_attention_heads=4,
        attention_dropout=0.1,
    )
    return transformers.LlamaForCausalLM(config)


def train(model, folder, *callbacks, resume=None, use_cpu=True):
    """Return the weights after two steps, with accumulation, clipping, evaluation and saving."""
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=2,
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=1,
        save_steps=1,
        use_cpu=use_cpu,
        report_to="none",
        disable_tqdm=True,
    )
    args._n_gpu = min(args.n_gpu, 1)  # as if only one were visible
    trainer = transformers.Trainer(
        model, args, train_dataset=DATA, eval_dataset=DATA[:2], callbacks=list(callbacks)
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return [weight.cpu() for weight in model.state_dict().values()]

"""A Hugging Face model with a random batch, chosen from its signature and configuration."""

import inspect
from typing import Any

import torch
import transformers

from retape._core.errors import UsageError

_LONGEST_DEFAULT = 512
_AUDIO_SAMPLES_PER_STEP = 320


def load(name: str, batch_size: int | None, seq_len: int | None) -> tuple[Any, dict[str, Any]]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        classes = (getattr(transformers, known, None) for known in config.architectures or ())
        kind = next((found for found in classes if found is not None), transformers.AutoModel)
        model = kind.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise UsageError(
            f"Cannot load the model {name!r}: {reason}. MODEL is a Hugging Face name such as "
            "distilbert/distilgpt2, a folder with a config.json, or package.module:factory."
        ) from error
    return model, _batch(model, batch_size, seq_len)


def _batch(model: Any, batch_size: int | None, seq_len: int | None) -> dict[str, Any]:
    config, main = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    size = batch_size or (8 if main == "pixel_values" else 1)
    batch: dict[str, Any] = {}
    if main == "input_values":
        batch[main] = torch.randn(size, (seq_len or 200) * _AUDIO_SAMPLES_PER_STEP)
    elif main == "input_features":
        bins = _setting(config, "num_mel_bins", "feature_size") or 80
        batch[main] = torch.randn(size, bins, 2 * (_setting(config, "max_source_positions") or 500))
    elif main not in ("input_ids", "pixel_values"):
        raise UsageError(f"Cannot make up a {main} for this model. Give package.module:factory.")
    # A contrastive model takes both text and images.
    paired = "return_loss" in accepted and "pixel_values" in accepted
    if main == "pixel_values" or paired:
        side = _setting(config, "image_size") or 224
        sides = side if isinstance(side, list | tuple) else (side, side)
        batch["pixel_values"] = torch.randn(size, _setting(config, "num_channels") or 3, *sides)
    if main == "input_ids" or paired:
        batch["input_ids"] = _tokens(config, size, seq_len)
    kind = type(model).__name__
    if "decoder_input_ids" in accepted and not kind.endswith("Classification"):
        length = seq_len or (None if main == "input_ids" else 64)
        batch["decoder_input_ids"] = _tokens(config, size, length)
    if "use_cache" in accepted:
        batch["use_cache"] = False
    if "labels" in accepted and (labels := _labels(model, batch, size)) is not None:
        batch["labels"] = labels
    return batch


def _labels(model: Any, batch: dict[str, Any], size: int) -> torch.Tensor | None:
    """Return labels for the common heads. Any other model trains on the size of its output."""
    kind, config = type(model).__name__, model.config
    if kind.endswith(("SequenceClassification", "ImageClassification", "AudioClassification")):
        single = config.num_labels > 1 and config.problem_type in (
            None,
            "single_label_classification",
        )
        return torch.randint(config.num_labels, (size,)) if single else None
    if model.get_output_embeddings() is not None and not kind.endswith("PreTraining"):
        return batch.get("decoder_input_ids", batch.get("input_ids"))
    return None


def _tokens(config: Any, size: int, length: int | None) -> torch.Tensor:
    limit = _setting(config, "max_target_positions", "max_position_embeddings")
    if limit is not None and limit > 0 and length is not None and length > limit:
        raise UsageError(f"This model takes at most {limit} tokens. Lower --seq-len.")
    length = length or min(_LONGEST_DEFAULT, limit if limit and limit > 0 else _LONGEST_DEFAULT)
    vocabulary = _setting(config, "vocab_size")
    # Low ids are often padding, which would be masked; some heads pool at the closing token.
    tokens = torch.randint(min(8, vocabulary - 1), vocabulary, (size, length))
    if isinstance(end := _setting(config, "eos_token_id"), int) and end < vocabulary:
        tokens[:, -1] = end
    return tokens


def _setting(config: Any, *names: str) -> Any:
    parts = [getattr(config, part, None) for part in getattr(config, "sub_configs", ())]
    found = (getattr(part, name, None) for name in names for part in (config, *parts))
    return next((value for value in found if value is not None), None)

"""A Hugging Face model with a random batch, chosen from its signature and configuration."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from retape._core.errors import UsageError
from retape._core.sizes import format_size
from retape.saved.process import free_memory

_LONGEST_DEFAULT = 512
_AUDIO_SAMPLES_PER_STEP = 320
_USUAL_HEADS = "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"


def load(name: str, dtype: torch.dtype, is_dry: bool, is_quantized: bool) -> Any:
    """Return the model. In a dry run, or from a folder with no weights, only its config is read."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for part in _parts_of(config):
            part.use_cache = False
        kind = _class_of(config)
        if not (is_dry or _has_only_config(Path(name))):
            return kind.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        if getattr(config, "quantization_config", None) and not is_quantized:
            raise UsageError(
                f"{name!r} is stored quantized, and its config alone does not say what that takes. "
                "Give --4bit to size it as bitsandbytes' NF4, or name the original model."
            )
        if not is_dry:
            _refuse_if_too_large(kind, config, dtype)
        return kind._from_config(config, dtype=dtype)
    except UsageError:
        raise
    except Exception as error:  # the hub, the config and each weight format have their own classes
        raise UsageError(f"Cannot load the model {name!r}: {_explain(error)}") from error


def _class_of(config: Any) -> Any:
    """Return the class that the config names, or else the one with the usual head for its kind."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for head in _USUAL_HEADS:
        classes = getattr(transformers, f"MODEL_FOR_{head}_MAPPING")
        if type(config) in classes:
            return _first(classes[type(config)])
    return _first(transformers.MODEL_MAPPING[type(config)])


def _first(classes: Any) -> Any:
    return classes[0] if isinstance(classes, tuple) else classes


def _has_only_config(folder: Path) -> bool:
    weights = (*folder.glob("*.safetensors*"), *folder.glob("pytorch_model*"))
    return folder.exists() and not weights


def _refuse_if_too_large(kind: Any, config: Any, dtype: torch.dtype) -> None:
    with torch.device("meta"):
        nbytes = sum(p.nbytes for p in kind._from_config(config, dtype=dtype).parameters())
    if nbytes > free_memory():
        raise UsageError(
            f"Its weights take {format_size(nbytes)}, which is more than this machine has free. "
            "Size it with --dry-run."
        )


def _explain(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it brings code of its own, which is not run. Load it in package.module:factory."
    if isinstance(error, ImportError):  # its later lines say what to install
        return " ".join(str(error).split())
    if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
        return f"its config is not plain UTF-8 JSON, as transformers needs: {error.__context__}."
    reason = str(error).strip().partition("\n")[0].rstrip(".:")
    return (
        f"{reason}. MODEL is a Hugging Face name such as distilbert/distilgpt2, a folder that "
        "save_pretrained wrote, or package.module:factory."
    )


def batch_for(model: Any, batch_size: int | None, seq_len: int | None) -> dict[str, Any]:
    main, kind = model.main_input_name, type(model).__name__
    accepted = inspect.signature(model.forward).parameters
    required = {name for name, p in accepted.items() if p.default is p.empty}
    size = batch_size or (8 if main == "pixel_values" and not _frames(model.config) else 1)
    # Two models joined into one each have a vocabulary and a length of their own.
    joined = kind.endswith("EncoderDecoderModel")
    encoder, decoder = (model.encoder, model.decoder) if joined else (model, model)
    batch: dict[str, Any] = {}
    if encoder.main_input_name in ("input_values", "input_features"):
        batch[main] = _audio(encoder, size, seq_len)
    elif main not in ("input_ids", "pixel_values"):
        raise UsageError(f"Cannot make up a {main} for this model. Give package.module:factory.")
    # A contrastive model takes both text and images.
    paired = "return_loss" in accepted and "pixel_values" in accepted
    if main == "pixel_values" or paired or "pixel_values" in required:
        batch["pixel_values"] = torch.randn(size, *_image_shape(encoder.config))
    if main == "input_ids" or ("pixel_values" in batch and "input_ids" in accepted):
        batch["input_ids"] = _tokens(encoder, size, seq_len)
        if kind.endswith("MultipleChoice"):
            batch["input_ids"] = torch.stack([batch["input_ids"], _tokens(model, size, seq_len)], 1)
    if "decoder_input_ids" in accepted and not kind.endswith("Classification"):
        longest = _LONGEST_DEFAULT if main == "input_ids" else 64
        batch["decoder_input_ids"] = _tokens(decoder, size, seq_len, longest)
    if "use_cache" in accepted:
        batch["use_cache"] = False
    if "labels" in accepted and (labels := _labels(model, batch, size)) is not None:
        batch["labels"] = labels
    return batch


def _audio(model: Any, size: int, length: int | None) -> torch.Tensor:
    config = model.config
    bins = _setting(config, "num_mel_bins")
    if model.main_input_name == "input_values":
        if bins and (frames := _setting(config, "max_length")):  # a spectrogram, cut into patches
            return torch.randn(size, frames, bins)
        return torch.randn(size, (length or 200) * _AUDIO_SAMPLES_PER_STEP)
    if width := _setting(config, "input_feat_per_channel", "feature_projection_input_dim"):
        return torch.randn(size, length or 200, width)
    bins = bins or _setting(config, "feature_size") or 80
    return torch.randn(size, bins, 2 * (_setting(config, "max_source_positions") or 500))


def _frames(config: Any) -> tuple[int, ...]:
    count = _setting(config, "num_frames")
    return (count,) if count else ()


def _image_shape(config: Any) -> tuple[int, ...]:
    if shape := (_setting(config, "pretrained_cfg") or {}).get("input_size"):  # timm's record
        return tuple(shape)
    side = _setting(config, "image_size") or 224
    sides = side if isinstance(side, list | tuple) else (side, side)
    return (*_frames(config), _setting(config, "num_channels") or 3, *sides)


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


def most_tokens(model: Any) -> int | None:
    limit = _setting(model.config, "max_target_positions", "max_position_embeddings")
    if limit is None or limit <= 0:
        return None
    for name, module in model.named_modules():
        padding = getattr(module, "padding_idx", None)
        if name.endswith(".position_embeddings") and padding is not None:
            return int(limit - padding - 1)  # positions start after the padding's, as in RoBERTa
    return int(limit)


def _tokens(
    model: Any, size: int, length: int | None, longest: int = _LONGEST_DEFAULT
) -> torch.Tensor:
    config, limit = model.config, most_tokens(model)
    is_rotary = _setting(config, "rope_parameters") is not None  # which has no table to outgrow
    if limit is not None and length is not None and length > limit and not is_rotary:
        raise UsageError(f"This model takes at most {limit} tokens. Lower --seq-len.")
    length = length or min(longest, limit or longest)
    vocabulary = _setting(config, "vocab_size")
    # Low ids are often padding, which would be masked; some heads pool at the closing token.
    tokens = torch.randint(min(8, vocabulary - 1), vocabulary, (size, length))
    if isinstance(end := _setting(config, "eos_token_id"), int) and end < vocabulary:
        tokens[:, -1] = end
    return tokens


def _parts_of(config: Any) -> list[Any]:
    parts = (getattr(config, part, None) for part in getattr(config, "sub_configs", ()))
    return [config, *(part for part in parts if part is not None)]


def _setting(config: Any, *names: str) -> Any:
    found = (getattr(part, name, None) for name in names for part in _parts_of(config))
    return next((value for value in found if value is not None), None)

"""Makes seeded inputs for a model."""

import inspect
import sys
from typing import Any

import torch

_POSITIONS = "max_position_embeddings", "max_target_positions", "n_positions", "max_seq_len"
_SAMPLES_PER_STEP = 400  # A wave gets this many samples for each token that a text would have.


def most_tokens(config: Any) -> int:
    """RoBERTa's table of positions starts with two rows that are none, and so has 514 rows for 512 tokens."""
    stated: int = next(filter(None, (getattr(config, name, None) for name in _POSITIONS)), 0)
    if stated <= 0:
        return sys.maxsize
    return stated - 2 if stated % 8 == 2 else stated


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def token_ids(model: Any, batch: int, length: int) -> torch.Tensor:
    """Special tokens lie at either end of a vocabulary, and some change what a model does, so these avoid them."""
    size = text_config(model).vocab_size
    return torch.randint(size // 8, size // 2, (batch, length))


def _text(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Every second row ends in padding."""
    ids, mask = token_ids(model, batch, length), torch.ones(batch, length, dtype=torch.int64)
    mask[1::2, length - length // 3 :] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    has_types = "token_type_ids" in inspect.signature(model.forward).parameters
    if has_types and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.randint(2, (batch, length))
    return inputs


def _image_size(model: Any) -> tuple[int, int]:
    size = getattr(getattr(model.config, "encoder", model.config), "image_size", 224)
    return (size, size) if isinstance(size, int) else tuple(size)


def encoder_inputs(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    name, config = model.main_input_name, getattr(model.config, "encoder", model.config)
    if name == "input_ids":
        return _text(model, batch, length)
    if name == "pixel_values":
        return {name: torch.randn(batch, getattr(config, "num_channels", 3), *_image_size(model))}
    if name == "input_values":
        return {name: torch.randn(batch, _SAMPLES_PER_STEP * (length + 1))}
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return {name: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
    raise NotImplementedError(f'the shape of its input "{name}" is not known')

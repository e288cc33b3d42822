"""Long rope has one table of frequencies up to the model's original context, and another beyond it."""

from typing import Any

import torch

from .samples import text_config


def _long_ropes(model: Any) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) == "longrope"]


def long_rope_threshold(model: Any) -> int | None:
    if not _long_ropes(model):
        return None
    config, name = text_config(model), "original_max_position_embeddings"
    stated = (getattr(config, "rope_parameters", None) or {}).get(name) or getattr(config, name, None)
    return int(stated or config.max_position_embeddings)


class LongRope:
    """Takes the choice of table from the model, which makes it in a way that a trace can't record."""

    def __init__(self, model: Any) -> None:
        self._threshold = long_rope_threshold(model) or 0
        self._tables = {x: [self._table(x, last) for last in (self._threshold, 0)] for x in _long_ropes(model)}
        for module, (_, short) in self._tables.items():
            del module.inv_freq  # It is no longer a buffer.
            module.rope_type, module.inv_freq = "default", short

    @staticmethod
    def _table(module: Any, position: int) -> torch.Tensor:
        module(torch.zeros(1), torch.tensor([[position]]))
        return module.inv_freq.clone()

    def choose(self, length: torch.Tensor) -> None:
        for module, (long, short) in self._tables.items():
            module.inv_freq = torch.where(length > self._threshold, long, short)

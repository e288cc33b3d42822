"""Passes a cache of transformers in and out of a graph, as named tensors."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

_KINDS = {"keys": "key", "values": "value", "conv_states": "conv", "recurrent_states": "recurrent"}


def _slots(cache: Any, side: str = "") -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Yields each tensor's name, such as "0.key", with the dict that holds it and its key there."""
    if isinstance(cache, EncoderDecoderCache):
        yield from _slots(cache.self_attention_cache, "decoder.")
        yield from _slots(cache.cross_attention_cache, "encoder.")
        return
    for number, layer in enumerate(cache.layers):
        for attribute, kind in _KINDS.items():
            held = getattr(layer, attribute, None)
            if isinstance(held, torch.Tensor):
                yield f"{number}.{side}{kind}", vars(layer), attribute
            elif isinstance(held, dict):
                yield from ((f"{number}.{side}{kind}{key or ''}", held, key) for key in held if held[key] is not None)


def tensors_of(cache: Any) -> dict[str, torch.Tensor]:
    return {name: holder[key] for name, holder, key in _slots(cache)}


def grows(name: str) -> bool:
    return name.endswith((".key", ".value"))


def past_length(tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return torch.as_tensor(next((x.shape[2] for name, x in tensors.items() if grows(name)), 0))


def with_tensors(cache: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Returns a copy of the cache that holds these tensors. A layer updates its fixed-shape state in place."""
    filled = copy.deepcopy(cache)
    for name, holder, key in _slots(filled):
        holder[key] = tensors[name] if grows(name) else tensors[name].clone()
    for layer in getattr(filled, "layers", ()):
        if hasattr(layer, "cumulative_length_linear"):  # A layer without keys counts the tokens by itself.
            layer.cumulative_length_linear = past_length(tensors).clone()
    return filled


def keep_all_positions(cache: Any) -> None:
    """Makes the layers with a sliding window keep every key, so that the window is in the mask alone."""
    layers = getattr(cache, "self_attention_cache", cache).layers
    for number, layer in enumerate(layers):
        if type(layer).__name__ == "DynamicSlidingWindowLayer":
            layers[number] = DynamicLayer()
            if layer.keys is not None:
                layers[number].update(layer.keys, layer.values)

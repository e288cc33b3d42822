"""Describes a model as the graphs that the converter takes, which are functions of named tensors."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from .caches import grows, keep_all_positions, past_length, tensors_of, with_tensors
from .rope import LongRope
from .samples import encoder_inputs, token_ids

Tensors = dict[str, torch.Tensor]
_PAST, _PRESENT = "past_key_values.", "present."
_OPEN_AXIS = {"input_values": "samples", "encoder_attention_mask": "encoder_sequence"}
# The traced lengths differ from each other and from 1, so that no special case is recorded.
_BATCH, _PAST_TOKENS, _NEW_TOKENS, _SOURCE_TOKENS = 2, 3, 5, 7


@dataclass(frozen=True)
class Graph:
    file: str
    function: Callable[[Tensors], Tensors]
    example: Tensors
    open_axes: Mapping[str, Mapping[int, str]]


def _open_axes(inputs: Tensors, sequence: str) -> dict[str, dict[int, str]]:
    def lengths(name: str) -> dict[int, str]:
        if name.startswith(_PAST):
            if ".encoder." in name:
                return {2: "encoder_sequence"} if "encoder_attention_mask" in inputs else {}
            return {2: "past_sequence"} if grows(name) else {}
        return {} if name in ("pixel_values", "input_features") else {1: _OPEN_AXIS.get(name, sequence)}

    return {name: {0: "batch", **lengths(name)} for name in inputs}


def _graph(file: str, function: Callable[[Tensors], Tensors], example: Tensors, sequence: str = "sequence") -> Graph:
    return Graph(file, function, example, _open_axes(example, sequence))


def _prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: x for name, x in tensors.items()}


def _first_cache(model: Any, **inputs: Any) -> Any:
    """Returns the cache that the model makes for itself, which shows what state each layer has."""
    cache = next((x for x in model(**inputs, use_cache=True).values() if isinstance(x, Cache)), None)
    if cache is None or not hasattr(getattr(cache, "self_attention_cache", cache), "layers"):
        name, release = type(model).__name__, transformers.__version__
        raise NotImplementedError(f"{name} has a cache of its own kind in transformers {release}")
    keep_all_positions(cache)
    return cache


def empty_state(model: Any, batch: int) -> Tensors:
    """Returns the decoder's inputs of past state, as they are at the start of a sequence."""
    ids = token_ids(model, 1, _PAST_TOKENS)
    if model.config.is_encoder_decoder:
        cache = _first_cache(model, **encoder_inputs(model, 1, _SOURCE_TOKENS), decoder_input_ids=ids)
    else:
        cache = _first_cache(model, input_ids=ids)
    held = {name: x[:, :, :0] if grows(name) else x for name, x in tensors_of(cache).items()}
    return {_PAST + name: x.new_zeros(batch, *x.shape[1:]) for name, x in held.items() if ".encoder." not in name}


def _step(model: Any, template: Any, inputs: Tensors, **arguments: Any) -> Tensors:
    cache = with_tensors(template, {name.removeprefix(_PAST): x for name, x in inputs.items()})
    parameters = inspect.signature(model.forward).parameters
    keyword = next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
    logits = model(**arguments, **{keyword: cache}, use_cache=True).logits
    presents = {name: x for name, x in tensors_of(cache).items() if ".encoder." not in name}
    return {"logits": logits, **_prefixed(_PRESENT, presents)}


def _decoder(model: Any) -> list[Graph]:
    cache = _first_cache(model, input_ids=token_ids(model, _BATCH, _PAST_TOKENS))
    tokens, graphs = {"input_ids": token_ids(model, _BATCH, _NEW_TOKENS)}, []

    def embed(inputs: Tensors) -> Tensors:
        return {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}

    if hasattr(model.config, "vision_config"):  # The caller puts an image's embeddings among those of the text.
        graphs, tokens = [_graph("embed_tokens.onnx", embed, tokens)], embed(tokens)

    rope, (token_input,) = LongRope(model), tokens

    def decode(inputs: Tensors) -> Tensors:
        rope.choose(past_length(inputs) + inputs[token_input].shape[1])
        return _step(model, cache, inputs, **{token_input: inputs[token_input]})

    return [*graphs, _graph("model.onnx", decode, tokens | _prefixed(_PAST, tensors_of(cache)))]


def _encoder_decoder(model: Any) -> list[Graph]:
    source, start = encoder_inputs(model, _BATCH, _SOURCE_TOKENS), token_ids(model, _BATCH, _PAST_TOKENS)
    cache = _first_cache(model, **source, decoder_input_ids=start)
    width = model.get_encoder()(**source)[0].shape[-1]

    def encode(inputs: Tensors) -> Tensors:
        """The decoder's first step projects the encoder's states. The rest of that step is dead code."""
        ids = start[:1].expand(next(iter(inputs.values())).shape[0], -1)
        held = tensors_of(_first_cache(model, **inputs, decoder_input_ids=ids))
        return _prefixed(_PRESENT, {name: x for name, x in held.items() if ".encoder." in name})

    def decode(inputs: Tensors) -> Tensors:
        batch, _, length, _ = inputs[f"{_PAST}0.encoder.key"].shape
        states = BaseModelOutput(torch.zeros(batch, length, width))  # With a full cache, only their shape is read.
        mask = {"attention_mask": inputs["encoder_attention_mask"]} if "attention_mask" in source else {}
        return _step(model, cache, inputs, decoder_input_ids=inputs["input_ids"], encoder_outputs=states, **mask)

    example = {"input_ids": token_ids(model, _BATCH, _NEW_TOKENS)}
    example |= {"encoder_attention_mask": source["attention_mask"]} if "attention_mask" in source else {}
    return [
        _graph("encoder_model.onnx", encode, source, "encoder_sequence"),
        _graph("decoder_with_past_model.onnx", decode, example | _prefixed(_PAST, tensors_of(cache))),
    ]


def plain_outputs(model: Any, inputs: Tensors) -> Tensors:
    """Returns a task's logits and the like, or a bare model's hidden states."""
    outputs = {name: x for name, x in model(**inputs).items() if isinstance(x, torch.Tensor)}
    is_task = any("logits" in name for name in outputs)
    return {name: x for name, x in outputs.items() if not (is_task and name.endswith("hidden_state"))}


def graphs_of(model: Any) -> list[Graph]:
    if model.can_generate():
        return _encoder_decoder(model) if model.config.is_encoder_decoder else _decoder(model)
    return [_graph("model.onnx", lambda x: plain_outputs(model, x), encoder_inputs(model, _BATCH, _SOURCE_TOKENS))]

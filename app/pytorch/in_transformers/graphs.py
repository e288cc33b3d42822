"""Describes a model as the graphs that the converter takes, which are functions of named tensors."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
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
    outputs: Sequence[str]
    sequence: str | None = "sequence"  # The name of the tokens' axis, or None if a call takes one token.

    def _lengths(self, name: str) -> dict[int, str]:
        if not name.startswith(_PAST):
            is_image = name in ("pixel_values", "input_features")
            return {1: _OPEN_AXIS.get(name, self.sequence)} if self.sequence and not is_image else {}
        if _is_cross(name):
            return {2: "encoder_sequence"} if "encoder_attention_mask" in self.example else {}
        return {2: "past_sequence"} if grows(name) else {}

    @property
    def open_axes(self) -> dict[str, dict[int, str]]:
        return {name: {0: "batch", **self._lengths(name)} for name in self.example}

    @property
    def empty_state(self) -> Tensors:
        """A decoder's past state at the start of one sequence."""
        own = {name: x for name, x in self.example.items() if name.startswith(_PAST) and not _is_cross(name)}
        return {name: torch.zeros_like(x[:1, :, :0] if grows(name) else x[:1]) for name, x in own.items()}


def _is_cross(name: str) -> bool:
    return ".encoder." in name


def _pasts(cache: Any) -> Tensors:
    return {_PAST + name: x for name, x in tensors_of(cache).items()}


def _presents(cache: Any, are_cross: bool = False) -> Tensors:
    return {_PRESENT + name: x for name, x in tensors_of(cache).items() if _is_cross(name) == are_cross}


def _cache_in(outputs: Any) -> Any:
    """Returns the cache that a model made for itself, which shows what state each layer has."""
    cache = next((x for x in outputs.values() if isinstance(x, Cache)), None)
    if cache is None or not hasattr(getattr(cache, "self_attention_cache", cache), "layers"):
        raise NotImplementedError(f"in transformers {transformers.__version__}, it has a cache of its own kind")
    keep_all_positions(cache)
    return cache


def _step(model: Any, template: Any, inputs: Tensors, **arguments: Any) -> Tensors:
    cache = with_tensors(template, {name.removeprefix(_PAST): x for name, x in inputs.items()})
    parameters = inspect.signature(model.forward).parameters
    keyword = next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
    return {"logits": model(**arguments, **{keyword: cache}, use_cache=True).logits, **_presents(cache)}


def _decoder_cache(model: Any) -> Any:
    return _cache_in(model(input_ids=token_ids(model, _BATCH, _PAST_TOKENS), use_cache=True))


def takes_one_token(model: Any) -> bool:
    """True for a decoder with a recurrence, such as Mamba's. Its loop over the tokens can't be traced."""
    return not model.config.is_encoder_decoder and any("recurrent" in x for x in tensors_of(_decoder_cache(model)))


def _decoder(model: Any) -> list[Graph]:
    cache, sequence = _decoder_cache(model), None if takes_one_token(model) else "sequence"
    tokens, graphs = {"input_ids": token_ids(model, _BATCH, _NEW_TOKENS if sequence else 1)}, []

    def embed(inputs: Tensors) -> Tensors:
        return {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}

    if hasattr(model.config, "vision_config"):  # The caller puts an image's embeddings among those of the text.
        graphs, tokens = [Graph("embed_tokens.onnx", embed, tokens, ["inputs_embeds"])], embed(tokens)
    rope, (token_input,) = LongRope(model), tokens

    def decode(inputs: Tensors) -> Tensors:
        rope.choose(past_length(inputs) + inputs[token_input].shape[1])
        return _step(model, cache, inputs, **{token_input: inputs[token_input]})

    return [*graphs, Graph("model.onnx", decode, tokens | _pasts(cache), ["logits", *_presents(cache)], sequence)]


def _encoder_decoder(model: Any) -> list[Graph]:
    source, start = encoder_inputs(model, _BATCH, _SOURCE_TOKENS), token_ids(model, _BATCH, _PAST_TOKENS)
    first = model(**source, decoder_input_ids=start, use_cache=True)
    cache, width = _cache_in(first), first.encoder_last_hidden_state.shape[-1]

    def encode(inputs: Tensors) -> Tensors:
        """The decoder's first step projects the encoder's states. The rest of that step is dead code."""
        ids = start[:1].expand(next(iter(inputs.values())).shape[0], -1)
        return _presents(_cache_in(model(**inputs, decoder_input_ids=ids, use_cache=True)), are_cross=True)

    def decode(inputs: Tensors) -> Tensors:
        batch, _, length, _ = inputs[f"{_PAST}0.encoder.key"].shape
        states = BaseModelOutput(torch.zeros(batch, length, width))  # With a full cache, only their shape is read.
        mask = {"attention_mask": inputs["encoder_attention_mask"]} if "attention_mask" in source else {}
        return _step(model, cache, inputs, decoder_input_ids=inputs["input_ids"], encoder_outputs=states, **mask)

    example = {"input_ids": token_ids(model, _BATCH, _NEW_TOKENS)}
    example |= {"encoder_attention_mask": source["attention_mask"]} if "attention_mask" in source else {}
    return [
        Graph("encoder_model.onnx", encode, source, list(_presents(cache, are_cross=True)), "encoder_sequence"),
        Graph("decoder_with_past_model.onnx", decode, example | _pasts(cache), ["logits", *_presents(cache)]),
    ]


def plain_outputs(model: Any, inputs: Tensors) -> Tensors:
    """Returns a task's logits and the like, or a bare model's hidden states."""
    outputs = {name: x for name, x in model(**inputs).items() if isinstance(x, torch.Tensor)}
    is_task = any("logits" in name for name in outputs)
    return {name: x for name, x in outputs.items() if not (is_task and name.endswith("hidden_state"))}


def graphs_of(model: Any) -> list[Graph]:
    """A generative model's decoder comes last."""
    if model.can_generate():
        return _encoder_decoder(model) if model.config.is_encoder_decoder else _decoder(model)
    function, example = partial(plain_outputs, model), encoder_inputs(model, _BATCH, _SOURCE_TOKENS)
    return [Graph("model.onnx", function, example, list(function(example)))]

"""Describes a bundle to onnxruntime-genai, as a pipeline of graphs around a KV cache that it updates in place."""

from collections.abc import Mapping, Sequence
from typing import Any

from converters.ir import Graph, TensorType, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.types import I32
from converters.manifest import QnnStep
from converters.manifest.language import (
    COUNT,
    DECODE,
    LOGITS,
    PAST,
    POSITION,
    PREFILL,
    PRESENT,
    TOKEN_IDS,
    LanguageModel,
)

_IDS, _WINDOW_END, _CAPACITY = "input_ids", "past_seq_len", "total_seq_len"
_PADDING = -1  # The id with which it fills a prompt's last chunk. A model's own may occur in prompts.

Steps = Sequence[tuple[QnnStep, Graph]]


def adapter(rows: int) -> Graph:
    """Turns that runtime's inputs into an entry point's. It tells where a chunk ends, with its padding."""
    shapes = {_IDS: (1, rows), _WINDOW_END: (1, 1), _CAPACITY: (1,)}
    inputs = {name: parameter(TensorType(I32, shape)) for name, shape in shapes.items()}
    with building():
        ids = inputs[_IDS].reshape((rows,))
        outputs = {TOKEN_IDS: ops.maximum(ids, 0), POSITION: inputs[_WINDOW_END].reshape(()) - constant(rows - 1, I32)}
        outputs |= {COUNT: ops.sum_((ids > _PADDING).astype(I32), [0]).reshape(())} if rows > 1 else {}
    return Graph(inputs, outputs)


def cache_shape(language: LanguageModel, steps: Steps) -> tuple[int, int, int] | None:
    """Returns the layers, KV heads and width of the cache, or None if that runtime can't drive the model."""
    caches = {name: x for _, graph in steps for name, x in graph.inputs.items() if name.startswith(PAST)}
    is_plain = not (language.encoder or language.embedding_width or language.is_recurrent or language.long_rope_after)
    has_settings = language.prefill_chunk > 1 and language.stop_tokens
    if not (is_plain and has_settings) or len(shapes := {x.static_shape for x in caches.values()}) != 1:
        return None
    _, heads, _, width = shapes.pop()
    return len(caches) // 2, heads, width


def config(
    language: LanguageModel, shape: tuple[int, int, int], calls: Mapping[str, Steps], provider: Mapping[str, str]
) -> dict[str, Any]:
    """Returns genai_config.json. `calls` has the steps of each entry point, for the whole context."""

    def stage(entry: str, step: QnnStep, graph: Graph) -> dict[str, Any]:
        files = {"filename": step.file, "inputs": list(graph.inputs), "outputs": list(graph.outputs)}
        own = {"session_options": {"provider_options": [{"QNN": dict(provider)}] if step.compiled_from else []}}
        return files | own | {"run_on_prompt": entry == PREFILL, "run_on_token_gen": entry == DECODE}

    layers, heads, width = shape
    pipeline = {step.file.removesuffix(".onnx"): stage(entry, step, x) for entry in calls for step, x in calls[entry]}
    window = {"window_size": language.prefill_chunk, "alignment": "left", "slide_key_value_cache": False}
    inputs = {"input_ids": _IDS, "past_sequence_length": _WINDOW_END, "total_sequence_length": _CAPACITY}
    decoder = {
        "num_hidden_layers": layers,
        "num_key_value_heads": heads,
        "head_size": width,
        "sliding_window": window,
        "inputs": inputs | {f"past_{kind}_names": f"{PAST}%d.{kind}" for kind in ("key", "value")},
        "outputs": {"logits": LOGITS} | {f"present_{kind}_names": f"{PRESENT}%d.{kind}" for kind in ("key", "value")},
        "pipeline": [pipeline],
    }
    model = {
        "type": "decoder-pipeline",
        "context_length": language.context_length,
        "vocab_size": language.vocabulary,
        "pad_token_id": _PADDING,
        "eos_token_id": language.stop_tokens,
        "decoder": decoder,
    }
    return {"model": model, "search": {"max_length": language.context_length, "past_present_share_buffer": True}}

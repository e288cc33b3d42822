"""Prepares a decoder's KV caches for the option `llm`."""

import onnx

from converters.formats.onnx.loading import all_nodes

_WINDOWED = "sliding_window_cache"


def has_windowed_caches(model: onnx.ModelProto) -> bool:
    return any(x.name == _WINDOWED for node in all_nodes(model) for x in node.attribute)


def keep_whole_caches(model: onnx.ModelProto) -> None:
    """Makes sliding-window layers keep their whole KV cache, in place. onnxruntime-genai has them drop the tokens
    outside the window. Keeping those changes no logit.
    """
    for node in all_nodes(model):
        for attribute in [x for x in node.attribute if x.name == _WINDOWED]:
            node.attribute.remove(attribute)

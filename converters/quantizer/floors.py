"""The least precision of each layer: what the user asked for, and what is known to go wrong in 8 bits."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Graph, Origin, ops
from converters.ir.symbols import Size, most_of
from converters.options import KEPT_FLOAT, Options, suggestion
from converters.quantizer.calibration import Calibrated
from converters.quantizer.layers import Layer, Layers
from converters.quantizer.plan import FLOAT

_MOST_KEYS_IN_8_BITS = 128


class Floor(NamedTuple):
    bits: int
    reason: str | None = None


def matches(pattern: str, origin: Origin) -> bool:
    """True if a pattern names a node. An exact name is tried first, since brackets mean something else in a pattern."""
    return pattern in (origin.node, origin.op) or fnmatchcase(origin.node, pattern)


def require_matches(options: Options, graph: Graph) -> None:
    nodes, found = list(dict.fromkeys(origin for op in graph.all_ops for origin in op.origins)), []
    for option, patterns in (("keep_float", options.keep_float), ("keep_16bit", options.keep_16bit)):
        for pattern in (one for one in patterns if not any(matches(one, node) for node in nodes)):
            nearest = suggestion(pattern, (node.node for node in nodes)).partition("Known:")[0].strip()
            hint = nearest or 'Give a name, an operator such as "Softmax", or a pattern such as "*/layer.0/*".'
            found.append(error(Code.INVALID_OPTION, f'Option "{option}": no node matches "{pattern}".', hint))
    if found:
        raise ConversionError(*found)


def named_layers(layers: Layers, patterns: Iterable[str]) -> frozenset[Layer]:
    """Returns the layers that the patterns name. Naming a node that only moves or scales data names its readers."""

    def is_named(origins: Iterable[Origin]) -> bool:
        return any(matches(pattern, origin) for origin in origins for pattern in patterns)

    own = {origin for layer in layers.all for origin in layer.origins}
    found = set()
    for layer in layers.all:
        views = [origin for x in layer.reads for view in layers.views_behind(x) for origin in view.origins]
        if is_named(layer.origins) or is_named(set(views) - own):
            found.add(layer)
    return frozenset(found)


def _residual_stream(layers: Layers) -> set[Layer]:
    """Returns the norms and the sums that lead to them, where transformers have 100-fold outliers."""
    found = {layer for layer in layers.all if layer.kind == "norm"}
    for layer in reversed(layers.all):
        is_sum = layer.core.prim in (ops.add, ops.concat) and layer.kind in ("arithmetic", "join")
        if is_sum and any(reader in found for reader, _ in layers.readers.get(layer.result, ())):
            found.add(layer)
    return found


def _coordinate_arithmetic(layers: Layers) -> set[Layer]:
    """Returns the layers that compute a grid sample's coordinates, after the last product or norm."""
    found: set[Layer] = set()
    for layer in reversed(layers.all):
        readers = layers.readers.get(layer.result, ())
        is_plain = layer.kind in ("arithmetic", "unary", "join") and layer.points is None
        if is_plain and any(x is reader.points or reader in found for reader, x in readers):
            found.add(layer)
    return found


def _weighs_many_keys(layer: Layer, layers: Layers) -> bool:
    """True for attention's second product, if an open dimension can make its rows far longer than the samples'."""
    if layer.core.prim is not ops.matmul or not isinstance(keys := layer.core.operands[0].shape[-1], Size):
        return False
    before = layers.by_result.get(layers.root(layer.core.operands[0])[0])
    return before is not None and before.kind == "softmax" and most_of(keys) > _MOST_KEYS_IN_8_BITS


def floors_of(calibrated: Calibrated, options: Options, integer_edges: bool) -> dict[Layer, Floor]:
    layers = calibrated.layers
    kept_float, kept_wide = (named_layers(layers, patterns) for patterns in (options.keep_float, options.keep_16bit))
    stream, coordinates = _residual_stream(layers), _coordinate_arithmetic(layers)
    divided = {x for op in layers.dividing for x in op.operands}

    def floor(layer: Layer) -> Floor:
        joins_unlike = calibrated.has_unlike_parts(layer) and layer.result in layers.delivered
        if reason := calibrated.why_float(layer):
            return Floor(FLOAT, reason)
        if layer in kept_float:
            return Floor(FLOAT, KEPT_FLOAT)
        if joins_unlike and not integer_edges:
            return Floor(FLOAT, "it joins outputs of unlike ranges, which keep their own scales")
        if options.quantize == "w8a16":
            return Floor(16)
        if layer in kept_wide:
            return Floor(16, "keep_16bit names it")
        if joins_unlike:
            return Floor(16, "it joins outputs of unlike ranges, which must share a scale")
        if layer.kind == "softmax" and not layers.wide_softmaxes.isdisjoint(layer.origins):
            return Floor(16, "its logits include a mask that may take any value")
        if _weighs_many_keys(layer, layers):
            return Floor(16, "it reads attention weights, which at the greatest length are smaller than an 8-bit step")
        if layer in stream:
            return Floor(16, "it is a norm or leads to one, where a few values dwarf the rest")
        if layer.result in layers.dividing or (layer.kind == "unary" and layer.result in divided):
            return Floor(16, "a few channels of this activation function dwarf the rest, until they are evened out")
        if layer in coordinates:
            return Floor(16, "it computes the coordinates of a grid sample")
        return Floor(8)

    return {layer: floor(layer) for layer in layers.all}

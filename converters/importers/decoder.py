"""Reads a model as a decoder: finds what each input and output is for, and imports it with its lengths open."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, error, first_few
from converters.importers.signature import DeclaredInput
from converters.importers.source import Source
from converters.ir import Array, DType, Graph, TensorType, Trait, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.graph import in_order
from converters.ir.symbols import Dim
from converters.ir.types import I32, I64, is_float, is_integer
from converters.passes.decoder.attention import WITHOUT_LLM
from converters.passes.decoder.lengths import Lengths
from converters.passes.poison import poisoned_unless

_MASK, _POSITIONS, _HAS_PAST = "attention_mask", ("position_ids", "cache_position"), "use_cache_branch"
_EXPORT = "Export it with onnxruntime-genai's model builder, or with Optimum's task text-generation-with-past."


def not_a_decoder(reason: str, hint: str = _EXPORT) -> ConversionError:
    return ConversionError(error(Code.NOT_A_DECODER, f"The model is not a decoder with a KV cache: {reason}.", hint))


def _computed(one: DeclaredInput, past: Dim, tokens: Dim) -> Value:
    """Computes a mask or positions from the lengths, as for one sequence without padding."""
    if one.name == _HAS_PAST:
        return ops.full([1] * len(one.dims or ()), past != 0, one.dtype)
    if one.name == _MASK:
        return ops.full((1, past + tokens), 1, one.dtype)
    positions = ops.iota((tokens,), 0, one.dtype) + constant(past, one.dtype)
    return positions if len(one.dims or ()) == 1 else positions.reshape((1, tokens))


@dataclass(frozen=True)
class Cache:
    dtype: DType
    heads: int
    width: int

    def type(self, length: Dim) -> TensorType:
        return TensorType(self.dtype, (1, self.heads, length, self.width))


@dataclass(frozen=True)
class DecoderInputs:
    ids: DeclaredInput
    computed: Sequence[DeclaredInput]
    caches: Mapping[str, Cache]

    @property
    def takes_one_token(self) -> bool:
        return (self.ids.dims or ())[-1] == 1

    def values(self, past: Dim, tokens: Dim) -> dict[str, Value]:
        with building():
            return {
                self.ids.name: parameter(TensorType(self.ids.dtype, (1, tokens))),
                **{one.name: _computed(one, past, tokens) for one in self.computed},
                **{name: parameter(cache.type(past)) for name, cache in self.caches.items()},
            }


@dataclass(frozen=True)
class Decoder:
    inputs: DecoderInputs
    logits: str
    presents: Mapping[str, str]  # For each cache among the inputs, the output that is its next value.
    lengths: Lengths
    watched: Mapping[str, int] = field(
        default_factory=dict
    )  # Inner tensors that are outputs too, and their token axis.

    def without_computed_inputs(self) -> "Decoder":
        """The imported graph computes the mask and the positions itself, so its export does not take them."""
        return replace(self, inputs=replace(self.inputs, computed=()))

    def with_computed_inputs(self, graph: Graph) -> Graph:
        """Takes the mask and the positions as the source does. The logits are NaN unless they are one sequence's."""
        inputs, logits = dict(graph.inputs), graph.outputs[self.logits]
        with building():
            for one in self.inputs.computed:
                wanted = _computed(one, self.lengths.past, self.lengths.tokens)
                inputs[one.name] = parameter(wanted.type)
                agrees = ops.equal(inputs[one.name].astype(I64), wanted.astype(I64)).astype(I32)
                logits = poisoned_unless(
                    ops.reduce(agrees, kind="min", axes=range(agrees.rank)).reshape(()) > 0, logits, math.nan
                )
        return Graph(inputs, {**graph.outputs, self.logits: logits})

    def feeds(self, tokens: Sequence[int], past: int, earlier: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the inputs for the source's runtime. `earlier` has the previous call's outputs, if any."""
        feeds = {one.name: np.array(_computed(one, past, len(tokens)).array) for one in self.inputs.computed}
        for name, cache in self.inputs.caches.items():
            feeds[name] = earlier[self.presents[name]] if past else np.zeros(cache.type(0).static_shape, cache.dtype)
        return feeds | {self.inputs.ids.name: np.array([tokens], self.inputs.ids.dtype)}


def _is_cache(one: DeclaredInput) -> bool:
    return is_float(one.dtype) and len(one.dims or ()) == 4


def _is_computed(one: DeclaredInput) -> bool:
    return one.name == _HAS_PAST or (one.name in (_MASK, *_POSITIONS) and len(one.dims or ()) in (1, 2))


def _sorted_inputs(source: Source) -> tuple[DeclaredInput, list[DeclaredInput], list[DeclaredInput]]:
    caches, computed = (list(filter(test, source.inputs)) for test in (_is_cache, _is_computed))
    others = [one for one in source.inputs if one not in (*caches, *computed)]
    ids = next((one for one in others if is_integer(one.dtype) and len(one.dims or ()) == 2), None)
    if ids is None:
        raise not_a_decoder("no input takes token ids, as integers [batch, tokens]")
    if not caches:
        raise not_a_decoder("no input takes past keys and values, as floats [batch, heads, past, width]")
    if unknown := [str(one) for one in others if one is not ids]:
        hint = f'An input that never changes can be given in "fixed_inputs". {WITHOUT_LLM}'
        raise not_a_decoder(f"it also takes {first_few(unknown)}", hint)
    if fixed := next((one for one in caches if isinstance((one.dims or ())[2], int)), None):
        raise not_a_decoder(f"its cache {fixed} has a fixed length on axis 2", f"Export it with that open. {_EXPORT}")
    if isinstance(length := (ids.dims or ())[1], int) and length > 1:
        raise not_a_decoder(f"{ids} takes a fixed number of tokens", f"Export it with that open. {_EXPORT}")
    return ids, computed, caches


def _stated_sizes(one: DeclaredInput, dims: Mapping[str, int]) -> list[int | None]:
    """Returns a cache's number of KV heads and head size, where they are known."""
    return [dims.get(dim) if isinstance(dim, str) else dim for dim in (one.dims or ())[1::2]]


def _decoder_inputs(source: Source, dims: Mapping[str, int]) -> DecoderInputs:
    ids, computed, declared = _sorted_inputs(source)
    sizes = {one.name: _stated_sizes(one, dims) for one in declared}

    def with_sizes(heads: int, width: int) -> DecoderInputs:
        caches = {x.name: Cache(x.dtype, sizes[x.name][0] or heads, sizes[x.name][1] or width) for x in declared}
        return DecoderInputs(ids, computed, caches)

    if (vague := next((one for one in declared if None in sizes[one.name]), None)) is None:
        return with_sizes(0, 0)
    # onnxruntime-genai leaves the width open. With no past, the outputs tell it.
    graph, _ = source.import_from(with_sizes(1, 1).values(past=0, tokens=1))
    shapes = {x.static_shape[1::2] for x in graph.outputs.values() if x.rank == 4} if graph else set()
    if len(shapes) != 1:
        flags = " ".join(f"--dim {dim}=N" for dim in (vague.dims or ())[1::2] if isinstance(dim, str))
        message = f"The heads and the width of the cache {vague} are not known."
        raise ConversionError(error(Code.UNBOUND_DIMENSION, message, f"Pass {flags}." if flags else _EXPORT))
    return with_sizes(*shapes.pop())


def _presents(graph: Graph, caches: Sequence[str]) -> dict[str, str]:
    def computes(op: Value) -> bool:
        return Trait.MOVEMENT not in op.prim.traits and op.prim not in (ops.concat, ops.convert)

    names = {graph.inputs[name]: name for name in caches}
    found = {names[x]: name for name, y in graph.outputs.items() for x in in_order([y], computes) if x in names}
    if missing := [f'"{name}"' for name in caches if name not in found]:
        raise not_a_decoder(f"no output gives {first_few(missing)} with the new tokens appended")
    return found


def import_decoder(
    source: Source, dims: Mapping[str, int], context: int, chunk: int, for_export: bool
) -> tuple[Decoder, Graph, list[Diagnostic]]:
    """Imports a decoder with its lengths open. Raises ConversionError if the model is not one."""
    if source.onnx_file is None:
        raise ConversionError(error(Code.NOT_A_DECODER, 'Option "llm" takes ONNX models only.', _EXPORT))
    inputs = _decoder_inputs(source, dims)
    most = 1 if inputs.takes_one_token else context
    lengths = Lengths(context, min(chunk, most), most if for_export else min(chunk, most))
    graph, found = source.import_from(inputs.values(lengths.past, lengths.tokens))
    if graph is None or any(one.severity == "error" for one in found):
        raise ConversionError(*found)
    presents = _presents(graph, list(inputs.caches))
    others = [name for name in graph.outputs if name not in presents.values()]
    logits = "logits" if "logits" in others else next(iter(others), None)
    if logits is None or not is_float((scores := graph.outputs[logits]).dtype) or not isinstance(scores.shape[-1], int):
        raise not_a_decoder("no output gives logits, as floats [batch, tokens, vocabulary]")
    return Decoder(inputs, logits, presents, lengths), graph, found

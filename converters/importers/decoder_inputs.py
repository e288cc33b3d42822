"""Finds what each input of a decoder is for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from converters.diagnostics import Code, ConversionError, error, first_few
from converters.importers.signature import DeclaredInput
from converters.importers.source import Source
from converters.ir import DType, StaticShape, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.symbols import Dim
from converters.ir.types import is_float, is_integer
from converters.passes.decoder.attention import WITHOUT_LLM

MASK, POSITIONS, HAS_PAST = "attention_mask", ("position_ids", "cache_position"), "use_cache_branch"
EMBEDDINGS_INPUT = "inputs_embeds"
# An encoder-decoder is read as one decoder that also takes the encoder's input, under one of these names.
SOURCE_INPUTS = {"tokens": "encoder_input_ids", "audio": "encoder_audio", "tensor": "encoder_input"}
EXPORT = "Give `lowerdeck convert` the model's Hugging Face name or folder, and it exports the model itself."


def not_a_decoder(reason: str, hint: str = EXPORT) -> ConversionError:
    return ConversionError(error(Code.NOT_A_DECODER, f"The model is not a decoder with a KV cache: {reason}.", hint))


def present_name(past: str) -> str:
    """Returns the name that exporters give to the next value of a cache or a state."""
    return re.sub("^past(_key_values)?", "present", past)


def computed_input(one: DeclaredInput, past: Dim, tokens: Dim) -> Value:
    """Computes a mask or positions from the lengths, as for one sequence without padding."""
    if one.name == HAS_PAST:
        return ops.full([1] * len(one.dims or ()), past != 0, one.dtype)
    if one.name == MASK:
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
    recurrent: Mapping[str, TensorType] = field(default_factory=dict)  # State of a fixed shape, which starts as zeros.
    embeddings: DeclaredInput | None = None
    source: DeclaredInput | None = None  # The encoder's input. Only the length of its tokens is open.

    @property
    def takes_one_token(self) -> bool:
        return (self.ids.dims or ())[-1] == 1

    @property
    def embedding_width(self) -> int | None:
        return _sizes(self.embeddings, 2)[0] if self.embeddings else None

    @property
    def has_source_tokens(self) -> bool:
        return self.source is not None and self.source.name == SOURCE_INPUTS["tokens"]

    def source_shape(self, tokens: Dim) -> tuple[Dim, ...]:
        assert self.source
        return (1, tokens) if self.has_source_tokens else (1, *_sizes(self.source, 1))

    def values(self, past: Dim, tokens: Dim, source_tokens: Dim) -> dict[str, Value]:
        types = {self.ids.name: TensorType(self.ids.dtype, (1, tokens)), **self.recurrent}
        types |= {name: cache.type(past) for name, cache in self.caches.items()}
        if self.embeddings and (width := self.embedding_width):
            types[self.embeddings.name] = TensorType(self.embeddings.dtype, (1, tokens, width))
        if self.source:
            types[self.source.name] = TensorType(self.source.dtype, self.source_shape(source_tokens))
        with building():
            computed = {one.name: computed_input(one, past, tokens) for one in self.computed}
        return {name: parameter(type) for name, type in types.items()} | computed


def _sizes(one: DeclaredInput, first_axis: int) -> StaticShape:
    sizes = (one.dims or ())[first_axis:]
    if one.dims is None or not all(isinstance(size, int) for size in sizes):
        flags = " ".join(f"--dim {dim}=N" for dim in sizes if isinstance(dim, str))
        message = f"The sizes of {one} are not known."
        raise ConversionError(error(Code.UNBOUND_DIMENSION, message, f"Pass {flags}." if flags else EXPORT))
    return tuple(size for size in sizes if isinstance(size, int))


def _is_recurrent(one: DeclaredInput, outputs: Sequence[str]) -> bool:
    """True for state of a fixed shape. A KV cache of a fixed length is none, and its name tells it apart."""
    has_next_value = (present := present_name(one.name)) != one.name and present in outputs
    is_named_as_cache = re.search("key|value", one.name.replace("past_key_values", ""))
    return is_float(one.dtype) and has_next_value and not is_named_as_cache and not _grows(one)


def _grows(one: DeclaredInput) -> bool:
    return len(dims := one.dims or ()) == 4 and not isinstance(dims[2], int)


def _is_computed(one: DeclaredInput) -> bool:
    return one.name == HAS_PAST or (one.name in (MASK, *POSITIONS) and len(one.dims or ()) in (1, 2))


def _with_caches(source: Source, declared: Sequence[DeclaredInput], inputs: DecoderInputs) -> DecoderInputs:
    """Completes `inputs` with each cache's number of KV heads and head size."""

    def with_sizes(*usual: int) -> DecoderInputs:
        def cache(one: DeclaredInput) -> Cache:
            stated = zip((one.dims or ())[1::2], usual, strict=True)
            return Cache(one.dtype, *(dim if isinstance(dim, int) else size for dim, size in stated))

        return replace(inputs, caches={one.name: cache(one) for one in declared})

    vague = next((x for x in declared if not all(isinstance(dim, int) for dim in (x.dims or ())[1::2])), None)
    if vague is None:
        return with_sizes(0, 0)
    # onnxruntime-genai leaves the width open. With no past, the outputs tell it.
    graph, _ = source.import_from(with_sizes(1, 1).values(past=0, tokens=1, source_tokens=1))
    states = set(map(present_name, inputs.recurrent))
    presents = [x for name, x in graph.outputs.items() if x.rank == 4 and name not in states] if graph else []
    if len(shapes := {x.static_shape[1::2] for x in presents}) != 1:
        flags = " ".join(f"--dim {dim}=N" for dim in (vague.dims or ())[1::2] if isinstance(dim, str))
        message = f"The heads and the width of the cache {vague} are not known."
        raise ConversionError(error(Code.UNBOUND_DIMENSION, message, f"Pass {flags}." if flags else EXPORT))
    return with_sizes(*shapes.pop())


def _bound(one: DeclaredInput, sizes: Mapping[str, int]) -> DeclaredInput:
    dims = one.dims and tuple(sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in one.dims)
    return DeclaredInput(one.name, one.dtype, dims)


def decoder_inputs(source: Source, dims: Mapping[str, int]) -> DecoderInputs:
    """Sorts a source's inputs by their roles. `dims` gives the sizes that it leaves open. Raises ConversionError."""
    others, bound = {one.name: one for one in source.inputs}, {one.name: _bound(one, dims) for one in source.inputs}

    def taken(chosen: Sequence[DeclaredInput]) -> list[DeclaredInput]:
        return [others.pop(one.name) for one in chosen]

    named = taken([x for x in others.values() if x.name == EMBEDDINGS_INPUT and len(x.dims or ()) == 3])
    encoded = taken([x for x in others.values() if x.name in SOURCE_INPUTS.values()][:1])
    states = taken([x for x in others.values() if _is_recurrent(x, source.outputs)])
    caches = taken([x for x in others.values() if is_float(x.dtype) and len(x.dims or ()) == 4])
    computed = taken(list(filter(_is_computed, others.values())))
    if not (ids := taken([x for x in others.values() if is_integer(x.dtype) and len(x.dims or ()) == 2][:1])):
        raise not_a_decoder("no input takes token ids, as integers [batch, tokens]")
    if not caches and not states:
        raise not_a_decoder("no input takes past keys and values, as floats [batch, heads, past, width]")
    if others:
        hint = f'An input that never changes can be given in "fixed_inputs". {WITHOUT_LLM}'
        if any("encoder" in name for name in others):
            hint = "Convert the export's whole folder, with its encoder."
        raise not_a_decoder(f"it also takes {first_few(list(map(str, others.values())))}", hint)
    if fixed := next((one for one in caches if not _grows(one)), None):
        raise not_a_decoder(f"its cache {fixed} has a fixed length on axis 2", f"Export it with that open. {EXPORT}")
    if isinstance(length := (ids[0].dims or ())[1], int) and length > 1:
        raise not_a_decoder(f"{ids[0]} takes a fixed number of tokens", f"Export it with that open. {EXPORT}")
    recurrent = {x.name: TensorType(x.dtype, (1, *_sizes(bound[x.name], 1))) for x in states}
    optional = (bound[found[0].name] if found else None for found in (named, encoded))
    return _with_caches(
        source, [bound[x.name] for x in caches], DecoderInputs(ids[0], computed, {}, recurrent, *optional)
    )

"""The float model in the form that is quantized: simplified, in float32, and in ops that ONNX has."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from converters.diagnostics import ConversionError
from converters.engines.reference import Arrays
from converters.importers.open_inputs import open_inputs
from converters.importers.source import Source
from converters.ir import Graph, Value, ops, parameter
from converters.ir.builder import building
from converters.ir.rewrite import in_every_region, inline_region, rewrite_graph
from converters.ir.symbols import NeedsStaticShape, Symbols
from converters.ir.types import F16, F32, F64, is_float
from converters.options import Options
from converters.passes import reporting, rewriting
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.legalize import legalize
from converters.passes.narrow_types import narrow_types
from converters.passes.slice_parts import slice_parts
from converters.quantize.bounds import bookkeeping
from converters.quantize.masks import masks_as_conditions
from converters.report import Report
from converters.targets.compiler import SIMPLIFY, Compiler
from converters.targets.onnx.legality import LEGALITY


def _without_rounding(graph: Graph) -> Graph:
    """Half precision is a way to save memory, as quantizing is. One of them is enough."""

    def drop(op: Value, new: Mapping[Value, Value]) -> Value | None:
        return new[op.operands[0]] if op.prim in (ops.round_to_float16, ops.round_to_bfloat16) else None

    return rewrite_graph(graph, drop)


def _in_float32(graph: Graph, report: Report) -> Graph:
    """The inputs and outputs keep their types."""
    if all(x.dtype not in (F16, F64) for x in (*graph.inputs.values(), *graph.all_ops)):
        return in_every_region(_without_rounding, graph)
    inner = in_every_region(_without_rounding, narrow_types(graph, report, {F16: F32, F64: F32}, "Quantizing"))
    inputs = {name: parameter(x.type) for name, x in graph.inputs.items()}
    with building():
        results = inline_region(inner, [x.astype(F32) if is_float(x.dtype) else x for x in inputs.values()])
        outputs = {name: x.astype(old.dtype) for (name, old), x in zip(graph.outputs.items(), results, strict=True)}
    return Graph(inputs, outputs)


_PASSES = [
    reporting(_in_float32),
    rewriting(slice_parts),
    rewriting(fuse_normalizations),
    *SIMPLIFY,
    reporting(legalize, LEGALITY),
]


def legal_form(graph: Graph) -> Graph:
    """It computes what the source does. Raises ConversionError."""
    report = Report(target="")
    for one in _PASSES:
        graph = one.run(graph, report)
    if report.errors:
        raise ConversionError(*report.errors)
    return graph


def without_sentinels(graph: Graph, samples: Sequence[Arrays]) -> Graph:
    masked = masks_as_conditions(graph, samples, bookkeeping(graph, samples))
    return legalize(masked, Report(target=""), LEGALITY)


def _bindings(source: Source, compiler: Compiler[Any], shapes: Mapping[str, Sequence[int]]) -> list[Options]:
    """Those that the artifact has if it keeps dimensions open. Otherwise none, and then all but the leading ones."""
    if compiler.keeps_dimensions_open:
        return [compiler.options]
    inner = {
        f"{one.name}_{axis}" if dim is None else dim: size
        for one in source.inputs
        for axis, (dim, size) in enumerate(zip(one.dims or (), shapes[one.name], strict=False))
        if axis and not isinstance(dim, int)
    }
    return [Options(), Options(dims=inner)] if inner else [Options()]


def open_forms(source: Source, compiler: Compiler[Any], shapes: Mapping[str, Sequence[int]]) -> Iterator[Graph]:
    """The legal form with dimensions left open, in each way that the source can be read so."""
    for options in _bindings(source, compiler, shapes):
        try:
            types, _ = open_inputs(source, options, shapes, symbols := Symbols())
            if not symbols.examples:
                return
            graph, found = source.import_graph(types)
            if graph is None or any(one.severity == "error" for one in found):
                raise ConversionError(*found)
            legal = legal_form(graph)
        except (ConversionError, NeedsStaticShape):
            if compiler.keeps_dimensions_open:
                raise
        else:
            yield legal

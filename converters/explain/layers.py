"""The error at every node, from one more artifact that has all their tensors as outputs."""

from collections.abc import Mapping

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, warning
from converters.engines.isolation import EngineError
from converters.explain.parts import Parts
from converters.importers.source import Cut, Source
from converters.ir import Graph, TensorType
from converters.ir.builder import building, credited_to
from converters.ir.ops import is_quantized
from converters.ir.types import F64, is_float
from converters.report import LayerError
from converters.verify.comparison import compare
from converters.verify.figures import snr_db


class _Copying(Source):
    """Gives copies of the outputs. So the tensors themselves stay inside, stored as the real artifact stores them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.inputs, self.outputs, self.references = source.inputs, source.outputs, source.references
        self.has_bfloat16, self.bfloat16_edges = source.has_bfloat16, source.bfloat16_edges
        self.takes_open_dimensions, self.onnx_file = source.takes_open_dimensions, source.onnx_file

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        graph, found = self._source.import_graph(types)
        if graph is None or is_quantized(graph):
            return graph, found
        outputs = dict(graph.outputs)
        with building():
            for name, x in graph.outputs.items():
                with credited_to(x):
                    outputs[name] = -(-x) if is_float(x.dtype) else x  # noqa: B002
        return Graph(graph.inputs, outputs), found


def errors_by_layer(parts: Parts) -> list[LayerError]:
    whole, report = parts.whole, parts.whole.recorder.report
    tolerance = report.verification.tolerance
    try:
        if whole.inputs is None or whole.imported is None or tolerance is None or not report.verification.outputs:
            raise EngineError("it needs a verification that ran.")
        if not parts.points:
            return []
        part = parts.source.part(Cut(outputs=list(parts.points)))
        with parts.whole.of_part(_Copying(part), whole.inputs, verify=False) as attempt:
            attempt.recorder.stop_on_errors()
            assert attempt.inputs is not None
            expected = part.references[0].run(attempt.inputs)
            actual, _ = attempt.bundle.run(attempt.inputs)
    except (EngineError, ConversionError) as failure:
        cause = str(failure) or str(attempt.recorder.report.errors[0])
        report.diagnostics.append(warning(Code.NOT_EXPLAINED, f"per_layer gave nothing: {cause}"))
        return []
    layers, has_steps = [], is_quantized(whole.imported)
    for name, array in actual.items():
        want, node = np.asarray(expected[name]), parts.node_behind(name)
        outcome = compare(name, array, want, tolerance)
        with np.errstate(invalid="ignore"):
            real = want.astype(F64)
            difference = np.where(array == want, 0, array.astype(F64) - real) if array.shape == want.shape else real
            signal = real - real.mean() if has_steps and not is_float(want.dtype) else real  # Less its zero point.
        layers.append(
            LayerError(
                node=node.name,
                op=node.op,
                tensor=name,
                max_abs_error=outcome.max_abs_error,
                error_ratio=None if has_steps else outcome.error_ratio,
                snr_db=snr_db(signal, difference),
            )
        )
    return layers

"""`backend=qnn`: Qualcomm's own compiler takes the ONNX model, so the core IR only serves verification here."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import onnx

from converters.diagnostics import Code, ConversionError, NodeError, error
from converters.importers.source import Savable
from converters.ir import Array, Graph
from converters.isolation import EngineError, isolated
from converters.passes import Pass
from converters.recorder import Recorder
from converters.report import Report, Tolerance
from converters.targets.backend import Backend
from converters.targets.hexagon import CONTEXT_MODEL, HexagonOptions, qnn_engine
from converters.targets.hexagon.qnn_source import prepared_model

_INSTALL = "In the checkout, run `.venv/bin/pip install '.[qnn]'`, or anywhere `pip install onnxruntime-qnn`."
# SM8350, SM8450 and SM8550. With no chip named, the compiler assumes one without float16, and fails on larger models.
_SOC_MODELS = {"v68": 30, "v69": 36, "v73": 43}
_HALF_PRECISION = Tolerance(
    relative=1e-2, near_zero="peak", reason="the HTP computes float models in float16, sums included"
)


class QnnBackend(Backend[HexagonOptions]):
    def __init__(self, options: HexagonOptions) -> None:
        if find_spec("onnxruntime_qnn") is None:
            message = "backend=qnn needs Qualcomm's onnxruntime-qnn package, which is under its own licence."
            raise ConversionError(error(Code.MISSING_EXTRA, message, _INSTALL))
        super().__init__(options)
        self._soc_model = options.soc_model or _SOC_MODELS[options.arch]

    def stages(self, imported: Graph) -> list[tuple[str, Pass]]:
        return []

    def emit(self, graph: Graph, recorder: Recorder) -> None:
        report = recorder.report
        if not isinstance(recorder.source, Savable):
            raise ConversionError(error(Code.INVALID_OPTION, "backend=qnn takes ONNX models only.", "Use backend=c."))
        with recorder.stage("compile"), tempfile.TemporaryDirectory() as folder:
            (made := Path(folder, "made")).mkdir()
            onnx.save(
                prepared_model(recorder.source.load(), report.inputs, report.outputs),
                source := Path(folder, "model.onnx"),
            )
            try:
                isolated(qnn_engine.compile_context, source, made / CONTEXT_MODEL, self.options.arch, self._soc_model)
            except EngineError as failure:
                hint = "Try a later arch, a soc_model, a quantized model, or backend=c."
                raise ConversionError(
                    error(Code.NOT_LEGALIZABLE, f"Qualcomm's compiler failed: {failure}", hint)
                ) from None
            # With no node taken, no wrapper is written.
            wrapper = onnx.load(made / CONTEXT_MODEL if (made / CONTEXT_MODEL).exists() else source)
            listing = "".join(f"{node.op_type} {node.name!a}\n" for node in wrapper.graph.node)
            recorder.keep_ir(listing, Counter(node.op_type for node in wrapper.graph.node))
            rejected = NodeError(
                "Qualcomm's HTP backend does not take it", "Change the node, or use backend=c.", Code.NOT_LEGALIZABLE
            )
            if found := [
                rejected.at(node.name, node.op_type) for node in wrapper.graph.node if node.op_type != "EPContext"
            ]:
                raise ConversionError(*found)
            for path in sorted(made.iterdir()):
                shutil.move(path, recorder.out / path.name)
                recorder.keep_files(path.name)

    def engine(self, report: Report) -> str:
        return f"Qualcomm's HTP emulation on the CPU (onnxruntime-qnn {version('onnxruntime-qnn')})"

    def tolerance(self, usual: Tolerance) -> Tolerance:
        return _HALF_PRECISION.model_copy() if usual.relative else usual

    def run(self, out: Path, report: Report, inputs: Sequence[Array]) -> list[Array]:
        named = {info.name: array for info, array in zip(report.inputs, inputs, strict=True)}
        outputs = [info.name for info in report.outputs]
        return isolated(
            qnn_engine.run, out.absolute() / CONTEXT_MODEL, self.options.arch, self._soc_model, named, outputs
        )

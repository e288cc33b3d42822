"""`backend=qnn`: Qualcomm's own compiler takes the ONNX model, so the core IR only serves verification here."""

import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import onnx

from converters.diagnostics import Code, ConversionError, NodeError, error
from converters.engines.hexagon.qnn import QnnEngine, compile_context
from converters.engines.isolation import EngineError
from converters.formats.artifacts import QNN_CONTEXT_MODEL
from converters.ir import Graph
from converters.passes import Pass, Stage
from converters.report import Report
from converters.targets.compiler import Compiler, Model
from converters.targets.hexagon import HexagonOptions
from converters.targets.hexagon.qnn_source import prepared_model
from converters.targets.recorder import Recorder

_INSTALL = "In the checkout, run `.venv/bin/pip install '.[qnn]'`, or anywhere `pip install onnxruntime-qnn`."
# SM8350, SM8450 and SM8550. With no chip named, the compiler assumes one without float16, and fails on larger models.
_SOC_MODELS = {"v68": 30, "v69": 36, "v73": 43}
_REJECTED = NodeError(
    "Qualcomm's HTP backend does not take it", "Change the node, or use backend=c.", Code.NOT_LEGALIZABLE
)


@dataclass(frozen=True)
class QnnCompiler(Compiler[HexagonOptions]):
    def __post_init__(self) -> None:
        if find_spec("onnxruntime_qnn") is None:
            message = "backend=qnn needs Qualcomm's onnxruntime-qnn package, which is under its own licence."
            raise ConversionError(error(Code.MISSING_EXTRA, message, _INSTALL))

    @property
    def mixes_widths(self) -> bool:
        return False

    @property
    def _soc_model(self) -> int:
        return self.options.soc_model or _SOC_MODELS[self.options.arch]

    def stages(self, imported: Graph) -> list[Stage]:
        return []

    def legalizing_passes(self) -> list[Pass]:
        return []

    def emit(self, model: Model, recorder: Recorder) -> None:
        if model.onnx_file is None:
            raise ConversionError(error(Code.INVALID_OPTION, "backend=qnn takes ONNX models only.", "Use backend=c."))
        report = recorder.report
        with recorder.stage("compile"), tempfile.TemporaryDirectory() as folder:
            source, made = Path(folder, "model.onnx"), Path(folder, "made")
            onnx.save(prepared_model(model.onnx_file.load(weights=True), report.inputs, report.outputs), source)
            nodes = self._compile(source, made).graph.node
            listing = "".join(f"{node.op_type} {node.name!a}\n" for node in nodes)
            recorder.keep_ir(listing, Counter(node.op_type for node in nodes))
            if rejected := [node for node in nodes if node.op_type != "EPContext"]:
                raise ConversionError(*(_REJECTED.at(node.name, node.op_type) for node in rejected))
            for path in sorted(made.iterdir()):
                shutil.move(path, recorder.out / path.name)
                recorder.keep_files(path.name)

    def _compile(self, source: Path, folder: Path) -> onnx.ModelProto:
        """Gives the model that wraps the context binary."""
        folder.mkdir()
        wrapper = folder / QNN_CONTEXT_MODEL
        try:
            compile_context(source, wrapper, self.options.arch, self._soc_model)
        except EngineError as failure:
            untried = {
                "a later arch": self.options.arch != max(_SOC_MODELS),
                "a soc_model": not self.options.soc_model,
                "a quantized model": not self.options.quantize,
                "backend=c": True,
            }
            hint = f"Try {', or '.join(way for way, is_open in untried.items() if is_open)}."
            raise ConversionError(error(Code.NOT_LEGALIZABLE, f"Qualcomm's compiler failed: {failure}", hint)) from None
        return onnx.load(wrapper if wrapper.exists() else source)  # With no node taken, no wrapper is written.

    def engine(self, folder: Path, report: Report) -> QnnEngine:
        inputs, outputs = [x.name for x in report.inputs], [x.name for x in report.outputs]
        return QnnEngine(folder, self.options.arch, self._soc_model, inputs, outputs)

"""Runs Qualcomm's HTP compiler and emulation, through ONNX Runtime."""

import runpy
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from converters.diagnostics import Code, ConversionError, error
from converters.engines.engine import Engine, HalfPrecision, Run, Tensors
from converters.engines.hexagon.qnn_generate import qnn_devices
from converters.engines.hexagon.qnn_schedule import ScheduledOp, read_schedule
from converters.engines.isolation import EngineError, EngineUnavailable, engine_process
from converters.engines.onnx.runtimes import run_file
from converters.formats.artifacts import QNN_CONTEXT, QNN_CONTEXT_MODEL, QNN_MODEL, QNN_WEIGHTS
from converters.ir import Array, TensorType, Trait, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.types import I32, I64, converted

# The HTP takes these curves from tables, and from coarser ones where it fuses them into a convolution or a product.
# The sweep over float16's range holds the emulation to each figure.
CURVE_ERRORS = {"sigmoid": 7e-4, "tanh": 4e-5, "gelu": 2e-3, "sin": 3e-4, "cos": 3e-4}
FUSED_CURVE_ERRORS = CURVE_ERRORS | {"sigmoid": 4e-3, "tanh": 7e-3, "gelu": 4e-3}

COMPILED_ANEW = "on the graphs compiled anew, since it can't load shared weights"
_CLIPPED_SHARE = 1 - 0x7F7F / 0x7FFF  # A product reads a 16-bit second operand as two signed bytes.


def _ends_a_layer(x: Value) -> bool:
    """True if a value is a convolution or a product, apart from a bias, a batch norm and a change of layout."""
    while x.prim in (ops.add, ops.subtract, ops.multiply) or Trait.MOVEMENT in x.prim.traits:
        if len(tensors := [operand for operand in x.operands if not operand.is_constant]) != 1:
            return False
        x = tensors[0]
    return bool(ops.multiply_adds(x))


def installed_version() -> str | None:
    """Returns QNN's version, from the package's files, since importing the package loads ONNX Runtime."""
    if (spec := find_spec("onnxruntime_qnn")) is None or spec.origin is None:
        return None
    return str(runpy.run_path(str(Path(spec.origin).with_name("build_and_package_info.py")))["qnn_version"])


def describe_emulation() -> str:
    """Raises EngineUnavailable."""
    if installed_version() is None:
        raise EngineUnavailable("Qualcomm's onnxruntime-qnn is not installed.", "Run `pip install onnxruntime-qnn`.")
    return f"Qualcomm's HTP emulation on the CPU (onnxruntime-qnn {version('onnxruntime-qnn')})"


def chip_options(arch: str, soc_model: int) -> dict[str, str]:
    return {"htp_arch": arch.removeprefix("v"), "soc_model": str(soc_model)}


def _session(model: Path, provider: Mapping[str, str], settings: Mapping[str, str], dims: Mapping[str, int]) -> Any:
    import onnxruntime
    import onnxruntime_qnn

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    backend = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(qnn_devices(), {**backend, **provider})
    for name, value in settings.items():
        options.add_session_config_entry(name, value)
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    # Without this, a provider that fails is silently replaced by the CPU.
    return onnxruntime.InferenceSession(str(model), options, enable_fallback=False)


def compiler_options(arch: str, soc_model: int, vtcm_mb: int | None) -> dict[str, str]:
    optimized = chip_options(arch, soc_model) | {"htp_graph_finalization_optimization_mode": "3"}
    return optimized | ({"vtcm_mb": str(vtcm_mb)} if vtcm_mb else {})


def _compile_graphs(
    files: Sequence[tuple[Path, Path]], provider: dict[str, str], dims: Mapping[str, int]
) -> list[list[ScheduledOp]]:
    provider = provider | {"profiling_level": "optrace", "profiling_file_path": "profile.csv"}
    sessions, schedules = [], list[list[ScheduledOp]]()  # The graphs stay loaded until the last one writes the binary.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # The schedule goes into the working folder.
        for number, (model, wrapper) in enumerate(files, 1):
            settings = {"ep.context_enable": "1", "ep.context_file_path": str(wrapper), "ep.context_embed_mode": "0"}
            if len(files) > 1:
                settings |= {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(number == len(files)))}
            sessions.append(_session(model, provider, settings, dims))
            schedules.append([])
            for path in sorted(Path().glob("*_schematic.bin")):
                schedules[-1] += read_schedule(path.read_text("utf-8", "replace"))
                path.unlink()
    return schedules


def _write_dlc(model: Path, dlc: Path, provider: dict[str, str], dims: Mapping[str, int]) -> None:
    import onnxruntime_qnn

    backend = Path(onnxruntime_qnn.get_qnn_htp_path()).with_name("libQnnIr.so")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # The file records the folder as it is given.
        dumping = {"dump_qnn_ir_dlc": "1", "dump_qnn_ir_dlc_dir": ".", "qnn_ir_backend_path": str(backend)}
        _session(model, provider | dumping, {}, dims)
        if len(written := list(Path().glob("*.dlc"))) == 1:
            shutil.move(written[0], dlc)


def _run(
    model: Path,
    provider: dict[str, str],
    settings: dict[str, str],
    samples: Sequence[Mapping[str, Array]],
    outputs: list[str],
) -> list[Tensors]:
    session = _session(model, provider, settings, {})
    return [session.run(outputs, {one.name: inputs[one.name] for one in session.get_inputs()}) for inputs in samples]


def compile_context(
    model: Path, wrapper: Path, arch: str, soc_model: int, vtcm_mb: int | None, dims: Mapping[str, int]
) -> list[ScheduledOp]:
    """Writes a context binary of one graph, and its wrapper. Returns the schedule."""
    return compile_graphs([(model, wrapper)], arch, soc_model, vtcm_mb, dims)[0]


def compile_graphs(
    files: Sequence[tuple[Path, Path]], arch: str, soc_model: int, vtcm_mb: int | None, dims: Mapping[str, int]
) -> list[list[ScheduledOp]]:
    """Compiles each model and writes its wrapper. All share one binary and its weights. Returns their schedules.

    `dims` binds open dimensions. Nodes that QNN rejects stay in a wrapper, where the caller finds them.
    """
    paths = [(model.absolute(), wrapper.absolute()) for model, wrapper in files]
    try:
        return engine_process(_compile_graphs, paths, compiler_options(arch, soc_model, vtcm_mb), dims)
    except EngineError:
        if len(files) > 1:  # The provider would add the next job's graphs to the unfinished binary.
            engine_process.close()
        raise


def write_dlc(model: Path, dlc: Path, arch: str, soc_model: int, dims: Mapping[str, int]) -> None:
    """Writes a graph in Qualcomm's own format, which is compiled for no chip, unless the provider splits the graph."""
    engine_process(_write_dlc, model.absolute(), dlc.absolute(), chip_options(arch, soc_model), dims)


@dataclass(frozen=True)
class QnnEngine(Engine):
    folder: Path
    arch: str
    soc_model: int
    input_names: list[str]
    output_names: list[str]
    wrapper: str = QNN_CONTEXT_MODEL
    context: str = QNN_CONTEXT

    @property
    def half_precision(self) -> HalfPrecision:
        return "arithmetic"

    def curve_error(self, op: Value) -> float:
        if op.prim is ops.quantize:  # A dynamic one is left out, in ONNX's form and in LiteRT's. That is half a step.
            scale = uniform_value(op.operands[1])
            return 0.5 * (not op.operands[1].is_constant or (scale == 1 and op.attrs["ties_away"]))
        if op.prim is ops.matmul and (right := op.operands[1]).prim is ops.dequantize:
            return _CLIPPED_SHARE * (right.operands[0].dtype.itemsize == 2)
        is_fused = op.prim.name in CURVE_ERRORS and _ends_a_layer(op.operands[0])
        return (FUSED_CURVE_ERRORS if is_fused else CURVE_ERRORS).get(op.prim.name, 0)

    @property
    def files(self) -> Collection[str]:
        return self.wrapper, self.context

    def _opening(self) -> tuple[str, dict[str, str], dict[str, str]]:
        """Returns the file to open, and the provider's and the session's options."""
        return self.wrapper, chip_options(self.arch, self.soc_model), {"session.disable_cpu_ep_fallback": "1"}

    def describe(self) -> str:
        return describe_emulation()

    def seconds_per_sample(self, work: int) -> float:
        return work / 1e8

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        file, provider, settings = self._opening()
        named = [dict(zip(self.input_names, inputs, strict=True)) for inputs in samples]
        for name, x in (pair for inputs in named for pair in inputs.items()):
            if x.dtype == I64 and converted(x, I32) is None:  # The provider would cut it off.
                message = f'Input "{name}" has values beyond int32, in which the HTP holds it.'
                raise ConversionError(error(Code.INVALID_INPUTS, message, "Avoid such values, or use backend=c."))
        results = engine_process(_run, self.folder.absolute() / file, provider, settings, named, self.output_names)
        return Run(results, self.describe())


@dataclass(frozen=True, kw_only=True)
class RecompilingEngine(QnnEngine):
    """Compiles a graph again and runs that, because the emulation can't load a binary whose graphs share weights."""

    model: str
    vtcm_mb: int | None

    @property
    def files(self) -> Collection[str]:
        return self.model, QNN_WEIGHTS

    def describe(self) -> str:
        return f"{super().describe()}, {COMPILED_ANEW}"

    def _opening(self) -> tuple[str, dict[str, str], dict[str, str]]:
        return self.model, compiler_options(self.arch, self.soc_model, self.vtcm_mb), {}


@dataclass(frozen=True)
class UncompiledEngine(Engine):
    """Runs a bundle that was made without Qualcomm's package, on the CPU. Its results verify nothing."""

    folder: Path
    input_names: list[str]
    output_names: list[str]

    @property
    def half_precision(self) -> HalfPrecision:
        return "arithmetic"  # The graph's own formulas are only as exact as float16 needs.

    def describe(self) -> str:
        return f"ONNX Runtime {version('onnxruntime')} on the CPU, running {QNN_MODEL}; nothing of Qualcomm's ran"

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        named = [dict(zip(self.input_names, inputs, strict=True)) for inputs in samples]
        results = run_file(self.folder.absolute() / QNN_MODEL, named)
        return Run([[one[name] for name in self.output_names] for one in results], self.describe())

    def run_for_verdict(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        raise EngineUnavailable(
            "The bundle has no context binary, because Qualcomm's onnxruntime-qnn was not installed.",
            "Run `pip install onnxruntime-qnn`, and convert again.",
        )

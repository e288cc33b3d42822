"""From ONNX to a context binary, its wrapper and its guide."""

import bisect
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from string import Template

import onnx
from onnx import helper

from converters.diagnostics import Code, ConversionError, NodeError, error
from converters.engines.hexagon.qnn import compile_context
from converters.engines.isolation import EngineError, EngineTimeout
from converters.formats.artifacts import QNN_CONTEXT_MODEL
from converters.ir import Origin
from converters.manifest import QnnNeeds
from converters.targets.hexagon.chips import Chip

_REJECTED = NodeError(
    "Qualcomm's HTP backend does not take it", "Change the node, or use backend=c.", Code.NOT_LEGALIZABLE
)
_OLDEST_OPSET, _OLDEST_IR_VERSION = 7, 4  # Of those that ONNX Runtime supports, and that let an output be a constant.


def origin_of(name: str, origins: Mapping[str, Origin]) -> Origin | None:
    """A written node has its source's name, perhaps with more behind a slash."""
    while name and name not in origins:
        name = name.rpartition("/")[0]
    return origins.get(name)


def _start_of(model: onnx.ModelProto, count: int) -> onnx.ModelProto:
    """Its first nodes. What they compute and don't read themselves becomes the outputs."""
    (start := onnx.ModelProto()).CopyFrom(model)
    del start.graph.node[count:], start.graph.output[:]
    read = {name for node in start.graph.node for name in node.input}
    unread = (name for node in start.graph.node for name in node.output if name not in read)
    start.graph.output.extend(map(helper.make_empty_tensor_value_info, unread))
    return start


def _first_failing_node(model: onnx.ModelProto, chip: Chip) -> onnx.NodeProto:
    """The compiler names none when it fails, so the model is bisected."""

    def fails(last: int) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(_start_of(model, last + 1), path := Path(folder, "start.onnx"))
            try:
                compile_context(path, Path(folder, QNN_CONTEXT_MODEL), chip.arch, chip.number)
            except EngineError:
                return True
        return False

    return model.graph.node[bisect.bisect_left(range(len(model.graph.node) - 1), True, key=fails)]


def _failure(failure: EngineError, model: Path, chip: Chip, origins: Mapping[str, Origin]) -> ConversionError:
    """The compiler's own words are of its C++ source, so they only go into the hint."""
    ways = "backend=c" if chip.has_float16 else "quantize, a chip with float16, or backend=c"
    hint = f"Try {ways}. It said: {str(failure)[:400]}"
    if not origins or isinstance(failure, EngineTimeout):
        return ConversionError(error(Code.NOT_LEGALIZABLE, f"Qualcomm's compiler fails for {chip.name}.", hint))
    node = _first_failing_node(onnx.load(model), chip)
    origin = origin_of(node.name, origins) or Origin(node.name, node.op_type)
    reason = f"Qualcomm's compiler fails on it for {chip.name}"
    return ConversionError(origin.blame(NodeError(reason, hint, Code.NOT_LEGALIZABLE)))


def _hold_constants(graph: onnx.GraphProto) -> None:
    """An output that is a constant needs no node."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Identity" and node.input[0] in stored]:
        graph.initializer.append(stored[node.input[0]])
        graph.initializer[-1].name = node.output[0]
        graph.node.remove(node)


def build_context(model: Path, out: Path, chip: Chip, origins: Mapping[str, Origin]) -> list[str]:
    """Gives the names of the files that it wrote. Raises ConversionError, and then writes none."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, QNN_CONTEXT_MODEL)
        try:
            compile_context(model, path, chip.arch, chip.number)
        except EngineError as failure:
            raise _failure(failure, model, chip, origins) from None
        wrapper = onnx.load(path if path.exists() else model)  # With no node taken, no wrapper is written.
        _hold_constants(wrapper.graph)
        if rejected := [node for node in wrapper.graph.node if node.op_type != "EPContext"]:
            found = (origin_of(node.name, origins) or Origin(node.name, node.op_type) for node in rejected)
            raise ConversionError(*(origin.blame(_REJECTED) for origin in dict.fromkeys(found)))
        wrapper.ir_version = _OLDEST_IR_VERSION
        del wrapper.opset_import[:]
        wrapper.opset_import.extend([helper.make_opsetid("", _OLDEST_OPSET), helper.make_opsetid("com.microsoft", 1)])
        onnx.save(wrapper, path)
        return [Path(shutil.move(made, out / made.name)).name for made in sorted(Path(folder).iterdir())]


def usage_note(needs: QnnNeeds) -> str:
    fields = needs.model_dump() | {"chips": ", ".join(needs.chips), "htp_arch": needs.arch.removeprefix("v")}
    return Template(Path(__file__).with_name("QNN.md.in").read_text()).substitute(fields)

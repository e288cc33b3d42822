"""From ONNX to a context binary, its wrapper and its guide."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from string import Template

import onnx
from onnx import helper

from converters.diagnostics import Code, ConversionError, NodeError, error
from converters.engines.hexagon.qnn import compile_context
from converters.engines.isolation import EngineError
from converters.formats.artifacts import QNN_CONTEXT_MODEL
from converters.ir import Origin
from converters.report import QnnNeeds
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


def _failure(failure: EngineError, chip: Chip, origins: Mapping[str, Origin]) -> ConversionError:
    """The compiler's own words are C++ locations, so they only go into the hint."""
    names = re.findall(r"[Nn]ode '([^']+?)(?:_token_\d+)?'|[Oo]p '?([^' ]+)", str(failure))
    found = [origin for pair in names for name in pair if (origin := origin_of(name, origins))]
    ways = "backend=c" if chip.has_float16 else "quantize, a chip with float16, or backend=c"
    hint = f"Try {ways}. It said: {str(failure)[:400]}"
    if found:
        return ConversionError(
            found[0].blame(NodeError(f"Qualcomm's compiler fails on it for {chip.name}", hint, Code.NOT_LEGALIZABLE))
        )
    return ConversionError(
        error(Code.NOT_LEGALIZABLE, f"Qualcomm's compiler fails on this model for {chip.name}.", hint)
    )


def build_context(model: Path, out: Path, chip: Chip, origins: Mapping[str, Origin]) -> list[str]:
    """Gives the names of the files that it wrote. Raises ConversionError, and then writes none."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, QNN_CONTEXT_MODEL)
        try:
            compile_context(model, path, chip.arch, chip.number)
        except EngineError as failure:
            raise _failure(failure, chip, origins) from None
        wrapper = onnx.load(path if path.exists() else model)  # With no node taken, no wrapper is written.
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

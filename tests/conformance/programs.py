"""Small programs for the operators of TFLite, StableHLO and TOSA, whose standards come without test cases."""

import re
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from converters.formats.tflite.variables import RESOURCE_OPERATORS
from converters.importers.formats import open_source
from converters.pipeline.conversion import Conversion
from converters.pipeline.recording import failures_of
from converters.report import Report
from converters.targets import TARGETS
from converters.targets.recorder import Recorder
from tests.converters.importers import test_tosa_source as tosa
from tests.converters.importers.tflite import cases as tflite
from tests.converters.importers.tflite.test_detection import detector
from tests.converters.test_state import with_variables
from tests.support.mlir import Tosa
from tests.support.models import floats
from tests.support.tflite import Tflite

_ELEMENTWISE = {  # By the element type, those with one operand and those with two.
    "f32": (
        "abs cbrt ceil cosine exponential exponential_minus_one floor log log_plus_one logistic negate"
        " round_nearest_afz round_nearest_even rsqrt sign sine sqrt tan tanh",
        "add atan2 divide maximum minimum multiply power remainder subtract",
    ),
    "i32": (
        "abs count_leading_zeros negate not popcnt sign",
        "add and divide maximum minimum multiply or power remainder shift_left shift_right_arithmetic"
        " shift_right_logical subtract xor",
    ),
    "i1": ("not", "and or xor"),
}


@dataclass(frozen=True)
class Program:
    name: str
    content: bytes
    rows: dict[str, str]  # The table's name for each of its operators, by the name that diagnostics use.


def _tflite_program(name, path, operators=()):
    return Program(name, path.read_bytes(), {op: f"tflite.{op}" for op in operators or open_source(path).operators})


def _tflite_programs(path):
    further = {
        "bits_of_a_float": lambda net: [net.op("BITCAST", net.input("x", [4]), out=tflite.INT32)],
        "response_normalization": lambda net: [
            net.op("LOCAL_RESPONSE_NORMALIZATION", net.input("x", [1, 2, 2, 6]), radius=1, bias=1, alpha=1, beta=1)
        ],
    }
    for name, add in (tflite.CASES | further).items():
        net = Tflite(7)
        yield _tflite_program(name, net.save(path, *add(net)))
    net, outputs = detector()
    yield _tflite_program("detection", net.save(path, *outputs))
    yield _tflite_program("variables", with_variables(path), RESOURCE_OPERATORS)


def _mlir_program(name, text):
    used = re.findall(r'%[\w:]+ = "?((?:stablehlo|tosa)\.\w+)', text)
    return Program(name, text.encode(), {op: op for op in used})


def _elementwise(element, unary, binary):
    type = f"tensor<4x{element}>"
    calls = [f"{op} %x" for op in unary.split()] + [f"{op} %x, %y" for op in binary.split()]
    body = "".join(f"%{number} = stablehlo.{call} : {type}\n" for number, call in enumerate(calls))
    results, types = ", ".join(f"%{number}" for number in range(len(calls))), ", ".join([type] * len(calls))
    return f"func.func @main(%x: {type}, %y: {type}) -> ({types}) {{\n{body}return {results} : {types}\n}}"


def _stablehlo_programs():
    written = Path(__file__).with_name("stablehlo_programs.mlir").read_text().split("// -----\n")
    texts = [_elementwise(element, *ops) for element, ops in _ELEMENTWISE.items()] + written
    return [_mlir_program(f"stablehlo-{number}", text) for number, text in enumerate(texts)]


def _tosa_product_and_custom_operator():
    m = Tosa()
    x = m.feed(floats(2, 3))
    return m, [m.mul(x, x, tosa.I8(0)), m.custom(x, operator_name='"mine"')]


def _tosa_programs():
    built = {"integers": tosa.integer_program(), "floats": tosa.float_program(tosa.F32), "rescale": tosa.roundings()}
    built["further"] = _tosa_product_and_custom_operator()
    texts = {name: m.text(*outputs) for name, (m, outputs) in built.items()} | {"control": tosa.CONTROL_FLOW}
    return [_mlir_program(f"tosa-{name}", text) for name, text in texts.items()]


@cache
def all_programs():
    with tempfile.TemporaryDirectory() as folder:
        return [*_tflite_programs(Path(folder, "model")), *_stablehlo_programs(), *_tosa_programs()]


def _errors_up_to_legalization(model, target, options):
    compiler = TARGETS[target].compiler(TARGETS[target].parse_options(options | {"verify": False}))
    recorder = Recorder(Report(target=target), model.parent, is_delivered=False)
    conversion = Conversion(open_source(model), compiler, recorder, None, model.parent, model.parent)
    with failures_of(recorder.report):
        with recorder.stage("import"):
            conversion.read()
        conversion.legalized()
    return recorder.report.errors


def try_program(program, target, folder, **options):
    """Legalizes a program. Returns "passed", "refused" or "wrong", and why, for each of its rows.

    One report names every node at fault. An error that names none of the program's operators counts as wrong.
    """
    (model := folder / "model").write_bytes(program.content)
    outcomes = dict.fromkeys(program.rows.values(), ("passed", ""))
    for found in _errors_up_to_legalization(model, target, options):
        if found.op not in program.rows or found.code == "internal_error":
            return dict.fromkeys(outcomes, ("wrong", found.message))
        outcomes[program.rows[found.op]] = "refused", found.reason
    return outcomes

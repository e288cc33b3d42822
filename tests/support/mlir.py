"""StableHLO from JAX functions, TOSA modules built op by op, and converting either."""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import converters
from converters.diagnostics import ConversionError
from converters.engines import tosa
from converters.importers.formats import open_source
from tests.support.checks import assert_no_difference, assert_same, assert_verified

TOOLS = Path(sys.executable).parent
ELEMENTS = {"bool": "i1", "int8": "i8", "int16": "i16", "int32": "i32", "float16": "f16", "float32": "f32"}


def numbered(stem, arrays):
    return {f"{stem}_{number}": np.asarray(array) for number, array in enumerate(arrays)}


def input_names(model, count):
    """A JAX function's inputs have the names of its arguments. A module that is refused has none to go by."""
    with suppress(ConversionError):
        if b"jax.result_info" in model.read_bytes():
            return [one.name for one in open_source(model).inputs]
    return [f"input_{number}" for number in range(count)]


def convert_source(source, target, arrays=None, **options):
    """Converts text or bytes. Returns the report, and the artifact's results if there are inputs and an artifact."""
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "model")).write_bytes(source.encode() if isinstance(source, str) else source)
        feeds = None if arrays is None else dict(zip(input_names(model, len(arrays)), arrays, strict=True))
        report = converters.convert(model, target, Path(folder, "out"), inputs=feeds, **options)
        has_results = feeds is not None and (report.status == "succeeded" or report.is_unverified)
        return report, converters.run(Path(folder, "out"), feeds) if has_results else None


def exported(function, *arguments, **options):
    import jax

    return jax.export.export(jax.jit(function), **options)(*arguments)


def assert_like_jax(function, arrays, target, tolerance=2e-5, may_show_little=False, **options):
    import jax

    report, actual = convert_source(bytes(exported(function, *arrays).serialize()), target, arrays, **options)
    (assert_no_difference if may_show_little else assert_verified)(report)
    assert_same(actual, numbered("output", jax.tree.leaves(jax.jit(function)(*arrays))), tolerance)
    return report


def ops_in(report, stage="import"):
    return next(found.op_counts for found in report.stages if found.name == stage)


def tensor(shape, dtype):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{ELEMENTS[np.dtype(dtype).name]}>"


def _attribute(name, value):
    if isinstance(value, list):
        return f"array<{'i32' if name == 'perms' else 'i64'}: {', '.join(map(str, value))}>"
    enum = {"nan_mode": "nan_mode", "rounding_mode": "rounding_mode", "mode": "resize_mode"}.get(name)
    return f"#tosa.{enum}<{value}>" if enum else f"{value} : i32" if name == "axis" else str(value).lower()


class Tosa:
    """`m.add(a, b)` adds an op. Arrays become constants and lists shapes. The result is like the first operand,
    unless `shape` or `dtype` say otherwise."""

    def __init__(self):
        self.lines, self.arrays, self.types, self.texts = [], [], {}, {}

    def _value(self, text, name=None):
        self.texts[name := name or f"%{len(self.texts)}"] = text
        return name

    def feed(self, array):
        name = self._value(tensor(array.shape, array.dtype), f"%arg{len(self.arrays)}")
        self.arrays.append(array)
        self.types[name] = array.shape, array.dtype
        return name

    def _operand(self, x):
        if isinstance(x, str):
            return x
        is_shape = isinstance(x, list)
        x = np.atleast_1d(x)
        type = f"tensor<{len(x)}xindex>" if is_shape else tensor(x.shape, x.dtype)
        data = json.dumps(x.tolist()) if is_shape or x.dtype == bool else f'"0x{x.tobytes().hex()}"'
        name = self._value(f"!tosa.shape<{len(x)}>" if is_shape else type)
        op = "const_shape" if is_shape else "const"
        self.lines.append(f'{name} = "tosa.{op}"() {{values = dense<{data}> : {type}}} : () -> {self.texts[name]}')
        return name

    def __getattr__(self, op):
        def add(*operands, shape=None, dtype=None, **attributes):
            names = [self._operand(x) for x in operands]
            like = self.types[names[op == "select"]]
            type = like[0] if shape is None else tuple(shape), np.dtype(dtype or like[1])
            self.types[name := self._value(tensor(*type))] = type
            listed = ", ".join(f"{key} = {_attribute(key, value)}" for key, value in attributes.items())
            signature = f"({', '.join(self.texts[x] for x in names)}) -> {self.texts[name]}"
            self.lines.append(f'{name} = "tosa.{op}"({", ".join(names)}) {{{listed}}} : {signature}')
            return name

        return add

    def text(self, *outputs):
        arguments = ", ".join(f"%arg{n}: {self.texts[f'%arg{n}']}" for n in range(len(self.arrays)))
        types, body = ", ".join(self.texts[x] for x in outputs), "\n  ".join(self.lines)
        return f"func.func @main({arguments}) -> ({types}) {{\n  {body}\n  return {', '.join(outputs)} : {types}\n}}\n"


def tool(name, source, *flags):
    """Pipes a module through an outside MLIR tool."""
    program = tosa.tool(name) if name.startswith("tosa") else TOOLS / name
    data = source.encode() if isinstance(source, str) else source
    done = subprocess.run([program, *flags], input=data, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def assert_exact(source, target, arrays, may_show_little=False, **options):
    """Asserts that verification finds the integer outputs equal to those of the source's own runtime."""
    report, results = convert_source(source, target, arrays, **options)
    (assert_no_difference if may_show_little else assert_verified)(report)
    integers = {x.name for x in report.outputs if "float" not in x.dtype}
    assert [x.max_abs_error for x in report.verification.outputs if x.name in integers] == [0] * len(integers)
    return report, results


def assert_round_trip(source, there, back, arrays, folder):
    """Converts there and back. Each step is verified against the one before it, and both results must agree."""
    (model := folder / "source").write_bytes(source.encode() if isinstance(source, str) else source)
    feeds, results = dict(zip(input_names(model, len(arrays)), arrays, strict=True)), []
    for number, target in enumerate((there, back)):
        assert_no_difference(converters.convert(model, target, out := folder / f"hop{number}", inputs=feeds))
        results.append(converters.run(out, feeds))
        model = out / {"tosa": "model.tosa", "stablehlo": "model.stablehlo.mlirbc"}[target]
    assert_same(*results, tolerance=1e-4)

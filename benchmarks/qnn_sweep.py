"""Finds what Qualcomm's HTP compiler takes and its emulation gets right, and writes the QNN target's support.json.

    .venv/bin/python -m benchmarks.qnn_sweep

Run it for each new release of onnxruntime-qnn. Each form is written as the target writes it, and compared with ONNX
Runtime on the CPU. Its examples are awkward on purpose: large integers, ties, zeros.
"""

import json
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from converters.diagnostics import ConversionError
from converters.engines.hexagon.qnn import QnnEngine, installed_version
from converters.engines.isolation import EngineError
from converters.engines.onnx.runtimes import run_file
from converters.ir import Graph, TensorType, constant, ops, parameter
from converters.ir.types import BOOL, F16, F32, I8, I16, I32, I64, U8, U16, U32
from converters.manifest import QnnGraph
from converters.targets.hexagon.chips import BY_NAME
from converters.targets.onnx.legality import ELEMENTWISE_NAMES, LOGIC_NAMES, has_form
from converters.targets.onnx.writer import write_native
from converters.targets.qnn.activations import OWN_OPS, hard_swish, leaky_relu
from converters.targets.qnn.context import build_context
from converters.targets.qnn.forms import SUPPORT_FILE, form_of
from converters.targets.qnn.native import in_qnn_form
from tests.support.models import Net, floats, integers

CHIP = BY_NAME["SM8550"]
SHAPE = (2, 3, 4, 5, 6, 40)
USUAL_RANK = 4
BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "equal", "greater", "greater_equal")
BINARY += ("and", "or", "xor")


def verdict(model: onnx.ModelProto, feeds: dict, steps: int = 0) -> str:
    with tempfile.TemporaryDirectory() as name:
        onnx.save(model, path := Path(name, "m.onnx"))
        (expected,) = run_file(path, [feeds])
        try:
            build_context(Path(name), [QnnGraph(model=path.name)], CHIP)
            engine = QnnEngine(Path(name), CHIP.arch, CHIP.number, list(feeds), list(expected))
            (results,) = engine.run([list(feeds.values())], []).outputs
        except (ConversionError, EngineError):
            return "refused"
    for got, want in zip(results, expected.values(), strict=True):
        allowed = 0.01 * np.abs(want).max() if want.dtype.kind == "f" else steps
        if got.shape != want.shape or np.abs(got.astype(float) - want).max() > allowed:
            return "wrong"
    return "works"


class Example:
    def __init__(self, dtype, rank):
        self.dtype, self.shape, self.inputs, self.feeds = dtype, SHAPE[-rank:], {}, {}

    def feed(self, array):
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.feeds[name] = parameter(TensorType(array.dtype, array.shape)), array
        return self.inputs[name]

    def data(self, shape=None, bits=25, dtype=None):
        """Returns test data. Floats are eighths from −4 to 4: exact in float16, and full of ties."""
        dtype, words = dtype or self.dtype, integers("int32", *(shape or self.shape), seed=len(self.inputs))
        if dtype.kind == "f":
            return ((words >> 26) / 8).astype(dtype)
        values = words >> max(32 - bits, 32 - 8 * dtype.itemsize)
        return values > 0 if dtype == BOOL else (abs(values) if dtype.kind == "u" else values).astype(dtype)

    def x(self, *arguments, **keywords):
        return self.feed(self.data(*arguments, **keywords))

    def positive(self, shape=None):
        return np.abs(self.data(shape, 10)) + self.dtype.type(1)


def elementwise(prim):
    def build(e):
        if prim in (ops.log, ops.sqrt, ops.rsqrt, ops.reciprocal):
            return prim(e.feed(e.positive()))
        if prim is ops.power:
            return prim(e.feed(np.floor(e.data())), e.feed(np.floor(np.abs(e.data()) / 2).astype(e.dtype)))
        other = [1 if axis % 2 else size for axis, size in enumerate(e.shape)]
        if prim in (ops.divide, ops.remainder):
            return prim(e.x(), e.feed(e.positive(other)))
        return prim(e.x(bits=15), e.x(other, 15)) if prim.name in BINARY else prim(e.x())

    return build


def windowed(prim, pads, dilation=1, stride=2, **attrs):
    def build(e):
        rank, channels = len(e.shape) - 2, 1 if prim is ops.average_pool else 4
        window = ops.Window((3,) * rank, (stride,) * rank, (dilation,) * rank, (pads,) * rank)
        x = e.feed(e.data((1, *[7] * rank, channels)) - 5)
        if prim in (ops.pool, ops.average_pool):
            return prim(x, window=window, **attrs)
        return prim(x, constant(floats(6, *[3] * rank, 4)), constant(floats(6)), window=window, groups=1)

    return build


def doubled(length):
    at = np.clip((np.arange(2 * length) + 0.5) / 2 - 0.5, 0, length - 1)
    below = np.floor(at).astype(int)
    return ops.Taps(np.stack([below, np.minimum(below + 1, length - 1)]), np.stack([1 - (at - below), at - below]))


FORMS = [
    *(
        elementwise(prim)
        for prim in (*ELEMENTWISE_NAMES, *LOGIC_NAMES, ops.rsqrt, ops.remainder)
        if prim is not ops.select
    ),
    lambda e: ops.select(e.x(dtype=BOOL), e.x(), e.x(e.shape[-1:])),
    lambda e: e.x() / 256,
    lambda e: e.x() / constant(e.positive()),
    lambda e: ops.power(e.feed(e.positive()), 2.5),
    lambda e: ops.gelu(e.x(), approximate=False),
    lambda e: hard_swish(e.x()),
    lambda e: leaky_relu(e.x(), slope=0.2),
    lambda e: ops.clip(e.x(), -1, 2),
    lambda e: abs(e.x().reshape((-1, 2))).reshape(e.shape),
    lambda e: e.x().transpose(list(reversed(range(len(e.shape))))),
    lambda e: ops.broadcast(e.x((*e.shape[:-1], 1)), shape=e.shape),
    lambda e: e.x()[..., 1:30],
    lambda e: e.x()[..., 1:30:2],
    lambda e: ops.reverse(e.x(), axes=[0]),
    lambda e: ops.pad_axis(e.x(), 0, 1, 2, 1),
    lambda e: ops.concat(e.x(), e.x(), axis=0),
    lambda e: ops.gather(e.x(), e.feed(np.int32([1, 0, 1])), axis=0),
    *(lambda e, kind=kind: ops.reduce(e.x(), kind=kind, axes=[len(e.shape) - 1]) for kind in ("sum", "max", "min")),
    lambda e: ops.reduce(e.x(bits=4), kind="product", axes=[0]),
    lambda e: ops.mean(e.x(), axes=[0]),
    lambda e: ops.cumulative(e.x(), kind="sum", axis=len(e.shape) - 1),
    lambda e: ops.argmax(e.x(bits=4), axis=len(e.shape) - 1),
    lambda e: ops.argsort(e.x(bits=4), axis=len(e.shape) - 1, descending=True, count=17),
    lambda e: ops.softmax(e.x(), axes=[0]),
    lambda e: ops.layer_norm(e.x() * 100, axes=[len(e.shape) - 1], epsilon=1e-5),
    lambda e: ops.matmul(e.x(bits=8), e.x((*e.shape[:-2], 40, 7), 8)),
    lambda e: ops.resize(e.x(), axes=[1, 2], taps=[doubled(size) for size in e.shape[1:3]]),
    windowed(ops.pool, (2, 1), kind="max"),
    windowed(ops.average_pool, (0, 0)),
    windowed(ops.average_pool, (2, 2), stride=1),
    *(windowed(ops.conv, (1, 0), dilation) for dilation in (1, 2)),
    *(windowed(ops.conv_transpose, (1, 0), dilation) for dilation in (1, 2)),
    windowed(ops.conv_transpose, (0, -1), stride=3),
    windowed(ops.conv, (4, 4), stride=1),
]
NARROW = (I8, U8, I16, U16, U32, I64)
CONVERSIONS = [
    *((source, result) for source in (F32, I32, BOOL) for result in (F32, I32, BOOL) if source != result),
    *((source, I32) for source in NARROW),
    *((I32, result) for result in NARROW),
    (F16, F32),
    (F32, F16),
]


def conversion(result):
    def build(e):
        return (
            e.feed(e.data(dtype=result).astype(I32)).astype(result) if result in NARROW else e.x(bits=11).astype(result)
        )

    return build


def sweep_forms() -> dict:
    cases = [(build, dtype) for build in FORMS for dtype in (F32, I32, BOOL)]
    found = defaultdict(dict)
    for build, dtype in [*cases, *((conversion(result), source) for source, result in CONVERSIONS)]:
        for rank in range(1, len(SHAPE) + 1):
            example, op = Example(dtype, rank), None
            with suppress(Exception):  # The form does not exist for that type or that rank.
                op = build(example)
            if op is None or not op.operands or not (has_form(op) or op.prim in OWN_OPS):
                continue
            (form, type_name), model = form_of(op), write_native(in_qnn_form(Graph(example.inputs, {"y": op}), CHIP)[0])
            outcome = verdict(model, example.feeds)
            if outcome != "works":
                if rank <= USUAL_RANK or type_name not in found[form]:  # The ranks that passed did so by luck.
                    found[form][type_name] = outcome
                break
            found[form][type_name] = rank
    return dict(sorted(found.items()))


class Group(Net):
    def __init__(self, dtype):
        super().__init__(opset=21)
        self.dtype, self.top = dtype, np.iinfo(dtype).max

    def grid(self, reach=4.0, zero=0.5):
        return np.float32(2 * reach / (self.top + 1)), np.array((self.top + 1) * zero, self.dtype)

    def x(self, *shape, zero=0.5):
        array = np.maximum(integers(self.dtype, *shape or (2, 4, 6, 8), seed=len(self.feeds)), self.top // 8)
        return self.DequantizeLinear(self.feed(array), *self.grid(zero=zero))

    def filters(self, *shape, axis=0, dtype=I8):
        data = (np.maximum(integers("int8", *shape), -127) >> (0 if dtype == I8 else 4)).astype(dtype)
        scales = np.linspace(1e-3, 2e-3, shape[axis], dtype=F32) * (1 if dtype == I8 else 16)
        return self.DequantizeLinear(data, scales, np.zeros(shape[axis], dtype), axis=axis)


def products(dtype):
    return {
        "Conv": lambda n: n.Conv(n.x(), n.filters(8, 4, 3, 3, dtype=dtype), floats(8), pads=[1] * 4),
        "ConvTranspose": lambda n: n.ConvTranspose(n.x(), n.filters(4, 8, 2, 2, axis=1, dtype=dtype), strides=[2, 2]),
        "Gemm": lambda n: n.Gemm(n.x(5, 16), n.filters(16, 8, axis=1, dtype=dtype), floats(8)),
        "MatMul": lambda n: n.MatMul(n.x(2, 5, 16), n.filters(16, 8, axis=1, dtype=dtype)),
    }


UNARY = "Abs Ceil Cos Floor Gelu HardSwish LeakyRelu Neg Relu Sigmoid Sin Softmax Tanh Transpose".split()  # noqa: SIM905
GROUPS = {
    **products(I8),
    **{op: lambda n, op=op: getattr(n, op)(n.x()) for op in UNARY},
    **{op: lambda n, op=op: getattr(n, op)(n.x(zero=0)) for op in ("Log", "Reciprocal", "Sqrt")},
    **{op: lambda n, op=op: getattr(n, op)(n.x(), n.x()) for op in ("Add", "Max", "Min", "Mul", "Sub")},
    **{op: lambda n, op=op: getattr(n, op)(n.x(), [2]) for op in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")},
    **{
        op: lambda n, op=op: getattr(n, op)(n.x(), kernel_shape=[3, 3], pads=[1] * 4)
        for op in ("AveragePool", "MaxPool")
    },
    "Clip": lambda n: n.Clip(n.x(), np.float32(-1), np.float32(2)),
    "Concat": lambda n: n.Concat(n.x(), n.x(zero=0), axis=1),
    "DepthToSpace": lambda n: n.DepthToSpace(n.x(2, 12, 6, 8), blocksize=2, mode="CRD"),
    "Div": lambda n: n.Div(n.x(), n.x(zero=0)),
    "Exp": lambda n: n.Exp(n.x(zero=0.75)),
    "Expand": lambda n: n.Expand(n.x(2, 1, 5), [2, 3, 5]),
    "Gather": lambda n: n.Gather(n.x(), n.feed(np.int32([1, 3])), axis=1),
    "GridSample": lambda n: n.GridSample(
        n.x(), n.DequantizeLinear(n.feed(integers(n.dtype, 2, 5, 3, 2)), *n.grid(1.2))
    ),
    "LayerNormalization": lambda n: n.LayerNormalization(
        n.x(), *(n.DequantizeLinear(integers(n.dtype, 8), *n.grid(1)) for _ in range(2))
    ),
    "Pad": lambda n: n.Pad(n.x(), [0, 0, 1, 0, 0, 0, 1, 2], np.float32(1)),
    "PRelu": lambda n: n.PRelu(n.x(), n.DequantizeLinear(integers(n.dtype, 1, 4, 1, 1), *n.grid(1))),
    "Reshape": lambda n: n.Reshape(n.x(), [8, 48]),
    "Resize": lambda n: n.Resize(n.x(), "", "", [2, 4, 12, 16], mode="linear"),
    "Slice": lambda n: n.Slice(n.x(), [1], [5], [2], [2]),
    "Where": lambda n: n.Where(n.feed(integers("int8", 2, 4, 6, 8) > 0), n.x(), n.x()),
}
KEEPING_THEIR_GRID = ("DepthToSpace", "Expand", "Gather", "MaxPool", "Pad", "Reshape", "Slice", "Transpose")
OWN_GRIDS = {"Sigmoid": (0.5, 0), "Softmax": (0.5, 0), "Tanh": (1, 0.5), **dict.fromkeys(KEEPING_THEIR_GRID, (4, 0.5))}


def group_verdict(name, build, dtype) -> str:
    """Checks a quantized op to within 1% of its range, which is the tolerance for float16."""
    net = Group(dtype)
    y = net.QuantizeLinear(build(net), *net.grid(*OWN_GRIDS.get(name, (8, 0.5))))
    return verdict(net.model(y), net.feeds, net.top // 100)


def sweep_groups() -> dict:
    found = {
        name: {f"u{8 * x.itemsize}": group_verdict(name, build, x) for x in (U8, U16)} for name, build in GROUPS.items()
    }
    for name, build in products(np.dtype(ml_dtypes.int4)).items():
        outcomes = [group_verdict(name, build, dtype) for dtype in (U8, U16)]
        found[name]["i4"] = next((outcome for outcome in outcomes if outcome != "works"), "works")
    return dict(sorted(found.items()))


def main() -> None:
    tables = {"forms": sweep_forms(), "groups": sweep_groups()}
    parts = [f'  "qnn_version": "{installed_version()}"']
    for name, table in tables.items():
        rows = ",\n".join(f"    {json.dumps(key)}: {json.dumps(row)}" for key, row in table.items())
        parts.append(f'  "{name}": {{\n{rows}\n  }}')
    SUPPORT_FILE.write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    main()

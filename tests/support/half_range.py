"""Single ONNX operators, each with inputs from all of float16's range, and a check of each element of their results."""

import numpy as np

import converters
from converters.engines.hexagon.qnn import CURVE_ERRORS, FUSED_CURVE_ERRORS
from tests.support.checks import onnx_runtime
from tests.support.models import Net

F = np.float32
LARGEST, SMALLEST_NORMAL = 65504, 2.0**-14
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
EVERY = np.sort(HALVES[np.isfinite(HALVES)]).astype(F)
NORMAL = EVERY[(np.abs(EVERY) >= SMALLEST_NORMAL) | (EVERY == 0)]
SOME = np.unique(np.concatenate([NORMAL[::317], NORMAL[-1:], F([0, 1, -1, 2, -2, 3, 0.5, 16384, -16384])]))
PAIRS = [x.ravel() for x in np.meshgrid(SOME, SOME)]


def rows(length=8):
    """At every magnitude: around zero, all of one sign, and with one element that dwarfs the others."""
    random, scales = np.random.default_rng(0), np.geomspace(2.0**-11, 16000, 120)[:, None]
    centred = np.clip(random.standard_normal((len(scales), length)), -4, 4)
    spiked = centred * np.where(np.arange(length) == 2, 1, 1e-2)
    every = np.concatenate([x * scales for x in (centred, abs(centred), -abs(centred), spiked)])
    return np.where(abs(every) < SMALLEST_NORMAL, 0, every).astype(np.float16).astype(F)


def convolved(net):
    return net.Conv(net.feed(np.resize(NORMAL, (1, 32, 48, 48))), np.eye(32, dtype=F)[:, :, None, None])


UNARY = [
    *["Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Celu", "Cos", "Cosh", "Elu", "Erf", "Exp"],
    *["Floor", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log", "Mish", "Neg", "Reciprocal", "Relu", "Round"],
    *["Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Tan", "Tanh"],
    "ThresholdedRelu",
]
BINARY = ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "PRelu", "Equal", "Greater", "LessOrEqual"]
REDUCING = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare"]
ELEMENTWISE = {
    **{op: lambda n, op=op: getattr(n, op)(n.feed(NORMAL)) for op in UNARY},
    **{op: lambda n, op=op: getattr(n, op)(*map(n.feed, PAIRS)) for op in BINARY},
    "Mod": lambda n: n.Mod(*map(n.feed, PAIRS), fmod=1),
    "Gelu by tanh": lambda n: n.Gelu(n.feed(NORMAL), approximate="tanh"),
    "SiLU": lambda n: n.Mul(x := n.feed(NORMAL), n.Sigmoid(x)),
    "rsqrt": lambda n: n.Reciprocal(n.Sqrt(n.feed(NORMAL))),
    "Clip": lambda n: n.Clip(n.feed(NORMAL), F(-300), F(40000)),
    "Cast": lambda n: n.Cast(n.feed(NORMAL), to=6),
    **{f"Div by {k:g}": lambda n, k=k: n.Div(n.feed(NORMAL), F(k)) for k in (1e-6, 1e-3, 3, 32768, 1e6)},
    **{f"Mul by {k:g}": lambda n, k=k: n.Mul(n.feed(NORMAL), F(k)) for k in (1e-8, 1e-6, 1e-3, 1e6)},
    **{f"Pow of {k:g}": lambda n, k=k: n.Pow(n.feed(NORMAL), F(k)) for k in (-2, 0.3, 1.5, 4, 5)},
    **{f"Pow with base {k:g}": lambda n, k=k: n.Pow(F(k), n.feed(NORMAL)) for k in (0.5, 10000)},
}
ELEMENTWISE |= {
    **{f"{op} after Conv": lambda n, op=op: getattr(n, op)(convolved(n)) for op in ("Tanh", "Gelu")},
    "SiLU after Conv": lambda n: n.Mul(x := convolved(n), n.Sigmoid(x)),
    "Floor of Div": lambda n: n.Floor(n.Div(*(n.feed(x.astype(F)) for x in np.meshgrid(range(500), range(1, 99))))),
    "the least of a Reciprocal": lambda n: n.Min(n.Reciprocal(n.feed(np.unique(SOME) + F(0))), F(5)),
    "Sigmoid written out": lambda n: n.Reciprocal(n.Add(n.Exp(n.Neg(n.feed(NORMAL))), F(1))),
}
# What is left of the hardware's precision, as a function of the inputs: the errors of its tables, and of rounding
# a sum near zero. A period or a quotient is rounded to float16 too, which costs as much as rounding the input.
UNIT = 2.0**-10
PRECISION = {
    "Gelu": lambda x: CURVE_ERRORS["gelu"],
    "Gelu by tanh": lambda x: CURVE_ERRORS["gelu"],
    "SiLU": lambda x: CURVE_ERRORS["sigmoid"] * np.minimum(abs(x), 16),
    "Tanh after Conv": lambda x: FUSED_CURVE_ERRORS["tanh"],
    "Gelu after Conv": lambda x: FUSED_CURVE_ERRORS["gelu"],
    "SiLU after Conv": lambda x: FUSED_CURVE_ERRORS["sigmoid"] * np.minimum(abs(x), 16),
    "HardSigmoid": lambda x: UNIT / 2,
    "HardSwish": lambda x: 3 * UNIT,
    "Sin": lambda x: np.minimum(CURVE_ERRORS["sin"] + 2 * UNIT * abs(x), 2),
    "Cos": lambda x: np.minimum(CURVE_ERRORS["cos"] + 2 * UNIT * abs(x), 2),
    "Tan": lambda x: np.where(abs(np.cos(x)) > 8 * UNIT * abs(x), 4 * UNIT * (abs(x) + 0.1) / np.cos(x) ** 2, np.inf),
    "Mod": lambda a, b: np.where(abs(a - b * np.rint(a / b)) < 2 * UNIT * abs(a), abs(b), UNIT * abs(a)),
}
BY_ROWS = {
    **{f"Reduce{op}": lambda n, op=op: getattr(n, f"Reduce{op}")(n.feed(rows()), [1]) for op in REDUCING},
    **{op: lambda n, op=op: getattr(n, op)(n.feed(rows())) for op in ("Softmax", "LogSoftmax", "LpNormalization")},
    "ReduceProd": lambda n: n.ReduceProd(n.feed(rows(3)[:, 1:]), [1]),
    "a long ReduceMean": lambda n: n.ReduceMean(n.feed(rows(1024)), [1]),
    "ArgMax": lambda n: n.ArgMax(n.feed(rows()), axis=1),
    "CumSum": lambda n: n.CumSum(n.feed(rows()), np.int64(1)),
    "LayerNormalization": lambda n: n.LayerNormalization(n.feed(rows(64)), np.ones(64, F)),
    "InstanceNormalization": lambda n: n.InstanceNormalization(n.feed(rows(64)[:, None]), F([1]), F([0])),
    "MatMul": lambda n: n.MatMul(n.feed(rows()), np.tri(8, dtype=F) / 8),
    "Conv": lambda n: n.Conv(n.feed(rows()[:, None]), F([[[0.25, 0.5, 0.25]]])),
    "AveragePool": lambda n: n.AveragePool(n.feed(rows()[:, None]), kernel_shape=[4]),
    "GlobalAveragePool": lambda n: n.GlobalAveragePool(n.feed(rows(256).reshape(-1, 1, 16, 16))),
    "MaxPool": lambda n: n.MaxPool(n.feed(rows()[:, None]), kernel_shape=[3], pads=[1, 1]),
    "Resize": lambda n: n.Resize(n.feed(rows().reshape(-1, 1, 2, 4)), "", F([1, 1, 2, 2]), mode="linear"),
}
OPERATORS = ELEMENTWISE | BY_ROWS


def wrong_elements(name, folder, target="hexagon", **options):
    """Returns the inputs, the result and ONNX Runtime's, where that is a float16 and the artifact is 1% off it."""
    net = Net()
    model = net.save(folder / "model.onnx", OPERATORS[name](net))
    report = converters.convert(model, target, folder / "out", verify=False, **options)
    assert report.status == "succeeded", report.errors
    (actual,), (expected,) = (
        x.values() for x in (converters.run(folder / "out", net.feeds), onnx_runtime(model, net.feeds))
    )
    got, want, inputs = actual.astype(float), expected.astype(float), list(net.feeds.values())
    with np.errstate(all="ignore"):
        allowed = 0.01 * abs(want) + SMALLEST_NORMAL + (PRECISION[name](*inputs) if name in PRECISION else 0)
        if name in BY_ROWS:  # A sum is as exact as its largest term.
            flat = want.reshape(len(want), -1)
            is_linear = "Norm" not in name and name != "Softmax"
            peaks = abs(inputs[0].reshape(len(want), -1) if is_linear else flat).max(1)
            allowed = allowed + 2e-3 * peaks.reshape(-1, *[1] * (want.ndim - 1))
            inputs = [
                np.broadcast_to(
                    abs(inputs[0]).reshape(len(want), -1).max(1).reshape(-1, *[1] * (want.ndim - 1)), want.shape
                )
            ]
        is_wrong = (abs(want) <= LARGEST * 0.99) & ~(abs(got - want) <= allowed)
    return [x[is_wrong] for x in (*inputs, got, want)]

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from converters.ir import Graph, TensorType, ops, parameter
from converters.ir.builder import building
from converters.ir.interpreter import interpret
from converters.ir.types import F32, I32
from converters.passes.value_ranges import value_ranges

OF_ANY_NUMBERS = [
    *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / b, ops.maximum, ops.minimum),
    lambda a, b: -abs(a),
    lambda a, b: a * a - 3,
    lambda a, b: ops.select(a > b, a, b * 2),
    lambda a, b: a - ops.max_(a, [0]),
    lambda a, b: ops.sum_(a, [0]) + b,
    lambda a, b: ops.cumulative(a, kind="sum", axis=0),
    lambda a, b: ops.pad_axis(a, 0, 1, 0, 9)[:16],
    lambda a, b: ops.matmul(a.reshape((4, 4)), b.reshape((4, 4))).reshape((16,)),
]
UNARY = [ops.exp, ops.log, ops.sqrt, ops.rsqrt, ops.reciprocal, ops.tanh, ops.sigmoid, ops.sin, ops.floor]
STEPS = {
    F32: [
        *OF_ANY_NUMBERS,
        *(lambda a, b, op=op: op(a) for op in UNARY),
        lambda a, b: ops.gelu(a, approximate=False),
        lambda a, b: ops.softmax(a, axes=[0]),
        lambda a, b: ops.layer_norm(a, axes=[0], epsilon=1e-5),
        lambda a, b: ops.clip(a, -99, 99).astype(I32).astype(F32),
    ],
    I32: [
        *OF_ANY_NUMBERS[:-1],
        *(ops.and_, ops.or_, ops.xor),
        lambda a, b: ~a,
        lambda a, b: ops.remainder(a, abs(ops.clip(b, -99, 99)) + 1),
        lambda a, b: a >> ops.clip(b, 0, 31),
        lambda a, b: a << ops.clip(b, 0, 31),
    ],
}


@settings(max_examples=300)
@given(st.sampled_from([F32, I32]), st.data())
def test_every_value_lies_within_its_range(dtype, data):
    inputs = {name: parameter(TensorType(dtype, (16,))) for name in "ab"}
    with building():
        values = [ops.clip(x, *sorted(data.draw(st.tuples(*[st.integers(-20, 20)] * 2)))) for x in inputs.values()]
        for _ in range(5):
            step, a, b = (data.draw(st.sampled_from(options)) for options in (STEPS[dtype], values, values))
            values.append(step(a, b))
    graph = Graph(inputs, {str(number): x for number, x in enumerate(values)})
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        results = interpret(graph, {name: (random.standard_normal(16) * 15).astype(dtype) for name in inputs})
    ranges = value_ranges(graph)
    for name, x in graph.outputs.items():
        numbers = results[name][np.isfinite(results[name])].astype(float)
        slack = 1e-5 * (np.abs(numbers) + 1) * (dtype == F32)
        assert ((numbers + slack >= ranges[x].low) & (numbers - slack <= ranges[x].high)).all(), (x, ranges[x], numbers)

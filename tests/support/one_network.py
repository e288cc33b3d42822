"""One small network, written in each source format, and computed with NumPy.

    hidden = tanh(x @ first)    kept = tanh(hidden @ second) @ third    y = kept @ matrix    z = sigmoid(y)

The inputs are x [batch, n, 32] and matrix [32, k]. Each writer leaves the named dimensions open, and returns the file.
If "state" is among the names, there is also after = sigmoid(before), of 32 elements.
"""

import numpy as np

from tests.support.models import Net
from tests.support.tflite import Tflite

SIZES = {"batch": 1, "n": 5, "k": 4}
WIDTH = 32


def _weights(seed):
    """They lie near 16 levels, so that three layers of 4 bits stay well above the least accepted SNR."""
    random = np.random.default_rng(seed)
    levels = random.integers(-7, 8, (WIDTH, WIDTH))
    np.fill_diagonal(levels, -8)
    return np.float32((levels + random.uniform(-0.1, 0.1, levels.shape)) / 24)


FIRST, SECOND, THIRD = map(_weights, range(3))


def results(x, matrix, from_hidden=False):
    y = np.tanh((x if from_hidden else np.tanh(x @ FIRST)) @ SECOND) @ THIRD @ matrix
    return {"y": y, "z": 1 / (1 + np.exp(-y))}


def _shapes(open_names, mark):
    batch, n, k = (mark(name) if name in open_names else size for name, size in SIZES.items())
    return [batch, n, WIDTH], [1, WIDTH, k], [batch, n, k]


def onnx(folder, open_names):
    net, (rows, matrix, _) = Net(), _shapes(open_names, str)
    x, matrix = net.input("x", rows), net.input("matrix", matrix)
    x = net.Tanh(net.MatMul(x, FIRST, name="first"), outputs=["hidden"])
    x = net.MatMul(net.Tanh(net.MatMul(x, SECOND, name="second")), THIRD, name="third")
    kept = [net.Sigmoid(net.input("before", [WIDTH]), outputs=["after"])] if "state" in open_names else []
    return net.save(folder / "m.onnx", net.Sigmoid(net.MatMul(x, matrix, outputs=["y"]), outputs=["z"]), *kept)


def tflite(folder, open_names):
    net, signatures = Tflite(), _shapes(open_names, lambda _: -1)
    x, matrix = (
        net.input(name, shape, shapeSignature=signature if -1 in signature else None)
        for name, shape, signature in zip(("x", "matrix"), _shapes((), None), signatures, strict=False)
    )

    def dense(x, weights, name):
        return net.op("FULLY_CONNECTED", x, np.ascontiguousarray(weights.T), None, name=name, keepNumDims=True)

    hidden = net.op("TANH", dense(x, FIRST, "first"), name="hidden")
    kept = dense(net.op("TANH", dense(hidden, SECOND, "second")), THIRD, "third")
    z = net.op("LOGISTIC", net.op("BATCH_MATMUL", kept, matrix, name="y"), name="z")
    before = {"before": net.input("before", [WIDTH])} if "state" in open_names else {}
    outputs = {"z": z} | ({"after": net.op("LOGISTIC", before["before"], name="after")} if before else {})
    net.signature("serve", net, {"x": x, "matrix": matrix, **before}, outputs)
    return net.save(folder / "m.tflite", *outputs.values())


def _module(open_names, name_of, constant, product, tanh, sigmoid, weight_shape):
    def tensor(shape):
        return f"tensor<{'x'.join(map(str, shape))}xf32>"

    rows, matrix, scores = map(tensor, _shapes(open_names, lambda _: "?"))
    square, lines, x = tensor(weight_shape), [], "%x"
    for name, weights, then in (("first", FIRST, "hidden"), ("second", SECOND, "inner"), ("third", THIRD, None)):
        lines.append(f"%{name}_weights = " + constant(f'dense<"0x{weights.tobytes().hex()}"> : {square}', square))
        lines.append(f'%{name} = {product(x, f"%{name}_weights", rows, square, rows)} loc("{name}")')
        if then:
            lines.append(f'{(x := f"%{then}")} = "{tanh}"(%{name}) : ({rows}) -> {rows} loc("{then}")')
    lines.append(f'%y = {product("%third", "%matrix", rows, matrix, scores)} loc("y")')
    lines.append(f'%z = "{sigmoid}"(%y) : ({scores}) -> {scores} loc("z")')
    arguments = f"%x: {rows} {name_of('x')}, %matrix: {matrix} {name_of('matrix')}"
    declared, returned = f"{scores} {name_of('z')}", f"%z : {scores}"
    if "state" in open_names:
        lines.append(f'%after = "{sigmoid}"(%before) : ({(row := tensor([WIDTH]))}) -> {row} loc("after")')
        arguments += f", %before: {row} {name_of('before')}"
        declared, returned = f"{declared}, {row} {name_of('after')}", f"%z, %after : {scores}, {row}"
    return f"func.func @main({arguments}) -> ({declared}) {{", "\n".join([*lines, f"return {returned}", "}"])


def stablehlo(folder, open_names):
    def product(a, b, *types):
        axes = (
            "batching_dims = [0] x [0], contracting_dims = [2] x [1]"
            if b == "%matrix"
            else "contracting_dims = [2] x [0]"
        )
        return f"stablehlo.dot_general {a}, {b}, {axes} : ({types[0]}, {types[1]}) -> {types[2]}"

    header, body = _module(
        open_names,
        lambda name: f'{{jax.{"result" if name in ("z", "after") else "arg"}_info = "{name}"}}',
        lambda value, _: f"stablehlo.constant {value}",
        product,
        "stablehlo.tanh",
        "stablehlo.logistic",
        [WIDTH, WIDTH],
    )
    (path := folder / "m.mlir").write_text(f"{header}\n{body}\n")
    return path


def tosa(folder, open_names):
    def constant(value, type):
        return f'"tosa.const"() {{values = {value}}} : () -> {type}'

    def product(a, b, *types):
        return f'"tosa.matmul"({a}, {b}, %zero, %zero) : ({types[0]}, {types[1]}, {one}, {one}) -> {types[2]}'

    one = "tensor<1xf32>"
    header, body = _module(
        open_names,
        lambda name: f'{{tosa.tensor_name = "{name}"}}',
        constant,
        product,
        "tosa.tanh",
        "tosa.sigmoid",
        [1, WIDTH, WIDTH],
    )
    (path := folder / "m.mlir").write_text(f"{header}\n%zero = {constant(f'dense<0.0> : {one}', one)}\n{body}\n")
    return path


WRITERS = {writer.__name__: writer for writer in (onnx, tflite, stablehlo, tosa)}

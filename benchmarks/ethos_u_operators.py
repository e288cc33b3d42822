"""Writes a small TFLite file for each int8 and 16×8 operator that Vela takes, in several shapes.

    .venv/bin/python -m benchmarks.ethos_u_operators FOLDER

Each file has a 1×1 convolution before and after the operator, as in a network. `benchmarks.ethos_u` compares them.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.tflite import RELU6, SAME, VALID, Kind, Tensor, Tflite

SHAPES = {"mid": (1, 16, 16, 64), "wide": (1, 40, 48, 12), "deep": (1, 4, 4, 320)}


class Layers:
    """Each public method adds one operator to `x`, or to `x` and `y`."""

    def __init__(self, dtype: str, shape: tuple[int, ...]) -> None:
        self._net, self._dtype, self._shape = Tflite(), dtype, shape
        source = self._net.input("x", shape, self._kind(0.05, 3))
        self._x, self._y = (
            self._conv(source, shape[3], shape[3], self._kind(*grid)) for grid in ((0.06, -9), (0.04, 5))
        )

    def _kind(self, scale: float, zero: int = 0) -> Kind:
        return Kind("int8", scale, zero) if self._dtype == "int8" else Kind("int16", scale / 256)

    def _filters(self, x: Tensor, shape: tuple[int, ...], axis: int = 0) -> tuple[Tensor, Tensor]:
        scales = np.linspace(0.5, 1, shape[axis]) / 40 / np.sqrt(np.prod(shape) / shape[axis])
        bias = Kind("int32" if self._dtype == "int8" else "int64", scales * x.kind.scale)
        return self._net.weights(*shape, kind=Kind("int8", scales, axis=axis)), self._net.weights(
            shape[axis], kind=bias
        )

    def _conv(
        self, x: Tensor, inputs: int, outputs: int, out: Kind, size: int = 1, stride: int = 1, **more: Any
    ) -> Tensor:
        filters = self._filters(x, (outputs, size, size, inputs))
        return self._net.op("CONV_2D", x, *filters, out=out, strideH=stride, strideW=stride, **more)

    def cases(self) -> Iterator[tuple[str, Callable[[], Tensor]]]:
        op, x, y, out = self._net.op, self._x, self._y, self._kind(0.07, -20)
        _, height, width, channels = self._shape
        is_8 = self._dtype == "int8"
        unit, signed_unit = (
            Kind(self._dtype, 2**-8 if is_8 else 2**-15, -128 * is_8),
            Kind(self._dtype, 2**-7 if is_8 else 2**-15),
        )

        def known(*shape: int) -> Tensor:
            return self._net.weights(*shape, kind=self._kind(0.004))

        def positive() -> Tensor:
            return op("RELU", x, out=self._kind(0.03, -128))

        for name in ("ABS", "ELU", "EXP", "GELU", "HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1", "QUANTIZE"):
            yield name, lambda name=name: op(name, x, out=out)
        for name in ("LOG", "RSQRT"):
            yield name, lambda name=name: op(name, positive(), out=out)
        yield "LOGISTIC", lambda: op("LOGISTIC", x, out=unit)
        yield "TANH", lambda: op("TANH", x, out=signed_unit)
        yield "SOFTMAX", lambda: op("SOFTMAX", x, out=unit, beta=1.0)
        yield "LEAKY_RELU", lambda: op("LEAKY_RELU", x, out=out, alpha=0.1)
        yield "PRELU", lambda: op("PRELU", x, self._net.weights(1, 1, channels, kind=Kind("int8", 0.004)), out=out)
        for name in ("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE"):
            yield name, lambda name=name: op(name, x, y, out=self._kind(0.2, 4))
            yield f"{name}-constant", lambda name=name: op(name, x, known(channels), out=self._kind(0.2, 4))
        yield "ADD-alike", lambda: op("ADD", x, op("QUANTIZE", y, out=x.kind), out=out, fusedActivationFunction=RELU6)
        for name in ("MAXIMUM", "MINIMUM"):
            yield name, lambda name=name: op(name, x, op("QUANTIZE", y, out=x.kind))
        for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
            for size, stride, padding in ((2, 2, VALID), (3, 1, SAME), (4, 4, VALID)):
                window = {
                    "filterHeight": size,
                    "filterWidth": size,
                    "strideH": stride,
                    "strideW": stride,
                    "padding": padding,
                }
                yield f"{name}-{size}", lambda name=name, window=window: op(name, x, **window)
        for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"):
            for axes in ([1, 2], [1], [2], [3]):
                kind = {"MEAN": out, "SUM": self._kind(1)}.get(name)
                yield (
                    f"{name}-{''.join(map(str, axes))}",
                    lambda name=name, axes=axes, kind=kind: op(name, x, axes, out=kind, keepDims=True),
                )
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
            for factor in (2, 4):
                twice, aligned = [height * factor, width * factor], [(n - 1) * factor + 1 for n in (height, width)]
                yield f"{name}-{factor}", lambda name=name, size=twice: op(name, x, size)
                yield f"{name}-{factor}-centers", lambda name=name, size=twice: op(name, x, size, halfPixelCenters=True)
                yield f"{name}-{factor}-corners", lambda name=name, size=aligned: op(name, x, size, alignCorners=True)
        for size, stride, dilation in ((3, 1, 1), (3, 2, 1), (4, 4, 1), (3, 1, 2), (3, 1, 4)):
            gaps = {"dilationHFactor": dilation, "dilationWFactor": dilation}
            label, strides = f"{size}-{stride}-{dilation}", {"strideH": stride, "strideW": stride}
            yield (
                f"CONV_2D-{label}",
                lambda window=(size, stride), gaps=gaps: self._conv(x, channels, channels, out, *window, **gaps),
            )
            yield (
                f"DEPTHWISE_CONV_2D-{label}",
                lambda size=size, more=gaps | strides: op(
                    "DEPTHWISE_CONV_2D",
                    x,
                    *self._filters(x, (1, size, size, channels), 3),
                    out=out,
                    depthMultiplier=1,
                    **more,
                ),
            )
        for size in (2, 3, 4):

            def transposed(size: int = size) -> Tensor:
                (weights, bias), shape = (
                    self._filters(x, (channels, size, size, channels)),
                    [1, 2 * height, 2 * width, channels],
                )
                return op("TRANSPOSE_CONV", shape, weights, x, bias, out=out, strideH=2, strideW=2)

            yield f"TRANSPOSE_CONV-{size}", transposed
        yield (
            "FULLY_CONNECTED",
            lambda: op("FULLY_CONNECTED", x, *self._filters(x, (channels, channels)), out=out, keepNumDims=True),
        )
        yield "BATCH_MATMUL", lambda: op("BATCH_MATMUL", x, y, out=self._kind(0.5), adjY=True)
        pads = [[0, 0], [1, 2], [2, 1], [0, 0]]
        yield "PAD", lambda: op("PAD", x, pads)
        yield "PAD-channels", lambda: op("PAD", x, [[0, 0], [0, 0], [0, 0], [2, 6]])
        yield "MIRROR_PAD", lambda: op("MIRROR_PAD", x, pads)
        for axis in (1, 2, 3):
            yield (
                f"CONCATENATION-{axis}",
                lambda axis=axis: op("CONCATENATION", x, op("QUANTIZE", y, out=x.kind), axis=axis),
            )
            yield f"REVERSE_V2-{axis}", lambda axis=axis: op("REVERSE_V2", x, [axis])
            yield (
                f"SPLIT-{axis}",
                lambda axis=axis: op("ADD", *op("SPLIT", axis, x, out=[x.kind] * 2, numSplits=2), out=out),
            )
        for perm in ([0, 2, 1, 3], [0, 1, 3, 2], [0, 3, 1, 2], [0, 2, 3, 1]):
            yield f"TRANSPOSE-{''.join(map(str, perm))}", lambda perm=perm: op("TRANSPOSE", x, perm)
        yield "SLICE", lambda: op("SLICE", x, [0, 1, 1, 0], [1, height - 2, width - 1, channels])
        yield "STRIDED_SLICE", lambda: op("STRIDED_SLICE", x, [0, 1, 0, 0], list(self._shape), [1, 2, 2, 1])
        yield "TILE", lambda: op("TILE", x, [1, 2, 2, 1])
        yield "GATHER", lambda: op("GATHER", x, [3, 0, 2, 2], axis=1)
        yield "ARG_MAX", lambda: op("ARG_MAX", x, 3, out=Kind("int32"), outputType=2)
        yield (
            "SELECT_V2",
            lambda: op(
                "SELECT_V2", op("GREATER", x, op("QUANTIZE", y, out=x.kind), out=Kind("bool")), x, known(1), out=x.kind
            ),
        )

    def save(self, path: Path, result: Tensor) -> None:
        if result.kind.scale is not None:
            self._net.returns(result)
            (array,) = self._net.expected().values()
            result = self._conv(
                result, array.shape[3], 8, self._kind(result.kind.scale * (1 if self._dtype == "int8" else 256))
            )
        # An operator that nothing reads would still cost its cycles in the file itself.
        read = {index for operator in self._net.graph.operators for index in operator.inputs}
        self._net.graph.operators = [
            one for one in self._net.graph.operators if one.outputs != [self._y.index] or self._y.index in read
        ]
        self._net.save(path, result)


def write(folder: Path, name: str, dtype: str, shape: str) -> Path | None:
    """Returns None if LiteRT has no such kernel."""
    layers, path = Layers(dtype, SHAPES[shape]), folder / f"{name}-{dtype}-{shape}.tflite"
    try:
        layers.save(path, dict(layers.cases())[name]())
    except RuntimeError:
        return None
    return path


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True, exist_ok=True)
    for name, _ in Layers("int8", SHAPES["mid"]).cases():
        for dtype in ("int8", "int16"):
            for shape in SHAPES:
                write(folder, name, dtype, shape)


if __name__ == "__main__":
    main()

"""Fits the cost model of Adreno's tiles to what Mesa's compiler makes of them for an Adreno 740.

    make mesa && .venv/bin/python -m benchmarks.adreno_tiles

It prints the constants of converters/targets/adreno/schedules/tiles.py, and how far the fit is off.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

import converters
from converters.targets.adreno.schedules import products
from converters.targets.adreno.schedules.tiles import Tile
from tests.support.models import Net, floats, integers

CHANNELS, FILTERS, SIDE = 128, 96, 56
WINDOWS = [(1, 1), (3, 1), (3, 2)]  # Size and stride.
TILES = [Tile(run, texels) for texels in (1, 2, 3) for run in (1, 2, 3, 4, 5, 7) if run * texels <= 12]


def layer(path, arithmetic, size, stride):
    """Builds a convolution between pools, so that its input and its result are packed."""
    net, shape = Net(), (1, CHANNELS, SIDE + 1, SIDE + 1)
    window = {"pads": [size // 2] * 4, "strides": [stride] * 2}
    if arithmetic == "words":
        x = net.MaxPool(net.feed(integers(np.int8, *shape)), kernel_shape=[2, 2])
        y = net.ConvInteger(x, integers(np.int8, FILTERS, CHANNELS, size, size), np.int8(3), **window)
        y = net.QuantizeLinear(net.Cast(y, to=1), np.float32(100), np.int8(0))
    else:
        x = net.MaxPool(net.feed(floats(*shape)), kernel_shape=[2, 2])
        y = net.Relu(net.Conv(x, floats(FILTERS, CHANNELS, size, size), floats(FILTERS), **window))
    return net.save(path, net.MaxPool(y, kernel_shape=[2, 2]))


def measure(model, tile, arithmetic):
    """Returns the tile's work, and Mesa's statistics for its kernel."""
    options = {"arithmetic": "half"} if arithmetic == "half" else {}
    with patch.object(products, "best_tile", return_value=tile) as choice:
        report = converters.convert(model, "adreno", model.with_name("out"), verify=False, **options)
    (figures,) = (kernel.mesa for kernel in report.kernels if kernel.kernel == "conv")
    return choice.call_args.args[0], figures


def fit(rows):
    """Fits weights by relative least squares. Each row has the features, and then the measured figure."""
    features, figures = np.array(rows)[:, :-1], np.array(rows)[:, -1]
    weights = np.linalg.lstsq(features / figures[:, None], np.ones(len(rows)), rcond=None)[0]
    return weights.round(2).tolist(), float(np.std(features @ weights / figures))


def main(folder):
    for arithmetic in ("float", "half", "words"):
        slots, registers = [], []
        for size, stride in WINDOWS:
            model = layer(folder / "layer.onnx", arithmetic, size, stride)
            for tile in TILES:
                work, figures = measure(model, tile, arithmetic)
                if figures.multiply_adds_per_slot is None:  # The compiler unrolled the loop.
                    continue
                inputs, weights = work.reads(tile)
                products_in_loop = weights * 4 * tile.run
                all_slots = products_in_loop * (4 if arithmetic == "words" else 1) / figures.multiply_adds_per_slot
                slots.append([inputs, weights, 1, all_slots - products_in_loop])
                registers.append([tile.run * tile.texels, inputs, weights, 1, figures.registers])
        for name, rows in ("slots", slots), ("registers", registers):
            print(arithmetic, name, "{}, off by {:.0%}".format(*fit(rows)), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))

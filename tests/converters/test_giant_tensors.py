"""A few bytes can ask for a tensor that no machine holds. That is the model's fault, and is said at once."""

import numpy as np
import pytest

import converters
from tests.support.models import Net

ONE = np.int64(1)
GROWTHS = {
    "Tile": lambda net, x, n: net.Tile(x, [1, 1, 1, n], name="giant"),
    "Expand": lambda net, x, n: net.Expand(x, [n, 1, 2, 2], name="giant"),
    "Pad": lambda net, x, n: net.Pad(x, [0] * 7 + [n], name="giant"),
    "Pad by reflection": lambda net, x, n: net.Pad(x, [0] * 7 + [n], mode="reflect", name="giant"),
    "Resize": lambda net, x, n: net.Resize(x, "", "", [1, 1, 2, n], mode="linear", name="giant"),
    "Resize by scales": lambda net, x, n: net.Resize(x, "", np.float32([1, 1, 1, n]), name="giant"),
    "ConstantOfShape": lambda net, x, n: net.ConstantOfShape([n, 2], name="giant"),
    "Range": lambda net, x, n: net.Range(ONE, np.int64(n), ONE, name="giant"),
    "OneHot": lambda net, x, n: net.OneHot(x, np.int64(n), np.float32([0, 1]), name="giant"),
    "Conv": lambda net, x, n: net.Conv(x, np.ones((1, 1, 1, 1), np.float32), pads=[0, 0, 0, n], name="giant"),
    "ConvTranspose": lambda net, x, n: net.ConvTranspose(x, np.ones((1, 1, 1, 1), "f4"), strides=[1, n], name="giant"),
    "MaxUnpool": lambda net, x, n: net.MaxUnpool(
        x, np.zeros((1, 1, 2, 2), np.int64), kernel_shape=[1, 1], strides=[1, n], name="giant"
    ),
    "CenterCropPad": lambda net, x, n: net.CenterCropPad(x, [1, 1, 2, n], name="giant"),
    "HannWindow": lambda net, x, n: net.HannWindow(np.int64(n), name="giant"),
    "DFT": lambda net, x, n: net.DFT(x, np.int64(n), name="giant"),
    "AffineGrid": lambda net, x, n: net.AffineGrid(np.ones((1, 2, 3), np.float32), [1, 1, 2, n], name="giant"),
    "MelWeightMatrix": lambda net, x, n: net.MelWeightMatrix(
        np.int64(8), np.int64(n), np.int64(8000), np.float32(0), np.float32(4000), name="giant"
    ),
}


@pytest.mark.parametrize("length", [2**42, 2**62], ids=["2**42", "2**62"])
@pytest.mark.parametrize("op", GROWTHS)
def test_the_node_is_refused(tmp_path, op, length):
    net = Net()
    model = net.save(tmp_path / "m.onnx", GROWTHS[op](net, net.input("x", [1, 1, 2, 2]), length))
    report = converters.convert(model, "stablehlo", tmp_path, diagnose_seconds=0)
    assert [(found.code, found.node) for found in report.errors] == [("size_limit", "giant")]

import re

import numpy as np
import pytest
from jaxlib.mlir.dialects import stablehlo

import converters
from tests.support.checks import assert_like_runtime, assert_verified, codes
from tests.support.models import Net, floats


def version_of(portable):
    return re.search(rb"StableHLO_v([\d.]+)", portable.read_bytes()[:64]).group(1).decode()


def test_only_stablehlo_and_func_and_an_old_default_version(tmp_path):
    net = Net()
    x = net.input("x", [2, 3])
    model = net.save(tmp_path / "m.onnx", net.Erf(x), net.Gelu(x), net.Atan(x), net.ArgMax(x))
    assert_verified(converters.convert(model, "stablehlo", tmp_path))
    assert set(re.findall(r'"(\w+)\.\w+"\(', (tmp_path / "model.stablehlo.mlir").read_text())) == {
        "stablehlo",
        "func",
    }
    months_ago = stablehlo.get_version_from_compatibility_requirement(
        stablehlo.StablehloCompatibilityRequirement.WEEK_12
    )
    version = version_of(tmp_path / "model.stablehlo.mlirbc")
    assert stablehlo.get_smaller_version(version, months_ago) == version


@pytest.mark.parametrize("version", ["0.9.0", "1.9.0", "1.17.0"])
def test_version(tmp_path, example, version):
    assert_verified(converters.convert(example, "stablehlo", tmp_path, version=version))
    assert version_of(tmp_path / "model.stablehlo.mlirbc") == version


@pytest.mark.parametrize("version", ["9.0.0", "0.1.0", "latest"])
def test_a_version_that_cannot_be_written(tmp_path, example, version):
    assert codes(converters.convert(example, "stablehlo", tmp_path, version=version)) == ["invalid_option"]


def test_64_bit_types_and_empty_tensors_are_kept():
    net = Net()
    outputs = [
        net.Mul(net.feed(np.int64([2**40])), np.int64(3)),
        net.Exp(net.feed(floats(3, dtype="float64"))),
        net.Relu(net.feed(floats(0, 2))),
    ]
    assert "narrowed_type" not in codes(assert_like_runtime(net, outputs, "stablehlo", 1e-14), "warning")


def test_uniform_weights_before_a_pool():
    net = Net()
    features = net.Conv(net.feed(floats(1, 256, 56, 56)), np.full((128, 256, 1, 1), 0.02, np.float32))
    assert_like_runtime(
        net,
        [pool(features, kernel_shape=[2, 2], strides=[2, 2]) for pool in (net.AveragePool, net.MaxPool)],
        "stablehlo",
    )


@pytest.mark.parametrize("factor", [1 / 169, 1 / 8])
def test_softmax_of_a_huge_product(factor):
    net = Net()
    logits = net.Mul(net.feed(floats(4, 1000) * np.float32(1e12)), np.float32(factor))
    assert_like_runtime(net, [net.Softmax(logits), net.ReduceLogSumExp(logits, [1])], "stablehlo")


@pytest.mark.parametrize("width", [7, 1000])
@pytest.mark.parametrize("mask_is_input", [False, True])
def test_softmax_of_a_huge_product_under_a_mask(width, mask_is_input):
    net, mask = Net(), floats(width) * np.float32(1e9)
    logits = net.Mul(net.feed(floats(64, width) * np.float32(1e12)), np.float32(1 / 169))
    logits = net.Add(logits, net.feed(mask) if mask_is_input else mask)
    assert_like_runtime(net, [net.Softmax(logits)], "stablehlo")

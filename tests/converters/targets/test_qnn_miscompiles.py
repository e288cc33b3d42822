"""Graphs that Qualcomm's compiler refuses or gets wrong in their plain form. Expected values are ONNX Runtime's."""

import numpy as np
import pytest

import converters
from tests.support.checks import assert_verified, codes, onnx_runtime
from tests.support.models import Net, floats, integers
from tests.support.quantized import grid

F = np.float32
GRIDS = {"uint8": (0.04, 110), "uint16": (2e-4, 32768)}


def snr_db(got, want):
    return 10 * np.log10(np.sum(np.square(want, dtype=float)) / (np.sum(np.square(got - want.astype(float))) + 1e-30))


def results(net, folder, *outputs, **options):
    """Returns the report, and each output of the artifact with ONNX Runtime's."""
    model = net.save(folder / "m.onnx", *outputs)
    report = converters.convert(model, "hexagon", folder / "out", backend="qnn", **{"inputs": net.feeds} | options)
    assert_verified(report)
    assert "compiled_as_written" not in codes(report, "warning")
    got = converters.run(folder / "out", net.feeds)
    return report, {name: (got[name], want) for name, want in onnx_runtime(model, net.feeds).items()}


def assert_close(pairs, least_db):
    assert {name: db for name, pair in pairs.items() if (db := snr_db(*pair)) < least_db} == {}


def routes(report):
    return {op.route for op in report.quantized_ops}


def samples_like(net):
    """Returns 16 calibration samples, of which the first is the net's own."""
    return {name: np.stack([x, *floats(15, *x.shape, dtype=x.dtype)]) for name, x in net.feeds.items()}


class QdqNet(Net):
    """A net whose activations have the integer type `dtype`, or stay float if that is None."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def rounded(self, x, scale=None, zero=None):
        if self.dtype is None:
            return x
        own = grid(scale or GRIDS[self.dtype][0], GRIDS[self.dtype][1] if zero is None else zero, self.dtype)
        return self.DequantizeLinear(self.QuantizeLinear(x, *own), *own)

    def tensor(self, *shape):
        return self.rounded(self.feed(floats(*shape, seed=len(self.feeds))))

    def filters(self, *shape, scale=0.002):
        stored = integers("int8", *shape)
        return self.DequantizeLinear(stored, *grid(scale, 0)) if self.dtype else stored * F(scale)


def test_shared_filters_keep_the_scales_of_their_own_batch_norms(tmp_path):
    net = Net()
    filters, offsets, outputs = net.weight(floats(4, 4, 3, 3)), floats(4), []
    for size, gains in (6, F([1, 1.2, 0.8, 1])), (3, F([2, 0.5, 1.5, 3])):
        y = net.Conv(net.feed(floats(1, 4, size, size)), filters, pads=[1] * 4)
        outputs.append(net.BatchNormalization(y, gains, offsets, offsets, np.ones(4, F)))
    assert_close(results(net, tmp_path, *outputs, quantize="int8", inputs=samples_like(net))[1], 25)


def test_packed_weights_with_a_partial_last_block(tmp_path):
    net, sizes = Net(), {"K": 80, "N": 32, "bits": 4, "block_size": 32}
    y = net.MatMulNBits(
        net.feed(floats(3, 80)), integers("uint8", 32, 3, 16), floats(96), domain="com.microsoft", **sizes
    )
    assert_close(results(net, tmp_path, y)[1], 55)


@pytest.mark.parametrize(("dtype", "least_db"), [(None, 55), ("uint8", 25), ("uint16", 55)])
def test_padding_holds_its_value_whatever_reads_it(tmp_path, dtype, least_db):
    net = QdqNet(dtype)
    rounded, image = net.rounded, net.rounded(net.Conv(net.tensor(1, 4, 6, 8), net.filters(4, 4, 1, 1, scale=0.006)))
    rows = rounded(net.Pad(net.tensor(3, 80), [0, 0, 0, 16]))
    channels = rounded(net.Pad(image, [0, 0, 0, 0, 0, 1, 0, 0], F(0.48)))
    joined = rounded(net.Concat(net.tensor(3, 5), rounded(np.zeros((3, 2), F)), axis=1))
    outputs = [
        net.MatMul(rows, net.filters(96, 32)),
        net.MatMul(joined, net.filters(7, 32, scale=0.006)),
        net.Conv(
            rounded(net.Concat(rounded(net.Neg(channels)), channels, axis=1)), net.filters(6, 10, 3, 3), pads=[1] * 4
        ),
        net.Pad(image, [0, 0, 1, 0, 0, 0, 1, 2]),
    ]
    report, pairs = results(net, tmp_path, *map(rounded, outputs))
    assert_close(pairs, least_db)
    assert [(op.node, op.reason) for op in report.quantized_ops if op.route == "float"] == []


def test_padding_beyond_a_quantized_range_does_not_saturate(tmp_path):
    net = QdqNet("uint8")
    ((got, want),) = results(net, tmp_path, net.Pad(net.tensor(3, 8), [0, 0, 0, 2], F(100)))[1].values()
    np.testing.assert_allclose(got, want, atol=0.05)


@pytest.mark.parametrize("strength", [0, 1e-4])
def test_a_dead_channel_keeps_its_bias_and_stays_on_integers(tmp_path, strength):
    net = Net()
    filters = floats(4, 4, 3, 3) * F([0.3, strength, 0.3, 0.3]).reshape(4, 1, 1, 1)
    y = net.Conv(net.feed(floats(1, 4, 6, 6)), filters, F([0.1, 1.2, 2, 3]), pads=[1] * 4)
    report, pairs = results(net, tmp_path, y, quantize="w8a16", inputs=samples_like(net))
    np.testing.assert_allclose(pairs[y][0][:, 1], 1.2, atol=0.005)
    assert routes(report) == {"kernel"}


def test_biases_that_are_not_int32_at_the_accumulators_scale(tmp_path):
    net, bias = QdqNet("uint16"), F([0.5, -1.2, 2, 1])
    x, filters = net.tensor(1, 4, 6, 6), net.filters(4, 4, 1, 1)

    def stored_bias(scale):
        return net.DequantizeLinear(np.int32(bias / scale), *grid(scale, 0, "int32"))

    outputs = [
        net.Conv(x, net.filters(4, 4, 1, 1, scale=1e-7), bias, name="too large"),
        net.Conv(x, filters, stored_bias(1e-3), name="another scale"),
        net.Conv(net.rounded(net.tensor(1, 4, 5, 5), 4e-4), filters, stored_bias(8e-7), name="after two scales"),
    ]
    report, pairs = results(net, tmp_path, *map(net.rounded, outputs))
    assert_close(pairs, 55)
    assert [op.node for op in report.quantized_ops if op.route == "float"] == ["too large"]


def test_float16_is_rounded_to_int8_and_not_truncated(tmp_path):
    """A column of equal weights adds up a bias of half a step in its inputs."""
    net, weights = Net(), floats(72, 40) * 0.2
    weights[32:64, 7] = 0.3
    y = net.Relu(net.MatMul(net.feed(floats(3, 72, dtype=np.float16)), weights.astype(np.float16)))
    report, pairs = results(net, tmp_path, y, quantize="int8", inputs=samples_like(net))
    want = onnx_runtime(tmp_path / "out/model.quantized.onnx", net.feeds)[y]
    np.testing.assert_allclose(pairs[y][0], want, atol=1.1 * report.verification.outputs[0].step)


def test_a_quantized_bilinear_resize_stays_one_op_in_either_layout(tmp_path):
    net = Net()
    image = net.Reshape(net.Transpose(net.feed(floats(1, 64, 16)), perm=[0, 2, 1]), [1, 16, 8, 8])
    y = net.Conv(net.Resize(image, "", F([1, 1, 4, 4]), mode="linear"), floats(8, 16, 1, 1) / 4)
    report, pairs = results(net, tmp_path, y, quantize="int8", inputs=samples_like(net))
    assert_close(pairs, 25)
    assert routes(report) == {"kernel"} and b"Gather" not in (tmp_path / "out/model.qnn.onnx").read_bytes()


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_quantized_gathers_clips_and_depthwise_convolutions(tmp_path, dtype):
    net = QdqNet(dtype)

    def depthwise(channels, size, dilation):
        window = {"strides": [2, 2], "dilations": [dilation] * 2, "pads": [size // 2 * dilation] * 4}
        filters = net.filters(channels, 1, size, size, scale=0.01 / size)
        return net.Conv(net.tensor(1, channels, 6, 11), filters, group=channels, **window)

    total = net.rounded(net.Add(net.tensor(1, 4, 6, 8), net.tensor(1, 4, 6, 8)))
    outputs = [
        *(net.Gather(net.tensor(1, 4, 8, row), np.arange(40) * 3 % 8, axis=2) for row in (8, 16, 32)),
        *(net.Clip(total, F(low), F(1)) for low in (0, -1)),
        *(depthwise(*form) for form in ((4, 1, 1), (3, 2, 1), (4, 3, 2), (8, 1, 2), (8, 2, 2))),
    ]
    report, pairs = results(net, tmp_path, *map(net.rounded, outputs))
    assert_close(pairs, 25)
    assert routes(report) == {"kernel"}


def test_a_16_bit_leaky_relu_of_a_dead_channel(tmp_path):
    net, weights = Net(), floats(5, 40)
    weights[:, 1] = 0
    y = net.LeakyRelu(net.MatMul(net.feed(floats(2, 6, 11, 5)), weights))
    report, pairs = results(net, tmp_path, y, quantize="w8a16", inputs=samples_like(net))
    assert_close(pairs, 35)
    assert routes(report) == {"kernel"}


def test_a_float_depthwise_convolution_with_a_stride_and_a_dilation(tmp_path):
    net = Net()
    y = net.Conv(net.feed(floats(1, 8, 9, 9)), floats(8, 1, 3, 3), group=8, strides=[2, 2], dilations=[2, 2])
    assert_close(results(net, tmp_path, y)[1], 55)


@pytest.mark.parametrize(("soc", "route"), [("SM8550", "kernel"), ("SM8450", "float")])
def test_a_product_of_two_16_bit_activations_keeps_their_precision(tmp_path, soc, route):
    """With its second operand rounded to 8 bits, it has 36 dB."""
    net = QdqNet("uint16")
    products = [
        net.MatMul(net.tensor(3, 4, 32), net.rounded(net.feed(floats(3, 32, 8)), zero=x)) for x in (32768, 20000)
    ]
    report, pairs = results(net, tmp_path, *(net.rounded(y, 1e-3) for y in products), soc=soc)
    assert_close(pairs, 55)
    assert routes(report) == {route}


def test_a_quantized_output_whose_layout_changes(tmp_path):
    net = QdqNet("uint16")
    y = net.rounded(net.Conv(net.tensor(1, 4, 6, 8), net.filters(8, 4, 3, 3)))
    stored = net.QuantizeLinear(net.Transpose(y, perm=[0, 2, 3, 1]), *grid(2e-4, 0, "int16"))
    assert_close(results(net, tmp_path, y, stored)[1], 55)


@pytest.mark.parametrize(("dtype", "scale"), [("uint8", 5e-4), ("uint8", 4e-3), ("uint8", 0.016), ("uint16", 4e-7)])
def test_a_softmax_of_logits_with_a_fine_scale(tmp_path, dtype, scale):
    net, stored = Net(), integers(dtype, 1, 3, 20, 256)
    weights = np.exp(stored * scale)
    step = np.float32((weights / weights.sum(-1, keepdims=True)).max() / 255)
    logits = net.DequantizeLinear(net.feed(stored), np.float32(scale), np.zeros((), dtype))
    model = net.save(
        tmp_path / "m.onnx",
        net.QuantizeLinear(net.Softmax(logits), step * (dtype == "uint8") or np.float32(2**-16), np.zeros((), dtype)),
    )
    assert_verified(converters.convert(model, "hexagon", tmp_path / "out", backend="qnn", inputs=net.feeds))
    (got,), (want,) = converters.run(tmp_path / "out", net.feeds).values(), onnx_runtime(model, net.feeds).values()
    assert np.abs(got.astype(int) - want).max() <= 2

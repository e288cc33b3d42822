import json
import os
import re
import subprocess

import numpy as np
import pytest
from hypothesis import strategies as st

import converters
from converters.engines.hexagon import emulator, toolchain
from converters.engines.isolation import EngineError
from tests.support.checks import assert_verified, codes
from tests.support.hexagon import CHANNELS, STRICT, assert_kernel_runs, sanitized_host_run, windows
from tests.support.marks import extended
from tests.support.models import Net, floats, integers
from tests.support.properties import swept
from tests.support.quantized import assert_within, grid, real


def check_kernel(net, y, kernel, dtype="int8"):
    """Under the emulator, where guard pages follow each buffer, and on the host under the sanitizers."""
    report = assert_kernel_runs(net, net.QuantizeLinear(y, *grid(0.05, 3, dtype)), kernel)
    assert any((entry.kernel or "").startswith(kernel) for entry in report.quantized_ops)


def image(net, batch, space, channels):
    """Channels-last, so that the kernel reads and writes the caller's own buffers."""
    return net.Transpose(real(net, integers("int8", batch, *space, channels), 0.05, 3), perm=[0, 3, 1, 2])


@swept(
    windows(),
    CHANNELS,
    CHANNELS,
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
    examples=20,
    # The kernel's stores spill from band to band.
    quick=[(({"kernel_shape": [3, 1], "pads": [1, 0] * 2}, [30, 19]), 200, 144, 1, False, True)],
    further=[
        (({"kernel_shape": [1, 1]}, [3, 9]), 8, 192, 2, False, False),
        (({"kernel_shape": [3, 3], "pads": [1] * 4}, [30, 20]), 200, 64, 1, False, False),  # More than one band.
    ],
)
def test_convolution(window, inputs, outputs, batch, is_depthwise, at_the_edge):
    (attributes, space), net = window, Net()
    shape = (inputs, 1) if is_depthwise else (outputs, inputs)
    scales = np.linspace(0.002, 0.008, shape[0], dtype=np.float32) / np.float32(np.sqrt(shape[1]))
    weights = net.DequantizeLinear(
        integers("int8", *shape, *attributes["kernel_shape"]),
        scales,
        integers("int8", shape[0]) // 4 if batch == 2 else np.full(shape[0], 5, "int8"),
        axis=0,
    )
    y = net.Relu(
        net.Conv(
            image(net, batch, space, inputs),
            weights,
            floats(shape[0]),
            group=inputs if is_depthwise else 1,
            **attributes,
        )
    )
    name = (
        f"hvx_{'depthwise' if is_depthwise and inputs > 1 else 'conv'}_{'x'.join(map(str, attributes['kernel_shape']))}"
    )
    check_kernel(net, net.Transpose(y, perm=[0, 2, 3, 1]) if at_the_edge else y, name)


@swept(
    windows(),
    CHANNELS.filter(lambda channels: channels > 1),
    st.just(-127),
    examples=10,
    quick=[(({"kernel_shape": [3, 3], "pads": [1] * 4}, [4, 11]), 96, -128)],
    further=[
        (({"kernel_shape": [7, 7], "pads": [3] * 4}, [2, 9]), 24, -127),
        (({"kernel_shape": [1, 50]}, [1, 52]), 4, -127),
        # This one runs short of registers.
        (({"kernel_shape": [3, 2], "dilations": [2, 2], "pads": [1, 1, 0, 0]}, [8, 4]), 128, -127),
    ],
)
def test_depthwise_weights_that_fit_bytes_at_their_extremes(window, channels, lowest):
    (attributes, space), net = window, Net()
    weights = np.maximum(integers("int8", channels, 1, *attributes["kernel_shape"]), -127)
    weights[0], weights[1] = lowest, 127
    x = integers("int8", 2, *space, channels)
    x[0, ..., :2] = -128
    x = net.Transpose(real(net, x, 0.05, 3), perm=[0, 3, 1, 2])
    y = net.Conv(x, net.DequantizeLinear(weights, *grid(0.005 / weights[0].size, 0)), group=channels, **attributes)
    name = f"hvx_depthwise_{'x'.join(map(str, attributes['kernel_shape']))}"
    check_kernel(net, net.Transpose(y, perm=[0, 2, 3, 1]), name)


@swept(
    windows(),
    st.integers(2, 5),
    st.sampled_from([1, 3, 8, 40]),
    st.sampled_from([2, 3, 16, 33]),
    st.booleans(),
    examples=8,
    quick=[(({"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}, [6, 7]), 2, 3, 16, True)],
)
def test_grouped_and_transposed_convolution(window, groups, inputs, outputs, is_transposed):
    """One input to a group is a depthwise layer with a channel multiplier."""
    (attributes, space), net = window, Net()
    shape = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    weights = integers("int8", *shape, *attributes["kernel_shape"])
    filters = net.DequantizeLinear(weights, *grid(0.005 / np.sqrt(inputs), 2))
    convolve = net.ConvTranspose if is_transposed else net.Conv
    y = convolve(image(net, 2, space, groups * inputs), filters, floats(groups * outputs), group=groups, **attributes)
    check_kernel(net, y, ("hvx_conv", "hvx_depthwise"))


@swept(
    windows(),
    st.sampled_from([3, 24, 65]),
    st.sampled_from(["dense", "depthwise", "product"]),
    examples=5,
    quick=[(({"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}, [6, 7]), 24, "dense")],
)
def test_sixteen_bit_activations(window, channels, kind):
    (attributes, space), net = window, Net(opset=21)
    x = real(net, integers("int16", 2, channels, *space), 0.0002, 77)
    if kind == "product":
        y = net.MatMul(x, real(net, integers("int16", 2, channels, space[1], 9, seed=1), 0.00001, -300))
    else:
        shape = (channels, 1) if kind == "depthwise" else (20, channels)
        weights = net.DequantizeLinear(integers("int8", *shape, *attributes["kernel_shape"]), *grid(0.002, 0))
        y = net.Conv(x, weights, floats(shape[0]), group=channels // shape[1], **attributes)
    check_kernel(net, y, ("hvx_conv", "hvx_depthwise", "hvx_matmul"), "int16")


def test_the_report_says_why_a_kernel_declined():
    net = Net()
    x = real(net, integers("int8", 1, 4, 5, 5), 0.05, 3)
    y = net.Conv(x, real(net, integers("int8", 4, 2, 2, 2), 0.004, 0), group=2, name="grouped")
    report = assert_within(1, net, net.QuantizeLinear(y, *grid(0.05, 3)), "hexagon", "integer")
    assert ["computed at run time" in op.reason for op in report.quantized_ops if op.node == "grouped"] == [True]


@swept(
    windows(),
    CHANNELS,
    st.sampled_from(["MaxPool", "AveragePool", "GlobalAveragePool"]),
    examples=12,
    quick=[
        (({"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}, [6, 7]), 65, "MaxPool"),
        (({"kernel_shape": [3, 3], "pads": [1] * 4}, [4, 5]), 40, "AveragePool"),
    ],
)
def test_pools(window, channels, op):
    (attributes, space), net = window, Net()
    channels = max(channels, 2) if op == "GlobalAveragePool" else channels  # With one channel, generic loops do it.
    if attributes["kernel_shape"] == [1, 1] or space == [1, 1]:
        attributes, space = {"kernel_shape": [2, 2]}, [2, 3]
    y = getattr(net, op)(image(net, 2, space, channels), **({} if op == "GlobalAveragePool" else attributes))
    check_kernel(net, net.Transpose(y, perm=[0, 2, 3, 1]), "hvx_max_pool" if op == "MaxPool" else "hvx_average_pool")


@swept(st.integers(1, 19), CHANNELS, CHANNELS, st.booleans(), examples=8, quick=[(9, 65, 40, True)])
def test_matrix_products(rows, depth, columns, both_are_inputs):
    net, scale = Net(), 0.005 / np.sqrt(depth)
    weights = integers("int8", *((2, depth, columns) if both_are_inputs else (depth, columns)))
    b = real(net, weights, scale, -9) if both_are_inputs else net.DequantizeLinear(weights, *grid(scale, 0))
    check_kernel(net, net.MatMul(real(net, integers("int8", 2, rows, depth), 0.05, 3), b), "hvx_matmul")


@swept(
    st.sampled_from(["add", "subtract", "multiply", "tanh", "rsqrt", "requantize"]),
    st.sampled_from([2, 127, 128, 129, 1000, 1153]),
    st.sampled_from(["same", "row", "column", "scalar"]),
    st.sampled_from(["int8", "uint8"]),
    examples=16,
    quick=[("multiply", 129, "row", "uint8")],
)
def test_elementwise(op, length, broadcast, dtype):
    net = Net()
    x = real(net, integers(dtype, 3, length), 0.03, 100)
    shape = {"same": (3, length), "row": (length,), "column": (3, 1), "scalar": ()}[broadcast]
    binary = {"add": "Add", "subtract": "Sub", "multiply": "Mul"}
    if op in binary:
        y = getattr(net, binary[op])(real(net, integers("int8", *shape, seed=1), 0.02, -7), x)
    else:
        y = net.Tanh(x) if op == "tanh" else net.Reciprocal(net.Sqrt(x)) if op == "rsqrt" else x
    check_kernel(net, y, f"hvx_{op}", dtype)


@swept(windows(), st.integers(1, 5), examples=6)
def test_generic_loops_under_the_sanitizers(tmp_path, window, channels):
    (attributes, space), net = window, Net()
    x, counts = net.feed(floats(2, channels, *space) * 100), net.feed(integers("int32", 7))
    features = net.Conv(x, floats(3, channels, *attributes["kernel_shape"]), **attributes)
    outputs = [
        net.Softmax(net.Concat(net.MaxPool(x, **attributes), net.Pad(features, [0, 1] + [0] * 6), axis=1)),
        net.Gather(x, counts, axis=3),  # Far out of range.
        net.Div(net.Mul(counts, counts), net.Sub(counts, counts)),
        net.Cast(net.Exp(x), to=6),
    ]
    assert (
        converters.convert(net.save(tmp_path / "m.onnx", *outputs), "hexagon", tmp_path, verify=False).status
        == "succeeded"
    )
    assert len(sanitized_host_run(tmp_path, net.feeds)) == sum(
        x.nbytes for x in converters.run(tmp_path, net.feeds).values()
    )


@pytest.fixture(scope="module")
def bundle(depthwise_network, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundle")
    assert_verified(
        converters.convert(depthwise_network, "hexagon", out, quantize="int8", inputs={"image": floats(4, 3, 96, 96)})
    )
    return out


@pytest.mark.extended
def test_the_library_has_no_warnings_no_data_and_links_into_a_shared_object(bundle, tmp_path):
    toolchain.build_for_hexagon(bundle, tmp_path, "v68", [*STRICT, *toolchain.FOR_QUANTIZED_MODELS])
    assert (tmp_path / "libmodel.a").read_bytes() == (bundle / "libmodel.a").read_bytes()
    symbols = [
        line.split()[-2:]
        for line in subprocess.check_output(["nm", "libmodel.a"], cwd=bundle, text=True).splitlines()[2:]
    ]
    assert sorted(name for kind, name in symbols if kind == "T") == ["model_run", "model_run_part", "model_run_step"]
    assert not [name for kind, name in symbols if kind in "BbDdGgSsC" or "alloc" in name]
    link = [
        "cc",
        "-target",
        "hexagon-linux-none",
        "-nostdlib",
        "-shared",
        "-Wl,--whole-archive",
        "libmodel.a",
        "-o",
        "skel.so",
    ]
    toolchain.zig(tmp_path, *link)
    assert b"model_run" in (tmp_path / "skel.so").read_bytes()


@pytest.mark.extended
def test_the_notes_emulator_command_works(bundle):
    (commands,) = re.findall(r"```sh\n(chmod.*?)```", (bundle / "HEXAGON.md").read_text(), re.DOTALL)
    floats(1, 3, 96, 96).tofile(bundle / "input.raw")
    subprocess.run(["bash", "-ec", commands], cwd=bundle, check=True)
    expected = converters.run(bundle, {"image": floats(1, 3, 96, 96)})["logits"]
    np.testing.assert_array_equal(np.fromfile(bundle / "output.raw", np.float32, 100), expected[0])


def test_the_runner_catches_a_read_past_a_buffer(tmp_path):
    net = Net()
    converters.convert(net.save(tmp_path / "m.onnx", net.Neg(net.feed(floats(5)))), "hexagon", tmp_path)
    source = tmp_path / "model.c"
    source.write_text(source.read_text().replace("in0[i0]", "in0[i0 + 1]"))
    toolchain.build_for_hexagon(tmp_path, tmp_path, "v68")
    with pytest.raises(EngineError, match="signal 11"):
        converters.run(tmp_path, net.feeds)


def test_a_part_that_writes_into_the_next_one_fails_verification(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Neg(net.feed(floats(8))))
    assert_verified(converters.convert(model, "hexagon", out := tmp_path / "out"))
    source, store = out / "model.c", "out0[i0] = v0;"
    source.write_text(source.read_text().replace(store, f"{store} if (i0 < 7) out0[i0 + 1] = 0;"))
    toolchain.build_for_hexagon(out, out, "v68")
    with pytest.raises(EngineError, match="split among four threads"):
        converters.run(out, net.feeds)


def test_four_threads_share_the_work(bundle):
    steps = json.loads((bundle / "report.json").read_text())["kernels"]
    assert 3 < sum(step["packets"] for step in steps) / sum(step["packets_on_four_threads"] for step in steps) <= 4


@pytest.mark.extended
def test_nodes_that_stay_scalar_are_named(tmp_path):
    net = Net()
    y = net.MatMul(
        real(net, integers("int8", 40, 64), 0.05, 3), net.DequantizeLinear(integers("int8", 64, 64), *grid(0.001, 0))
    )
    stored, counts = net.QuantizeLinear(y, *grid(0.05, 3)), net.feed(integers("int64", 6000) >> 40)
    model = net.save(tmp_path / "m.onnx", stored, net.Mul(counts, counts, name="wide"))
    assert_verified(report := converters.convert(model, "hexagon", tmp_path, inputs=net.feeds))
    (warning,) = report.diagnostics
    assert (warning.code, warning.node, warning.op) == ("scalar_node", "wide", "Mul") and "int64" in warning.hint


@pytest.mark.parametrize("arch", [*map(extended, ("v68", "v69", "v75", "v79", "v81")), "v66", "v73"])
def test_each_arch(tmp_path, example, arch):
    report = converters.convert(
        example, "hexagon", tmp_path, arch=arch, quantize="int8", inputs={"image": floats(4, 3, 16, 16)}
    )
    assert_verified(report)
    assert f"{arch} runner" in report.verification.engine
    assert int.from_bytes((tmp_path / "runner").read_bytes()[36:40], "little") & 0xFF == int(
        arch[1:], 16
    )  # ELF's e_flags.
    assert all(step.packets > 0 for step in report.kernels)


def test_the_report_says_when_another_arch_ran(monkeypatch, tmp_path, example):
    emulate = emulator.emulate

    def only_v66(runner, *rest):
        if runner.read_bytes()[36] != 0x66:
            raise emulator.UnknownInstruction
        return emulate(runner, *rest)

    monkeypatch.setattr(emulator, "emulate", only_v66)
    assert_verified(report := converters.convert(example, "hexagon", tmp_path, arch="v73"))
    assert "v66 build of model.c in place of the v73 runner" in report.verification.engine


def test_float_work_is_reported_and_a_slow_model_runs_on_the_host(tmp_path, example):
    assert_verified(report := converters.convert(example, "hexagon", tmp_path, emulation_seconds=0.001))
    assert "host build" in report.verification.engine and report.kernels[0].packets
    warning, *named = report.diagnostics
    assert (warning.code, warning.message[:6]) == ("scalar_float", "100.0%")
    assert {(found.code, found.op) for found in named} == {("slow_node", "Conv")}
    assert "quantize=int8" in warning.hint and "backend=qnn" in warning.hint


def test_without_the_emulator(monkeypatch, tmp_path, example):
    monkeypatch.setenv("PATH", os.devnull)
    report = converters.convert(example, "hexagon", tmp_path)
    assert (report.verification.status, codes(report)) == ("unavailable", ["not_verified"])
    assert "apt-get install qemu-user" in report.errors[0].hint
    assert (tmp_path / "libmodel.a").exists()

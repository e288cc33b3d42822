"""What the tests of Hexagon's kernels share."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import converters
from tests.support.checks import assert_verified, onnx_runtime

CHANNELS = st.sampled_from([1, 3, 4, 12, 40, 64, 65, 100, 128, 144, 200])
STRICT = ["-Wall", "-Wextra", "-Werror"]


def sanitized_host_run(out, feeds):
    command = [
        "gcc",
        "-std=c11",
        "-O0",
        *STRICT,
        "-ffp-contract=off",
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover=all",
    ]
    subprocess.run(
        [*command, "-I.", Path(__file__).with_name("hexagon_main.c"), "model.c", "-lm", "-o", "host"],
        cwd=out,
        check=True,
    )
    data = (out / "weights.bin").read_bytes() + b"".join(array.tobytes() for array in feeds.values())
    done = subprocess.run([out / "host"], input=data, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode()
    return done.stdout


def assert_kernel_runs(net, output, kernel, steps=1):
    """The kernel is verified under the emulator, is within `steps` of ONNX Runtime, and has the bits of plain C."""
    with tempfile.TemporaryDirectory() as folder:
        model = net.save(Path(folder, "m.onnx"), output)
        report = converters.convert(model, "hexagon", out := Path(folder, "out"), inputs=net.feeds)
        assert_verified(report)
        assert "qemu-hexagon" in report.verification.engine
        assert any(step.kernel.startswith(kernel) for step in report.kernels), report.quantized_ops
        (got,), (want,) = converters.run(out, net.feeds).values(), onnx_runtime(model, net.feeds).values()
        assert np.abs(got.astype(int) - want).max() <= steps
        assert sanitized_host_run(out, net.feeds) == got.tobytes()
        return report


@st.composite
def windows(draw):
    def pair(low, high):
        return draw(st.lists(st.integers(low, high), min_size=2, max_size=2))

    kernel, dilations = pair(1, 3), pair(1, 2)
    space = [(size - 1) * gap + extra for size, gap, extra in zip(kernel, dilations, pair(1, 11), strict=True)]
    pads = [draw(st.integers(0, size - 1)) for size in kernel * 2]
    return {"kernel_shape": kernel, "strides": pair(1, 2), "dilations": dilations, "pads": pads}, space

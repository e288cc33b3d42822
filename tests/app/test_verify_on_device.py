"""`lowerdeck verify --device`, through a real sshd and a real adbd."""

import json
import platform
import re
import shutil
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
from converters.diagnostics import ConversionError
from converters.engines.devices.benchmark import read_times
from converters.engines.devices.connection import Ssh
from converters.engines.devices.system import System
from converters.engines.zig import zig
from converters.report import Report
from converters.targets import find_target
from tests.support.devices import adb_device, ssh_board, write_program
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.servers import lowerdeck


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """The device's folder for temporary files."""
    return tmp_path_factory.mktemp("it's remote")


@pytest.fixture(scope="module")
def board(tmp_path_factory, fastrpc, remote):
    with ssh_board(tmp_path_factory.mktemp("ssh"), fastrpc | {"TMPDIR": remote}) as environment:
        yield environment


@pytest.fixture(scope="module")
def bundles(example, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    for target in ("adreno", "hexagon"):
        assert converters.convert(example, target, folder / target, prefix="net", verify=False).status == "succeeded"
    return folder


def verify(example, bundle, device, environment, *arguments):
    return lowerdeck("verify", example, bundle, "--device", device, *arguments, env=environment)


@pytest.mark.parametrize(("target", "accelerator"), [("adreno", "pthread"), extended("hexagon", "Hexagon v73")])
def test_a_board_gives_the_verdict_and_the_times(example, bundles, board, remote, tmp_path, target, accelerator):
    stored = Report.load(bundles / target)
    np.savez(tmp_path / "samples.npz", **{x.name: floats(3, *x.shape) for x in stored.inputs})
    done = verify(example, bundles / target, "ssh:board", board, "--inputs", tmp_path / "samples.npz", "--json")
    assert done.returncode == 0, done.stderr
    check = json.loads(done.stdout)["verification"]
    assert (check["status"], check["samples"], check["inputs"]) == ("passed", 3, "given")
    assert platform.node() in check["device"]["name"] and accelerator in check["device"]["accelerator"]
    assert [kernel["name"] for kernel in check["device"]["kernels"]] == [kernel.name for kernel in stored.kernels]
    assert check["device"]["latency_ms"] > 0 and list(remote.iterdir()) == []


@pytest.mark.extended
def test_wrong_results_and_kernels_that_do_not_build_are_mismatches(example, bundles, board, tmp_path):
    bundle = shutil.copytree(bundles / "adreno", tmp_path / "bundle")
    kernels = (bundle / "kernels.cl").read_text()
    (bundle / "kernels.cl").write_text(kernels.replace("\n", "\n#define exp(x) (x)\n", 1))
    done = verify(example, bundle, "ssh:board", board)
    assert (done.returncode, "verification_mismatch" in done.stderr) == (3, True)
    assert re.search(r"latency: [\d.]+ ms.*\n +[\d.]+ ms step0", done.stdout)
    (bundle / "kernels.cl").write_text(kernels + "kernel void broken() { undeclared_name; }")
    done = verify(example, bundle, "ssh:board", board)
    assert (done.returncode, "undeclared_name" in done.stderr) == (3, True)


@pytest.mark.extended
def test_a_device_that_can_not_be_used_is_no_mismatch(example, bundles, board, tmp_path):
    done = verify(example, bundles / "adreno", "ssh:off", board)
    assert done.returncode == 4 and re.search("device_unavailable.*Connection refused", done.stderr)
    with ssh_board(tmp_path, {"WITHOUT": "FastRPC"}) as plain:
        done = verify(example, bundles / "hexagon", "ssh:board", plain)
    assert done.returncode == 4 and "libcdsprpc.so was not found" in done.stderr


def test_a_context_binary_runs_with_the_users_libraries(board, remote, tmp_path):
    """The "device" has Qualcomm's emulation, in the folders of the two Python packages."""
    net = Net()
    x, _ = net.input('a "b"\\?', [2, 8]), net.input("unused", [1])
    model = net.save(tmp_path / "m.onnx", net.Relu(net.MatMul(x, floats(8, 4))), net.Greater(x, np.float32(0.25)))
    assert converters.convert(model, "hexagon", tmp_path / "out", backend="qnn", verify=False).status == "succeeded"
    folders = (Path(find_spec(name).origin).parent for name in ("onnxruntime.capi", "onnxruntime_qnn"))
    libraries = [f"--device-libraries={folder}" for folder in folders]

    done = verify(model, tmp_path / "out", "ssh:board", board, *libraries, "--json")
    assert done.returncode == 0, done.stderr
    device = json.loads(done.stdout)["verification"]["device"]
    assert "emulated HTP v73" in device["accelerator"] and device["latency_ms"] > 0 and list(remote.iterdir()) == []
    done = verify(model, tmp_path / "out", "ssh:board", board, libraries[0])
    assert done.returncode == 4 and "libQnnHtp.so" in done.stderr and "--device-libraries" in done.stderr


def test_a_host_is_never_an_option_of_ssh(tmp_path):
    with pytest.raises(ConversionError, match="ssh failed"):
        Ssh(f"-oProxyCommand=touch {tmp_path}/ran").answer("true")
    assert not (tmp_path / "ran").exists()


def test_wrong_usage_is_named(example, bundles, tmp_path):
    for arguments, said in [(["--device", "usb"], "give adb, adb:SERIAL or ssh:HOST"), (["--job", "1"], "together")]:
        done = lowerdeck("verify", example, bundles / "adreno", *arguments)
        assert (done.returncode, said in done.stderr) == (2, True)
    converters.convert(example, "tosa", tmp_path, verify=False)
    done = lowerdeck("verify", example, tmp_path, "--device", "adb")
    assert (done.returncode, "Only bundles for Adreno" in done.stderr) == (1, True)


def test_adb_reaches_a_linux_board(example, bundles, fastrpc, tmp_path):
    with adb_device(tmp_path, fastrpc) as (serial, environment):
        done = verify(example, bundles / "hexagon", "adb", environment)
        assert (done.returncode, "through adb" in done.stdout) == (0, True), done.stderr
        done = verify(example, bundles / "hexagon", f"adb:not-{serial}", environment)
        assert done.returncode == 4 and "not found" in done.stderr


@pytest.mark.extended
def test_android_is_built_for_with_the_users_ndk(example, bundles, tmp_path, monkeypatch):
    """No NDK can be installed here, so this checks how it is found and called. zig then builds for that processor."""
    answers = 'case $1 in *abi) echo arm64-v8a;; *product.model) echo "Pixel 0";; *soc.model) echo SM8550;; esac'
    write_program(tmp_path / "device/getprop", answers)
    with adb_device(tmp_path, {"PATH": f"{tmp_path / 'device'}:/usr/bin:/bin"}) as (_, environment):
        without_ndk = {name: x for name, x in environment.items() if not re.match("ANDROID_(NDK|HOME|SDK)", name)}
        done = verify(example, bundles / "adreno", "adb", without_ndk)
    assert done.returncode == 4 and re.search(r"Pixel 0 \(SM8550\) runs Android.*ANDROID_NDK_HOME", done.stderr)

    clang = tmp_path / "sdk/ndk/27.0/toolchains/llvm/prebuilt/linux-x86_64/bin/clang"
    write_program(clang, f'echo "$@" > {tmp_path}/arguments; cp ./*.[ch] {tmp_path}')
    monkeypatch.setattr("os.environ", without_ndk | {"ANDROID_HOME": str(tmp_path / "sdk")})
    report = Report.load(bundles / "hexagon")
    target = find_target("hexagon")
    benchmark = target.compiler(target.parse_options(report.options)).benchmark(bundles / "hexagon")
    System("Pixel 0", True, "aarch64-linux-android").build(benchmark, tmp_path / "program")
    triple, *rest = (tmp_path / "arguments").read_text().split()
    assert triple == "--target=aarch64-linux-android24"
    zig(tmp_path, "cc", "-target", "aarch64-linux-gnu", "-Wall", "-Wextra", "-Werror", *rest)
    assert (tmp_path / "program").read_bytes()[18:20] == (183).to_bytes(2, "little")  # EM_AARCH64


@pytest.mark.extended
def test_a_result_is_stored_beside_its_job_by_device(example, bundles, board, server, tmp_path):
    assert (
        lowerdeck("convert", example, "--target", "adreno", "--out", tmp_path, "--server", server.url).returncode == 0
    )
    job = server.get("/v1/jobs", target="adreno", limit=1)["jobs"][0]["id"]
    storing, path = ["--server", server.url, "--job", job], f"/v1/jobs/{job}/device-checks"
    assert verify(example, tmp_path, "ssh:board", board, *storing).returncode == 0
    (check,) = server.get(path)["checks"]
    assert platform.node() in check["device"] and check["verification"]["status"] == "passed"

    done = verify(example, bundles / "adreno", "ssh:board", board, *storing)
    assert done.returncode == 1 and "is not the bundle of that job: it differs in model.c" in done.stderr
    done = verify(example, tmp_path, "ssh:board", board, "--server", server.url, "--job", "none")
    assert done.returncode == 4 and "no job with this id" in done.stderr

    files = {x["name"]: x["sha256"] for x in server.get(f"/v1/jobs/{job}/artifacts")["artifacts"]}
    failed = check["verification"] | {"status": "failed"}
    other = failed | {"device": failed["device"] | {"name": "Another"}}
    for verification in failed, other:
        server.http.post(path, json={"verification": verification, "files": files}).raise_for_status()
    assert [x["verification"]["status"] for x in server.get(path)["checks"]] == ["failed", "failed"]
    assert server.http.post(path, json={"verification": failed, "files": {}}).json()["code"] == "other_bundle"
    assert server.http.post(path, json={"verification": {}, "files": files}).status_code == 422
    assert server.http.delete(f"/v1/jobs/{job}").status_code == 204
    assert server.http.get(path).status_code == 404


LINES = ["GPU: ready in 0.1 s", "  1.500 ms  step0_a", "  2.000 ms  whole run, the fastest of 10", "a driver's remark"]


def test_times_are_read_among_a_drivers_own_lines():
    run = read_times("\n".join([LINES[3], *LINES]), "board")
    assert (run.accelerator, run.latency_ms, run.runs, run.kernels[0].ms) == ("GPU", 2, 10, 1.5)


@given(st.lists(st.sampled_from(LINES) | st.text()))
def test_any_output_gives_times_or_a_value_error(lines):
    with suppress(ValueError):
        assert read_times("\n".join(lines), "board").latency_ms >= 0

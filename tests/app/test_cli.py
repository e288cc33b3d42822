import json
import os

import numpy as np
import pytest

from converters.formats.npz import load_arrays, save_arrays
from tests.support.checks import ALL_TARGETS, assert_same, onnx_runtime
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.servers import free_port, lowerdeck


@pytest.fixture(params=["local", "server"])
def where(request, server):
    return ["--server", server.url] if request.param == "server" else []


on_one_side = pytest.mark.parametrize("where", [extended("local"), "server"], indirect=True)


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def test_convert_then_run(tmp_path, where):
    net = Net()
    total = net.Add(net.input("file", ["n", "width"]), net.Cast(net.input("a/b:0", [None, None], np.int64), to=1))
    model = net.save(tmp_path / "m.onnx", total)
    flags = ["--dim", "n=2", "--dim", "width=3", "--input-shape", "a/b:0=(2 X 3)", "--option", "tolerance=1e-5"]
    done = lowerdeck("convert", model, "--target", "tosa", "--out", tmp_path / "out", *flags, *where)
    assert done.returncode == 0, done.stderr
    assert "verification passed" in done.stdout and "cost: 0 multiply-adds" in done.stdout
    assert report_in(tmp_path / "out")["verification"]["tolerance"]["relative"] == 1e-5

    feeds = {"file": floats(2, 3), "a/b:0": np.arange(6).reshape(2, 3)}
    save_arrays(tmp_path / "in.npz", feeds)
    assert (
        lowerdeck("run", tmp_path / "out", "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "o.npz").returncode
        == 0
    )
    assert_same(load_arrays(tmp_path / "o.npz"), onnx_runtime(model, feeds))

    save_arrays(tmp_path / "in.npz", feeds | {"a/b:0": feeds["a/b:0"] << 40})
    done = lowerdeck("run", tmp_path / "out", "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "o.npz")
    assert (done.returncode, "do not fit int32" in done.stderr) == (2, True)


@on_one_side
def test_it_prints_the_cost_and_the_dearest_nodes(tmp_path, where):
    net = Net()
    hidden = net.MatMul(net.input("x", [10, 20]), floats(20, 30), name="up")
    model = net.save(tmp_path / "m.onnx", net.MatMul(net.Relu(hidden), floats(30, 60), name="down"))
    done = lowerdeck("convert", model, "--target", "stablehlo", "--out", tmp_path / "out", "--no-verify", *where)
    total, *nodes = (line.strip() for line in done.stdout.splitlines()[1:4])
    assert total.startswith("cost: 24,000 multiply-adds, from Lowerdeck's own count")
    assert nodes == ['costly: MatMul "down", 18,000 (75%)', 'costly: MatMul "up", 6,000 (25%)']


@on_one_side
def test_a_refusal_exits_1_and_keeps_the_last_bundle(tmp_path, example, where):
    assert lowerdeck("convert", example, "--target", "tosa", "--out", tmp_path, "--no-verify", *where).returncode == 0
    assert report_in(tmp_path)["verification"]["status"] == "skipped"
    (tmp_path / "empty.onnx").touch()
    done = lowerdeck("convert", tmp_path / "empty.onnx", "--target", "tosa", "--out", tmp_path, *where)
    assert (done.returncode, "empty_file" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert str(tmp_path / "failed/report.json") in done.stdout
    assert (report_in(tmp_path)["status"], report_in(tmp_path / "failed")["status"]) == ("succeeded", "failed")
    assert lowerdeck("verify", example, tmp_path).returncode == 0


@on_one_side
def test_a_mismatch_exits_3_and_keeps_the_artifacts(tmp_path, example, where):
    done = lowerdeck("convert", example, "--target", "tosa", "--out", tmp_path, "--option", "tolerance=0", *where)
    assert (done.returncode, report_in(tmp_path)["verification"]["status"]) == (3, "failed")
    assert (tmp_path / "model.tosa").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--option", "verfy=false"], 'Did you mean "verify"'),
        (["--option", "verify"], "KEY=VALUE"),
        (["--dim", "n=two"], "NAME=N"),
        (["--input-shape", "1,2"], "NAME=N,N"),
        (["--input-shape", "x=1,,2"], "NAME=N,N"),
        (["--target", "tossa"], 'Did you mean "tosa"'),
        (["--inputs", "missing.npz"], "missing.npz"),
    ],
)
def test_wrong_usage_exits_2_without_a_report(tmp_path, example, where, flags, words):
    done = lowerdeck("convert", example, "--target", "tosa", "--out", tmp_path, *flags, *where)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "report.json").exists()


def test_an_unreachable_server_exits_4(tmp_path, example):
    done = lowerdeck(
        "convert",
        example,
        "--target",
        "tosa",
        "--out",
        tmp_path,
        "--server",
        f"http://127.0.0.1:{free_port()}",
    )
    assert (done.returncode, report_in(tmp_path)["diagnostics"][0]["code"]) == (4, "server_error")


def test_names_cannot_steer_the_terminal(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Multinomial(net.input("x", [2]), name="\x1b[2Jgone"))
    assert "\\x1b[2Jgone" in lowerdeck("convert", model, "--target", "tosa", "--out", tmp_path).stderr


@pytest.mark.parametrize("has_emulator", [extended(True), False])
def test_doctor_runs_every_engine(has_emulator):
    done = lowerdeck("doctor", env=os.environ | ({} if has_emulator else {"PATH": os.devnull}))
    verdicts = dict(line.split()[:2] for line in done.stdout.splitlines() if not line.startswith(" "))
    assert verdicts == dict.fromkeys([*ALL_TARGETS, "hexagon/qnn", "adreno/mesa", "confinement"], "ok") | {
        "hexagon": "ok" if has_emulator else "missing"
    }
    assert (done.returncode, "apt-get install qemu-user" in done.stdout) == (0, not has_emulator)


def test_example_does_not_overwrite(tmp_path):
    assert [lowerdeck("example", cwd=tmp_path).returncode for _ in range(2)] == [0, 0]
    (tmp_path / "example.onnx").write_text("mine")
    assert (lowerdeck("example", cwd=tmp_path).returncode, (tmp_path / "example.onnx").read_text()) == (
        2,
        "mine",
    )


@pytest.mark.extended
def test_serve_explains_why_it_cannot_start(api, tmp_path):
    done = lowerdeck("serve", "--data-dir", tmp_path, "--port", api.url.rpartition(":")[2])
    assert (done.returncode, "--port" in done.stderr) == (4, True)
    for name, value in (("LOWERDECK_JOB_SECONDS", "soon"), ("LOWERDECK_DATABASE_URL", "nonsense")):
        done = lowerdeck("serve", "--data-dir", tmp_path, "--port", 0, env=os.environ | {name: value})
        assert (done.returncode, name in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_names_are_printed_in_a_locale_that_lacks_their_characters(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Relu(net.input("图像", [4]), name="激活"))
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = lowerdeck("convert", model, "--target", "tosa", "--out", tmp_path, "--json", env=ascii_only)
    assert (done.returncode, json.loads(done.stdout)["inputs"][0]["name"]) == (0, "图像")

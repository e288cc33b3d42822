"""Bundles of backend=qnn with several binaries or graphs, and the source's own file as a candidate."""

import zipfile

import numpy as np
import onnx
import pytest

import converters
from converters.engines.hexagon.qnn import QnnEngine
from converters.ir import ops
from converters.passes import rewriting
from converters.targets.qnn import compiler
from tests.support.checks import assert_verified, codes, onnx_runtime
from tests.support.models import Net, floats
from tests.support.servers import lowerdeck


def convert(model, out, **options):
    return converters.convert(model, "hexagon", out, backend="qnn", **options)


def assert_close(bundle, model, feeds):
    (got,), (want,) = converters.run(bundle, feeds).values(), onnx_runtime(model, feeds).values()
    np.testing.assert_allclose(got, want, atol=0.01 * np.abs(want).max())


def sequence_model(path):
    net = Net()
    hidden = net.Relu(net.MatMul(net.input("x", ["rows", 256]), floats(256, 512) / 16))
    return net.save(path, net.Sub(hidden, net.ReduceMean(hidden, [0])))


def test_each_chip_of_a_list_gets_a_verified_binary(tmp_path, example):
    report = convert(example, tmp_path, soc=["SM8650", "sm8450", "QCS9100", "QCS9075"])
    assert_verified(report)
    assert report.verification.further_chips == ["SM8450", "QCS9100"] and report.options["arch"] == "v75"
    guide = (tmp_path / "QNN.md").read_text()
    for binary, wrapper in zip(report.qnn.binaries, ["model", "model_SM8450", "model_QCS9100"], strict=True):
        (stamp,) = (x.value for x in onnx.load(tmp_path / f"{wrapper}_ctx.onnx").metadata_props if "compat" in x.key)
        assert f":{binary.arch[1:]}:" in stamp and f"`{wrapper}_ctx_qnn.bin` | {binary.soc}" in guide
    assert "QCS9075" in report.qnn.further_chips[1].chips

    assert lowerdeck("verify", example, tmp_path).returncode == 0
    (tmp_path / "model_SM8450_ctx_qnn.bin").write_bytes(b"damaged")
    done = lowerdeck("verify", example, tmp_path)
    assert (done.returncode, "For SM8450" in done.stderr) == (3, True)


def test_one_chip_without_float16_refuses_the_list(tmp_path, example):
    report = convert(example, tmp_path, soc="SM8650, QCS6490")
    assert set(codes(report)) == {"no_float16"} and "QCS6490" in report.errors[0].message
    assert codes(converters.convert(example, "hexagon", tmp_path, soc="SM8650,SM8750")) == ["invalid_option"]


def test_the_dlc_has_the_weights_and_no_path(tmp_path):
    convert(sequence_model(tmp_path / "m.onnx"), tmp_path / "out", dims={"rows": 2}, verify=False)
    with zipfile.ZipFile(dlc := tmp_path / "out/model.dlc") as archive:
        assert archive.getinfo("model.params.bin").file_size >= 256 * 512 * 2
    assert b"/tmp" not in dlc.read_bytes() and b"site-packages" not in dlc.read_bytes()


def test_tiers_share_their_weights_and_each_runs(tmp_path):
    model, out = sequence_model(tmp_path / "m.onnx"), tmp_path / "out"
    assert_verified(report := convert(model, out, max_dims={"rows": 128}))
    assert [graph.capacities for graph in report.qnn.graphs] == [{}, {"rows": 64}, {"rows": 32}, {"rows": 16}]
    assert "compiled anew" in report.verification.engine and "ep.share_ep_contexts" in (out / "QNN.md").read_text()
    assert [x.name for x in out.glob("*.bin")] == ["model_ctx_qnn.bin"]
    assert (out / "model_ctx_qnn.bin").stat().st_size < 2 * (halves := 256 * 512 * 2)
    assert (out / "model.qnn.data").stat().st_size < 2.1 * halves
    (x, _) = onnx.load(out / "model_32_ctx.onnx").graph.input
    assert x.type.tensor_type.shape.dim[0].dim_value == 32
    for rows in (2, 32, 33, 128):
        assert_close(out, model, {"x": floats(rows, 256)})


def test_a_chip_that_can_not_share_weights_gets_one_graph(tmp_path):
    assert_verified(
        report := convert(sequence_model(tmp_path / "m.onnx"), tmp_path / "out", soc="SM8450", max_dims={"rows": 64})
    )
    assert len(report.qnn.graphs) == 1 and "anew" not in report.verification.engine


@pytest.fixture
def wasteful(monkeypatch):
    """Makes our own graph dearer than the file, with a detour that keeps its results."""

    def with_detour(graph):
        outputs = {name: ops.reverse(ops.reverse(x, axes=[0]) * 2, axes=[0]) / 2 for name, x in graph.outputs.items()}
        return type(graph)(graph.inputs, outputs)

    own = compiler.QnnCompiler.legalizing_passes
    monkeypatch.setattr(compiler.QnnCompiler, "legalizing_passes", lambda self: [rewriting(with_detour), *own(self)])


@pytest.mark.extended
def test_the_source_itself_is_delivered_if_it_is_cheaper(tmp_path, wasteful):
    model, out = sequence_model(tmp_path / "m.onnx"), tmp_path / "out"
    unverified = convert(model, out, dims={"rows": 64}, verify=False)
    assert_verified(report := convert(model, out, dims={"rows": 64}))
    assert codes(report, "warning") == ["compiled_as_written"] and report.cost.value < unverified.cost.value
    assert (out / "model.qnn.onnx").read_bytes() == model.read_bytes()
    assert_close(out, model, {"x": floats(64, 256)})
    assert lowerdeck("verify", model, out).stderr == ""


def test_a_cheaper_source_that_is_wrong_or_unguarded_is_not_delivered(tmp_path, wasteful, monkeypatch):
    net = Net()
    scores = net.save(
        tmp_path / "scores.onnx", net.Sigmoid(net.MatMul(net.input("x", [64, 256]), floats(256, 64) / 16))
    )
    assert_verified(report := convert(scores, tmp_path / "scores"))
    assert "compiled_as_written" not in codes(report, "warning")

    model, run = sequence_model(tmp_path / "m.onnx"), QnnEngine.run

    def faulty_on_the_source(self, samples, outputs):
        is_source = (self.folder / "model.qnn.onnx").read_bytes() == model.read_bytes()
        return run(self, [[x * np.float32(1.1 if is_source else 1) for x in one] for one in samples], outputs)

    monkeypatch.setattr(QnnEngine, "run", faulty_on_the_source)
    assert_verified(report := convert(model, tmp_path / "out", dims={"rows": 64}))
    assert "compiled_as_written" not in codes(report, "warning")

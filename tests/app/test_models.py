import hashlib
import tarfile

import numpy as np
import onnx
from onnxruntime.quantization import quantize_dynamic

import converters
from tests.support.checks import ALL_TARGETS, assert_job_verified
from tests.support.models import Net, floats
from tests.support.servers import assert_problem, lowerdeck


def test_a_files_name_keeps_its_quotation_marks_and_percent_signs(api, example):
    files = {"model": (name := '"best" at 50%20.onnx', example.read_bytes())}
    assert api.http.post("/v1/models", files=files, params={"describe": False}).json()["name"] == name
    assert api.http.post("/v1/jobs", files=files, data={"target": "tosa"}).json()["model_name"] == name


def test_a_model_is_stored_once_described_and_converted_by_id(server, tmp_path):
    net = Net()
    product = net.MatMul(net.input("x", ["batch", "length", 8]), net.weight(floats(8, 4)))
    path = net.save(tmp_path / "m.onnx", net.Relu(net.Relu(product)))
    first, again = (server.http.post("/v1/models", files={"model": (x, path.read_bytes())}) for x in ("m.onnx", "n"))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert [(x.status_code, x.json()["id"], x.json()["name"]) for x in (first, again)] == [
        (201, digest, "m.onnx"),
        (200, digest, "n"),
    ]
    described = server.get(first.headers["location"], wait=60)["description"]
    assert described["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", "length", 8]}]
    assert (described["unbound_dimensions"], described["quantization"]) == (["batch", "length"], [])
    assert described["operators"] == {"MatMul": 1, "Relu": 2}
    assert {name: x["convertible"] for name, x in described["targets"].items()} == dict.fromkeys(ALL_TARGETS, True)
    assert server.get("/v1/jobs", model_id=digest)["jobs"] == []
    assert digest in [model["id"] for model in server.get("/v1/models")["models"]]

    np.savez(tmp_path / "in.npz", x=floats(2, 5, 8))
    inputs = server.http.post("/v1/inputs", files={"inputs": (tmp_path / "in.npz").read_bytes()}).json()
    form = {"target": "tosa", "model_id": digest, "inputs_id": inputs["id"]}
    assert_job_verified(job := server.http.post("/v1/jobs?wait=120", data=form).json())
    assert (job["model_name"], job["report"]["inputs"][0]["shape"]) == ("n", [2, 5, 8])
    assert_problem(server.http.post("/v1/jobs", data=form, files={"model": b"x"}), 422, "invalid_request")

    assert server.http.delete(f"/v1/models/{digest}").status_code == 204
    assert_problem(server.http.post("/v1/jobs", data=form), 404, "model_not_found")
    server.assert_whole(job)

    quantize_dynamic(path, tmp_path / "q.onnx")
    assert server.store(tmp_path / "q.onnx", wait=60)["description"]["quantization"] == ["dynamic"]


def test_what_stands_in_the_way_is_told_for_each_target(server, tmp_path, refused_model):
    for outlook in server.store(refused_model, wait=60)["description"]["targets"].values():
        assert (outlook["convertible"], [found["node"] for found in outlook["blockers"]]) == (False, ["<find>|&"])
    net = Net()
    deep = net.save(tmp_path / "deep.onnx", net.Relu(net.input("x", [None, 2, 2, 2, 2, 2, 2])))
    described = server.store(deep, wait=60)["description"]
    assert [name for name, outlook in described["targets"].items() if outlook["blockers"]] == ["tosa"]
    assert (described["needs_input_shapes"], described["assumed_shapes"]) == (["x"], {"x": [1] + [2] * 6})


def test_open_dimensions_are_described_and_only_a_batch_is_tried_at_1(server, tmp_path):
    net = Net()
    outputs = [net.Relu(net.input(name, shape)) for name, shape in {"x": ["seq", None], "y": [None, "seq"]}.items()]
    described = server.store(net.save(tmp_path / "m.onnx", *outputs), wait=60)["description"]
    assert [(one["name"], one["kind"], one["inputs"]) for one in described["dimensions"]] == [
        ("seq", "input", ["x", "y"]),
        ("x_1", "input", ["x"]),
        ("y_0", "batch", ["y"]),
    ]
    assert described["assumed_shapes"] == {"x": [32, 32], "y": [1, 32]}


def test_other_formats_and_unreadable_files(server, tmp_path, example):
    converters.convert(example, "stablehlo", tmp_path, verify=False)
    described = server.store(tmp_path / "model.stablehlo.mlirbc", wait=60)["description"]
    assert described["format"] == "stablehlo" and "stablehlo.convolution" in described["operators"]
    (tmp_path / "pointer").write_text("version https://git-lfs")
    model = server.store(tmp_path / "pointer", wait=60)
    assert (model["status"], model["diagnostics"][0]["code"]) == ("unreadable", "git_lfs_pointer")


def test_external_weights_travel_in_an_archive_that_the_command_line_packs(server, split_model, tmp_path):
    assert server.convert(split_model, "tosa")["report"]["diagnostics"][0]["code"] == "missing_external_data"
    with tarfile.open(tmp_path / "m.tar.gz", "w:gz") as archive:
        archive.add(split_model.parent, "export")
    assert_job_verified(server.convert(tmp_path / "m.tar.gz", "tosa"))
    for _ in range(2):
        split_model.touch()
        done = lowerdeck("convert", split_model, "--target", "tosa", "--out", tmp_path / "out", "--server", server.url)
        assert (done.returncode, "verification passed" in done.stdout) == (0, True), done.stderr
    assert server.get("/v1/jobs", limit=1)["jobs"][0]["cached"]


def test_external_data_cannot_reach_the_services_files(server, split_model, tmp_path):
    model = onnx.load(split_model, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../../../jobs.sqlite"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    done = lowerdeck(
        "convert", tmp_path / "m.onnx", "--target", "tosa", "--out", tmp_path / "o", "--server", server.url
    )
    assert (done.returncode, "unsafe_external_data" in done.stderr) == (1, True)

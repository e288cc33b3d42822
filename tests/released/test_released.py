import io
import json
import re
import subprocess
import tarfile
import zipfile

import numpy as np
import pytest

import converters
from tests.released.record import ANSWERS, ARCHIVES
from tests.support import opencl
from tests.support.checks import ALL_TARGETS, assert_same, onnx_runtime
from tests.support.decoders import runtime_text
from tests.support.marks import extended, quick_on
from tests.support.models import floats
from tests.support.servers import Server, lowerdeck, until

RELEASES = ["bcd086d", "d913949"]
# By the name of the model, with how far a result may be from ONNX Runtime's.
RUNS = {
    "loop.onnx": ({"count": np.array(3), "x": floats(4)}, 2e-5),
    "example-qdq-int8-True.onnx": ({"image": floats(1, 3, 16, 16)}, 1 / 255),  # One step of its softmax.
}


@pytest.fixture(scope="module")
def release(request):
    return request.param


@pytest.fixture(scope="module")
def upgraded(release, tmp_path_factory):
    data = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVES / f"{release}.tar.xz") as archive:
        archive.extractall(data, filter="data")
    with Server(data) as server:
        yield server, data


def for_releases(*names):
    return pytest.mark.parametrize("release", names, indirect=True)


def downloaded(upgraded, folder, name, target, **options):
    """Unpacks the bundle of the stored job with these options, and returns the path of its model."""
    server, data = upgraded
    (job,) = (
        job
        for job in server.all_jobs()
        if (job["model_name"], job["target"]) == (name, target) and options.items() <= job["options"].items()
    )
    zipfile.ZipFile(io.BytesIO(server.http.get(f"/v1/jobs/{job['id']}/bundle.zip").content)).extractall(folder)
    return data / "blobs" / job["model_sha256"][:2] / job["model_sha256"]


def assert_kept(now, then, where):
    """An answer may gain fields, and nothing else."""
    if isinstance(then, dict):
        for key in then:
            assert_kept(now[key], then[key], f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for number, pair in enumerate(zip(now, then, strict=True)):
            assert_kept(*pair, f"{where}[{number}]")
    else:
        assert now == then, where


@for_releases(*RELEASES)
def test_jobs_and_batches_are_as_they_were(upgraded):
    server, data = upgraded
    answers = json.loads((data / ANSWERS).read_text())
    known = {model["id"]: model for model in server.get("/v1/models")["models"]}
    for model in answers.pop("/v1/models")["models"]:
        assert [known[model["id"]][key] for key in ("name", "bytes")] == [model["name"], model["bytes"]]
    for path, then in answers.items():
        assert_kept(server.get(path), then, path)


@for_releases(*RELEASES)
def test_what_was_stored_is_found_by_name(upgraded):
    server, _ = upgraded
    for kind, field in (("jobs", "model_name"), ("batches", "name"), ("models", "name")):
        oldest = server.get(f"/v1/{kind}", limit=500)[kind][-1]
        assert oldest["id"] in [one["id"] for one in server.get(f"/v1/{kind}", name=oldest[field].upper())[kind]]


@for_releases(*RELEASES)
def test_its_packets_and_launches_are_its_cost(upgraded):
    server, data = upgraded
    units = set()
    for path, job in json.loads((data / ANSWERS).read_text()).items():
        if (then := job.get("report")) and then.get("kernels") and not then.get("language"):
            cost, steps = server.get(path)["report"]["cost"], then["kernels"]
            assert cost["value"] == (len(steps) if job["target"] == "adreno" else sum(x["packets"] for x in steps))
            assert cost["nodes"][0]["node"] in {node for step in steps for node in step["nodes"]}
            units.add(cost["unit"])
    assert units == {"packets", "launches"}


@for_releases(*RELEASES)
def test_what_was_waiting_gets_done(upgraded):
    server, _ = upgraded
    jobs = list(server.all_jobs())
    assert {job["target"] for job in jobs} == set(ALL_TARGETS)
    server.assert_whole(server.job(jobs[0]["id"], wait=60))
    until(lambda: server.metric("lowerdeck_jobs", target="inspect") == 0)
    assert server.metric("lowerdeck_jobs_ended_total", target="inspect", status="succeeded") >= 2


@quick_on("hexagon")
@for_releases(*RELEASES)
@pytest.mark.parametrize("name", ["loop.onnx", extended("example-qdq-int8-True.onnx")])
def test_its_bundles_run(upgraded, target, name, tmp_path):
    model, (feeds, tolerance) = downloaded(upgraded, old := tmp_path / "old", name, target), RUNS[name]
    assert_same(converters.run(old, feeds), onnx_runtime(model, feeds), tolerance)
    assert lowerdeck("verify", model, old).returncode == 0
    if target == "adreno":
        opencl.build(old)
        opencl.assert_right(opencl.benchmark(old))
    if target in ("hexagon", "adreno"):
        converters.convert(model, target, tmp_path / "new", verify=False)
        assert interface_of(old) <= interface_of(tmp_path / "new")


@for_releases("d913949")
@pytest.mark.parametrize(
    ("name", "target", "options", "feeds", "tolerance"),
    [
        ("bounded.onnx", "tosa", {}, {"x": floats(19, 4)}, 2e-5),
        *(extended("bounded.onnx", x, {}, {"x": floats(19, 4)}, 2e-5) for x in ALL_TARGETS if x != "tosa"),
        extended("open.onnx", "stablehlo", {}, {"x": floats(19, 4)}, 2e-5),
        ("example.onnx", "hexagon", {"backend": "qnn"}, {"image": floats(1, 3, 16, 16)}, 1e-2),
    ],
)
def test_its_bundles_with_open_sizes_or_a_context_binary_run(
    upgraded, tmp_path, name, target, options, feeds, tolerance
):
    model = downloaded(upgraded, tmp_path, name, target, **options)
    assert_same(converters.run(tmp_path, feeds), onnx_runtime(model, feeds), tolerance)
    assert lowerdeck("verify", model, tmp_path).returncode == 0


@quick_on("adreno")
@for_releases("d913949")
def test_its_quantized_bundles_run(upgraded, target, tmp_path):
    model = downloaded(upgraded, tmp_path, "example.onnx", target, quantize="int8")
    feeds = {"image": floats(1, 3, 16, 16)}
    assert_same(converters.run(tmp_path, feeds), onnx_runtime(tmp_path / "model.quantized.onnx", feeds), 1 / 255)
    assert lowerdeck("verify", model, tmp_path).returncode == 0


@for_releases("d913949")
@pytest.mark.parametrize("target", [extended("stablehlo"), "hexagon", extended("adreno")])
def test_its_language_models_generate(upgraded, target, tmp_path):
    model, prompt = downloaded(upgraded, tmp_path, "model.onnx", target, llm=True), list(range(3, 14))
    assert converters.generate(tmp_path, prompt, 4) == runtime_text(model, prompt, 4)
    assert lowerdeck("verify", model, tmp_path).returncode == 0


def interface_of(bundle):
    """The functions that model.h declares, and the names that it defines, as a compiler sees them."""
    header = subprocess.check_output(["gcc", "-E", "-P", "-dD", bundle / "model.h"], text=True)
    functions = {" ".join(found.split()) for found in re.findall(r"^\w[^;{}#]*\([^;{}]*\);", header, re.MULTILINE)}
    assert any("model_run" in function for function in functions)
    return {x for x in functions | set(re.findall(r"#define (\w+)", header)) if "model" in x.lower()}

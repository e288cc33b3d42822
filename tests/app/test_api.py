import hashlib
import io
import json
import subprocess
import threading
import zipfile

import numpy as np
import pytest

import converters
from tests.support.checks import ALL_TARGETS, assert_same, onnx_runtime
from tests.support.models import Net, floats
from tests.support.servers import Server, assert_problem, until


def test_a_job_from_upload_to_download(server, example, target, tmp_path):
    response = server.post(example, target)
    assert response.status_code == 202
    job = server.http.get(response.headers["location"], params={"wait": 120}).json()
    assert (job["status"], job["target"], job["report"]["verification"]["status"]) == (
        "succeeded",
        target,
        "passed",
    )

    listed = server.http.get(f"/v1/jobs/{job['id']}/artifacts").json()["artifacts"]
    promised = next(t["artifacts"] for t in server.http.get("/v1/targets").json()["targets"] if t["name"] == target)
    assert {*promised, "report.json", "ir/01-import.txt"} <= {artifact["name"] for artifact in listed}
    with zipfile.ZipFile(io.BytesIO(server.http.get(f"/v1/jobs/{job['id']}/bundle.zip").content)) as bundle:
        bundle.extractall(tmp_path)
        assert bundle.namelist() == [artifact["name"] for artifact in listed]
    for artifact in listed:
        data = server.http.get(artifact["url"]).content
        assert (len(data), hashlib.sha256(data).hexdigest()) == (artifact["bytes"], artifact["sha256"])
        assert data == (tmp_path / artifact["name"]).read_bytes()
    assert json.loads((tmp_path / "report.json").read_text()) == job["report"]

    feeds = {"image": floats(1, 3, 16, 16)}
    assert_same(converters.run(tmp_path, feeds), onnx_runtime(example, feeds))


def test_one_curl_converts(server, example):
    command = [
        "curl",
        "-sS",
        "--fail",
        "-F",
        f"model=@{example}",
        "-F",
        "target=tosa",
        f"{server.url}/v1/jobs?wait=120",
    ]
    assert json.loads(subprocess.check_output(command))["status"] == "succeeded"


def test_sample_inputs_are_used(server, example, tmp_path):
    np.savez(tmp_path / "in.npz", image=floats(1, 3, 16, 16))
    assert server.convert(example, "tosa", inputs=tmp_path / "in.npz")["report"]["verification"]["inputs"] == "given"


def test_a_refusal_is_a_failed_job_with_its_ir(server, tmp_path):
    net = Net()
    job = server.convert(
        net.save(tmp_path / "m.onnx", net.Multinomial(net.Relu(net.input("x", [4])), name="find")), "tosa"
    )
    assert job["status"] == "failed"
    assert [found["node"] for found in job["report"]["diagnostics"]] == ["find"]
    assert "clamp" in server.http.get(f"/v1/jobs/{job['id']}/artifacts/ir/01-import.txt").text
    assert_problem(server.http.get(f"/v1/jobs/{job['id']}/artifacts/model.tosa"), 404, "artifact_not_found")


@pytest.mark.parametrize(
    ("form", "code", "words"),
    [
        ({"target": "tossa"}, "unknown_target", 'Did you mean "tosa"'),
        ({"target": "tosa", "options": '{"verfy": false}'}, "unknown_option", 'Did you mean "verify"'),
        ({"target": "tosa", "options": '{"dims": {"n": -1}}'}, "invalid_option", "dims.n"),
        ({"target": "tosa", "options": "{oops"}, "invalid_option", "not valid JSON"),
        ({"target": "tosa", "options": '{"dims": {"\\ud800": 1}}'}, "invalid_option", "not valid JSON"),
        ({"target": "tosa", "options": "[" * 100_000}, "invalid_option", "not valid JSON"),
        ({"target": "tosa", "options": "[1]"}, "invalid_option", "not a JSON object"),
        ({}, "invalid_request", "target"),
    ],
)
def test_bad_requests_are_refused_before_a_job_exists(server, form, code, words):
    before = server.http.get("/v1/jobs").json()
    body = assert_problem(server.http.post("/v1/jobs", data=form, files={"model": b"x"}), 422, code)
    assert words in body["detail"]
    assert server.http.get("/v1/jobs").json() == before


@pytest.mark.parametrize("path", ["", "/artifacts", "/artifacts/report.json", "/bundle.zip", "/events"])
def test_unknown_job(server, path):
    assert_problem(server.http.get(f"/v1/jobs/nope{path}"), 404, "job_not_found")


def test_framework_errors_are_problems_too(server):
    assert_problem(server.http.get("/v2"), 404, "not_found")
    assert_problem(server.http.put("/v1/jobs"), 405, "method_not_allowed")
    assert_problem(server.http.get("/v1/jobs/x?wait=-1"), 422, "invalid_request")
    assert_problem(
        server.http.post("/v1/jobs", content=b"x", headers={"content-type": "multipart/form-data"}),
        400,
        "bad_request",
    )


def test_names_stay_text(server, example):
    files = {"model": ("../../<b>evil.onnx", example.read_bytes())}
    job = server.http.post("/v1/jobs?wait=120", data={"target": "tosa"}, files=files).json()
    assert (job["status"], job["model_name"]) == ("succeeded", "<b>evil.onnx")
    assert_problem(server.http.get(f"/v1/jobs/{job['id']}/artifacts/..%2F..%2Fjobs.sqlite"), 404, "artifact_not_found")


def test_events_name_every_stage_and_end_with_the_status(server, example):
    job_id = server.submit(example, "tosa")
    events = [
        json.loads(line[6:])
        for line in server.http.get(f"/v1/jobs/{job_id}/events").iter_lines()
        if line.startswith("data: ")
    ]
    assert [event["name"] for event in events if "name" in event] == [
        stage["name"] for stage in server.job(job_id)["report"]["stages"]
    ]
    assert events[-1]["status"] == "succeeded"


def test_targets_and_health(server):
    targets = server.http.get("/v1/targets").json()["targets"]
    assert [target["name"] for target in targets] == ALL_TARGETS
    assert all("dims" in target["options"]["properties"] for target in targets)
    support = {op["name"]: op["status"] for op in server.http.get("/v1/targets/tosa/ops").json()["ops"]}
    assert (support["MaxPool"], support["Multinomial"]) == ("supported", "unsupported")
    assert_problem(server.http.get("/v1/targets/gpu/ops"), 404, "unknown_target")
    until(lambda: server.http.get("/readyz").is_success)
    assert [server.http.get(path).json()["status"] for path in ("/healthz", "/readyz")] == ["ok", "ok"]


def test_listing_cancelling_and_deleting(api, example):
    first, second, third = (api.submit(example, target) for target in ("tosa", "stablehlo", "tosa"))
    assert api.post(example, "tosa", wait=0.1).status_code == 202

    page = api.get("/v1/jobs", limit=2, target="tosa")
    assert page["jobs"][1]["id"] == third
    rest = api.get("/v1/jobs", after=page["next"])
    assert ([job["id"] for job in rest["jobs"]], rest["next"]) == ([second, first], None)

    assert_problem(api.http.get(f"/v1/jobs/{first}/bundle.zip"), 409, "job_not_ended")
    assert api.http.post(f"/v1/jobs/{first}/cancel").json()["status"] == "cancelled"
    assert api.get(f"/v1/jobs/{first}/artifacts/report.json")["diagnostics"][0]["code"] == "cancelled"
    assert [job["id"] for job in api.get("/v1/jobs", status="cancelled")["jobs"]] == [first]

    for remaining, job in reversed(list(enumerate(api.get("/v1/jobs")["jobs"]))):
        assert api.http.delete(f"/v1/jobs/{job['id']}").status_code == 204
        assert bool(list(api.data_dir.glob("blobs/*/*"))) == (remaining > 0)  # The jobs share the model's blob.
    assert_problem(api.http.delete(f"/v1/jobs/{first}"), 404, "job_not_found")


def test_an_ended_job_cannot_be_cancelled(server, example):
    job = server.convert(example, "tosa", verify=False)
    assert job["report"]["verification"]["status"] == "skipped"
    assert_problem(server.http.post(f"/v1/jobs/{job['id']}/cancel"), 409, "job_already_ended")
    assert server.job(job["id"]) == job


@pytest.mark.extended
def test_uploads_stream_to_disk_and_the_api_loads_no_compiler(tmp_path):
    with (tmp_path / "big.onnx").open("wb") as file:
        file.truncate(300 << 20)
    with Server(tmp_path / "data", "--workers", 0) as api:
        until(lambda: api.http.get("/healthz").is_success)
        upload = threading.Thread(target=api.submit, args=(tmp_path / "big.onnx", "tosa"))
        upload.start()
        peak = 0
        while upload.is_alive():
            peak = max(peak, api.process.memory_info().rss)
            upload.join(0.01)
        assert peak < 200 << 20
        assert [blob.stat().st_size for blob in tmp_path.glob("data/blobs/*/*")] == [300 << 20]
        api.http.get("/v1/targets/tosa/ops").raise_for_status()
        libraries = " ".join(mapping.path for mapping in api.process.memory_maps())
        assert not [name for name in ("onnx", "jaxlib", "tosa_tools", "numpy") if f"/{name}/" in libraries]

import io
import json
import zipfile

import pytest

from tests.support.servers import Server, assert_problem, until


def test_models_times_targets_times_option_sets(server, example, refused_model):
    good, bad = (server.store(path, describe=False)["id"] for path in (example, refused_model))
    models = [{"id": good, "name": "../m"}, {"id": bad, "name": "..\\M"}]
    sets = {"plain": {}, "loose/ly": {"verify": False, "tosa": {"verify": True, "tolerance": 0.5}}}
    response = server.batch(models, ["tosa", "stablehlo"], option_sets=sets, name="nightly")
    assert response.status_code == 202
    url = response.headers["location"]
    events = [json.loads(x[6:]) for x in server.http.get(f"{url}/events").iter_lines() if x.startswith("data: ")]
    assert events[-1] == server.get(url) and len(events) > 1
    assert (events[-1]["status"], events[-1]["name"], events[-1]["total"]) == ("failed", "nightly", 8)
    assert events[-1]["counts"] == {"queued": 0, "running": 0, "succeeded": 4, "failed": 4, "cancelled": 0}

    jobs = {job["folder"]: job for job in server.get("/v1/jobs", batch_id=events[0]["id"])["jobs"]}
    assert {job["model_sha256"] for job in jobs.values() if job["status"] == "failed"} == {bad}
    (folder,) = {name.partition("/")[0] for name, job in jobs.items() if job["model_sha256"] == good}
    assert folder.startswith("_m-")  # The other name would share "_m".
    assert jobs[f"{folder}/tosa/loose_ly"]["options"] == {"verify": True, "tolerance": 0.5}
    assert jobs[f"{folder}/stablehlo/loose_ly"]["options"] == {"verify": False}
    assert len({folder.lower() for folder in jobs}) == 8
    with zipfile.ZipFile(io.BytesIO(server.http.get(f"{url}/bundle.zip").content)) as bundle:
        assert not [name for name in bundle.namelist() if ".." in name.split("/") or "\\" in name]
        assert {job["folder"] for job in json.loads(bundle.read("batch.json"))["jobs"]} == set(jobs)
        assert all(json.loads(bundle.read(f"{x}/report.json")) == job["report"] for x, job in jobs.items())
        assert bundle.read(f"{folder}/tosa/plain/model.tosa")[4:8] == b"TOSA"

    assert server.http.post(f"{url}/retry").json()["total"] == 8
    assert server.get(url, wait=120)["counts"]["failed"] == 4
    for job in server.get("/v1/jobs", batch_id=events[0]["id"])["jobs"]:
        earlier = jobs[job["folder"]]
        assert ((job["id"] == earlier["id"]), job["cached"]) == (earlier["status"] == "succeeded", False)
        assert server.job(earlier["id"]) == earlier | {"superseded": earlier["status"] == "failed"}
    assert server.http.delete(url).status_code == 204
    assert_problem(server.http.get(url), 404, "batch_not_found")
    assert {server.http.get(f"/v1/jobs/{job['id']}").status_code for job in jobs.values()} == {404}


@pytest.mark.extended
def test_a_large_batch_lets_an_upload_pass_and_can_be_cancelled(server, example):
    batch = server.batch([example], option_sets=[{"tolerance": n} for n in range(1, 601)]).json()
    url = f"/v1/batches/{batch['id']}"
    until(lambda: server.get(url)["counts"]["succeeded"])
    server.assert_whole(server.convert(example, "tosa"))
    assert server.get(url)["counts"]["queued"] > 580
    assert_problem(server.http.get(f"{url}/bundle.zip"), 409, "batch_not_ended")
    cancelled = server.http.post(f"{url}/cancel").json()
    counts = cancelled["counts"]
    assert (cancelled["status"], counts["succeeded"] + counts["cancelled"]) == ("cancelled", 600)
    (job,) = server.get("/v1/jobs", batch_id=batch["id"], status="cancelled", limit=1)["jobs"]
    assert server.get(f"/v1/jobs/{job['id']}/artifacts/report.json")["options"] == job["options"]
    assert server.http.post(f"{url}/retry").json() == cancelled
    assert server.http.post(f"{url}/retry?cancelled=true").json()["counts"]["cancelled"] == 0
    server.http.delete(url)


@pytest.mark.parametrize(
    ("change", "status", "code", "words"),
    [
        ({"targets": ["tossa"]}, 422, "unknown_target", 'Did you mean "tosa"'),
        ({"option_sets": {"half": {"precision": "fp16"}}}, 422, "unknown_option", 'option set "half", tosa'),
        ({"option_sets": [{"tosa": 1}]}, 422, "invalid_request", "options for that target"),
        ({"models": []}, 422, "invalid_request", "models"),
        ({"models": ["0" * 64]}, 404, "model_not_found", "0000"),
        ({"models": [{"id": "0" * 64, "name": "m"}]}, 404, "model_not_found", "0000"),
    ],
)
def test_a_wrong_batch_starts_nothing(server, example, change, status, code, words):
    before = server.get("/v1/batches"), server.get("/v1/jobs")
    assert words in assert_problem(server.batch(**{"models": [example], **change}), status, code)["detail"]
    assert (server.get("/v1/batches"), server.get("/v1/jobs")) == before


def test_limits_on_uploads_batches_and_the_queue(tmp_path, example):
    with Server(tmp_path, "--workers", 0, max_upload_mb=1, max_batch_jobs=3, max_queued_jobs=2) as api:
        assert "4 jobs" in assert_problem(api.batch([example], option_sets=[{}] * 4), 413, "batch_too_large")["detail"]
        assert api.batch([example], option_sets=[{}] * 3).status_code == 202
        assert_problem(api.batch([example]), 429, "queue_full")
        first = api.submit(example, "tosa", headers={"Idempotency-Key": "k"})  # The batch leaves it room.
        api.submit(example, "tosa")
        assert_problem(refused := api.post(example, "tosa"), 429, "queue_full")
        assert int(refused.headers["retry-after"]) > 0
        assert api.submit(example, "tosa", headers={"Idempotency-Key": "k"}) == first
        api.http.post(f"/v1/jobs/{first}/cancel")
        api.submit(example, "tosa")

        start = b'--b\r\nContent-Disposition: form-data; name="model"; filename="m"\r\n\r\n' + bytes(2 << 20)
        for framing, body in (
            ("Content-Length: 9999999999", b""),
            ("Transfer-Encoding: chunked", b"ffffff\r\n" + start),
        ):
            answer = api.answer_to_unfinished_upload(framing, body)
            assert answer.startswith("HTTP/1.1 413") and "LOWERDECK_MAX_UPLOAD_MB" in answer
        assert_problem(api.http.post("/v1/batches", content=bytes(17 << 20)), 413, "upload_too_large")

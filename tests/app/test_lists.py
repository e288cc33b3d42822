"""Searching, paging and deleting."""

import shutil

import pytest

from tests.support.servers import assert_problem


@pytest.mark.parametrize("kind", ["jobs", "batches", "models"])
def test_a_page_starts_only_after_a_cursor(api, kind):
    assert "`next`" in assert_problem(api.http.get(f"/v1/{kind}?after=abc"), 422, "invalid_request")["detail"]
    assert "`previous`" in assert_problem(api.http.get(f"/v1/{kind}?before=abc"), 422, "invalid_request")["detail"]
    assert_problem(api.http.get(f"/v1/{kind}?before=1-a&after=2-b"), 422, "invalid_request")


def test_paging_goes_on_after_the_last_row_is_deleted(api, example):
    batch = api.batch([example], option_sets=[{"tolerance": n} for n in range(5)]).json()
    whole = [job["id"] for job in api.get("/v1/jobs", batch_id=batch["id"])["jobs"]]
    first = api.get("/v1/jobs", batch_id=batch["id"], limit=2)
    assert [job["id"] for job in first["jobs"]] == whole[:2]
    api.http.delete(f"/v1/jobs/{whole[1]}")
    assert [job["id"] for job in api.get("/v1/jobs", batch_id=batch["id"], after=first["next"])["jobs"]] == whole[2:]


def test_a_search_takes_its_text_literally(api, example, tmp_path):
    for name in ("50%_Sparse.onnx", "50 a sparse.onnx"):
        api.submit(shutil.copy(example, tmp_path / name), "tosa")
    found = {text: len(api.get("/v1/jobs", name=text)["jobs"]) for text in ("SPARSE", "%_s", "dense", "\0", "\t 50 ")}
    assert found == {"SPARSE": 2, "%_s": 1, "dense": 0, "\0": 0, "\t 50 ": 2}


def test_the_example_does_not_rename_a_stored_model_with_its_bytes(api, example, tmp_path):
    (mine := tmp_path / "mine.onnx").write_bytes(example.read_bytes())
    model = api.store(mine, describe=False)
    api.batch(["example"])
    (job,) = api.get("/v1/jobs")["jobs"]
    assert (job["model_name"], job["model_sha256"]) == ("example.onnx", model["id"])
    assert [one["name"] for one in api.get("/v1/models")["models"]] == ["mine.onnx"]


def test_converting_a_job_again_does_not_rename_its_stored_model(api, example):
    model = api.store(example, describe=False)
    api.batch([{"id": model["id"], "name": "other"}])
    assert api.http.post(f"/v1/jobs/{api.get('/v1/jobs')['jobs'][0]['id']}/store").is_success
    assert [one["name"] for one in api.get("/v1/models")["models"]] == [example.name]


def test_a_deleted_job_still_counts_for_its_batch(server, example, refused_model):
    batch = server.batch([example, refused_model], wait=120).json()
    (failed,) = server.get("/v1/jobs", batch_id=batch["id"], status="failed")["jobs"]
    server.http.delete(f"/v1/jobs/{failed['id']}")
    after = server.get(f"/v1/batches/{batch['id']}")
    assert (after["status"], after["counts"]["failed"], after["deleted"]["failed"]) == ("failed", 0, 1)


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        ({"targets": ["tosa"]}, "models: it is missing"),
        ({"models": [7], "targets": ["tosa"]}, "models[0]: it must be an object"),
        ({"models": ["example"], "targets": ["tosa"], "option_sets": {"a": 1}}, "option_sets.a: it must be an object"),
        ({"models": ["m.onnx"], "targets": ["tosa"]}, "models[0]: give the `id` of a stored file"),
        ([], "The body: it must be an object"),
    ],
)
def test_a_mistake_is_told_in_the_terms_of_the_request(api, body, detail):
    said = api.http.post("/v1/batches", json=body).json()["detail"]
    assert (said.startswith(detail), ";" in said) == (True, False), said


def test_operators_are_listed_by_source(api):
    standard = {op["name"]: op for op in api.get("/v1/targets/tosa/ops")["ops"]}
    assert ({op["source"] for op in standard.values()}, standard["CastLike"]["status"]) == ({"onnx"}, "supported")
    assert "com.microsoft.MatMulNBits" in [
        op["name"] for op in api.get("/v1/targets/tosa/ops", source="onnxruntime")["ops"]
    ]

"""The cache, and Idempotency-Key."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import converters
from tests.support.models import floats
from tests.support.servers import Server, assert_problem, until
from workers import references
from workers.settings import Settings
from workers.store import Store, cache
from workers.store.tables import Job


def test_only_the_same_request_is_answered_from_the_cache(server, example, tmp_path):
    def convert(target="tosa", model=example, **options):
        return server.convert(model, target, **{"cache": True, "tolerance": 0.0123, **options})

    first, repeat = convert(), convert(model=shutil.copy(example, tmp_path / "other name.onnx"), verify=True)
    assert [(job["cached"], job["attempts"]) for job in (first, repeat)] == [(False, 1), (True, 0)]
    assert (repeat["report"], repeat["model_name"]) == (first["report"], "other name.onnx")
    np.savez(tmp_path / "in.npz", image=floats(1, 3, 16, 16))
    others = convert("stablehlo"), convert(verify=False), convert(inputs=tmp_path / "in.npz"), convert(cache=False)
    assert [job["cached"] for job in others] == [False] * 4
    server.http.delete(f"/v1/jobs/{first['id']}")
    server.assert_whole(repeat)


def test_the_reference_runs_once_for_a_model_and_its_inputs(server, example, tmp_path):
    def reused(target, cache=True, seed=77, **options):
        np.savez(tmp_path / "in.npz", image=floats(1, 3, 16, 16, seed=seed))
        check = server.convert(example, target, cache=cache, inputs=tmp_path / "in.npz", **options)["report"]
        assert check["verification"]["status"] == "passed"
        return check["verification"]["reference_reused"]

    assert [reused("tosa"), reused("stablehlo"), reused("tosa", tolerance=0.01)] == [False, True, True]
    first = onnx.load(example).graph.node[0].output[0]
    assert not (reused("tosa", cache=False) or reused("tosa", seed=78) or reused("tosa", cut_outputs=[first]))


def test_kept_references_are_an_owners_and_are_forgotten(tmp_path, monkeypatch):
    store = Store(settings := Settings(data_dir=tmp_path))
    prefixes = [
        references.references_of(settings, Job(id="j", owner=x, model_sha256="0", use_cache=True)) for x in "ab"
    ]
    assert prefixes[0].parent != prefixes[1].parent
    monkeypatch.setattr(references, "_MOST_BYTES", 25)
    monkeypatch.setattr(store.jobs, "existing", set)
    for ages, kept in (([10, 3700], ["10"]), ([20, 30], ["10", "20"])):
        for age in ages:
            (path := prefixes[0].with_name(str(age))).write_bytes(bytes(10))
            os.utime(path, (time.time() - age,) * 2)
        references.forget_references(settings, store)
        assert sorted(x.name for x in path.parent.iterdir()) == kept


@pytest.mark.extended
def test_deleting_a_job_deletes_its_references_on_every_machine(tmp_path, example):
    def jobs_with_references():
        return {path.name.split(".")[1].split("-")[0] for path in tmp_path.glob("*/references/*/*")}

    shared = {"database_url": f"sqlite:///{tmp_path}/jobs.sqlite", "blob_url": tmp_path / "blobs"}
    np.savez(tmp_path / "in.npz", image=floats(1, 3, 16, 16))
    with Server(tmp_path / "worker", targets="tosa", **shared) as beside_the_worker:
        first, second = (
            beside_the_worker.convert(example, "tosa", cache=True, inputs=x)["id"] for x in (None, tmp_path / "in.npz")
        )
        assert jobs_with_references() == {first, second}
        beside_the_worker.http.delete(f"/v1/jobs/{first}").raise_for_status()
        assert jobs_with_references() == {second}
        with Server(tmp_path / "api", "--workers", 0, **shared) as elsewhere:
            elsewhere.http.delete(f"/v1/jobs/{second}").raise_for_status()
        until(lambda: not jobs_with_references())


def test_twins_in_the_queue_run_once_and_a_cancelled_job_is_no_answer(server, example, slow_model):
    blocker = server.submit(slow_model, "tosa", cache=True)
    twins = [server.submit(example, "tosa", cache=True, tolerance=0.0456) for _ in range(2)]
    server.http.post(f"/v1/jobs/{blocker}/cancel")
    assert [server.job(job_id, wait=60)["cached"] for job_id in twins] == [False, True]
    server.assert_whole(server.job(twins[1]))
    again = server.submit(slow_model, "tosa", cache=True)
    assert server.http.post(f"/v1/jobs/{again}/cancel").json()["cached"] is False


def test_any_change_to_the_converter_empties_the_cache(tmp_path, monkeypatch):
    copy = shutil.copytree(
        Path(converters.__file__).parent, tmp_path / "c", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(converters, "__file__", str(copy / "__init__.py"))
    before = cache.converter_fingerprint.__wrapped__()
    (copy / "targets/c/integers.h").write_text("")
    assert cache.converter_fingerprint.__wrapped__() != before
    monkeypatch.undo()
    assert cache.converter_fingerprint() == before


def test_an_idempotency_key_stands_for_one_request(server, example):
    key = {"Idempotency-Key": "build 17"}
    first, again = (server.post(example, "tosa", headers=key, verify=False) for _ in range(2))
    assert first.headers["location"] == again.headers["location"]
    assert_problem(server.post(example, "tosa", headers=key), 422, "key_reused")
    server.job(first.json()["id"], wait=60)

    body = {"models": [server.store(example, describe=False)["id"]], "targets": ["tosa"]}
    first, again = (server.http.post("/v1/batches?wait=60", json=body, headers=key) for _ in range(2))
    assert (first.status_code, first.json()) == (200, again.json())
    assert_problem(server.http.post("/v1/batches", json=body | {"name": "n"}, headers=key), 422, "key_reused")

"""The cache, and Idempotency-Key."""

import shutil
from pathlib import Path

import numpy as np

import converters
from tests.support.models import floats
from tests.support.servers import assert_problem
from workers.store import cache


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
    (copy / "loops/c/integers.h").write_text("")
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

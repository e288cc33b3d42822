"""The same code on Redis, PostgreSQL and S3, and what happens when one of them goes away."""

import io
import time
import zipfile

import pytest
import redis

from tests.support.servers import Postgres, Process, S3Server, Server, assert_problem, free_port, redis_server, until
from tests.workers.test_faults import hold_a_job
from workers.queue import make_celery, wake_workers
from workers.settings import Settings


@pytest.mark.extended
def test_each_target_has_its_queue_and_workers_specialise(tmp_path, example):
    with redis_server() as url, Server(tmp_path, "--workers", 0, broker_url=url) as api:
        other, ours = api.submit(example, "hexagon"), api.submit(example, "tosa")
        assert [redis.from_url(url).llen(f"lowerdeck.{name}") for name in ("tosa", "hexagon", "adreno")] == [1, 1, 0]
        with Process("worker", "--target", "tosa", data_dir=tmp_path, broker_url=url):
            api.assert_whole(api.job(ours, wait=120))
            assert api.job(other, wait=1.5)["status"] == "queued"
            assert api.get("/readyz")["worker_slots"] == {"tosa": 1, "stablehlo": 0, "hexagon": 0, "adreno": 0}
            assert api.metric("lowerdeck_oldest_queued_seconds", target="hexagon") > 1
        assert not (tmp_path / "queue").exists()


@pytest.mark.extended
def test_jobs_outlive_redis(tmp_path, example):
    port = free_port()
    with Server(tmp_path, targets="tosa", broker_url=f"redis://127.0.0.1:{port}/0") as server:
        first = server.submit(example, "tosa")
        assert "broker" in server.http.get("/readyz").json()["detail"]
        assert server.job(first, wait=2)["status"] == "queued"  # No job runs without a message.
        with redis_server(port):
            server.assert_whole(server.job(first, wait=120))
            running, launcher = hold_a_job(server, server, example)
            waiting = server.submit(example, "tosa")
        launcher.resume()
        server.assert_whole(server.job(running, wait=60))
        server.assert_whole(server.job(waiting, wait=60))
        unannounced = server.submit(example, "tosa")
        with redis_server(port):  # Empty.
            server.assert_whole(server.job(unannounced, wait=120))
            until(lambda: server.http.get("/readyz").is_success)
        assert [job["attempts"] for job in server.get("/v1/jobs")["jobs"]] == [1] * 4


@pytest.mark.extended
def test_a_long_job_runs_once_though_its_message_comes_again(tmp_path, example):
    """A broker's visibility timeout would repeat the message. The job also runs longer than one lease."""
    with redis_server() as url:
        settings = {"broker_url": url, "targets": "tosa", "lease_seconds": 2}
        with Server(tmp_path, **settings) as server:
            job_id, launcher = hold_a_job(server, server, example)
            with Process("worker", data_dir=tmp_path, **settings) as second:
                until(lambda: server.metric("lowerdeck_worker_slots", target="tosa") == 2)
                wake_workers(make_celery(Settings(data_dir=tmp_path, broker_url=url)), ["tosa"] * 16)
                until(lambda: redis.from_url(url).llen("lowerdeck.tosa") == 0)
                assert not redis.from_url(url).exists("unacked")  # Nothing is left that could time out.
                time.sleep(2)
                launcher.resume()
                server.assert_whole(job := server.job(job_id, wait=60))
                assert (job["attempts"], server.metric("lowerdeck_jobs_ended_total")) == (1, 1)
                assert job_id not in second.log


@pytest.mark.extended
def test_the_database_goes_away_for_longer_than_a_lease(tmp_path, example):
    with Postgres() as database, Server(tmp_path, database_url=database.url, targets="tosa", lease_seconds=1) as server:
        running, launcher = hold_a_job(server, server, example)
        waiting = server.submit(example, "tosa")
        database.stop()
        launcher.resume()
        for response in (server.http.get(f"/v1/jobs/{running}"), server.post(example, "tosa")):
            assert_problem(response, 503, "database_unavailable")
            assert response.headers["retry-after"].isdecimal()
        assert "database" in assert_problem(server.http.get("/readyz"), 503, "not_ready")["detail"]
        assert (server.metric("lowerdeck_database_up"), server.http.get("/healthz").status_code) == (0, 200)
        time.sleep(1.5)
        database.start()
        for job_id in (running, waiting):
            server.assert_whole(job := server.job(job_id, wait=60))
            assert job["attempts"] == 1
        assert server.metric("lowerdeck_jobs_ended_total") == 2


@pytest.mark.extended
def test_a_shared_folder_holds_the_blobs(tmp_path, example):
    with Postgres() as database, redis_server() as broker:
        settings = {"broker_url": broker, "database_url": database.url, "blob_url": tmp_path / "shared"}
        with (
            Process("worker", data_dir=tmp_path / "worker", targets="tosa", **settings),
            Server(tmp_path / "api", "--workers", 0, **settings) as api,
        ):
            api.assert_whole(api.convert(example, "tosa"))
    assert {path.parts[-3] for path in tmp_path.rglob("?" * 64)} == {"shared"}


def test_machines_that_share_nothing_but_the_servers(tmp_path, example):
    with redis_server() as broker, Postgres() as database, S3Server() as s3:
        settings = {"broker_url": broker, "database_url": database.url, "environment": s3.credentials, **s3.settings}
        with (
            Process("worker", data_dir=tmp_path / "a", targets="tosa", **settings) as worker,
            Process("worker", data_dir=tmp_path / "b", targets="tosa", **settings),
            Server(tmp_path / "c", "--workers", 0, **settings) as first,
            Server(tmp_path / "d", "--workers", 0, **settings) as second,
        ):
            sets = [{"tolerance": n / 1000} for n in range(1, 7)]
            batch = first.batch([example], option_sets=sets, cache=True).json()
            assert second.get(f"/v1/batches/{batch['id']}", wait=120)["counts"]["succeeded"] == 6
            jobs = second.get("/v1/jobs", batch_id=batch["id"])["jobs"]
            assert [job["attempts"] for job in jobs] == [1] * 6
            with zipfile.ZipFile(io.BytesIO(first.http.get(f"/v1/batches/{batch['id']}/bundle.zip").content)) as bundle:
                assert bundle.read("example.onnx/tosa/6/model.tosa")[4:8] == b"TOSA"
            part = second.http.get(f"/v1/jobs/{jobs[0]['id']}/artifacts/model.tosa", headers={"Range": "bytes=4-7"})
            assert (part.status_code, part.content) == (206, b"TOSA")
            assert second.store(example, wait=60)["description"]["format"] == "onnx"
            assert "a-secret-of-the-service" not in str(worker.descendant("workers.forking").environ())

            repeat = second.convert(example, "tosa", cache=True, tolerance=0.001)
            assert first.http.delete(f"/v1/batches/{batch['id']}").status_code == 204
            assert repeat["cached"]
            first.assert_whole(repeat)
            assert all(key.startswith("some/prefix/") for key in s3.keys()[1:])
            first.http.delete(f"/v1/jobs/{repeat['id']}")
            first.http.delete(f"/v1/models/{repeat['model_sha256']}")
            assert s3.keys() == ["not-ours"]

            s3.process.kill()
            assert_problem(first.post(example, "tosa"), 503, "storage_unavailable")
            assert "blobs" in first.http.get("/readyz").json()["detail"]
            assert first.get("/v1/jobs")["jobs"] == []
    assert not [path for path in tmp_path.rglob("*") if path.name in ("jobs.sqlite", "blobs", "queue")]

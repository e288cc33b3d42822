"""The same code on Redis and PostgreSQL."""

import redis

from tests.support.servers import Process, Server, free_port, postgres_server, redis_server, until


def test_one_url_moves_the_queue_to_redis(tmp_path, example):
    with redis_server() as url, Server(tmp_path, "--workers", 0, broker_url=url) as api:
        job_id = api.submit(example, "tosa")
        assert redis.from_url(url).llen("lowerdeck") == 1
        with Process("worker", data_dir=tmp_path, broker_url=url):
            assert api.job(job_id, wait=120)["status"] == "succeeded"
        assert not (tmp_path / "queue").exists()


def test_a_job_accepted_while_redis_is_down_runs_later(tmp_path, example):
    port = free_port()
    with Server(tmp_path, broker_url=f"redis://127.0.0.1:{port}/0") as server:
        job_id = server.submit(example, "tosa")
        assert "broker" in server.http.get("/readyz").json()["detail"]
        assert server.job(job_id, wait=2)["status"] == "queued"  # No job runs without a message.
        with redis_server(port):
            assert server.job(job_id, wait=120)["status"] == "succeeded"
            until(lambda: server.http.get("/readyz").is_success)


def test_the_compose_layout(tmp_path, example):
    with redis_server() as broker, postgres_server() as database:
        settings = {"broker_url": broker, "database_url": database}
        with (
            Process("worker", data_dir=tmp_path, **settings),
            Process("worker", data_dir=tmp_path, **settings),
            Server(tmp_path, "--workers", 0, **settings) as api,
        ):
            ids = [api.submit(example, "tosa") for _ in range(6)]
            jobs = [api.job(job_id, wait=120) for job_id in ids]
            assert [(job["status"], job["attempts"]) for job in jobs] == [("succeeded", 1)] * 6
            assert [job["id"] for job in api.http.get("/v1/jobs", params={"after": ids[2]}).json()["jobs"]] == ids[
                1::-1
            ]
            assert api.http.delete(f"/v1/jobs/{ids[0]}").status_code == 204
            assert api.http.get(f"/v1/jobs/{ids[1]}/artifacts/model.tosa").content[4:8] == b"TOSA"
        assert not (tmp_path / "jobs.sqlite").exists()

"""What happens to jobs when processes stop, crash or overrun."""

import signal

import pytest

from tests.support.models import Net
from tests.support.servers import Server, is_alive, until


def error_of(job):
    assert job["status"] == "failed"
    return job["report"]["diagnostics"][-1]


def start_slow_job(server, slow_model):
    job_id = server.submit(slow_model, "tosa")
    until(lambda: "verify" in server.job(job_id)["stages"])
    server.descendant("converters.isolation")
    child = server.descendant("workers.child")
    return job_id, [child, *child.children(recursive=True)]


def test_ctrl_c_stops_everything_and_jobs_survive(tmp_path, example, slow_model):
    with Server(tmp_path) as server:
        done = server.convert(example, "tosa")
        artifact = server.http.get(f"/v1/jobs/{done['id']}/artifacts/model.tosa").content
        running, _ = start_slow_job(server, slow_model)
        waiting = server.submit(example, "stablehlo")
        family = server.family()
        assert server.press_ctrl_c() == 0
        until(lambda: not any(map(is_alive, family)), 5)
        assert "Traceback" not in server.log
    with Server(tmp_path) as server:
        assert server.job(done["id"]) == done
        assert server.http.get(f"/v1/jobs/{done['id']}/artifacts/model.tosa").content == artifact
        until(lambda: server.job(running)["status"] == "running", 20)
        assert server.job(running)["attempts"] == 1  # A clean stop is not held against the job.
        server.http.post(f"/v1/jobs/{running}/cancel")
        assert server.job(waiting, wait=120)["status"] == "succeeded"


def test_killing_the_server_leaves_no_process(tmp_path, slow_model):
    with Server(tmp_path) as server:
        start_slow_job(server, slow_model)
        family = server.family()
        server.process.kill()
        until(lambda: not any(map(is_alive, family)), 20)


def test_a_crash_fails_that_job_and_nothing_else(server, example, slow_model):
    job_id, tree = start_slow_job(server, slow_model)
    tree[0].send_signal(signal.SIGABRT)
    job = server.job(job_id, wait=60)
    assert error_of(job)["code"] == "converter_crashed"
    assert 'signal 6 (Aborted) in stage "verify"' in error_of(job)["message"]
    assert "conv" in server.http.get(f"/v1/jobs/{job_id}/artifacts/ir/01-import.txt").text
    until(lambda: not any(map(is_alive, tree)), 5)
    assert server.convert(example, "tosa")["status"] == "succeeded"


@pytest.mark.parametrize("ending", ["cancel", "delete"])
def test_ending_a_running_job_stops_its_processes(server, slow_model, ending):
    job_id, tree = start_slow_job(server, slow_model)
    if ending == "cancel":
        assert server.http.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    else:
        assert server.http.delete(f"/v1/jobs/{job_id}").status_code == 204
    until(lambda: not any(map(is_alive, tree)), 10)
    assert server.http.get(f"/v1/jobs/{job_id}").json()["status"] == ("cancelled" if ending == "cancel" else 404)


def test_time_and_memory_limits(tmp_path, example, slow_model):
    with Server(tmp_path, job_seconds=2) as server:
        assert error_of(server.convert(slow_model, "tosa"))["code"] == "time_limit"
    net = Net()
    hungry = net.save(tmp_path / "hungry.onnx", net.Relu(net.input("x", [20_000, 10_000])))
    with Server(tmp_path, job_memory_mb=500) as server:
        assert error_of(server.convert(hungry, "stablehlo"))["code"] == "memory_limit"
        assert server.convert(example, "tosa")["status"] == "succeeded"


def test_a_job_that_keeps_losing_its_worker_fails(tmp_path, example, slow_model):
    with Server(tmp_path, lease_seconds=2, max_attempts=2) as server:
        job_id = server.submit(slow_model, "tosa")
        for attempt in (1, 2):
            until(lambda attempt=attempt: server.job(job_id)["attempts"] == attempt)
            child = server.descendant("workers.child")
            assert not any(name.startswith("LOWERDECK_") for name in child.environ())
            server.descendant("worker").kill()
            until(lambda child=child: not is_alive(child), 20)
        assert error_of(server.job(job_id, wait=60))["code"] == "worker_lost"
        assert server.convert(example, "tosa")["status"] == "succeeded"

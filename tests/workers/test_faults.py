"""Tests what happens to jobs when processes stop, crash or exceed a limit."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.servers import LOWERDECK, Process, Server, assert_problem, free_port, is_alive, lowerdeck, until


def error_of(job):
    assert job["status"] == "failed"
    return job["report"]["diagnostics"][-1]


def start_slow_job(server, slow_model):
    job_id = server.submit(slow_model, "tosa")
    until(lambda: "verify" in server.job(job_id)["stages"])
    return job_id, server.job_processes()


def hold_a_job(server, worker, example):
    """Starts a job that stays running until the caller resumes the launcher. Returns its id and the launcher."""
    launcher = worker.descendant("workers.forking")
    launcher.suspend()
    job_id = server.submit(example, "tosa")
    until(lambda: server.job(job_id)["status"] == "running")
    return job_id, launcher


@pytest.mark.extended
def test_ctrl_c_stops_everything_and_jobs_survive(tmp_path, example, slow_model):
    with Server(tmp_path, targets="tosa") as server:
        done = server.convert(example, "tosa")
        artifact = server.http.get(f"/v1/jobs/{done['id']}/artifacts/model.tosa").content
        running, _ = start_slow_job(server, slow_model)
        waiting = server.submit(example, "tosa")
        family = server.family()
        assert server.press_ctrl_c() == 0
        until(lambda: not any(map(is_alive, family)), 5)
        assert "Traceback" not in server.log
    with Server(tmp_path, targets="tosa") as server:
        assert server.job(done["id"]) == done
        assert server.http.get(f"/v1/jobs/{done['id']}/artifacts/model.tosa").content == artifact
        until(lambda: server.job(running)["status"] == "running", 20)
        assert server.job(running)["attempts"] == 1  # A clean stop is not held against the job.
        server.http.post(f"/v1/jobs/{running}/cancel")
        assert server.job(waiting, wait=120)["status"] == "succeeded"


@pytest.mark.extended
def test_killing_the_server_leaves_no_process(tmp_path, slow_model):
    with Server(tmp_path, targets="tosa") as server:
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


@pytest.mark.parametrize(
    ("setting", "value", "code"), [("JOB_SECONDS", "0.5", "time_limit"), ("JOB_MEMORY_MB", "20", "memory_limit")]
)
def test_a_limit_ends_a_local_conversion(tmp_path, slow_model, setting, value, code):
    environment = os.environ | {f"LOWERDECK_{setting}": value}
    done = lowerdeck("convert", slow_model, "--target", "tosa", "--out", tmp_path, env=environment)
    assert (done.returncode, f"error[{code}]" in done.stderr) == (4, True), done.stderr


@pytest.mark.extended
def test_time_and_memory_limits(tmp_path, example, slow_model):
    with Server(tmp_path, targets="tosa", job_seconds=2) as server:
        assert error_of(server.convert(slow_model, "tosa"))["code"] == "time_limit"
    net = Net()
    hungry = net.save(tmp_path / "hungry.onnx", net.Relu(net.input("x", [20_000, 10_000])))
    with Server(tmp_path, job_memory_mb=500) as server:
        assert error_of(server.convert(hungry, "stablehlo"))["code"] == "memory_limit"
        assert server.convert(example, "tosa")["status"] == "succeeded"


@pytest.mark.extended
def test_a_job_that_keeps_losing_its_worker_fails(tmp_path, example, slow_model):
    with Server(tmp_path, targets="tosa", lease_seconds=2, max_attempts=2) as server:
        job_id = server.submit(slow_model, "tosa")
        for attempt in (1, 2):
            until(lambda attempt=attempt: server.job(job_id)["attempts"] == attempt)
            child = server.job_processes()[0]
            server.descendant("worker").kill()
            until(lambda child=child: not is_alive(child), 20)
        assert error_of(server.job(job_id, wait=60))["code"] == "worker_lost"
        assert server.convert(example, "tosa")["status"] == "succeeded"


def test_the_job_of_a_killed_worker_ends_once_on_another(tmp_path, example):
    settings = {"data_dir": tmp_path, "targets": "tosa", "lease_seconds": 2}
    with Server(tmp_path, "--workers", 0) as api, Process("worker", **settings) as doomed:
        job_id, launcher = hold_a_job(api, doomed, example)
        until(lambda: list(tmp_path.glob("work/*")))
        doomed.process.kill()
        launcher.resume()
        with Process("worker", **settings):
            api.assert_whole(job := api.job(job_id, wait=60))
            assert (job["attempts"], api.metric("lowerdeck_jobs_ended_total")) == (2, 1)
            until(lambda: not list(tmp_path.glob("work/*")) and not is_alive(launcher))


def test_a_dead_launcher_is_replaced(server, example):
    (launcher := server.descendant("workers.forking")).kill()
    until(lambda: not is_alive(launcher))
    server.assert_whole(server.convert(example, "tosa"))


@pytest.mark.extended
def test_a_stopped_launcher_does_not_escape_the_time_limit(tmp_path, example):
    with Server(tmp_path, targets="tosa", job_seconds=4) as server:
        job_id, launcher = hold_a_job(server, server, example)
        assert error_of(server.job(job_id, wait=30))["code"] == "time_limit"
        assert not is_alive(launcher)
        server.assert_whole(server.convert(example, "tosa", verify=False))


@pytest.mark.extended
def test_a_forced_stop_logs_no_traceback(tmp_path, slow_model):
    with Server(tmp_path, targets="tosa") as server, socket.socket() as unfinished:
        start_slow_job(server, slow_model)
        unfinished.connect(("127.0.0.1", server.http.base_url.port))
        head = "POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
        unfinished.sendall(f"{head}Content-Length: 99\r\n\r\n--b".encode())
        time.sleep(0.3)
        os.killpg(server.process.pid, signal.SIGINT)
        time.sleep(0.3)
        server.press_ctrl_c()
        assert "Traceback" not in server.log


@pytest.mark.extended
def test_clients_that_hung_up_on_a_wait_cost_nothing(tmp_path, example):
    with Server(tmp_path, "--workers", 0) as api:
        request = f"GET /v1/jobs/{api.submit(example, 'tosa')}?wait=600 HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
        with ExitStack() as clients:
            for _ in range(150):
                clients.enter_context(socket.create_connection(("127.0.0.1", api.http.base_url.port))).sendall(request)
            time.sleep(1)
            assert api.metric("lowerdeck_http_request_seconds_count", route="get_job") == 0
        until(lambda: api.metric("lowerdeck_http_request_seconds_count", route="get_job") == 150, 20)


@pytest.mark.extended
def test_the_command_line_waits_out_a_killed_api(tmp_path, example):
    arguments = tmp_path, "--workers", 0, "--port", free_port()
    with Process("worker", data_dir=tmp_path, targets="tosa") as worker:
        (launcher := worker.descendant("workers.forking")).suspend()
        with Server(*arguments) as api:
            command = ["convert", example, "--target", "tosa", "--out", tmp_path / "out", "--server", api.url]
            client = subprocess.Popen([LOWERDECK, *command])
            until(lambda: api.get("/v1/jobs", status="running")["jobs"])
            api.process.kill()
        launcher.resume()
        with Server(*arguments) as api:
            assert client.wait(60) == 0
            (job,) = api.get("/v1/jobs")["jobs"]
            api.assert_whole(job)
    assert (job["attempts"], (tmp_path / "out/model.tosa").read_bytes()[4:8]) == (1, b"TOSA")


def test_sigterm_lets_a_running_job_finish_and_takes_no_other(tmp_path, example):
    with Server(tmp_path, targets="tosa") as server:
        running, launcher = hold_a_job(server, server, example)
        waiting = server.submit(example, "tosa")
        server.process.terminate()
        time.sleep(1.5)
        assert server.process.poll() is None
        launcher.resume()
        assert server.process.wait(30) == 0
    with Server(tmp_path, "--workers", 0) as api:
        api.assert_whole(api.job(running))
        assert (api.job(waiting)["status"], api.job(waiting)["attempts"]) == ("queued", 0)
        assert "workers" in assert_problem(api.http.get("/readyz"), 503, "not_ready")["detail"]


@pytest.mark.extended
@pytest.mark.parametrize(("drain_seconds", "signals"), [(0.5, 1), (600, 2)])
def test_draining_ends_at_its_limit_or_a_second_signal(tmp_path, slow_model, drain_seconds, signals):
    with Server(tmp_path, "--workers", 0) as api:
        with Process("worker", data_dir=tmp_path, targets="tosa", drain_seconds=drain_seconds) as worker:
            job_id, tree = api.submit(slow_model, "tosa"), worker.job_processes()
            for _ in range(signals):
                worker.process.terminate()
                time.sleep(0.4)
            assert worker.process.wait(20) == 0
        assert (api.job(job_id)["status"], api.job(job_id)["attempts"]) == ("queued", 0)
        until(lambda: not any(map(is_alive, tree)), 5)


def test_a_client_that_hangs_up_leaves_nothing(tmp_path):
    head = "POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    head += 'Content-Length: 99999999\r\n\r\n--b\r\nContent-Disposition: form-data; name="model"; filename="m"\r\n\r\n'
    with Server(tmp_path, "--workers", 0) as api:

        def spooled():
            return [
                link
                for link in Path(f"/proc/{api.process.pid}/fd").iterdir()
                if f"{tmp_path}/tmp/" in str(link.resolve())
            ]

        with socket.create_connection(("127.0.0.1", api.http.base_url.port)) as client:
            client.sendall(head.encode() + bytes(5 << 20))
            until(spooled)
        until(lambda: not spooled(), 10)
        assert api.get("/v1/jobs")["jobs"] == list(tmp_path.glob("blobs/*/*")) == []
        assert "Traceback" not in api.log


@pytest.mark.parametrize("number", [signal.SIGTERM, extended(signal.SIGHUP)])
def test_a_terminated_command_leaves_no_folder_and_no_process(tmp_path, slow_model, number):
    command = "convert", slow_model, "--target", "tosa", "--out", tmp_path / "out"
    with Process(*command, environment={"TMPDIR": str(tmp_path)}) as converting:
        until(lambda: "Stage verify" in converting.log)
        family = converting.family()
        assert list(tmp_path.glob("lowerdeck-*")) and list(tmp_path.glob("out/.lowerdeck-staging-*"))
        for _ in range(2):  # As `timeout` does.
            converting.process.send_signal(number)
        assert (converting.process.wait(30), list(tmp_path.iterdir())) == (128 + number, [])
        until(lambda: not any(map(is_alive, family)), 5)
        assert "Traceback" not in converting.log


@contextmanager
def small_disk(folder, mb=32):
    """Yields a command prefix that sees a disk of that size at `folder`, and the path of that disk for this process."""
    folder.mkdir()
    mounting = ["unshare", "-rm", "sh", "-ec", f'mount -t tmpfs -o size={mb}m disk "$0"; echo; exec cat', folder]
    with subprocess.Popen(mounting, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        entering = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield entering, Path(f"/proc/{holder.pid}/root{folder}")


def fill(disk):
    with pytest.raises(OSError, match="No space"), (disk / "filler").open("ab") as file:
        file.write(bytes(32 << 20))


@pytest.mark.parametrize("restarts", [False, extended(True)])
def test_deleting_frees_space_on_a_full_disk(tmp_path, example, restarts):
    (model := tmp_path / "model.onnx").write_bytes(bytes(2 << 20))
    with small_disk(data := tmp_path / "data") as (entering, disk), ExitStack() as servers:
        api = servers.enter_context(Server(data, "--workers", 0, prefix=entering))
        paths = [f"jobs/{api.submit(example, 'tosa')}", f"batches/{api.batch([example]).json()['id']}"]
        paths.append(f"models/{api.store(model, describe=False)['id']}")
        if restarts:
            servers.close()
            fill(disk)
            api = servers.enter_context(Server(data, "--workers", 0, prefix=entering))
        for path in paths:
            fill(disk)
            assert_problem(api.post(model, "tosa"), 507, "storage_full")
            assert api.http.delete(f"/v1/{path}").status_code == 204
            assert api.http.get(f"/v1/{path}").status_code == 404
        assert api.post(example, "tosa").status_code == 202


@pytest.mark.extended
@pytest.mark.parametrize("free_mb", [0, 9])
def test_a_batch_whose_rows_exceed_the_reserve_is_deleted_on_a_full_disk(tmp_path, example, free_mb):
    with small_disk(data := tmp_path / "data", 32 + free_mb) as (entering, disk), ExitStack() as servers:
        with Server(data, "--workers", 0, prefix=entering) as api:  # Stopping it removes SQLite's enlarged log.
            batch = api.batch([example], option_sets=[{"dims": {"n" * 50_000: 1}}] * 200).raise_for_status().json()
        api = servers.enter_context(Server(data, "--workers", 0, prefix=entering))
        fill(disk)
        os.truncate(disk / "filler", (disk / "filler").stat().st_size - (free_mb << 20))
        assert api.http.delete(f"/v1/batches/{batch['id']}").status_code == 204
        assert api.get("/v1/jobs")["jobs"] == []


@pytest.mark.extended
@pytest.mark.parametrize("in_a_batch", [False, True])
def test_retention_deletes_rows_that_exceed_the_reserve_on_a_full_disk(tmp_path, example, in_a_batch):
    with small_disk(data := tmp_path / "data") as (entering, disk):
        with Server(data, "--workers", 0, prefix=entering) as api:
            api.batch([example], option_sets=[{"dims": {"n" * 50_000: 1}}] * 200).raise_for_status()
        ended = "UPDATE jobs SET status = 'failed', finished_at = created_at"
        script = f"PRAGMA journal_mode=OFF; {ended}" + ("" if in_a_batch else ", batch_id = NULL")
        change = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2]).connection.close()"
        subprocess.run([*entering, sys.executable, "-c", change, data / "jobs.sqlite", script], check=True)
        fill(disk)
        with Server(data, prefix=entering, targets="tosa", retention_days=1e-5) as server:
            until(lambda: "Retention deleted" in server.log)
            assert [server.get(f"/v1/{kind}")[kind] for kind in ("jobs", "batches", "models")] == [[], [], []]


@pytest.mark.extended
def test_a_full_disk_refuses_uploads_and_delays_jobs(tmp_path, example):
    net = Net()
    too_large = net.save(tmp_path / "large.onnx", net.MatMul(net.input("x", [1, 1024]), net.weight(floats(1024, 2048))))
    with (
        small_disk(data := tmp_path / "data") as (entering, disk),
        Server(data, prefix=entering, targets="tosa", min_free_mb=1, lease_seconds=4, max_attempts=2) as server,
    ):
        job_id, launcher = hold_a_job(server, server, example)
        fill(disk)
        assert_problem(server.post(too_large, "tosa"), 507, "storage_full")
        assert "blobs" in assert_problem(server.http.get("/readyz"), 503, "not_ready")["detail"]
        launcher.resume()
        until(lambda: "Taking no jobs" in server.log or "Jobs wait" in server.log)
        assert server.job(job_id, wait=1)["status"] in ("queued", "running")
        (disk / "filler").unlink()
        server.assert_whole(server.job(job_id, wait=60))

        job = server.convert(too_large, "tosa")  # Its artifacts alone fill the disk.
        assert (error_of(job)["code"], job["attempts"]) == ("server_error", 2)
        assert "No space" in error_of(job)["message"]
        assert server.metric("lowerdeck_jobs_ended_total") == 2

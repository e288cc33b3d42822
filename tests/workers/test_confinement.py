"""Tests what a job's process can reach. Everything that is tried here is a file or a socket that the test made."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from app.cli import main
from tests.support.checks import ALL_TARGETS, assert_job_verified
from tests.support.servers import Client, Process, Server, create_key, lowerdeck, until
from workers.confinement import files, system_calls
from workers.job_files import prepare
from workers.settings import Settings
from workers.store import Store
from workers.store.blobs import NewBlob
from workers.store.submission import NewJob

PROGRAM = """
import fcntl, json, os, resource, signal, socket, subprocess, sys, threading
from pathlib import Path
from workers.confinement import confine
from workers.request import Request

confine(Request.model_validate_json(sys.argv[1]).confinement)
allowed = []
for attempt in sys.argv[2:]:
    try:
        exec(attempt)
        allowed.append(attempt)
    except PermissionError:
        pass
print(json.dumps(allowed))
"""


# Landlock enforces only what its caller asks for, so a newer kernel behaves as one with an older ABI.
WITH_ABI = """
import py_landlock.landlock, workers.confinement.files
py_landlock.landlock.get_abi_version = workers.confinement.files.get_abi_version = lambda: {}
"""
ABIS = [*range(2, min(files.landlock_abi(), 6)), files.landlock_abi()]


def with_abi(abi, folder):
    """Returns an environment in which every process of a server sees that Landlock ABI."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(WITH_ABI.format(abi))
    return {"PYTHONPATH": str(folder / "site")}


def request_of(settings, store, owner):
    with store.blobs.storing([model := NewBlob.of(f"the model of {owner}")]):
        store.submission.add_job(NewJob(owner, "tosa", {}, "m", model.sha256, use_cache=True))
    return prepare(settings, store.blobs.backend, store.leases.claim_next(["tosa"], 30))


@pytest.mark.parametrize("abi", ABIS)
def test_a_job_reaches_its_own_files_and_nothing_else(tmp_path, monkeypatch, abi):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    store = Store(settings := Settings(data_dir=tmp_path / "data"))
    ours, theirs = request_of(settings, store, "ann"), request_of(settings, store, "bob")
    (private := tmp_path / "notes.txt").write_text("of the worker's user")
    before = private.stat()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(socket.AF_UNIX) as local,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mailbox,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker,
    ):
        monkeypatch.chdir(tmp_path)
        local.bind("local.sock")
        local.listen()
        mailbox.bind("mailbox.sock")
        may = [
            f"Path({str(ours.model)!r}).read_bytes()",
            f"Path({str(ours.out)!r}).mkdir()",
            f"Path({str(ours.references)!r}).write_text('')",
            "import numpy.fft",
            "(own := subprocess.Popen(['sleep', '60'])).kill(); assert own.wait() == -signal.SIGKILL",
            "signal.pthread_kill(threading.get_ident(), 0)",
            f"os.chmod({str(private)!r}, 0); os.utime({str(private)!r}, (0, 0))",  # They do nothing.
        ]
        unreadable = theirs.model, theirs.model.resolve(), private, settings.data_dir / "jobs.sqlite"
        unlistable = settings.data_dir, theirs.references.parent, theirs.tool_cache
        may_not = [
            *(f"Path({str(path)!r}).read_bytes()" for path in unreadable),
            *(f"list(Path({str(path)!r}).iterdir())" for path in unlistable),
            f"Path({str(tmp_path / 'new')!r}).write_text('')",
            f"Path({str(ours.out / 'link')!r}).symlink_to({str(private)!r})",
            f"socket.create_connection({listener.getsockname()})",
            "socket.socket(type=socket.SOCK_DGRAM)",
            "socket.socket(socket.AF_UNIX).connect('local.sock')",
            "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'.', 'mailbox.sock')",
            f"os.truncate({str(private)!r}, 0)",
            f"os.open({str(ours.model)!r}, os.O_RDONLY | os.O_TRUNC)",
            f"os.open({str(private)!r}, os.O_ACCMODE | os.O_TRUNC)",
            f"os.chown({str(private)!r}, os.getuid(), os.getgid())",
            f"os.kill({worker.pid}, 0)",
            f"signal.pidfd_send_signal(os.pidfd_open({worker.pid}), 0)",
            f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {worker.pid})",
            f"resource.prlimit({worker.pid}, resource.RLIMIT_CORE, (0, 0))",
            "os.setsid()",
        ]
        command = [sys.executable, "-P", "-c", WITH_ABI.format(abi) + PROGRAM, ours.model_dump_json(), *may, *may_not]
        assert json.loads(subprocess.check_output(command)) == may
    assert (private.stat().st_mode, private.stat().st_mtime_ns) == (before.st_mode, before.st_mtime_ns)


def jobs_have_own_seccomp_filters(server, slow_model):
    def filters(pid):
        return next(x for x in Path(f"/proc/{pid}/status").read_text().splitlines() if x.startswith("Seccomp_filters"))

    job_id = server.submit(slow_model, "tosa")
    answer = filters(server.job_processes()[0].pid) != filters(server.process.pid)  # All others inherit from it.
    server.http.delete(f"/v1/jobs/{job_id}")
    return answer


def assert_every_engine_runs(server, example):
    for target, options in [*((name, {}) for name in ALL_TARGETS), ("hexagon", {"backend": "qnn"})]:
        assert_job_verified(server.convert(example, target, **options))


def test_a_worker_confines_its_jobs_and_every_engine_runs_there(server, example, slow_model):
    assert_every_engine_runs(server, example)
    assert jobs_have_own_seccomp_filters(server, slow_model)


@pytest.mark.extended
def test_confinement_can_be_turned_off(tmp_path, slow_model):
    with Server(tmp_path, targets="tosa", confine_jobs=False) as server:
        assert not jobs_have_own_seccomp_filters(server, slow_model)


@pytest.mark.extended
def test_every_engine_runs_under_the_oldest_landlock(tmp_path, example):
    with Server(tmp_path / "data", environment=with_abi(ABIS[0], tmp_path)) as server:
        assert_every_engine_runs(server, example)


@pytest.mark.parametrize(
    ("abi", "has_seccomp", "words"),
    [
        (1, True, "this needs Landlock"),
        (2, False, "truncate any file, signal the worker"),
        (6, False, "use the network"),
    ],
)
def test_doctor_says_what_the_machine_lacks(monkeypatch, capsys, abi, has_seccomp, words):
    monkeypatch.setattr("app.cli.doctor._ROUTES", [])
    monkeypatch.setattr(files, "get_abi_version", lambda: abi)
    monkeypatch.setattr(system_calls, "has_seccomp", lambda: has_seccomp)
    assert main(["doctor"]) == 0
    assert words in capsys.readouterr().out


def test_a_worker_with_gaps_does_not_start_for_a_service_with_keys(tmp_path):
    create_key(data := tmp_path / "data", "ann")
    done = lowerdeck("worker", "--data-dir", data, env=os.environ | with_abi(1, tmp_path))
    assert (done.returncode, "LOWERDECK_ALLOW_CONFINEMENT_GAPS" in done.stderr) == (2, True)


@pytest.mark.extended
def test_a_worker_with_gaps_stops_at_the_first_key_unless_told_not_to(tmp_path, example):
    data, old_kernel = tmp_path / "data", with_abi(1, tmp_path)
    with Server(data, environment=old_kernel, targets="tosa") as server:
        assert_job_verified(server.convert(example, "tosa"))
        ann = Client(server.url, create_key(data, "ann"))
        job_id = ann.submit(example, "tosa")
        until(lambda: "Taking no more jobs" in server.log and server.http.get("/readyz").status_code == 503)
        assert ann.job(job_id, wait=1)["status"] == "queued"
        done = lowerdeck("serve", "--port", 0, "--data-dir", data, env=os.environ | old_kernel)
        assert (done.returncode, "LOWERDECK_ALLOW_CONFINEMENT_GAPS" in done.stderr) == (2, True)
        with Process("worker", data_dir=data, environment=old_kernel, targets="tosa", allow_confinement_gaps=True):
            assert_job_verified(ann.job(job_id, wait=60))

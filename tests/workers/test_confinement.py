"""What a job's process can reach. Everything that is tried here is a file or a socket that the test has made."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from app.cli import main
from tests.support.servers import Server
from workers import confinement
from workers.job_files import prepare
from workers.settings import Settings
from workers.store import Store
from workers.store.blobs import NewBlob
from workers.store.submission import NewJob

pytestmark = pytest.mark.slow

PROGRAM = """
import json, socket, sys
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


def request_of(settings, store, owner):
    with store.blobs.storing([model := NewBlob.of(f"the model of {owner}")]):
        store.submission.add_job(NewJob(owner, "tosa", {}, "m", model.sha256, use_cache=True))
    return prepare(settings, store.blobs.backend, store.leases.claim_next(["tosa"], 30))


def test_a_job_reaches_its_own_files_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    store = Store(settings := Settings(data_dir=tmp_path / "data"))
    ours, theirs = request_of(settings, store, "ann"), request_of(settings, store, "bob")
    (private := tmp_path / "notes.txt").write_text("of the worker's user")
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(socket.AF_UNIX) as local:
        monkeypatch.chdir(tmp_path)
        local.bind("local.sock")
        local.listen()
        may = [
            f"Path({str(ours.model)!r}).read_bytes()",
            f"Path({str(ours.out)!r}).mkdir()",
            f"Path({str(ours.references)!r}).write_text('')",
            "import numpy.fft",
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
        ]
        command = [sys.executable, "-P", "-c", PROGRAM, ours.model_dump_json(), *may, *may_not]
        assert json.loads(subprocess.check_output(command)) == may


@pytest.mark.parametrize("is_confined", [True, False])
def test_a_worker_confines_its_jobs_unless_told_not_to(tmp_path, slow_model, is_confined):
    def filters(pid):
        return next(x for x in Path(f"/proc/{pid}/status").read_text().splitlines() if x.startswith("Seccomp_filters"))

    with Server(tmp_path, targets="tosa", confine_jobs=is_confined) as server:
        server.submit(slow_model, "tosa")
        assert {filters(x.pid) != filters(server.process.pid) for x in server.job_processes()} == {is_confined}


@pytest.mark.parametrize(
    ("target", "options"),
    [("tosa", {}), ("stablehlo", {}), ("hexagon", {}), ("hexagon", {"backend": "qnn"}), ("adreno", {})],
)
def test_every_engine_runs_in_confinement(server, example, target, options):
    report = server.convert(example, target, **options)["report"]
    assert report["verification"]["status"] == "passed", report["diagnostics"]


def test_doctor_says_what_the_machine_lacks(monkeypatch, capsys):
    monkeypatch.setattr("app.cli.doctor._ROUTES", [])
    monkeypatch.setattr(confinement, "get_abi_version", lambda: 1)
    assert main(["doctor"]) == 0
    assert "this needs Landlock" in capsys.readouterr().out

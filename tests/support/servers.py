"""Real servers for tests, on loopback: Lowerdeck, Redis and PostgreSQL."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

LOWERDECK = Path(sys.executable).with_name("lowerdeck")


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {condition}"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def lowerdeck(*arguments, program=LOWERDECK, **keywords):
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, timeout=400, **keywords)


class Process:
    """A `lowerdeck` subcommand in the background. Keyword arguments are LOWERDECK_* settings."""

    def __init__(self, *arguments, program=LOWERDECK, cwd=None, **settings):
        environment = os.environ | {f"LOWERDECK_{name.upper()}": str(value) for name, value in settings.items()}
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [program, *map(str, arguments)]
        self.process = psutil.Popen(
            command, stdout=self._log, stderr=self._log, env=environment, cwd=cwd, start_new_session=True
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = self.family() if self.process.poll() is None else []
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            self.process.terminate()
            self.process.wait(30)
        for process in filter(is_alive, family):
            process.kill()
        print(self.log)
        self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def descendant(self, word):
        def find():
            with suppress(psutil.Error):
                return next((process for process in self.family() if word in process.cmdline()), None)

        return until(find)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(30)


class Server(Process):
    def __init__(self, data_dir, *arguments, **keywords):
        super().__init__("serve", "--port", 0, "--data-dir", data_dir, *arguments, **keywords)
        until(lambda: "http://" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"http://\S+", self.log).group()
        self.http = httpx.Client(base_url=self.url, timeout=500)

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()

    def post(self, model, target, wait=None, inputs=None, **options):
        with Path(model).open("rb") as file:
            files = {"model": file} | ({"inputs": Path(inputs).read_bytes()} if inputs else {})
            data = {"target": target, "options": json.dumps(options)}
            return self.http.post("/v1/jobs", params={"wait": wait} if wait else {}, data=data, files=files)

    def submit(self, model, target, **options):
        response = self.post(model, target, **options)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id, wait=0):
        return self.http.get(f"/v1/jobs/{job_id}", params={"wait": wait}).raise_for_status().json()

    def convert(self, model, target, **options):
        response = self.post(model, target, wait=480, **options)
        assert response.status_code == 200, response.text
        return response.json()


def _accepts_connections(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def redis_server(port=None):
    port = port or free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: _accepts_connections(port))
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            process.terminate()


@contextmanager
def postgres_server():
    programs, port = max(Path("/usr/lib/postgresql").glob("*/bin")), free_port()
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            subprocess.run(
                [programs / program, "-D", "data", *arguments],
                check=True,
                user=user,
                cwd=folder,
                stdout=subprocess.DEVNULL,
            )

        run("initdb", "-U", "lowerdeck", "-A", "trust", "--no-sync")
        run("pg_ctl", "-w", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k {folder}", "start")
        try:
            yield f"postgresql://lowerdeck@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")

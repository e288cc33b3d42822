"""Real servers for tests, on loopback: Lowerdeck, Redis, PostgreSQL and S3."""

import hashlib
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

import boto3
import httpx
import psutil
from botocore.config import Config
from prometheus_client.parser import text_string_to_metric_families

from workers.settings import Settings
from workers.store.database import open_database
from workers.store.keys import Keys
from workers.store.tables import Base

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


def lowerdeck(*arguments, program=LOWERDECK, timeout=400, **keywords):
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **keywords)


@contextmanager
def _database_in(data_dir):
    database = open_database(Settings(data_dir=data_dir))
    try:
        yield database
    finally:
        database.engine.dispose()


def create_key(data_dir, name):
    """Returns a new API key, without the second that starting `lowerdeck keys create` takes."""
    with _database_in(data_dir) as database:
        return Keys(database).create(name)


class Process:
    """A `lowerdeck` subcommand in the background. Keyword arguments are LOWERDECK_* settings."""

    def __init__(self, *arguments, program=LOWERDECK, cwd=None, environment=(), prefix=(), **settings):
        settings = {f"LOWERDECK_{name.upper()}": str(value) for name, value in settings.items()}
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = psutil.Popen(
            [*prefix, program, *map(str, arguments)],
            stdout=self._log,
            stderr=self._log,
            env=os.environ | dict(environment) | settings,
            cwd=cwd,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        family = self.family() if self.process.poll() is None else []
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            self.process.send_signal(signal.SIGINT)
            self.process.wait(30)
        for process in filter(is_alive, family):
            process.kill()
        if failure[0]:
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
                return next((x for x in self.family() if is_alive(x) and word in (x.name(), *x.cmdline())), None)

        return until(find)

    def job_processes(self):
        """Waits until the one running job has forked its engines, and returns its processes, the job's own first."""

        def find():
            with suppress(psutil.Error):  # The keeper may be that of a job which has just ended.
                tree = list(filter(is_alive, self.descendant("lowerdeck-keep").children(recursive=True)))
                return len(tree) > 1 and tree

        return until(find)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(30)


class Client:
    """An API client. It bypasses the cache by default, so that tests on one server don't depend on each other."""

    def __init__(self, url, key=None):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=500, headers={"Authorization": f"Bearer {key}"} if key else {})

    def post(self, model, target, wait=None, inputs=None, cache=False, headers=None, **options):
        with Path(model).open("rb") as file:
            files = {"model": file} | ({"inputs": Path(inputs).read_bytes()} if inputs else {})
            data = {"target": target, "options": json.dumps(options), "cache": cache}
            query = {"wait": wait} if wait else {}
            return self.http.post("/v1/jobs", params=query, data=data, files=files, headers=headers)

    def submit(self, model, target, **options):
        response = self.post(model, target, **options)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def job(self, job_id, wait=0):
        return self.get(f"/v1/jobs/{job_id}", wait=wait)

    def all_jobs(self):
        page = {"next": ""}
        while page["next"] is not None:
            yield from (page := self.get("/v1/jobs", limit=500, after=page["next"]))["jobs"]

    def convert(self, model, target, **options):
        response = self.post(model, target, wait=480, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def store(self, model, **query):
        with Path(model).open("rb") as file:
            return self.http.post("/v1/models", params=query, files={"model": file}).raise_for_status().json()

    def batch(self, models, targets=("tosa",), wait=0, **body):
        ids = [self.store(model, describe=False)["id"] if isinstance(model, Path) else model for model in models]
        request = {"models": ids, "targets": list(targets), "cache": False, **body}
        return self.http.post("/v1/batches", params={"wait": wait}, json=request)

    def answer_to_unfinished_upload(self, framing, body):
        form = "Content-Type: multipart/form-data; boundary=b"
        head = f"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\n{form}\r\n{framing}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.http.base_url.port), timeout=10) as connection:
            connection.sendall(head.encode() + body)
            answer = b""
            while not answer.endswith(b"}"):
                answer += connection.recv(4096) or b"}"
        return answer.decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [x for family in families for x in family.samples if x.name == name]
        return sum(x.value for x in samples if labels.items() <= x.labels.items())

    def assert_whole(self, job):
        """Asserts that the job succeeded, and that each file in its report downloads with the listed digest."""
        assert job["status"] == "succeeded", job["report"]
        assert self.get(f"/v1/jobs/{job['id']}/artifacts/report.json") == job["report"]
        for artifact in job["report"]["artifacts"]:
            data = self.http.get(f"/v1/jobs/{job['id']}/artifacts/{artifact['name']}").content
            assert hashlib.sha256(data).hexdigest() == artifact["sha256"]


class Server(Process, Client):
    def __init__(self, data_dir, *arguments, **keywords):
        Process.__init__(self, "serve", "--port", 0, "--data-dir", data_dir, *arguments, **keywords)
        until(lambda: "http://" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        Client.__init__(self, re.search(r"http://\S+", self.log).group())
        self.data_dir = data_dir

    def erase(self):
        """Deletes all jobs, uploads and keys of a server that has embedded storage and no worker."""
        with _database_in(self.data_dir) as database, database.transaction() as session:
            for table in reversed(Base.metadata.sorted_tables):
                session.execute(table.delete())
        for path in (*self.data_dir.glob("blobs/*/*"), *self.data_dir.glob("queue/messages/*")):
            path.unlink()

    def __exit__(self, *failure):
        self.http.close()
        super().__exit__(*failure)


def assert_problem(response, status, code):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json"), (
        response.text
    )
    body = response.json()
    assert (body["code"], body["status"]) == (code, status)
    assert body["title"] and body["detail"]
    return body


def _accepts_connections(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def redis_server(port=None, *flags):
    port = port or free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: _accepts_connections(port))
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            process.terminate()


_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_folders}
    server {{
        listen 127.0.0.1:{port};
        location {prefix}/ {{
            proxy_pass {url}/;
            proxy_redirect off;
            proxy_set_header Host $http_host;
            proxy_http_version 1.1;
        }}
        location / {{ return 404; }}
    }}
}}
"""


@contextmanager
def prefix_stripping_proxy(url, prefix, folder):
    """Runs nginx in front of a server, and yields the URL of the prefix. It rewrites nothing in the answers."""
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(_NGINX.format(temporary_folders=folders, port=port, prefix=prefix, url=url))
    with subprocess.Popen(["/usr/sbin/nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(lambda: _accepts_connections(port))
            yield f"http://127.0.0.1:{port}{prefix}"
        finally:
            process.terminate()


class Postgres:
    def __init__(self):
        self._programs, self._port = max(Path("/usr/lib/postgresql").glob("*/bin")), free_port()
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._folder = tempfile.mkdtemp()
        self.url = f"postgresql://lowerdeck@127.0.0.1:{self._port}/postgres"

    def __enter__(self):
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-U", "lowerdeck", "-A", "trust", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        with suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", "data", *arguments]
        subprocess.run(command, check=True, user=self._user, cwd=self._folder, stdout=subprocess.DEVNULL)

    def start(self):
        self._run("pg_ctl", "-w", "-l", "log", "-o", f"-p {self._port} -h 127.0.0.1 -k {self._folder}", "start")

    def stop(self):
        """Stops the server as abruptly as a crash would."""
        self._run("pg_ctl", "-m", "immediate", "stop")


class S3Server:
    """OpenStack Swift's S3 API, with one bucket. It checks each request's signature."""

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp())
        self.credentials = {"AWS_ACCESS_KEY_ID": "team:tester", "AWS_SECRET_ACCESS_KEY": "a-secret-of-the-service"}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            arguments = self._folder, str(listener.fileno()), *self.credentials.values()
            command = ["/usr/bin/python3", "-I", Path(__file__).with_name("swift_server.py"), *arguments]
            self.process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        self.settings = {"blob_url": "s3://models/some/prefix", "s3_endpoint_url": endpoint}
        keys = {name.lower(): value for name, value in self.credentials.items()}
        config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
        self.client = boto3.client("s3", endpoint_url=endpoint, config=config, **keys)
        try:
            self.client.create_bucket(Bucket="models")
            self.client.put_object(Bucket="models", Key="not-ours", Body=b"x")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder)

    def keys(self):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket="models")["Contents"]]

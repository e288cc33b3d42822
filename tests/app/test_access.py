import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.cli import main
from tests.support.servers import Client, Server, assert_problem, create_key, lowerdeck


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("guarded")


def keys(data, *arguments):
    return lowerdeck("keys", *arguments, "--data-dir", data)


@pytest.fixture(scope="module")
def guarded(data):
    environment = {"PGPASSWORD": "secret", "AWS_SECRET_ACCESS_KEY": "secret", "CI_TOKEN": "secret", "GPU_MODE": "1"}
    settings = {"targets": "tosa", "pass_environment": "GPU_*", "api_key": "secret"}
    with Server(data, "--require-keys", environment=environment, **settings) as server:
        assert_problem(server.http.get("/v1/jobs"), 401, "unauthorized")
        server.secrets = {name: create_key(data, name) for name in ("red", "blue")}
        yield server


def test_every_route_with_users_data_needs_a_key(guarded):
    open_paths = set()
    for path, operations in guarded.get("/openapi.json")["paths"].items():
        for method, operation in operations.items():
            response = guarded.http.request(
                method, re.sub("{.*?}", "tosa", path), headers={"Authorization": "Bearer x"}
            )
            assert (response.status_code == 401) == ("security" in operation)
            open_paths |= set() if response.status_code == 401 else {path}
    assert open_paths == {"/healthz", "/readyz", "/metrics", "/v1/targets", "/v1/targets/{target}/ops"}
    assert guarded.answer_to_unfinished_upload("Content-Length: 99999999", b"").startswith("HTTP/1.1 401")


def test_a_key_sees_only_its_own(guarded, example):
    red, blue = (Client(guarded.url, secret) for secret in guarded.secrets.values())
    job = red.convert(example, "tosa", cache=True, headers={"Idempotency-Key": "k"})
    batch, model = red.batch([example], wait=60).json(), job["model_sha256"]
    ids = {"jobs": job["id"], "batches": batch["id"], "models": model, "inputs": model}
    for path, operations in guarded.get("/openapi.json")["paths"].items():
        for method in operations if "{id}" in path else ():
            url = path.format(id=ids[path.split("/")[2]], name="report.json")
            body = {"verification": {}, "files": {}} if method == "post" else None
            assert blue.http.request(method, url, json=body, params={"old": job["id"]}).status_code == 404, url
    assert [blue.get(f"/v1/{kind}")[kind] for kind in ("jobs", "batches", "models")] == [[]] * 3
    assert blue.get("/v1/jobs", batch_id=batch["id"])["jobs"] == []
    assert_problem(blue.http.post("/v1/jobs", data={"target": "tosa", "model_id": model}), 404, "model_not_found")
    assert_problem(blue.batch([{"id": model, "name": "m"}]), 404, "model_not_found")

    own = blue.convert(example, "tosa", cache=True, headers={"Idempotency-Key": "k"})
    assert (own["cached"], own["id"] == job["id"]) == (False, False)
    assert blue.http.post("/v1/models?describe=false", files={"model": example.read_bytes()}).status_code == 201
    for url in (f"/v1/jobs/{own['id']}", f"/v1/models/{model}"):
        assert blue.http.delete(url).status_code == 204
    red.assert_whole(red.convert(example, "tosa", cache=True))
    assert red.get(f"/v1/models/{model}", wait=60)["status"] == "ready"


def test_keys_are_stored_hashed_revoked_and_rotated(guarded, data, example, tmp_path):
    secret = keys(data, "create", "green").stdout.strip()
    assert not [path for path in data.glob("jobs.sqlite*") if secret.encode() in path.read_bytes()]
    command = "convert", example, "--target", "tosa", "--out", tmp_path, "--server", guarded.url
    assert lowerdeck(*command, env=os.environ | {"LOWERDECK_API_KEY": secret}).returncode == 0
    assert keys(data, "revoke", "green").returncode == 0
    refused = lowerdeck(*command, env=os.environ | {"LOWERDECK_API_KEY": secret})
    assert (refused.returncode, "revoked" in refused.stderr, "LOWERDECK_API_KEY" in refused.stderr) == (4, True, True)
    assert re.search("^green\t.*revoked", keys(data, "list").stdout, re.MULTILINE)
    assert len(Client(guarded.url, keys(data, "rotate", "green").stdout.strip()).get("/v1/jobs")["jobs"]) == 1
    for wrong in (("create", "green"), ("revoke", "pink")):
        assert main(["keys", *wrong, "--data-dir", str(data)]) == 2
    assert secret not in guarded.log


def test_a_key_says_its_name(guarded):
    assert Client(guarded.url, guarded.secrets["red"]).get("/v1/key") == {"name": "red"}


def test_a_wait_and_an_event_stream_end_with_their_key(guarded, data, example):
    client = Client(guarded.url, create_key(data, "brief"))
    path = f"/v1/jobs/{client.submit(example, 'hexagon')}"  # No worker here takes it.
    with ThreadPoolExecutor() as pool, client.http.stream("GET", f"{path}/events", timeout=20) as stream:
        waiting = pool.submit(client.http.get, path, params={"wait": 60})
        assert keys(data, "revoke", "brief").returncode == 0
        assert_problem(waiting.result(20), 401, "unauthorized")
        assert stream.read().count(b"event: ") == 1


def test_a_jobs_process_gets_no_secret(guarded, slow_model):
    red = Client(guarded.url, guarded.secrets["red"])
    job_id = red.submit(slow_model, "tosa")
    job = guarded.job_processes()[0]  # All others inherit from it, and may end at any moment.
    assert "secret" not in job.environ().values() and job.environ()["GPU_MODE"] == "1"
    assert not [file for file in job.open_files() if "sqlite" in file.path]
    red.http.delete(f"/v1/jobs/{job_id}")


def on_all_addresses(data, *flags):
    """Starts a server in a network namespace of its own, so that nothing is exposed."""
    return Server(data, "--workers", 0, "--host", "0.0.0.0", *flags, prefix=["unshare", "-rn"])


def test_listening_beyond_loopback_without_keys_is_refused(tmp_path):
    with pytest.raises(AssertionError, match="--allow-no-keys"):
        on_all_addresses(tmp_path)


@pytest.mark.extended
def test_a_key_or_a_flag_allows_listening_beyond_loopback(tmp_path):
    with on_all_addresses(tmp_path, "--allow-no-keys") as server:
        assert "without API keys" in server.log
    create_key(tmp_path, "only")
    with on_all_addresses(tmp_path) as server:
        assert "without API keys" not in server.log
    keys(tmp_path, "revoke", "only")
    with Server(tmp_path, "--workers", 0) as server:
        assert_problem(server.http.get("/v1/jobs"), 401, "unauthorized")


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "rebound.example"}, "foreign_host"),
        ({"Host": "localhost.example:8000", "Origin": "http://localhost.example:8000"}, "foreign_host"),
        ({"Host": "["}, "foreign_host"),
        ({"Origin": "https://elsewhere.example"}, "foreign_origin"),
        ({"Origin": "http://127.0.0.1:1"}, "foreign_origin"),
        ({"Origin": "null"}, "foreign_origin"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, "foreign_origin"),
    ],
)
def test_without_keys_other_websites_are_refused(server, example, headers, code):
    assert_problem(server.post(example, "tosa", headers=headers), 403, code)
    assert_problem(server.http.get("/metrics", headers=headers), 403, code)


@pytest.mark.extended
def test_a_listed_host_and_a_service_with_keys_take_any_name(tmp_path):
    with Server(tmp_path, "--workers", 0, allowed_hosts="*.team.example") as api:
        for headers in (
            {"Host": "localhost:9000", "Origin": "http://localhost:9000"},
            {"Host": "[::1]:9000"},
            {"Host": "Models.Team.Example"},
            {"Origin": "https://models.team.example"},
            {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
        ):
            assert api.http.get("/v1/jobs", headers=headers).status_code == 200, headers
        ann = Client(api.url, create_key(tmp_path, "ann"))
        assert ann.http.get("/v1/jobs", headers={"Host": "any.example"}).status_code == 200

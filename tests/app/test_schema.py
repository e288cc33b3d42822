"""Schemathesis sends valid and invalid requests to every route, and holds the answers to the OpenAPI document."""

import subprocess

from tests.support.servers import LOWERDECK, Client, Postgres, Process, Server, lowerdeck

_CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_server_error_and_no_mismatch(tmp_path, example, refused_model):
    # On PostgreSQL, which refuses more kinds of text than SQLite.
    with Postgres() as database, Server(tmp_path, "--workers", 0, database_url=database.url) as server:
        key = lowerdeck("keys", "create", "fuzzer", env=server.process.environ(), cwd=tmp_path).stdout.strip()
        client = Client(server.url, key)
        with Process("worker", data_dir=tmp_path, database_url=database.url, targets="tosa"):
            batch = client.batch([example, refused_model], wait=60).json()
            model = client.store(example, wait=60)
        job = client.get("/v1/jobs", status="succeeded")["jobs"][0]

        # Real ids take it past the 404s. Deleting gets made-up ones, so that they stay.
        config = ['[parameters]\n"query.wait" = 0\n', '[[operations]]\ninclude-path = "/readyz"\nenabled = false\n']
        config += ['[[operations]]\ninclude-path-regex = "events$"\ninclude-method = "GET"\n']
        config[-1] += f'parameters = {{ id = "{job["id"]}" }}\n'
        for kind, known in (("jobs", job), ("batches", batch), ("models", model)):
            selector = f'include-path-regex = "^/v1/{kind}/.*(id.|cancel|retry|artifacts|name.|zip)$"'
            selector += '\nexclude-method = "DELETE"'
            config += [f'[[operations]]\n{selector}\nparameters = {{ id = "{known["id"]}" }}\n']
        (tmp_path / "schemathesis.toml").write_text("\n".join(config))
        command = [LOWERDECK.with_name("schemathesis"), "run", f"{server.url}/openapi.json", f"--checks={_CHECKS}"]
        command += [
            f"--header=Authorization: Bearer {key}",
            "--phases=coverage,fuzzing",
            "--max-examples=15",
            "--seed=1",
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr
        assert client.metric("lowerdeck_http_request_seconds_count") > 500
        assert client.metric("lowerdeck_http_request_seconds_count", route="get_batch", status="200") > 0
        assert "Traceback" not in server.log

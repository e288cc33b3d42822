"""Schemathesis sends valid and invalid requests to every route, and holds the answers to the OpenAPI document."""

import subprocess

import pytest

from tests.support.servers import LOWERDECK, Client, Postgres, Process, Server, lowerdeck

_CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.extended
def test_no_server_error_and_no_mismatch(tmp_path, example, refused_model):
    # The database is PostgreSQL, which refuses more kinds of text than SQLite.
    with Postgres() as database, Server(tmp_path, "--workers", 0, database_url=database.url) as server:
        key = lowerdeck("keys", "create", "fuzzer", env=server.process.environ(), cwd=tmp_path).stdout.strip()
        client = Client(server.url, key)
        with Process("worker", data_dir=tmp_path, database_url=database.url, targets="tosa"):
            ids = {
                "batches": client.batch([example], wait=60).json()["id"],
                "models": client.store(example, wait=60)["id"],
            }
            ids["jobs"], spare = (client.convert(model, "tosa")["id"] for model in (example, refused_model))

        # Real ids take it past the 404s. Deleting gets another, or it would take those from the lists.
        config = ['[parameters]\n"query.wait" = 0\n', '[[operations]]\ninclude-path = "/readyz"\nenabled = false\n']
        for path, operations in client.get("/openapi.json")["paths"].items():
            for method in operations if "{id}" in path else ():
                known = spare if method == "delete" else ids.get(path.split("/")[2], "none")
                name = "simplify" if "stages" in path else "report.json"
                given = f'"path.id" = "{known}"' + (f', "path.name" = "{name}"' if "{name}" in path else "")
                config += [f'[[operations]]\ninclude-name = "{method.upper()} {path}"\nparameters = {{ {given} }}\n']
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
        reached = "get_batch get_batch_bundle batch_events get_model get_job get_artifact get_bundle get_stage_diff"
        for route in reached.split():
            assert client.metric("lowerdeck_http_request_seconds_count", route=route, status="200"), route
        assert "Traceback" not in server.log

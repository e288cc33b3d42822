"""The ways to install, each used from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

from tests.support.marks import extended
from tests.support.photographs import RGBA, folder_by_colour
from tests.support.servers import Server, lowerdeck

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    """A git repository of the working tree as it is now."""
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    copy = tmp_path / "checkout"
    for name in filter(lambda name: (ROOT / name).is_file(), listed.splitlines()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("source", ["wheel", extended("git")])
def test_an_installed_copy_serves_and_converts(source, checkout, tmp_path, monkeypatch):
    package = f"git+file://{checkout}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "--wheel", "-o", tmp_path, checkout],
            check=True,
            capture_output=True,
        )
        (package,) = tmp_path.glob("*.whl")
    venv.create(prefix := tmp_path / "venv")
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "--python",
            prefix / "bin/python",
            "install",
            "-q",
            "--no-deps",
            package,
        ],
        check=True,
    )
    shutil.rmtree(checkout)
    # Borrows the locked dependencies. A path in a .pth file doesn't bring the checkout's editable install along.
    (next(prefix.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    (project := tmp_path / "project").mkdir()
    for name in ("app", "workers", "converters", "celeryconfig"):
        (project / f"{name}.py").write_text("raise SystemExit('imported the wrong module')")
    installed = {"program": prefix / "bin/lowerdeck", "cwd": project}
    monkeypatch.setenv("PYTHONPATH", ".")
    assert lowerdeck("example", **installed).returncode == 0
    with Server("data", **installed) as server:
        assert server.http.get("/v1/targets/tosa/ops").is_success
        for target in (one["name"] for one in server.http.get("/v1/targets").json()["targets"]):
            for where in ([], ["--server", server.url])[target != "tosa" :]:
                done = lowerdeck("convert", "example.onnx", "--target", target, "--out", "out", *where, **installed)
                assert (done.returncode, "verification passed" in done.stdout) == (0, True), done.stderr


def test_the_client_is_small_and_is_enough_for_ci(checkout, server, split_model, tmp_path, monkeypatch):
    venv.create(prefix := tmp_path / "venv")
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "-q"]
    subprocess.run(
        [*pip, "-c", ROOT / "requirements/runtime.txt", f"git+file://{checkout}#subdirectory=client"], check=True
    )
    shutil.rmtree(checkout)
    assert sum(path.lstat().st_size for path in prefix.rglob("*")) < 60e6

    shutil.copytree(split_model.parent, project := tmp_path / "project")
    (project / "app.py").write_text("raise SystemExit('imported the wrong module')")
    monkeypatch.setenv("PYTHONPATH", ".")
    folder_by_colour(project / "photos", 1)
    models = [{"path": "model.onnx", "inputs": "photos"}]
    (project / "m.yaml").write_text(json.dumps({"models": models, "targets": "tosa", "options": {"preprocess": RGBA}}))
    client, remote = {"program": prefix / "bin/lowerdeck", "cwd": project}, ("--server", server.url)
    for command in (
        ("convert", "model.onnx", "--target", "tosa", "--out", "one", *remote),
        ("batch", "m.yaml", "--out", "all", *remote),
        ("compare", "one", "all/model.onnx/tosa/default"),
    ):
        done = lowerdeck(*command, **client)
        assert done.returncode == 0, done.stderr
    assert "uint8" in done.stdout
    local = lowerdeck("batch", "m.yaml", "--out", "all", **client)
    assert (local.returncode, "only its client is installed" in local.stderr) == (2, True)


def test_the_locks_pin_every_package_without_urls():
    runtime, dev = (set((ROOT / f"requirements/{name}.txt").read_text().splitlines()) for name in ("runtime", "dev"))
    assert runtime < dev
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in dev)


def test_the_compose_file_is_valid_and_has_no_default_password(tmp_path):
    (tmp_path / "empty").touch()

    def config(**environment):
        others = {name: value for name, value in os.environ.items() if name != "POSTGRES_PASSWORD"}
        command = ["docker-compose", "--env-file", tmp_path / "empty", "config"]
        return subprocess.run(command, cwd=ROOT, env=others | environment, capture_output=True, text=True)

    assert "POSTGRES_PASSWORD" in config().stderr
    done = config(POSTGRES_PASSWORD="chosen")
    assert done.returncode == 0, done.stderr
    services = yaml.safe_load(done.stdout)["services"]
    assert set(services) == {"api", "worker", "redis", "postgres"}
    for name in ("api", "worker"):
        assert lowerdeck(*services[name]["command"], "--help").returncode == 0
        assert "chosen" in services[name]["environment"]["LOWERDECK_DATABASE_URL"]


def test_the_image_installs_with_make_and_is_not_root():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    assert any(line.startswith("RUN") and "make install" in line for line in lines)
    assert [line for line in lines if line.startswith("USER")] == ["USER lowerdeck"]
    assert any(line.startswith("HEALTHCHECK") for line in lines)
    copied = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    assert all((ROOT / name).exists() for name in copied)

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from junitparser import Failure, JUnitXml

from app.batch_folders import folders_for
from app.cli import main
from app.client.manifest import listed_models, read_manifest
from tests.support.models import floats
from tests.support.servers import Process, lowerdeck, until

MANIFEST = """
name: nightly
models:
  - models/**/*.onnx
  - {path: "models/a [1].onnx", inputs: in.npz}
targets: tosa
options: {tolerance: 1e-3}
option_sets:
  checked:
  quick: {verify: false}
"""


@pytest.fixture
def project(tmp_path, example, refused_model, split_model):
    shutil.copytree(split_model.parent, tmp_path / "models/split")
    shutil.copy(example, tmp_path / "models/a [1].onnx")
    shutil.copy(refused_model, tmp_path / "models/bad.onnx")
    np.savez(tmp_path / "in.npz", image=floats(1, 3, 16, 16))
    (tmp_path / "batch.yaml").write_text(MANIFEST)
    return tmp_path


def test_a_manifest_is_run_resumed_and_summed_up(project, api):
    out = project / "out"
    uploads_before = api.metric("lowerdeck_http_request_seconds_count", route="create_model")
    command = "batch", project / "batch.yaml", "--out", out, "--server", api.url
    with Process(*command) as first:
        until(lambda: "Converting: 0 of 6" in first.log)
        assert first.press_ctrl_c() == 130
    with Process("worker", data_dir=api.data_dir, targets="tosa"):
        done = lowerdeck(*command)
        assert (done.returncode, "Converting: 6 of 6" in done.stderr) == (1, True), done.stderr
        assert (len(api.get("/v1/batches")["batches"]), api.metric("lowerdeck_jobs_ended_total")) == (1, 6)
        assert api.metric("lowerdeck_http_request_seconds_count", route="create_model") == uploads_before + 3

        (edited := out / "models_split_model.onnx/tosa/quick/model.tosa").write_bytes(b"edited")
        done = lowerdeck(*command)
        assert (done.returncode, str(edited) in done.stderr, edited.read_bytes()) == (2, True, b"edited")
        assert len(api.get("/v1/batches")["batches"]) == 1
        edited.unlink()
        assert lowerdeck(*command).returncode == 1
        assert api.metric("lowerdeck_cache_hits_total") == 6
    assert (out / "models_split_model.onnx/tosa/quick/model.tosa").read_bytes()[4:8] == b"TOSA"
    check = json.loads((out / "models_a_1_.onnx/tosa/checked/report.json").read_text())["verification"]
    assert (check["status"], check["inputs"], check["tolerance"]["relative"]) == ("passed", "given", 1e-3)

    (suite,) = JUnitXml.fromfile(str(out / "junit.xml"))
    assert (suite.name, suite.tests, suite.failures, suite.errors) == ("nightly", 6, 2, 0)
    failed = {(case.classname, case.name): case.result[0] for case in suite if case.result}
    assert set(failed) == {("models/bad.onnx", "tosa [checked]"), ("models/bad.onnx", "tosa [quick]")}
    assert all(isinstance(x, Failure) and '"<find>|&"' in x.message for x in failed.values())
    summary = (out / "summary.md").read_text()
    assert all(f"2 {word}" in summary for word in ("verified", "unverified", "refused"))
    assert r"\<find\>\|\&" in summary


@pytest.mark.parametrize(
    "text",
    [
        b'\xef\xbb\xbf{\r\n\t"models": ["models\\\\bad.onnx"],\r\n\t"targets": ["tosa"]\r\n}',
        "models: ./models/b*.onnx\ntargets: [tosa]\noptions:\n".encode("utf-16"),
    ],
)
def test_manifests_as_windows_saves_them(project, text):
    (project / "m").write_bytes(text)
    listed = listed_models(read_manifest(project / "m"), project, project / "out")
    assert [model.name for model in listed] == ["models/bad.onnx"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must be a mapping"),
        ("models: [a\n", "line 1"),
        ("models: a\nmodels: b", "duplicate key"),
        ("models: in.npz\ntarget: tosa", 'Did you mean "targets"'),
        ("models: '*.tflite'\ntargets: tosa", "matches no file"),
        ("models: [{path: in.npz, inputs: no.npz}]\ntargets: tosa", "no.npz"),
        ("models: in.npz\ntargets: tossa", 'Did you mean "tosa"'),
        ("models: in.npz\ntargets: tosa\noptions: {verfy: false}", 'Did you mean "verify"'),
        ("models: in.npz\ntargets: tosa\noptions: {dims: 2020-01-01}", "options"),
    ],
)
def test_a_wrong_manifest_is_named_before_anything_is_sent(project, capsys, server, text, words):

    (project / "m").write_text(text)
    assert main(["batch", str(project / "m"), "--out", str(project / "out"), "--server", server.url]) == 2
    assert words in capsys.readouterr().err
    assert not (project / "out").exists()


def batch_of(project, server, manifest):
    (project / "m.json").write_text(json.dumps({"targets": "tosa", "options": {"verify": False}, **manifest}))
    done = lowerdeck("batch", project / "m.json", "--out", project / "out", "--server", server.url)
    assert done.returncode == 0, done.stderr
    return sorted(path.parts[-4] for path in project.glob("out/*/tosa/*/model.tosa"))


def test_names_in_any_script_keep_folders_of_their_own(tmp_path, example, server):
    names = ["检测.onnx", "识别.onnx", "🙂.onnx", os.fsdecode(b"caf\xe9.onnx")]
    for name in names:
        shutil.copy(example, tmp_path / name)
    folders = batch_of(tmp_path, server, {"name": "🙂", "models": ["🙂.onnx", "*.onnx"]})  # JSON escapes the emoji.
    assert (len(folders), {"检测.onnx", "识别.onnx"} <= set(folders)) == (4, True)


def test_a_file_that_is_named_twice_makes_one_job(project, server):
    spellings = ["models/a [1].onnx", "./models/../models/a [1].onnx", str(project / "models/a [1].onnx")]
    assert batch_of(project, server, {"models": spellings}) == ["models_a_1_.onnx"]


@given(st.lists(st.text("aA/.检测🙂🙃", max_size=3), unique=True, max_size=6), st.randoms())
def test_folders_are_distinct_and_do_not_depend_on_the_order(names, random):
    folders = dict(zip(names, folders_for(names), strict=True))
    assert len({folder.casefold() for folder in folders.values()}) == len(names)
    assert not [folder for folder in folders.values() if "/" in folder or folder.startswith(".")]
    random.shuffle(names)
    assert folders_for(names) == [folders[name] for name in names]

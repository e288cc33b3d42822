"""`lowerdeck convert` and `batch` on the folder of an export."""

import json
import shutil

import numpy as np
import pytest

from app.client.packing import member_option, model_files
from tests.support.checks import assert_same
from tests.support.decoders import decoder
from tests.support.marks import extended
from tests.support.models import floats, two_parts
from tests.support.servers import lowerdeck

PARTS = "encoder_model", "decoder_model", "decoder_with_past_model"
LLM = [{"llm": True}]


@pytest.fixture
def repository(tmp_path):
    """It is laid out as on the hub. The float16 variant is the only one with two layers."""
    (folder := tmp_path / "repository").mkdir()
    decoder(folder / "onnx", layers=2).rename(folder / "onnx/model_fp16.onnx")
    decoder(folder / "onnx", layers=1, external=True)
    (folder / "config.json").write_text("{}")
    return folder


def test_only_the_files_of_one_variant_are_uploaded(tmp_path):
    plain, halves = ({f"{part}{suffix}.onnx" for part in PARTS} for suffix in ("", "_fp16"))
    for name in (*plain, *halves, "tokenizer.json", "README.md"):
        (tmp_path / name).touch()
    named = tmp_path / "encoder_model_fp16.onnx"
    assert set(model_files(tmp_path, None, LLM)) == {*plain, "tokenizer.json"}
    assert set(model_files(named, None, LLM)) == {*halves, "tokenizer.json"}
    assert set(model_files(tmp_path, None, [{"llm": True, "archive_member": named.name}])) == {
        *halves,
        "tokenizer.json",
    }
    assert (member_option(named, LLM), member_option(named, [{}])) == ({"archive_member": named.name}, {})
    assert set(model_files(named, None, [{}])) == {named.name}


def test_a_repositorys_weights_and_configuration_go_beside_its_model(repository):
    assert set(model_files(repository, None, LLM)) == {"onnx/model.onnx", "onnx/model.onnx.data", "onnx/config.json"}


@pytest.mark.parametrize("is_remote", [extended(False), True])
def test_a_folder_is_converted_or_refused_alike_here_and_on_a_server(is_remote, repository, server, tmp_path):
    command = "convert", repository, "--target", "stablehlo", *(["--server", server.url] if is_remote else [])
    refused = lowerdeck(*command, "--out", tmp_path / "refused")
    assert (refused.returncode, "onnx/model.onnx, onnx/model_fp16.onnx" in refused.stderr) == (1, True), refused.stderr
    done = lowerdeck(*command, "--out", tmp_path / "out", "--option", "llm=true", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["language"]["cache_elements_per_token"] == 2 * 2 * 16
    assert is_remote or lowerdeck("verify", repository, tmp_path / "out").returncode == 0


@pytest.mark.extended
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_manifest_lists_folders(is_remote, repository, server, tmp_path):
    shutil.copytree(repository, tmp_path / "more/halves")
    models = ["repository", {"path": "more/*/", "options": {"archive_member": "model_fp16.onnx"}}]
    manifest = {"models": models, "targets": "stablehlo", "option_sets": {"chat": {"llm": True}}}
    (tmp_path / "batch.json").write_text(json.dumps(manifest))
    flags = ["--server", server.url] if is_remote else []
    done = lowerdeck("batch", tmp_path / "batch.json", "--out", tmp_path / "out", *flags)
    assert done.returncode == 0, done.stderr
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("out/*/stablehlo/chat/report.json"))]
    assert [report["language"]["cache_elements_per_token"] for report in reports] == [128, 64]


@pytest.mark.extended
@pytest.mark.parametrize("is_remote", [False, True])
def test_the_parts_of_a_model_become_entry_points(is_remote, server, tmp_path):
    shared, out, x = two_parts(tmp_path / "export"), tmp_path / "out", floats(3, 192)
    np.savez(samples := tmp_path / "samples.npz", x=x)
    command = "convert", tmp_path / "export", "--target", "stablehlo", "--dim", "n=3", "--inputs", samples
    done = lowerdeck(*command, "--out", out, *(["--server", server.url] if is_remote else []))
    assert done.returncode == 0, done.stderr
    running = "run", out, "--inputs", samples, "--outputs", tmp_path / "results.npz"
    assert "decoder, encoder" in lowerdeck(*running).stderr
    assert lowerdeck(*running, "--entry", "encoder").returncode == 0
    assert_same(dict(np.load(tmp_path / "results.npz")), {"code": x @ shared})
    assert lowerdeck("verify", tmp_path / "export", out).returncode == 0

"""`lowerdeck convert` on Hugging Face models, with a transformers that is apart from the project's environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import converters
from app.cli import main
from app.pytorch import hugging_face
from app.pytorch.sources import is_hugging_face
from tests.support.models import floats
from tests.support.servers import lowerdeck

PYTHON = Path(sys.prefix, "pytorch/bin/python")
DECODERS = ["llama", "mistral", "gemma3", "gpt2", "phi3", "lfm2", "mixtral", "gpt_oss", "bloom", "llava", "llama.gguf"]
GENERATIVE, OTHERS = [*DECODERS, "mamba", "qwen3_5", "t5", "bart", "whisper"], ["bert", "vit"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("transformers"), Path(__file__).parents[1] / "support/tiny_transformers.py"
    subprocess.run([PYTHON, script, folder, *GENERATIVE, *OTHERS], check=True)
    return folder


@pytest.fixture(autouse=True)
def exports(monkeypatch, tmp_path_factory):
    """The tests share their exports, and leave the user's own alone."""
    monkeypatch.setenv("LOWERDECK_TORCH_PYTHON", str(PYTHON))
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    (folder / "config.json").write_text("{}")
    save_file({"w": floats(2)}, folder / "model.safetensors")
    return folder


def convert(model, out, *flags, target="stablehlo"):
    done = lowerdeck("convert", model, "--target", target, "--out", out, *flags)
    assert "Traceback" not in done.stderr
    return done


def assert_generates_as_transformers(bundle, expected):
    with converters.context(bundle) as context:
        if "source" in expected:
            context.encode(expected["source"])
        pieces = [expected["prompt"], *expected["new"][:-1, None]]
        logits = np.array([context.prefill(piece).reshape(-1) for piece in pieces])
    np.testing.assert_allclose(logits, expected["logits"], atol=2e-4 * np.abs(expected["logits"]).max())


@pytest.mark.extended
@pytest.mark.parametrize("target", ["stablehlo", "adreno", "hexagon"])
@pytest.mark.parametrize("name", GENERATIVE)
def test_a_generative_model_gives_the_logits_of_transformers(name, target, models, tmp_path):
    done = convert(models / name, tmp_path, target=target)
    assert (done.returncode, "verification passed" in done.stdout) == (0, True), done.stderr
    assert (tmp_path / "tokenizer.json").is_file()
    assert_generates_as_transformers(tmp_path, np.load(models / f"{name}.npz"))


@pytest.mark.extended
@pytest.mark.parametrize("name", OTHERS)
def test_a_classifier_needs_no_sizes(name, models, tmp_path):
    done = convert(models / name, tmp_path, target="tosa")
    assert done.returncode == 0, done.stderr
    inputs = dict(np.load(models / f"{name}.npz"))
    expected = inputs.pop("logits")
    np.testing.assert_allclose(converters.run(tmp_path, inputs)["logits"], expected, atol=1e-4)


@pytest.mark.extended
def test_a_name_on_the_hub_is_enough(tmp_path):
    done = convert("distilbert/distilbert-base-uncased-finetuned-sst-2-english", tmp_path, "--dim", "sequence=8")
    assert (done.returncode, "verification passed" in done.stdout) == (0, True), done.stderr
    liked, disliked = ([[101, 2023, 3185, 2003, 2200, word, 1012, 102]] for word in (2204, 2919))  # "good", "bad"
    for ids, label in ((liked, 1), (disliked, 0)):
        inputs = {"input_ids": np.array(ids), "attention_mask": np.ones((1, 8), np.int64)}
        assert converters.run(tmp_path, inputs)["logits"].argmax() == label


@pytest.mark.extended
def test_an_export_is_uploaded_and_kept_for_verify_until_the_model_changes(models, server, tmp_path):
    model, out = shutil.copytree(models / "t5", tmp_path / "t5"), tmp_path / "out"
    done = convert(model, out, "--server", server.url, "--option", "context_length=64")
    assert (done.returncode, "Exporting" in done.stderr) == (0, True), done.stderr
    assert_generates_as_transformers(out, np.load(models / "t5.npz"))
    again = lowerdeck("verify", model, out)
    assert (again.returncode, "Exporting" in again.stderr) == (0, False), again.stderr
    weights = load_file(model / "model.safetensors")
    save_file({name: 1.1 * x for name, x in weights.items()}, model / "model.safetensors")
    assert lowerdeck("verify", model, out).returncode == 3


@pytest.mark.extended
def test_the_user_may_say_that_it_is_no_language_model(models, tmp_path):
    sizes = "--dim", "batch=1", "--dim", "sequence=2", "--dim", "past_sequence=3"
    assert convert(models / "llama", tmp_path, "--option", "llm=false", *sizes, target="tosa").returncode == 0


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "file", "right", "wrong", "position"),
    [
        ("phi3", "rope.py", "length > self._threshold", "length < 0", "32 of 128"),
        ("mistral", "export.py", "make_traceable(model)", "model.config.sliding_window = None", "31 of 128"),
    ],
)
def test_an_export_that_is_wrong_only_when_long_is_a_mismatch(
    name, file, right, wrong, position, models, tmp_path, monkeypatch, capsys
):
    exporter = shutil.copytree(hugging_face._EXPORTER, tmp_path / hugging_face._EXPORTER.name)
    (exporter / file).write_text((exporter / file).read_text().replace(right, wrong))
    monkeypatch.setattr(hugging_face, "_EXPORTER", exporter)
    for _ in range(2):  # It is not kept.
        assert main(["convert", str(models / name), "--target", "stablehlo", "--out", str(tmp_path / "out")]) == 3
        said = capsys.readouterr().err
        assert "export_mismatch" in said and f"at position {position}" in said, said


@pytest.mark.extended
def test_missing_weights_are_not_made_up(models, tmp_path):
    model = shutil.copytree(models / "llama", tmp_path / "llama")
    weights = load_file(model / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, model / "model.safetensors")
    done = convert(model, tmp_path / "out")
    assert (done.returncode, "such as model.norm.weight" in done.stderr) == (1, True), done.stderr


@pytest.mark.extended
def test_a_models_own_code_is_never_run(checkpoint, tmp_path):
    (checkpoint / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (checkpoint / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    done = lowerdeck("convert", ".", "--target", "stablehlo", "--out", tmp_path / "out", cwd=checkpoint, input="y\n")
    assert (done.returncode, "custom code" in done.stderr, (tmp_path / "ran").exists()) == (1, True, False), done.stderr


def test_without_transformers_it_says_what_to_install(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("LOWERDECK_TORCH_PYTHON", sys.executable)
    done = convert(checkpoint, tmp_path / "out", "--option", "context_length=64")
    assert (done.returncode, "pip install torch transformers onnx" in done.stderr) == (1, True), done.stderr


def test_a_mistyped_path_is_no_name_on_the_hub(checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    names = ["checkpoint", "openai/whisper-tiny", "Qwen/Qwen2.5-0.5B", "owner/name/model-q8_0.gguf"]
    paths = ["chekpoint", "checkpoint/other", "models/a.onnx", "models/a.gguf", "a/b/c", "/a/b", "../a"]
    assert [name for name in (*names, *paths) if is_hugging_face(Path(name))] == names
    (checkpoint / "model.onnx").touch()
    assert not is_hugging_face(checkpoint)


def test_the_service_names_the_command(checkpoint, server, tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF\3" + bytes(99))
    archive = shutil.make_archive(tmp_path / "checkpoint", "zip", checkpoint)
    for upload in (archive, tmp_path / "a.gguf", checkpoint / "model.safetensors"):
        (found,) = server.convert(upload, "tosa")["report"]["diagnostics"]
        assert (found["code"], "`lowerdeck convert" in found["hint"]) == ("unsupported_format", True)

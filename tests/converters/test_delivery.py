"""Tests what a conversion may do to the folder that it writes into."""

import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import converters
from app.example import example_model
from converters.delivery.bundle_folder import BundleFolder
from converters.delivery.output_folder import reading
from converters.manifest import Artifact
from converters.report import Report
from tests.support.checks import codes
from tests.support.decoders import decoder
from tests.support.models import floats
from tests.support.servers import free_port, lowerdeck


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def bundle_of(files, status="succeeded"):
    def build(staging):
        for name, text in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)
        return Report(target="tosa", status=status, artifacts=[Artifact.of(staging, name) for name in files])

    return build


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("CMakeLists.txt", "adreno", {}),
        ("model.c", "hexagon", {}),
        ("libmine_skel.so", "hexagon", {"prefix": "mine"}),
        ("model_ctx_qnn.bin", "hexagon", {"backend": "qnn"}),
        ("model.quantized.onnx", "tosa", {"quantize": "w4"}),
        ("report.json", "tosa", {}),
        ("manifest.json", "tosa", {}),
        ("ir/01-import.txt", "tosa", {}),
    ],
)
def test_a_users_file_is_named_before_any_work(example, tmp_path, name, target, options):
    (tmp_path / "ir").mkdir()
    (tmp_path / name).write_text('{"target": "mine"}')
    before, report = contents(tmp_path), converters.convert(example, target, tmp_path, **options)
    assert (codes(report), report.stages, contents(tmp_path)) == (["file_conflict"], [], before)
    assert str(tmp_path / name) in report.errors[0].message


def test_the_sources_external_weights_stay(tmp_path):
    model = tmp_path / "m.onnx"
    onnx.save(example_model(), model, save_as_external_data=True, location="weights.bin", size_threshold=0)
    before = contents(tmp_path)
    assert (codes(converters.convert(model, "adreno", tmp_path)), contents(tmp_path)) == (["file_conflict"], before)


@pytest.mark.parametrize("name", ["model.tosa", "report.json"])
@pytest.mark.parametrize("next_target", ["tosa", "stablehlo"])
def test_an_edited_file_is_neither_replaced_nor_deleted(example, tmp_path, name, next_target):
    converters.convert(example, "tosa", tmp_path, verify=False)
    with (tmp_path / name).open("ab") as file:
        file.write(b"\n")
    before, report = contents(tmp_path), converters.convert(example, next_target, tmp_path, verify=False)
    assert (codes(report), contents(tmp_path)) == (["file_conflict"], before)


def test_a_link_is_not_written_through(example, tmp_path):
    (out := tmp_path / "out").mkdir(), (elsewhere := tmp_path / "elsewhere").mkdir()
    (out / "ir").symlink_to(elsewhere)
    assert codes(converters.convert(example, "tosa", out, verify=False)) == ["file_conflict"]
    assert not any(elsewhere.iterdir())


def test_a_file_that_appears_during_the_conversion_stays(tmp_path):
    def build(staging):
        (tmp_path / "model.c").write_text("mine")
        return bundle_of({"model.c": "generated"})(staging)

    with pytest.raises(converters.diagnostics.ConversionError, match="did not write it"):
        BundleFolder(tmp_path).deliver(build)
    assert contents(tmp_path) == {"model.c": b"mine"}


@pytest.mark.parametrize("has_ledger", [True, False], ids=["converted", "unzipped"])
def test_only_a_good_bundle_replaces_a_good_bundle(example, refused_model, tmp_path, has_ledger):
    (tmp_path / "notes.txt").write_text("mine")
    converters.convert(example, "tosa", tmp_path, verify=False)
    if not has_ledger:
        (tmp_path / ".lowerdeck-bundle.json").unlink()
    good = visible(tmp_path)
    for model, target, options in [
        (example, "tossa", {}),
        (refused_model, "tosa", {}),
        (example, "tosa", {"tolerance": 0}),
    ]:
        report = converters.convert(model, target, tmp_path, **options)
        assert (report.status, Report.load(tmp_path / "failed")) == ("failed", report)
        assert {name: x for name, x in visible(tmp_path).items() if not name.startswith("failed/")} == good
    report = converters.convert(example, "stablehlo", tmp_path, verify=False)
    assert set(visible(tmp_path)) == {"notes.txt", "report.json", *(artifact.name for artifact in report.artifacts)}
    assert not (tmp_path / "failed").exists()


def test_an_earlier_artifact_can_be_the_source(example, tmp_path):
    converters.convert(example, "tosa", tmp_path, verify=False)
    source = (tmp_path / "model.tosa").read_bytes()
    assert converters.convert(tmp_path / "model.tosa", "stablehlo", tmp_path).status == "succeeded"
    assert codes(converters.convert(tmp_path / "model.tosa", "tosa", tmp_path)) == ["file_conflict"]
    assert (tmp_path / "model.tosa").read_bytes() == source


OLD = {"model.c": "old code", "weights.bin": "old weights", "same": "x", "ir/01-a.txt": "old"}
NEW = {"model.c": "new code", "weights.bin": "new weights", "same": "x", "ir/01-b.txt": "new"}


def killed_at_rename(folder, number):
    renames, replace = iter(range(number)), os.replace

    def replace_or_die(*paths):
        if next(renames, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)

    os.replace = replace_or_die
    BundleFolder(folder).deliver(bundle_of(NEW))


def files_in(folder):
    return {name: data.decode() for name, data in visible(folder).items() if name != "report.json"}


def test_a_kill_at_any_moment_leaves_one_whole_bundle(tmp_path):
    for number in range(100):
        BundleFolder(folder := tmp_path / str(number)).deliver(bundle_of(OLD))
        (process := multiprocessing.get_context("fork").Process(target=killed_at_rename, args=(folder, number))).start()
        process.join()
        if (folder / "report.json").exists():
            assert BundleFolder(folder).holds(Report.load(folder))
        with reading(folder):
            assert files_in(folder) in (OLD, NEW)
            assert BundleFolder(folder).holds(Report.load(folder))
        BundleFolder(folder).deliver(bundle_of(OLD))
        assert (files_in(folder), set(contents(folder)) - set(visible(folder))) == (OLD, {".lowerdeck-bundle.json"})
        if process.exitcode == 0:
            break
    assert 2 * len(NEW) < number < 99


def test_runs_at_the_same_time_never_mix_their_files(tmp_path):
    def write_then_read(number):
        BundleFolder(tmp_path).deliver(bundle_of(dict.fromkeys("abcdef", str(number))))
        with reading(tmp_path):
            return len({(tmp_path / name).read_text() for name in "abcdef"})

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(write_then_read, range(100))) == {1}


def test_a_server_never_costs_the_source_its_tokenizer_or_the_last_bundle(server, example, tmp_path):
    model = decoder(tmp_path, layers=1)
    (config := tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    command = "convert", model, "--target", "stablehlo", "--out", tmp_path, "--option", "llm=true", "--no-verify"
    assert lowerdeck(*command, "--server", server.url).returncode == 0
    good = visible(tmp_path)
    assert lowerdeck(*command, "--server", f"http://127.0.0.1:{free_port()}").returncode == 4
    assert good.items() < visible(tmp_path).items()
    assert lowerdeck("convert", example, "--target", "tosa", "--out", tmp_path, "--server", server.url).returncode == 0
    assert config.read_text() == '{"eos_token_id": 2}'


def test_another_projects_config_is_not_replaced_by_the_tokenizers(tmp_path):
    model = decoder(tmp_path / "source", layers=1)
    (model.parent / "config.json").write_text("{}")
    (tmp_path / "config.json").write_text("mine")
    report = converters.convert(model, "stablehlo", tmp_path, llm=True)
    assert (codes(report), report.stages, (tmp_path / "config.json").read_text()) == (["file_conflict"], [], "mine")


def test_a_batch_replaces_only_its_own_summary(server, example, tmp_path):
    (tmp_path / "batch.yaml").write_text("models: '**/example.onnx'\ntargets: tosa\noptions: {verify: false}")
    command = "batch", "batch.yaml", "--out", ".", "--server", server.url
    shutil.copy(example, tmp_path)  # The results folder would need the model file's path.
    assert "example.onnx is in the way" in lowerdeck(*command, cwd=tmp_path).stderr
    (tmp_path / "models").mkdir()
    (tmp_path / "example.onnx").rename(tmp_path / "models/example.onnx")
    (summary := tmp_path / "summary.md").write_text("mine")
    done = lowerdeck(*command, cwd=tmp_path)
    assert (done.returncode, "summary.md" in done.stderr, summary.read_text()) == (2, True, "mine")
    summary.unlink()
    assert [lowerdeck(*command, cwd=tmp_path).returncode for _ in range(2)] == [0, 0]


def test_run_replaces_only_its_own_outputs(example, tmp_path):
    converters.convert(example, "tosa", out := tmp_path / "out", verify=False)
    np.savez(inputs := tmp_path / "in.npz", image=floats(1, 3, 16, 16))
    (tmp_path / "empty").touch()
    names = ["y.npz", "y.npz", "empty", "in.npz", "out/model.tosa"]
    statuses = [lowerdeck("run", out, "--inputs", inputs, "--outputs", tmp_path / x).returncode for x in names]
    assert statuses == [0, 0, 0, 2, 2]


def test_each_target_announces_the_files_that_it_writes(example, target, tmp_path):
    report = converters.convert(example, target, tmp_path)
    written = {x.name for x in report.artifacts if Path(x.name).parent.name != "ir"} - {"manifest.json", "nodes.json"}
    assert written == set(converters.targets.find_target(target).artifacts)

"""Batches without a server, their summaries, and `lowerdeck compare`."""

import io
import json
import shutil
import zipfile
from xml.etree import ElementTree

import pytest
from PIL import Image

import converters
from app.cli import main
from converters.report import Report
from tests.support.photographs import RGBA, colour_classifier, folder_by_colour
from tests.support.servers import lowerdeck

SVG = "{http://www.w3.org/2000/svg}"
MANIFEST = {
    "models": [{"path": "<b>.onnx", "inputs": "photos"}],
    "targets": ["tosa", "stablehlo"],
    "options": {"preprocess": RGBA},
    "option_sets": {"float": {}, "int8": {"quantize": "int8", "tosa": {"accelerator": "ethos-u55-128"}}},
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder_by_colour(tmp_path / "photos")
    colour_classifier(tmp_path / "<b>.onnx")
    (tmp_path / "models.yaml").write_text(json.dumps(MANIFEST))
    return tmp_path


@pytest.mark.extended
def test_a_local_batch_ranks_its_variants_and_is_the_base_of_a_gate(project, refused_model):
    done = lowerdeck("batch", "models.yaml", "--out", "results")
    assert (done.returncode, "4 jobs: 4 verified" in done.stdout) == (0, True), done.stderr
    variants = json.loads((project / "results/summary.json").read_text())
    assert [one["cost_unit"] for one in variants] == ["cycles", *["multiply-adds"] * 3]
    assert {one["top1"] for one in variants} == {1}
    assert variants[0]["bytes"] == (project / "results" / variants[0]["folder"] / "model_vela.tflite").stat().st_size
    summary = (project / "results/summary.md").read_text()
    assert "<b>" not in summary and "top-1 100.0% (source 100.0%)" in summary
    panels = ElementTree.parse(project / "results/summary.svg").findall(f"{SVG}g")
    assert [(one[0].text, len(one.findall(f"{SVG}circle"))) for one in panels] == [
        ("Top-1 against cycles", 1),
        ("Top-1 against multiply-adds", 3),
    ]

    shutil.copytree("results", "baseline")
    assert lowerdeck("batch", "models.yaml", "--out", "results").returncode == 0
    assert (project / "results/summary.md").read_text().count("| cached |") == 4
    gate = "compare", "baseline", "results", "--max-cost-increase", "5"
    same = lowerdeck(*gate)
    assert (same.returncode, same.stdout) == (0, "0 of 4 jobs changed, 0 past a threshold.\n")

    colour_classifier(project / "<b>.onnx", further_layers=1)
    assert lowerdeck("batch", "models.yaml", "--out", "results").returncode == 0
    dearer = lowerdeck(*gate, "--markdown")
    assert (dearer.returncode, 'Conv "added0"\\: +589,824 (new)' in dearer.stdout) == (3, True), dearer.stdout
    assert lowerdeck(*gate[:-1], "1000").returncode == 0

    shutil.copy(refused_model, project / "<b>.onnx")  # The good bundles stay in place, and must not pass the gate.
    assert lowerdeck("batch", "models.yaml", "--out", "results").returncode == 1
    refused = lowerdeck(*gate[:-1], "1000")
    assert lowerdeck("compare", "results", "baseline", "--max-size-increase", "1000").returncode == 3
    assert (refused.returncode, refused.stdout.count("verified -> refused")) == (3, 4)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    model, photos = colour_classifier(folder / "m.onnx"), folder_by_colour(folder / "photos")
    converters.convert(model, "stablehlo", folder / "out", inputs=photos, preprocess=RGBA, quantize="int8")
    return folder / "out"


def less_accurate(report):
    report.accuracy.artifact.top1 -= 0.02
    report.quantization.layers[0].snr_db -= 9


def larger(report):
    next(one for one in report.artifacts if one.name.endswith(".mlirbc")).bytes *= 2


@pytest.mark.parametrize(
    ("change", "flags", "status", "said"),
    [
        (less_accurate, [], 0, "top-1: 100.0% -> 98.0% (-2.0 points)"),
        (less_accurate, ["--max-accuracy-drop", "2"], 0, "dB alone, and was"),
        (less_accurate, ["--max-accuracy-drop", "1.9"], 3, "fell by 2.0 points"),
        (lambda x: setattr(x, "accuracy", None), ["--max-accuracy-drop", "50"], 3, "has no top-1"),
        (larger, ["--max-size-increase", "99%"], 3, "model.stablehlo.mlirbc: +"),
        (larger, ["--max-cost-increase", "0"], 0, "Within the thresholds."),
        (lambda x: setattr(x.cost, "unit", "cycles"), ["--max-cost-increase", "50"], 3, "not comparable"),
        (
            lambda x: setattr(x.inputs[0], "name", "\x1bframe"),
            [],
            0,
            'input "\\x1bframe": none -> #0 uint8[1, 32, 32, 4]',
        ),
    ],
)
def test_what_changed_between_two_bundles(change, flags, status, said, bundle, tmp_path, capsys):
    change(report := Report.load(bundle))
    report.save(tmp_path)
    assert main(["compare", str(bundle), str(tmp_path), *flags]) == status
    assert said in capsys.readouterr().out


def test_what_is_no_bundle_is_named(bundle, tmp_path, capsys):
    for other, said in ((tmp_path, "neither a bundle nor"), (tmp_path / "missing", "add --server")):
        assert (main(["compare", str(bundle), str(other)]), said in capsys.readouterr().err) == (2, True)


def test_a_server_takes_a_folder_keeps_pictures_out_of_bundles_and_compares_jobs(project, server):
    (project / "photos/passwords.csv").write_text("secret")
    (project / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
    flags = "--target", "tosa", "--inputs", "photos", "--option", "preprocess=rgba", "--server", server.url
    for name, more in (("old", ()), ("new", ("--option", "quantize=int8"))):
        done = lowerdeck("convert", "<b>.onnx", "--out", name, *flags, *more)
        assert (done.returncode, "artifact: top-1 100.0%" in done.stdout) == (0, True), done.stderr
    new, old = server.get("/v1/jobs", name="<b>.onnx", limit=2)["jobs"]
    assert new["report"]["preprocess"]["image"]["std"] == [0.25]
    base, picture = f"/v1/jobs/{new['id']}", new["report"]["accuracy"]["differing"][0]["picture"]
    assert Image.open(io.BytesIO(server.http.get(f"{base}/artifacts/{picture}").content)).size == (64, 48)
    delivered = zipfile.ZipFile(io.BytesIO(server.http.get(f"{base}/bundle.zip").content)).namelist()
    assert not [name for name in (*delivered, *map(str, (project / "new").rglob("*"))) if name.endswith(".jpg")]

    done = lowerdeck("compare", old["id"], new["id"], "--server", server.url)
    assert (done.returncode, 'options, quantize: null -> "int8"' in done.stdout) == (0, True), done.stderr
    assert lowerdeck("compare", "old", "0" * 32, "--server", server.url).returncode == 2


def test_a_saved_model_folder_is_named(tmp_path, capsys):
    (tmp_path / "saved_model.pb").touch()
    assert main(["convert", str(tmp_path), "--target", "tosa", "--out", str(tmp_path / "out")]) == 2
    assert "tf2onnx.convert --saved-model" in capsys.readouterr().err

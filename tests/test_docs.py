"""The docs say what the code does."""

import json
import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import yaml

import converters
from converters.diagnostics import Code
from converters.ir import Graph, TensorType, Value, ops, parameter
from converters.ir.rewrite import rewrite_graph
from converters.targets import TARGETS
from tests.support.checks import onnx_runtime
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.photographs import MEAN, STD, folder_by_colour
from tests.support.servers import LOWERDECK
from tests.support.tflite import Kind, Tflite
from workers.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def shell_blocks(page):
    return re.findall(r"```sh\n(.*?)```", PAGES[ROOT / page], re.DOTALL)


def in_a_shell(folder, script):
    variables = os.environ | {"PATH": f"{LOWERDECK.parent}:{os.environ['PATH']}"}
    return subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)


def output_of(folder, script):
    done = in_a_shell(folder, script)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_first_conversion_works(tmp_path):
    assert "verification passed" in output_of(tmp_path, shell_blocks("README.md")[1])


def test_the_tutorial_on_the_service_sends_its_jobs(server, tmp_path):
    _, by_command, by_curl, *_ = shell_blocks("docs/service.md")
    output_of(tmp_path, (by_command + by_curl).replace("http://127.0.0.1:8000", server.url))
    assert (tmp_path / "model.tosa").read_bytes()[4:8] == b"TOSA"
    assert (tmp_path / "out/model.stablehlo.mlirbc").exists()


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/[\w-]+\.md)\)", PAGES[ROOT / "README.md"])
    assert set(ROOT.glob("docs/*.md")) - {ROOT / name for name in listed} == set()


def test_every_code_option_and_setting_is_documented():
    names = [*Code, *(f"LOWERDECK_{name.upper()}" for name in Settings.model_fields)]
    names += [name for target in TARGETS.values() for name in (*target.options.model_fields, *target.artifacts)]
    text = "".join(PAGES.values())
    assert [name for name in names if f"`{name}`" not in text] == []


def test_links_lead_somewhere():
    pages = PAGES | {path: path.read_text() for path in (ROOT / "benchmarks/README.md", ROOT / "CHANGELOG.md")}
    links = [(path, *link) for path, text in pages.items() for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text)]

    def leads_somewhere(page, file, anchor):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        return anchor in anchors if anchor else target.exists()

    assert links and [link for link in links if not leads_somewhere(*link)] == []


def test_the_lines_that_load_an_artifact_work(target, example, tmp_path):
    language, code = re.search(
        rf"## {target}\n.*?```(\w+)\n(.*?)```", PAGES[ROOT / "docs/bundles.md"], re.DOTALL
    ).groups()
    converters.convert(example, target, tmp_path, verify=False)
    (image := floats(1, 3, 16, 16)).tofile(tmp_path / "input.raw")
    (tmp_path / "main.c").write_text(code)
    command = [sys.executable, "-c", code] if language == "python" else ["sh", "-c", "cc main.c model.c -lm && ./a.out"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    (expected,) = onnx_runtime(example, {"image": image}).values()
    np.testing.assert_allclose(np.array(printed[-expected.size :], float), expected.ravel(), rtol=1e-3, atol=1e-6)


def test_the_ci_recipes_work(server, example, tmp_path):
    github, gitlab = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", PAGES[ROOT / "docs/ci.md"], re.DOTALL))
    (tmp_path / "models.yaml").write_text(json.dumps({"models": [str(example)], "targets": ["tosa"]}))
    variables = {
        "LOWERDECK_SERVER": server.url,
        "GITHUB_STEP_SUMMARY": "step.md",
        "PATH": f"{LOWERDECK.parent}:{os.defpath}",
    }
    scripts = [step["run"] for step in github["jobs"]["convert"]["steps"] if "run" in step], gitlab["convert"]["script"]
    for install, *commands in scripts:
        assert install.endswith('pipx install "$LOWERDECK_CLIENT"')
        subprocess.run(["sh", "-ec", "\n".join(commands)], cwd=tmp_path, env=variables, check=True)
    assert "1 verified" in (tmp_path / "step.md").read_text()
    assert (tmp_path / gitlab["convert"]["artifacts"]["reports"]["junit"]).exists()


def test_the_worked_example_shows_real_listings(tmp_path):
    net = Net()
    y = net.Conv(net.input("image", [1, 4, 6, 6]), floats(8, 4, 1, 1), floats(8), name="conv")
    y = net.BatchNormalization(y, floats(8), floats(8, seed=1), floats(8, seed=2), abs(floats(8)) + 1, name="norm")
    model = net.save(tmp_path / "m.onnx", net.GlobalAveragePool(net.Relu(y, name="relu"), name="pool"))
    for target in ("tosa", "hexagon"):
        converters.convert(model, target, tmp_path / target, verify=False)
    listings = re.findall(r"```text\n(.*?)```", PAGES[ROOT / "docs/architecture.md"], re.DOTALL)
    stages = ["tosa/ir/*import", "tosa/ir/*simplify", "tosa/ir/*legalize", "hexagon/ir/*loops", "tosa/ir/*emit"]
    for listing, stage in zip(listings, stages, strict=True):
        (path,) = tmp_path.glob(f"{stage}.txt")
        for line in listing.splitlines():
            assert re.search(".*".join(map(re.escape, line.strip().split("…"))), path.read_text()), line


def test_the_recipe_for_a_pass_works():
    (code,) = re.findall(r"```python\n( +def cancel_negations.*?)```", PAGES[ROOT / "docs/contributing.md"], re.DOTALL)
    names = {"Graph": Graph, "Value": Value, "Mapping": Mapping, "ops": ops, "rewrite_graph": rewrite_graph}
    exec(textwrap.dedent(code), names)
    x = parameter(TensorType(np.dtype("float32"), (2,)))
    before = Graph({"x": x}, {"y": ops.tanh(ops.negate(ops.negate(x)))})
    assert (len(before.ops), names["cancel_negations"](before).op_counts()) == (3, {"tanh": 1})


def test_the_tutorial_on_ci_fails_a_dearer_commit(tmp_path):
    baseline, gate, dearer = shell_blocks("docs/ci.md")
    assert "Nothing changed." in output_of(tmp_path, baseline + gate)
    done = in_a_shell(tmp_path, dearer + gate)
    assert (done.returncode, "The cost rose" in done.stdout, "64, 64, 4" in done.stdout) == (3, True, True), done.stderr


@pytest.mark.extended
def test_the_tutorial_on_android_puts_the_files_where_its_code_reads_them(tmp_path):
    output_of(tmp_path, shell_blocks("docs/android.md")[0])
    assert {x.name for x in (tmp_path / "app/src/main/assets/model").iterdir()} == {"kernels.cl", "weights.bin"}
    assert (tmp_path / "app/src/main/cpp/model/model.h").exists()


@pytest.mark.extended
def test_the_tutorial_on_ethos_u_works(tmp_path):
    """A small network stands in for the one that the first lines download."""
    net = Tflite()
    x = net.input("x", [1, 12], Kind("int8", 0.1))
    net.save(tmp_path / "kws.tflite", net.op("SOFTMAX", x, out=Kind("int8", 1 / 256, -128), beta=1.0))
    _, *steps = shell_blocks("docs/ethos-u.md")
    assert "3 jobs: 3 verified" in output_of(tmp_path, "".join(steps))
    assert (tmp_path / "kws/model_vela.tflite").exists() and any((tmp_path / "board").iterdir())


@pytest.mark.extended
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("page", "texts"),
    [
        ("chat", ["The capital of France is Paris.", "Ada", " ", "Paris"]),
        ("speech", ["went to the market.", "[0.00 - ", "went to the market."]),
    ],
)
def test_the_tutorials_on_language_models_work(page, texts, tmp_path):
    """The tests' own PyTorch stands in for the one that the first lines install."""
    _, convert, *steps = shell_blocks(f"docs/{page}.md")
    output_of(tmp_path, f"export LOWERDECK_TORCH_PYTHON={sys.prefix}/pytorch/bin/python\n{convert}")
    for step, text in zip(steps, texts, strict=True):
        done = in_a_shell(tmp_path, step)
        assert (done.returncode, text in done.stdout.splitlines()[-1]) == (0, True), done.stdout + done.stderr


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("model", ["small", extended("mobilenet")])
def test_the_tutorial_on_photographs_works(model, tmp_path):
    export, *steps = shell_blocks("docs/photographs.md")
    folder_by_colour(tmp_path / "photos", 2, names=("0_sky", "1_grass", "2_rose"))
    if model == "small":
        (folder := tmp_path / "mobilenet").mkdir()
        net, export = Net(), ""
        x = net.Conv(
            net.input("pixel_values", ["batch_size", "num_channels", "height", "width"]),
            floats(8, 3, 4, 4),
            strides=[4, 4],
        )
        net.save(folder / "model.onnx", net.Flatten(net.GlobalAveragePool(net.Relu(x)), outputs=["logits"]))
        config = {"architecture": "small", "input_size": [3, 32, 32], "mean": MEAN, "std": STD, "crop_pct": 0.875}
        (folder / "config.json").write_text(json.dumps(config))
    assert "4 jobs: 4 verified" in output_of(tmp_path, "".join([export, *steps]))
    assert len(np.load(tmp_path / "logits.npz")["logits"]) == 6

"""SmolLM2-135M-Instruct, as onnxruntime-genai exports it by default, answers a question."""

import subprocess
import sys
from pathlib import Path

import pytest

from converters.report import Report
from tests.support.servers import lowerdeck

pytestmark = pytest.mark.extended

BUILDER = [Path(sys.prefix, "pytorch/bin/python"), "-m", "onnxruntime_genai.models.builder"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    export = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "int4", "-e", "cpu", "-o", folder / "model"]
    subprocess.run([*BUILDER, *export, "--extra_options", "hf_token=false"], cwd=folder, check=True)
    return folder / "model"


@pytest.mark.parametrize("target", ["adreno", "hexagon", "stablehlo"])
def test_it_answers(exported, target, tmp_path):
    options = ["--option", "llm=true", "--option", "context_length=128"]
    if target == "hexagon":
        options.append("--no-verify")  # The emulator takes minutes over it. The benchmark does that.
    done = lowerdeck("convert", exported / "model.onnx", "--target", target, "--out", tmp_path, *options)
    assert done.returncode == 0, done.stderr
    answer = lowerdeck("generate", tmp_path, "--prompt", "What is the capital of France?")
    assert answer.stdout == "The capital of France is Paris.\n"

    report = Report.load(tmp_path)
    assert report.diagnostics == []
    assert (tmp_path / "weights.bin").stat().st_size < (exported / "model.onnx.data").stat().st_size
    if target == "hexagon":
        assert report.emulation_estimate_seconds < 60
    else:
        assert report.verification.outputs[0].top1_agreement == 1
    if target == "adreno":
        assert report.language.entries["decode"].steps <= 220

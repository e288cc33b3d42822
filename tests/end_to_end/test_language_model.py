"""SmolLM2-135M-Instruct, as onnxruntime-genai exports it by default, answers a question on each target."""

import subprocess
import sys
from pathlib import Path

import pytest

from converters.report import Report
from tests.support.servers import lowerdeck

pytestmark = pytest.mark.slow

BUILDER = [Path(sys.prefix, "pytorch/bin/python"), "-m", "onnxruntime_genai.models.builder"]


def test_it_answers(tmp_path):
    export = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "int4", "-e", "cpu", "-o", tmp_path / "model"]
    subprocess.run([*BUILDER, *export, "--extra_options", "hf_token=false"], cwd=tmp_path, check=True)
    for target, flags in (("adreno", []), ("hexagon", ["--no-verify"]), ("stablehlo", ["--no-verify"])):
        options = "--option", "llm=true", "--option", "context_length=128", *flags
        done = lowerdeck(
            "convert", tmp_path / "model/model.onnx", "--target", target, "--out", tmp_path / target, *options
        )
        assert done.returncode == 0, done.stderr
        assert Report.load(tmp_path / target).diagnostics == []
        answer = lowerdeck("generate", tmp_path / target, "--prompt", "What is the capital of France?")
        assert answer.stdout == "The capital of France is Paris.\n"
        assert (tmp_path / target / "weights.bin").stat().st_size < (tmp_path / "model/model.onnx.data").stat().st_size
    adreno = Report.load(tmp_path / "adreno")
    assert (adreno.verification.outputs[0].top1_agreement, adreno.language.entries["decode"].steps <= 220) == (1, True)
    assert Report.load(tmp_path / "hexagon").emulation_estimate_seconds < 60

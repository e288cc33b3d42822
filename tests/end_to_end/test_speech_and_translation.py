"""Whisper transcribes spoken sentences as transformers does, and T5 translates."""

import difflib
import subprocess
import sys
from pathlib import Path

import pytest

import converters
from tests.support.servers import lowerdeck
from tests.support.speech import recordings, transformers_transcripts

pytestmark = [pytest.mark.extended, pytest.mark.timeout(3000)]

WHISPER = "openai/whisper-tiny"


@pytest.fixture(autouse=True)
def pytorch(monkeypatch):
    monkeypatch.setenv("LOWERDECK_TORCH_PYTHON", str(Path(sys.prefix, "pytorch/bin/python")))


def converted(name, target, out, *flags):
    done = lowerdeck("convert", name, "--target", target, "--out", out, "--option", "llm=true", *flags, timeout=2000)
    assert done.returncode == 0, done.stderr
    return out


def test_whisper_gives_the_transcripts_of_transformers(tmp_path):
    cases, bundle = recordings(tmp_path), converted(WHISPER, "stablehlo", tmp_path / "stablehlo")
    expected = transformers_transcripts(WHISPER, cases)
    got = {
        name: "".join(one.text for one in converters.transcribe(bundle, path, **arguments)).strip()
        for name, (path, arguments) in cases.items()
    }
    long, expected_long = got.pop("long"), expected.pop("long")
    assert got == expected
    # A long recording's windows have spectrograms of their own here, so a doubtful word may differ.
    assert difflib.SequenceMatcher(None, long.split(), expected_long.split(), autojunk=False).ratio() > 0.95
    bundle = converted(WHISPER, "adreno", tmp_path / "adreno", "--no-verify")  # The tutorial's test verifies it.
    subprocess.run(["gcc", "-O2", "model.c", "generation.c", "transcribe.c", "-lm"], cwd=bundle, check=True)
    assert subprocess.check_output(["./a.out", ".", cases["long"][0]], cwd=bundle, text=True) == long + "\n"


def test_whisper_transcribes_under_qualcomms_emulation(tmp_path):
    name, case = next(iter(recordings(tmp_path).items()))
    bundle = converted(WHISPER, "hexagon", tmp_path / "qnn", "--option", "backend=qnn", "--option", "soc=SM8650")
    done = lowerdeck("generate", bundle, "--audio", case[0], timeout=1000)
    assert done.stdout.strip() == transformers_transcripts(WHISPER, {name: case})[name]


def test_t5_translates(tmp_path):
    bundle = converted("google-t5/t5-small", "stablehlo", tmp_path)
    done = lowerdeck("generate", bundle, "--prompt", "translate English to German: The house is wonderful.")
    assert done.stdout == "Das Haus ist wunderbar.\n"

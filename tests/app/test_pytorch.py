"""`lowerdeck convert model.pt2`, with a PyTorch that is apart from the project's environment."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import converters
from tests.support.marks import extended
from tests.support.servers import lowerdeck

PYTHON = Path(sys.prefix, "pytorch/bin/python")
LIBRARY = """
import dataclasses, torch

@dataclasses.dataclass
class Output:
    scores: torch.Tensor

torch.export.register_dataclass(Output, serialized_type_name="user_library.Output")
"""
MAKE_MODELS = """
import numpy, torch, user_library
from torch import nn

class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(144, 5))

    def forward(self, image, gain):
        return user_library.Output(self.layers(image) * gain)

class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, training=True)

class Decomposing(nn.Module):
    def forward(self, x):
        return torch.linalg.qr(x).R

def save(module, name, *arguments, **options):
    torch.export.save(torch.export.export(module, arguments, **options), name)

net, shapes = Classifier().eval(), {"image": {0: torch.export.Dim("batch")}, "gain": None}
save(net, "classifier.pt2", torch.zeros(2, 3, 8, 8), kwargs={"gain": torch.ones(1)}, dynamic_shapes=shapes)
image, gain = torch.randn(3, 3, 8, 8), torch.tensor([1.5])
numpy.savez("inputs.npz", image=image, gain=gain)
numpy.save("expected.npy", net(image, gain).scores.detach())
save(Noisy(), "noisy.pt2", torch.ones(64))
save(Decomposing(), "qr.pt2", torch.randn(3, 3))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pytorch")
    (folder / "user_library.py").write_text(LIBRARY)  # Like transformers, it wraps a model's results.
    subprocess.run([PYTHON, "-c", MAKE_MODELS], cwd=folder, check=True)
    return folder


def convert(model, out, *flags, python=PYTHON):
    variables = os.environ | {"LOWERDECK_TORCH_PYTHON": str(python), "PYTHONPATH": str(model.parent)}
    done = lowerdeck("convert", model, "--target", "tosa", "--out", out, *flags, env=variables)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads((out / "report.json").read_text())


@pytest.mark.parametrize("is_remote", [False, extended(True)])
def test_it_is_exported_here_and_converted(is_remote, folder, server, tmp_path):
    flags = ["--inputs", folder / "inputs.npz", *(["--server", server.url] if is_remote else [])]
    status, report = convert(folder / "classifier.pt2", tmp_path, *flags)
    assert (status, report["verification"]["status"], (tmp_path / "exported.onnx").exists()) == (0, "passed", True)
    (actual,) = converters.run(tmp_path, dict(np.load(folder / "inputs.npz"))).values()
    np.testing.assert_allclose(actual, np.load(folder / "expected.npy"), atol=1e-5)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "status", "code", "words"),
    [("noisy", 3, "export_mismatch", "elements are off"), ("qr", 1, "export_failed", "linalg_qr")],
)
def test_a_bad_export_stops_there(name, status, code, words, folder, tmp_path):
    exited, report = convert(folder / f"{name}.pt2", tmp_path)
    assert (exited, [found["code"] for found in report["diagnostics"]]) == (status, [code])
    assert words in report["diagnostics"][0]["message"]
    assert not (tmp_path / "model.tosa").exists()


def test_without_pytorch_it_says_what_to_install(folder, tmp_path):
    (found,) = convert(folder / "classifier.pt2", tmp_path, python=sys.executable)[1]["diagnostics"]
    assert (found["code"], "pip install torch onnxscript" in found["hint"]) == ("missing_extra", True)


def test_the_service_never_loads_one(folder, server):
    (found,) = server.convert(folder / "classifier.pt2", "tosa")["report"]["diagnostics"]
    assert (found["code"], "lowerdeck convert" in found["hint"]) == ("unsupported_format", True)

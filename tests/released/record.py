"""Writes the archive for a release: a data folder, and what that release's API answered about it.

.venv/bin/python -m tests.released.record COMMIT
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx

from app.example import example_model
from tests.support.checks import ALL_TARGETS
from tests.support.decoders import decoder
from tests.support.models import Net, floats
from tests.support.quantized import quantized_copy
from tests.support.servers import Server, until

ARCHIVES = Path(__file__).parent
ANSWERS = "answers.json"


def looping_model(path):
    net = Net()
    body, _, flag, state = net.body((np.int64, []), (bool, []), (np.float32, [4]))
    graph = body.graph(flag, body.Tanh(body.MatMul(state, floats(4, 4))))
    return net.save(path, net.Loop(net.input("count", [], np.int64), "", net.input("x", [4]), body=graph))


def model_with_open_length(path):
    net = Net()
    rows = net.MatMul(net.input("x", ["n", 4]), floats(4, 4))
    return net.save(path, net.Softmax(rows, axis=0), net.NonZero(net.Greater(rows, np.float32(0)), name="positive"))


def fill_with_options(server, folder, example):
    """Bundles with run-time sizes, a language model, `quantize` and Qualcomm's route."""
    bounded, language = model_with_open_length(folder / "bounded.onnx"), decoder(folder / "decoder", layers=1)
    np.savez(samples := folder / "samples.npz", image=floats(8, 1, 3, 16, 16))
    for target in ALL_TARGETS:
        server.assert_whole(server.convert(bounded, target, max_dims={"n": 40}))
        server.assert_whole(server.convert(example, target, inputs=samples, quantize="int8"))
        if target != "tosa":
            server.assert_whole(server.convert(language, target, llm=True, context_length=48, prefill_chunk=8))
    server.assert_whole(server.convert(example, "hexagon", backend="qnn"))
    net = Net()
    opened = net.save(folder / "open.onnx", net.Softmax(net.input("x", ["n", 4]), axis=0))
    server.assert_whole(server.convert(opened, "stablehlo", dynamic=True))


def fill(server, folder):
    onnx.save(example_model(), example := folder / "example.onnx")
    net = Net()
    refused = net.save(folder / "refused.onnx", net.Multinomial(net.input("x", [4])))
    for model in (quantized_copy(example, (1, 3, 16, 16), "qdq-int8"), looping_model(folder / "loop.onnx")):
        for target in ALL_TARGETS:
            server.assert_whole(server.convert(model, target))
    fill_with_options(server, folder, example)
    server.batch([example, refused], wait=60).raise_for_status()
    stored = server.store(example)
    until(lambda: server.get(f"/v1/models/{stored['id']}")["status"] == "ready")


def answers_of(server):
    paths = [f"/v1/batches/{batch['id']}" for batch in server.get("/v1/batches")["batches"]]
    paths += [f"/v1/jobs/{job['id']}{part}" for job in server.all_jobs() for part in ("", "/artifacts")]
    return {path: server.get(path) for path in [*paths, "/v1/models"]}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def record(commit, folder):
    (code := folder / "code").mkdir()
    sources = subprocess.run(["git", "archive", commit], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x"], input=sources, cwd=code, check=True)
    data, released = folder / "data", {"environment": {"PYTHONPATH": str(code)}, "cwd": code}
    with Server(data, **released) as server:
        fill(server, folder)
        (data / ANSWERS).write_text(json.dumps(answers_of(server)))
    with Server(data, "--workers", 0, **released) as server:  # A job and an inspection that wait through the upgrade.
        server.submit(folder / "example.onnx", "stablehlo")
        server.store(folder / "loop.onnx")
    for scratch in ("queue", "references", "work"):
        shutil.rmtree(data / scratch, ignore_errors=True)
    with tarfile.open(ARCHIVES / f"{commit}.tar.xz", "w:xz") as archive:
        archive.add(data, ".", filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], Path(scratch))

"""Times Lowerdeck beside torch-mlir and Apache TVM, as whole processes, and prints the tables of docs/performance.md.

    .venv/bin/python -m benchmarks.speed FOLDER [--tables NAME...] [--models NAME...]

FOLDER keeps the models and an environment with TVM, and needs 25 GB. Nothing else should run meanwhile.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

from benchmarks import generated
from benchmarks.processes import Run, run
from converters.report import Report
from tests.support import networks
from tests.support.checks import onnx_runtime
from tests.support.models import floats
from tests.support.quantized import quantized_copy

BIN, ROOT = Path(sys.executable).parent, Path(__file__).parents[1]
TVM = ["apache-tvm==0.27.0.post1", "onnx==1.21.0"]
MODELS = {"resnet": "ResNet-18", "int8": "ResNet-18, int8", "minilm": "MiniLM", "vit": "ViT-base", "large": "2.5 GB"}
TARGETS = {"tosa": "TOSA", "stablehlo": "StableHLO", "hexagon": "Hexagon", "adreno": "Adreno"}
TURNS, TURN_SECONDS = 5, 15  # Each side runs at most this often, and stops once it has taken this long.

Row = list[object]
Commands = Callable[[Path], list[list]]  # Takes an empty folder, and returns the commands to run.


def _minilm(path: Path) -> None:
    """Writes MiniLM with static shapes, which is how the peers get it."""
    model = onnx.load(networks.minilm())
    for name, size in networks.MINILM_DIMS.items():
        make_dim_param_fixed(model.graph, name, size)
    onnx.save(model, path)


@cache
def model(name: str) -> Path:
    path = Path(f"{name}.onnx").absolute()
    makers = {"resnet": networks.resnet18, "minilm": _minilm, "vit": generated.vit_base, "large": generated.large}
    if name == "int8":
        return quantized_copy(model("resnet"), (1, 3, 224, 224), "qdq-int8")
    if not path.exists():
        makers[name](path)
    return path


def lowerdeck(path: Path, target: str, *flags: str) -> Commands:
    return lambda out: [[BIN / "lowerdeck", "convert", path, "--target", target, "--out", out, *flags]]


def torch_mlir(name: str, target: str, *flags: str) -> Commands:
    passes = f"builtin.module(torch-onnx-to-torch-backend-pipeline,torch-backend-to-{target}-backend-pipeline)"
    upgrade = ["--opset-version", "17"] if name == "minilm" else []
    return lambda out: [
        [BIN / "torch-mlir-import-onnx", model(name), "--temp-dir", out, "-o", out / "torch.mlir", *upgrade],
        [BIN / "torch-mlir-opt", out / "torch.mlir", f"--pass-pipeline={passes}", "-o", out / "model.mlir", *flags],
    ]


def tvm(name: str, target: str) -> Commands:
    if not (python := Path("tvm/bin/python").absolute()).exists():
        subprocess.run([sys.executable, "-m", "venv", "tvm"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *TVM], check=True)  # It compiles the bytecode.
    return lambda out: [[python, ROOT / "benchmarks/tvm_convert.py", model(name), target, out]]


def once(commands: Commands, sample_seconds: float = 0.5, out: str = "out") -> Run:
    shutil.rmtree(folder := Path(out).absolute(), ignore_errors=True)
    folder.mkdir()
    return run(commands(folder), sample_seconds, ARGUMENTS.limit)


def side_by_side(*sides: Commands) -> list[Run]:
    """Runs the sides in turns, and takes the median time. A short run is repeated to sample its memory closely."""
    runs: list[list[Run]] = [[] for _ in sides]
    for _ in range(TURNS):
        for commands, done in zip(sides, runs, strict=True):
            if not (done and done[-1].failure) and sum(x.seconds for x in done) < TURN_SECONDS:
                done.append(once(commands))
    results = []
    for commands, done in zip(sides, runs, strict=True):
        seconds, sampled = statistics.median(x.seconds for x in done), done[-1]
        results.append(replace(once(commands, 0.01) if seconds < 10 else sampled, seconds=seconds))
    return results


def _compared(ours: Run, peer: Run) -> Row:
    def cell(one: Run) -> str:
        figures = f"{one.seconds:.{2 if one.seconds < 10 else 0}f} s, {one.megabytes:,.0f} MB"
        return f"{figures}: {one.failure}" if one.failure else figures

    is_bound = peer.failure is not None and peer.failure.startswith("stopped")
    if ours.failure or (peer.failure and not is_bound):
        return [cell(ours), cell(peer), ""]
    ratio = f"{peer.seconds / ours.seconds:.1f}×"
    return [cell(ours), cell(peer), f"over {ratio}" if is_bound else ratio]


def against_torch_mlir() -> Iterator[Row]:
    yield ["Model", "Target", "Lowerdeck", "torch-mlir", "As fast", "200 MB + 2× weights"]
    for name in ARGUMENTS.models:
        weights = sum(x.stat().st_size for x in Path().glob(f"{model(name).stem}.*")) / 1e6
        for target in ("tosa", "stablehlo"):
            runs = side_by_side(lowerdeck(model(name), target, "--no-verify"), torch_mlir(name, target))
            yield [MODELS[name], TARGETS[target], *_compared(*runs), f"{200 + 2 * weights:,.0f} MB"]


def against_tvm() -> Iterator[Row]:
    yield ["Model", "Target", "Lowerdeck", "TVM", "As fast", "TVM got as far as"]
    for name in ARGUMENTS.models:
        for target in ("hexagon", "adreno"):
            ours, peer = side_by_side(lowerdeck(model(name), target, "--no-verify"), tvm(name, target))
            steps = [line for line in peer.output.splitlines() if line in ("imported", "compiled", "written")]
            yield [MODELS[name], TARGETS[target], *_compared(ours, peer), steps[-1] if steps else ""]


def run_times() -> Iterator[Row]:
    yield ["Model", "Engine", "Ours", "torch-mlir's", "Ours ÷ theirs"]
    for name in (name for name in ARGUMENTS.models if name != "large"):
        tokens = np.random.default_rng(0).integers(1000, 20000, (1, 128))
        text = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
        feeds = text if name == "minilm" else {"image": floats(1, 3, 224, 224)}
        np.savez("sample.npz", *feeds.values(), *onnx_runtime(model(name), feeds).values())
        for target, engine in (("stablehlo", "XLA"), ("tosa", "IREE")):
            once(lowerdeck(model(name), target, "--no-verify"))
            modules = [f"out/model.{target}.mlir"]
            # Its own syntax is not the engines' LLVM's, and XLA wants the function to be `main`.
            if not once(torch_mlir(name, target, "--mlir-print-op-generic"), out="peer").failure:
                subprocess.run(["sed", "-i", '2s/sym_name = "[^"]*"/sym_name = "main"/', "peer/model.mlir"], check=True)
                modules.append("peer/model.mlir")
            command = [sys.executable, ROOT / "benchmarks/run_time.py", engine.lower(), "sample.npz", *modules]
            results = list(map(json.loads, subprocess.check_output(command, text=True).splitlines()))
            cells = [x.get("failure") or f"{x['seconds'] * 1e3:.1f} ms (error {x['error']:.0e})" for x in results]
            times = [x["seconds"] for x in results if "seconds" in x]
            ratio = f"{times[0] / times[1]:.2f}" if len(times) == 2 else ""
            yield [MODELS[name], engine, *[*cells, "not converted"][:2], ratio]


def chains() -> Iterator[Row]:
    yield ["Target", "5,000 nodes", "50,000 nodes", "Times as long"]
    paths = [generated.chain(Path(f"chain{length}.onnx").absolute(), length) for length in (5_000, 50_000)]
    for target, label in TARGETS.items():
        yield [label, *_compared(*side_by_side(*(lowerdeck(path, target, "--no-verify") for path in paths)))]


def start_up() -> Iterator[Row]:
    yield ["Command", "Seconds"]
    subprocess.run(
        [BIN / "lowerdeck", "example", tiny := Path("tiny.onnx").absolute()], check=True, capture_output=True
    )
    commands = {"`lowerdeck --help`": lambda _: [[BIN / "lowerdeck", "--help"]]}
    commands |= {f"A tiny model to {label}": lowerdeck(tiny, name, "--no-verify") for name, label in TARGETS.items()}
    commands["`python -c 'import numpy, onnx, pydantic.main'`"] = lambda _: [
        [sys.executable, "-c", "import numpy, onnx, pydantic.main"]
    ]
    for label, result in zip(commands, side_by_side(*commands.values()), strict=True):
        yield [label, result.failure or f"{result.seconds:.2f}"]


def verification() -> Iterator[Row]:
    parts = ["validate", "reference", "run", "layers", "compare"]
    yield ["Model", "Target", "Whole job", "Verification", *(f"`{part}`" for part in parts), "Status"]
    for name in (name for name in ARGUMENTS.models if name in ("resnet", "int8", "minilm")):
        for target, label in TARGETS.items():
            if (job := once(lowerdeck(model(name), target))).failure:
                yield [MODELS[name], label, f"{job.seconds:.1f}", "", *("" for _ in parts), job.failure]
                continue
            seconds, report = job.seconds, Report.load(Path("out"))
            times = [seconds, report.stages[-1].seconds, *(report.verification.seconds.get(x, 0) for x in parts)]
            yield [MODELS[name], label, *(f"{x:.1f}" for x in times), report.verification.status]


TABLES = {
    "start": start_up,
    "torch-mlir": against_torch_mlir,
    "tvm": against_tvm,
    "run": run_times,
    "chain": chains,
    "verification": verification,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--limit", type=float, default=180, metavar="SECONDS", help="time limit per run (%(default)s)")
    ARGUMENTS = parser.parse_args()
    ARGUMENTS.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ARGUMENTS.folder)
    sources = [BIN.parent / "lib", *(ROOT / package for package in ("app", "workers", "converters"))]
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-x", "/(tests?|ziglang)/", *sources], check=False)
    packages = ", ".join(f"{x} {version(x)}" for x in ("torch-mlir", "jaxlib", "iree-base-compiler", "onnx"))
    print(f"{os.cpu_count()} cores, {psutil.virtual_memory().total >> 30} GiB; {packages}, {TVM[0]}")
    for table in ARGUMENTS.tables:
        for number, row in enumerate(TABLES[table]()):
            line = f"| {' | '.join(map(str, row))} |"
            print(line if number else f"\n{line}\n|{'---|' * len(row)}", flush=True)

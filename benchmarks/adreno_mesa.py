"""Reports on the Adreno kernels with Mesa. Its compiler is not Qualcomm's, and its software device is a CPU.

    .venv/bin/python -m benchmarks.adreno_mesa FOLDER [slots | networks | halves | sweep]... [--also MODEL...]

slots: multiply-adds an issue slot. networks: shipped ones, on PoCL and on Mesa's device, with their spills.
halves: MiniLM with precision=fp16 on 50 random inputs. sweep: every operator test's kernels, for each series.
"""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx

import converters
from benchmarks import shipped_models
from converters.engines.mesa import MESA_SETTING, Mesa
from converters.targets.adreno.devices import DEVICES
from converters.targets.adreno.figures import add_mesa_figures
from tests.conformance.cases import all_cases
from tests.support import networks
from tests.support.checks import codes
from tests.support.opencl import multiply_adds_per_slot, spilling
from tests.support.quantized import quantized_copy


def with_mesa(setting):
    return patch.dict(os.environ, {MESA_SETTING: setting})


def slots(folder, _):
    resnet, dims = networks.resnet18(folder / "resnet18_224.onnx"), {"dims": networks.MINILM_DIMS}
    print("| Model | Multiply-adds a slot | Share of the work, by waves × their size |\n|---|---|---|")
    for name, model, options in [
        ("ResNet-18", resnet, {}),
        ("MiniLM", networks.minilm(), dims),
        ("ResNet-18, half", resnet, {"arithmetic": "half"}),
        ("MiniLM, half", networks.minilm(), dims | {"arithmetic": "half"}),
        ("ResNet-18, int8", quantized_copy(resnet, (1, 3, 224, 224), "qdq-int8"), {}),
        ("MiniLM, int8", networks.minilm("model_quantized.onnx"), dims),
    ]:
        report, work = converters.convert(model, "adreno", folder / "out", verify=False, **options), Counter()
        for kernel in (kernel for kernel in report.kernels if kernel.kernel in ("conv", "matmul")):
            work[f"{kernel.mesa.waves}×{kernel.mesa.wave_size}"] += kernel.multiply_adds
        shares = ", ".join(f"{waves} {part / work.total():.0%}" for waves, part in work.most_common(2))
        print(f"| {name} | {multiply_adds_per_slot(report):.2f} | {shares} |", flush=True)
    return True


def shipped_networks(folder, further):
    print("| Model | Launches | PoCL | Mesa | Mesa, half | Spills |\n|---|---|---|---|---|---|")
    models = [(name, *shipped_models.fetch(name, folder)) for name in shipped_models.NAMES]
    all_right = True
    for name, model, shapes in [*models, *((path.stem, path, {}) for path in further)]:
        cells, spills = [], []
        for setting, arithmetic in ("off", "float"), ("verify", "float"), ("verify", "half"):
            with with_mesa(setting):
                report = converters.convert(model, "adreno", folder / "out", input_shapes=shapes, arithmetic=arithmetic)
            cells.append(" ".join([report.verification.status, *{*codes(report, "warning"), *codes(report, "error")}]))
            spills += spilling(report) if setting == "verify" else []
            all_right &= report.verification.status == "passed" and not spills
        print(f"| {name} | {len(report.kernels)} | {' | '.join(cells)} | {', '.join(spills) or 'none'} |", flush=True)
    return all_right


def halves(folder, _):
    """Verifies MiniLM in float16 on 50 inputs with random tokens, token types and lengths."""
    random, outcomes = np.random.default_rng(0), Counter()
    options = {"dims": networks.MINILM_DIMS, "precision": "fp16", "storage": "buffer"}
    for _ in range(50):
        inputs = {
            "input_ids": random.integers(0, 30522, (1, 128)),
            "attention_mask": (np.arange(128) < random.integers(8, 129))[None].astype(np.int64),
            "token_type_ids": random.integers(0, 2, (1, 128)),
        }
        with with_mesa("off"):
            report = converters.convert(networks.minilm(), "adreno", folder / "out", inputs=inputs, **options)
        outcomes[" ".join([report.verification.status, *codes(report, "warning")])] += 1
    print(dict(outcomes))
    return all(outcome.startswith("passed") for outcome in outcomes)


def sweep(folder, _):
    seen, counts = set(), Counter()
    for case in all_cases():
        onnx.save(case.model, folder / "case.onnx")
        for name, device in DEVICES.items():
            with with_mesa("off"):
                report = converters.convert(folder / "case.onnx", "adreno", folder / "out", verify=False, device=name)
            if report.errors:
                counts[f"{name} refused"] += 1
            elif (key := (name, hash((folder / "out/kernels.cl").read_text()))) not in seen:
                seen.add(key)
                add_mesa_figures(report, folder / "out", Mesa.installed(), device)
                failures = [found.message for found in report.diagnostics if found.code == "no_mesa_figures"]
                if faults := failures or spilling(report):
                    print(case.name, name, faults, flush=True)
                counts[f"{name} {'failed' if faults else 'kernels'}"] += 1 if faults else len(report.kernels)
    print(dict(sorted(counts.items())))
    return not any("failed" in key for key in counts)


PARTS = {"slots": slots, "networks": shipped_networks, "halves": halves, "sweep": sweep}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--also", nargs="*", type=Path, default=[])
    given = parser.parse_args()
    outcomes = [PARTS[part](given.folder.resolve(), given.also) for part in given.parts]
    sys.exit(not all(outcomes))

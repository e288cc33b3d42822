"""Measures the check itself: how many planted faults it catches, and how often it fails a right artifact.

    .venv/bin/python -m benchmarks.verdicts FOLDER [--only REGEX] [--faults N] [--seeds N] [--seed N] [--jobs N]

With --jobs, set OPENBLAS_NUM_THREADS=1. FOLDER keeps the downloaded networks.

A fault is planted in a copy of the model. Every artifact is made from that copy, as by a faulty converter, and checked
against the original on seeded inputs. A fault counts if ONNX Runtime's results for the two files differ beyond the
plain tolerance on one of 20 other inputs. Exits 1 if a goal is missed.
"""

import argparse
import itertools
import re
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import planted_faults, shipped_models
from benchmarks.onnx_runtime_quantizer import quantize_int8
from converters.diagnostics import ConversionError
from converters.engines.bundle import Bundle
from converters.engines.isolation import EngineError
from converters.importers.formats import open_source
from converters.importers.source import Cut
from converters.pipeline.conversion import Conversion
from converters.report import Report
from converters.targets import find_target
from converters.targets.recorder import Recorder
from converters.verify.checker import verify
from converters.verify.judge import Trial, all_pass
from converters.verify.sample_scenario import sample_scenario
from converters.verify.scenario import Check, Reconversion
from converters.verify.seeded import Seeder
from tests.support.networks import minilm

PRECISIONS = ("float", "float16", "int8", "qnn")  # The last is the float network, in the float16 of Qualcomm's route.
# Unchanged networks take turns on these. Faults but QNN's are checked on StableHLO, whose engine is the quickest.
TARGETS = {
    "float": [("tosa", {}), ("hexagon", {"emulation_seconds": 0}), ("adreno", {}), ("stablehlo", {})],
    "float16": [("adreno", {"precision": "fp16"}), ("stablehlo", {}), ("tosa", {})],
    "int8": [("hexagon", {}), ("tosa", {}), ("stablehlo", {})],
    "qnn": [("hexagon", {"backend": "qnn"})],
}
OTHER_INPUTS, OTHER_SEED = 20, 1
MOST_TRIES_PER_FAULT = 4
NOT_QUANTIZABLE = ("silero_vad", "magika")  # ONNX Runtime's quantizer skips the one's branches, and fails on the other.


@dataclass(frozen=True)
class Variant:
    network: str
    precision: str
    path: Path
    float_path: Path
    shapes: dict[str, list[int]]

    def __str__(self) -> str:
        return f"{self.network} in {self.precision}"


@contextmanager
def imported(path: Path, shapes: dict, target: str = "stablehlo", **options) -> Iterator[Conversion]:
    parsed = find_target(target).parse_options({"input_shapes": shapes, **options})
    with tempfile.TemporaryDirectory() as folder:
        recorder = Recorder(Report(target=target), Path(folder), is_delivered=False)
        compiler = find_target(target).compiler(parsed)
        conversion = Conversion(open_source(path), compiler, recorder, None, path.parent, Path(folder))
        with recorder.stage("import"):
            conversion.read()
        yield conversion


def variant_of(network: str, precision: str, folder: Path) -> Variant | None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    original, shapes = shipped_models.fetch(network, folder)
    path = original if precision in ("float", "qnn") else folder / f"{network}.{precision}.onnx"
    if precision == "int8" and network in NOT_QUANTIZABLE:
        return None
    if (network, precision) == ("minilm", "int8"):
        path = minilm("model_quantized.onnx")
    elif precision == "float16" and not path.exists():
        onnx.save(convert_float_to_float16(onnx.load(original), keep_io_types=True), path)
    elif precision == "int8" and not path.exists():
        with imported(original, shapes) as conversion:
            samples = [Seeder(conversion.module.main, seed).sample(0) for seed in range(8)]
            quantize_int8(conversion.source.onnx_file, path, samples)
    return Variant(network, precision, path, original, shapes)


def check_of(made: Conversion, original: Conversion) -> Check:
    made.compile()
    again = Reconversion(original.source, made.bundle_of)
    return Check(made.bundle, made.compiler, original.source, made.module, None, again)


def false_alarms(variant: Variant, seeds: int, first_seed: int) -> Counter[str]:
    choices = TARGETS[variant.precision]
    target, options = choices[shipped_models.NAMES.index(variant.network) % len(choices)]
    counts: Counter[str] = Counter()
    path = variant.float_path if "precision" in options else variant.path
    with imported(path, variant.shapes, target, **options) as made, ExitStack() as kept:
        probes = []

        def same_probe(cut: Cut) -> AbstractContextManager[Bundle]:
            """Converts the probe only once, since it doesn't depend on the seed."""
            if not probes:
                probes.append(kept.enter_context(made.bundle_of(cut)))
            return nullcontext(probes[0])

        check = replace(check_of(made, made), again=Reconversion(made.source, same_probe))
        for seed in range(first_seed, first_seed + seeds):
            result = verify(replace(check, seed=seed), sample_scenario).verification
            counts["unchanged"] += 1
            if result.status != "passed":
                counts[kind := "false alarms" if result.status == "failed" else "not verified"] += 1
                print(f"{kind.upper()}: {variant} on {target}, seed {seed}: {result.reason}", flush=True)
    return counts


def other_inputs(original: Conversion) -> tuple[list[dict], list[dict]]:
    """Returns further seeded samples that the model accepts, and its results for them."""
    samples, results = [], []
    for number in range(OTHER_INPUTS):
        sample = Seeder(original.module.main, OTHER_SEED).sample(number)
        try:
            result = original.source.references[0].run(sample)
        except EngineError:
            continue
        if all(np.isfinite(x).all() for x in result.values()):
            samples.append(sample)
            results.append(result)
    return samples, results


def planted(variant: Variant, wanted: int, first_seed: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    random = np.random.default_rng([first_seed, zlib.crc32(str(variant).encode())])
    model = onnx.load(variant.path)
    kinds = [name for name, plant in planted_faults.KINDS.items() if plant(onnx.load(variant.path), random)]
    target, options = TARGETS["qnn"][0] if variant.precision == "qnn" else ("stablehlo", {})
    with imported(variant.path, variant.shapes, target, **options) as original, tempfile.TemporaryDirectory() as folder:
        samples, expected = other_inputs(original)
        judge = check_of(original, original).judge_for(original.module.main)
        for number, kind in zip(range(wanted * MOST_TRIES_PER_FAULT), itertools.cycle(kinds)):
            if counts["faults"] == wanted:
                break
            (mutant := onnx.ModelProto()).CopyFrom(model)
            what = planted_faults.KINDS[kind](mutant, random)
            onnx.save(mutant, path := Path(folder, f"{number}.onnx"))
            try:
                with imported(path, variant.shapes, target, **options) as made:
                    actual = made.source.references[0].run_all(samples)
                    if all(
                        all_pass(judge.by_tolerance(Trial(*run))) for run in zip(samples, expected, actual, strict=True)
                    ):
                        counts["within tolerance"] += 1
                        continue
                    check = replace(check_of(made, original), seed=first_seed)
                    status = verify(check, sample_scenario).verification.status
            except (EngineError, ConversionError):  # No valid model, so no converter would hand it over.
                continue
            finally:
                path.unlink()
            counts.update(["faults", f"faults: {kind}", f"faults: {variant.precision}"])
            if status == "failed":
                counts.update(["caught", f"caught: {kind}", f"caught: {variant.precision}"])
            else:
                print(f"MISSED: {variant}: {what}: {status}", flush=True)
    return counts


def measure(variant: Variant, faults: int, seeds: int, first_seed: int) -> Counter[str]:
    started = time.monotonic()
    counts = false_alarms(variant, seeds, first_seed) if seeds else Counter()
    counts += planted(variant, faults, first_seed) if faults else Counter()
    found = f"{counts['caught']} of {counts['faults']} caught, {counts['false alarms']} false alarms"
    print(f"{variant}: {found}, in {time.monotonic() - started:.0f} s", flush=True)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help='matched against names such as "minilm in int8"')
    parser.add_argument("--faults", type=int, default=12, help="visible faults per network and precision")
    parser.add_argument("--seeds", type=int, default=20, help="seeds per unchanged network and precision")
    parser.add_argument("--seed", type=int, default=100, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    pairs = [x for x in itertools.product(shipped_models.NAMES, PRECISIONS) if re.search(given.only, " in ".join(x))]
    variants = list(filter(None, (variant_of(*pair, given.folder) for pair in pairs)))
    with ProcessPoolExecutor(given.jobs) as pool:
        each = partial(measure, faults=given.faults, seeds=given.seeds, first_seed=given.seed)
        counts = sum(pool.map(each, variants), Counter[str]())
    for group in (*planted_faults.KINDS, *PRECISIONS):
        print(f"{group}: {counts[f'caught: {group}']} of {counts[f'faults: {group}']}")
    print(
        f"{counts['caught']} of {counts['faults']} faults caught; {counts['within tolerance']} more changed too little"
    )
    print(f"{counts['false alarms']} false alarms in {counts['unchanged']} checks of unchanged networks")
    print(f"{counts['not verified']} of those checks showed too little on seeded inputs")
    return int(counts["caught"] < 0.99 * counts["faults"] or counts["false alarms"] > 0)


if __name__ == "__main__":
    sys.exit(main())

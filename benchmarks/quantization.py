"""Our quantizer beside ONNX Runtime's with the best of three settings, on real inputs that neither was calibrated on.

    .venv/bin/python -m benchmarks.quantization FOLDER [--only NAME]...

`quantization_inputs.py` writes the folder. Both quantized models run on ONNX Runtime; ours is also converted, and its
artifact verified against it. Exits 1 if a goal is missed.
"""

import argparse
import logging
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx.version_converter
from onnxruntime.quantization import CalibrationDataReader, CalibrationMethod, QuantType, quantize_static

import converters
from benchmarks.shipped_models import fetch
from converters.engines.onnx.runtimes import run_file
from tests.support.networks import minilm, resnet18

CONFIDENT, SAME_BOX = 0.25, 0.5  # A detection's least score, and the overlap of two boxes of one object.
BORDERLINE = 0.05
PER_CHANNEL = {"per_channel": True, "activation_type": QuantType.QUInt8}
PRODUCTS_ONLY = {**PER_CHANNEL, "op_types_to_quantize": ["Conv", "MatMul", "Gemm"]}
CLIPPED = {"calibrate_method": CalibrationMethod.Percentile}
PEER_SETTINGS = [PER_CHANNEL, PRODUCTS_ONLY, {**PRODUCTS_ONLY, **CLIPPED}]


def cosine(actual, expected):
    """Returns the mean cosine similarity over the samples."""
    a, b = (np.reshape(x, (len(x), -1)).astype(float) for x in (actual, expected))
    return float(np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def embeddings(least):
    def judge(actual, expected, inputs):
        mask = inputs["attention_mask"][:, None, :, None]
        pooled = cosine(*((x * mask).sum(2) for x in (actual, expected)))
        by_token = cosine(actual, expected)
        return min(pooled, by_token) >= least, f"cosine {pooled:.4f} pooled, {by_token:.4f} by token"

    return judge


def features(actual, expected, inputs):
    return (found := cosine(actual, expected)) >= 0.99, f"cosine {found:.4f}"


def snr_db(actual, expected):
    return float(
        10 * np.log10(np.square(expected, dtype=float).sum() / np.square(actual - expected, dtype=float).sum())
    )


def classes(actual, expected, inputs):
    same, found = np.mean(actual.argmax(-1) == expected.argmax(-1)), cosine(actual, expected)
    return same >= 0.98 or found >= 0.99, f"top-1 {same:.1%}, cosine {found:.4f}, {snr_db(actual, expected):.1f} dB"


def overlap(a, b):
    """Returns the intersection over union of two boxes given by center and size."""
    sides = np.minimum(a[:2] + a[2:] / 2, b[:2] + b[2:] / 2) - np.maximum(a[:2] - a[2:] / 2, b[:2] - b[2:] / 2)
    shared = np.maximum(sides, 0).prod()
    return shared / max(a[2:].prod() + b[2:].prod() - shared, 1e-9)


def detections(output, least):
    """Returns (anchor, score) pairs after class-agnostic non-maximum suppression, as NudeNet does it."""
    scores, kept = output[4:].max(0), []
    for anchor in np.argsort(-scores)[: np.count_nonzero(scores >= least)]:
        if all(overlap(output[:4, anchor], output[:4, other]) < SAME_BOX for other, _ in kept):
            kept.append((anchor, scores[anchor]))
    return kept


def boxes(actual, expected, inputs):
    """Compares detections. A box whose score is within the allowed error of the threshold may fall on either side."""

    def unmatched(ours, theirs):
        others = detections(theirs, CONFIDENT - BORDERLINE)
        found = detections(ours, CONFIDENT + BORDERLINE)
        return sum(all(overlap(ours[:4, a], theirs[:4, b]) < SAME_BOX for b, _ in others) for a, _ in found)

    errors, missed, extra = [], 0, 0
    for got, want in zip(actual[:, 0], expected[:, 0], strict=True):
        for anchor, score in detections(want, CONFIDENT):
            errors.append(abs(got[4 + want[4:, anchor].argmax(), anchor] - score))
        missed, extra = missed + unmatched(want, got), extra + unmatched(got, want)
    text = f"scores off by {np.mean(errors):.3f}; of {len(errors)} boxes {missed} missed, {extra} extra"
    return np.mean(errors) <= 0.05 and missed == extra == 0, text


@dataclass(frozen=True)
class Goal:
    model: str
    judge: Callable
    options: dict = field(default_factory=lambda: {"quantize": "auto"})
    target: str = "stablehlo"


GOALS = [
    Goal("yolov8n", boxes, {"quantize": "int8"}),
    Goal("minilm", embeddings(0.9), {"quantize": "int8"}),
    Goal("minilm", embeddings(0.99), {"quantize": "auto", "accelerator": "ethos-u85-256"}, "tosa"),
    Goal("resnet18", classes),
    Goal("vit", classes),
    Goal("distilbert", classes),
    Goal("whisper", features),
    Goal("efficientnet", classes),
    *(
        Goal(x, classes, {"quantize": "int8", "min_snr_db": 0})
        for x in ("efficientnet", "mobilenetv2", "regnety", "convnext", "deit")
    ),
]


def model_file(name, folder):
    if name == "resnet18":
        return resnet18(folder / "resnet18.onnx")
    return minilm() if name == "minilm" else fetch(name, folder)[0] if name == "yolov8n" else folder / f"{name}.onnx"


def each(arrays):
    return [{name: x[n : n + 1] for name, x in arrays.items()} for n in range(len(next(iter(arrays.values()))))]


def outputs_of(model, arrays):
    return np.stack([next(iter(results.values())) for results in run_file(model, each(arrays))])


class Reader(CalibrationDataReader):
    def __init__(self, arrays):
        self.samples = iter(each(arrays))

    def get_next(self):
        return next(self.samples, None)


def measure(goal, folder, out):
    model = model_file(goal.model, folder)
    inputs = goal.model if (folder / f"{goal.model}.test.npz").exists() else "resnet18"
    calibration, test = (dict(np.load(folder / f"{inputs}.{part}.npz")) for part in ("calibration", "test"))
    started = time.monotonic()
    report = converters.convert(model, goal.target, out, inputs=calibration, **goal.options)
    seconds, title = time.monotonic() - started, f"{goal.model}, {', '.join(map(str, goal.options.values()))}"
    if report.verification.status != "passed":
        print(f"| {title} | FAILED: {' '.join(map(str, report.diagnostics))[:600]} |", flush=True)
        return False
    expected = outputs_of(model, test)
    is_met, ours = goal.judge(outputs_of(out / "model.quantized.onnx", test), expected, test)
    if "accelerator" in goal.options:
        is_met = is_met and not re.search(r"[x<]f(16|32)>", (out / "model.tosa.mlir").read_text())
        ours += f"; {report.cost.value:,} {report.cost.unit}"
    tried, source = [], onnx.load(model)
    if source.opset_import[0].version < 13:  # Scales by channel need that opset.
        onnx.save(onnx.version_converter.convert_version(source, 13), model := out / "upgraded.onnx")
    for settings in PEER_SETTINGS:
        quantize_static(model, out / "theirs.onnx", Reader(calibration), **settings)
        tried.append(outputs_of(out / "theirs.onnx", test))
    theirs = goal.judge(max(tried, key=lambda x: snr_db(x, expected)), expected, test)[1]
    times = f"{next(x.seconds for x in report.stages if x.name == 'quantize'):.0f} s, {seconds:.0f} s"
    print(f"| {title} | {ours} | {report.quantization.work['int8']:.0%} | {times} | {theirs} |", flush=True)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", choices=sorted({goal.model for goal in GOALS}))
    arguments, outcomes = parser.parse_args(), []
    logging.disable(logging.WARNING)
    print("| Model | Ours | Work in 8 bits | Quantizing, whole job | ONNX Runtime's |\n|---|---|---|---|---|")
    for goal in (goal for goal in GOALS if not arguments.only or goal.model in arguments.only):
        with tempfile.TemporaryDirectory() as out:
            outcomes.append(measure(goal, arguments.folder, Path(out)))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())

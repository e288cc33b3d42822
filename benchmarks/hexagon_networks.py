"""Counts the packets of whole networks that other people made, under qemu-hexagon.

    .venv/bin/python -m benchmarks.hexagon_networks FOLDER [--only REGEX]

FOLDER holds the TFLite files, as benchmarks/README.md says, and gets the downloads. Packets are no time.
"""

import argparse
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import converters
from benchmarks import shipped_models
from tests.support import networks
from tests.support.checks import assert_verified
from tests.support.quantized import quantized_copy

TFLITE = {
    "Visual wake words": "vww_96_int8",
    "Keyword spotting": "kws_ref_model",
    "ResNet-8": "pretrainedResnet_quant",
    "MobileNetV2": "mobilenet_v2_quantized_1x3x224x224",
    "Anomaly autoencoder": "ad01_int8",
    "Streaming wake word": "str_ww_ref_model",
    "Speech LSTM": "micro_speech_lstm",
}
# The name in shipped_models, and the input's shape where it is not the one there.
QUANTIZED_HERE = {
    "YOLOv8n": ("yolov8n", [1, 3, 160, 160]),
    "PP-OCRv4 text detector": ("text_detector", [1, 3, 160, 160]),
    "PP-OCRv4 text reader": ("text_reader", [1, 3, 48, 160]),
    "Text direction": ("text_direction", None),
    "Page orientation": ("page_orientation", None),
    "Speech embedding": ("speech_embedding", None),
    "Magika": ("magika", None),
}
SCALAR_KERNELS = ("loops", "float_matmul")


def page_of_text(height: int, width: int) -> np.ndarray:
    """On noise the detector finds no text, and an output that is constant verifies nothing."""
    page = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(page).text((8, 8), "Three lines\n\nof printed\n\ntext", "black", font_size=22)
    return np.asarray(page, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1


def cases(folder: Path) -> Iterator[tuple[str, Path, dict]]:
    """Yields a label, a model and its options. Calibration uses seeded noise where that gives varied outputs."""
    random = np.random.default_rng(0)
    for label, stem in TFLITE.items():
        yield label, next(folder.rglob(f"{stem}.tflite")), {}
    yield "ResNet-18", quantized_copy(networks.resnet18(folder / "resnet18_224.onnx"), (1, 3, 224, 224), "qdq-int8"), {}
    yield "MiniLM, dynamic int8", networks.minilm("model_quantized.onnx"), {"dims": networks.MINILM_DIMS}
    tokens = {
        "input_ids": random.integers(1000, 20000, (1, 128)),
        "attention_mask": np.int64([np.arange(128) < 100]),
        "token_type_ids": np.zeros((1, 128), np.int64),
    }
    yield "MiniLM, w8a16", networks.minilm(), {"dims": networks.MINILM_DIMS, "quantize": "w8a16", "inputs": tokens}
    for label, (name, other_shape) in QUANTIZED_HERE.items():
        model, shapes = shipped_models.fetch(name, folder)
        ((tensor, shape),) = shapes.items()
        shape = other_shape or shape
        sample = random.integers(0, 256, shape, np.int32) if name == "magika" else random.random(shape, np.float32)
        sample = page_of_text(*shape[2:]) if name == "text_detector" else sample
        yield label, model, {"input_shapes": {tensor: shape}, "quantize": "int8", "inputs": {tensor: sample}}


def row(label: str, model: Path, options: dict) -> str:
    with tempfile.TemporaryDirectory() as out:
        assert_verified(report := converters.convert(model, "hexagon", out, emulation_seconds=600, **options))
    by_kernel = Counter()
    for step in report.kernels:
        by_kernel[step.kernel] += step.packets
    total, (costliest, most) = by_kernel.total(), by_kernel.most_common(1)[0]
    cells = [
        f"{total / 1e3:,.0f}",
        f"{sum(step.multiply_adds for step in report.kernels) / total:.1f}",
        f"{1 - sum(by_kernel[name] for name in SCALAR_KERNELS) / total:.0%}",
        f"{total / sum(step.packets_on_four_threads for step in report.kernels):.2f}",
        f"`{costliest}` {most / total:.0%}",
    ]
    return f"| {label} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX")
    arguments = parser.parse_args()
    print("| Network | Thousand packets | Multiply-adds a packet | In vector code | Gain of four threads | Costliest |")
    print("|---|---|---|---|---|---|")
    for label, model, options in cases(arguments.folder):
        if re.search(arguments.only, label):
            print(row(label, model, options), flush=True)


if __name__ == "__main__":
    main()

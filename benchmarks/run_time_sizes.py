"""Whole published pipelines whose sizes are known only at run time. Nothing here runs on a device.

    .venv/bin/python -m benchmarks.run_time_sizes FOLDER [packets | detector | voice | iree]... [--target T]...

packets: MiniLM with a bound, beside static builds. detector: YOLOv8n with a suppression. voice: Piper.
iree: YOLOv8n with open dimensions.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import converters
from benchmarks import shipped_models
from converters.engines.bundle import EntryCall
from converters.ir.module import MAIN
from converters.targets import TARGETS
from converters.targets.bundles import open_bundle
from converters.verify.figures import snr_db
from tests.support.checks import assert_same, assert_verified, onnx_runtime
from tests.support.iree import run_on_iree
from tests.support.models import Net
from tests.support.networks import minilm

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = [  # In the phonetic alphabet.
    "həlˈoʊ wˈɜːld.",  # noqa: RUF001
    "ðə mˈɑːdəl ɪz ɹˈɛdi nˈaʊ.",  # noqa: RUF001
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",  # noqa: RUF001
]


def verified(model, target, out, **options):
    started, report = time.monotonic(), converters.convert(model, target, out, **options)
    assert_verified(report)
    print(f"{target}: verified in {time.monotonic() - started:.0f} s on {report.verification.engine}", flush=True)
    for found in report.diagnostics:
        print(f"  {found}")


def packets(folder, _):
    model, options = minilm("model_quantized.onnx"), {"verify": False, "emulation_seconds": 1000}
    converters.convert(
        model, "hexagon", folder / "bounded", dims={"batch_size": 1}, max_dims={"sequence_length": 512}, **options
    )
    print("| Tokens | Bounded at 512 | Static | Ratio |\n|---|---|---|---|")
    for tokens in 32, 33, 48, 128:
        converters.convert(
            model, "hexagon", folder / "static", dims={"batch_size": 1, "sequence_length": tokens}, **options
        )
        ones, bounded = np.ones((1, tokens), np.int64), open_bundle(folder / "bounded")
        feeds = {"input_ids": ones.cumsum(1) + 2000, "attention_mask": ones, "token_type_ids": ones * 0}
        runs = (bundle.run_calls([EntryCall(MAIN, feeds)]) for bundle in (bounded, open_bundle(folder / "static")))
        own, static = (sum(step.whole for step in run.packets) / 1e6 for _, run in runs)
        print(f"| {tokens} | {own:.1f} M | {static:.1f} M | {own / static:.2f} |", flush=True)


def picture(height, width):
    """Returns patches of colour, in which the network finds several boxes at a low threshold."""
    patches = np.random.default_rng(0).random((1, 3, height // 32, width // 32), np.float32)
    return patches.repeat(32, 2).repeat(32, 3)


def detector(folder, targets):
    model, net = onnx.load(shipped_models.fetch("yolov8n", folder)[0]), Net(17, "after/")
    boxes, scores = (
        net.Transpose(net.Slice("output0", [0], [4], [1]), perm=[0, 2, 1]),
        net.Slice("output0", [4], [99], [1]),
    )
    kept = net.NonMaxSuppression(boxes, scores, [100], np.float32([0.45]), np.float32([0.001]), center_point_box=1)
    outputs = kept, net.GatherND(boxes, net.Gather(kept, [0, 2], axis=1)), net.GatherND(scores, kept)
    model.graph.node.extend(net.nodes)
    model.graph.initializer.extend(net.weights)
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    onnx.save(model, folder / "detector.onnx")
    expected = onnx_runtime(model, feeds := {"images": picture(320, 320)})
    assert len(expected[kept]) > 1
    for target in targets:
        verified(folder / "detector.onnx", target, folder / "out", inputs=feeds)
        assert_same(converters.run(folder / "out", feeds), expected, 1e-3)
        print(f"  the same {len(expected[kept])} boxes as ONNX Runtime")


def voice(folder, targets):
    model, settings = (Path(hf_hub_download("rhasspy/piper-voices", VOICE + end)) for end in ("", ".json"))
    numbers = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]

    def spoken(sentence, scales):
        ids = [n for sound in f"^{sentence}" for n in numbers[sound] + numbers["_"]] + numbers["$"]
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32(scales)}

    for target in targets:
        options = {"max_dims": {"phonemes": 128, "/Range": 512}, "inputs": spoken(SENTENCES[0], [0.667, 1, 0.8])}
        verified(model, target, folder / "out", **options)
        for sentence in SENTENCES:
            feeds = spoken(sentence, [0, 1, 0])  # Without noise, so that the unchanged model is the reference.
            actual, expected = converters.run(folder / "out", feeds)["output"], onnx_runtime(model, feeds)["output"]
            assert actual.shape == expected.shape
            print(f"  {feeds['input'].size} phonemes: {actual.size} samples, {snr_db(expected, actual - expected)} dB")


def iree(folder, _):
    model = shipped_models.fetch("yolov8n", folder)[0]
    verified(model, "stablehlo", folder / "out", dynamic=True, for_iree=True)
    actual = run_on_iree(folder / "out/model.stablehlo.mlir", "stablehlo", image := picture(96, 160))
    assert_same({"output0": actual}, onnx_runtime(model, {"images": image}), 1e-3)
    print("  IREE gives what ONNX Runtime does")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (packets, detector, voice, iree)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--target", action="append", choices=list(TARGETS))
    given = parser.parse_args()
    for name in given.parts:
        parts[name](given.folder.absolute(), given.target or list(TARGETS))

"""The option `preprocess`. Expected inputs come from BT.601's published coefficients and ONNX Runtime's Resize."""

import json

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
from converters.diagnostics import ConversionError
from converters.formats.tflite import metadata
from converters.pipeline.recheck import recheck
from tests.support.checks import assert_verified, codes, onnx_runtime, snr_db
from tests.support.marks import extended, quick_on
from tests.support.models import Net, integers
from tests.support.photographs import MEAN, RGBA, STD, convolution, folder_by_colour, normalized
from tests.support.tflite import Kind, Tflite, made

CHANNELS = {"rgb": 3, "bgr": 3, "rgba": 4, "gray": 1}


def frame_of(pixels, height=32, width=32):
    if pixels in CHANNELS:
        return integers(np.uint8, 1, height, width, CHANNELS[pixels])
    return integers(np.uint8, 1, height // 2 * 3, width, 1)


def rgb_of(frame, pixels, full_range=False):
    x = frame[0].astype(float)
    if pixels in CHANNELS:
        return x[..., {"bgr": [2, 1, 0], "gray": [0, 0, 0]}.get(pixels, [0, 1, 2])]
    y, chroma = x[: len(x) // 3 * 2, :, 0], x[len(x) // 3 * 2 :].reshape(len(x) // 3, -1, 2).repeat(2, 0).repeat(2, 1)
    u, v = np.moveaxis(chroma - 128, -1, 0)[:: -1 if pixels == "nv21" else 1]
    if full_range:
        return np.dstack([y + 1.402 * v, y - 0.344136 * u - 0.714136 * v, y + 1.772 * u]).clip(0, 255)
    y = 1.164384 * (y - 16)
    return np.dstack([y + 1.596027 * v, y - 0.391762 * u - 0.812968 * v, y + 2.017232 * u]).clip(0, 255)


def resized(x, height, width):
    net = Net()
    model = net.model(net.Resize(net.feed(x), "", "", np.array([*x.shape[:2], height, width]), mode="linear"))
    return next(iter(onnx_runtime(model, net.feeds).values()))


def run_and_expect(model, target, out, preprocess, frame, model_input, **options):
    report = converters.convert(model, target, out, preprocess=preprocess, **options)
    assert_verified(report)
    (actual,) = converters.run(out, {"image": frame}).values()
    return report, snr_db(actual, next(iter(onnx_runtime(model, {"image": model_input}).values())))


@quick_on("tosa")
@pytest.mark.parametrize("pixels", [*CHANNELS, "nv12", "nv21"])
def test_the_artifact_takes_a_cameras_bytes(pixels, target, tmp_path):
    frame, preprocess = frame_of(pixels), {"image": {"pixels": pixels, "mean": MEAN, "std": STD}}
    model, expected = convolution(tmp_path / "m.onnx"), normalized(rgb_of(frame, pixels))
    report, db = run_and_expect(model, target, tmp_path / "out", preprocess, frame, expected)
    assert [(x.name, x.dtype, tuple(x.shape)) for x in report.inputs] == [("image", "uint8", frame.shape)]
    assert db > 90


@pytest.mark.extended
@settings(max_examples=20)
@given(
    pixels=st.sampled_from(list(CHANNELS)),
    frame=st.tuples(st.integers(4, 90), st.integers(4, 300)),
    size=st.tuples(st.sampled_from([7, 16, 32]), st.sampled_from([9, 32, 64])),
    is_gray=st.booleans(),
    order=st.sampled_from(["rgb", "bgr"]),
    pad=st.integers(0, 1),
    is_resized=st.booleans(),
)
def test_any_frame_is_resized_as_onnx_runtime_does_it(
    pixels, frame, size, is_gray, order, pad, is_resized, tmp_path_factory
):
    folder, channels, frame = tmp_path_factory.mktemp("resize"), 1 if is_gray else 3, frame if is_resized else size
    own = {"pixels": pixels, "order": order, "mean": MEAN[:channels], "std": STD[:channels]}
    rgb = rgb_of(data := frame_of(pixels, *frame), pixels)
    planes = rgb @ [[0.299], [0.587], [0.114]] if is_gray else rgb[..., :: -1 if order == "bgr" else 1]
    expected = resized(normalized(planes, own["mean"], own["std"]), *size)
    model = convolution(folder / "m.onnx", (1, channels, *size), channels, pad)
    own |= {"frame": frame} if is_resized else {}
    assert run_and_expect(model, "stablehlo", folder / "out", own, data, expected)[1] > 80


def test_a_crop_keeps_the_middle(tmp_path):
    frame, own = frame_of("rgba", 80, 120), RGBA["image"] | {"frame": [80, 120], "crop": 0.8}
    expected = resized(normalized(rgb_of(frame, "rgba")[8:72, 28:92]), 32, 32)
    assert run_and_expect(convolution(tmp_path / "m.onnx"), "tosa", tmp_path / "out", own, frame, expected)[1] > 90


@pytest.mark.parametrize("frame", [(96, 128), (20, 26)])
def test_planar_frames_are_resized(frame, tmp_path):
    data = frame_of("nv21", *frame) // 4 + 100  # No colour is clipped.
    data[0, frame[0] :] = data[0, frame[0]]  # Its rows of chroma are equal, so where they lie is of no account.
    own = {"pixels": "nv21", "full_range": True, "frame": frame, "mean": MEAN, "std": STD}
    expected = resized(normalized(rgb_of(data, "nv21", full_range=True)), 32, 32)
    assert run_and_expect(convolution(tmp_path / "m.onnx"), "tosa", tmp_path / "out", own, data, expected)[1] > 80


@pytest.mark.parametrize("pad", [0, 1])
def test_normalizing_folds_into_the_first_layer(pad, tmp_path):
    report = converters.convert(convolution(tmp_path / "m.onnx", pad=pad), "tosa", tmp_path, preprocess=RGBA)
    counts = next(stage.op_counts for stage in report.stages if stage.name == "simplify")
    assert (counts.get("subtract", 0), counts["multiply"], "slice" in counts) == (pad, 1, False)


@pytest.mark.parametrize(
    "own",
    [
        {"pixels": "nv12"},
        extended({"pixels": "rgb", "frame": [240, 320]}),
        {"pixels": "nv21", "frame": [240, 320], "crop": 0.875},
    ],
)
def test_in_int8_all_of_it_is_vector_code_on_hexagon(own, tmp_path):
    model, photos = convolution(tmp_path / "m.onnx", (1, 3, 64, 64)), folder_by_colour(tmp_path / "photos", 1)
    own = own | {"mean": MEAN, "std": STD}
    report = converters.convert(model, "hexagon", tmp_path / "out", inputs=photos, preprocess=own, quantize="int8")
    assert_verified(report)
    assert {step.kernel[:4] for step in report.kernels if "image" in step.nodes} == {"hvx_"}
    assert report.quantization.snr_db > 25
    assert_verified(recheck(model, tmp_path / "out", tmp_path / "again", photos))


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"dims": {"c": 3, "h": 8, "w": 12}}, [1, 8, 12, 4]),
        ({"input_shapes": {"image": [2, 3, 8, 12]}}, [2, 8, 12, 4]),
        ({"dims": {"c": 3, "n": 1}, "max_dims": {"h": 16, "w": 16}}, [1, 8, 12, 4]),
        ({"dims": {"c": 3}, "dynamic": True}, [2, 8, 12, 4]),
    ],
)
def test_the_models_open_dimensions_keep_their_names(options, shape, tmp_path):
    model, frame = convolution(tmp_path / "m.onnx", ("n", "c", "h", "w")), integers(np.uint8, *shape)
    expected = np.vstack([normalized(one[..., :3]) for one in frame])
    report, db = run_and_expect(model, "stablehlo", tmp_path / "out", RGBA, frame, expected, **options)
    assert db > 90 and "invalid_option" not in codes(report, "warning")
    assert_verified(recheck(model, tmp_path / "out", tmp_path / "again"))


@pytest.mark.parametrize(
    ("file", "config", "mean", "std", "crop"),
    [
        (
            "preprocessor_config.json",
            {"image_mean": MEAN, "image_std": STD, "size": {"height": 16, "width": 16}},
            MEAN,
            STD,
            None,
        ),
        (
            "preprocessor_config.json",
            {"do_normalize": False, "do_rescale": False, "image_mean": MEAN, "size": 16},
            0,
            1 / 255,
            None,
        ),
        (
            "preprocessor_config.json",
            {
                "image_mean": 0.5,
                "image_std": 0.5,
                "size": {"shortest_edge": 20},
                "do_center_crop": True,
                "crop_size": 16,
            },
            *(0.5, 0.5, 0.8),
        ),
        (
            "config.json",
            {"pretrained_cfg": {"mean": MEAN, "std": STD, "input_size": [3, 16, 16], "crop_pct": 0.9}},
            MEAN,
            STD,
            0.9,
        ),
    ],
)
def test_the_files_beside_a_model_give_the_numbers(file, config, mean, std, crop, tmp_path):
    (tmp_path / "onnx").mkdir()
    (tmp_path / file).write_text(json.dumps(config), encoding="utf-8-sig")
    model, frame = (
        convolution(tmp_path / "onnx/m.onnx", (1, "num_channels", "height", "width")),
        frame_of("rgb", 16, 16),
    )
    report, db = run_and_expect(model, "tosa", tmp_path / "out", "rgb", frame, normalized(frame[0], mean, std))
    assert (db > 90, report.preprocess["image"].crop, codes(report, "warning")) == (True, crop, [])


def test_the_option_overrides_only_what_it_gives(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    own, frame = {"pixels": "bgr", "order": "bgr", "std": 2}, frame_of("bgr")
    expected = normalized(frame[0], MEAN[::-1], 2)
    assert run_and_expect(convolution(tmp_path / "m.onnx"), "tosa", tmp_path / "out", own, frame, expected)[1] > 90


def tflite_metadata(mean, std):
    """Builds the tables of metadata_schema.fbs from an input's NormalizationOptions up to the root."""
    builder = flatbuffers.Builder()

    def table(offsets, type_of_union=0):
        builder.StartObject(8)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        builder.PrependUint8Slot(0, type_of_union, 0)
        return builder.EndObject()

    def listed(offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    options = table({n: builder.CreateNumpyVector(np.float32([x])) for n, x in enumerate((mean, std))})
    tensor = table({4: listed(table({1: options}, type_of_union=1))})
    builder.Finish(table({3: listed(table({2: listed(tensor)}))}), file_identifier=b"M001")
    return bytes(builder.Output())


def with_metadata(net, content):
    net.model.buffers.append(made(schema.BufferT, data=np.frombuffer(content, np.uint8)))
    net.model.metadata = [made(schema.MetadataT, name=b"TFLITE_METADATA", buffer=len(net.model.buffers) - 1)]
    return net


@pytest.mark.parametrize(
    ("kind", "stored", "steps"),
    [
        (Kind(), lambda x: np.float32(x / 127.5 - 1), 0),
        (Kind("uint8", 1 / 128, 128), lambda x: x, 0),
        (Kind("int8", 1 / 127.5, -1), lambda x: np.int8(x - 128.0), 0),
        (Kind("int8", 1 / 50, 7), lambda x: np.int8(np.rint((x / 127.5 - 1) * 50) + 7), 1),
    ],
)
def test_a_tflite_files_metadata_and_scales_give_the_numbers(kind, stored, steps, tmp_path):
    net, frame = with_metadata(Tflite(), tflite_metadata(127.5, 127.5)), frame_of("bgr", 8, 8)
    x = net.input("image", [1, 8, 8, 3], kind, stored(frame[..., ::-1]))
    pooled = net.op("MAX_POOL_2D", x, name="y", strideH=2, strideW=2, filterHeight=2, filterWidth=2)
    assert_verified(
        converters.convert(net.save(tmp_path / "m.tflite", pooled), "tosa", tmp_path / "out", preprocess="bgr")
    )
    actual = converters.run(tmp_path / "out", {"image": frame})["y"]
    np.testing.assert_allclose(actual.astype(float), net.expected()["y"], atol=steps + 1e-6)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=4), st.integers(0, 200))
def test_damaged_metadata_is_read_or_refused(changes, length):
    content = bytearray(tflite_metadata(1, 2))
    for place, byte in changes:
        content[place % len(content)] = byte
    model = with_metadata(Tflite(), bytes(content[:length])).model
    try:
        assert metadata.normalizations(model, ["image"]).keys() <= {"image"}
    except ConversionError as refusal:
        assert "metadata" in str(refusal)


def test_a_wrong_step_fails_the_check(monkeypatch, tmp_path):
    monkeypatch.setattr("converters.importers.preprocess.steps._channels_of", lambda image: [2, 1, 0])
    report = converters.convert(convolution(tmp_path / "m.onnx"), "tosa", tmp_path / "out", preprocess=RGBA)
    assert (report.verification.status, report.first_wrong.node) == ("failed", "stem")


def test_a_missing_mean_is_pointed_out(tmp_path):
    report = converters.convert(convolution(tmp_path / "m.onnx"), "tosa", tmp_path / "out", preprocess="rgb")
    assert (report.status, codes(report, "warning")) == ("succeeded", ["not_normalized"])


@pytest.mark.parametrize(
    ("preprocess", "said"),
    [
        ({"imgae": {"pixels": "rgb"}}, 'Did you mean "image"'),
        ({"image": {"pixels": "rgb", "maen": 0}}, 'Did you mean "mean"'),
        ({"image": {"mean": MEAN}}, 'give "pixels"'),
        ({"pixels": "rgb", "mean": [123.7, 116.3, 103.5]}, "divide both by 255"),
        ({"pixels": "rgb", "std": [1, 0, 1]}, "above 0"),
        ({"pixels": "rgb", "mean": [0.5, 0.5]}, "one value, or 3"),
        ({"pixels": "rgb", "resize": [480, 640]}, 'give "frame"'),
        ({"pixels": "nv12", "frame": [33, 32]}, "even"),
        ({"sample_rate": 16000}, "can be a waveform"),
        ("yuv", "'nv21'"),
    ],
)
def test_a_mistake_is_named(preprocess, said, tmp_path):
    report = converters.convert(convolution(tmp_path / "m.onnx"), "tosa", tmp_path / "out", preprocess=preprocess)
    assert said in str(report.errors[0])

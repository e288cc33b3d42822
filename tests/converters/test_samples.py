"""Samples as folders and archives of the files that people have, and the accuracy on them."""

import json
import os
import shutil
import sys
import time
import wave
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from scipy.io import wavfile

import converters
from converters.diagnostics import ConversionError
from converters.importers.samples.given import UnreadableSample
from converters.importers.samples.sounds import waveform
from tests.support.checks import assert_verified, codes, onnx_runtime
from tests.support.decoders import decoder
from tests.support.models import Net, floats, integers
from tests.support.photographs import COLOURS, RGBA, colour_classifier, convolution, folder_by_colour, picture

PLAIN = {"pixels": "rgb", "mean": 0, "std": 1 / 255}


def echo(folder, types, **options):
    """Converts a model that returns its inputs, which shows what the samples became."""
    net = Net()
    outputs = [net.Identity(net.input(name, *type), outputs=[f"{name}_out"]) for name, type in types.items()]
    return converters.convert(net.save(folder / "m.onnx", *outputs), "stablehlo", folder / "out", **options)


@pytest.fixture(scope="module")
def pixels_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    assert_verified(echo(folder, {"image": ([1, 24, 32, 3],)}, preprocess=PLAIN))
    return lambda inputs: converters.run(folder / "out", inputs)["image_out"]


def turned(image, path, orientation=6):
    """Pillow's own `exif_transpose` undoes it."""
    undoing = {6: 8, 8: 6}.get(orientation, orientation)
    image = image.copy()
    image.getexif()[0x0112] = undoing
    (exif := Image.Exif())[0x0112] = orientation
    ImageOps.exif_transpose(image).save(path, exif=exif, quality=95)


def turned_with_a_mistyped_tag(image, path):
    (exif := Image.Exif()).update({0x0112: 6, 0x010F: "abc"})
    resolution_as_text = exif.tobytes().replace(b"\x01\x0f\0\2", b"\x01\x1a\0\2")
    image.transpose(Image.ROTATE_90).save(path, exif=resolution_as_text, quality=95)


def with_swapped_primaries(image, path):
    """Saves the picture in a colour space whose red is sRGB's blue."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    Image.fromarray(np.asarray(image)[..., ::-1]).save(path, icc_profile=swapped)


SAVERS = {
    **{f"IMG_000{n}.JPG": partial(turned, orientation=n) for n in range(1, 9)},
    "odd camera.jpg": turned_with_a_mistyped_tag,
    "turned.tif": turned,
    "wide gamut.png": with_swapped_primaries,
    "Übergröße.jpeg": lambda image, path: image.resize((4000, 3000)).save(path),
    "print.Tiff": lambda image, path: image.convert("CMYK").save(path),
    "alpha.PNG": lambda image, path: image.convert("RGBA").save(path),
    "really a png.jpg": lambda image, path: image.save(path, "PNG"),
    "phone.webp": lambda image, path: image.save(path, lossless=True),
    "phone.avif": lambda image, path: image.save(path, quality=95),
    os.fsdecode(b"caf\xe9.bmp"): lambda image, path: image.save(path),
}


@pytest.mark.parametrize("name", SAVERS, ids=ascii)
def test_a_photograph_as_people_save_it_gives_the_same_pixels(name, pixels_of, tmp_path):
    image = picture(width=320, height=240)
    SAVERS[name](image, tmp_path / name)
    for stray in ("._IMG_0001.JPG", ".DS_Store", "Thumbs.db", "README.txt"):
        (tmp_path / stray).write_bytes(b"\0\5\26\7")
    assert np.abs(pixels_of(tmp_path)[0] - image.resize((32, 24), Image.BICUBIC)).mean() < 1.5


def test_sixteen_bit_gray_is_not_clipped(pixels_of, tmp_path):
    gray = np.asarray(picture(width=32, height=24).convert("L"))
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "scan.png")
    np.testing.assert_allclose(pixels_of(tmp_path / "scan.png")[0, ..., 1], gray, atol=1e-3)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_gives_what_its_folder_does(kind, pixels_of, tmp_path):
    folder = folder_by_colour(tmp_path / "photos", 2)
    archive = shutil.make_archive(tmp_path / "upload", kind, tmp_path, "photos")
    from_folder = pixels_of(folder)
    assert from_folder.shape == (6, 1, 24, 32, 3)
    np.testing.assert_array_equal(pixels_of(archive), from_folder)


def test_every_unreadable_photograph_is_named(pixels_of, tmp_path):
    folder_by_colour(tmp_path, 2)
    (cut := tmp_path / "red/IMG_0.JPG").write_bytes(cut.read_bytes()[:700])
    (tmp_path / "blue/page.jpg").write_text("<html>")
    Image.fromarray(floats(8, 8)).save(tmp_path / "green/depth.tif")
    with pytest.raises(ConversionError) as refusal:
        pixels_of(tmp_path)
    assert [x.message.split('"')[1] for x in refusal.value.diagnostics] == [
        "blue/page.jpg",
        "green/depth.tif",
        "red/IMG_0.JPG",
    ]


def test_images_without_preprocess_are_refused_with_an_example_that_works(tmp_path):
    model, photos = colour_classifier(tmp_path / "m.onnx"), folder_by_colour(tmp_path / "photos", 1)
    (refusal,) = converters.convert(model, "tosa", tmp_path / "out", inputs=photos).errors
    example, _ = json.JSONDecoder().raw_decode(refusal.hint.partition("preprocess=")[2])
    (photos / "raw.DNG").touch()
    assert_verified(report := converters.convert(model, "tosa", tmp_path / "out", inputs=photos, preprocess=example))
    assert codes(report, "warning") == ["samples_skipped"]


@pytest.mark.parametrize("shape", [(1, 32, 32, 3), (5, 32, 32, 3), (32, 32, 3)])
def test_an_array_with_its_channels_last_is_named_as_such(shape, tmp_path):
    report = converters.convert(convolution(tmp_path / "m.onnx"), "tosa", tmp_path, inputs={"image": floats(*shape)})
    assert "has its channels last" in report.errors[0].hint


def test_each_array_file_is_a_sample(tmp_path):
    (tmp_path / "arrays").mkdir()
    for number, row in enumerate(rows := floats(3, 5)):
        np.save(tmp_path / f"arrays/{9 + number}.npy", row.astype(float))
    assert echo(tmp_path, {"x": ([1, 5],)}, inputs=tmp_path / "arrays").verification.samples == 3
    for inputs in (tmp_path / "arrays", shutil.make_archive(tmp_path / "a", "zip", tmp_path / "arrays"), {"x": rows}):
        np.testing.assert_array_equal(converters.run(tmp_path / "out", inputs)["x_out"], rows[:, None])


def tone(rate, seconds=0.25):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def test_recordings_of_any_rate_and_depth_give_the_same_waveform(tmp_path):
    (sounds := tmp_path / "sounds").mkdir()
    wavfile.write(sounds / "float.wav", 16_000, np.float32(tone(16_000)))
    wavfile.write(sounds / "stereo.WAV", 44_100, np.int16(tone(44_100)[:, None] * [40_000, 25_536]))
    wavfile.write(sounds / "bytes.wav", 8000, np.uint8(np.rint(tone(8000) * 128) + 128))
    with wave.open(str(sounds / "studio.wav"), "wb") as file:
        file.setparams((1, 3, 48_000, 0, "NONE", ""))
        file.writeframes(np.int32(tone(48_000, 1) * 2**23).view(np.uint8).reshape(-1, 4)[:, :3].tobytes())
    assert "sample_rate" in echo(tmp_path, {"x": ([1, 5000],)}, inputs=sounds).errors[0].hint
    (tmp_path / "preprocessor_config.json").write_text('{"sampling_rate": 16000}')
    assert_verified(echo(tmp_path, {"x": ([1, 5000],)}, inputs=sounds))
    heard = converters.run(tmp_path / "out", sounds)["x_out"][:, 0]
    assert np.abs(heard[:, 100:3900] - tone(16_000)[100:3900]).max() < 0.01
    assert [bool(one[4000:].any()) for one in heard] == [False, False, False, True]


@settings(max_examples=300)
@given(changes=st.lists(st.tuples(st.integers(0, 43), st.integers(0, 255)), max_size=3), length=st.integers(0, 140))
def test_a_damaged_recording_is_read_or_refused(changes, length, tmp_path_factory):
    wavfile.write(path := tmp_path_factory.getbasetemp() / "damaged.wav", 16_000, integers(np.int16, 40))
    content = bytearray(path.read_bytes())
    for place, byte in changes:
        content[place] = byte
    path.write_bytes(content[:length])
    try:
        assert waveform(path, 16_000).ndim == 1
    except UnreadableSample as refusal:
        assert str(refusal)


def test_texts_go_through_the_models_tokenizer(tmp_path):
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ([1, "length"], np.int64))
    (texts := tmp_path / "reviews.txt").write_bytes(
        "\ufeffHello world\r\n\r\nCafé, and a far longer line than fits\r\n".encode()
    )
    assert "tokenizer.json" in echo(tmp_path, inputs, inputs=texts).errors[0].message
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"), tmp_path)
    assert echo(tmp_path, inputs, inputs=texts, dims={"length": 6}).verification.inputs == "given"
    outputs = converters.run(tmp_path / "out", texts)
    # The ids of BERT's published vocabulary.
    assert outputs["input_ids_out"][:, 0].tolist() == [[101, 7592, 2088, 102, 0, 0], [101, 7668, 1010, 1998, 1037, 102]]
    assert outputs["attention_mask_out"].sum(-1).ravel().tolist() == [4, 6]


@pytest.mark.extended
def test_texts_are_a_language_models_prompts(tmp_path):
    model = decoder(tmp_path, layers=1)
    vocabulary = {"model": {"type": "WordLevel", "vocab": {"?": 0, "a": 5, "b": 9}, "unk_token": "?"}}
    (tmp_path / "tokenizer.json").write_text(
        json.dumps(vocabulary | {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}})
    )
    (texts := tmp_path / "prompts.txt").write_text("a b a\nb b\n")
    report = converters.convert(model, "stablehlo", tmp_path / "out", inputs=texts, llm=True, context_length=16)
    assert (report.verification.status, report.verification.prompt_tokens) == ("passed", 5)
    by_ids = converters.run(tmp_path / "out", {"input_ids": np.array([[9, 9]])})["logits"]
    np.testing.assert_array_equal(converters.run(tmp_path / "out", texts)["logits"][1:], by_ids)


def accuracy_on(folder, names=tuple(COLOURS), files=(), batch=1, **options):
    """One of the twelve photographs lies in the wrong folder."""
    photos = folder_by_colour(folder / "photos", 4, names)
    (photos / names[0] / "IMG_0.JPG").rename(photos / names[1] / "stray.jpg")
    for name, text in dict(files).items():
        (folder / name).write_text(text)
    model = colour_classifier(folder / "m.onnx", batch)
    assert_verified(
        report := converters.convert(model, "tosa", folder / "out", inputs=photos, preprocess=RGBA, **options)
    )
    return report


@pytest.mark.parametrize(
    ("names", "files", "batch"),
    [
        (tuple(COLOURS), {}, 1),
        (("0", "001_grass", "2"), {}, 5),
        (("a/blue", "b/green", "b/red"), {}, 1),
        (("sky", "grass", "fire"), {"photos/labels.txt": "0 sky\n1 grass\n2 fire\n"}, 1),
        (
            ("Sky", "fresh_grass", "n01234567"),
            {"photos/labels.txt": "sky\r\nlawn, fresh grass\r\nn01234567 rose\r\n"},
            1,
        ),
        (("sky", "grass", "rose"), {"config.json": '{"id2label": {"0": "sky", "1": "grass", "2": "rose"}}'}, 1),
    ],
)
def test_a_folder_for_each_class_gives_the_accuracy(names, files, batch, tmp_path):
    accuracy = accuracy_on(tmp_path, names, files, batch).accuracy
    assert (accuracy.samples, accuracy.agreement, accuracy.source.top5) == (12, 1, None)
    assert accuracy.source.top1 == accuracy.artifact.top1 == round(11 / 12, 6)


def test_folders_that_are_no_classes_give_only_the_agreement(tmp_path):
    report = accuracy_on(tmp_path, ("2024", "2025"), quantize="int8")
    assert (report.accuracy.source, report.accuracy.agreement, "no_labels" in codes(report, "warning")) == (
        None,
        1,
        True,
    )
    assert report.accuracy.differing and not [*(tmp_path / "out").rglob("*.jpg"), *report.pictures]


def test_an_array_of_labels_gives_top_1_and_top_5_of_both(tmp_path):
    net, rows, labels = Net(), floats(300, 16), np.arange(300) % 40
    model = net.save(tmp_path / "m.onnx", net.Gemm(net.input("x", [1, 16]), floats(16, 40), outputs=["logits"]))
    report = converters.convert(
        model, "stablehlo", tmp_path / "out", inputs={"x": rows, "labels": labels}, quantize="int8"
    )
    source, artifact = (
        np.vstack([onnx_runtime(path, {"x": row[None]})["logits"] for row in rows])
        for path in (model, tmp_path / "out/model.quantized.onnx")
    )
    for scores, reported in ((source, report.accuracy.source), (artifact, report.accuracy.artifact)):
        hits = np.argsort(-scores, 1, kind="stable")[:, :5] == labels[:, None]
        assert (reported.top1, reported.top5) == pytest.approx((hits[:, 0].mean(), hits.any(1).mean()), abs=1e-6)
    differing = np.flatnonzero(source.argmax(1) != artifact.argmax(1))
    assert differing.size and report.accuracy.agreement == pytest.approx(1 - len(differing) / 300, abs=1e-6)
    assert report.accuracy.differing[0].index in differing
    assert report.accuracy.measured_on.startswith("the artifact")


def test_labels_split_an_open_batch_and_apply_to_the_logits(tmp_path):
    net, labels = Net(), np.arange(6) % 3
    latent = net.Neg(net.input("x", ["n", 3]), outputs=["latent"])
    model = net.save(tmp_path / "m.onnx", latent, net.Neg(latent, outputs=["logits"]))
    report = converters.convert(model, "tosa", tmp_path / "out", inputs={"x": np.eye(3)[labels], "labels": labels})
    assert (report.inputs[0].shape, report.accuracy.samples, report.accuracy.artifact.top1) == ([1, 3], 6, 1)


def peak_memory(*command):
    """Returns the most memory that the command's processes held at once."""
    process, peak = psutil.Popen([sys.executable, "-m", "lowerdeck", *map(str, command)]), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(x.memory_full_info().pss for x in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    assert process.returncode == 0
    return peak


@pytest.mark.extended
def test_calibrating_on_ten_times_the_photographs_takes_no_more_memory(tmp_path):
    net, peaks = Net(), []
    x = net.Conv(net.input("image", [1, 3, 320, 320]), floats(16, 3, 8, 8) / 10, strides=[8, 8])
    model = net.save(tmp_path / "m.onnx", net.Flatten(net.GlobalAveragePool(net.Relu(x)), outputs=["logits"]))
    for each in (34, 334):
        photos, options = folder_by_colour(tmp_path / str(each), each), f"preprocess={json.dumps(RGBA)}"
        flags = "--inputs", photos, "--option", options, "--option", "quantize=int8"
        peaks.append(peak_memory("convert", model, "--target", "stablehlo", "--out", tmp_path / "out", *flags))
    assert peaks[1] - peaks[0] < 40e6  # The further photographs are 370 MB as bytes.

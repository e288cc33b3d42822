import gzip
import io
import tarfile
import tempfile
import zipfile
from pathlib import Path

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
from converters.diagnostics import ConversionError
from converters.formats.members import models_in
from converters.limits import ModelLimits, limited_by
from tests.support.checks import assert_verified, codes


class Link(str):
    pass


def archive_of(kind, files):
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED)
        if kind == "zip"
        else tarfile.open(None, f"w:{kind}", buffer) as archive
    ):
        for name, data in files.items():
            if kind == "zip":
                info = zipfile.ZipInfo(name)
                info.external_attr = (0o120777 if isinstance(data, Link) else 0o100644) << 16
                archive.writestr(info, data, zipfile.ZIP_DEFLATED)
            elif isinstance(data, Link):
                (info := tarfile.TarInfo(name)).type, info.linkname = tarfile.SYMTYPE, data
                archive.addfile(info)
            else:
                (info := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


@pytest.fixture
def convert(tmp_path):
    def convert(data, **options):
        (tmp_path / "upload").write_bytes(data)
        return converters.convert(tmp_path / "upload", "tosa", tmp_path / "out", **options)

    return convert


@pytest.fixture(scope="module")
def parts(split_model):
    return split_model.read_bytes(), split_model.with_suffix(".onnx_data").read_bytes()


@pytest.mark.parametrize(
    ("kind", "slash"), [("zip", "/"), ("zip", "\\"), ("", "/"), ("gz", "/"), ("bz2", "/"), ("xz", "/")]
)
def test_a_model_is_found_among_what_real_archives_hold(convert, parts, kind, slash):
    files = {"./my export/onnx/Model.ONNX": parts[0], "./my export/onnx/model.onnx_data": parts[1]}
    strays = "__MACOSX/my export/._Model.onnx", "my export/onnx/._Model.onnx", ".DS_Store", "my export/data.pkl"
    files |= dict.fromkeys((*strays, "my export/.cache/old.onnx", "README.md"), b"stray")
    assert_verified(convert(archive_of(kind, {name.replace("/", slash): data for name, data in files.items()})))


@pytest.mark.parametrize("kind", ["zip", ""])
def test_links_within_the_archive_are_followed(convert, parts, kind):
    links = {"snapshot/model.onnx": Link("../blobs/1"), "snapshot/model.onnx_data": Link("../blobs/2")}
    assert_verified(convert(archive_of(kind, links | {"blobs/1": parts[0], "blobs/2": parts[1]})))


def test_one_gzipped_model(convert, example):
    assert_verified(convert(gzip.compress(example.read_bytes())))


def test_among_several_models_the_user_chooses(convert, example):
    data = archive_of("zip", {"m/model.onnx": b"x", "m/model_int8.onnx": example.read_bytes()})
    (found,) = convert(data).errors
    assert (found.code, "m/model_int8.onnx" in found.message) == ("ambiguous_archive", True)
    assert_verified(convert(data, archive_member="model_int8.onnx"))
    assert "m/model_int8.onnx" in convert(data, archive_member="../model_int8.onnx").errors[0].hint


def test_a_language_models_decoder_is_found_in_a_folder_or_an_archive(tmp_path):
    stems = "encoder_model", "decoder_model", "decoder_model_merged"
    names = [f"onnx/{stem}{variant}.onnx" for stem in stems for variant in ("", "_fp16")]
    names += ["out/model.onnx", "out/manifest.json", "out/report.json"]
    for name in names:
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "repo" / name).touch()
    (tmp_path / "repo.zip").write_bytes(archive_of("zip", dict.fromkeys(names[:6], b"")))
    for upload in ("repo", "repo.zip"):
        for member, variant in ((None, ""), ("encoder_model_fp16.onnx", "_fp16")):
            (found,) = models_in(tmp_path / upload, tmp_path / "repo", member, [".onnx"], llm=True)
            assert found == tmp_path / f"repo/onnx/decoder_model_merged{variant}.onnx"


@pytest.mark.parametrize("kind", ["zip", ""])
def test_nothing_leads_outside(convert, parts, tmp_path, kind):
    (outside := tmp_path / "outside").write_bytes(parts[1])
    for files in (
        {"a/../../outside": b"x"},
        {str(outside): b"x"},
        {"model.onnx_data": Link(outside)},
        {"model.onnx_data": Link("../outside")},
        {"up": Link(".."), "up/outside": b"x"},
    ):
        assert codes(convert(archive_of(kind, {"model.onnx": parts[0], **files}))) == ["unsafe_archive"]
    assert outside.read_bytes() == parts[1]


@pytest.mark.parametrize("place", ["sparse attribute", "function default", "graph list"])
def test_external_data_is_checked_wherever_a_tensor_can_stand(convert, example, place):
    tensor = onnx.TensorProto(name="t", dims=[1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="../secret")
    model = onnx.load(example)
    if place == "sparse attribute":
        model.graph.node[0].attribute.add(name="a").sparse_tensor.values.CopyFrom(tensor)
    elif place == "function default":
        model.functions.add(name="f").attribute_proto.add(name="a").t.CopyFrom(tensor)
    else:
        model.graph.node[0].attribute.add(name="a").graphs.add().initializer.append(tensor)
    assert codes(convert(model.SerializeToString())) == ["unsafe_external_data"]


@pytest.mark.parametrize("kind", ["zip", "gz", "gzip alone"])
def test_a_bomb_is_refused(convert, kind):
    data = gzip.compress(b"\x08" * (3 << 20)) if kind == "gzip alone" else archive_of(kind, {"m.onnx": bytes(3 << 20)})
    with limited_by(ModelLimits(max_unpacked_mb=2, max_archive_files=2)):
        assert "LOWERDECK_MAX_UNPACKED_MB" in convert(data).errors[0].hint
        assert (
            "2 files"
            in convert(archive_of(kind.replace("gzip alone", ""), dict.fromkeys("abc", b""))).errors[0].message
        )


@settings(max_examples=300)
@given(kind=st.sampled_from(["zip", "", "gz", "bz2", "xz"]), data=st.data())
def test_a_damaged_archive_is_a_refusal(kind, data):
    damaged = bytearray(archive_of(kind, {"a/m.onnx": b"model" * 20, "a/w": Link("m.onnx")})[:2200])
    for _ in range(data.draw(st.integers(0, 3))):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with tempfile.TemporaryDirectory() as name:
        (upload := Path(name, "upload")).write_bytes(damaged[: len(damaged) - data.draw(st.integers(0, 40))])
        try:
            assert models_in(upload, Path(name, "in/side"), None, [".onnx"])[0].is_file()
        except ConversionError as refusal:
            assert refusal.diagnostics[0].hint
        assert {path.name for path in Path(name).glob("in/*")} <= {"side"}

"""Weights are mapped and streamed, never copied whole; long graphs need no recursion."""

import hashlib
import io
import resource
import tracemalloc
from contextlib import suppress

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxlib.mlir.dialects import stablehlo
from onnx import numpy_helper

import converters
from converters.formats import streaming
from converters.formats.onnx import skeleton
from converters.formats.onnx.loading import stored_tensors
from converters.targets.stablehlo.portable import Weights
from converters.targets.tosa import flatbuffer
from tests.support.checks import assert_like_runtime, assert_verified, codes
from tests.support.marks import quick_on
from tests.support.models import Net, floats, integers


@settings(max_examples=200)
@given(st.lists(st.sampled_from([1, 2, 3, 9, 70]), max_size=3), st.randoms(), st.sampled_from(["f4", "f2", "i8"]))
def test_pieces_are_the_arrays_bytes(shape, random, dtype):
    array = np.asarray(floats(*shape) * 100)[(*(slice(None, None, random.choice([1, 1, -1, 2])) for _ in shape), ...)]
    array = np.broadcast_to(array, (random.choice([1, 3]), *array.shape))
    array = array.transpose(random.sample(range(array.ndim), array.ndim))
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"_PIECE_BYTES": 64, "_SLAB_BYTES": 512, "_TILE": 4}.items():
            patch.setattr(streaming, name, size)
        streaming.write_array(file := io.BytesIO(), array, np.dtype(dtype))
    assert file.getvalue() == array.astype(dtype).tobytes()


@given(st.lists(st.sampled_from([0, 1, 5000, streaming.LARGE_BYTES, 700_000]), max_size=12))
def test_a_file_is_hashed_as_it_is_written(tmp_path, sizes):
    parts = [np.random.default_rng(n).bytes(size) for n, size in enumerate(sizes)]
    with streaming.hashed_file(tmp_path / "file") as file:
        for part in parts:
            file.write(part)
    assert (tmp_path / "file").read_bytes() == b"".join(parts)
    assert (file.size, file.digest.digest()) == (sum(sizes), hashlib.sha256(b"".join(parts)).digest())


def small_model_bytes():
    net = Net()
    x = net.Add(net.feed(floats(12)), floats(12, seed=1))
    x = net.Mul(x, net.Constant(value=numpy_helper.from_array(floats(12, seed=2))))
    return net.model(net.Sub(x, floats(1))).SerializeToString()


def parsed(data):
    with suppress(DecodeError):
        return onnx.ModelProto.FromString(data)


def with_weights_put_back(data):
    if model := parsed(skeleton.without_weights(memoryview(data))):
        for tensor in stored_tensors(model):
            where = {entry.key: entry.value for entry in tensor.external_data}
            if where.get("location") == skeleton.OWN_FILE:
                tensor.raw_data = data[int(where["offset"]) :][: int(where["length"])]
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
    return model


@settings(max_examples=1500)
@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 2), st.binary(max_size=2)), max_size=3), st.booleans())
def test_lifting_the_weights_out_of_damaged_files_agrees_with_protobuf(edits, twice):
    data = bytearray(small_model_bytes() * (1 + twice))  # Protobuf merges a message that follows another.
    for place, removed, added in edits:
        data[place : place + removed] = added
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(skeleton, "_LARGE_BYTES", 40)
        assert with_weights_put_back(bytes(data)) == parsed(bytes(data))
        assert edits or skeleton.without_weights(memoryview(data)).count(skeleton.OWN_FILE.encode()) == 2 + 2 * twice


@quick_on("tosa")
def test_no_copy_of_the_weights_is_made(target, tmp_path):
    net = Net()
    x = net.feed(floats(4, 1024))
    for seed in range(16):
        x = net.Gemm(x, floats(1024, 1024, seed=seed), transB=seed % 2)
    model = net.save(tmp_path / "m.onnx", x)
    converters.convert(model, target, tmp_path / "out", verify=False)  # For the imports.
    tracemalloc.start()
    report = converters.convert(model, target, tmp_path / "out", verify=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.status == "succeeded" and peak < model.stat().st_size / 2
    for artifact in report.artifacts:
        assert artifact.sha256 == hashlib.sha256((tmp_path / "out" / artifact.name).read_bytes()).hexdigest()


def test_more_external_tensors_than_file_descriptors(tmp_path):
    net = Net()
    x = net.feed(floats(300))
    for seed in range(600):
        x = net.Add(x, floats(300, seed=seed))
    onnx.save(net.model(x), model := tmp_path / "m.onnx", save_as_external_data=True)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        assert_verified(converters.convert(model, "tosa", tmp_path / "out"))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def many_constants(dtype, kinds):
    """Of one shape, with some alike, and some all one number: the numbers that would stand in first."""
    net, size = Net(), streaming.LARGE_BYTES + 1
    x = net.feed(integers("int8", size).astype(dtype))
    for kind in kinds:
        array = integers("int8", size, seed=kind).astype(dtype)
        if kind < 3:
            array = np.full(size, kind, f"u{array.itemsize}").view(dtype)
        elif kind < 6:  # Alike but for one element.
            array = np.where(np.arange(size) == 1, kind, 1).astype(dtype)
        x = net.Sub(array, x)
    return net, x


@settings(max_examples=12)
@given(
    st.sampled_from(["int8", "uint8", "float16", "float32", "int64"]),
    st.lists(st.integers(0, 9), min_size=1, max_size=10),
    st.sampled_from(["0.9.0", "1.0.0", stablehlo.get_current_version()]),
)
def test_the_portable_artifact_is_what_jaxlib_makes_of_the_text(tmp_path, dtype, kinds, version):
    net, y = many_constants(dtype, kinds)
    converters.convert(net.save(tmp_path / "m.onnx", y), "stablehlo", tmp_path, verify=False, version=version)
    expected = stablehlo.serialize_portable_artifact_str((tmp_path / "model.stablehlo.mlir").read_bytes(), version)
    assert (tmp_path / "model.stablehlo.mlirbc").read_bytes() == expected


@pytest.mark.extended
def test_more_tensors_of_bytes_than_a_byte_has_values():
    assert_like_runtime(*many_constants("int8", range(270)), "stablehlo")


def test_verification_holds_the_text_to_the_portable_artifact(tmp_path, monkeypatch):
    net, y = many_constants("float32", [7])
    write_into = Weights.write_into

    def slightly_off(self, bytecode, file):
        self._arrays = {key: bits ^ 1 for key, bits in self._arrays.items()}
        write_into(self, bytecode, file)

    monkeypatch.setattr(Weights, "write_into", slightly_off)
    report = converters.convert(net.save(tmp_path / "m.onnx", y), "stablehlo", tmp_path, diagnose_seconds=0)
    assert codes(report) == ["artifact_rejected"] and "different programs" in report.errors[0].message


@pytest.mark.parametrize("most_bytes", [2**31 - 1, 20_000], ids=["inside", "as over 2 GB"])
@pytest.mark.parametrize("most_tensors", [4096, 3])
def test_each_layout_of_the_flatbuffer(monkeypatch, most_bytes, most_tensors):
    monkeypatch.setattr(flatbuffer, "_MOST_BYTES", most_bytes)
    monkeypatch.setattr(flatbuffer, "_MOST_TENSORS", most_tensors)
    net, size = Net(), streaming.LARGE_BYTES + 3
    x = net.Mul(net.feed(floats(2, size)), floats(2, 1))
    x = net.Where(floats(size) > 0, x, floats(size, 2).T)
    half = net.Add(net.Cast(x, to=onnx.TensorProto.FLOAT16), floats(size, dtype=np.float16))
    assert_like_runtime(net, [net.Reshape(x, [size, 2]), half], "tosa", tolerance=2e-3)


@pytest.mark.extended
@quick_on("tosa")
def test_a_chain_far_longer_than_the_recursion_limit(target, tmp_path):
    net = Net()
    x = net.feed(floats(4))
    for _ in range(1200):
        x = net.Mul(net.Sin(x), np.float32(1.1))
    is_quick = target != "stablehlo"  # XLA takes minutes over so long a chain.
    report = converters.convert(net.save(tmp_path / "m.onnx", x), target, tmp_path, verify=is_quick)
    assert (report.status, report.verification.status) == ("succeeded", "passed" if is_quick else "skipped")

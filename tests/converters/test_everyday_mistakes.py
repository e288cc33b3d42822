"""Files and options as people really write them."""

import codecs
import os
import shutil

import numpy as np
import pytest

import converters
from tests.support.checks import assert_verified, codes
from tests.support.marks import quick_on
from tests.support.models import Net, floats
from tests.support.servers import lowerdeck


@pytest.mark.parametrize("source", ["stablehlo", "tosa"])
def test_mlir_with_a_byte_order_mark(tmp_path, example, source):
    converters.convert(example, source, tmp_path / "module", verify=False)
    text = (tmp_path / f"module/model.{source}.mlir").read_bytes()
    (tmp_path / "saved.mlir").write_bytes(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"))
    assert_verified(converters.convert(tmp_path / "saved.mlir", "tosa", tmp_path / "out"))


@pytest.mark.parametrize("options", [{"tolerance": True}, {"diagnose_seconds": False}, {"dims": {"batch": True}}])
def test_a_boolean_is_no_number(tmp_path, example, options):
    assert codes(converters.convert(example, "tosa", tmp_path, **options)) == ["invalid_option"]


def test_an_unnamed_sample_is_blamed_on_its_name(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Relu(net.input("image", ["batch", "width"])))
    np.savez(tmp_path / "in.npz", floats(1, 4))
    report = converters.convert(model, "tosa", tmp_path / "out", inputs=tmp_path / "in.npz")
    assert set(codes(report)) == {"invalid_inputs"}
    assert ("arr_0" in report.errors[0].message, "'image'" in report.errors[0].hint) == (True, True)


def test_nodes_with_one_name_are_told_apart(tmp_path):
    net = Net()
    model = net.save(
        tmp_path / "m.onnx", net.Multinomial(net.Relu(net.input("x", [4]), name="n"), name="n", outputs=["y"])
    )
    assert [found.node for found in converters.convert(model, "tosa", tmp_path / "out").errors] == ["n#1"]


@quick_on("hexagon")
@pytest.mark.parametrize("remote", [False, True])
def test_paths_that_are_not_utf_8(tmp_path, split_model, request, target, remote):
    folder = shutil.copytree(split_model.parent, tmp_path / os.fsdecode(b"caf\xe9"))
    model = (folder / "model.onnx").rename(folder / os.fsdecode(b"mod\xe8le.onnx"))
    where = ("--server", request.getfixturevalue("server").url) if remote else ()
    done = lowerdeck("convert", model, "--target", target, "--out", folder / "out", *where, errors="replace")
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stdout + done.stderr
    assert_verified(converters.report.Report.load(folder / "out"))

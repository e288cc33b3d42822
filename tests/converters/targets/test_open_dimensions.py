"""dynamic=true: one StableHLO artifact for every size."""

import numpy as np
import pytest

import converters
from converters.diagnostics import ConversionError
from converters.ir.symbols import Size
from converters.targets.stablehlo.open_shapes import OpenShapeEmitter
from tests.converters.importers.test_control_flow import recurrent
from tests.support import networks
from tests.support.checks import assert_same, assert_verified, onnx_runtime
from tests.support.iree import run_on_iree
from tests.support.marks import extended
from tests.support.models import Net, floats


def convert(model, out, **options):
    return converters.convert(model, "stablehlo", out, dynamic=True, **options)


@pytest.mark.extended
def test_minilm_converts_once_and_runs_at_any_size(tmp_path):
    assert_verified(report := convert(model := networks.minilm(), tmp_path))
    assert report.outputs[0].symbolic_shape == ["batch_size", "sequence_length", 384]
    assert (report.constraints, len(report.verification.sizes)) == (["sequence_length <= 512"], 4)

    def tokens(*shape):
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        return {"input_ids": ids, "attention_mask": (ids % 7 > 0).astype(int), "token_type_ids": ids % 2}

    assert_same(converters.run(tmp_path, feeds := tokens(5, 23)), onnx_runtime(model, feeds), 1e-4)
    with pytest.raises(ConversionError, match="sequence_length <= 512"):
        converters.run(tmp_path, tokens(1, 513))


def image_network(net):
    x = net.input("x", ["n", 3, "h", "w"])
    small = net.MaxPool(net.Relu(net.Conv(x, floats(4, 3, 3, 3), pads=[1] * 4)), kernel_shape=[2, 2], strides=[2, 2])
    smooth = net.AveragePool(small, kernel_shape=[3, 3], pads=[1] * 4)
    joined = net.Concat(x, net.ConvTranspose(smooth, floats(4, 2, 2, 2), strides=[2, 2]), axis=1)
    return [joined, net.Flatten(net.GlobalAveragePool(joined)), net.Reshape(small, [0, 4, -1])], {"x": (3, 3, 6, 10)}


def upsampling(net):
    x, guide = net.input("x", ["n", 2, "h", "w"]), net.input("guide", ["n", 2, "height", "width"])
    outputs = []
    for convention in ("half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"):
        linear = {"mode": "linear", "coordinate_transformation_mode": convention}
        outputs += [
            net.Resize(x, "", np.float32([1, 1, 2, 3]), **linear),
            net.Resize(x, "", "", net.Shape(guide), **linear),
        ]
        for rounding in ("floor", "round_prefer_ceil") if convention != "align_corners" else ():
            outputs += [
                net.Resize(x, "", np.float32([1, 1, 2, 4]), nearest_mode=rounding, **linear | {"mode": "nearest"})
            ]
    return outputs, {"x": (3, 2, 5, 4), "guide": (3, 2, 1, 11)}


def decoding_step(net):
    new, past = net.input("new", ["b", "s", 4]), net.input("past", ["b", "p", 4])
    keys, mask = net.Concat(past, new, axis=1), net.input("mask", ["b", "p + s"])
    scores = net.Add(net.MatMul(new, net.Transpose(keys, perm=[0, 2, 1])), net.Unsqueeze(mask, [1]))
    length = net.Squeeze(net.Shape(keys, start=1, end=2))
    positions = net.Cast(net.Range(net.Squeeze(net.Shape(past, start=1, end=2)), length, np.array(1)), to=1)
    outputs = [net.Softmax(net.Trilu(scores, np.array(1), upper=0)), positions, net.CumSum(mask, np.array(1))]
    outputs += [
        net.Slice(keys, [-1], [-(2**63)], [1], [-2]),
        net.Gather(keys, np.array(-1), axis=1),
        net.ArgMax(keys, axis=1),
    ]
    return outputs, {"new": (3, 2, 4), "past": (3, 5, 4), "mask": (3, 7)}


def sequence_model(net):
    outputs = recurrent(net, "LSTM", 5, direction="bidirectional", extras=False)
    for dim, name in zip(net.inputs[0].type.tensor_type.shape.dim, ("steps", "batch"), strict=False):
        dim.dim_param = name
    return outputs, {"x0": (9, 4, 5)}


@pytest.mark.parametrize("build", [image_network, extended(upsampling), decoding_step, extended(sequence_model)])
def test_other_sizes_than_those_verified(build, tmp_path):
    outputs, shapes = build(net := Net())
    assert_verified(report := convert(model := net.save(tmp_path / "m.onnx", *outputs), tmp_path / "out"))
    assert len(report.verification.sizes) == 3
    feeds = {name: floats(*shape) for name, shape in shapes.items()}
    assert_same(converters.run(tmp_path / "out", feeds), onnx_runtime(model, feeds))
    if build is image_network:
        assert "2*floordiv(h, 2) == h" in report.constraints
        with pytest.raises(ConversionError, match="== h"):
            converters.run(tmp_path / "out", {"x": floats(1, 3, 7, 10)})
    if build is decoding_step:
        with pytest.raises(ConversionError, match="axes of size"):
            converters.run(tmp_path / "out", feeds | {"mask": floats(3, 8)})


def test_options_bind_some_dimensions_and_names_stay_text(tmp_path):
    net = Net()
    x = net.input("x", ['a"{0}\n', "b", None])
    y = net.Add(x, net.Slice(x, [0], [100], [0]))
    report = convert(net.save(tmp_path / "m.onnx", y), tmp_path, dims={"b": 3}, inputs={"x": floats(1, 3, 5)})
    assert_verified(report)
    assert report.inputs[0].symbolic_shape == ['"a\\"{0}\\n"', 3, "x_2"]
    assert (report.verification.sizes[0], len(report.constraints)) == ({'a"{0}\n': 1, "x_2": 5}, 1)


def test_a_node_that_needs_a_number_names_the_dimension_to_bind(tmp_path):
    net = Net()
    y = net.Resize(net.input("x", ["n", "length"]), "", np.float32([1, 1.5]), name="edge")
    (found,) = convert(model := net.save(tmp_path / "m.onnx", y), tmp_path).errors
    assert (found.node, found.code, found.hint) == ("edge", "unbound_dimension", "Bind it: --dim length=N.")
    assert_verified(convert(model, tmp_path, dims={"length": 5}))


def test_an_empty_result_keeps_its_other_dimensions_open(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Slice(net.input("x", ["n", 3]), [0], [0], [1]))
    assert_verified(report := convert(model, tmp_path))
    assert (report.constraints, len(report.verification.sizes)) == ([], 3)


@pytest.mark.parametrize(("start", "end", "step"), [(20, 4, -3), (5, 99, 2)])
def test_a_slice_may_be_empty_at_some_sizes(start, end, step, tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Slice(net.input("x", [2, "n"]), [start], [end], [1], [step]))
    assert_verified(convert(model, tmp_path))
    for feeds in ({"x": floats(2, n)} for n in (1, 5, 6, 30)):
        assert_same(converters.run(tmp_path, feeds), onnx_runtime(model, feeds))


def test_an_artifact_that_is_right_at_one_size_only_fails(tmp_path, monkeypatch):
    sizes = OpenShapeEmitter.sizes

    def frozen(self, given):
        return sizes(self, [64 if isinstance(x, Size) and len(given) == 1 else x for x in given])

    net = Net()
    model = net.save(tmp_path / "m.onnx", net.ReduceMean(net.input("x", [2, "n"]), [1]))
    monkeypatch.setattr(OpenShapeEmitter, "sizes", frozen)
    report = convert(model, tmp_path)
    assert report.verification.status == "failed"
    assert "differs from the source at n=1:" in report.verification.reason


@pytest.mark.extended
def test_iree_compiles_open_dimensions(tmp_path):
    net = Net()
    x = net.Conv(
        net.input("x", ["batch", 4, "height", "width"]), floats(4, 2, 3, 3), pads=[1] * 4, strides=[2, 2], group=2
    )
    x = net.Conv(net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), floats(4, 1, 3, 3), pads=[1] * 4, group=4)
    x = net.Pad(net.Resize(x, "", np.float32([1, 1, 2, 2])), net.Shape(x), np.float32(1), [2, 3])
    rows = net.Transpose(net.Reshape(x, [0, 4, -1]), perm=[0, 2, 1])
    flat = net.Reshape(net.MatMul(rows, floats(4, 5)), [-1])
    model = net.save(tmp_path / "m.onnx", net.Reshape(net.Relu(flat), [5, -1]))
    assert_verified(converters.convert(model, "stablehlo", tmp_path, dynamic=True, for_iree=True))
    actual = run_on_iree(tmp_path / "model.stablehlo.mlir", "stablehlo", image := floats(3, 4, 10, 7))
    np.testing.assert_allclose(actual, *onnx_runtime(model, {"x": image}).values(), rtol=1e-4, atol=1e-4)


def test_a_decoder_with_a_cache_keeps_every_dimension_open(tmp_path):
    net, cache = Net(), ["batch", 1, "past_length", 16]
    mask = net.input("attention_mask", ["batch", "total_length"], np.int64)
    last = net.Cast(net.Sub(net.ReduceSum(mask, [1]), [1]), to=6)
    total = net.Cast(net.Gather(net.Shape(mask), np.int64(1)), to=6)
    packed, past = net.input("x", ["batch", "length", 64]), [net.input(name, cache) for name in ("keys", "values")]
    heads = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "domain": "com.microsoft", "outputs": 3}
    outputs = net.GroupQueryAttention(
        packed, "", "", *past, last, total, floats(300, 8), floats(300, 8, seed=1), **heads
    )
    report = convert(model := net.save(tmp_path / "m.onnx", *outputs), tmp_path)
    assert_verified(report)
    assert (report.constraints, min(x["past_length"] for x in report.verification.sizes)) == ([], 0)
    bounds = {"batch": 2, "length": 4, "past_length": 9, "total_length": 10}
    assert_verified(converters.convert(model, "tosa", tmp_path, max_dims=bounds))

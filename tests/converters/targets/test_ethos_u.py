"""The option `accelerator`, and what integer TOSA costs by Vela's own command line."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import ModelT

import converters
from benchmarks.ethos_u_operators import write
from converters.formats.tflite.editing import serialized
from converters.pipeline.recheck import recheck
from tests.converters.importers.tflite.cases import CASES, grid
from tests.support.checks import assert_no_difference, assert_verified, codes, convert_and_run, onnx_runtime
from tests.support.marks import extended
from tests.support.models import Net, floats, integers
from tests.support.quantized import assert_within, real
from tests.support.quantized import grid as onnx_grid
from tests.support.tflite import Kind, Tflite
from tests.support.vela import U55, U85, vela

REFUSED_BY_U55 = {
    *("comparisons-int8", "comparisons-uint8", "comparisons-int16", "orders-int8", "orders-uint8"),  # Booleans.
    *("indexing-int8", "integer_lstms-int8", "square_root-int16"),  # Gathers.
    *("batch_matmul-int16", "integer_svdf-int8", "normalized_integer_lstm-int8", "scales_that_are_not_read-int16"),
}
INTEGER_CASES = [name for name in CASES if name.endswith(("-int8", "-uint8", "-int16"))]
QUICK_CASES = "bilinear-int8", "softmax-int8", "convolutions-uint8", "pools-int16"


def convert(path, **options):
    return converters.convert(path, "tosa", path.with_name("out"), **options)


def buffers_of(path):
    """Returns each buffer's bytes, and its place in the file, since the NPU needs them aligned."""
    content = path.read_bytes()
    buffers = [bytes(x.data) for x in ModelT.InitFromPackedBuf(content).buffers if x.data is not None]
    return [(content.index(data), data) for data in buffers]


def edges_of(path):
    """Returns what an application reads of the inputs and outputs. LiteRT checks the flatbuffer as it loads it."""
    interpreter = Interpreter(str(path))
    details = *interpreter.get_input_details(), *interpreter.get_output_details()
    return [(x["name"], x["shape"].tolist(), x["dtype"], x["quantization"]) for x in details]


@pytest.mark.parametrize("accelerator", [U55, U85])
@pytest.mark.parametrize("name", [name if name in QUICK_CASES else extended(name) for name in INTEGER_CASES])
def test_each_integer_operator_is_placed_and_verified_or_refused_by_node(name, accelerator, tmp_path):
    net = Tflite(7)
    path = net.save(tmp_path / "m.tflite", *CASES[name](net))
    report = convert(path, inputs=net.inputs, accelerator=accelerator, diagnose_seconds=0)
    if accelerator == U55 and name in REFUSED_BY_U55:
        assert set(codes(report)) == {"not_legalizable"} and all(found.node for found in report.errors)
    else:
        assert_no_difference(report)


@pytest.mark.parametrize(
    "name",
    ["RESIZE_BILINEAR-4-centers", "RESIZE_NEAREST_NEIGHBOR-2-centers", "MEAN-12", "CONV_2D-4-4-1", "MUL-constant"],
)
def test_the_exact_form_costs_no_more_than_the_file(name, tmp_path):
    assert_verified(report := convert(path := write(tmp_path, name, "int8", "mid"), profile="int"))
    assert report.verification.outputs[0].max_abs_error == 0 and not (tmp_path / "out/model_vela.tflite").exists()
    assert report.cost.value == vela(tmp_path / "out/model.tosa", tmp_path).cycles <= vela(path, tmp_path).cycles


def test_an_accelerator_gets_velas_output_and_the_cost_of_each_node(tmp_path):
    assert_verified(report := convert(write(tmp_path, "MEAN-12", "int8", "mid"), accelerator=U55))
    theirs, cost = vela(tmp_path / "out/model.tosa", tmp_path, U55), report.cost
    assert buffers_of(tmp_path / "out/model_vela.tflite") == buffers_of(tmp_path / "model_vela.tflite")
    assert codes(report, "warning") == []
    assert (report.options["profile"], cost.unit, U55 in cost.source) == ("int", "cycles", True)
    assert cost.value == theirs.cycles == sum(node.value for node in cost.nodes)
    assert sorted(node.op for node in cost.nodes) == ["CONV_2D", "CONV_2D", "MEAN"]
    assert cost.sram_bytes >= max(node.sram_bytes for node in cost.nodes) >= 16 * 16 * 64
    assert cost.flash_bytes >= max(node.flash_bytes for node in cost.nodes) > 64 * 64 * 0.9


def test_velas_output_has_the_inputs_and_outputs_of_a_tflite_source(tmp_path):
    net = Tflite()
    z, a = net.input("z", [1, 4, 4, 8], Kind("int8", 0.03, 5)), net.input("a", [1, 4, 4, 8], Kind("int8", 0.02, -9))
    results = net.op("SUB", z, a, out=Kind("int8", 0.05, 3), name="y"), net.op("RELU", a, name="b")
    assert_verified(report := convert(path := net.save(tmp_path / "m.tflite", *results), accelerator=U85))
    assert edges_of(tmp_path / "out/model_vela.tflite") == edges_of(path) and codes(report, "warning") == []


def test_velas_output_has_the_scales_that_quantizing_chose(tmp_path):
    net = Net()
    path = net.save(tmp_path / "m.onnx", net.Conv(net.input("x", [1, 3, 8, 8]), floats(8, 3, 3, 3)))
    assert_verified(report := convert(path, accelerator=U55, quantize="int8", inputs={"x": floats(8, 3, 8, 8)}))
    expected = [(x.name, x.shape, np.int8, (x.scale, x.zero_point)) for x in (*report.inputs, *report.outputs)]
    assert edges_of(tmp_path / "out/model_vela.tflite") == expected


def leaky_relu(folder):
    net = Tflite()
    x = net.input("x", [1, 8, 8, 16], Kind("int16", 0.001))
    return net.save(folder / "m.tflite", net.op("LEAKY_RELU", x, alpha=0.2, name="y"))


def test_the_source_is_compiled_where_tosa_has_no_form_as_cheap(tmp_path):
    path = leaky_relu(tmp_path)
    assert_verified(report := convert(path, accelerator=U85))
    assert "compiled_as_written" in codes(report, "warning")
    assert report.cost.value == vela(path, tmp_path).cycles < vela(tmp_path / "out/model.tosa", tmp_path).cycles
    assert [(node.node, node.op) for node in report.cost.nodes] == [("y", "LEAKY_RELU")]
    assert edges_of(tmp_path / "out/model_vela.tflite") == edges_of(path)
    assert "bundle_changed" not in codes(recheck(path, tmp_path / "out", tmp_path / "again"), "warning")


def test_a_source_at_another_size_is_no_candidate(tmp_path):
    path = leaky_relu(tmp_path)
    model = ModelT.InitFromPackedBuf(path.read_bytes())
    for tensor in model.subgraphs[0].tensors:
        tensor.shapeSignature = [-1, 8, 8, 16]
    path.write_bytes(serialized(model))
    assert "compiled_as_written" in codes(convert(path, accelerator=U85), "warning")
    assert_verified(report := convert(path, accelerator=U85, input_shapes={"x": [3, 8, 8, 16]}))
    assert [shape for _, shape, *_ in edges_of(tmp_path / "out/model_vela.tflite")] == [[3, 8, 8, 16]] * 2
    assert "compiled_as_written" not in codes(report, "warning")


def test_only_an_accelerator_gives_up_exactness_and_both_say_so(tmp_path):
    path = write(tmp_path, "TANH", "int16", "mid")
    assert_verified(exact := convert(path, profile="int"))
    (slow,) = (found for found in exact.diagnostics if found.code == "exact_but_slow")
    assert exact.verification.outputs[0].max_abs_error == 0 and exact.inexact_nodes == []
    assert_verified(quick := convert(path, accelerator=U85))
    assert quick.inexact_nodes == [slow.node] and "within_one_step" in codes(quick, "warning")
    assert quick.cost.value < exact.cost.value / 3 and "times the cycles" in slow.message
    assert_verified(recheck(path, tmp_path / "out", tmp_path / "again"))


@pytest.mark.parametrize("op", ["TANH", "LOGISTIC"])
@pytest.mark.parametrize("scale", [2**-12, extended(2**-11), 3.7e-4, extended(2e-5), extended(3e-3)])
def test_a_quick_form_is_within_a_step_on_every_input(op, scale, tmp_path):
    net = Tflite()
    x = net.input("x", [2**16], Kind("int16", scale), np.arange(-(2**15), 2**15))
    report = convert(
        net.save(tmp_path / "m.tflite", net.op(op, x, out=Kind("int16", 2**-15))), accelerator=U55, verify=False
    )
    (actual,), (expected,) = converters.run(tmp_path / "out", net.inputs).values(), net.expected().values()
    assert report.inexact_nodes and np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("function", "scale"),
    [("SiLU", 0.0025), extended("SiLU", 0.02), extended("Gelu", 0.006), extended("HardSwish", 0.002)],
)
def test_a_16_bit_activation_over_a_wide_range_is_one_table_without_bias(function, scale):
    net = Net()
    x = real(net, np.arange(-(2**15), 2**15, dtype=np.int16).reshape(1, 64, 64, 16), scale, 0)
    y = net.Mul(x, net.Sigmoid(x)) if function == "SiLU" else getattr(net, function)(x)
    wide = net.QuantizeLinear(y, *(steps := onnx_grid(0.8 * scale, 0, "int16")))
    evened = net.Mul(net.DequantizeLinear(wide, *steps), np.geomspace(1, 0.05, 16, dtype=np.float32))
    model = net.model(wide, net.QuantizeLinear(evened, *onnx_grid(0.05, -120)))
    report, actual = convert_and_run(model, net.feeds, "tosa", accelerator=U55)
    errors = [np.int64(actual[name]) - expected for name, expected in onnx_runtime(model, net.feeds).items()]
    assert max(np.abs(x).max() for x in errors) <= 1 and np.abs(errors[0].reshape(-1, 512).mean(1)).max() < 0.3
    assert report.cost.value < 8 * 2**16  # Tables for pieces of the range would take over 20 cycles for each element.


def test_a_function_from_int16_to_int8_is_rarely_a_step_off():
    net = Net()
    x = real(net, np.arange(1, 2**15, dtype=np.int16), 2**-15, 0)
    logit = net.Log(net.Div(x, net.Sub(np.float32(1), x)))
    model = net.model(net.QuantizeLinear(logit, *onnx_grid(0.025, -10, "int8")))
    _, actual = convert_and_run(model, net.feeds, "tosa", accelerator=U55)
    (errors,) = (actual[name].astype(int) - want for name, want in onnx_runtime(model, net.feeds).items())
    assert np.abs(errors).max() <= 1 and np.mean(errors != 0) < 0.02


def test_every_node_that_a_u55_lacks_is_named(tmp_path):
    net = Tflite()
    table, rows = net.input("table", [300, 8], grid(net, "int8")), net.input("rows", [3], Kind("int32"), [0, 5, 299])
    wide = net.input("wide", [2, 4, 4], grid(net, "int16"))
    looked_up, product = (
        net.op("GATHER", table, rows, name="lookup"),
        net.op("BATCH_MATMUL", wide, wide, name="product"),
    )
    path = net.save(tmp_path / "m.tflite", looked_up, product, net.op("RELU", table))
    assert {found.node: found.code for found in convert(path, accelerator=U55).errors} == dict.fromkeys(
        ("lookup", "product"), "not_legalizable"
    )
    assert_verified(convert(path, accelerator=U85, inputs=net.inputs))


def test_a_node_that_only_vela_refuses_is_found(tmp_path):
    net = Tflite()
    x = net.op("RELU", net.input("x", [1, 20, 20, 8], grid(net, "int8")))
    window = {"filterHeight": 11, "filterWidth": 11, "strideH": 1, "strideW": 1}
    (found,) = convert(
        net.save(tmp_path / "m.tflite", net.op("AVERAGE_POOL_2D", x, name="pool", **window)), accelerator=U55
    ).errors
    assert (found.node, "Vela can't place it" in found.message) == ("pool", True)


def test_a_layer_that_is_a_step_off_before_exact_ones_is_no_false_alarm(tmp_path):
    assert_verified(report := convert(write(tmp_path, "FULLY_CONNECTED", "int16", "deep")))
    assert report.verification.outputs[0].max_abs_error > 1


@pytest.mark.parametrize("accelerator", [U55, U85])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [("int8", "int8"), extended("int16", "int8"), extended("int16", "int16"), extended("int8", "int16")],
)
def test_resizes_of_every_convention(accelerator, dtype, out_dtype):
    net, outputs = Net(), []
    scale, out_scale = (0.1 if one == "int8" else 4e-4 for one in (dtype, out_dtype))
    x = real(net, integers(dtype, 1, 8, 6, 10), scale, -20 * (dtype == "int8"))
    for sizes in ([12, 20], [24, 40], [11, 37], [3, 5], [6, 30]):
        for convention in ("half_pixel", "asymmetric", "align_corners"):
            for mode, factor in (("linear", 1), ("linear", 0.7), ("linear", 1.6), ("nearest", 1)):
                y = net.Resize(
                    x, "", "", np.int64([1, 8, *sizes]), mode=mode, coordinate_transformation_mode=convention
                )
                outputs.append(
                    net.QuantizeLinear(y, *onnx_grid(out_scale * factor, -20 * (out_dtype == "int8"), out_dtype))
                )
    assert_within(1, net, outputs, accelerator, "integer")


@pytest.mark.parametrize("accelerator", [U55, U85])
def test_a_quantized_network_of_layers_that_an_npu_lacks(accelerator, tmp_path):
    net = Net()
    x = net.Conv(net.input("x", [1, 3, 32, 32]), floats(16, 3, 7, 7) / 9, strides=[4, 4], pads=[3] * 4)
    x = net.PRelu(net.Conv(x, floats(16, 4, 3, 3) / 6, group=4, dilations=[3, 3], pads=[3] * 4), floats(16, 1, 1))
    x = net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x)))
    x = net.DepthToSpace(net.ConvTranspose(x, floats(16, 16, 3, 3) / 4, strides=[3, 3]), blocksize=2)
    y = net.Softmax(net.LayerNormalization(x, floats(48), floats(48, seed=1)))
    samples = {"x": floats(8, 3, 32, 32)}
    assert_verified(
        report := convert(net.save(tmp_path / "m.onnx", y), accelerator=accelerator, quantize="int8", inputs=samples)
    )
    assert report.verification.layers_checked > 5 and "gather" not in (tmp_path / "out/model.tosa.mlir").read_text()

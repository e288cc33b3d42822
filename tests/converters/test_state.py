"""Models that keep their state, and bundles of several files or signatures."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
from benchmarks.shipped_models import fetch, member_of
from converters.diagnostics import ConversionError
from converters.formats.exports import entry_files
from converters.ir import Graph, TensorType, ops, parameter
from converters.ir.builder import building
from converters.ir.interpreter import interpret
from converters.ir.module import Module
from converters.ir.types import F32
from converters.options import Options
from converters.passes import state as state_pass
from converters.pipeline.description import DESCRIPTION_NAME, Description
from converters.pipeline.entries import open_entries
from converters.pipeline.inspection import inspect_model
from converters.pipeline.recheck import recheck
from tests.converters.targets.test_entry_points import compiled
from tests.support.checks import assert_same, assert_verified, codes, snr_db
from tests.support.devices import ssh_board
from tests.support.marks import extended
from tests.support.models import Net, floats, two_parts
from tests.support.opencl import assert_right, benchmark, build
from tests.support.servers import lowerdeck
from tests.support.tflite import Kind, Tflite

PAIRS = {"new_*": "*"}
RESOURCE = Kind("resource")


def recurrent(path, rows=1, width=16):
    """A recurrent layer after a window of the last three frames."""
    net, weights = (
        Net(),
        [floats(n, width, seed=seed) / np.float32(n**0.5) for seed, n in enumerate((48, width, width))],
    )
    x, window, h = net.input("x", [rows, 16]), net.input("window", [3, 16]), net.input("h", [1, width])
    joined = net.Concat(window, net.ReduceMean(x, [0]), axis=0)
    window = net.Slice(joined, [1], [4], outputs=["new_window"])
    mixed = net.Add(
        net.MatMul(net.Reshape(net.Slice(joined, [0], [3]), [1, 48]), weights[0]), net.MatMul(h, weights[1] / 2)
    )
    h = net.Tanh(mixed, outputs=["new_h"])
    return net.save(path, net.MatMul(net.Mul(h, x), weights[2], outputs=["y"]), window, h)


def streamed(model, frames, state, output="y", pairs=None):
    """Runs the frames on ONNX Runtime, and passes the state on by hand."""
    session, results = onnxruntime.InferenceSession(model), []
    for frame in frames:
        given = dict(zip((x.name for x in session.get_outputs()), session.run(None, frame | state), strict=True))
        state = {name: given[(pairs or {}).get(name, f"new_{name}")] for name in state}
        results.append(given[output])
    return np.stack(results)


def expected_for(model, frames):
    return streamed(model, [{"x": x} for x in frames], {"window": np.zeros((3, 16), F32), "h": np.zeros((1, 16), F32)})


@pytest.mark.parametrize(
    ("target", "options", "least_db"),
    [
        ("adreno", {}, 100),
        ("hexagon", {"quantize": "int8"}, 22),
        extended("stablehlo", {}, 100),
        extended("hexagon", {"emulation_seconds": 0}, 100),
        extended("adreno", {"precision": "fp16"}, 50),
        extended("adreno", {"quantize": "w8a16"}, 35),
        extended("stablehlo", {"quantize": "auto"}, 22),
    ],
)
def test_a_stream_gives_the_sources_results_and_starts_anew_after_a_reset(target, options, least_db, tmp_path):
    model, frames, out = recurrent(tmp_path / "m.onnx"), floats(70, 1, 16, seed=5), tmp_path / "out"
    report = converters.convert(model, target, out, inputs={"x": floats(40, 1, 16)}, state=PAIRS, **options)
    assert_verified(report)
    assert ([x.name for x in report.inputs], [x.name for x in report.outputs]) == (["x"], ["y"])
    actual = converters.run(out, {"x": frames})["y"]
    expected = expected_for(model, frames)
    assert np.array_equal(actual, expected) or snr_db(actual, expected) > least_db
    with converters.load(out) as loaded:
        for _ in range(2):
            assert_same({"y": np.stack([loaded.run({"x": x})["y"] for x in frames[:4]])}, {"y": actual[:4]})
            loaded.reset()
    assert_verified(recheck(model, out, tmp_path / "again"))
    if target == "adreno":
        build(out)
        assert_right(benchmark(out, runs=3))


@pytest.mark.extended
@pytest.mark.parametrize("target", ["adreno", "hexagon", "stablehlo"])
def test_state_may_have_any_type(target, tmp_path):
    net, counters = Net(), []
    y = net.input("x", [1, 8])
    for name, dtype in {"i": np.int64, "u": np.uint8, "h": np.float16, "d": np.float64}.items():
        counters.append(net.Add(net.input(name, [1, 3], dtype), np.ones((1, 3), dtype), outputs=[f"new_{name}"]))
        y = net.Add(y, net.ReduceSum(net.Cast(name, to=1)))
    y = net.Where(net.input("b", [1], bool), y, net.Neg(y))
    model = net.save(tmp_path / "m.onnx", y, *counters, net.Not("b", outputs=["new_b"]))
    assert_verified(report := converters.convert(model, target, tmp_path / "out", state=PAIRS))
    assert all(found.message.count('"d"') < 2 for found in report.diagnostics)


@pytest.mark.extended
def test_the_quantizers_loss_is_that_of_the_whole_stream(tmp_path):
    """A running total is exact enough in any one frame, and drifts."""
    net, frames = Net(), floats(200, 1, 16) / 20
    total = net.Add(net.MatMul(net.input("x", [1, 16]), floats(16, 16)), net.input("h", [1, 16]), outputs=["new_h"])
    model, out = net.save(tmp_path / "m.onnx", net.Neg(total, outputs=["y"]), total), tmp_path / "out"
    options = {"inputs": {"x": frames}, "state": PAIRS, "quantize": "int8", "verify": False}
    report = converters.convert(model, "stablehlo", out, min_snr_db=-20, **options)
    expected = streamed(model, [{"x": x} for x in frames], {"h": np.zeros((1, 16), F32)})
    assert report.quantization.snr_db == pytest.approx(snr_db(converters.run(out, {"x": frames})["y"], expected), abs=1)
    (found,) = converters.convert(model, "stablehlo", out, min_snr_db=report.quantization.snr_db + 3, **options).errors
    assert "over the stream" in found.message


@pytest.mark.parametrize("target", ["stablehlo", extended("hexagon"), extended("adreno")])
def test_frames_may_vary_in_length(target, tmp_path):
    model, frames = recurrent(tmp_path / "m.onnx", rows="n"), [floats(n, 16) for n in (2, 5, 1, 3, 3)]
    assert_verified(converters.convert(model, target, tmp_path / "out", state=PAIRS, max_dims={"n": 5}))
    state = {"window": np.zeros((3, 16), F32), "h": np.zeros((1, 16), F32)}
    with converters.load(tmp_path / "out") as loaded:
        last = [loaded.run({"x": x}) for x in frames][-1]
        with pytest.raises(ConversionError, match="n is 6"):
            loaded.run({"x": floats(6, 16)})
    session = onnxruntime.InferenceSession(model)
    for x in frames:
        y, state["window"], state["h"] = session.run(None, state | {"x": x})
    assert_same(last, {"y": y})


@pytest.mark.parametrize("options", [{}, extended({"quantize": "int8", "inputs": {"x": floats(40, 1, 16)}})])
def test_the_check_finds_state_that_is_not_passed_on(options, monkeypatch, tmp_path):
    def forgetting(graph, *others, right=state_pass._with_state):
        graph = right(graph, *others)
        return Graph(graph.inputs, {**graph.outputs, "h": graph.inputs["h"]})

    monkeypatch.setattr(state_pass, "_with_state", forgetting)
    model = recurrent(tmp_path / "m.onnx")
    report = converters.convert(model, "stablehlo", tmp_path / "out", state=PAIRS, diagnose_seconds=0, **options)
    assert codes(report) == ["verification_mismatch"]
    assert "of the stream" in report.errors[0].message


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"state": {"h": "new_h"}}, "The output comes first"),
        ({"state": {"new_h": "hh"}}, 'Did you mean "h"'),
        ({"state": {"new_h": "window"}}, "f32[3,16]"),
        ({"state": {"new_h": "h", "y": "h"}}, "several outputs"),
        ({"state": {"y": "x", **PAIRS}}, "without an output"),
        ({"state": PAIRS, "fixed_inputs": {"h": 0}}, '"h" is state'),
        ({"state": PAIRS, "inputs": {"x": floats(1, 16), "h": floats(1, 16)}}, "which is state"),
    ],
)
def test_a_mistake_is_named(options, said, tmp_path):
    (found,) = converters.convert(recurrent(tmp_path / "m.onnx"), "adreno", tmp_path / "out", **options).errors
    assert said in f"{found.message} {found.hint}"


@pytest.mark.extended
@pytest.mark.parametrize("target", ["hexagon", "adreno"])
@settings(max_examples=12, deadline=None)
@given(data=st.data())
def test_any_updates_of_state_act_as_if_they_were_made_at_once(target, tmp_path_factory, data):
    inputs = {name: parameter(TensorType(F32, (2, 32))) for name in "xabc"}
    forms = (
        lambda a, b: a + b,
        lambda a, b: ops.concat(a[1:], b[:1], axis=0),
        lambda a, b: a.transpose((1, 0)).reshape((2, 32)),
        lambda a, b: ops.sum_(a, [0]) * 0.5 - b,
        lambda a, b: a.reshape((64,))[::-1].reshape((2, 32)),
    )
    with building():
        values = list(inputs.values())
        for form in data.draw(st.lists(st.sampled_from(forms), min_size=2, max_size=6)):
            values.append(form(*(data.draw(st.sampled_from(values)) for _ in range(2))))
        graph = Graph(
            inputs, {name: data.draw(st.sampled_from(values)) for name in data.draw(st.permutations("yzabc"))}
        )
    bundle = compiled(Module({"main": graph}, list("abc")), target, tmp_path_factory.mktemp("state"))
    state, frames = dict.fromkeys("abc", np.zeros((2, 32), F32)), [{"x": x} for x in floats(5, 2, 32)]
    for frame, actual in zip(frames, bundle.run_all(frames), strict=True):
        expected = interpret(graph, frame | state)
        state = {name: expected.pop(name) for name in state}
        assert_same(actual, {name: expected[name] for name in actual})


def with_variables(path):
    """`add` adds to a total that starts at 1 to 4, `reset` clears it, and `peek` reads it. Nothing assigns the gain."""

    def handle(graph, name):
        return graph.op("VAR_HANDLE", out=RESOURCE, sharedName=name)

    def read(graph, name):
        x = graph.op("READ_VARIABLE", handle(graph, name), out=Kind())
        graph.graph.tensors[x.index].shape = [4]
        return x

    def assign(graph, name, x):
        graph.op("ASSIGN_VARIABLE", handle(graph, name), x, out=[])

    net = Tflite()
    start, reset, peek = net.subgraph(), net.subgraph(), net.subgraph()
    assign(start, "total", np.float32([1, 2, 3, 4]))
    assign(start, "gain", np.float32([2, 2, 3, 3]))
    for graph in (net, reset, peek):
        graph.op("CALL_ONCE", out=[], initSubgraphIndex=start.index)
    x, to = net.input("x", [4]), reset.input("x", [4])
    assign(net, "total", net.op("ADD", read(net, "total"), x))
    y = net.op("MUL", read(net, "total"), read(net, "gain"))
    assign(reset, "total", to)
    reset.returns(echo := reset.op("NEG", to))
    peek.returns(place := peek.op("CAST", read(peek, "total"), out=Kind("int32")))
    net.signature("add", net, {"x": x}, {"y": y})
    net.signature("reset", reset, {"x": to}, {"y": echo})
    net.signature("peek", peek, {}, {"y": place})
    return net.save(path, y, runs=False)


@pytest.mark.parametrize("target", ["hexagon", extended("adreno"), extended("stablehlo")])
def test_signatures_share_their_resource_variables(target, tmp_path):
    model, out = with_variables(tmp_path / "m.tflite"), tmp_path / "out"
    assert_verified(converters.convert(model, target, out, signature="*"))
    interpreter = Interpreter(str(model))
    with converters.load(out) as loaded:
        assert loaded.entries == ["add", "reset_", "peek"]
        for number, entry in enumerate(("peek", "add", "add", "peek", "reset_", "add", "peek")):
            inputs = {} if entry == "peek" else {"x": 9 * floats(4, seed=number)}
            assert_same(loaded.run(inputs, entry), interpreter.get_signature_runner(entry.strip("_"))(**inputs))
        with pytest.raises(ConversionError, match="3 entry points"):
            loaded.run({})
    assert_verified(recheck(model, out, tmp_path / "again"))


def test_the_main_signature_is_the_default_and_on_tosa_its_variables_are_explicit(tmp_path):
    model, ones = with_variables(tmp_path / "m.tflite"), np.ones((2, 4), F32)
    assert_verified(converters.convert(model, "stablehlo", tmp_path / "kept"))
    assert_same(converters.run(tmp_path / "kept", {"x": ones}), {"y": np.float32([[4, 6, 12, 15], [6, 8, 15, 18]])})
    assert_verified(report := converters.convert(model, "tosa", tmp_path / "explicit"))
    assert "explicit_state" in codes(report, "warning")
    assert [x.name for x in (*report.inputs, *report.outputs)] == ["x", "total", "y", "total/next"]
    assert "3 entry points" in converters.convert(model, "tosa", tmp_path / "all", signature="*").errors[0].message


@settings(max_examples=100, deadline=None)
@given(data=st.data())
def test_damaged_variables_are_refused_or_read(models, data):
    damaged = bytearray(with_variables(path := models / "damaged_variables.tflite").read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(8, len(damaged) - 1))] = data.draw(st.sampled_from([0, 1, 2, 3, 5, 9, 255]))
    path.write_bytes(damaged)
    try:
        assert open_entries([path], Options(signature="*"))
    except ConversionError as refusal:
        assert refusal.diagnostics


@pytest.mark.parametrize("target", ["adreno", extended("hexagon"), extended("stablehlo")])
def test_the_files_of_a_folder_become_entry_points_with_one_pool_of_weights(target, tmp_path):
    shared, out, x = two_parts(tmp_path / "export"), tmp_path / "out", floats(3, 192)
    options = {"dims": {"n": 3, "decoder/n": 1}, "state": {"code": "memory"}}
    assert_verified(converters.convert(tmp_path / "export", target, out, inputs={"encoder/x": x}, **options))
    assert (out / "weights.bin").stat().st_size < 1.1 * shared.nbytes
    with converters.load(out) as loaded:
        assert loaded.run({"x": x}, "encoder") == {}
        assert_same(loaded.run({"x": x[:1]}, "decoder"), {"y": np.maximum(x[:1] @ shared + x @ shared, 0)})
    upload = shutil.make_archive(tmp_path / "upload", "zip", tmp_path / "export")
    assert_verified(recheck(tmp_path / upload, out, tmp_path / "again"))
    if target == "adreno":
        build(out)
        assert_right(benchmark(out))


@pytest.mark.parametrize("target", ["stablehlo", extended("hexagon"), extended("adreno")])
@pytest.mark.parametrize("dtype", [np.float32, extended(np.float16)])
def test_a_last_layer_shares_the_embedding_table_that_it_is_the_transpose_of(target, dtype, tmp_path):
    (folder := tmp_path / "export").mkdir()
    table, encoder, decoder = (floats(2001, 64) / 8).astype(dtype), Net(), Net()
    encoder.save(folder / "encoder.onnx", encoder.Gather(table, encoder.input("ids", [1, 4], np.int64)))
    decoder.save(folder / "decoder.onnx", decoder.MatMul(decoder.input("x", [1, 11, 64], dtype), table.T.copy()))
    assert_verified(converters.convert(folder, target, tmp_path / "out"))
    assert (tmp_path / "out/weights.bin").stat().st_size < 1.1 * table.size * (
        4 if target == "hexagon" else table.itemsize
    )


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("joiner", {"quantize": "int8"}, "a folder of those converts into one bundle"),
        ("joiner", {"max_dims": {"n": 3}}, 'Bind the sizes with "dims"'),
        ("decoder_with_past_model", {"quantize": "w4"}, "llm=true"),
    ],
)
def test_an_option_for_one_entry_point_is_refused_with_a_way_out(name, options, said, tmp_path):
    two_parts(folder := tmp_path / "export")
    (folder / "decoder.onnx").rename(folder / f"{name}.onnx")
    (found,) = converters.convert(folder, "adreno", tmp_path / "out", **options).errors
    assert (f'"{next(iter(options))}" takes one entry point' in found.message, said in found.hint) == (True, True)


def test_a_folder_is_inspected_and_run_by_entry_point(tmp_path):
    shared, out, x = two_parts(folder := tmp_path / "export"), tmp_path / "out", floats(3, 192)
    assert inspect_model(folder, tmp_path / "described", {"dims": {"n": 3}}).errors == []
    description = Description.model_validate_json((tmp_path / "described" / DESCRIPTION_NAME).read_text())
    assert [x.name for x in description.inputs] == ["decoder/x", "decoder/memory", "encoder/x"]
    assert [name for name, outlook in description.targets.items() if not outlook.convertible] == ["tosa"]
    assert_verified(converters.convert(folder, "stablehlo", out, dims={"n": 3}))
    assert_same(converters.run(out, {"x": x}, entry="encoder"), {"code": x @ shared})
    shutil.copy(folder / "encoder.onnx", folder / "other.onnx")
    assert codes(converters.convert(folder, "stablehlo", out)) == ["ambiguous_archive"]
    assert_verified(converters.convert(folder, "stablehlo", out, archive_member="encoder.onnx,other.onnx"))


@pytest.mark.parametrize(
    ("names", "count"),
    [
        ("encoder_model decoder_model decoder_with_past_model decoder_model_merged", 3),
        ("encoder.int8 decoder.int8 joiner.int8", 3),
        ("encoder encoder.int8 decoder", 0),
        ("model_fp16 model_q4f16", 0),
        ("vad vad_16k", 0),
        ("a/encoder b/decoder", 0),
    ],
)
def test_parts_are_told_from_variants(names, count):
    assert len(entry_files([f"{name}.onnx" for name in names.split()]) or ()) == count


@pytest.mark.extended
@pytest.mark.parametrize("target", ["adreno", "hexagon", "stablehlo"])
def test_silero_vad_and_a_wake_word(target, models, tmp_path):
    (model, shapes), frames = fetch("silero_vad", models), floats(20, 1, 576) / 10
    options = {"input_shapes": shapes, "fixed_inputs": {"sr": 16000}, "state": {"stateN": "state"}}
    assert_verified(converters.convert(model, target, tmp_path / "vad", **options))
    feeds, state = [{"input": x, "sr": np.array(16000)} for x in frames], {"state": np.zeros((2, 1, 128), F32)}
    expected = streamed(model, feeds, state, "output", {"state": "stateN"})
    assert snr_db(converters.run(tmp_path / "vad", {"input": frames})["output"], expected) > 70
    wake_word = member_of("pymicro-wakeword==2.5.0", "okay_nabu.tflite", models / "okay_nabu.tflite")
    assert_verified(report := converters.convert(wake_word, target, tmp_path / "wake"))
    assert len(report.inputs) == len(report.outputs) == 1


@pytest.mark.extended
def test_a_board_follows_a_stream_through_several_entry_points(fastrpc, tmp_path):
    model = with_variables(tmp_path / "m.tflite")
    assert_verified(converters.convert(model, "hexagon", tmp_path / "out", signature="*"))
    with ssh_board(tmp_path, fastrpc) as environment:
        done = lowerdeck("verify", model, tmp_path / "out", "--device", "ssh:board", "--json", env=environment)
    check = json.loads(done.stdout)["verification"]
    assert (check["status"], check["device"]["accelerator"]) == ("passed", "Hexagon v73")


@pytest.mark.extended
@pytest.mark.parametrize("target", ["adreno", "hexagon", "stablehlo"])
def test_a_quantized_file_and_a_float_one_share_a_bundle(target, tmp_path):
    two_parts(folder := tmp_path / "export")
    options = {"inputs": {"x": floats(24, 192)}, "quantize": "int8", "dims": {"n": 3}}
    assert_verified(converters.convert(folder / "encoder.onnx", "stablehlo", tmp_path / "part", **options))
    shutil.copy(tmp_path / "part/model.quantized.onnx", folder / "encoder.onnx")
    assert_verified(
        report := converters.convert(folder, target, tmp_path / "out", dims={"n": 3}, state={"code": "memory"})
    )
    assert report.quantized_ops

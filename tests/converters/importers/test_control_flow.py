"""If, Loop, Scan, sequences and recurrent layers, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
from tests.support.checks import ALL_TARGETS, assert_like_runtime, assert_same, convert_and_run, onnx_runtime
from tests.support.models import Net, floats

F32, NUMBER, FLAG = np.float32, (np.int64, []), (bool, [])
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def ops_after(report, stage="import"):
    return next(one for one in report.stages if one.name == stage).op_counts


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_loops_of_every_kind(target):
    net = Net()
    x, rows, count = net.feed(floats(3)), net.feed(floats(9, 3)), net.feed(np.array(6))

    body, number, flag, state = net.body(NUMBER, FLAG, (F32, [3]))
    following = body.Tanh(body.Add(state, body.Gather(rows, number)))
    stacking = net.Loop(np.array(9), "", x, body=body.graph(flag, following, body.Neg(state)), outputs=2)
    body, _, flag, state = net.body(NUMBER, FLAG, (F32, [3]))
    counted = net.Loop(count, np.array(True), x, body=body.graph(flag, body.Mul(state, F32(1.5))))
    body, _, _, state = net.body(NUMBER, FLAG, (F32, [3]))
    doubled = body.Add(state, state)
    is_small = body.Less(body.ReduceL1(doubled, keepdims=0), F32(500))
    until_large = net.Loop("", np.array(True), x, body=body.graph(is_small, doubled))

    body, number, flag, state = net.body(NUMBER, FLAG, (F32, [None]))
    growing = net.Loop(np.array(6), "", x, body=body.graph(flag, body.Concat(state, body.Gather(rows, number), axis=0)))
    assert_like_runtime(net, [*stacking, counted, until_large, growing], target)


def test_a_loop_in_the_branch_that_is_not_taken_does_not_run(target):
    net = Net()
    x = net.feed(F32(-1))
    (taken,), (skipped,) = net.body(), net.body()
    body, _, _, state = skipped.body(NUMBER, FLAG, (F32, []))
    endless_if_negative = body.graph(body.Less(state, F32(100)), body.Add(state, state))
    branches = {"then_branch": taken.graph(taken.Neg(x))}
    branches["else_branch"] = skipped.graph(skipped.Loop("", np.array(True), x, body=endless_if_negative))
    assert_like_runtime(net, net.If(net.Less(x, F32(0)), **branches), target)


def test_a_loop_whose_output_shape_depends_on_data_is_refused_by_name(tmp_path):
    net = Net()
    body, _, flag, state = net.body(NUMBER, FLAG, (F32, [3]))
    graph = body.graph(flag, state, body.Neg(state))
    _, rows = net.Loop(net.input("n", [], np.int64), "", net.input("x", [3]), body=graph, outputs=2, name="decode")
    (found,) = converters.convert(net.save(tmp_path / "m.onnx", rows), "stablehlo", tmp_path).errors
    assert (found.node, found.code, "scan outputs" in found.message) == ("decode", "dynamic_operand", True)


def test_scan_along_any_axis_and_direction(target):
    net = Net()
    body, state, a, b = net.body(*[(F32, [2])] * 3)
    following = body.Sub(body.Mul(state, a), b)
    attributes = {"scan_input_axes": [0, -1], "scan_input_directions": [1, 0], "num_scan_inputs": 2}
    attributes |= {
        "scan_output_axes": [1, 0],
        "scan_output_directions": [0, 1],
        "body": body.graph(following, following, a),
    }
    operands = net.feed(floats(2)), net.feed(floats(5, 2)), net.feed(floats(2, 5))
    assert_like_runtime(net, net.Scan(*operands, outputs=3, **attributes), target)


def test_sequences_of_known_length(target):
    net = Net()
    x, position = net.feed(floats(7, 2)), net.feed(np.array(-2))
    rows, chunks = net.SplitToSequence(x, keepdims=0), net.SplitToSequence(x, np.array(3))
    edited = net.SequenceInsert(net.SequenceErase(chunks, np.array(0)), net.Neg(x), np.array(-1))
    mapped, item, scale = net.body((F32, [None, 2]), (F32, []))
    scaled = net.SequenceMap(edited, F32(3), body=mapped.model((mapped.Mul(item, scale), F32, [None, 2])).graph)

    body, number, flag, _ = net.body(NUMBER, FLAG, (F32, []))
    graph = body.graph(flag, body.SequenceInsert(body.inputs[2].name, body.SequenceAt(rows, number)))
    for info in (graph.input[2], graph.output[1]):
        info.type.sequence_type.elem_type.tensor_type.elem_type = 1
    collected = net.Loop(net.SequenceLength(rows), "", net.SequenceEmpty(), body=graph)
    outputs = [net.ConcatFromSequence(scaled, axis=0), net.ConcatFromSequence(collected, axis=-1, new_axis=1)]
    assert_like_runtime(net, [*outputs, net.SequenceAt(rows, position)], target)


def recurrent(net, kind, steps, batch=3, hidden=4, direction="forward", extras=True, **attributes):
    count, width = 1 + (direction == "bidirectional"), GATES[kind] * hidden
    operands = [net.feed(floats(steps, batch, 5)), floats(count, width, 5) / 2, floats(count, width, hidden) / 2]
    if extras:
        lengths = net.feed(np.array([steps, 0, steps // 2][:batch], np.int32))
        operands += [floats(count, 2 * width), lengths, net.feed(floats(count, batch, hidden))]
        if kind == "LSTM":
            operands += [floats(count, batch, hidden, seed=1), floats(count, 3 * hidden)]
    outputs = 3 if kind == "LSTM" else 2
    return getattr(net, kind)(*operands, hidden_size=hidden, direction=direction, outputs=outputs, **attributes)


@given(st.sampled_from(list(GATES)), st.sampled_from(["forward", "reverse", "bidirectional"]), st.data())
def test_recurrent_layers_by_their_attributes(kind, direction, data):
    flag = {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(kind)
    attributes = {flag: data.draw(st.integers(0, 1))} if flag else {}
    if data.draw(st.booleans()):
        attributes["clip"] = 0.7
    if data.draw(st.booleans()):
        names = {"RNN": ["LeakyRelu"], "GRU": ["HardSigmoid", "Softsign"], "LSTM": ["Sigmoid", "Elu", "ScaledTanh"]}[
            kind
        ]
        attributes["activations"] = names * (1 + (direction == "bidirectional"))
        attributes |= {"activation_alpha": [0.3, 0.6, 0.2, 0.9], "activation_beta": [0.4, 0.8]}
    net = Net(data.draw(st.sampled_from([7, 14, 22])))
    outputs = recurrent(
        net, kind, data.draw(st.integers(1, 5)), direction=direction, extras=data.draw(st.booleans()), **attributes
    )
    assert_like_runtime(net, outputs, "tosa")


@pytest.mark.extended
def test_a_long_sequence_stays_a_loop(target):
    net = Net()
    outputs = [*recurrent(net, "LSTM", 600, direction="bidirectional"), *recurrent(net, "GRU", 600, extras=False)]
    report = assert_like_runtime(net, outputs, target, tolerance=1e-4)
    assert ops_after(report)["while"] == 3 and max(stage.ops for stage in report.stages) < 1500


@pytest.mark.extended
@pytest.mark.parametrize("steps", [10, 10_000])
def test_stacking_a_row_does_not_copy_the_others(steps):
    net = Net()
    model = net.model(*recurrent(net, "RNN", steps, batch=1, extras=False))
    report, actual = convert_and_run(model, net.feeds, "hexagon")
    assert_same(actual, onnx_runtime(model, net.feeds), 1e-4)
    assert sum(kernel.packets for kernel in report.kernels) < 3000 * steps

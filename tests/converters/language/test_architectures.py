"""Decoders beyond plain attention: biases, sinks, long rope, given positions, embeddings and recurrent state."""

from itertools import starmap

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import converters
from converters.engines.language import calls_for
from converters.manifest.language import GIVEN_EMBEDDING
from converters.targets.bundles import open_bundle
from tests.support.checks import assert_verified
from tests.support.decoders import Shape, decoder, runtime_logits
from tests.support.marks import extended
from tests.support.models import Net, floats

PROMPT = [5, 99, 0, 17, 17, 42, 3, 64, 8, 21, 1]
TARGETS = ["hexagon", extended("adreno"), extended("stablehlo")]


def convert(model, target="stablehlo", **options):
    options = {"prefill_chunk": 4, "context_length": 24} | options
    assert_verified(report := converters.convert(model, target, model.parent / "out", llm=True, **options))
    return report


def bundle_logits(out, tokens, embeddings=None):
    bundle = open_bundle(out)
    with bundle.session() as call:
        return [*starmap(call, calls_for(tokens, 0, bundle.manifest.language, embeddings))][-1]["logits"]


def assert_gives_the_runtimes_logits(model, prompt=PROMPT):
    np.testing.assert_allclose(
        bundle_logits(model.parent / "out", prompt), runtime_logits(model, prompt)[-1], atol=2e-4
    )


def edited(path, edit):
    model = onnx.load(path)
    net = Net(prefix="edit_")
    edit(model.graph, net)
    model.graph.initializer.extend(net.weights)
    model.graph.input.extend(net.inputs)
    model.graph.node.extend(net.nodes)
    onnx.save(model, path)
    return path


def nodes(graph, op_type):
    return [node for node in graph.node if node.op_type == op_type]


@pytest.mark.extended
@pytest.mark.parametrize("target", TARGETS)
def test_alibi_within_a_sliding_window(target, tmp_path):
    convert(model := decoder(tmp_path, style="written_out", flaw="alibi", layers=1, window=7), target)
    assert_gives_the_runtimes_logits(model)


def test_a_bias_that_does_not_follow_from_the_distance_is_refused(tmp_path):
    def by_the_keys_place(graph, net):
        (softmax,), (_, keys) = nodes(graph, "Softmax"), nodes(graph, "Range")
        softmax.input[0] = net.Add(softmax.input[0], net.Sin(net.Cast(keys.output[0], to=onnx.TensorProto.FLOAT)))

    model = edited(decoder(tmp_path, style="written_out", layers=1), by_the_keys_place)
    (refusal,) = converters.convert(model, "stablehlo", tmp_path / "out", llm=True).errors
    assert (refusal.node, "does not follow from the distance alone" in refusal.message) == ("mix0", True)


@pytest.mark.extended
@pytest.mark.parametrize("target", TARGETS)
def test_attention_sinks_and_given_positions(target, tmp_path):
    def with_both(graph, net):
        total, tokens = (net.Gather(net.Shape(name), 1) for name in ("attention_mask", "input_ids"))
        positions = net.Unsqueeze(net.Add(net.Range(net.Sub(total, tokens), total, 1), 9), [0])
        nodes(graph, "GroupQueryAttention")[0].input.extend([positions, "", net.weight(np.float32([1, 3, -2, 9]))])

    convert(model := edited(decoder(tmp_path, layers=1), with_both), target)
    assert_gives_the_runtimes_logits(model)


@pytest.mark.extended
def test_a_smooth_softmax_is_a_sink_of_zero(tmp_path):
    def smooth(graph, net):
        nodes(graph, "GroupQueryAttention")[0].attribute.append(helper.make_attribute("smooth_softmax", 1))

    convert(model := edited(decoder(tmp_path, layers=1), smooth))
    assert_gives_the_runtimes_logits(model)


@pytest.mark.parametrize("style", ["fused", extended("written_out"), extended("standard")])
@pytest.mark.parametrize("chunk", [extended(1), 4])
def test_long_rope_rotates_a_whole_prompt_by_its_length(style, chunk, tmp_path):
    model = decoder(tmp_path, style=style, layers=1, long_rope_from=9)
    assert convert(model, prefill_chunk=chunk).language.long_rope_after == 9
    for length in (9, 10):
        assert_gives_the_runtimes_logits(model, PROMPT[:length])
    assert convert(model, context_length=9).language.long_rope_after is None


@pytest.mark.parametrize("has_table", [True, extended(False)])
def test_embeddings_take_the_place_of_tokens(has_table, tmp_path):
    plain = decoder(tmp_path / "plain", layers=1, bits=None)
    graph = (model := onnx.load(plain)).graph
    (look_up,) = (node for node in nodes(graph, "Gather") if node.input[1] == "input_ids")
    table = next(numpy_helper.to_array(x) for x in graph.initializer if x.name == look_up.input[0])
    look_up.CopyFrom(helper.make_node("Identity", ["inputs_embeds"], look_up.output))
    graph.input[0].CopyFrom(helper.make_tensor_value_info("inputs_embeds", 1, ["b", "n", Shape.hidden]))
    onnx.save(model, path := tmp_path / "model.onnx")
    if has_table:
        net = Net()
        net.save(tmp_path / "embed_tokens.onnx", net.Gather(table, net.input("input_ids", ["b", "n"], np.int64)))
    language = convert(path).language
    assert (language.embedding_width, language.takes_tokens) == (Shape.hidden, has_table)
    ids = [token if has_table and place % 2 else GIVEN_EMBEDDING for place, token in enumerate(PROMPT)]
    given = np.where(np.array(ids)[:, None] < 0, table[PROMPT], np.float32(7))
    np.testing.assert_allclose(
        bundle_logits(tmp_path / "out", ids, given), runtime_logits(plain, PROMPT)[-1], atol=2e-4
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_short_convolution_keeps_its_state_beside_the_cache(target, tmp_path):
    def with_convolution(graph, net):
        scaling = nodes(graph, "Mul")[0]
        rows = net.Transpose(scaling.input[0], perm=[0, 2, 1])
        joined = net.Concat(net.input("past_conv.0", ["b", Shape.hidden, 2]), rows, axis=2)
        net.Slice(joined, [-2], [2**31], [2], outputs=["present_conv.0"])
        graph.output.append(helper.make_tensor_value_info("present_conv.0", 1, None))
        scaling.input[0] = net.Transpose(
            net.Conv(joined, floats(Shape.hidden, 1, 3), group=Shape.hidden), perm=[0, 2, 1]
        )

    # The check covers chunks that are not full, single tokens, and a second prompt that must not see the first's state.
    report = convert(edited(decoder(tmp_path, layers=1), with_convolution), target)
    assert report.language.is_recurrent and report.verification.decoded_tokens > 0

"""ONNX Runtime's own operators, against its kernels."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
from tests.converters.importers.test_sampling import drawn
from tests.support import networks
from tests.support.checks import assert_like_runtime, assert_verified
from tests.support.models import Net, floats, integers
from tests.support.properties import given_on_target

MS = {"domain": "com.microsoft"}


def maybe(data, operand):
    return operand if drawn(data, 0, 1) else ""


def a_mask(net, data, queries, keys):
    masks = {
        "none": None,
        "ends": [keys, keys - 1],
        "ends and starts": [keys, keys - 1, 0, 0],
        "keys": np.arange(keys) < np.array([[keys], [keys - 1]]),
        "pairs": (floats(2, queries, keys) > 0) | (np.arange(keys) == 0),
    }
    return masks[drawn(data, *masks)]


def attention(net, data):
    past, width = drawn(data, 0, 2), drawn(data, 8, 4)
    past *= width == 8
    mask = a_mask(net, data, 3, past + 3)
    operands = [net.feed(floats(2, 3, 8)), floats(8, 16 + width) / 3, floats(16 + width)]
    operands += [
        "" if mask is None else net.feed(np.array(mask, np.int32)),
        net.feed(floats(2, 2, 2, past, 4)) if past else "",
    ]
    operands += [] if past else [maybe(data, floats(1, 2, 3, 3))]
    attributes = {
        "unidirectional": drawn(data, 0, 1),
        "qkv_hidden_sizes": [8, 8, width],
        "scale": drawn(data, 0.0, 0.3),
    }
    outputs = net.Attention(*operands, num_heads=2, outputs=1 + bool(past), **attributes, **MS)
    return outputs if past else [outputs]


def multi_head_attention(net, data):
    past = drawn(data, 0, 2)
    mask = a_mask(net, data, 3, past + 3)
    mask = "" if mask is None or len(mask) == 4 else net.feed(np.array(mask, np.int32))
    operands = [*(net.feed(floats(2, 3, 8, seed=n)) for n in range(3)), maybe(data, floats(24)), mask]
    operands += [
        maybe(data, floats(2, 1, 3, past + 3)),
        *(net.feed(floats(2, 2, past, 4, seed=n)) for n in range(past)),
    ]
    return net.MultiHeadAttention(*operands, num_heads=2, unidirectional=drawn(data, 0, 1), outputs=3, **MS)


def group_query_attention(net, data):
    batch, tokens, stored, lengths = drawn(data, (2, 1, 4, [4, 2]), (1, 3, 2, [4]), (2, 3, 0, [2, 2]), (1, 1, 9, [3]))
    operands = [net.feed(floats(batch, tokens, n * 16, seed=seed)) for seed, n in enumerate((4, 2, 2))]
    if drawn(data, 0, 1):
        operands = [net.Concat(*operands, axis=2), "", ""]
    is_used = (np.arange(stored) < np.array(lengths)[:, None] + 1 - tokens)[:, None, :, None]
    operands += [net.feed(floats(batch, 2, stored, 16, seed=n) * is_used) if stored else "" for n in range(2)]
    total = np.array(max(lengths) + 1, np.int32)
    operands += [net.feed(np.array(lengths, np.int32)), total if stored == 9 else net.feed(total)]
    attributes = {
        "local_window_size": drawn(data, -1, 2),
        "softcap": drawn(data, 0.0, 1.5),
        "do_rotary": drawn(data, 0, 1),
    }
    operands += [np.cos(floats(12, 8)), np.sin(floats(12, 8))] * attributes["do_rotary"]
    attributes |= {"rotary_interleaved": drawn(data, 0, 1), "num_heads": 4, "kv_num_heads": 2}
    return net.GroupQueryAttention(*operands, outputs=3, **attributes, **MS)


def rotary_embedding(net, data):
    x, part = net.feed(floats(*drawn(data, (2, 3, 16), (2, 2, 3, 8)))), drawn(data, 8, 4)
    positions = net.feed(np.array(drawn(data, [2], [[0, 1, 2], [5, 3, 1]])))
    attributes = {"rotary_embedding_dim": 4, "num_heads": 2} if part == 4 else {}
    caches = np.cos(floats(6, part // 2)), np.sin(floats(6, part // 2))
    return [net.RotaryEmbedding(x, positions, *caches, interleaved=drawn(data, 0, 1), **attributes, **MS)]


def normalizations(net, data):
    x, skip, bias = net.feed(floats(2, 3, 8)), net.feed(floats(drawn(data, 1, 2), 3, 8, seed=1)), maybe(data, floats(8))
    gamma, beta, number = floats(8, seed=1), floats(8, seed=2), len(net.nodes)
    full = net.SkipLayerNormalization(x, skip, gamma, beta, bias, outputs=[f"y{number}", "", "", f"sum{number}"], **MS)
    ids, segments = net.feed(np.array([[4, 0, 2]], np.int32)), net.feed(np.array([[0, 0, 1]], np.int32))
    tables, mask = (floats(5, 8), floats(6, 8), floats(2, 8)), net.feed(np.array([[1, 1, 0]], np.int32))
    return [
        *filter(None, full),
        net.SkipSimplifiedLayerNormalization(x, skip, gamma, bias, epsilon=0.1, **MS),
        net.SimplifiedLayerNormalization(x, gamma, epsilon=0.1, axis=-1),
        *net.EmbedLayerNormalization(ids, segments, *tables, gamma, beta, mask, outputs=2, **MS),
    ]


def activations_and_products(net, data):
    x, name = net.feed(floats(2, 3, 4) * 3), drawn(data, "Relu", "LeakyRelu", "HardSigmoid", "Clip")
    a, b = drawn(data, 0, 1), drawn(data, 0, 1)
    left, right = net.feed(floats(3, 3, 3, 3)), net.feed(floats(3, 3, 3, 3, seed=1))
    numbers = {"Relu": [], "LeakyRelu": [0.1]}.get(name, [0.2, 0.7])
    fused = {"activation": name} | ({"activation_params": numbers} if numbers else {})
    return [
        net.FastGelu(x, maybe(data, floats(4)), **MS),
        net.BiasGelu(x, floats(4), **MS),
        net.Gelu(x, **MS),
        net.QuickGelu(x, alpha=1.3, **MS),
        net.FusedMatMul(left, right, alpha=0.5, transA=a, transB=b, transBatchA=b, transBatchB=a, **MS),
        net.FusedConv(left, floats(3, 3, 1, 1), floats(3), maybe(data, right), **fused, **MS),
        net.FusedGemm(
            net.feed(floats(2, 4)),
            floats(3, 4),
            floats(3),
            transB=1,
            activation="LeakyRelu",
            activation_alpha=0.2,
            **MS,
        ),
        net.DynamicQuantizeMatMul(x, integers(np.uint8, 4, 5), floats(5) / 99, integers(np.uint8, 5), floats(5), **MS),
    ]


def n_bit_weights(net, data):
    bits, depth, block = drawn(data, 4, 8, 2), drawn(data, 32, 40), 16
    blocks = -(-depth // block)
    float_zeros = [floats(5, blocks) + 7] if bits == 4 else []
    zeros = drawn(data, "", integers(np.uint8, 5, -(-blocks * bits // 8)), *float_zeros)
    operands = (
        net.feed(floats(2, 3, depth)),
        integers(np.uint8, 5, blocks, block * bits // 8),
        floats(5, blocks) / 2**bits,
    )
    return [
        net.MatMulNBits(*operands, zeros, "", maybe(data, floats(5)), K=depth, N=5, bits=bits, block_size=block, **MS)
    ]


def block_embedding(net, data):
    bits, block, blocks = data.draw(st.sampled_from([4, 8])), 16, data.draw(st.integers(2, 3))
    table, scales = integers(np.uint8, 7, blocks * block * bits // 8), floats(7, blocks)
    zeros = maybe(data, integers(np.uint8, 7, -(-blocks * bits // 8), seed=1))
    indices = net.feed(np.array([[6, 0, -2], [3, 3, 1]]))
    return [net.GatherBlockQuantized(table, indices, scales, zeros, bits=bits, block_size=block, **MS)]


BUILDERS = [
    *(attention, multi_head_attention, group_query_attention, rotary_embedding),
    *(normalizations, activations_and_products, n_bit_weights, block_embedding),
]


@pytest.mark.parametrize("build", BUILDERS)
@given(data=st.data())
def test_over_attributes_and_optional_inputs(build, data):
    net = Net()
    assert_like_runtime(net, build(net, data), "tosa", tolerance=1e-4)


@pytest.mark.extended
@given_on_target(data=st.data(), examples=2)
def test_all_of_them_on_each_target(target, data):
    net = Net()
    assert_like_runtime(net, [y for build in BUILDERS for y in build(net, data)], target, tolerance=1e-4)


@pytest.mark.extended
def test_minilm_after_onnx_runtimes_optimizer(tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(networks.minilm(), options)
    assert {"BiasGelu", "FusedMatMul"} & {node.op_type for node in onnx.load(path).graph.node}
    assert_verified(converters.convert(path, "stablehlo", tmp_path / "out", dims={"sequence_length": 16}))

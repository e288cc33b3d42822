"""Decoders with seeded weights, written as their exporters write them, and their text on ONNX Runtime."""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto

from tests.support.mixtures import Mixture, mixture_of_experts
from tests.support.models import Net

MS = {"domain": "com.microsoft"}
# onnxruntime-genai's fused operators, Optimum's plain ones, and the standard's Attention.
STYLES = ["fused", "written_out", "standard"]


@dataclass(frozen=True)
class Shape:
    style: str = "fused"
    layers: int = 2
    hidden: int = 64
    heads: int = 4
    shared_heads: int = 2
    width: int = 16
    inner: int = 96
    vocabulary: int = 101
    positions: int = 96
    bits: int | None = 4
    block: int = 32
    has_zeros: bool = False
    window: int = 0
    long_rope_from: int = 0  # A longer sequence is rotated by other tables throughout.
    softcap: float = 0
    interleaved: bool = False  # Not where it is written out.
    dtype: type = np.float32
    like_gpt2: bool = False  # Layer norms, biases and a GELU.
    mixture: Mixture | None = None  # It takes the place of each feed-forward layer.
    offset: float = 0  # It is added to the embeddings, and a layer norm takes it off again.
    flaw: str | None = None  # Where it is written out: what makes it no decoder that `llm` takes.


class _Builder:
    def __init__(self, shape):
        self.shape, self.net = shape, Net(23 if shape.style == "standard" else 21)
        self._random, self._seeds = np.random.default_rng(7), itertools.count()

    def number(self, x):
        return np.asarray(x, self.shape.dtype)

    def matrix(self, outputs, depth):
        """Its initializers' names."""
        shape, random = self.shape, self._random
        if shape.bits is None:
            return [self.number(random.standard_normal((outputs, depth), np.float32) / np.sqrt(depth))]
        blocks = -(-depth // shape.block)
        packed = random.integers(0, 256, (outputs, blocks, shape.block * shape.bits // 8), np.uint8)
        scales = random.standard_normal((outputs, blocks), np.float32) * (3 / 2**shape.bits / np.sqrt(depth))
        zeros = [random.integers(0, 256, (outputs, -(-blocks * shape.bits // 8)), np.uint8)] * shape.has_zeros
        return [self.net.weight(x) for x in (packed, self.number(scales), *zeros)]

    def vector(self, size):
        return self.number(self._random.standard_normal(size) / 4)

    def dense(self, x, size, depth):
        product = self.product(x, size, depth)
        return self.net.Add(product, self.vector(size)) if self.shape.like_gpt2 else product

    def product(self, x, size, depth, matrix=None, **named):
        shape, matrix = self.shape, matrix or self.matrix(size, depth)
        if shape.bits is None:
            return self.net.MatMul(x, matrix[0].T, **named)
        sizes = {"K": depth, "N": size, "bits": shape.bits, "block_size": shape.block}
        return self.net.MatMulNBits(x, *matrix, **sizes, **MS, **named)

    def embedding(self, ids, matrix):
        shape, net = self.shape, self.net
        if shape.bits is None:
            return net.Gather(matrix[0], ids)
        table = net.Reshape(matrix[0], [shape.vocabulary, -1])
        return net.GatherBlockQuantized(table, ids, *matrix[1:], bits=shape.bits, block_size=shape.block, **MS)

    def norm(self, x):
        net, gain = self.net, self.number(1 + self._random.standard_normal(self.shape.hidden) / 4)
        if self.shape.like_gpt2:
            return net.LayerNormalization(x, gain, self.vector(self.shape.hidden))
        if self.shape.style != "written_out":
            return getattr(net, "RMSNormalization" if net.opset == 23 else "SimplifiedLayerNormalization")(x, gain)
        root = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, self.number(2)), [-1]), self.number(1e-5)))
        return net.Mul(gain, net.Mul(x, net.Div(self.number(1), root)))

    def feed_forward(self, x):
        shape, net = self.shape, self.net
        if mixture := shape.mixture:
            router = self.number(self._random.standard_normal((shape.hidden, mixture.experts)) / np.sqrt(shape.hidden))
            logits = net.Reshape(net.MatMul(x, router, name=f"router{next(self._seeds)}"), [-1, mixture.experts])
            return mixture_of_experts(net, x, logits, shape.hidden, mixture, self._random)
        gate = self.dense(x, shape.inner, shape.hidden)
        if shape.like_gpt2:
            return self.dense(net.Gelu(gate), shape.hidden, shape.inner)
        up = self.dense(x, shape.inner, shape.hidden)
        return self.dense(net.Mul(net.Mul(gate, net.Sigmoid(gate)), up), shape.hidden, shape.inner)

    def build(self):
        shape, net = self.shape, self.net
        ids, mask = net.input("input_ids", ["b", "n"], np.int64), net.input("attention_mask", ["b", "t"], np.int64)
        angles = np.outer(np.arange(shape.positions), 100.0 ** -np.linspace(0, 1, shape.width // 2))
        tables = [net.weight(self.number(x(angles))) for x in (np.cos, np.sin)]
        if shape.long_rope_from:
            is_long = net.Greater(net.Gather(net.Shape(mask), 1), shape.long_rope_from)
            tables = [
                net.Where(is_long, self.number(x(angles / 4)), y) for x, y in zip((np.cos, np.sin), tables, strict=True)
            ]
        attention = getattr(self, f"{shape.style}_attention")(ids, mask, tables)
        words, presents = self.matrix(shape.vocabulary, shape.hidden), []
        x = net.Mul(self.embedding(ids, words), self.number(np.sqrt(shape.hidden)))
        x = net.Add(x, self.number(shape.offset)) if shape.offset else x
        for layer in range(shape.layers):
            cache = ["b", shape.shared_heads, "past", "kv_cache_dim" if shape.style == "fused" else shape.width]
            pasts = [net.input(f"past_key_values.{layer}.{kind}", cache, shape.dtype) for kind in ("key", "value")]
            presents += (names := [f"present.{layer}.key", f"present.{layer}.value"])
            mixed = attention(self.norm(x), pasts, names)
            x = net.Add(x, self.dense(mixed, shape.hidden, shape.heads * shape.width))
            x = net.Add(x, self.feed_forward(self.norm(x)))
        self.product(self.norm(x), shape.vocabulary, shape.hidden, words, name="head", outputs=["logits"])
        return net.model(*((name, shape.dtype, None) for name in ("logits", *presents)))

    def fused_attention(self, ids, mask, tables):
        shape, net = self.shape, self.net
        last = net.Cast(net.Sub(net.ReduceSum(mask, [1], keepdims=0), [1]), to=TensorProto.INT32)
        total = net.Cast(net.Gather(net.Shape(mask), 1), to=TensorProto.INT32)
        settings = {"num_heads": shape.heads, "kv_num_heads": shape.shared_heads, "softcap": float(shape.softcap)}
        settings |= {
            "do_rotary": 1,
            "rotary_interleaved": int(shape.interleaved),
            "local_window_size": shape.window or -1,
        }

        def attention(x, pasts, presents):
            packed = self.dense(x, (shape.heads + 2 * shape.shared_heads) * shape.width, shape.hidden)
            outputs = [f"mixed{next(self._seeds)}", *presents]
            return net.GroupQueryAttention(
                packed, "", "", *pasts, last, total, *tables, outputs=outputs, **settings, **MS
            )[0]

        return attention

    def _heads(self, x):
        shape, net = self.shape, self.net
        for count in (shape.heads, shape.shared_heads, shape.shared_heads):
            rows = self.dense(x, count * shape.width, shape.hidden)
            yield net.Transpose(net.Reshape(rows, [0, 0, count, shape.width]), perm=[0, 2, 1, 3])

    def _positions_and_mask(self, ids, mask):
        """From the shapes, as in a model that takes no position_ids."""
        shape, net = self.shape, self.net
        total, tokens = (net.Gather(net.Shape(x), 1) for x in (mask, ids))
        own, keys = net.Range(net.Sub(total, tokens), total, 1), net.Range(0, total, 1)
        distance = net.Sub(net.Unsqueeze(own, [1]), keys)
        seen = net.GreaterOrEqual(distance, -1 if shape.flaw == "looks_ahead" else 0)
        seen = net.And(seen, net.Less(distance, shape.window)) if shape.window else seen
        seen = net.And(seen, net.Cast(net.Unsqueeze(mask, [1, 2]), to=TensorProto.BOOL))
        added = self.number(0)
        if shape.flaw == "alibi":
            added = net.Mul(net.Cast(distance, to=TensorProto.FLOAT), self.number(-0.25))
        return net.Unsqueeze(own, [0]), net.Where(seen, added, self.number(np.finfo(shape.dtype).min))

    def standard_attention(self, ids, mask, tables):
        shape, net, (positions, added) = self.shape, self.net, self._positions_and_mask(ids, mask)

        def attention(x, pasts, presents):
            query, key, value = self._heads(x)
            query, key = (
                net.RotaryEmbedding(y, *tables, positions, interleaved=int(shape.interleaved)) for y in (query, key)
            )
            outputs = [f"mixed{next(self._seeds)}", *presents]
            mixed = net.Attention(query, key, value, added, *pasts, softcap=float(shape.softcap), outputs=outputs)[0]
            return net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

        return attention

    def written_out_attention(self, ids, mask, tables):
        shape, net, (positions, added) = self.shape, self.net, self._positions_and_mask(ids, mask)
        cos, sin = (net.Unsqueeze(net.Concat(*[net.Gather(x, positions)] * 2, axis=2), [1]) for x in tables)

        def rotated(x):
            first, second = net.Split(x, axis=3, num_outputs=2, outputs=2)
            return net.Add(net.Mul(x, cos), net.Mul(net.Concat(net.Neg(second), first, axis=3), sin))

        def for_each_head(x):
            axis, group = 1 if shape.flaw == "heads_take_turns" else 2, shape.heads // shape.shared_heads
            repeats = [group if n == axis else 1 for n in range(5)]
            return net.Reshape(net.Expand(net.Unsqueeze(x, [axis]), repeats), [0, shape.heads, -1, shape.width])

        def attention(x, pasts, presents):
            query, key, value = self._heads(x)
            joined = zip(pasts, (rotated(key), value), presents, strict=True)
            keys, values = (for_each_head(net.Concat(past, new, axis=2, outputs=[name])) for past, new, name in joined)
            scores = net.MatMul(rotated(query), net.Transpose(keys, perm=[0, 1, 3, 2]))
            scores = net.Div(scores, self.number(np.sqrt(shape.width)))
            if cap := shape.softcap:
                scores = net.Mul(net.Tanh(net.Div(scores, self.number(cap))), self.number(cap))
            weights = (net.Sigmoid if shape.flaw == "no_softmax" else net.Softmax)(net.Add(scores, added))
            mixed = net.MatMul(weights, values, name=f"mix{next(self._seeds)}")
            return net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

        return attention


def decoder(folder, external=False, **shape):
    folder.mkdir(exist_ok=True)
    model = _Builder(Shape(**shape)).build()
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="model.onnx.data")
    return folder / "model.onnx"


def runtime_logits(model, tokens, width=Shape.width):
    """After each token, from one call with no past, so it shows nothing of how a cache is handed on."""
    session = onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
    for past in (one for one in session.get_inputs() if one.name not in feeds):
        feeds[past.name] = np.zeros((1, past.shape[1], 0, width), np.float16 if "16" in past.type else np.float32)
    return session.run(["logits"], feeds)[0][0]


def runtime_text(model, prompt, count, width=Shape.width):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(runtime_logits(model, tokens, width)[-1].argmax()))
    return tokens[len(prompt) :]

"""Seeded encoder-decoders in the files that exporters write, and their logits on ONNX Runtime."""

import json
import zlib
from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import TensorProto

from tests.support.models import Net, floats

HIDDEN, HEADS, WIDTH, VOCABULARY, START = 32, 2, 16, 67, 3
FRONT_END = {"sampling_rate": 16000, "chunk_length": 1, "n_fft": 400, "hop_length": 160, "feature_size": 8}
_KINDS, _FARTHEST = ("key", "value"), 6


@dataclass(frozen=True)
class Form:
    takes: str = "tokens"  # Or "audio", or a "tensor" of the same features.
    layout: str = "split"  # Optimum's two decoders, its "merged" one, or "direct": the encoder gives keys and values.
    positions: int = 40
    continues_without_a_mask: bool = False  # As a decoder does that was traced with one token.
    counts_positions: bool = False  # They are the number of tokens so far that are no padding.
    gates_by_the_source: bool = False  # The decoder reads the encoder's results outside attention too.


def _weights(name, *shape):
    return floats(*shape, seed=zlib.crc32(name.encode())) / np.float32(np.sqrt(shape[0]))


def _heads(net, x, name):
    return net.Transpose(
        net.Reshape(net.MatMul(x, _weights(name, HIDDEN, HIDDEN)), [0, 0, HEADS, WIDTH]), perm=[0, 2, 1, 3]
    )


def _attend(net, x, keys, values, added, name):
    scores = net.MatMul(
        _heads(net, net.LayerNormalization(x, np.ones(HIDDEN, "f4")), f"{name} query"),
        net.Transpose(keys, perm=[0, 1, 3, 2]),
    )
    mixed = net.MatMul(net.Softmax(scores if added is None else net.Add(scores, added)), values)
    mixed = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
    return net.Add(x, net.MatMul(mixed, _weights(f"{name} out", HIDDEN, HIDDEN)))


def _length(net, x, axis=1):
    return net.Gather(net.Shape(x), axis)


def _bias(net, distances, name):
    """Looks a bias up by the clipped distance, as T5 does."""
    rows = net.Add(net.Clip(distances, -_FARTHEST, _FARTHEST), _FARTHEST)
    return net.Transpose(net.Gather(4 * _weights(name, 2 * _FARTHEST + 1, HEADS), rows), perm=[2, 0, 1])


def _additive(net, mask):
    return net.Where(net.Cast(net.Unsqueeze(mask, [1, 2]), to=TensorProto.BOOL), np.float32(0), np.float32(-1e9))


def _embedded(net, ids, places, form, name):
    if form.counts_positions:
        counts = net.CumSum(net.Cast(net.Not(net.Equal(ids, VOCABULARY)), to=TensorProto.INT64), 1)
        places = net.Add(counts, net.Sub(net.ReduceMin(places), 1))
    words = net.Gather(8 * _weights("words", VOCABULARY, HIDDEN), ids)
    return net.Add(words, net.Gather(_weights(name, form.positions, HIDDEN), places))


def _cross(net, hidden):
    return [
        net.Identity(_heads(net, hidden, f"cross {x}"), outputs=[f"{net.prefix}present.0.encoder.{x}"]) for x in _KINDS
    ]


def _encoder(form):
    net, added = Net(), None
    if form.takes == "tokens":
        ids, mask = (net.input(name, ["b", "s"], np.int64) for name in ("input_ids", "attention_mask"))
        places = net.Range(0, _length(net, ids), 1)
        x = _embedded(net, ids, places, form, "source places")
        added = net.Add(_bias(net, net.Sub(net.Unsqueeze(places, [1]), places), "source bias"), _additive(net, mask))
    else:
        features = net.input("input_features", ["b", FRONT_END["feature_size"], 100])
        filters = _weights("stem", HIDDEN, FRONT_END["feature_size"], 3)
        x = net.Transpose(net.Conv(features, filters, strides=[2], pads=[1, 1]), perm=[0, 2, 1])
    x = _attend(net, x, *(_heads(net, x, f"source {kind}") for kind in _KINDS), added, "source")
    hidden = net.LayerNormalization(x, np.ones(HIDDEN, "f4"), outputs=["last_hidden_state"])
    return net, _cross(net, hidden) if form.layout == "direct" else [hidden]


def _decoder_body(net, form, continues):
    """Returns the logits, and the presents of the decoder and of the encoder."""
    past = _length(net, "past_key_values.0.decoder.key", 2) if continues else net.Identity(0)
    total = net.Add(past, _length(net, "input_ids"))
    places = net.Range(past, total, 1)
    x = _embedded(net, "input_ids", places, form, "places")
    distances = net.Sub(net.Unsqueeze(places, [1]), net.Range(0, total, 1))
    added = _bias(net, distances, "bias")
    if not (continues and form.continues_without_a_mask):
        added = net.Where(net.GreaterOrEqual(distances, 0), added, np.float32(-1e9))
    own = [_heads(net, x, kind) for kind in _KINDS]
    if continues:
        own = [
            net.Concat(f"past_key_values.0.decoder.{kind}", new, axis=2) for kind, new in zip(_KINDS, own, strict=True)
        ]
    cross = [f"past_key_values.0.encoder.{x}" for x in _KINDS] if continues else _cross(net, "encoder_hidden_states")
    x = _attend(net, x, *own, added, "own")
    x = _attend(net, x, *cross, _additive(net, "encoder_attention_mask") if form.takes == "tokens" else None, "cross")
    if form.gates_by_the_source:
        x = net.Mul(x, net.Sigmoid(net.Reshape(net.ReduceMean(cross[1], [2]), [0, 1, -1])))
    return [net.MatMul(x, (8 * _weights("words", VOCABULARY, HIDDEN)).T), *own, *cross]


def _decoder(form, starts, continues):
    net = Net()
    net.input("input_ids", ["b", "n"], np.int64)
    if form.takes == "tokens":
        net.input("encoder_attention_mask", ["b", "s"], np.int64)
    if starts:
        net.input("encoder_hidden_states", ["b", "s", HIDDEN])
    for side, length in (("decoder", "past"), ("encoder", "s")) if continues else ():
        for kind in _KINDS:
            net.input(f"past_key_values.0.{side}.{kind}", ["b", HEADS, length, WIDTH])
    names = ["logits", *(f"present.0.{side}.{kind}" for side in ("decoder", "encoder") for kind in _KINDS)]
    if starts and continues:
        later, first = (
            body.graph(*_decoder_body(body, form, flag)) for flag in (True, False) for (body,) in [net.body()]
        )
        return net, net.If(
            net.input("use_cache_branch", [1], bool), then_branch=later, else_branch=first, outputs=names
        )
    results = _decoder_body(net, form, continues)
    return net, [
        *(net.Identity(x, outputs=[name]) for x, name in zip(results, names[:3], strict=False)),
        *names[3:] * starts,
    ]


def _save(folder, name, net, outputs):
    return net.save(folder / f"{name}.onnx", *((x, np.float32, None) for x in outputs))


def encoder_decoder(folder, **form):
    """Writes the export, and returns its folder."""
    form = Form(**form)
    folder.mkdir(exist_ok=True)
    _save(folder, "encoder_model", *_encoder(form))
    if form.layout == "merged":
        _save(folder, "decoder_model_merged", *_decoder(form, True, True))
    else:
        _save(folder, "decoder_with_past_model", *_decoder(form, False, True))
    if form.layout == "split":
        _save(folder, "decoder_model", *_decoder(form, True, False))
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": START}))
    if form.takes == "audio":
        config = {"feature_extractor_type": "WhisperFeatureExtractor", **FRONT_END}
        (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return folder


def runtime_logits(folder, source, tokens):
    """Returns the logits after each token, from a "split" export's encoder and its decoder without a cache."""

    def run(name, **feeds):
        session = onnxruntime.InferenceSession(str(folder / f"{name}.onnx"), providers=["CPUExecutionProvider"])
        return session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})[0]

    source = np.array([source])
    mask = np.ones(source.shape[:2], np.int64)
    hidden = run("encoder_model", input_ids=source, attention_mask=mask, input_features=source)
    return run(
        "decoder_model", input_ids=np.array([tokens]), encoder_attention_mask=mask, encoder_hidden_states=hidden
    )[0]

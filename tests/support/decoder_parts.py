"""A seeded decoder with one more part: an encoder, embeddings as its input, or recurrent state."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.decoders import Shape, decoder
from tests.support.models import Net, floats

END, START, LANGUAGES, TASKS, NO_TIMESTAMPS = (
    40,
    41,
    {"<|en|>": 42, "<|de|>": 43},
    {"translate": 44, "transcribe": 45},
    46,
)


def _add(path, net, add_to_logits, *outputs):
    """Adds a net's nodes after the decoder's. `add_to_logits` takes the logits' name, and returns their addend's."""
    model = onnx.load(path)
    model.graph.node[-1].output[0] = "plain"
    net.Add("plain", add_to_logits("plain"), outputs=["logits"])
    for own, more in ((model.graph.node, net.nodes), (model.graph.input, net.inputs)):
        own.extend(more)
    model.graph.initializer.extend(net.weights)
    model.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs)
    return model


def with_echo(path):
    """Adds to each token's logits those of two tokens earlier, which it keeps as state."""
    net = Net(prefix="echo_")

    def echo(logits):
        state = net.input("past_conv.0", ["b", Shape.vocabulary, 2])
        joined = net.Concat(state, net.Transpose(logits, perm=[0, 2, 1]), axis=2)
        net.Slice(joined, [-2], [2**62], [2], outputs=["present_conv.0"])
        return net.Transpose(net.Slice(joined, [0], [-2], [2]), perm=[0, 2, 1])

    onnx.save(_add(path, net, echo, "present_conv.0"), path)


def with_embeddings(path):
    """Moves a float decoder's embedding table into a file of its own. Returns the new decoder's path and the table."""
    model, net = onnx.load(path), Net()
    (lookup,) = (node for node in model.graph.node if "input_ids" in node.input)
    table = next(numpy_helper.to_array(x) for x in model.graph.initializer if x.name == lookup.input[0])
    net.save(path.with_name("embed_tokens.onnx"), net.Gather(table, net.input("input_ids", ["b", "n"], np.int64)))
    lookup.CopyFrom(helper.make_node("Identity", [net.input("inputs_embeds", ["b", "n", Shape.hidden])], lookup.output))
    model.graph.input[0].CopyFrom(net.inputs[-1])
    path.unlink()
    onnx.save(model, path := path.with_name("decoder_model_merged.onnx"))
    return path, table


def with_encoder(path, encoder, states, vocabulary=Shape.vocabulary):
    """Adds the mean of the encoder's states to the logits. Returns the new decoder's path."""
    encoder.save(path.with_name("encoder_model.onnx"), encoder.Identity(states, outputs=["last_hidden_state"]))
    net = Net(prefix="cross_")
    given = net.input("encoder_hidden_states", ["b", "s", vocabulary])
    model = _add(path, net, lambda _: net.ReduceMean(given, [1]))
    path.unlink()
    onnx.save(model, path := path.with_name("decoder_model_merged.onnx"))
    return path


def write_words(folder, words, special=()):
    """Writes a tokenizer in the manner of SentencePiece, with a token for each word."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    vocabulary = {word if n in special or word == "x" else f"▁{word}": n for n, word in enumerate(words)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": words[n], "special": True, **flags} for n in special],
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "x"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def small_whisper(folder):
    """A model with Whisper's interface and its special tokens, for windows of two seconds. It speaks at random."""
    vocabulary, net = NO_TIMESTAMPS + 1 + 101, Net()
    path = decoder(folder, layers=1, bits=None, vocabulary=vocabulary, positions=24)
    features = net.Transpose(net.input("input_features", ["b", 8, 200]), perm=[0, 2, 1])
    bias = np.where(np.arange(vocabulary) > NO_TIMESTAMPS, -1.5, 0)
    states = net.Add(net.Sin(net.MatMul(features, 4 * floats(8, vocabulary))), bias.astype(np.float32))
    config = {
        "decoder_start_token_id": START,
        "eos_token_id": END,
        "lang_to_id": LANGUAGES,
        "task_to_id": TASKS,
        "no_timestamps_token_id": NO_TIMESTAMPS,
        "max_initial_timestamp_index": 10,
        "no_repeat_ngram_size": 1,
        "suppress_tokens": [0, *range(START, NO_TIMESTAMPS)],
        "begin_suppress_tokens": [END],
    }
    (folder / "generation_config.json").write_text(json.dumps(config))
    front_end = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 2, "feature_size": 8}
    (folder / "preprocessor_config.json").write_text(json.dumps(front_end))
    write_words(folder, ["x", *(f"w{n}" for n in range(1, NO_TIMESTAMPS + 1))], range(END, NO_TIMESTAMPS + 1))
    return with_encoder(path, net, states, vocabulary)

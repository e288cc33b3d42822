"""The host's side of each kind of bundle, in Python and in C: rewinding, taking tokens in anew, embeddings, sources."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from itertools import product

import numpy as np
import pytest
from PIL import Image

import converters
from converters.diagnostics import ConversionError
from tests.support.decoder_parts import with_echo, with_embeddings, with_encoder, write_words
from tests.support.decoders import decoder, runtime_logits
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.opencl import STRICT
from tests.support.servers import lowerdeck

# Takes a letter, a number of tokens and a number of floats, and then those. Answers with the code and the logits.
DRIVER = """
#include <stdio.h>
#include "generation.h"
static float logits[MODEL_VOCABULARY], floats[9999];
static int32_t tokens[999], head[3];
int main(void) {
    API *self;
    if (API_create(&(API_config){.folder = "."}, &self, NULL)) return 1;
    while (fread(head, 4, 3, stdin) == 3) {
        if (fread(tokens, 4, head[1], stdin) + fread(floats, 4, head[2], stdin) != 0u + head[1] + head[2]) return 2;
        int32_t code = 0;
        if (head[0] == 'r') code = API_rewind(self, tokens[0], NULL);
        if (head[0] == 's') API_reset_state(self);
        if (head[0] == 'p' && !head[2]) code = API_prefill(self, tokens, head[1], logits, NULL);
#ifdef MODEL_EMBEDDING_WIDTH
        if (head[0] == 'p' && head[2]) code = API_prefill_embeddings(self, tokens, floats, head[1], logits, NULL);
#endif
#ifdef MODEL_START_TOKEN
        if (head[0] == 'e') code = API_encode(self, head[2] ? (void *)floats : tokens, head[1] + head[2], NULL);
#endif
        fwrite(&code, 4, 1, stdout), fwrite(logits, sizeof logits, 1, stdout), fflush(stdout);
    }
    API_destroy(self);
}
"""
HOSTS = ["python", "adreno", "hexagon"]
REFUSED = ConversionError, ValueError


class InC:
    def __init__(self, process):
        self._process = process

    def _call(self, letter, tokens=(), rows=()):
        rows = np.float32(rows)
        self._process.stdin.write(np.int32([ord(letter), len(tokens), rows.size, *tokens]).tobytes() + rows.tobytes())
        self._process.stdin.flush()
        if any((answer := self._process.stdout.read(4 + 4 * 101))[:4]):
            raise ValueError("refused")
        return np.frombuffer(answer[4:], np.float32)

    def prefill(self, tokens, embeddings=()):
        return self._call("p", tokens, embeddings)

    def rewind(self, length):
        self._call("r", [length])

    def reset_state(self):
        self._call("s")

    def encode(self, source):
        self._call("e", *([source] if isinstance(source, list) else [(), source]))


@pytest.fixture
def loaded(host, fastrpc, tmp_path):
    @contextmanager
    def load(model):
        target, out = "stablehlo" if host == "python" else host, tmp_path / "out"
        report = converters.convert(model, target, out, llm=True, prefill_chunk=4, context_length=30, verify=False)
        assert report.status == "succeeded", report.diagnostics
        if host == "python":
            with converters.context(out) as context:
                yield context
            return
        api, source = ("model", "model.c") if host == "adreno" else ("model_host", "host.c")
        (out / "main.c").write_text(DRIVER.replace("API", api))
        checks = "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
        subprocess.run(["gcc", *STRICT, *checks, "main.c", source, "-o", "main"], cwd=out, check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["./main"], cwd=out, env=os.environ | fastrpc, **pipes) as process:
            yield InC(process)
        assert process.returncode == 0

    return load


def assert_near(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-3)


QUICK = ("python", "long rope"), ("adreno", "echo embeddings")
COURSES = product(HOSTS, ["plain", "echo", "long rope", "echo embeddings"])


@pytest.mark.parametrize(("host", "parts"), [case if case in QUICK else extended(*case) for case in COURSES])
def test_any_course_of_prefills_and_rewinds_gives_the_logits_of_its_tokens(parts, loaded, tmp_path):
    model = decoder(tmp_path / "model", layers=1, bits=None, long_rope_from=12 if "rope" in parts else 0)
    plain, table = shutil.copy(model, tmp_path), None
    if "echo" in parts:
        with_echo(model)
    if "embeddings" in parts:
        model, table = with_embeddings(model)
    random, tokens = np.random.default_rng(0), []
    with loaded(model) as context:
        for kept, count in ((0, 9), (9, 1), (7, 5), (12, 1), (13, 6), (15, 1), (5, 2), (7, 23), (29, 1), (0, 14)):
            context.rewind(kept)
            new, is_given = random.integers(0, 101, count), (random.random(count) < 0.5) & (table is not None)
            got = context.prefill(
                np.where(is_given, -1, new).tolist(), *[table[new[is_given]]] if any(is_given) else []
            )
            expected = runtime_logits(plain, tokens := [*tokens[:kept], *new])
            assert_near(got, expected[-1] + (expected[-3] if "echo" in parts else 0))
            for wrong, arguments in (
                (context.rewind, len(tokens) + 1),
                (context.prefill, [-1]),
                (context.prefill, [1] * 30),
            ):
                with pytest.raises(REFUSED):
                    wrong(arguments)


@pytest.mark.extended
def test_a_decoder_without_a_table_takes_only_embeddings(tmp_path):
    plain = shutil.copy(model := decoder(tmp_path / "model", layers=1, bits=None), tmp_path)
    model, table = with_embeddings(model)
    model.with_name("embed_tokens.onnx").unlink()
    converters.convert(model, "stablehlo", out := tmp_path / "out", llm=True, verify=False)
    with converters.context(out) as context:
        assert_near(context.prefill([-1, -1], table[[5, 6]]), runtime_logits(plain, [5, 6])[-1])
        with pytest.raises(ConversionError, match="no embedding table"):
            context.prefill([5])
        with pytest.raises(ConversionError, match=r"\[2, 64\], and \[1, 64\] is needed"):
            context.prefill([-1], table[:2])


STATES = floats(101, 101)


def translator(folder, **config):
    """Returns a model whose encoder adds a row of STATES for each token, and the decoder that it is made of."""
    net, model = Net(), decoder(folder / "model", layers=1, bits=None)
    config = {"decoder_start_token_id": 3, "eos_token_id": 100, **config}
    model.with_name("generation_config.json").write_text(json.dumps(config))
    write_words(model.parent, ["x", *(f"w{n}" for n in range(1, 101))], [100])
    plain = shutil.copy(model, folder)
    return with_encoder(model, net, net.Gather(STATES, net.input("input_ids", ["b", "s"], np.int64))), plain


@pytest.mark.parametrize("host", ["python", *map(extended, HOSTS[1:])])
def test_the_decoder_attends_to_the_last_source(loaded, tmp_path):
    model, plain = translator(tmp_path)
    with loaded(model) as context:
        with pytest.raises(REFUSED):
            context.prefill([3])
        for source in ([5, 6, 7], [9]):
            context.encode(source)
            for wrong in ([], [101], [1] * 900):
                with pytest.raises(REFUSED):
                    context.encode(wrong)
            assert_near(context.prefill([3, 8]), runtime_logits(plain, [3, 8])[-1] + STATES[source].mean(0))
            context.rewind(0)
            assert_near(context.prefill([3]), runtime_logits(plain, [3])[-1] + STATES[source].mean(0))
        if isinstance(context, InC):  # Clearing the state takes the source and the tokens with it.
            context.reset_state()
            for wrong, arguments in ((context.prefill, [3]), (context.rewind, 1)):
                with pytest.raises(ValueError, match="refused"):
                    wrong(arguments)


@pytest.mark.extended
def test_the_command_and_the_example_translate_by_the_models_rules(tmp_path):
    rules = {"forced_bos_token_id": 7, "forced_eos_token_id": 100, "no_repeat_ngram_size": 1, "max_length": 8}
    model, plain = translator(tmp_path, num_beams=4, **rules)
    converters.convert(model, "adreno", out := tmp_path / "out", llm=True, verify=False, prefix="text")

    def expected(*source):
        tokens = [3, 7]
        while len(tokens) < 7:
            logits = runtime_logits(plain, tokens)[-1] + STATES[list(source)].mean(0)
            tokens.append(next(int(x) for x in np.argsort(-logits) if x not in tokens))
        return tokens[1:], " ".join(f"w{token}" for token in tokens[1:]) + "\n"

    done = lowerdeck("generate", out, input="w5 w6\n\nw9\n")
    assert (done.stdout, "beam search" in done.stderr) == (expected(5, 6)[1] + expected(9)[1], True), done.stderr
    assert converters.generate(out, source=[9], max_new_tokens=None) == [*expected(9)[0], 100]
    (logits,) = converters.run(out, {"encoder_input_ids": np.array([[5, 6]])}).values()
    assert_near(logits[0, 0], runtime_logits(plain, [3])[-1] + STATES[[5, 6]].mean(0))
    subprocess.run(["gcc", *STRICT, "model.c", "generation.c", "generate.c", "-lm"], cwd=out, check=True)
    assert subprocess.check_output(["./a.out", "--text", ".", "7", "5", "6"], cwd=out, text=True) == expected(5, 6)[1]


@pytest.mark.extended
def test_an_image_is_prepared_as_the_models_processor_says(tmp_path):
    net, model, weights = Net(), decoder(tmp_path / "model", layers=1, bits=None), 3 * floats(3, 101)
    plain = shutil.copy(model, tmp_path)
    pixels = net.Reshape(net.input("pixel_values", ["b", 3, 4, 6]), [0, 3, 24])
    model = with_encoder(model, net, net.MatMul(net.Transpose(pixels, perm=[0, 2, 1]), weights))
    model.with_name("config.json").write_text('{"decoder_start_token_id": 3}')
    processor = {"size": {"height": 4, "width": 6}, "image_mean": [0.1, 0.5, 0.9], "image_std": [0.5, 0.5, 0.5]}
    model.with_name("preprocessor_config.json").write_text(json.dumps(processor))
    write_words(model.parent, ["x", *(f"w{n}" for n in range(1, 101))])
    converters.convert(model, "stablehlo", out := tmp_path / "out", llm=True, verify=False)
    Image.new("RGB", (50, 20), (255, 51, 0)).save(tmp_path / "red.png")
    logits = runtime_logits(plain, [3])[-1] + np.array([1.8, -0.6, -1.8]) @ weights
    done = lowerdeck("generate", out, "--image", tmp_path / "red.png", "--max-new-tokens", "1")
    assert done.stdout == f"w{logits.argmax()}\n", done.stderr
    assert "takes an image: give --image" in lowerdeck("generate", out, "--prompt", "w5").stderr

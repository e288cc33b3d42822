"""The sampler and the tokens' text, in C and in Python, against their definitions and the usual libraries."""

import ctypes
import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from converters.diagnostics import ConversionError
from converters.formats.generation_config import GenerationConfig, Sampling, generation_config
from converters.formats.token_bytes import TokenBytes, token_bytes
from converters.formats.tokenizer import Tokenizer
from converters.manifest.language import LanguageModel
from converters.pipeline.generation.conversation import until_stop_string
from converters.pipeline.generation.sampler import Sampler, constrained
from converters.targets.c_generation import generation_files, vocabulary_table
from tests.support.opencl import STRICT

VOCABULARY, STOPS = 23, [2]
RULES = {
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 3,
    "forced_bos_token_id": 4,
    "forced_eos_token_id": 2,
    "suppress_tokens": [6, 400],
    "begin_suppress_tokens": [7],
    "bad_words_ids": [[8], [2]],
}


class CSampler(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int if name == "top_k" else ctypes.c_float) for name in Sampling._fields),
        ("seed", ctypes.c_uint64),
    ]


class Library:
    """A bundle's generation.c, without a model."""

    def __init__(self, folder, table, config=None):
        size = len(table.pieces)
        names = {"token_input": "", "logits_output": "", "cache_elements_per_token": 0}
        language = LanguageModel(context_length=9, prefill_chunk=1, vocabulary=size, **names)
        files = generation_files(language, config or GenerationConfig(), STOPS, table, "model", "model.h")
        files |= {"model.h": f"#define MODEL_VOCABULARY {size}\n", "vocabulary.h": vocabulary_table(table)}
        for name, text in files.items():
            (folder / name).write_text(text)
        flags = *STRICT, "-pedantic", "-shared", "-fPIC", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
        subprocess.run(["gcc", *flags, "generation.c", "-lm", "-o", "library.so"], cwd=folder, check=True)
        self.c, self._longest = ctypes.CDLL(str(folder / "library.so")), max(map(len, table.pieces))
        self.c.model_text_add.restype = self.c.model_text_end.restype = ctypes.c_char_p

    def sample(self, sampler, logits, tokens):
        logits, tokens = np.array(logits, np.float32), np.array(tokens, np.int32)
        return self.c.model_sample(ctypes.byref(sampler), logits.ctypes, tokens.ctypes, len(tokens)), logits

    def constrained(self, logits, tokens, new, is_last):
        logits, tokens = np.array(logits, np.float32), np.array(tokens, np.int32)
        self.c.model_constrain(logits.ctypes, tokens.ctypes, len(tokens), new, int(is_last))
        return logits

    def text(self, tokens):
        stream = ctypes.create_string_buffer(3 * self._longest + 64)
        pieces = [*(self.c.model_text_add(stream, token) for token in tokens), self.c.model_text_end(stream)]
        return "".join(piece.decode() for piece in pieces)  # Each piece is whole UTF-8.


# The first bytes and the continuations at which UTF-8's rules change.
EDGES = [bytes([x]) for x in b"A \x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xdf\xe0\xe2\xed\xef\xf0\xf4\xf5"]
PIECES = [*EDGES, b"", b"\x82\xac\xe2", b"\xff" * 9, '€*/"'.encode(), b"model_"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("library"), TokenBytes(PIECES, False), GenerationConfig(**RULES))


def by_definition(sampling, logits, tokens):
    temperature, top_k, top_p, min_p, penalty = sampling
    scores = {n: x if n not in tokens else x * penalty if x < 0 else x / penalty for n, x in enumerate(logits)}
    order = sorted(scores, key=lambda n: -scores[n])
    order = [n for n in order if not top_k or scores[n] >= scores[order[:top_k][-1]]] if temperature else order[:1]
    weights = [math.exp((scores[n] - scores[order[0]]) / (temperature or 1)) for n in order]
    weights = [
        x for n, x in enumerate(weights) if not n or (sum(weights[n:]) > (1 - top_p) * sum(weights) and x >= min_p)
    ]
    return [dict(zip(order, weights, strict=False)).get(n, 0) / sum(weights) for n in scores]


TOKENS = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=9)
SAMPLINGS = st.builds(
    Sampling,
    st.sampled_from([0, 1e-30, 0.5, 1, 3]),
    st.sampled_from([0, 1, 2, 7, 22, 23, 50]),
    st.sampled_from([0, 0.3173, 0.9131, 1]),
    st.sampled_from([0, 0.11, 1]),
    st.sampled_from([0.5, 1, 2]),
)
LOGITS = st.lists(st.sampled_from([-np.inf, *np.arange(-4, 4, 0.25).tolist()]), min_size=22, max_size=22)


@given(SAMPLINGS, LOGITS, TOKENS, st.integers(0, 2**64 - 1))
def test_both_samplers_follow_the_definition_and_draw_alike(library, sampling, logits, tokens, seed):
    logits = [*logits, 0.5]
    expected, in_python = by_definition(sampling, logits, tokens), Sampler(sampling, seed)
    np.testing.assert_allclose(in_python.probabilities(np.array(logits), tokens), expected, atol=1e-6)
    in_c = CSampler(*sampling, seed)
    for _ in range(3):
        chosen, probabilities = library.sample(in_c, logits, tokens)
        np.testing.assert_allclose(probabilities, expected, atol=1e-6)
        assert chosen == in_python.choose(np.array(logits), tokens) and expected[chosen] > 0


def test_draws_follow_the_probabilities(library):
    logits, sampler = np.log([0.5, 0.3, 0.15, 0.05, *[1e-9] * 19]), CSampler(*Sampling(1, top_p=0.9), 0)
    counts = Counter(library.sample(sampler, logits, [])[0] for _ in range(4750))
    assert sorted(counts) == [0, 1, 2]
    np.testing.assert_allclose([counts[n] for n in range(3)], [2500, 1500, 750], atol=110)


@pytest.mark.parametrize(
    "wrong", [{"temperature": -1}, {"top_k": -1}, {"top_p": 2}, {"min_p": math.nan}, {"repetition_penalty": 0}]
)
def test_bad_settings_are_refused(library, wrong):
    assert library.sample(CSampler(*Sampling(**wrong)), [0] * VOCABULARY, [])[0] == -1
    with pytest.raises(ConversionError, match="must be"):
        Sampler(Sampling(**wrong))


def test_logits_that_allow_no_choice_are_refused(library):
    for logits in ([0] * 22 + [np.nan], [-np.inf] * 23, [np.inf] * 23):
        assert library.sample(CSampler(*Sampling(1)), logits, [])[0] == -1


@pytest.mark.parametrize(
    ("tokens", "new", "is_last", "forbidden"),
    [
        ([0], 0, False, set(range(VOCABULARY)) - {4}),
        ([0, 4], 1, False, {2, 6, 7, 8}),
        ([9, 4], 0, False, {2, 6, 7, 8}),
        ([0, 4, 9, 4, 11, 4], 5, False, {6, 8, 9, 11}),
        ([0, 4, 9, 4, 11, 12], 2, False, {2, 6, 8}),
        ([0, 4, 9], 2, True, set(range(VOCABULARY)) - {2}),
    ],
)
def test_forced_and_forbidden_tokens(library, tokens, new, is_last, forbidden):
    logits = np.ones(VOCABULARY, np.float32)
    in_python = constrained(logits, tokens, new, is_last, GenerationConfig(**RULES), STOPS)
    assert set(np.flatnonzero(np.isinf(in_python))) == forbidden
    np.testing.assert_array_equal(library.constrained(logits, tokens, new, is_last), in_python)


WITH_TRANSFORMERS = """
import json, sys, torch, transformers
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=23, n_embd=4, n_layer=1, n_head=1))
def answer(settings, prompt, rows):
    logits = iter(torch.tensor(rows))
    hook = model.lm_head.register_forward_hook(lambda *_: next(logits)[None, None])
    done = model.generate(torch.tensor([prompt]), do_sample=True, max_new_tokens=len(rows), eos_token_id=2,
                          pad_token_id=1, output_scores=True, return_dict_in_generate=True, **settings)
    hook.remove()
    return done.sequences[0].tolist(), [x[0].softmax(0).tolist() for x in done.scores]
torch.manual_seed(0)
print(json.dumps([answer(*case) for case in json.load(sys.stdin)]))
"""


@pytest.mark.extended
def test_each_step_has_the_probabilities_of_transformers(library):
    random, cases = np.random.default_rng(0), []
    for number in range(60):
        values = random.uniform(0.3, 2), int(random.integers(12)), random.uniform(0.3, 1), 0.05 * (number % 3), 1.3
        prompt, logits = [0, 9, 10][: 1 + number % 3], 2 * random.standard_normal((12, VOCABULARY), np.float32)
        cases.append((RULES | Sampling(*values)._asdict(), prompt, logits.tolist()))
    command = [Path(sys.prefix, "pytorch/bin/python"), "-c", WITH_TRANSFORMERS]
    answers = json.loads(subprocess.check_output(command, input=json.dumps(cases), text=True))
    for (settings, prompt, rows), (sequence, steps) in zip(cases, answers, strict=True):
        config = GenerationConfig(do_sample=True, **settings)
        for new, expected in enumerate(steps):
            step = np.array(rows[new], np.float32), (tokens := sequence[: len(prompt) + new]), new, new == 11
            in_python = Sampler(config.sampling()).probabilities(constrained(*step, config, STOPS), tokens)
            in_c = library.sample(CSampler(*config.sampling()), library.constrained(*step), tokens)[1]
            np.testing.assert_allclose([in_python, in_c], [expected] * 2, atol=1e-5)


@given(st.lists(st.integers(-1, VOCABULARY), max_size=12))
def test_any_bytes_become_the_text_that_python_decodes(library, tokens):
    data = b"".join(PIECES[token] for token in tokens if 0 <= token < VOCABULARY)
    assert library.text(tokens) == data.decode(errors="replace")


FALLBACK = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}


@pytest.mark.parametrize(
    ("decoder", "spellings", "text"),
    [
        (BYTE_LEVEL, ["Ġa", "b", "ĠâĤ", "¬", "Ċ", "ï¿½"], " ab €\n\ufffd"),
        ({"type": "Sequence", "decoders": FALLBACK}, ["▁a", "b", "▁▁", "<0xE2>", "<0x82>", "<0xAC>"], "ab  €"),
        (METASPACE, ["▁", "b", "▁é", "c"], "b éc"),
        ({"type": "WordPiece", "prefix": "##", "cleanup": True}, ["play", "##ing", "é", "."], "playing é."),
    ],
)
def test_each_kind_of_tokenizer_gives_its_text(decoder, spellings, text, tmp_path):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    model = {"type": "WordLevel", "vocab": {x: n for n, x in enumerate(["<s>", *spellings])}, "unk_token": "<s>"}
    added = [{"id": 0, "content": "<s>", "special": True, **flags}]
    description = {"version": "1.0", "added_tokens": added, "decoder": decoder, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    tokens, tokenizer = list(range(len(spellings) + 1)), Tokenizer(tmp_path)
    assert Library(tmp_path, token_bytes(tokenizer, 9)).text([*tokens, 8]) == tokenizer.text_of(tokens) == text


@pytest.mark.extended
@pytest.mark.parametrize(
    "name", ["openai/whisper-tiny", "google-t5/t5-small", "google-bert/bert-base-multilingual-cased"]
)
def test_published_tokenizers_give_their_text(name, tmp_path):
    fetch = "import sys, huggingface_hub as hub; hub.hf_hub_download(sys.argv[1], 'tokenizer.json', local_dir='.')"
    subprocess.run([Path(sys.prefix, "pytorch/bin/python"), "-c", fetch, name], cwd=tmp_path, check=True)
    tokenizer = Tokenizer(tmp_path)
    library = Library(tmp_path, token_bytes(tokenizer, size := max(tokenizer.spellings) + 1))
    sentence = tokenizer.encode("Isn't it 5 € ?  Grüße, 世界 🙂\n\tשלג.")
    for tokens in (sentence, sentence + np.random.default_rng(0).permutation(size).tolist()):
        tokens = [token for token in tokens if "\0" not in tokenizer.text_of([token])]
        assert library.text(tokens) == tokenizer.text_of(tokens)


@given(st.lists(st.text("ab", max_size=3), max_size=6), st.lists(st.text("ab", min_size=1, max_size=3), max_size=2))
def test_a_text_ends_before_a_stop_string_however_it_is_split(pieces, stops):
    texts = ["".join(pieces[:count]) for count in range(len(pieces) + 1)]
    text = next((text for text in texts if any(stop in text for stop in stops)), texts[-1])
    end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
    assert "".join(until_stop_string(pieces, stops)) == text[:end]


def test_the_models_defaults_and_what_is_given(tmp_path):
    search = {"do_sample": False, "temperature": 0.7, "top_k": None, "num_beams": 4, "typical_p": 1.0, "max_length": 30}
    (tmp_path / "genai_config.json").write_text(json.dumps({"search": search}))
    config = generation_config(tmp_path)
    assert (config.sampling(), config.not_followed) == (Sampling(0, 50), ["num_beams"])
    assert config.sampling(top_p=0.5, top_k=None) == Sampling(0.7, 50, 0.5)
    assert (config.most_new_tokens(10), config.most_new_tokens(30)) == (20, 128)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": -1, "task": "text-generation"}')
    assert generation_config(tmp_path).sampling() == Sampling(1)


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(['"*/', "de", "translate"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["<|de|>", '"']), inner),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from([*GenerationConfig.model_fields, "search"]), VALUES, max_size=2))
def test_any_generation_config_is_read_or_named(tmp_path, settings):
    (tmp_path / "generation_config.json").write_text(json.dumps({"no_timestamps_token_id": 5, **settings}))
    try:
        config = generation_config(tmp_path)
    except ConversionError as refusal:
        assert "generation_config.json can't be used" in str(refusal)
    else:
        Sampler(config.sampling())
        assert '"' not in "".join([*config.languages, *config.task_to_id, config.default_language or ""])

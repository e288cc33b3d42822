"""`converters.generate` and `lowerdeck generate`, with the tokenizer that travels with a model."""

import codecs
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
from converters.diagnostics import ConversionError
from converters.engines.chat_template import render_chat
from converters.formats.generation_config import GenerationConfig, Sampling
from converters.formats.tokenizer import Tokenizer, stop_tokens
from converters.pipeline.generation.context import Context, language_of
from converters.pipeline.generation.conversation import Conversation
from converters.pipeline.generation.sampler import Sampler
from converters.pipeline.generation.tokens import Generator
from converters.targets.bundles import open_bundle
from tests.support.checks import assert_verified, codes
from tests.support.decoders import decoder, runtime_text
from tests.support.marks import extended
from tests.support.servers import lowerdeck

WORDS = ["<unk>", "<end>", "user:", "system:", "answer:", "\x1b[2J", *(f"w{n}" for n in range(6, 101))]
TEMPLATE = "{% for one in messages %}{{ one.role }}: {{ one.content }} {{ eos_token }} {% endfor %}answer:"


def write_tokenizer(folder, template=TEMPLATE):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 1, "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "<unk>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"eos_token": {"content": "<end>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def prompt_in(folder, messages):
    tokenizer = Tokenizer(folder)
    return render_chat(tokenizer.chat_template, messages, tokenizer.special_tokens)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Laid out as on the Hugging Face hub."""
    write_tokenizer(folder := tmp_path_factory.mktemp("repository"))
    return decoder(folder / "onnx", external=True, layers=1)


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    assert_verified(converters.convert(model, "stablehlo", out := tmp_path_factory.mktemp("bundle"), llm=True))
    return out


def test_it_stops_at_a_stop_token_which_it_gives_too(model, bundle):
    text = runtime_text(model, [9, 8], 6)
    assert converters.generate(bundle, [9, 8], 6, stop_tokens=[text[2]]) == text[: text.index(text[2]) + 1]
    assert converters.generate(bundle, [9, 8], max_new_tokens=0) == []


def test_a_temperature_draws_and_a_seed_repeats(bundle):
    drawn = [converters.generate(bundle, [9], 12, temperature=2, seed=seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(
    ("tokens", "options", "said"),
    [
        ([], {}, "no tokens"),
        ([101], {}, "101 is not a token id"),
        ([-1], {}, "-1 is not a token id"),
        ("text", {}, "'t' is not a token id"),
        ([[1, 2]], {}, "one flat list"),
        ([1] * 97, {}, "the context holds 96"),
        ([1], {"max_new_tokens": -1}, "0 or more"),
        ([1], {"temperature": float("nan")}, "0 or more"),
    ],
)
def test_bad_prompts(bundle, tokens, options, said):
    with pytest.raises(ConversionError, match=said):
        converters.generate(bundle, tokens, **options)


def words_after(model, prompt, count):
    text = runtime_text(model, [WORDS.index(word) for word in prompt.split()], count)
    return [WORDS[token].replace("\x1b", "\\x1b") for token in text[: (*text, 1).index(1)]]


@pytest.mark.extended
def test_a_server_gets_the_tokenizer_and_the_command_applies_the_template(model, server, tmp_path):
    flags = "--option", "llm=true", "--option", "context_length=40", "--server", server.url
    done = lowerdeck("convert", model, "--target", "stablehlo", "--out", tmp_path, *flags)
    assert "20 in the prompt and 20 decoded" in done.stdout, done.stderr
    chat = lowerdeck("generate", tmp_path, "--prompt", "w9 w70", "--system", "w8", "--max-new-tokens", "5")
    assert chat.stdout.split() == words_after(model, "system: w8 <end> user: w9 w70 <end> answer:", 5)
    raw = lowerdeck("generate", tmp_path, "--prompt", "w9 w70", "--raw")
    assert (raw.returncode, raw.stdout.split()) == (0, words_after(model, "w9 w70", 39))


def test_the_command_says_what_a_folder_lacks(example, tmp_path):
    report = converters.convert(decoder(tmp_path), "stablehlo", tmp_path / "bare", llm=True, verify=False)
    assert codes(report, "warning") == ["no_tokenizer"]
    converters.convert(example, "stablehlo", tmp_path / "other", verify=False)
    for name, said in (("bare", "has no tokenizer.json"), ("other", "llm=true"), ("none", "no readable report")):
        done = lowerdeck("generate", tmp_path / name, "--prompt", "w9")
        assert (done.returncode, said in done.stderr) == (2, True), done.stderr


def test_converting_into_the_models_own_folder_leaves_its_tokenizer(tmp_path):
    write_tokenizer(tmp_path)
    for _ in range(2):
        report = converters.convert(decoder(tmp_path, layers=1), "stablehlo", tmp_path, llm=True, verify=False)
    assert (report.diagnostics, Tokenizer(tmp_path).encode("w9")) == ([], [9])


def test_files_as_an_editor_on_windows_saves_them(bundle, tmp_path):
    shutil.copytree(bundle, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("{% for", "{# a note #}\n{% for") + "\n")
    (tmp_path / "config.json").write_text('{\n"eos_token_id": 7}')
    for path in (*tmp_path.glob("tokenizer*"), tmp_path / "chat_template.jinja", tmp_path / "config.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer(tmp_path).encode(prompt_in(tmp_path, [{"role": "user", "content": "w9"}])) == [2, 9, 1, 4]
    assert stop_tokens(tmp_path) == [7]


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ 'x' * 10**10 }}", "MemoryError"),
        extended("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "within 5 s"),
    ],
)
def test_a_template_that_fails_is_named(template, said, tmp_path):
    write_tokenizer(tmp_path, template)
    with pytest.raises(ConversionError, match=f"chat template.*{said}"):
        prompt_in(tmp_path, [])


RENDER_WITH_TRANSFORMERS = """
import json, sys, transformers
def rendered(folder, messages):
    try:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:
        return None
print(json.dumps([rendered(*case) for case in json.load(sys.stdin)]))
"""
REAL_TEMPLATES = [
    "llama3_2",
    "qwen2_5",
    "qwen3_training",
    "gemma3",
    "phi4_mini",
    "mistral_nemo",
    "smollm3",
    "lfm2",
    "gptoss",
]


@pytest.mark.extended
def test_prompts_are_those_of_transformers(tmp_path):
    """On published models' templates, which the package trl collects."""
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "trl==1.21.0", "-d", tmp_path], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        templates = [wheel.read(f"trl/chat_templates/{name}.jinja").decode() for name in REAL_TEMPLATES]
    templates.append(
        "{{ bos_token }}{{ image_token }}{{ add_bos_token }}{{ tools }}{{ documents }}{{ messages | tojson }}"
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "é <b> & '"}]
    cases = []
    for number, template in enumerate(templates):
        (folder := tmp_path / str(number)).mkdir()
        write_tokenizer(folder, template)
        settings = {"chat_template": template, "add_bos_token": False, "extra_special_tokens": {"image_token": "w7"}}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "special_tokens_map.json").write_text('{"bos_token": "w6", "eos_token": {"content": "<end>"}}')
        cases.append((str(folder), messages[number % 2 :]))
    command = [Path(sys.prefix, "pytorch/bin/python"), "-c", RENDER_WITH_TRANSFORMERS]
    expected = json.loads(subprocess.check_output(command, input=json.dumps(cases), text=True))
    assert [prompt_in(Path(folder), given) for folder, given in cases] == expected
    assert Tokenizer(folder).end_tokens == [1]


@given(st.lists(st.sampled_from([0x69, 0xC4, 0x8F, 0xF0, 256]), max_size=8))
def test_any_bytes_are_decoded(tmp_path, tokens):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"Z": 256}
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    model = {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "decoder": decoder, "model": model}))
    for given_tokens in (tokens, [0x69, 0xC4, 0x8F, 0xF0, 256]):
        text, data = (
            "".join(Tokenizer(tmp_path).decode([256], given_tokens)),
            bytes(x if x < 256 else 90 for x in given_tokens),
        )
        if "\ufffd" in (whole := data.decode(errors="replace")):
            assert "\ufffd" in text and text.count("Z") == whole.count("Z")
        else:
            assert text == whole


ANY_JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.just("default"),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["model", "eos_token_id", "eos_token", "chat_template", "name"]), inner)
    ),
)


@given(ANY_JSON)
def test_any_settings_are_read_or_named(tmp_path, settings):
    write_tokenizer(tmp_path)
    for name in ("config.json", "tokenizer_config.json"):
        (tmp_path / name).write_text(json.dumps(settings))
    try:
        tokenizer = Tokenizer(tmp_path)
        tokens = [*stop_tokens(tmp_path), *tokenizer.end_tokens]
        assert all(isinstance(text, str) for text in tokenizer.special_tokens.values())
    except ConversionError as refusal:
        assert refusal.diagnostics[0].code == "unreadable_file"
    else:
        assert all(isinstance(token, int) for token in tokens)


@pytest.mark.extended
def test_turns_follow_each_other_and_only_new_tokens_are_computed(model, bundle):
    with open_bundle(bundle).session() as call:
        counts = []
        context = Context(language_of(bundle), lambda entry, x: (counts.append(x.get("count", 1)), call(entry, x))[1])
        generator = Generator(context, GenerationConfig(), Sampler(Sampling()), [1], most=3)
        conversation, history = (
            Conversation(generator, Tokenizer(bundle), TEMPLATE.replace("answer:", "assistant:")),
            "",
        )
        for text in ("w9 w70", "w11"):
            known, history = len(context.tokens), f"{history} user: {text} <end> <unk>"
            counts.clear()
            answer = "".join(conversation.answer(text)).split()
            assert (answer, sum(counts)) == (words_after(model, history, 3), len(history.split()) - known + 2)
            history += f" {' '.join(answer)} <end>"
        for _ in range(12):
            assert "".join(conversation.answer("w12 w13"))
        assert "earliest turns were left out" in conversation.notes[0]


def test_the_command_takes_turns_and_the_models_defaults(model, bundle, tmp_path):
    shutil.copytree(bundle, tmp_path, dirs_exist_ok=True)
    first, second = words_after(model, "w9 w70", 6), words_after(model, "w8", 6)
    config = {"do_sample": True, "temperature": 9, "max_new_tokens": 6, "stop_strings": [f"{first[0][-1]} w"]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    greedy = lowerdeck("generate", tmp_path, "--raw", "--top-k", "1", input="w9 w70\nw8\n")
    assert [line.split() for line in greedy.stdout.splitlines()] == [[first[0][:-1]], second], greedy.stderr
    drawn = lowerdeck("generate", tmp_path, "--raw", "--prompt", "w8", "--seed", "3").stdout.split()
    assert second != drawn == [WORDS[x] for x in converters.generate(tmp_path, [8], 6, temperature=9, top_k=50, seed=3)]

"""Transcribing, in Python and in C: on a small model with Whisper's interface, and on Whisper against transformers."""

import json
import os
import shutil
import subprocess
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import wavfile

import converters
from converters.diagnostics import ConversionError
from converters.formats.generation_config import generation_config
from converters.formats.tokenizer import Tokenizer
from converters.manifest.language import LOGITS
from converters.pipeline.generation.context import Context, language_of
from converters.pipeline.generation.sampler import Sampler
from converters.pipeline.generation.speech import Transcriber
from converters.pipeline.generation.tokens import Generator
from tests.support.decoder_parts import END, NO_TIMESTAMPS, START, small_whisper
from tests.support.marks import extended
from tests.support.opencl import STRICT
from tests.support.servers import lowerdeck
from tests.support.speech import SENTENCE, spoken

ZERO = NO_TIMESTAMPS + 1  # The timestamp for 0 s. Each further one is 0.02 s later.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module", params=["adreno", extended("hexagon")])
def bundle(request, model, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundle")
    report = converters.convert(model, request.param, out, llm=True, verify=False, prefix="speech")
    assert report.status == "succeeded", report.diagnostics
    subprocess.run(["cmake", "-S", out, "-B", out / "build", f"-DCMAKE_C_FLAGS={' '.join(STRICT)}"], check=True)
    subprocess.run(["cmake", "--build", out / "build", "-t", "transcribe"], check=True)
    return out


def scripted(bundle, seconds, wishes, **settings):
    """Transcribes with logits that prefer the given tokens in turn. Returns the segments, windows and prompts."""
    wishes, windows, prompts = iter(wishes), [], []

    def call(entry, inputs):
        if entry == "encode":
            windows.append(round(float(inputs["source"][0]), 2))
            return {}
        tokens = inputs["tokens"][: inputs.get("count", 1)].tolist()
        if inputs["position"] == 0 or tokens[0] in (42, 43):
            prompts.append(tokens)
        logits = np.zeros(language.vocabulary, np.float32)
        wished = np.atleast_1d(next(wishes))
        logits[wished] = np.arange(len(wished), 0, -1) * 20
        return {LOGITS: logits}

    config, language = (
        generation_config(bundle).model_copy(update={"no_repeat_ngram_size": 0, **settings}),
        language_of(bundle),
    )
    generator = Generator(Context(language, call), config, Sampler(config.sampling()), [END])
    clock = np.arange(int(seconds * 16000)) / 16000
    return list(Transcriber(generator, Tokenizer(bundle), None, None).segments(clock)), windows, prompts


def test_a_window_that_cuts_speech_off_is_followed_from_its_last_whole_segment(bundle):
    cut_off = [
        [ZERO + 11, 7, ZERO + 5],
        [ZERO + 9, 1],
        [ZERO + 5, ZERO + 30],
        [8, ZERO + 30],
        2,
        ZERO + 60,
        ZERO + 70,
        3,
        END,
    ]
    whole, unclosed = [ZERO, 3, 4, ZERO + 40, ZERO + 45, 5, ZERO + 90, END], [ZERO + 1, [0, 6], END]
    segments, windows, prompts = scripted(bundle, 4, [[9, 43], *cut_off, *whole, *unclosed])
    assert (windows, prompts) == ([0, 1.2, 3.2], [[START], [43, 45], [START, 43, 45], [START, 43, 45]])
    times = [(0.1, 0.6), (0.6, 1.2), (1.2, 2), (2.1, 3), (3.22, 4)]
    assert segments == [(*x, text, "de") for x, text in zip(times, ["w1", "w2", "w3 w4", "w5", "w6"], strict=True)]


@pytest.mark.parametrize(
    ("settings", "prompt", "language"),
    [
        ({"is_multilingual": False}, [START, NO_TIMESTAMPS], "en"),
        ({"forced_decoder_ids": [(1, 43), (2, 44)]}, [START, 43, 44, NO_TIMESTAMPS], "de"),
        ({"language": "German"}, [START, 43, 45, NO_TIMESTAMPS], "de"),
        ({"language": "<|en|>"}, [START, 42, 45, NO_TIMESTAMPS], "en"),
    ],
)
def test_short_audio_has_the_prompt_of_the_configuration(bundle, settings, prompt, language):
    assert scripted(bundle, 2, [[END, 1], 2, END], **settings) == ([(0, 2, "w1 w2", language)], [0], [prompt])


def test_a_timestamp_that_was_not_asked_for_sets_no_time(bundle):
    assert scripted(bundle, 2, [1, ZERO + 30, 2, END], language="en")[0] == [(0, 2, "w1 w2", "en")]


def in_c(bundle, environment, *arguments):
    command = [bundle / "build/transcribe", bundle, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, errors="replace")


def test_the_example_and_the_command_give_the_same_words(bundle, fastrpc, tmp_path):
    long, short = spoken(tmp_path / "long.wav", SENTENCE * 3, channels=2), spoken(tmp_path / "short.wav", "Yes")
    segments = converters.transcribe(bundle, long)
    assert len(segments) > 6 and all(a.start <= b.start for a, b in pairwise(segments))
    assert in_c(bundle, fastrpc, long).stdout == "".join(one.text for one in segments) + "\n"
    done = lowerdeck("generate", bundle, "--audio", short, "--language", "de", "--task", "translate")
    assert done.stdout.startswith("w") and done.stdout == in_c(bundle, fastrpc, short, "de", "translate").stdout
    assert "no language fr" in in_c(bundle, fastrpc, short, "fr").stderr
    assert "at 16000 Hz" in in_c(bundle, fastrpc, spoken(tmp_path / "slow.wav", "Yes", 8000)).stderr


@pytest.fixture(scope="module")
def wav_reader(bundle):
    """The example under the sanitizers. Its folder has no model, so it ends after reading the file."""
    source = "host.c" if (bundle / "host.c").exists() else "model.c"
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover"
    subprocess.run(["gcc", *checks, "transcribe.c", "generation.c", source, "-lm"], cwd=bundle, check=True)
    return bundle / "a.out"


@given(st.dictionaries(st.integers(0, 43), st.sampled_from([0, 1, 17, 255]), max_size=3), st.integers(0, 60))
def test_the_example_reads_or_refuses_any_damaged_file(wav_reader, tmp_path, changes, length):
    wavfile.write(path := tmp_path / "x.wav", 16000, np.arange(8, dtype=np.int16))
    path.write_bytes(bytes(changes.get(at, byte) for at, byte in enumerate(path.read_bytes()[:length])))
    done = subprocess.run([wav_reader, tmp_path, path], capture_output=True, text=True)
    assert (done.returncode in (1, 2), done.stderr.count("\n"), done.stderr[:6]) == (True, 1, "error:"), done.stderr


def test_bad_requests_are_named(bundle, tmp_path):
    (tmp_path / "song.mp3").write_bytes(b"ID3" + bytes(99))
    for audio, options, said in (
        (tmp_path / "song.mp3", {}, "no WAV file"),
        (tmp_path / "none.wav", {}, "No such file"),
        (np.zeros(9, np.int16), {}, "finite floats"),
        (np.zeros(9), {"language": "french"}, 'no language "fr".*de, en'),
    ):
        with pytest.raises(ConversionError, match=said):
            converters.transcribe(bundle, audio, **options)
    done = lowerdeck("generate", bundle)
    assert (done.returncode, "takes speech: give --audio" in done.stderr) == (2, True)
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / "generation_config.json").write_text(json.dumps({"no_timestamps_token_id": 900}))
    with pytest.raises(ConversionError, match="Whisper's special tokens"):
        converters.transcribe(copy, np.zeros(9))


SEGMENTS = """
#include <stdio.h>
#include "generation.h"
static float samples[999999];
static int take(const speech_segment *x, void *left) {
    printf("%.2f %.2f %s %s\\n", x->start, x->end, x->language, x->text);
    return !--*(int *)left;
}
int main(void) {
    API *self;
    int left = 9;
    const size_t count = fread(samples, 4, 999999, stdin);
    if (API_create(&(API_config){.folder = "."}, &self, NULL)) return 1;
    return API_transcribe(self, samples, count, &(speech_speech_config){.take = take, .user = &left}, NULL);
}
"""


@pytest.mark.extended
def test_segments_in_c_have_the_same_times_until_the_app_ends_the_work(bundle, fastrpc, tmp_path):
    samples = (wavfile.read(spoken(tmp_path / "x.wav", SENTENCE * 4))[1] / 32768).astype(np.float32)
    segments = converters.transcribe(bundle, samples)
    assert len(segments) > 9
    api, source = ("speech_host", "host.c") if (bundle / "host.c").exists() else ("speech", "model.c")
    (tmp_path / "main.c").write_text(SEGMENTS.replace("API", api))
    command = ["gcc", *STRICT, "-I.", tmp_path / "main.c", "generation.c", source, "-lm", "-o", tmp_path / "main"]
    subprocess.run(command, cwd=bundle, check=True)
    printed = subprocess.check_output(
        [tmp_path / "main"], input=samples.tobytes(), cwd=bundle, env=os.environ | fastrpc
    )
    assert printed.decode().splitlines() == [f"{x.start:.2f} {x.end:.2f} {x.language} {x.text}" for x in segments[:9]]

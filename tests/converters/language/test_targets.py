"""Language models on each target: the kernels on awkward shapes, the entry points, and what a token costs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import converters
from converters.engines.hexagon.emulator import emulating
from converters.engines.language import calls_for
from converters.ir import TensorType
from converters.report import Report
from converters.targets.bundles import open_bundle
from tests.support.checks import assert_verified
from tests.support.decoders import STYLES, decoder, runtime_logits, runtime_text
from tests.support.devices import ssh_board
from tests.support.hexagon import sanitized_host_run
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.opencl import STRICT, assert_right, build, spilling, under_oclgrind
from tests.support.properties import swept
from tests.support.servers import lowerdeck

TARGETS = ["stablehlo", "hexagon", "adreno"]
PROMPT = [5, 99, 0, 17, 17, 42, 3, 64, 8, 1, 77]


def convert(model, target, **options):
    assert_verified(report := converters.convert(model, target, model.parent / "out", llm=True, **options))
    return report


@st.composite
def shapes(draw):
    style, shared, block = draw(st.sampled_from(STYLES)), draw(st.integers(1, 3)), draw(st.sampled_from([16, 32, 64]))
    return {
        "style": style,
        "layers": 1,
        "hidden": block * draw(st.integers(1, 3)),
        "shared_heads": shared,
        "heads": shared * draw(st.integers(1, 3)),
        "width": draw(st.sampled_from([16, 48, 64] if style == "fused" else [2, 6, 20, 32, 80])),
        "inner": draw(st.integers(1, 130)),
        "vocabulary": draw(st.integers(2, 140)),
        "bits": draw(st.sampled_from([4, 8, None])),
        "block": block,
        "has_zeros": draw(st.booleans()),
        "window": draw(st.sampled_from([0, 1, 7, 33])),
        "softcap": draw(st.sampled_from([0, 1.5])),
        "interleaved": draw(st.booleans()),
        "like_gpt2": draw(st.booleans()),
    }


@pytest.mark.parametrize("target", TARGETS)
@swept(
    shapes(),
    st.sampled_from([2, 5, 9, 32]),
    examples=2,
    quick=[({"layers": 1, "bits": 8, "block": 16, "hidden": 48, "has_zeros": True, "window": 33, "softcap": 1.5}, 9)],
    further=[({"layers": 1, "style": "written_out", "bits": None, "width": 6, "heads": 8}, 5)],
)
def test_awkward_shapes(target, tmp_path_factory, shape, chunk):
    convert(decoder(tmp_path_factory.mktemp("shape"), **shape), target, prefill_chunk=chunk)


@pytest.mark.extended
@pytest.mark.parametrize("target", [extended("stablehlo"), "hexagon", extended("adreno")])
def test_a_context_that_is_filled_to_its_end(target, tmp_path):
    """It takes several rounds of every target's loop over the cache, and a window that moves across them."""
    model = decoder(tmp_path, layers=1, hidden=32, heads=2, positions=1100, window=600, has_zeros=True)
    prompt = np.random.default_rng(0).integers(0, 101, (1, 1090))
    report = convert(model, target, inputs={"input_ids": prompt}, prefill_chunk=100)
    assert report.verification.decoded_tokens == 10
    assert len(converters.generate(tmp_path / "out", prompt[0], 50, stop_tokens=[])) == 11


@pytest.mark.parametrize(
    ("target", "shape", "options"),
    [
        extended("stablehlo", {"dtype": np.float16, "style": "written_out", "bits": None}, {}),
        extended("hexagon", {"dtype": np.float16}, {"arch": "v81"}),
        extended("hexagon", {}, {"canonicalize_qnn": True}),
        ("adreno", {"dtype": np.float16}, {"precision": "fp16", "storage": "buffer", "device": "8xx"}),
    ],
)
def test_halves_and_other_options(target, shape, options, tmp_path):
    model = decoder(tmp_path, layers=1, **shape)
    convert(model, target, **options)
    (logits,) = converters.run(tmp_path / "out", {"input_ids": np.array([PROMPT])}).values()
    np.testing.assert_allclose(logits[0, 0], runtime_logits(model, PROMPT)[-1], atol=0.03)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = decoder(tmp_path_factory.mktemp("model"), hidden=128, width=32, inner=256, vocabulary=1000)
    (path.parent / "generation_config.json").write_text(json.dumps({"eos_token_id": [1000, 7]}))
    return path


@pytest.fixture(scope="module")
def bundles(model):
    for target in TARGETS:
        named = {} if target == "stablehlo" else {"prefix": "chat"}
        assert_verified(converters.convert(model, target, model.parent / target, llm=True, prefill_chunk=4, **named))
    return model.parent


@pytest.mark.parametrize("target", TARGETS)
def test_weights_stay_packed_and_are_stored_once(target, model, bundles):
    stored = sum(x.stat().st_size for x in (bundles / target).glob("*") if x.name.endswith(("weights.bin", "mlirbc")))
    assert 0.9 < stored / model.stat().st_size < 1.25  # The embedding alone is over a quarter.


@pytest.mark.parametrize("target", ["hexagon", "adreno"])
def test_the_example_and_the_benchmark_build_and_run(target, model, bundles, fastrpc, tmp_path):
    folder, environment = bundles / target, os.environ | fastrpc
    subprocess.run(["cmake", "-S", folder, "-B", tmp_path, f"-DCMAKE_C_FLAGS={' '.join(STRICT)}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)

    def generate(most, *prompt):
        command = [tmp_path / "generate", folder, *map(str, (most, *prompt))]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert generate(9, *PROMPT).stdout.split() == list(map(str, runtime_text(model, PROMPT, 9, width=32)))
    assert len(generate(9, *[3] * 95).stdout.split()) == 2  # The context is full.
    assert "1000 is no token of a vocabulary of 1000" in generate(9, 1000).stderr
    done = subprocess.run([tmp_path / "benchmark", folder, "1"], env=environment, capture_output=True, text=True)
    assert_right(done)


CONVERSATION = """
#include <string.h>
#include "model.h"
static float first[CHAT_VOCABULARY], again[CHAT_VOCABULARY];
static const int32_t tokens[CHAT_CONTEXT_LENGTH] = {4, 8, 15, 16, 23, 42}, other[] = {9, 9, 9, 9, 9, 9, 9};
int main(void) {
    chat *self;
    if (chat_create(&(chat_config){.folder = "."}, &self, NULL) || chat_prefill(self, tokens, 6, first, NULL)) return 1;
    chat_reset(self);
    if (chat_prefill(self, other, 7, again, NULL) || chat_length(self) != 7) return 2;
    const int code = chat_prefill(self, tokens, CHAT_CONTEXT_LENGTH - 6, again, NULL);
    if (code != CHAT_OVERFLOW || chat_length(self) != 7) return 3;
    chat_reset(self);
    if (chat_prefill(self, tokens, 6, again, NULL) || memcmp(first, again, sizeof first)) return 4;
    if (chat_decode(self, -1, again, NULL) != CHAT_BAD_ARGUMENT || chat_decode(self, 1, again, NULL)) return 5;
    chat_destroy(self);
}
"""


def test_a_reset_forgets_and_a_refused_call_changes_nothing(bundles, tmp_path):
    (tmp_path / "main.c").write_text(CONVERSATION)
    command = ["gcc", *STRICT, "-I.", tmp_path / "main.c", "model.c", "-o", tmp_path / "main"]
    subprocess.run(command, cwd=bundles / "adreno", check=True)
    assert subprocess.run([tmp_path / "main"], cwd=bundles / "adreno").returncode == 0


@pytest.mark.extended
def test_a_board_follows_the_same_tokens(model, bundles, fastrpc, tmp_path):
    with ssh_board(tmp_path, fastrpc) as environment:
        done = lowerdeck("verify", model, bundles / "hexagon", "--device", "ssh:board", "--json", env=environment)
    check = json.loads(done.stdout)["verification"]
    assert (check["status"], check["decoded_tokens"], check["device"]["accelerator"]) == ("passed", 32, "Hexagon v73")


def test_adreno_takes_seven_launches_a_layer_and_reads_each_weight_once(bundles):
    report, weights = Report.load(bundles / "adreno"), (bundles / "adreno/weights.bin").stat().st_size
    decode, language = report.language.entries["decode"], report.language
    assert decode.steps <= 2 * 7 + 6
    assert decode.bytes_moved < 1.15 * (weights + 4 * language.cache_elements_per_token * language.context_length)


@pytest.mark.extended
def test_adrenos_kernels_are_clean_in_any_group_and_their_work_follows_the_length(tmp_path, mesa):
    model = decoder(tmp_path, layers=1, hidden=32, heads=2, inner=32, vocabulary=40, positions=2048, has_zeros=True)
    folder, loads = tmp_path / "out", []
    for context in (64, 2048):
        assert spilling(convert(model, "adreno", context_length=context, prefill_chunk=9)) == []
        subprocess.run(
            ["gcc", *STRICT, "model.c", "generation.c", "generate.c", "-lm", "-o", "generate"], cwd=folder, check=True
        )
        counting = os.environ | {"OCLGRIND_INST_COUNTS": "1", "OCLGRIND_DATA_RACES": "1"}
        command = ["oclgrind", "./generate", ".", "3", *map(str, range(11))]
        done = subprocess.run(command, cwd=folder, env=counting, capture_output=True, text=True, check=True)
        assert done.stderr == ""
        loads.append(sum(map(int, re.findall(r"([\d]+) - load global", done.stdout.replace(",", "")))))
    assert 0 < loads[0] == loads[1]
    build(folder)
    assert_right(under_oclgrind(folder, OCLGRIND_MAX_WGSIZE="2"))


def test_hexagons_packets_follow_the_tokens_and_the_length(bundles):
    report, folder = Report.load(bundles / "hexagon"), bundles / "hexagon"
    logits = [TensorType(np.dtype("float32"), (1000,))]
    with emulating(folder / "runner", folder / "weights.bin", logits, len(report.kernels)) as call:

        def packets(kernel, tokens, position):
            inputs = open_bundle(folder).padded(*calls_for(tokens, position, report.language))
            counted = zip(report.kernels, call(list(inputs.values()))[1], strict=True)
            entry = "prefill" if len(tokens) > 1 else "decode"
            return sum(count for step, count in counted if (step.kernel, step.entry) == (kernel, entry))

        assert packets("hvx_attention", [1], 90) > 2 * packets("hvx_attention", [1], 3)
        assert packets("hvx_projection", [1] * 4, 0) > 1.5 * packets("hvx_projection", [1] * 2, 0)
        work = sum(step.multiply_adds for step in report.kernels if step.entry == "decode")
        assert work / packets("hvx_projection", [1], 0) > 15
        last = report.language.context_length - 1
        for outside, nearest in ((-1000, 0), (last + 1000, last)):  # No position strays from the cache.
            assert packets("hvx_attention", [1], outside) == packets("hvx_attention", [1], nearest)


def test_a_float_embedding_is_no_reason_to_leave_the_emulator(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Gather(floats(20_000, 64), net.input("ids", [2], np.int64)))
    assert_verified(report := converters.convert(model, "hexagon", tmp_path, emulation_seconds=0.1))
    assert "qemu" in report.verification.engine


@pytest.mark.extended
def test_hexagons_plain_c_gives_the_bits_of_hvx_and_touches_nothing_else(tmp_path):
    model = decoder(tmp_path, layers=1, bits=8, hidden=48, block=16, has_zeros=True, softcap=3.0)
    report, folder = convert(model, "hexagon", prefill_chunk=16), tmp_path / "out"
    inputs = open_bundle(folder).padded(*calls_for(PROMPT, 0, report.language))
    (emulated,) = converters.run(folder, {"input_ids": np.array([PROMPT])}).values()
    assert "qemu" in report.verification.engine
    assert sanitized_host_run(folder, inputs) == emulated.tobytes()


def test_stablehlo_has_three_functions_and_its_cache_is_donated(model, bundles):
    page = (Path(__file__).parents[3] / "docs/language-models.md").read_text()
    (code,) = re.findall(r"## StableHLO.*?```python\n(.*?)```", page, re.DOTALL)
    checks = "\nstep(decode, cache, [7], 4)\nassert all(x.is_deleted() for x in cache)"
    printed = subprocess.check_output([sys.executable, "-c", code + checks], cwd=bundles / "stablehlo", text=True)
    assert list(map(int, printed.split())) == runtime_text(model, [1, 2, 3], 2, width=32)

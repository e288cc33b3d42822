"""Two models of each target in one program."""

import os
import re
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
from converters.formats.prefix import prefixed_code
from converters.loops.printer import comment_text
from tests.support.checks import assert_verified, codes
from tests.support.models import Net

# The prefix, the target, the number of elements, and what each is multiplied by.
MODELS = [("det", "adreno", 3, 2), ("rec", "adreno", 5, 3), ("wake", "hexagon", 4, 5), ("Words2", "hexagon", 6, 7)]

USE = """
{{
    const {api}_config config = {{.folder = "{prefix}"}};
    float x[{macro}_INPUT_0_BYTES / 4] = {{1}}, y[{macro}_OUTPUT_0_BYTES / 4];
    if ({api}_create(&config, &{prefix}_loaded, NULL)) return 1;
    if ({api}_run({prefix}_loaded, (const void *[]){{x}}, (void *[]){{y}}, NULL)) return 2;
    printf("%zu %g\\n", sizeof y / 4, y[0]);
}}"""


def scaling(path, size, factor):
    net = Net()
    return net.save(path, net.Mul(net.input("model_input", [size]), np.float32(factor), name="model_run"))


def test_four_models_link_into_one_program(tmp_path, fastrpc):
    top, uses, ends = ["#include <stdio.h>"], [], []
    cmake = ["cmake_minimum_required(VERSION 3.16)", "project(app C)", "add_executable(app main.c)"]
    for prefix, target, size, factor in MODELS:
        model = scaling(tmp_path / f"{prefix}.onnx", size, factor)
        assert_verified(converters.convert(model, target, tmp_path / prefix, prefix=prefix))
        api, header = (prefix, "model.h") if target == "adreno" else (f"{prefix}_host", "host.h")
        top += [f'#include "{prefix}/{header}"', f"static {api} *{prefix}_loaded;"]
        uses.append(USE.format(api=api, prefix=prefix, macro=prefix.upper()))
        ends.append(f"{api}_destroy({prefix}_loaded);")
        cmake += [f"add_subdirectory({prefix})", f"target_link_libraries(app PRIVATE {prefix})"]
        for file in (tmp_path / prefix).iterdir():
            if file.suffix in (".c", ".h", ".md", ".txt"):
                assert re.findall(r'(?<!")\b(?:lib)?model_\w+|\bMODEL_\w+', file.read_text()) == [], file
        assert '"model_input"' in (tmp_path / prefix / "model.h").read_text()
    (tmp_path / "main.c").write_text("\n".join([*top, "int main(void) {", *uses, *ends, "}"]))
    cmake.append("target_sources(app PRIVATE wake/model.c Words2/model.c)")  # As a fallback on the CPU.
    (tmp_path / "CMakeLists.txt").write_text("\n".join(cmake))
    for command in ["cmake", "-B", "build", "-DCMAKE_C_FLAGS=-Werror"], ["cmake", "--build", "build"]:
        subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
    done = subprocess.run(["build/app"], cwd=tmp_path, env=os.environ | fastrpc, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{size} {factor}" for _, _, size, factor in MODELS]
    assert (tmp_path / "wake/libwake_skel.so").exists()


def test_the_host_build_runs_a_model_with_a_prefix(tmp_path):
    report = converters.convert(
        scaling(tmp_path / "m.onnx", 3, 2), "hexagon", tmp_path, prefix="net", emulation_seconds=0
    )
    assert_verified(report)
    assert "host build" in report.verification.engine


@pytest.mark.parametrize("prefix", ["", "two words", "1st", "a/b", "a\n", "class", "test", "int", "time", "launch"])
def test_a_prefix_that_would_not_build_is_refused(prefix, tmp_path):
    report = converters.convert(scaling(tmp_path / "m.onnx", 3, 2), "adreno", tmp_path, prefix=prefix)
    assert codes(report, "error") == ["invalid_option"] and "prefix" in report.errors[0].message


@given(st.lists(st.sampled_from(["model", "model_", "MODEL_", '"', "\\", "*/", "/*", " ", "\n"])).map("".join))
def test_a_users_name_stays_as_it_is(name):
    quoted = comment_text(name)
    code = f'#include "model.h"\nmodel *model_run; /* {quoted}: the model\'s MODEL_OK */ step0_model_a("model_run");'
    expected = f'#include "model.h"\nnet *net_run; /* {quoted}: the model\'s NET_OK */ step0_model_a("net_run");'
    assert prefixed_code(code, "net") == expected

"""Mesa's figures: how its listing is read, and what it makes of the tuned kernels."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
from converters.engines.ir3 import read_listing
from converters.passes import PassContext
from converters.targets.adreno.devices import DEVICES
from converters.targets.adreno.figures import add_mesa_figures
from converters.targets.bundles import open_bundle
from tests.support.models import Net, floats
from tests.support.networks import MINILM_DIMS, minilm
from tests.support.opencl import multiply_adds_per_slot, spilling
from tests.support.quantized import quantized_copy

LISTING = """MESA: info: Native code for unnamed CL shader:
MESA: info: l1:
MESA: info: mad.f32 r0.x, r0.y, r0.z, r0.x
MESA: info: l2:
MESA: info: (sy)(rpt2)mad.f16 hr0.x, hr0.y, (r)hr1.x, (r)hr0.x
MESA: info: (nop3) cmps.s.ge p0.x, r1.x, 8
MESA: info: dp4acc.mixed.low r2.x, r2.y, r2.z, r2.x
MESA: info: br p0.x, #l3
MESA: info: jump #l2
MESA: info: l3:
MESA: info: stp.u32 p[r0.x], r0.y, 1
MESA: info: jump #l1
MESA: info: ; CL prog 1/1: 0 last-baryf, 13 half, 5 full, 4 constlen
MESA: info: ; CL prog 1/1: 12 max_waves, 1 double_threadsize
"""


def test_a_listing_gives_the_figures_of_its_innermost_loop():
    code = read_listing(LISTING.replace("12 max", "2 max") + LISTING)
    assert (code.registers, code.waves, code.wave_size, code.spills) == (7, 12, 128, 1)
    assert (code.loop_multiply_adds, code.loop_slots) == (3 + 4, 3 + 4 + 1 + 1 + 1)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(LISTING.splitlines()) | st.text(max_size=20)))
def test_any_listing_gives_figures_or_a_value_error(lines):
    with suppress(ValueError):
        code = read_listing("\n".join([LISTING.splitlines()[0], *lines, *LISTING.splitlines()[-2:]]))
        assert code.loop_multiply_adds <= 4 * code.loop_slots


@pytest.mark.extended
@pytest.mark.parametrize("device", DEVICES)
def test_no_tuned_kernel_spills(mesa, resnet18, depthwise_network, device, tmp_path):
    int8 = quantized_copy(resnet18, (1, 3, 224, 224), "qdq-int8")
    for model, options, least in [
        (resnet18, {}, 0.7),
        (resnet18, {"arithmetic": "half"}, 0.7),
        (int8, {}, 0.5 if device == "6xx" else 2),
        (depthwise_network, {"precision": "fp16"}, 0.5),
        (minilm(), {"dims": MINILM_DIMS}, 0.7),
    ]:
        report = converters.convert(model, "adreno", tmp_path, verify=False, device=device, **options)
        assert {kernel.mesa.adreno for kernel in report.kernels} == {DEVICES[device].model}
        assert spilling(report) == [], options
        assert multiply_adds_per_slot(report) > least, options


def test_a_spill_is_seen_and_a_failure_is_only_a_warning(mesa, tmp_path):
    net = Net()
    model = net.save(tmp_path / "model.onnx", net.Relu(net.feed(np.abs(floats(3)))))
    report = converters.convert(model, "adreno", tmp_path, verify=False)
    assert report.kernels[0].mesa.spills == 0
    body = "float own[500]; for (int i = 0; i < 500; ++i) own[(int)x[i]] = i; x[0] = own[(int)x[1]];"
    context = PassContext(manifest=open_bundle(tmp_path).manifest)
    for text in body, "undeclared;":
        (tmp_path / "kernels.cl").write_text(f"kernel void step0(global float *x) {{ {text} }}")
        add_mesa_figures(context, tmp_path, mesa, DEVICES["7xx"])
    assert context.manifest.kernels[0].mesa.spills > 0
    assert [(found.code, "undeclared" in found.message) for found in context.diagnostics] == [("no_mesa_figures", True)]

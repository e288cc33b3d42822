"""The cost of a QNN bundle, which is read from the schedule that Qualcomm's compiler writes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import converters
from converters.engines.hexagon.qnn_schedule import ScheduledOp, Totals, read_schedule, totals
from tests.support.checks import codes
from tests.support.models import Net, floats

SCHEMATIC = """bandwidth_information = [
{"opid" : 0x0000403600000011 , "dram_read": 1 , "dram_write": 2 , "vtcm_read": 30 , "vtcm_write": 40, "is_dma": 0},
{"opid" : 0x0000405f0000001a , "dram_read": 0 , "dram_write": 0 , "vtcm_read": 500 , "vtcm_write": 600, "is_dma": 0},
{"opid" : 0x0000404900000003 , "dram_read": 0 , "dram_write": 7000 , "vtcm_read": 7000 , "vtcm_write": 0, "is_dma": 1},
]
\t\t0x404900000003: {'flags' : ()},
\t\t0x403600000011: {
\t\t\t'flags': ('uses_hvx',),
\t\t},
\t\t0x405f0000001a: {
\t\t\t'flags': ('uses_hmx',),
\t\t},
0x0000000000000011: 'it's "mine"',
  '#12': opdesc( 0x404900000003, "@Spill", ptr=0x55593a506a10, runlist_pos = 21,
"""


def test_a_schedule_is_read_by_unit_and_node():
    schedule = read_schedule(SCHEMATIC)
    assert schedule[0] == ScheduledOp('it\'s "mine"', "", "vector", 1, 2, 70)
    assert totals(schedule) == Totals(vector_bytes=73, matrix_bytes=1100, dram_bytes=7003, spilled_bytes=7000, ops=2)


@given(st.integers(0, len(SCHEMATIC)), st.integers(0, 40), st.text() | st.sampled_from(["9" * 5000, "-", "0x", "\n"]))
def test_a_damaged_schedule_keeps_its_other_ops(start, length, damage):
    schedule = read_schedule(SCHEMATIC[:start] + damage + SCHEMATIC[start + length :])
    assert 1 <= len(schedule) <= 3 and min(totals(schedule)) >= 0


def cost_of(net, folder, *outputs, soc="SM8650"):
    model = net.save(folder / "m.onnx", *outputs)
    return converters.convert(model, "hexagon", folder / "out", backend="qnn", soc=soc, verify=False)


def test_the_cost_is_credited_to_source_nodes(tmp_path):
    net = Net()
    large = net.Conv(net.feed(floats(1, 64, 32, 32)), floats(64, 64, 3, 3), pads=[1] * 4, name="large/é_1")
    report = cost_of(net, tmp_path, large, net.Sin(net.feed(floats(8)), name="small"))
    cost, image_bytes = report.cost, 64 * 32 * 32 * 4
    assert cost.unit == "bytes" and "SM8650" in cost.source and not report.diagnostics
    assert [(node.node, node.op) for node in cost.nodes] == [("large/é_1", "Conv"), ("small", "Sin")]
    assert image_bytes <= cost.nodes[0].value < cost.value  # It reads one image in float16, and writes one.
    assert 2 * image_bytes < cost.dram_bytes < 3 * image_bytes  # The input, the output and the weights.


@pytest.mark.parametrize(("soc", "warnings"), [("SM8450", []), ("SM7450", ["spills"])])
def test_tensors_beyond_the_chips_vtcm_are_spilled(tmp_path, soc, warnings):
    """The mean needs all 5 MB before any is used again. One chip has 8 MB, and the other the compiler's default."""
    net = Net()
    x = net.Conv(net.feed(floats(1, 32, 72, 72)), floats(512, 32, 1, 1))
    y = net.Conv(net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x))), floats(32, 512, 1, 1))
    assert codes(cost_of(net, tmp_path, y, soc=soc), "warning") == warnings

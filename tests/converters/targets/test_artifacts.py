"""What holds for the artifacts of every target."""

import json
import os

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.checks import ALL_TARGETS, assert_like_runtime
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.properties import swept
from tests.support.servers import lowerdeck

NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)


@swept(
    st.lists(NAMES, min_size=3, max_size=3, unique=True),
    examples=6,
    quick=[
        (['in"}) // \\', "*/ #error\n%0", "é,</b>$(x)??/"],),
    ],
    further=[(["t0", "t1", "main"],)],
)
def test_names_stay_text(target, names):
    first, second, node = names
    net = Net()
    net.Tanh(
        net.Add(net.feed(floats(2), first), floats(2), outputs=["the middle value"]),
        name=node,
        outputs=[second],
    )
    report = assert_like_runtime(net, second, target)
    assert [x.name for x in (*report.inputs, *report.outputs)] == [first, second]


def test_unusual_interfaces_keep_their_order(target):
    net = Net()
    z, _unused, scalar = (
        net.feed(floats(2, 3), "z"),
        net.feed(floats(4), "unused"),
        net.feed(np.array(2, np.float32), "a"),
    )
    y = net.Mul(z, scalar)
    outputs = [
        y,
        net.Identity(y),
        net.Identity(z),
        net.Shape(z),
        net.Identity(floats(20) > 0),
        net.ReduceSum(y, keepdims=0),
        z,
    ]
    assert_like_runtime(net, outputs, target)


@pytest.mark.parametrize(
    ("target", "network"), [("hexagon", "example"), *(extended(name, "depthwise_network") for name in ALL_TARGETS)]
)
def test_artifacts_are_byte_identical_wherever_they_are_made(target, network, request, tmp_path):
    model, made = request.getfixturevalue(network), []
    for seed in ("1", "2"):
        out, environment = tmp_path / f"folder{seed}", os.environ | {"PYTHONHASHSEED": seed}
        done = lowerdeck("convert", model, "--target", target, "--out", out, "--no-verify", env=environment)
        assert done.returncode == 0, done.stderr
        made.append(json.loads((out / "report.json").read_text())["artifacts"])
    assert made[0] == made[1]

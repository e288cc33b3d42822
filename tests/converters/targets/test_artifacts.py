"""What holds for the artifacts of every target."""

import json
import os

import numpy as np
from hypothesis import example
from hypothesis import strategies as st

from tests.support.checks import assert_like_runtime
from tests.support.models import Net, floats
from tests.support.properties import given_on_target
from tests.support.servers import lowerdeck

NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)


@given_on_target(st.lists(NAMES, min_size=3, max_size=3, unique=True), examples=6)
@example(['in"}) // \\', "*/ #error\n%0", "é,</b>$(x)??/"])
@example(["t0", "t1", "main"])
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


def test_artifacts_are_byte_identical_wherever_they_are_made(target, depthwise_network, tmp_path):
    made = []
    for seed in ("1", "2"):
        out = tmp_path / f"folder{seed}"
        done = lowerdeck(
            "convert",
            depthwise_network,
            "--target",
            target,
            "--out",
            out,
            "--no-verify",
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        assert done.returncode == 0, done.stderr
        made.append(json.loads((out / "report.json").read_text())["artifacts"])
    assert made[0] == made[1]

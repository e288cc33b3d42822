"""The standard's Attention where its errata changed it, against ONNX Runtime."""

import numpy as np
import pytest

from tests.support.checks import assert_like_runtime
from tests.support.models import Net, floats


def test_a_causal_mask_on_a_static_cache(target):
    net = Net(opset=24)
    q, cache = net.feed(floats(2, 2, 2, 8)), net.feed(floats(2, 1, 6, 8))
    assert_like_runtime(
        net, net.Attention(q, cache, cache, "", "", "", net.feed(np.array([4, 6])), is_causal=1), target
    )


@pytest.mark.parametrize("is_bool", [True, False])
def test_a_fully_masked_row_gives_zeros(target, is_bool):
    net, allowed = Net(opset=23), np.tri(3, k=-1, dtype=bool)
    q, mask = net.feed(floats(1, 1, 3, 4)), net.feed(allowed if is_bool else np.where(allowed, 0, -np.inf).astype("f4"))
    assert_like_runtime(net, net.Attention(q, q, q, mask), target)


def test_softcap_lets_no_masked_token_in(target):
    net = Net(opset=23)
    q = net.feed(floats(1, 2, 4, 8))
    assert_like_runtime(net, net.Attention(q, q, q, is_causal=1, softcap=2.0), target)

"""`converters.run` on many samples."""

import numpy as np
import pytest

import converters
from converters.engines.bundle import Bundle
from tests.support.models import Net, floats


@pytest.mark.parametrize(("width", "groups"), [(4, [150]), (1 << 17, [64, 64, 22])])
def test_the_artifact_is_loaded_again_only_to_bound_the_memory(width, groups, tmp_path, monkeypatch):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Neg(net.input("x", [1, width])))
    converters.convert(model, "stablehlo", tmp_path / "out", verify=False)
    sizes, run_all = [], Bundle.run_all
    monkeypatch.setattr(Bundle, "run_all", lambda self, x, entry: sizes.append(len(x)) or run_all(self, x, entry))
    (actual,) = converters.run(tmp_path / "out", {"x": (samples := floats(150, 1, width))}).values()
    np.testing.assert_array_equal(actual, -samples)
    assert sizes == groups

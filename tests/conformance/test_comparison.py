import numpy as np
import pytest

from tests.conformance.comparison import difference

EXPECTED = np.float32([0, 1, -300, np.inf, np.nan])


def test_rounding_is_no_difference():
    assert difference({"y": EXPECTED * np.float32(1.0005) + np.float32(1e-4)}, {"y": EXPECTED}, {}) is None


@pytest.mark.parametrize(("index", "wrong"), [(0, 0.01), (1, 1.01), (1, np.nan), (2, -301), (3, -np.inf), (4, 0)])
def test_one_wrong_element_is_found(index, wrong):
    (actual := EXPECTED.copy())[index] = wrong
    assert "1 wrong elements" in difference({"y": actual}, {"y": EXPECTED}, {})


@pytest.mark.parametrize("actual", [np.int32([10**6 + 1]), np.int64([10**6]), np.int32([[10**6]])])
def test_integers_types_and_shapes_must_be_equal(actual):
    assert difference({"y": actual}, {"y": np.int32([10**6])}, {})

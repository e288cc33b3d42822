import numpy as np
import pytest

import converters
from tests.support.checks import assert_verified, codes
from tests.support.models import Net, floats


@pytest.fixture
def convert(tmp_path):
    def convert(shapes, **options):
        net = Net()
        outputs = [net.Tanh(net.input(name, shape)) for name, shape in shapes.items()]
        return converters.convert(net.save(tmp_path / "m.onnx", *outputs), "tosa", tmp_path, **options)

    return convert


@pytest.mark.parametrize("leading", ["batch", "N", "unk__12", "s77", None, -1])
def test_an_unbound_batch_size_is_1_with_a_warning(convert, leading):
    report = convert({"x": [leading, 3]})
    assert_verified(report)
    assert (report.inputs[0].shape, codes(report, "warning")) == ([1, 3], ["defaulted_dimension"])


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (["seq", 3], "--dim seq=N"),
        (["num_points", 3], "--dim num_points=N"),
        (["n", "n"], "--dim n=N"),
        (["s77", "s77"], "--dim s77=N"),
        (["2*frames", 3], "--dim frames=N"),
        ([None], "--input-shape x="),
        ([None, "batch", 3], "--input-shape x="),
    ],
)
def test_a_leading_dimension_that_is_no_batch_size_is_asked_for(convert, shape, words):
    report = convert({"x": shape})
    assert (codes(report), codes(report, "warning")) == (["unbound_dimension"], [])
    assert words in report.errors[0].hint


def test_a_leading_dimension_is_asked_for_beside_a_bounded_one(convert):
    assert codes(convert({"x": ["seq", "width"]}, max_dims={"width": 4})) == ["unbound_dimension"]


def test_a_vector_beside_a_batch_of_images_has_a_batch_size(convert):
    report = convert({"image": [None, 3, 2, 2], "step": [None]}, verify=False)
    assert [one.shape for one in report.inputs] == [[1, 3, 2, 2], [1]]


@pytest.mark.parametrize(("leading", "size"), [("batch", 1), ("seq", 20)])
def test_calibration_samples_are_split_only_along_a_batch(convert, leading, size):
    report = convert({"x": [leading, 3]}, inputs={"x": floats(20, 3)}, quantize="int8", verify=False)
    assert report.inputs[0].shape == [size, 3]


def test_other_unbound_dimensions_are_listed_with_the_option_to_pass(convert):
    report = convert({"x": [1, "height", "width"], "y": [1, None], "z": None})
    assert codes(report) == ["unbound_dimension"]
    for words in ("--dim height=N", "--dim width=N", "--input-shape y=", "--input-shape z="):
        assert words in report.errors[0].hint


@pytest.mark.parametrize(
    "options",
    [
        {"dims": {"n": 2, "m": 5}},
        {"input_shapes": {"x": (np.int64(2), 5)}},
        {"inputs": {"x": floats(2, 5), "y": floats(5, 2)}},
    ],
)
def test_a_name_bound_once_holds_everywhere(convert, options):
    report = convert({"x": ["n", "m"], "y": ["m", "n"]}, **options)
    assert_verified(report)
    assert ([output.shape for output in report.outputs], report.diagnostics) == ([[2, 5], [5, 2]], [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dims": {"batsh": 2}}, 'Did you mean "batch"'),
        ({"input_shapes": {"xx": [1, 3]}}, 'Did you mean "x"'),
        ({"input_shapes": {"x": [1, 4]}}, "fixed at 3"),
        ({"input_shapes": {"x": [3]}}, "rank is 2"),
        ({"input_shapes": {"x": [2, 3]}, "dims": {"batch": 4}}, "already 4"),
        ({"dims": {"batch": 0}}, "greater than"),
    ],
)
def test_bindings_that_do_not_fit(convert, options, words):
    report = convert({"x": ["batch", 3]}, **options)
    assert (codes(report), words in str(report.errors[0])) == (["invalid_option"], True)


@pytest.mark.parametrize(
    ("dims", "given", "shape"),
    [
        (["n", "n + 2", "2*n"], {"n": 3}, [3, 5, 6]),
        (["n", "n + 2"], {"n": 3, "n + 2": 9}, [3, 9]),
        (["2*n", 4], {}, [2, 4]),
        (["n - 1", 4], {}, [1, 4]),
        (["batch-size", "seq-len"], {"seq-len": 7}, [1, 7]),
        (["__import__('os')", 2], {"__import__('os')": 3}, [3, 2]),
    ],
)
def test_dimensions_that_are_formulas(dims, given, shape, tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.Relu(net.input("x", dims)))
    assert converters.convert(model, "tosa", tmp_path, dims=given, verify=False).inputs[0].shape == shape

"""A damaged TFLite file converts, or is refused with a reason. It is never our own error."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
from converters.limits import ModelLimits, limited_by
from tests.converters.importers.tflite.cases import CASES
from tests.converters.importers.tflite.networks import classifier
from tests.support.tflite import Tflite

MANY = settings(max_examples=settings.default.max_examples * 12)
NUMBERS = st.sampled_from([-(2**31), -2, -1, 0, 1, 2, 3, 5, 9, 100, 2**31 - 1])


def assert_handled(content):
    with tempfile.TemporaryDirectory() as folder, limited_by(ModelLimits(max_constant_mb=16, max_input_mb=16)):
        (path := Path(folder, "m.tflite")).write_bytes(content)
        report = converters.convert(path, "tosa", Path(folder, "out"), verify=False, diagnose_seconds=0)
    assert [found for found in report.errors if found.code == "internal_error" or not found.hint] == []
    return report


def built(name):
    net = Tflite()
    net.returns(*CASES[name](net))
    return net


def test_a_truncated_file_is_refused(tmp_path):
    content = classifier(tmp_path / "m.tflite")[1].read_bytes()
    for length in range(8, len(content) - 16, 97):
        assert [found.code for found in assert_handled(content[:length]).errors] == ["invalid_model"]


@MANY
@given(st.sampled_from(sorted(CASES)), st.data())
def test_changed_bytes(name, data):
    content = bytearray(built(name).content())
    for _ in range(data.draw(st.integers(1, 4))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    assert_handled(bytes(content))


def _change_a_field(holder, data):
    """A number, or a list of them, which may get another length."""
    fields = sorted(name for name, x in vars(holder).items() if isinstance(x, int | float | list | np.ndarray))
    if not fields:
        return
    name = data.draw(st.sampled_from(fields))
    old = getattr(holder, name)
    if isinstance(old, list | np.ndarray):
        changed, place = list(old), data.draw(st.integers(0, len(old)))
        changed[place : place + 1] = data.draw(st.lists(NUMBERS, max_size=2))
        setattr(holder, name, changed)
    elif not name.startswith("builtinOptions"):
        setattr(holder, name, data.draw(NUMBERS))


@pytest.mark.extended
@MANY
@given(st.sampled_from(sorted(CASES)), st.data())
def test_changed_fields(name, data):
    """The flatbuffer stays sound, so the damage reaches the importers."""
    net = built(name)
    graph = data.draw(st.sampled_from(net.model.subgraphs))
    options = [one.builtinOptions for one in graph.operators if one.builtinOptions]
    grids = [one.quantization for one in graph.tensors if one.quantization]
    kind = data.draw(st.sampled_from([x for x in (graph.tensors, graph.operators, options, grids) if x] + [None]))
    if kind is None:
        buffer = data.draw(st.sampled_from(net.model.buffers))
        buffer.data = np.array(data.draw(st.lists(NUMBERS, max_size=8)), "int32").view("uint8")
    else:
        _change_a_field(data.draw(st.sampled_from(kind)), data)
    try:
        content = net.content()
    except (TypeError, AttributeError):  # The number doesn't fit the field.
        return
    assert_handled(content)

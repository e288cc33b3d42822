"""Whole networks on PoCL, through the service."""

import pytest

from tests.support.checks import assert_job_verified
from tests.support.networks import MINILM_DIMS, minilm
from tests.support.quantized import quantized_copy


def launches(job):
    assert_job_verified(job)
    assert "checked by clang without doubles" in job["report"]["verification"]["engine"]
    return job["report"]["device_use"]["launches"]


@pytest.mark.extended
@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "device": "8xx"}, {"storage": "buffer"}], ids=str)
def test_resnet18(server, resnet18, options):
    assert launches(server.convert(resnet18, "adreno", **options)) <= 24


@pytest.mark.extended
def test_int8_resnet18_keeps_its_weights_in_8_bits(server, resnet18):
    job = server.convert(quantized_copy(resnet18, (1, 3, 224, 224), "qdq-int8"), "adreno")
    assert launches(job) <= 24
    assert job["report"]["device_use"]["peak_memory_bytes"] < resnet18.stat().st_size / 3


@pytest.mark.extended
def test_depthwise_network(server, depthwise_network):
    job = server.convert(depthwise_network, "adreno", device="6xx")
    assert launches(job) <= 27
    assert [kernel["kernel"] for kernel in job["report"]["kernels"]].count("depthwise") == 6


@pytest.mark.extended
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_minilm(server, precision):
    assert launches(server.convert(minilm(), "adreno", dims=MINILM_DIMS, precision=precision)) <= 45

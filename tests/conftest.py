import os
import re

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, settings

from app.example import example_model
from tests.support import networks
from tests.support.checks import ALL_TARGETS
from tests.support.models import Net, floats
from tests.support.servers import Server

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # For subprocesses. Each core has a test running, and idle threads spin.

# Variants of whole-network tests, left out of `make test` for its half hour. Each has a sibling that stays in.
EXTENDED = re.compile(
    r"test_light_networks\[light_(vgg19-|(?!squeezenet|shufflenet|inception_v1)\w+-tosa)"
    r"|test_quantized_types\[resnet18"
    r"|test_profile_int_has_no_float\w+\[resnet18-(qoperator|qdq-uint8)"
    r"|test_quantized_networks_verify\[resnet18-(tosa|stablehlo-qdq)"
    r"|test_dynamically_quantized_minilm\[stablehlo"
    r"|test_resnet18\[\{'storage"
    r"|test_minilm\[fp32"
    r"|test_float_networks_under_the_emulator_at_a_small_size\[minilm"
    r"|test_float_networks\[resnet18-host"
    r"|test_resnet18_from_torch_mlir\[stablehlo"
    r"|test_an_installed_copy_serves_and_converts\[git"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if EXTENDED.match(item.name):
            item.add_marker("extended")


settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    phases=[Phase.explicit, Phase.generate],  # Shrinking takes minutes where each example compiles a model.
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=300, phases=list(Phase)
)
settings.load_profile("seeded")


@pytest.fixture(params=ALL_TARGETS, scope="session")
def target(request):
    return request.param


@pytest.fixture(autouse=True)
def fewer_examples_where_each_is_compiled(request, monkeypatch):
    """Keeps `make test` within its half hour. The thorough profile runs as many there as on any target."""
    own = getattr(request.function, "_hypothesis_internal_use_settings", None)
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    if own and own.derandomize and (share := {"hexagon": 2, "adreno": 4}.get(parameters.get("target"))):
        fewer = settings(own, max_examples=max(own.max_examples // share, 2))
        monkeypatch.setattr(request.function, "_hypothesis_internal_use_settings", fewer)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def example(models):
    onnx.save(example_model(), models / "example.onnx")
    return models / "example.onnx"


@pytest.fixture(scope="session")
def slow_model(models):
    """A small file that keeps a conversion busy for minutes."""
    net = Net()
    x, filters = net.input("x", [1, 64, 256, 256]), net.weight(floats(64, 64, 3, 3) / np.float32(24))
    for _ in range(400):
        x = net.Tanh(net.Conv(x, filters, pads=[1] * 4))
    return net.save(models / "slow.onnx", x)


@pytest.fixture(scope="session")
def refused_model(models):
    net = Net()
    return net.save(models / "refused.onnx", net.NonZero(net.Relu(net.input("x", [4])), name="<find>|&"))


@pytest.fixture(scope="session")
def split_model(models):
    """The example, with its weights in a file of their own."""
    (models / "split").mkdir()
    path = models / "split/model.onnx"
    onnx.save(example_model(), path, save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    return path


@pytest.fixture(scope="session")
def resnet18(models):
    return networks.resnet18(models / "resnet18.onnx")


@pytest.fixture(scope="session")
def depthwise_network(models):
    return networks.depthwise_network(models / "depthwise.onnx")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data")) as running:
        yield running

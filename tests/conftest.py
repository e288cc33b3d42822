import os
import signal

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, settings

from app.example import example_model
from converters.engines.mesa import Mesa
from tests.support import networks
from tests.support.checks import ALL_TARGETS
from tests.support.fastrpc import build_stand_in
from tests.support.models import Net, floats
from tests.support.properties import USUAL_EXAMPLES
from tests.support.servers import Server

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("ADRENO_MESA", "off")  # It adds seconds to each conversion. The fixture `mesa` turns it on.
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # For subprocesses. Each core has a test running, and idle threads spin.

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # PyTorch is installed without bytecode, and is imported many times.


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored. The commands that tests interrupt would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=USUAL_EXAMPLES,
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


@pytest.fixture
def mesa(monkeypatch):
    monkeypatch.delenv("ADRENO_MESA")
    found = Mesa.find()
    assert found, "Run `make mesa`."
    return found


@pytest.fixture(scope="session")
def fastrpc(tmp_path_factory):
    return build_stand_in(tmp_path_factory.mktemp("fastrpc"))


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
    return net.save(models / "refused.onnx", net.Multinomial(net.Relu(net.input("x", [4])), name="<find>|&"))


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

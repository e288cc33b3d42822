import pytest

from tests.support.servers import Server


@pytest.fixture(scope="session")
def server_without_a_worker(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("api"), "--workers", 0) as running:
        yield running


@pytest.fixture
def api(server_without_a_worker):
    """An empty server on which jobs stay queued. Tests share its process, so its request metrics keep counting."""
    server_without_a_worker.erase()
    return server_without_a_worker

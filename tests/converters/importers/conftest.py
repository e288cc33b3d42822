import pytest

from tests.support.checks import ALL_TARGETS
from tests.support.marks import extended


@pytest.fixture(params=[name if name == "tosa" else extended(name) for name in ALL_TARGETS], scope="session")
def target(request):
    """An importer is the same for every target, so `make test` uses the quickest one, unless a test names others."""
    return request.param

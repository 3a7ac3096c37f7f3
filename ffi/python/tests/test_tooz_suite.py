"""The tests that ship in tooz's wheel."""

import pytest
from tooz import coordination
from tooz.tests.test_coordination import TestAPI
from tooz.tests.test_partitioner import TestPartitioner

__all__ = ["TestAPI", "TestPartitioner"]

# They leave coordinators running.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(autouse=True)
def driver(monkeypatch, server, dead_address):
    monkeypatch.setenv("TOOZ_TEST_URL", server.tooz_url)
    get = coordination.get_coordinator

    # One test takes it that nothing listens on port 1, and would then wait for five seconds.
    def redirected(url, *arguments):
        quick = f"//{dead_address}/f00?connect_timeout=0.1"
        return get(url.replace("//localhost:1/f00", quick), *arguments)

    monkeypatch.setattr(coordination, "get_coordinator", redirected)

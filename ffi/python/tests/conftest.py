import contextlib
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Server

import heirlock

# Those of tooz's tests that are for other kinds of driver.
NOT_APPLICABLE = {
    "test_get_lock_release_broken": "there is no break_, since nothing would stop the holder",
    "test_timeout": "it wants a live process to expire for not calling heartbeat()",
    "test_watch_join_group_disappear": "it runs only with three drivers that it names",
}


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[it for it in items if it.name in NOT_APPLICABLE])
    items[:] = [it for it in items if it.name not in NOT_APPLICABLE]


# tooz turns NotImplemented into a skip.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"an unexpected skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"))
    yield server
    server.kill()


@pytest.fixture
def start_server(tmp_path_factory):
    """For a test that needs one to itself."""
    with contextlib.ExitStack() as stack:

        def start(*flags):
            server = Server(tmp_path_factory.mktemp("server"), *flags)
            stack.callback(server.kill)
            return server

        yield start


@pytest.fixture
def dead_address():
    """A port of ours that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def connect(server):
    clients = []

    def connect(**options):
        clients.append(heirlock.Client(server.url, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.abandon()


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def other(connect):
    return connect()


@pytest.fixture
def name():
    return f"volume/{uuid.uuid4()}"


@pytest.fixture
def spawn():
    pool = ThreadPoolExecutor(16)
    yield pool.submit
    pool.shutdown(wait=False)

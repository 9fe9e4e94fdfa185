from contextlib import ExitStack

import pytest
import redis
from relay import Proxy, Relay
from servers import Server

import verdis
from verdis import _core, _session


def pytest_itemcollected(item):
    """Lets `-k 'not postgres'` leave out every test that needs PostgreSQL."""
    if "postgres" in item.fixturenames:
        item.extra_keyword_matches.add("postgres")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs_redis_py"):
        version, lack = mark.args
        if redis.VERSION < version:
            pytest.skip(f"{item.originalname}: redis-py {redis.__version__} {lack}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test that is skipped for any other reason fails, so that none drops out unnoticed."""
    report = yield
    is_too_old = any(redis.VERSION < mark.args[0] for mark in item.iter_markers("needs_redis_py"))
    if report.skipped and not is_too_old:
        report.outcome, report.longrepr = "failed", f"it may not be skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def as_in_a_new_process(request, monkeypatch):
    """The system hands out ports again, and a write must not pass for an earlier test's retry."""
    make = _core.Conversation
    monkeypatch.setattr(
        _core, "Conversation", lambda *args: make(*args[:-1], f"{args[-1]} {request.node.nodeid}")
    )
    _session._reached.clear()
    _session._rules.cache_clear()


@pytest.fixture
def server():
    with Server("--save", "") as server:
        yield server


@pytest.fixture
def proxy(server, fault_proxy):
    return fault_proxy(server.url)


@pytest.fixture(params=[2, 3], ids=["resp2", "resp3"])
def r(proxy, request):
    with verdis.Redis(host=proxy.host, port=proxy.port, protocol=request.param) as client:
        yield client


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay


@pytest.fixture(params=["package", "proxy"])
def door(request):
    """Takes a server's port, and gives a function that makes clients with the one changed line."""

    def open_door(port):
        kind = verdis.Redis
        if request.param == "proxy":
            kind, port = redis.Redis, stack.enter_context(Proxy(f"redis://127.0.0.1:{port}")).port
        return lambda **options: kind(host="127.0.0.1", port=port, **options)

    with ExitStack() as stack:
        yield open_door

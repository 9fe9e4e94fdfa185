import pytest
from servers import Server

import verdis


def pytest_itemcollected(item):
    """Lets `-k 'not postgres'` leave out every test that needs PostgreSQL."""
    if "postgres" in item.fixturenames:
        item.extra_keyword_matches.add("postgres")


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

"""The `fault_proxy` fixture. pytest finds it wherever Verdis is installed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest

from .testing import FaultProxy

__all__ = ["fault_proxy"]


@pytest.fixture
def fault_proxy() -> Iterator[Callable[[str], FaultProxy]]:
    """Call it with a server's URL to get a `FaultProxy` that closes when the test ends."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(FaultProxy(url))

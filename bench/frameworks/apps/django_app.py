"""A Django view that uses django-redis. Its "job" is to count one visit."""

import sys
import time
import traceback
from collections.abc import Callable

import common
from django.conf import settings  # type: ignore[import-untyped]
from django.core.cache import cache  # type: ignore[import-untyped]

options: dict[str, object] = {
    "SOCKET_CONNECT_TIMEOUT": 0.5,
    "SOCKET_TIMEOUT": 0.5,
    "IGNORE_EXCEPTIONS": True,
}
if common.WITH_VERDIS:
    options["CONNECTION_POOL_CLASS"] = "verdis.ConnectionPool"
backend = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": common.URL, "OPTIONS": options}
settings.configure(CACHES={"default": backend})


def timed(waits: list[float], call: Callable[..., object], *args: object) -> object:
    start = time.monotonic()
    try:
        return call(*args)
    finally:
        waits.append(time.monotonic() - start)


def view(job: str, waits: list[float]) -> str:
    timed(waits, cache.get, f"{job}:read")
    is_first = timed(waits, cache.add, f"{job}:count", 0)
    if not is_first:
        # None is how django-redis shows an exception that it has ignored.
        return "raised" if is_first is None else "waived"
    try:
        count = timed(waits, cache.incr, f"{job}:count")
    except ValueError:  # The counter is gone, as any key of a cache may be.
        return "raised"
    stored = timed(waits, cache.set, f"{job}:page", "text")
    return "raised" if None in (count, stored) else "confirmed"


for line in sys.stdin:
    waits: list[float] = []
    try:
        outcome = view(line.strip(), waits)
    except Exception:
        traceback.print_exc()
        outcome = "crashed"
    print(outcome, max(waits), flush=True)

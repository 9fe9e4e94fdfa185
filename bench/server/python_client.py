"""`python_client.py MODULE WORK PORT`: for each count on its input, does the work that often.

MODULE is `redis` or `verdis`. After each count it prints the seconds that it took.
"""

import importlib
import sys
import time
from collections.abc import Callable

LARGE = b"x" * 100_000
# What any script costs, and the least that one must do to apply a write once.
BARE = "return redis.call('INCRBY', KEYS[1], ARGV[1])"
LEAST = """redis.call('GET', KEYS[2])
local reply = redis.call('INCRBY', KEYS[1], ARGV[1])
redis.call('SET', KEYS[2], reply)
return reply"""


def main(module: str, name: str, port: str) -> None:
    make_client = importlib.import_module(module).Redis
    client = make_client("127.0.0.1", int(port))

    def connect_and_write() -> None:
        with make_client("127.0.0.1", int(port)) as short_lived:
            short_lived.incr("counter")

    bare, least = client.register_script(BARE), client.register_script(LEAST)
    works: dict[str, Callable[[], object]] = {
        "incr": lambda: client.incr("counter"),
        "bare script": lambda: bare(["counter"], [1]),
        "least script": lambda: least(["counter", "position"], [1]),
        "set": lambda: client.set("large", LARGE),
        "getex": lambda: client.getex("large", ex=3600),
        "connect": connect_and_write,
    }
    work = works[name]
    for count in sys.stdin:
        started = time.perf_counter()
        for _ in range(int(count)):
            work()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

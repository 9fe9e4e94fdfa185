"""The usual hand-written consumer, which is at least once: `consume.py URL` sums the stream `s`."""

import sys
from typing import Any

import redis


def consume(url: str) -> None:
    client = redis.Redis.from_url(url, protocol=2)
    while True:
        streams: Any = client.xreadgroup("g", "python", {"s": ">"}, count=1000)
        if not streams:
            return
        page = streams[0][1]
        pipeline = client.pipeline(transaction=False)
        for _, fields in page:
            pipeline.hincrby(b"balance:" + fields[b"customer"], "cents", fields[b"amount"])
        pipeline.xack("s", "g", *(id_ for id_, _ in page))
        pipeline.execute()


consume(*sys.argv[1:])

"""An application on redis-py: `retries.py pipeline|transaction default|careful`."""

import os
import sys
from urllib.parse import urlparse

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

work, settings = sys.argv[1:]
url = urlparse(os.environ["REDIS_URL"])
options = {"retry": Retry(NoBackoff(), 0)} if settings == "careful" else {}
client = redis.Redis(url.hostname, url.port, **options)


def add_one(pipe):
    old = int(pipe.get("n") or 0)
    pipe.multi()
    pipe.set("n", old + 1)


if work == "pipeline":
    pipe = client.pipeline(transaction=False)
    for number in range(1000):
        pipe.incr(f"n:{number}")
    pipe.execute()
else:
    client.transaction(add_one, "n")

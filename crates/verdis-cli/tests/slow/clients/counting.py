"""redis-py with its default retries: `counting.py ROUNDS`. Each kind of write adds 1 per round."""

import os
import sys
from urllib.parse import urlparse

import redis

url = urlparse(os.environ["REDIS_URL"])
client = redis.Redis(url.hostname, url.port, int(url.path[1:] or 0), client_name="counting")
script = client.register_script("return redis.call('INCR', KEYS[1])")


def add_one(pipe):
    old = int(pipe.get("watched") or 0)
    pipe.multi()
    pipe.set("watched", old + 1)


for number in range(1, int(sys.argv[1]) + 1):
    assert client.incr("single") == number
    assert script(["scripted"]) == number
    for key, is_block in ("piped", False), ("block", True):
        pipe = client.pipeline(transaction=is_block)
        assert pipe.incr(key).get(key).execute() == [number, b"%d" % number]
    client.transaction(add_one, "watched")

"""`increment.py URL` sends a pipeline of 1,000 INCRs with redis-py's default settings."""

import sys
from urllib.parse import urlparse

import redis


def increment(url: str) -> None:
    address = urlparse(url)
    pipe = redis.Redis(str(address.hostname), address.port or 0).pipeline(transaction=False)
    for number in range(1000):
        pipe.incr(f"n:{number}")
    print(len(pipe.execute()), "replies")


increment(sys.argv[1])

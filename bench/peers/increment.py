"""`increment.py URL [MODULE [from_url]]` sends a pipeline of 1,000 INCRs with default settings."""

import importlib
import sys
from urllib.parse import urlparse

import redis


def increment(url: str, module: str = "redis", constructor: str = "Redis") -> None:
    package, address = importlib.import_module(module), urlparse(url)
    if constructor == "from_url":
        client = package.from_url(url)
    else:
        client = package.Redis(host=address.hostname, port=address.port)
    pipe = client.pipeline(transaction=False)
    for number in range(1000):
        pipe.incr(f"n:{number}")
    try:
        print(len(pipe.execute()), "replies")
    except redis.RedisError as error:
        print(type(error).__name__)


increment(*sys.argv[1:])

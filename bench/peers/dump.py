"""The usual hand-written replay: `dump.py URL FILE` writes the stream `s` as JSON Lines."""

import json
import sys
from typing import Any

import redis


def dump(url: str, path: str) -> None:
    client = redis.Redis.from_url(url, decode_responses=True)
    start = "-"
    with open(path, "w", encoding="utf-8") as file:
        while True:
            page: Any = client.xrange("s", start, "+", count=1000)
            if not page:
                return
            file.writelines(json.dumps({"id": id_, "fields": fields}) + "\n" for id_, fields in page)
            start = "(" + page[-1][0]


dump(*sys.argv[1:])

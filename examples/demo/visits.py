"""Counts five visits with the module that is named: redis or verdis."""

import importlib
import os
import sys
import urllib.parse

port, key = urllib.parse.urlsplit(os.environ["REDIS_URL"]).port, os.urandom(8)
r = importlib.import_module(sys.argv[1]).Redis(host="127.0.0.1", port=port)
print("5 visits, and the counter says", [r.incr(key) for _ in range(5)][-1])

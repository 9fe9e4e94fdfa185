"""The redis-py versions whose connection classes Verdis knows."""

import re

import redis

REDIS_PY = tuple(int(number) for number in re.findall(r"\d+", redis.__version__)[:3])

if not (5, 0, 1) <= REDIS_PY < (8, 3):
    raise ImportError(
        f"Verdis needs redis-py 5.0.1 to 8.2, and this is {redis.__version__}. It builds on "
        "redis-py's connection classes, and with others it cannot promise that writes apply once."
    )

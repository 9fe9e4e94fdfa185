"""What the Python applications share. producer.py describes the lines that they read and print."""

import os
import sys
import time
import traceback
from collections.abc import Callable

KEY_PREFIX = os.environ.get("KEY_PREFIX")
URL = os.environ["REDIS_URL"]
SENTINELS = [("127.0.0.1", int(port)) for port in os.environ["SENTINEL_PORTS"].split()]
MASTER_NAME = os.environ["MASTER_NAME"]
WITH_VERDIS = "WITH_VERDIS" in os.environ


def note(job: str) -> None:
    """Records a run where no fault can reach it."""
    with open(os.environ["RUNS_FILE"], "a") as file:
        file.write(f"{job}\n")


def serve(enqueue: Callable[[str], object]) -> None:
    for line in sys.stdin:
        start = time.monotonic()
        try:
            outcome = "waived" if enqueue(line.strip()) is None else "confirmed"
        except Exception:
            traceback.print_exc()
            outcome = "raised"
        print(outcome, time.monotonic() - start, flush=True)

"""Enqueues five orders, and has a Celery worker ship them."""

import os
import threading

from celery import Celery  # type: ignore[import-untyped]
from celery.contrib.testing.worker import start_worker  # type: ignore[import-untyped]

app = Celery(broker=os.environ["REDIS_URL"])
shipped: list[int] = []
has_last = threading.Event()


def ship(order: int) -> None:
    shipped.append(order)
    if order == 5:
        has_last.set()


task = app.task(name="ship")(ship)
for number in range(1, 6):
    task.delay(number)
with start_worker(app, perform_ping_check=False):
    has_last.wait(60)
print(f"{len(shipped)} of 5 orders were shipped:", *shipped)

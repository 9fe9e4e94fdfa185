"""A Celery application. `tasks.py COUNT` queues tasks, and `tasks.py work` runs them."""

import os
import sys

import redis
from celery import Celery

app = Celery("tasks", broker=os.environ["REDIS_URL"])


@app.task(name="note")
def note(number):
    redis.Redis.from_url(os.environ["REDIS_URL"]).rpush("done", number)


if sys.argv[1] == "work":
    app.worker_main(["worker", "--pool=solo", "--loglevel=error", "--without-mingle", "--without-gossip"])
else:
    for number in range(int(sys.argv[1])):
        note.delay(number)

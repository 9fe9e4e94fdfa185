"""Runs 1,000 contended transactions on redis-py, and prints who was aborted and who wrote what."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import redis

KEYS = ["a", "b", "c", "brief"]
done = Event()


def connect(name):
    return redis.Redis.from_url(sys.argv[1], client_name=name)


def transact(number):
    client, chance, aborts = connect(f"tx{number}"), random.Random(number), 0
    for _ in range(250):
        key = chance.choice(KEYS)
        with client.pipeline() as pipe:
            pipe.watch(key)
            pipe.get(key)
            pipe.multi()
            pipe.incr("result" if key == "brief" else key)
            try:
                pipe.execute()
            except redis.WatchError:
                aborts += 1
    return f"tx{number}", aborts


def repeat(name, write):
    client = connect(name)
    while not done.wait(0.003):
        write(client)


writers = {
    "setter": lambda client: client.set("a", 1),
    "scripter": lambda client: client.eval("redis.call('incr', KEYS[1])", 1, "b"),
    "expirer": lambda client: client.set("brief", 1, px=1),
    "idler": lambda client: [client.set(key, 0, nx=True) for key in "abc"],
}
connect("setup").mset({"a": 0, "b": 0, "c": 0})
with ThreadPoolExecutor(8) as pool:
    running = [pool.submit(repeat, name, write) for name, write in writers.items()]
    try:
        print(json.dumps(dict(pool.map(transact, range(4)))))
    finally:
        done.set()
    for writer in running:
        writer.result()

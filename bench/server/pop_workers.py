"""`pop_workers.py MODULE PORT PROCESSES COMMAND KEY...`: workers that wait in a blocking pop.

MODULE is `redis` or `verdis`. A job is the time of its push, and each worker prints its age in ns.
"""

import importlib
import os
import sys
import time

# As Celery's.
POP_SECONDS = 1


def main(module: str, port: str, processes: str, command: str, *keys: str) -> None:
    make_client = importlib.import_module(module).Redis
    for _ in range(int(processes) - 1):
        if os.fork() == 0:
            break
    pop = getattr(make_client("127.0.0.1", int(port)), command)
    while True:
        if popped := pop(keys, POP_SECONDS):
            os.write(1, b"%d\n" % (time.monotonic_ns() - int(popped[1])))


if __name__ == "__main__":
    main(*sys.argv[1:])

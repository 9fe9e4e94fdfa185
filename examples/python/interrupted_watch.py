"""Who interrupted a transaction? Run it with a server's URL."""

import sys

import verdis

r = verdis.from_url(sys.argv[1])
r.set("verdis-demo:limit", 1)


def double(tx: verdis.Tx) -> int:
    limit = int(tx.get("verdis-demo:limit") or 0) * 2
    if tx.attempt == 1:
        # This stands for another program.
        r.actor("billing").set("verdis-demo:limit", 5)
    tx.queue.set("verdis-demo:limit", limit)
    return limit


outcome = r.transact(double, "verdis-demo:limit", explain=True)
for attempt in outcome.attempts:
    print(attempt.result, attempt.touched, [writer.actor for writer in attempt.writers])
print("the limit is", outcome.result())

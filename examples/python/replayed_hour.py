"""Copies an hour of orders into SQLite, exactly once. Run it with a server's URL."""

import sqlite3
import sys
from datetime import UTC, datetime, timedelta

import verdis

r = verdis.from_url(sys.argv[1], decode_responses=True)
nine = datetime(2024, 5, 1, 9, tzinfo=UTC)
r.delete("verdis-demo:orders")
for minute in range(0, 120, 10):
    r.xadd(
        "verdis-demo:orders", {"cents": 250}, id=f"{int(nine.timestamp() + minute * 60) * 1000}-0"
    )

db = sqlite3.connect(":memory:")
db.execute("CREATE TABLE orders (id TEXT, cents INTEGER)")


def copy(entry: verdis.Entry) -> None:
    db.execute("INSERT INTO orders VALUES (?, ?)", (entry.id, entry["cents"]))


hour = r.replay("verdis-demo:orders", since=nine, until=nine + timedelta(hours=1), job="copy")
for run in ("first", "second"):
    print(f"the {run} run copied {hour.run(copy, db=db).delivered} orders")

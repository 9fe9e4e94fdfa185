"""Which commands of a pipeline applied? Run it with a server's URL."""

import sys

import verdis

r = verdis.from_url(sys.argv[1])
r.delete("verdis-demo:visits")

pipeline = r.pipeline(transaction=False)
pipeline.incr("verdis-demo:visits")
pipeline.lpush("verdis-demo:visits", "not a list")
pipeline.set("verdis-demo:visits", 0, nx=True)

for op in pipeline.run():
    print(op.command, op.verdict, op.error or op.reply)

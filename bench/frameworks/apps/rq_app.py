"""An rq producer. The worker is rq's own command."""

from urllib.parse import urlsplit

import common
import rq

if common.WITH_VERDIS:
    from verdis import Redis, Sentinel
else:
    from redis import Redis, Sentinel  # type: ignore[assignment]

if common.SENTINELS:
    connection = Sentinel(common.SENTINELS).master_for(common.MASTER_NAME)
else:
    connection = Redis(host="127.0.0.1", port=urlsplit(common.URL).port or 0)
queue = rq.Queue(connection=connection)
# rq would draw an id before it sends anything, so naming the job changes nothing.
common.serve(lambda job: queue.enqueue(common.note, job, job_id=job))

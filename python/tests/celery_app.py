import os
import sys

import celery
import jobs

import verdis

verdis.install(verdis.Settings(deadline=60))

app = celery.Celery("celery_app", broker=os.environ["BROKER"])
app.conf.update(worker_enable_remote_control=False, broker_connection_max_retries=None)
note = app.task(name="note")(jobs.note)

if __name__ == "__main__":
    for number in range(int(sys.argv[2]), int(sys.argv[3])):
        note.apply_async((sys.argv[1], number), retry_policy={"max_retries": 100})

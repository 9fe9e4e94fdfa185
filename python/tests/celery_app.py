import os
import sys

import celery
import jobs

import verdis

PATIENT = verdis.Settings(deadline=60)
verdis.install(PATIENT)

app = celery.Celery("celery_app", broker=os.environ["BROKER"])
app.conf.update(worker_enable_remote_control=False, broker_connection_max_retries=None)
r = verdis.from_url(os.environ["BROKER"], settings=PATIENT)


@app.task(name="note", bind=True)
def note(task, path, number):
    r.once(task.request.id).rpush("done", number)
    jobs.note(path, number, "requeued" if task.request.delivery_info["redelivered"] else "first")


if __name__ == "__main__":
    for number in range(int(sys.argv[2]), int(sys.argv[3])):
        note.apply_async((sys.argv[1], number), retry_policy={"max_retries": 100})

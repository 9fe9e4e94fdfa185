"""A Celery application. As a program, it is the producer."""

import common
from celery import Celery  # type: ignore[import-untyped]

if common.WITH_VERDIS:
    import verdis

    verdis.install()

app = Celery(broker=common.URL)
note = app.task(name="note")(common.note)

if __name__ == "__main__":
    common.serve(note.delay)

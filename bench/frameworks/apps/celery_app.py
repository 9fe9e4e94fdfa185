"""A Celery application. As a program, it is the producer."""

import common
from celery import Celery  # type: ignore[import-untyped]

if common.WITH_VERDIS:
    import verdis

    verdis.install()

url = ";".join(f"sentinel://{host}:{port}" for host, port in common.SENTINELS) or common.URL
options = {"master_name": common.MASTER_NAME} if common.SENTINELS else {}
options |= {"global_keyprefix": common.KEY_PREFIX} if common.KEY_PREFIX else {}
app = Celery(broker=url, broker_transport_options=options)
note = app.task(name="note")(common.note)

if __name__ == "__main__":
    common.serve(note.delay)

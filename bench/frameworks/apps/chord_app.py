"""A Celery application whose job is a chord of two parts. Only its callback counts as a run."""

import common
from celery import chord  # type: ignore[import-untyped]
from celery_app import app, options, url

app.conf.update(result_backend=url, result_backend_transport_options=options)


def _part(job: str) -> str:
    # The result lets the relay tell which requests follow this part.
    return f"{job}:part"


def _gather(results: list[str]) -> None:
    first, _ = results
    common.note(first.removesuffix(":part"))


part = app.task(name="part")(_part)
gather = app.task(name="gather")(_gather)

if __name__ == "__main__":
    common.serve(lambda job: chord([part.s(job), part.s(job)])(gather.s()))

"""An arq application. As a program, it is the producer."""

import asyncio

import common
from arq.connections import RedisSettings, create_pool

if common.WITH_VERDIS:
    import verdis

    verdis.install()


async def note(_context: object, job: str) -> None:
    common.note(job)


class WorkerSettings:
    functions = (note,)
    redis_settings = RedisSettings.from_dsn(common.URL)


if __name__ == "__main__":
    with asyncio.Runner() as runner:
        pool = runner.run(create_pool(WorkerSettings.redis_settings))
        # arq would draw an id before it sends anything, so naming the job changes nothing.
        # It returns None for "already queued".
        common.serve(lambda job: runner.run(pool.enqueue_job("note", job, _job_id=job)))

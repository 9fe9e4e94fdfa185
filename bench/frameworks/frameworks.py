"""How each framework is started, where it can be struck, and where it keeps its jobs."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import redis
import wire
from cluster import TAG

# Unlike a pipeline, this reads keys of any type at one moment.
_CONTENTS = """
local read = {list = {'LRANGE', 0, -1}, zset = {'ZRANGE', 0, -1}, hash = {'HVALS'}}
local all = {}
for _, key in ipairs(KEYS) do
  local how = read[redis.call('TYPE', key).ok]
  for _, value in ipairs(how and redis.call(how[1], key, unpack(how, 2)) or {}) do
    all[#all + 1] = value
  end
end
return all
"""


def _contents(client: redis.Redis, *keys: str) -> Any:
    return client.eval(_CONTENTS, len(keys), *keys)


def _jobs_under(*keys: str) -> Callable[[redis.Redis], set[str]]:
    return lambda client: wire.jobs_in(b" ".join(_contents(client, *keys)))


def _bullmq_jobs(prefix: str, client: redis.Redis) -> set[str]:
    ids = _contents(client, *(f"{prefix}:jobs:{state}" for state in ("wait", "active", "failed")))
    return _jobs_under(*(f"{prefix}:jobs:{number.decode()}" for number in ids))(client)


def counted_visits(client: redis.Redis) -> Counter[str]:
    """How often the cache's counter of each job was raised."""
    keys: Any = client.keys(":1:job-*:count")
    return +Counter({wire.jobs_in(key).pop(): int(client.get(key) or 0) for key in keys})


@dataclass(frozen=True)
class Framework:
    name: str
    producer: str
    """A command, with the placeholders of `Programs`."""
    worker: str | None
    """Likewise. A cache has none."""
    steps: Mapping[str, str]
    """For each step of a job, the words that only its request has, however Verdis wraps it."""
    jobs_held: Callable[[redis.Redis], set[str]]
    """The jobs that the server holds as waiting, in progress or failed."""
    longest_call: float = math.inf
    """The producer's timeout times its tries."""
    blocks_for_jobs: bool = True
    """Whether an idle worker waits in a blocking command."""
    recovers_by_chance: bool = False
    """Whether the framework has races of its own when its worker loses the server."""
    keeps_every_job: bool = True
    """Whether Verdis must lose and strand no job at all, however the plain client does."""
    uses_proxy: bool = False
    on_cluster: bool = False
    """Its keys then have one hash tag, and the plain client is given that slot's master."""
    verdis_flags: str = ""
    """The changed line, for a worker that has it on its command line."""


# These strike the reply that carries the job. For the plain client they are the same one.
REPLY_STEPS = ("wake", "pop")
# At `backlog` a job is enqueued while no worker runs.
_QUEUE_STEPS = dict.fromkeys(("backlog", "enqueue", *REPLY_STEPS), "{job}")

_CELERY = Framework(
    "celery",
    producer="{python} {apps}/celery_app.py",
    # The default is one process per core, which would make the results depend on the machine.
    worker="{python} -m celery --app celery_app worker --concurrency 2",
    steps=_QUEUE_STEPS | {"take": "{job} unacked_index", "finish": "zrem unacked_index"},
    jobs_held=_jobs_under("celery", "unacked"),
    # After a failed acknowledgement, about every second worker ends with an AttributeError.
    recovers_by_chance=True,
)
_RQ_QUEUE_STEPS = _QUEUE_STEPS | dict.fromkeys(("backlog", "enqueue"), "{job} rq:queue:default")
_RQ = Framework(
    "rq",
    producer="{python} {apps}/rq_app.py",
    worker="{python} -m rq.cli worker --config rq_settings",
    verdis_flags="--connection-class verdis.Redis",
    steps=_RQ_QUEUE_STEPS | {"take": "{job} rq:wip:default", "finish": "{job} rq:finished:default"},
    jobs_held=_jobs_under(
        "rq:queue:default", "rq:queue:default:intermediate", "rq:wip:default", "rq:failed:default"
    ),
    longest_call=5 * 11,
)
_BULLMQ = Framework(
    "bullmq",
    producer="{node} {apps}/bullmq_app.mjs producer",
    worker="{node} {apps}/bullmq_app.mjs worker",
    # Its blocking pop takes only a marker. The job is in the reply of a script.
    steps={"backlog": "{job}", "enqueue": "{job}", "pop": "{job}", "finish": "{job}:done"},
    jobs_held=partial(_bullmq_jobs, "bull"),
    uses_proxy=True,
)
_SIDEKIQ = Framework(
    "sidekiq",
    producer="ruby {apps}/sidekiq_app.rb",
    worker="sidekiq --require {apps}/sidekiq_app.rb",
    # Its worker sends nothing about a job after the pop.
    steps=_QUEUE_STEPS,
    jobs_held=_jobs_under("queue:default", "retry", "dead"),
    longest_call=5 * 2,
    uses_proxy=True,
)

FRAMEWORKS = {
    framework.name: framework
    for framework in (
        _CELERY,
        replace(_CELERY, name="celery-proxy", uses_proxy=True),
        replace(
            _CELERY,
            name="celery-cluster",
            uses_proxy=True,
            on_cluster=True,
            jobs_held=_jobs_under(f"{TAG}celery", f"{TAG}unacked"),
        ),
        replace(
            _CELERY,
            name="celery-chord",
            producer="{python} {apps}/chord_app.py",
            worker="{python} -m celery --app chord_app worker --concurrency 2",
            steps=_QUEUE_STEPS
            | {"count": "{job}:part celery-taskset-meta", "callback": "{job}:part gather"},
        ),
        _RQ,
        # With one queue it moves a job to another list. With more it uses BLPOP.
        replace(
            _RQ, name="rq-two-queues", worker=f"{_RQ.worker} urgent default", steps=_RQ_QUEUE_STEPS
        ),
        Framework(
            "huey",
            producer="{python} {apps}/huey_app.py",
            worker="{python} -m huey.bin.huey_consumer huey_app.huey",
            # Its worker sends nothing about a job after the pop.
            steps=_QUEUE_STEPS,
            jobs_held=_jobs_under("huey.redis.huey"),
            longest_call=5,
        ),
        Framework(
            "django-redis",
            producer="{python} {apps}/django_app.py",
            worker=None,
            steps={
                "get": "{job}:read",
                "add": "{job}:count",
                # A session's call has this word too, but not always the script's text.
                "incr": "{job}:count eval\r",
                "set": "{job}:page",
            },
            jobs_held=lambda client: set(counted_visits(client)),
            longest_call=0.5,
            blocks_for_jobs=False,
            keeps_every_job=False,
        ),
        Framework(
            "arq",
            producer="{arq_python} {apps}/arq_app.py",
            worker="{arq_python} -m arq arq_app.WorkerSettings",
            steps={
                "check": "arq:job:{job} arq:result:{job}",
                "enqueue": "arq:job:{job} arq:queue",
                "take": "arq:in-progress:{job} psetex",
                "finish": "arq:result:{job} arq:retry:{job}",
            },
            jobs_held=_jobs_under("arq:queue"),
            keeps_every_job=False,
            blocks_for_jobs=False,
        ),
        _BULLMQ,
        replace(
            _BULLMQ, name="bullmq-cluster", on_cluster=True, jobs_held=partial(_bullmq_jobs, TAG)
        ),
        _SIDEKIQ,
        # Later versions have this timeout by default.
        replace(
            _SIDEKIQ,
            name="sidekiq-3s",
            producer=f"{_SIDEKIQ.producer} 3",
            steps={"enqueue": "{job}"},
            longest_call=3 * 2,
        ),
    )
}

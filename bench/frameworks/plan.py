"""Which trials a run consists of."""

import random
from collections.abc import Collection
from dataclasses import dataclass

from faults import FAULTS, Fault
from frameworks import FRAMEWORKS, REPLY_STEPS, Framework

# The struck job, one during the fault, and three that show whether the application recovers.
_LAST_JOBS = 5
FEWEST_JOBS = 1 + _LAST_JOBS

# Every framework and every fault, where a client is most likely to go wrong.
_SHORT = {
    "celery": [
        "cut-reply enqueue",
        "long-stall finish",
        "empty-restart take",
        "frozen-master enqueue",
    ],
    "celery-proxy": ["dead-link enqueue", "stall finish"],
    "celery-cluster": ["cut-reply pop", "empty-restart take"],
    "celery-chord": ["cut-reply pop"],
    "rq": ["cut-reply wake", "stall enqueue", "restart finish", "failover take"],
    "rq-two-queues": ["half-open enqueue"],
    "huey": ["cut-reply wake", "lagging-replica backlog"],
    "django-redis": ["cut-reply incr", "stall get", "empty-restart incr", "failover add"],
    "arq": ["cut-request check", "cut-reply enqueue", "failover enqueue", "long-stall enqueue"],
    "bullmq": ["cut-reply enqueue", "stall finish", "restart enqueue", "failover enqueue"],
    "bullmq-cluster": ["cut-reply enqueue"],
    "sidekiq": ["cut-reply pop", "dead-link enqueue", "stall enqueue", "partition backlog"],
    "sidekiq-3s": ["short-stall enqueue"],
}


@dataclass(frozen=True)
class Case:
    """One fault at one step of one job. It is tried with Verdis and without."""

    framework: Framework
    fault: Fault
    step: str
    jobs: int
    struck: int

    @property
    def name(self) -> str:
        return f"{self.framework.name}.{self.fault.name}.{self.step}"


@dataclass(frozen=True)
class Choice:
    frameworks: Collection[str]
    faults: Collection[str]
    steps: Collection[str] | None
    is_short: bool


def _applies(framework: Framework, fault: Fault, step: str) -> bool:
    if (fault.only_at or fault.forgets) and not framework.keeps_every_job:
        return False
    # Its plain client talks to one master, and could not follow a failover.
    if framework.on_cluster and fault.needs_replica:
        return False
    if fault.only_at:
        return step in fault.only_at
    if step == "backlog":
        return fault.forgets
    return fault.strikes_replies or step not in REPLY_STEPS


def cases(choice: Choice, jobs: int, seed: int) -> list[Case]:
    chosen = []
    for framework in (FRAMEWORKS[name] for name in choice.frameworks):
        for fault in (FAULTS[name] for name in choice.faults):
            for step in framework.steps:
                if not _applies(framework, fault, step) or step not in (choice.steps or [step]):
                    continue
                if choice.is_short and f"{fault.name} {step}" not in _SHORT[framework.name]:
                    continue
                # Each case has its own generator, so that it is the same when it is run alone.
                draw = random.Random(f"{seed} {framework.name} {fault.name} {step}")
                struck = draw.randint(1, jobs - _LAST_JOBS)
                chosen.append(Case(framework, fault, step, jobs, struck))
    return chosen

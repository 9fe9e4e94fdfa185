"""Has an application enqueue jobs.

It reads a job's name on a line, and answers with the outcome and the seconds that the call took.
"""

from dataclasses import dataclass

from processes import Process, is_readable

# Longer than any timeout times its tries.
_PATIENCE = 60


@dataclass(frozen=True)
class Call:
    outcome: str
    """`confirmed`, `raised`, `hung`, `crashed` if the application did not survive it, or `waived`
    if the application was told that the job is there already."""
    seconds: float

    @property
    def is_confirmed(self) -> bool:
        return self.outcome in ("confirmed", "waived")


def enqueue(producer: Process, job: str) -> Call:
    requests, answers = producer.child.stdin, producer.child.stdout
    assert requests and answers
    try:
        requests.write(f"{job}\n".encode())
        if is_readable(answers.fileno(), _PATIENCE):
            outcome, seconds = answers.readline().decode().split()
            return Call(outcome, float(seconds))
        call = Call("hung", _PATIENCE)
    except (BrokenPipeError, ValueError):
        call = Call("crashed", 0)
    producer.restart()
    return call

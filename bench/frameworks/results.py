"""What a trial came to, and when that is worse with Verdis. docs/comparison.md has the reasons."""

from collections import Counter
from dataclasses import dataclass

from plan import Case
from producer import Call

# Room for a busy machine, and for one pause between two attempts to connect.
_CALL_SLACK = 1.5
# Workers pause for several seconds between their attempts, and one side may just miss its turn.
_RECOVERY_SLACK = 10


@dataclass(frozen=True)
class Result:
    calls: dict[str, Call]
    struck: str
    runs: Counter[str]
    unfinished: set[str]
    taken_by_fault: set[str]
    """Jobs in a blocking pop's dropped reply, or on a server that lost its data."""
    redelivered: set[str]
    """Jobs that a worker put back when it had to reconnect."""
    workers_ended: int
    fault_seconds: float
    recovery_seconds: float

    @property
    def confirmed(self) -> set[str]:
        return {job for job, call in self.calls.items() if call.is_confirmed}

    @property
    def _missing(self) -> set[str]:
        return self.confirmed - set(self.runs) - self.unfinished

    @property
    def lost(self) -> int:
        return len(self._missing - self.taken_by_fault)

    @property
    def doubled(self) -> int:
        return sum(count > 1 + (job in self.redelivered) for job, count in self.runs.items())

    @property
    def stuck(self) -> int:
        return len(self.unfinished - self.taken_by_fault)

    @property
    def excused(self) -> int:
        ran_again = sum(self.runs[job] == 2 for job in self.redelivered)
        return len((self._missing | self.unfinished) & self.taken_by_fault) + ran_again

    @property
    def raised(self) -> int:
        return len(self.calls) - len(self.confirmed)

    @property
    def ended(self) -> int:
        return self.workers_ended + sum(call.outcome == "crashed" for call in self.calls.values())

    @property
    def waits(self) -> dict[str, float]:
        """From the struck job on. The first call also loads half of its framework."""
        return {job: call.seconds for job, call in self.calls.items() if job >= self.struck}

    @property
    def longest_wait(self) -> float:
        return max(self.waits.values())


def worse_counts(case: Case, plain: Result, verdis: Result) -> list[str]:
    reasons = [
        f"{count} {getattr(verdis, count)}, against {getattr(plain, count)}"
        for count in ("lost", "doubled", "stuck", "ended")
        if getattr(verdis, count) > getattr(plain, count)
    ]
    # An error is better than a job that is lost or doubled in silence.
    allowed = plain.raised + plain.lost + plain.doubled
    # Nobody can know what became of a write whose reply and whose server's data are both gone.
    if case.fault.erases and plain.struck in plain.confirmed - verdis.confirmed:
        allowed += 1
    if verdis.raised > allowed:
        reasons.append(f"raised {verdis.raised}, against {plain.raised}")
    return reasons


def worse_waits(case: Case, plain: Result, verdis: Result) -> list[str]:
    reasons = []
    for job, seconds in verdis.waits.items():
        limit = plain.longest_wait
        if plain.calls[job].outcome != "confirmed":
            limit = max(limit, min(case.framework.longest_call, verdis.fault_seconds))
        if seconds > limit + _CALL_SLACK:
            reasons.append(f"{job} waited {seconds:.1f} s, where {limit:.1f} s would do")
    if verdis.recovery_seconds > plain.recovery_seconds + _RECOVERY_SLACK:
        reasons.append(
            f"recovered after {verdis.recovery_seconds:.1f} s, "
            f"against {plain.recovery_seconds:.1f} s"
        )
    return reasons

"""What a trial came to, and when that is worse with Verdis.

docs/internals/comparison.md has the reasons.
"""

from collections import Counter
from dataclasses import dataclass

from plan import Case
from producer import Call

# Room for a busy machine, and for one pause between two attempts to connect.
_CALL_SLACK = 1.5
# Each of them waits for a replica that lags. Enqueueing a chord has the most.
_WRITES_PER_CALL = 6
# Workers pause for several seconds between their attempts, and one side may just miss its turn.
_RECOVERY_SLACK = 10


@dataclass(frozen=True)
class Result:
    calls: dict[str, Call]
    struck: str
    runs: Counter[str]
    unfinished: set[str]
    erased: set[str]
    """Jobs on a server that lost its data."""
    redelivered: set[str]
    """Jobs that a worker put back when it had to reconnect."""
    has_moved: bool
    """Whether a new job ran while the old master was frozen."""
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
        return len(self._missing - self.erased)

    @property
    def doubled(self) -> int:
        return sum(count > 1 + (job in self.redelivered) for job, count in self.runs.items())

    @property
    def stuck(self) -> int:
        return len(self.unfinished - self.erased)

    @property
    def excused(self) -> int:
        ran_again = sum(self.runs[job] == 2 for job in self.redelivered)
        return len((self._missing | self.unfinished) & self.erased) + ran_again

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
    never = {"lost", "stuck"} if case.framework.keeps_every_job else set()
    if case.fault.refuses_commits:
        never.discard("stuck")
    reasons = [
        f"{count} {getattr(verdis, count)}, against {getattr(plain, count)}"
        for count in ("lost", "doubled", "stuck", "ended")
        if getattr(verdis, count) > (0 if count in never else getattr(plain, count))
    ]
    # An error is better than a job that is lost or doubled in silence.
    allowed = plain.raised + plain.lost + plain.doubled
    # Nobody can know what became of a write whose reply and whose server's data are both gone.
    if case.fault.erases and plain.struck in plain.confirmed - verdis.confirmed:
        allowed += 1
    # Nothing can be confirmed until an election is over, so the two calls in it may time out.
    if case.fault.needs_sentinels:
        allowed = max(allowed, 2)
    if verdis.raised > allowed:
        reasons.append(f"raised {verdis.raised}, against {plain.raised}")
    return reasons


def worse_waits(case: Case, plain: Result, verdis: Result) -> list[str]:
    reasons = []
    for job, seconds in verdis.waits.items():
        limit = plain.longest_wait
        # A master that is about to be replaced is quick to confirm what it will forget.
        if plain.calls[job].outcome != "confirmed" or case.fault.forgets:
            limit = max(limit, min(case.framework.longest_call, verdis.fault_seconds))
        limit += _WRITES_PER_CALL * case.fault.lag_seconds
        if seconds > limit + _CALL_SLACK:
            reasons.append(f"{job} waited {seconds:.1f} s, where {limit:.1f} s would do")
    if case.fault.must_move and not verdis.has_moved:
        reasons.append("stayed with the frozen master")
    if verdis.recovery_seconds > plain.recovery_seconds + _RECOVERY_SLACK:
        reasons.append(
            f"recovered after {verdis.recovery_seconds:.1f} s, "
            f"against {plain.recovery_seconds:.1f} s"
        )
    return reasons

"""Tries one case with Verdis and without, and decides what may be tried again."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import trial
from plan import Case
from processes import BrokenTrial
from programs import Programs
from results import Result, worse_counts, worse_waits

_ATTEMPTS = 3
_MORE_PLAIN_TRIALS = 6


@dataclass(frozen=True)
class Comparison:
    case: Case
    plain: Result
    verdis: Result

    @property
    def has_worse_counts(self) -> bool:
        return bool(worse_counts(self.case, self.plain, self.verdis))

    @property
    def worse(self) -> list[str]:
        sides = self.case, self.plain, self.verdis
        return worse_counts(*sides) + worse_waits(*sides)


def compare(case: Case, programs: Programs, logs: Path) -> Comparison | None:
    """A busy machine can stretch a wait or spoil a start. A count of Verdis's always stands."""
    comparison, start = None, time.monotonic()
    for attempt in range(_ATTEMPTS):
        folder = logs / (f"{case.name}.{attempt + 1}" if attempt else case.name)
        try:
            comparison = _side_by_side(case, programs, folder)
            if case.framework.recovers_by_chance and case.fault.ends_master:
                comparison = _with_plain_out_of_luck(comparison, programs, folder)
        except BrokenTrial as error:
            print(f"{case.name}: {error}", file=sys.stderr)
        if comparison and (comparison.has_worse_counts or not comparison.worse):
            break
    if comparison:
        verdict, seconds = "; ".join(comparison.worse) or "ok", time.monotonic() - start
        print(f"{case.name}: {verdict} ({seconds:.0f} s)", file=sys.stderr)
    return comparison


def _side_by_side(case: Case, programs: Programs, logs: Path) -> Comparison:
    """Both run at once, so that they meet the same load on the machine."""
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(trial.run, case, False, programs, logs / "plain")
        verdis = pool.submit(trial.run, case, True, programs, logs / "verdis")
    return Comparison(case, plain.result(), verdis.result())


def _with_plain_out_of_luck(comparison: Comparison, programs: Programs, logs: Path) -> Comparison:
    """What the framework also does alone, if only now and then, is not Verdis's doing."""
    for _ in range(_MORE_PLAIN_TRIALS):
        if not comparison.has_worse_counts or comparison.verdis.lost or comparison.verdis.stuck:
            break
        plain = trial.run(comparison.case, False, programs, logs / "plain")
        comparison = replace(comparison, plain=plain)
    return comparison

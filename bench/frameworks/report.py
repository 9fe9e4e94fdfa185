"""The table, in Markdown. Each entry is the plain client's figure, and then Verdis's."""

import itertools
import math
from collections.abc import Callable, Sequence

from comparison import Comparison
from plan import Case

_COUNTS = ("lost", "doubled", "stuck", "ended", "raised", "excused")
_TIMES = {"longest wait": "longest_wait", "recovery": "recovery_seconds"}


def _seconds(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:.1f}"


def _row(group: Sequence[Comparison]) -> list[str]:
    sides = [each.plain for each in group], [each.verdis for each in group]
    counts = [[str(sum(getattr(r, name) for r in side)) for side in sides] for name in _COUNTS]
    times = [
        [_seconds(max(getattr(r, name) for r in side)) for side in sides]
        for name in _TIMES.values()
    ]
    verdict = "WORSE" if any(each.worse for each in group) else "ok"
    return [" / ".join(pair) for pair in counts + times] + [verdict]


def table(comparisons: Sequence[Comparison], title: str, name: Callable[[Case], str]) -> str:
    """One row for each run of cases that have the same name."""
    groups = itertools.groupby(comparisons, lambda each: name(each.case))
    rows = [[title, *_COUNTS, *_TIMES, "Verdis"]]
    rows += [[label, *_row(list(group))] for label, group in groups]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

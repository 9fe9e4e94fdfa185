"""How long a call may take, by the timeouts and retries that its client was given."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._clock import DEFAULT_DEADLINE

LONGEST = 21_600.0


class Limit(NamedTuple):
    seconds: float
    attempts: int = 2**32 - 1


def call_limit(deadline: float | None, options: Mapping[str, Any], retry: Any) -> Limit:
    """For how long redis-py could wait, with these connection `options` and this `retry`."""
    if deadline is not None:
        return Limit(deadline)
    timeout: float | None = options.get("socket_timeout")
    if not timeout:
        return Limit(DEFAULT_DEADLINE)
    retries_once = options.get("retry_on_timeout") or options.get("retry_on_error")
    retries: int = getattr(retry, "_retries", 1 if retries_once else 0)
    if not 0 <= retries < LONGEST / timeout:
        return Limit(LONGEST)
    pauses = _pauses(retry._backoff, retries) if retry is not None else 0.0
    # A dead server fails each try at once, so it gets the pauses and one timeout, and not all.
    attempts = max(retries + 1, _attempts_within(timeout + pauses))
    return Limit(min(timeout * (retries + 1) + pauses, LONGEST), attempts)


def _attempts_within(seconds: float) -> int:
    """The Rust client's pauses double from 2 ms to 500 ms, and average three quarters of that."""
    doublings, first, longest = 8, 0.0015, 0.375
    if seconds <= first * 2**doublings:
        return 2 + max(1, math.ceil(math.log2(seconds / first)))
    return 2 + doublings + int(min(seconds, LONGEST) / longest)


def _pauses(backoff: Any, retries: int) -> float:
    """The longest sum of the pauses. It must not be random, since it chooses the Rust client."""
    if type(backoff).__module__ == "redis.backoff":
        if not hasattr(backoff, "_cap"):
            return float(backoff.compute(1) * retries)
        factor = 3 if hasattr(backoff, "_previous_backoff") else 2
        growing = [min(backoff._cap, backoff._base * factor**n) for n in range(1, 65)][:retries]
        return float(sum(growing) + backoff._cap * (retries - len(growing)))
    own = copy.deepcopy(backoff)
    total = sum(own.compute(min(n, 64)) for n in range(1, retries + 1))
    return 2.0 ** math.ceil(math.log2(total)) if total > 0 else 0.0

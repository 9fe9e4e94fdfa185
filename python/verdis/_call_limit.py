"""How long a call may take, by the timeouts and retries that its client was given."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

DEFAULT = 10.0
LONGEST = 21_600.0


def call_limit(deadline: float | None, options: Mapping[str, Any], retry: Any) -> float:
    """The seconds for which redis-py could wait with these connection `options` and this `retry`."""
    if deadline is not None:
        return deadline
    timeout: float | None = options.get("socket_timeout")
    if not timeout:
        return DEFAULT
    if retry is None:
        retries_once = options.get("retry_on_timeout") or options.get("retry_on_error")
        return min(timeout * (2 if retries_once else 1), LONGEST)
    retries: int = getattr(retry, "_retries", 0)
    if not 0 <= retries < LONGEST / timeout:
        return LONGEST
    return min(timeout * (retries + 1) + _pauses(retry._backoff, retries), LONGEST)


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

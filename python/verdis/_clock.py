"""How long a call may go on. It follows the caller's timeout and retries, unless there is a deadline."""

from __future__ import annotations

import math
import time
from typing import Any

from redis import exceptions

from . import _core
from ._probe import Probe

# Seconds, where the caller has set neither a timeout nor a deadline.
DEFAULT_DEADLINE = 10.0
# No wait is shorter, since a socket takes a timeout of 0 to mean that it must not wait at all.
_SHORTEST_WAIT = 0.001


class Clock:
    """The time of one call. A try lasts for `limit` seconds from the call's last progress."""

    _failed_tries = 0
    _has_moved = False
    _probe: Probe | None = None
    # The server has answered a probe. It may have woken just now, so its reply gets a moment more.
    _is_link_suspect = False

    def __init__(self, timeout: float | None, deadline: float | None) -> None:
        self.timeout, self._deadline = timeout, deadline
        # A deadline of 0 only means that no fault is ridden out.
        self.limit = deadline or timeout or DEFAULT_DEADLINE
        self._ends = time.monotonic() + self.limit

    def restart(self) -> None:
        self._ends, self._is_link_suspect = time.monotonic() + self.limit, False

    def note_bytes(self, conversation: _core.Conversation) -> None:
        """The server has sent something. The steps of a pop count as one silence, as they would be."""
        is_silence = self.limit == self.timeout and conversation.is_within_pop
        if conversation.is_progressing and not is_silence:
            self.restart()

    def note_cut(self, conversation: _core.Conversation) -> None:
        """The time that a pop has spent waiting is no fault's, unless the caller's timeout counts it."""
        if self.limit != self.timeout and conversation.is_popping and conversation.block_time:
            self.restart()

    @property
    def is_patient(self) -> bool:
        """Whether the caller has set no bound, and so waits for as long as the server is stalled."""
        return not self.timeout and not self._deadline

    def waits_on(self, address: str | tuple[str, int]) -> bool:
        """For a patient caller, after a silence: whether to stay on the link. It can block."""
        self._probe = self._probe or Probe(address, self.limit / 10)
        if self._probe.finds_server_stalled():
            self.restart()
            return True
        self._is_link_suspect = not self._is_link_suspect
        return self._is_link_suspect

    @property
    def left(self) -> float:
        return max(self._ends - time.monotonic(), _SHORTEST_WAIT)

    @property
    def is_over(self) -> bool:
        return time.monotonic() + _SHORTEST_WAIT >= self._ends

    def wait_for_reply(self, conversation: _core.Conversation) -> float | None:
        """How long the server may stay silent. None is for the socket's own timeout."""
        if self.limit == self.timeout:
            return self.left if conversation.is_recovering or conversation.is_popping else None
        if self._is_link_suspect:
            wait = self.limit / 100
        elif block_time := conversation.block_time:
            wait = block_time + self.limit
        elif self.timeout is None and not self._has_moved and conversation.can_settle_elsewhere:
            # Only the link may be dead, so leave time to settle on another.
            wait = min(self.limit / 4, self.left)
        else:
            wait = self.left
        return min(wait, self.timeout or math.inf)

    def fell_silent(self) -> None:
        self._has_moved = True

    def is_final(self, cause: str) -> bool:
        """Whether redis-py must not retry a call that has run out of time for this cause.

        Without a timeout it would have waited and not sent again.
        """
        return self.is_over and bool(self._deadline or (cause == "timeout" and not self.timeout))

    def pause_before_next_try(self, retry: Any, cause: str) -> float | None:
        """The backoff of the caller's `retry`, or None if that allows no further try."""
        kind = exceptions.TimeoutError if cause == "timeout" else exceptions.ConnectionError
        self._failed_tries += 1
        is_allowed = not 0 <= retry._retries < self._failed_tries
        if self._deadline is not None or self.is_final(cause) or not is_allowed:
            return None
        if not issubclass(kind, retry._supported_errors):
            return None
        if self._failed_tries == 1:
            retry._backoff.reset()
        pause: float = retry._backoff.compute(self._failed_tries)
        self._ends = time.monotonic() + pause + self.limit
        return pause

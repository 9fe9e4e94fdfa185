"""What the synchronous and asyncio connections share: all that needs no waiting.

A connection is in one of two modes. During its handshake, and from a subscription or MONITOR
until it closes, redis-py's own code has the socket. Otherwise commands go through a `Conversation`.
"""

from __future__ import annotations

import functools
import logging
import math
import os
import random
import time
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from redis import exceptions

from . import _core
from ._call_limit import LONGEST
from ._clock import Clock
from ._codec import make_codec
from ._errors import (
    OUTAGES,
    NotRun,
    ReplyLost,
    Unknown,
    UnprotectedWarning,
    cluster_retry,
    plain_error,
)
from ._master_watch import glance
from ._retry import GuardsRetry, allow_retry, forbid_retry
from ._scripts import learn_callers_scripts
from ._settings import Settings, checked
from ._stats import report

log = logging.getLogger("verdis")

Address = tuple[str, int]

INTERRUPTED = "unknown: a call was interrupted, and its write or pop may have run"
POP_CUT = "unknown: a blocking command was cut, and may have taken an element"
# Seconds between two looks at a failover that is under way.
FAILOVER_PAUSE = 0.002
FAULTS = (OSError, exceptions.RedisError)
_KEEPALIVES = (b"\r\nPING\r\n", b"\r\nAUTH\r\n", b"\r\nRESET\r\n")

# The servers that have answered and not been given up since. Only those are worth waiting for, so a
# wrong address or a long outage fails at once.
_reached: set[object] = set()
# A name for the cluster of each node, so that a retry is recognised on the node that has taken over.
_clusters: dict[Address, object] = {}


@functools.lru_cache(maxsize=256)
def _rules(
    server: object, settings: Settings, is_cluster: bool, fails_over: bool, limit: float
) -> _core.Rules:
    """Connections to one server share its command table, and what is known of its replicas."""
    return _core.Rules(settings, is_cluster, fails_over, limit)


def give_up_on(place: object) -> None:
    _reached.discard(place)


def cause_of(error: BaseException, is_connecting: bool) -> str:
    if isinstance(error, exceptions.AuthenticationError):
        return "credentials"
    if isinstance(error, exceptions.InvalidResponse):
        return "protocol"
    if isinstance(error, exceptions.ResponseError):
        # A server that is busy refuses SELECT, though only for now.
        return "unreachable" if str(error).startswith("BUSY") else "denied"
    if isinstance(error, TimeoutError | exceptions.TimeoutError):
        return "timeout"
    return "unreachable" if is_connecting else "closed"


def joined(packed: Any) -> bytes:
    if isinstance(packed, str):
        return packed.encode()
    return packed if isinstance(packed, bytes) else b"".join(packed)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


class Session:
    """The state of one connection's session. It comes before redis-py's class among the bases."""

    settings = Settings()
    # Turns an address that a cluster announces into the one to connect to.
    _remap: Callable[[Address], Address] | None = None

    # redis-py's.
    _parser: Any
    db: Any
    encoder: Any
    host: Any
    port: Any
    protocol: Any
    retry: Any
    socket_connect_timeout: Any
    socket_timeout: Any
    username: Any

    if not TYPE_CHECKING:
        retry = GuardsRetry()

    def __init__(self, *args: Any, settings: Settings | None = None, **kwargs: Any) -> None:
        if settings is not None:
            self.settings = checked(settings)
        self._arguments = args, kwargs
        self._reset_session()
        super().__init__(*args, **kwargs)
        # redis-py adds `retry_on_error` to it after setting it.
        self.retry = self.retry
        self._codec = make_codec(self.encoder, self._parser.parse_error)

    def _reset_session(self) -> None:
        self._conversation: _core.Conversation | None = None
        self._process = os.getpid()
        # The socket or stream that the conversation is on.
        self._socket: Any = None
        # How many handshakes are under way. A subscriber's reader and writer can each start one.
        self._handshakes = 0
        # The time that the outermost of them has.
        self._handshake_clock: Clock | None = None
        self._has_subscribed = False
        # The last call ran out of time for good, so redis-py must not retry it.
        self._is_failure_final = False
        self._is_foreign = self._is_sentinel = self._is_cluster = False
        # The caller has disconnected or had an error, so it will not read the replies that are left.
        self._is_abandoned = False
        # It is reconnecting by itself, so the caller's commands go on.
        self._is_reconnecting = False
        # redis-py has closed it for a server's maintenance, and connects again before it returns.
        self._is_moving = False
        # The cluster's nodes, and this connection's own while it visits another.
        self._peers: list[Address] = []
        self._own_node: Address | None = None
        self._failed_connects = 0
        self._follows_sentinel = False
        # A call is reading its replies, perhaps on another thread.
        self._is_settling = False
        # While the caller watches the socket for a pop's reply: when that is overdue.
        self._pop_overdue_at: float | None = None

    def register_connect_callback(self, callback: Any) -> None:
        if type(getattr(callback, "__self__", None)).__name__ == "CacheProxyConnection":
            raise ValueError(
                "client-side caching cannot be used with Verdis: the cache would miss "
                "invalidations while a session reconnects"
            )
        stock: Any = super()
        stock.register_connect_callback(callback)

    def pack_command(self, *args: Any) -> list[bytes]:
        return [self._codec.pack((args,))]

    def pack_commands(self, commands: Iterable[Any]) -> list[bytes]:
        return [self._codec.pack(commands)]

    def _sentinel_pool(self) -> Any:
        return getattr(self, "connection_pool", None)

    def _newest_master(self, address: Address) -> Address:
        """redis-py believes the first Sentinel, which can name the old master for a long time."""
        pool = self._sentinel_pool()
        if pool.is_master and (master := glance(pool)[0]) and master != tuple(address):
            # The pool closes connections that lead elsewhere.
            pool.master_address = address = master
        return address

    def _place(self) -> object:
        if service := getattr(self._sentinel_pool(), "service_name", None):
            return service, self._sentinel_pool().is_master
        return self._address()

    def _server(self) -> str:
        return getattr(self, "path", None) or f"{self.host}:{self.port}"

    def _address(self) -> str | Address:
        return getattr(self, "path", None) or (self.host, self.port)

    def _new_clock(self) -> Clock:
        return Clock(self.socket_timeout, self.settings.deadline)

    def _waits_on(self, clock: Clock) -> bool:
        """After a silence: whether to go on waiting, as redis-py would. It can block."""
        if not clock.is_patient:
            return False
        address = self._address()
        if self._follows_sentinel and glance(self._sentinel_pool())[0] not in (None, address):
            return False
        return clock.waits_on(address)

    def _handshake_limit(self) -> float | None:
        """The seconds left for the present handshake, if that is less than redis-py would wait."""
        clock = self._handshake_clock
        if clock is None:
            return None
        if not self._is_reconnecting and (clock.is_patient or clock.limit == self.socket_timeout):
            return None
        return min(clock.left, self.socket_timeout or clock.left)

    def _is_handshake_overdue(self, error: Exception) -> bool:
        clock = self._handshake_clock
        if clock is None or self._has_subscribed or self._is_reconnecting:
            return False
        return clock.is_final(cause_of(error, True))

    def _pause_after(self, error: Exception, started: float) -> float | None:
        """How long to wait before connecting again, or None to give up."""
        is_own_budget = self._handshakes or self._is_reconnecting
        if is_own_budget or cause_of(error, True) not in OUTAGES:
            return None
        _core.note_failure()
        if self._is_handshake_overdue(error):
            forbid_retry(error)
        elapsed = time.monotonic() - started
        left = self._wait_for_server() - elapsed
        if left <= 0:
            give_up_on(self._place())
            return None
        return min(min(elapsed + 0.002, 0.5) * random.uniform(0.5, 1), left)

    def _wait_for_server(self) -> float:
        """For how many seconds a call that has nothing in doubt waits for a server that is away."""
        if self._place() not in _reached:
            return 0
        if self.settings.deadline is not None:
            return self.settings.deadline
        limit = self._new_clock().limit
        return min(limit, self.socket_connect_timeout or limit)

    def _note_connected(self) -> None:
        # A client of a cluster or of sentinels must hear at once that it should try another.
        if self._conversation is not None and not self._is_cluster and not self._is_sentinel:
            _reached.add(self._place())

    def _read_hello(self, hello: Any) -> bool:
        """Takes in the server's answer to HELLO, and returns whether it is a cluster node."""
        pairs = (
            hello.items() if isinstance(hello, dict) else zip(hello[::2], hello[1::2], strict=False)
        )
        # Before redis-py 6, a cluster's handshake puts in the parser that knows MOVED and ASK.
        self._codec = make_codec(self.encoder, self._parser.parse_error)
        facts = {_text(name): value for name, value in pairs}
        mode = _text(facts.get("mode"))
        self._is_sentinel = mode == "sentinel"
        self._is_cluster = mode == "cluster"
        server = (
            self._place(),
            self.username,
            _text(facts.get("version")),
            str(facts.get("modules")),
        )
        self._follows_sentinel = getattr(self._sentinel_pool(), "is_master", False)
        fails_over = self._is_cluster or self._follows_sentinel
        limit = min(self._new_clock().limit, self.socket_timeout or math.inf, LONGEST)
        has_slots = self._is_cluster or self.settings.sharded
        self._rules = _rules(server, self.settings, has_slots, fails_over, limit)
        if self._is_cluster:
            # redis-py's own cluster client can be given this class. The guard imports this module.
            from ._cluster_guard import guard

            guard()
        return mode == "cluster"

    def _read_slots(self, slots: Any) -> None:
        nodes = {(_text(node[0]), int(node[1])) for owners in slots for node in owners[2:]}
        self._peers = [self._reachable(address) for address in sorted(nodes)]

    def _reachable(self, address: Address) -> Address:
        address = (address[0] if address[0] not in ("", "None", "?") else self.host, address[1])
        return self._remap(address) if self._remap else address

    def _start_conversation(self) -> None:
        place = self._place()
        if self._peers:
            place = next((_clusters[peer] for peer in self._peers if peer in _clusters), place)
            _clusters.update(dict.fromkeys(self._peers, place))
        elif manager := getattr(self._sentinel_pool(), "sentinel_manager", None):
            options = [sentinel.connection_pool.connection_kwargs for sentinel in manager.sentinels]
            place = place, sorted(f"{one.get('host')}:{one.get('port')}" for one in options)
        provider = getattr(self, "credential_provider", None)
        certificate = getattr(self, "certfile", None)
        login = self.username, bool(getattr(self, "password", None)), id(provider), certificate
        caller = repr((place, login, self.settings.receipt_prefix))
        self._conversation = _core.Conversation(
            self._rules, int(self.db or 0), str(self.protocol) == "3", caller
        )

    def _abandon(self) -> None:
        """Ends the commands that the caller has left behind, and keeps them for its retry."""
        self._is_abandoned = False
        if self._conversation is not None:
            if self._conversation.abandon():
                log.warning("%s: %s", self._server(), INTERRUPTED)
            report(self._conversation, self._server())
            self._start_put_backs(self._conversation)

    def _start_put_backs(self, conversation: _core.Conversation) -> None:
        raise NotImplementedError

    def _forget_state(self) -> None:
        """After the caller's own disconnect, redis-py starts without SELECT, WATCH or MULTI."""
        if self._conversation is not None and (
            self._conversation.setup or self._conversation.is_in_transaction
        ):
            self._conversation.start_anew(int(self.db or 0), str(self.protocol) == "3")

    def _setup(self, conversation: _core.Conversation) -> list[bytes]:
        """What a new socket must be told. A provider has just given it a newer login than any of these."""
        if getattr(self, "credential_provider", None) is None:
            return conversation.setup
        return [
            command for command in conversation.setup if b"\r\nAUTH\r\n" not in command[:14].upper()
        ]

    def _note_disconnect(self) -> None:
        self._is_foreign = False
        if not self._is_reconnecting:
            self._is_abandoned = True
            self._pop_overdue_at = None
            conversation = self._conversation
            is_unattended = not self._is_settling and self._process == os.getpid()
            if conversation is not None and not conversation.unanswered:
                conversation.release_keys()
            elif conversation is not None and is_unattended and conversation.is_popping:
                # Nobody may ever use this connection again, and an element must not wait for that.
                self._abandon()
                self._is_abandoned = True
            self._is_moving = getattr(self, "_should_reconnect", False)
            self._return_to_own_node()

    def _return_to_own_node(self) -> None:
        if self._own_node is not None:
            (self.host, self.port), self._own_node = self._own_node, None

    def _choose_server(self, conversation: _core.Conversation, wanted: str | None) -> None:
        """While a cluster node is away, its peers are asked, since they know who took over."""
        if wanted:
            host, _, port = wanted.rpartition(":")
            address = self._reachable((host, int(port)))
        elif self._peers and self._failed_connects % 2 and conversation.can_change_node:
            address = self._peers[self._failed_connects // 2 % len(self._peers)]
        else:
            return self._return_to_own_node()
        self._own_node = self._own_node or (self.host, self.port)
        self.host, self.port = address

    def _note_unguarded(self, packed: bytes) -> None:
        """Notes commands that redis-py's own code is about to send."""
        if _core.is_foreign(packed):
            self._has_subscribed = True
            self._is_foreign = not packed.upper().endswith(b"\r\nREPLY\r\n$2\r\nON\r\n")
        elif self._is_foreign and not any(name in packed[:20].upper() for name in _KEEPALIVES):
            message = "this connection subscribes or monitors, so its commands have no session"
            warnings.warn(message, UnprotectedWarning, stacklevel=2)

    def _skip_late_unwatch(self, packed: bytes) -> None:
        """A pipeline cleans up with UNWATCH, and a timeout of that would hide its `Unknown`."""
        if packed == b"*1\r\n$7\r\nUNWATCH\r\n":
            raise exceptions.ConnectionError("The connection is given up, and its WATCH with it.")

    def _push(self, conversation: _core.Conversation, packed: bytes) -> bool:
        """Returns False if the commands are for redis-py's own code to send."""
        was_idle = not conversation.unanswered
        try:
            if conversation.push(packed):
                if conversation.lacks_source:
                    learn_callers_scripts()
                return True
        except ValueError as error:
            raise exceptions.DataError(str(error)) from None
        if was_idle and not conversation.unanswered:
            return False
        self._is_abandoned = True
        raise exceptions.DataError(
            "a subscription, MONITOR, CLIENT REPLY or QUIT cannot follow unanswered commands"
        )

    def _lose(
        self, conversation: _core.Conversation, error: BaseException, is_connecting: bool
    ) -> None:
        self._socket = None
        self._failed_connects += is_connecting
        cause = cause_of(error, is_connecting)
        message = f"{self._server()}: {str(error) or 'timed out'}"
        conversation.lost(cause, message)
        # Another thread has closed the connection, which is how programs end a wait.
        if self._is_abandoned and conversation.is_popping:
            raise plain_error(cause, message)
        if conversation.must_settle or (conversation.is_popping and self._new_clock().is_patient):
            return
        # Only this node can answer, and the client may be asking it for the cluster's layout.
        is_stuck = (
            is_connecting
            and self._is_cluster
            and not conversation.has_writes
            and not conversation.can_change_node
        )
        # The server may still be at work on a read that timed out. Sending it again is up to the
        # caller's `retry`.
        if is_stuck or (cause == "timeout" and not is_connecting):
            conversation.give_up()

    def _pause_or_give_up(self, conversation: _core.Conversation, clock: Clock) -> float:
        """While a fault is ridden out: the seconds to wait before the next attempt."""
        cause = conversation.fault or "timeout"
        if not conversation.must_settle:
            is_away = cause == "unreachable" and self._failed_connects and not self._is_cluster
            if clock.is_over or (is_away and clock.limit - clock.left >= self._wait_for_server()):
                conversation.give_up()
                return 0
        elif clock.is_over:
            pause = clock.pause_before_next_try(cluster_retry.get() or self.retry, cause)
            if pause is None:
                conversation.give_up()
            return pause or 0
        return min(conversation.pause, clock.left)

    def _end_call(self, conversation: _core.Conversation, clock: Clock) -> None:
        """Call it if a call has met a fault, or has something to report."""
        if (failure := conversation.failure) is not None:
            self._is_failure_final = clock.is_final(failure[0])
        report(conversation, self._server())
        self._start_put_backs(conversation)

    def _feed(self, conversation: _core.Conversation, data: bytes) -> list[bytes]:
        if not data:
            raise exceptions.ConnectionError("Connection closed by server.")
        try:
            pushes = conversation.feed(data)
        except ValueError as error:
            raise exceptions.InvalidResponse(str(error)) from None
        if breakage := conversation.breakage:
            raise plain_error(*breakage)
        return pushes

    def _harmless_failure(self, conversation: _core.Conversation) -> Exception | None:
        """An exchange that failed before any write ends as it would with redis-py alone."""
        failure = conversation.failure
        if failure is None or conversation.may_have_written:
            return None
        cause, message, may_have_lost_element = failure
        if may_have_lost_element:
            log.warning("%s: %s", self._server(), POP_CUT)
        if cause == "unreachable":
            give_up_on(self._place())
        conversation.abandon()
        error = plain_error(cause, message)
        return forbid_retry(error) if self._is_failure_final else error

    def _error_for(self, conversation: _core.Conversation, error: Exception) -> Exception:
        """What to raise for an error reply."""
        text, failure = str(error), conversation.failure
        # Without a failure of its own, they come from a session further on, as in Verdis's proxy.
        if (verdict := vars(error).get("_verdict")) is not None:
            is_unknown = verdict == "unknown"
            self._is_abandoned |= failure is not None
            if is_unknown and conversation.is_watch_lost:
                # Nothing of the commit is left, and this is what redis-py says of a cut at EXEC.
                return exceptions.WatchError("The server has restarted without this commit.")
            cause = failure[0] if failure else "unreachable"
            own = (Unknown if is_unknown else NotRun)(text.partition(" ")[2], cause)
            if failure is not None and failure[2] and is_unknown:
                log.warning("%s: %s", self._server(), POP_CUT)
            return (
                allow_retry(own)
                if conversation.is_retry_safe and not self._is_failure_final
                else own
            )
        if isinstance(error, ReplyLost):
            return error
        if isinstance(error, exceptions.ConnectionError):
            # redis-py would send the whole call again, with the writes that have applied.
            is_login = isinstance(error, exceptions.AuthenticationError)
            if conversation.may_have_applied if is_login else conversation.may_have_written:
                return exceptions.ResponseError(text)
        elif text.startswith("UNBLOCKED force") and getattr(
            self._sentinel_pool(), "is_master", False
        ):
            return exceptions.ConnectionError("The previous master is now a slave")
        return error

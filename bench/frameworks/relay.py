"""The one address of a server. All faults strike here, or behind here."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import TextIO

import wire
from peers import PEER_HOST, Peers
from processes import HOST, is_readable
from wire import receive, shut


def _receive_soon(end: socket.socket) -> bytes:
    return receive(end) if is_readable(end.fileno(), 0.02) else b""


class Link:
    """One client's connection, and its twin to the server."""

    def __init__(self, client: socket.socket, server: socket.socket, number: int) -> None:
        self.client, self.server, self.number = client, server, number
        self.is_silent = False
        self.client_has_left = False
        self.awaits_pop = False
        self.postponed = b""
        self.replies_may_pass = threading.Event()
        self.replies_may_pass.set()
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def forward(self, request: bytes) -> None:
        with contextlib.suppress(OSError):
            self.server.sendall(request)

    def deliver(self, reply: bytes) -> bool:
        self.replies_may_pass.wait()
        if self.is_silent or self.client_has_left:
            return False
        try:
            self.client.sendall(reply)
        except OSError:
            return False
        return True

    def hang_up_on_client(self) -> None:
        shut(self.client)

    def cut(self) -> None:
        shut(self.client)
        shut(self.server, socket.SHUT_WR)


Trap = Callable[[Link, bytes], None]


class Relay:
    def __init__(self, port: int, server_port: int, log: TextIO) -> None:
        self.port, self.server_port = port, server_port
        self.dropped_pops: set[str] = set()
        """The jobs that the server gave to a blocking pop whose reply did not arrive."""
        self.requeued: set[str] = set()
        """The jobs that a worker has put back."""
        self.peers = Peers()
        self.jobs_may_pass = threading.Event()
        self.jobs_may_pass.set()
        self._log, self._start = log, time.monotonic()
        self._links: list[Link] = []
        self._threads: list[threading.Thread] = []
        self._trap: tuple[list[bytes], Trap] | None = None
        self._reply_trap: tuple[str, bool, Trap] | None = None
        # No request passes while a trap springs, so a fault finds both sides in the same state.
        self._gate = threading.Lock()
        self.listen()

    def set_trap(self, words: Sequence[str], trap: Trap) -> None:
        """Hands the next request that has all of these words to `trap`, in place of the server."""
        self._trap = [word.lower().encode() for word in words], trap

    def set_reply_trap(self, job: str, spares_wake: bool, trap: Trap) -> None:
        """Calls `trap`, with no request, just before the next reply that carries `job` passes.

        Verdis first sees it in a BLMOVE that only waits. `spares_wake` aims at the pop after that.
        """
        self._reply_trap = job, spares_wake, trap

    def waiting_links(self) -> list[Link]:
        return [link for link in self._links if link.awaits_pop and not link.client_has_left]

    def listen(self) -> None:
        self._listener = socket.create_server((HOST, self.port))
        self._spawn(self._accept, self._listener)

    def refuse(self) -> None:
        shut(self._listener)

    def close(self) -> None:
        self.refuse()
        self.jobs_may_pass.set()
        for link in self._links:
            link.replies_may_pass.set()
            shut(link.client)
            shut(link.server)
        for thread in self._threads:
            thread.join()
        self.peers.close()
        for link in self._links:
            link.client.close()
            link.server.close()

    def log(self, text: str) -> None:
        self._log.write(f"{time.monotonic() - self._start:7.3f} {text}\n")

    def _spawn(self, work: Callable[..., None], argument: object) -> None:
        thread = threading.Thread(target=work, args=(argument,), daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self, listener: socket.socket) -> None:
        with listener, contextlib.suppress(OSError):
            while True:
                client, (host, _) = listener.accept()
                self._connect(client, host == PEER_HOST)

    def _connect(self, client: socket.socket, is_peer: bool) -> None:
        with self._gate:
            try:
                server = socket.create_connection((HOST, self.server_port))
            except OSError:
                client.close()
                return
            if is_peer:
                self.peers.connect(client, server)
                return
            link = Link(client, server, len(self._links))
            self._links.append(link)
        self._spawn(self._carry_requests, link)
        self._spawn(self._carry_replies, link)

    def _carry_requests(self, link: Link) -> None:
        pending = b""
        while data := receive(link.client):
            pending += data
            # redis-rb writes a pipeline in parts, and retries only if none has been answered.
            lingers = self._trap and not wire.has_blocking_pop(data)
            while lingers and (more := _receive_soon(link.client)):
                pending += more
            if length := wire.whole_commands(pending):
                self._pass_on(link, pending[:length])
                pending = pending[length:]
        link.client_has_left = True
        self.log(f"{link.number} closed")
        if not link.is_silent:
            # The other direction stays open, to show what the server still sends.
            shut(link.server, socket.SHUT_WR)

    def _pass_on(self, link: Link, request: bytes) -> None:
        if jobs := wire.jobs_in(request):
            if wire.is_requeue(request):
                self.requeued |= jobs
            self.jobs_may_pass.wait()
        with self._gate:
            if link.is_silent:
                return
            self.log(f"{link.number} > {wire.summary(request)}")
            link.awaits_pop = wire.has_blocking_pop(request)
            if self._trap and all(word in request.lower() for word in self._trap[0]):
                trap, self._trap = self._trap[1], None
                trap(link, request)
            else:
                link.forward(request)
        if link.postponed:
            self.jobs_may_pass.wait()
            link.forward(link.postponed)
            link.postponed = b""

    def _carry_replies(self, link: Link) -> None:
        while reply := receive(link.server):
            popped = wire.jobs_in(reply) if link.awaits_pop else set()
            if self._reply_trap and wire.jobs_in(reply):
                self._spring_at_reply(link, reply)
            is_delivered = link.deliver(reply)
            self.log(f"{link.number} {'<' if is_delivered else 'dropped'} {wire.summary(reply)}")
            if not is_delivered:
                self.dropped_pops |= popped
        if not link.is_silent:
            link.hang_up_on_client()

    def _spring_at_reply(self, link: Link, reply: bytes) -> None:
        with self._gate:
            if not self._reply_trap:
                return
            job, spares_wake, trap = self._reply_trap
            if spares_wake and link.awaits_pop:
                reply = wire.after_first_string(reply)
            if job in wire.jobs_in(reply):
                self._reply_trap = None
                trap(link, b"")

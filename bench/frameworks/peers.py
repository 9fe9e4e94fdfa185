"""The links of replicas and Sentinels to a server, which can lag or go silent."""

import contextlib
import queue
import socket
import threading
import time

from wire import receive, shut

PEER_HOST = "127.0.0.2"
"""Replicas and Sentinels connect from here, so that a relay can tell them from clients."""


class Peers:
    def __init__(self) -> None:
        self.lag_seconds = 0.0
        """Of all that the server sends."""
        self.is_cut_off = False
        self._ends: list[socket.socket] = []
        self._threads: list[threading.Thread] = []

    def connect(self, peer: socket.socket, server: socket.socket) -> None:
        self._ends += [peer, server]
        for source, sink in ((peer, server), (server, peer)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
            threads = [
                threading.Thread(target=self._read, args=(source, under_way, source is server)),
                threading.Thread(target=self._write, args=(under_way, sink)),
            ]
            for thread in threads:
                thread.start()
            self._threads += threads

    def hang_up(self) -> None:
        """What is under way is lost."""
        for end in self._ends:
            shut(end)

    def close(self) -> None:
        self.hang_up()
        for thread in self._threads:
            thread.join()
        for end in self._ends:
            end.close()

    def _read(
        self, source: socket.socket, under_way: queue.SimpleQueue[tuple[float, bytes]], lags: bool
    ) -> None:
        while True:
            data = receive(source)
            under_way.put((time.monotonic() + lags * self.lag_seconds, data))
            if not data:
                return

    def _write(
        self, under_way: queue.SimpleQueue[tuple[float, bytes]], sink: socket.socket
    ) -> None:
        while True:
            due, data = under_way.get()
            time.sleep(max(0, due - time.monotonic()))
            if not data:
                break
            if not self.is_cut_off:
                with contextlib.suppress(OSError):
                    sink.sendall(data)
        if not self.is_cut_off:
            shut(sink)

"""Tells a server that is frozen or busy from a link that is dead."""

from __future__ import annotations

import socket


class Probe:
    """A second connection with one PING. It stays open while it waits, so as not to fill a backlog."""

    def __init__(self, address: str | tuple[str, int], wait: float) -> None:
        self._address, self._wait = address, wait
        self._socket: socket.socket | None = None

    def finds_server_stalled(self) -> bool:
        """Whether the server's host takes a connection, and the server has no time for it."""
        try:
            if self._socket is None:
                self._socket = self._connect()
                self._socket.sendall(b"*1\r\n$4\r\nPING\r\n")
            # Any answer is a sign of life, also NOAUTH or a TLS alert.
            is_stalled = self._socket.recv(64).startswith(b"-BUSY")
        except TimeoutError:
            return self._socket is not None
        except OSError:
            is_stalled = False
        self.close()
        return is_stalled

    def _connect(self) -> socket.socket:
        if not isinstance(self._address, str):
            return socket.create_connection(self._address, self._wait)
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(self._wait)
            line.connect(self._address)
            return line.dup()

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    __del__ = close

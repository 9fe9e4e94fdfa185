"""A relay that can delay, move, go silent and rewrite, and a `verdis proxy` process."""

import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress


class Relay:
    """Stands in front of a server. `rewrite` and `rewrite_reply` make it imitate another."""

    def __init__(self, port, *, delay=0.0):
        self.target, self.delay = port, delay
        self.rewrite = self.rewrite_reply = lambda data: data
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self._links, self._silent = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        links, self._links = self._links, []
        for end in (end for link in links for end in link):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def go_silent(self):
        """The open connections pass nothing more, and stay open."""
        self._silent.update(end for link in self._links for end in link)

    def push(self, frame):
        for client, _ in self._links:
            with suppress(OSError):
                client.sendall(frame)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    client.close()
                    continue
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._links.append((client, server))
                self._pass(client, server, lambda data: self.rewrite(data))
                self._pass(server, client, lambda data: self.rewrite_reply(data))

    def _pass(self, source, sink, rewrite):
        on_the_way = queue.SimpleQueue()

        def read():
            with suppress(OSError):
                while data := source.recv(1 << 20):
                    if source not in self._silent:
                        on_the_way.put((time.monotonic() + self.delay / 2, rewrite(data)))
            on_the_way.put((0, None))

        def write():
            with suppress(OSError):
                for due, data in iter(on_the_way.get, (0, None)):
                    time.sleep(max(due - time.monotonic(), 0))
                    sink.sendall(data)
                if source not in self._silent:
                    sink.shutdown(socket.SHUT_RDWR)

        for work in (read, write):
            threading.Thread(target=work, daemon=True).start()


class Proxy:
    """`verdis proxy` with no flags."""

    def __init__(self, url):
        command = [sys.executable, "-m", "verdis", "proxy", "--listen", "0", "-u", url]
        self._process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        line = next(line for line in self._process.stderr if line.startswith("listening on"))
        self.port = int(line.rpartition(":")[2])
        self.url = f"redis://127.0.0.1:{self.port}"
        threading.Thread(target=self._process.stderr.read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

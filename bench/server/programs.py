"""Starts servers, proxies and redis-benchmark on free loopback ports."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

HOST = "127.0.0.1"
HAPROXY = """
global
    nbthread 1
    maxconn 2000
listen redis
    mode tcp
    timeout connect 5s
    timeout client 1m
    timeout server 1m
    bind {host}:{port}
    server only {host}:{server}
"""


@dataclass(frozen=True)
class Listener:
    port: int
    process_id: int


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"waited in vain for {what}")
        time.sleep(0.01)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def listening(port: int, *command: str | Path) -> Iterator[Listener]:
    """Runs a program until the block ends, which begins once the program listens."""

    def listens() -> bool:
        if process.poll() is not None:
            sys.exit(f"{command[0]} did not start")
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(listens, str(command[0]))
            yield Listener(port, process.pid)
        finally:
            process.kill()


@contextlib.contextmanager
def server(folder: Path, *options: str) -> Iterator[Listener]:
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--port", str(port), "--bind", HOST, "--save", "", "--dir", scratch, *options]
        with listening(port, folder / "redis-server", *flags) as started:
            yield started


def proxy(verdis: Path, server: int) -> contextlib.AbstractContextManager[Listener]:
    port = free_port()
    return listening(port, verdis, "proxy", "--listen", str(port), "-u", f"redis://{HOST}:{server}")


@contextlib.contextmanager
def haproxy(program: Path, server: int) -> Iterator[Listener]:
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "haproxy.cfg")
        config.write_text(HAPROXY.format(host=HOST, port=port, server=server))
        with listening(port, program, "-db", "-f", config) as started:
            yield started


def benchmark(folder: Path, port: int, flags: str) -> float:
    """Runs redis-benchmark, and gives its requests a second."""
    command = [str(folder / "redis-benchmark"), *f"-h {HOST} -p {port} --csv {flags}".split()]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    if ended.returncode:
        sys.exit(f"redis-benchmark {flags} failed: {ended.stderr}")
    return float(ended.stdout.splitlines()[-1].split(",")[1].strip('"'))

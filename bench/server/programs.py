"""Starts servers, proxies and redis-benchmark on free loopback ports."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
# A replica is served at once, and the master sends it no pings.
MASTER_OPTIONS = ("--repl-diskless-sync", "no", "--repl-ping-replica-period", "3600")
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


@contextlib.contextmanager
def replica(folder: Path, master: Any, port: int) -> Iterator[None]:
    def is_online() -> bool:
        return bool(master.info("replication").get("slave0", {}).get("state") == "online")

    with server(folder, "--replicaof", HOST, str(port)):
        wait_for(is_online, "the replica")
        yield


@contextlib.contextmanager
def cluster(folder: Path) -> Iterator[int]:
    """Three masters. Gives the port of one."""
    with contextlib.ExitStack() as stack:
        ports = []
        for _ in range(3):
            options = ["--cluster-enabled", "yes", "--cluster-port", str(free_port())]
            ports.append(stack.enter_context(server(folder, *options)).port)
        nodes = [f"{HOST}:{port}" for port in ports]
        command = [str(folder / "redis-cli"), "--cluster", "create", *nodes, "--cluster-yes"]
        subprocess.run(command, check=True, capture_output=True)
        yield ports[0]


@contextlib.contextmanager
def family(
    command: Sequence[str | Path], variables: Mapping[str, str], **pipes: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program until the block ends, and then ends its children too."""
    with subprocess.Popen(command, env=variables, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def proxy(verdis: Path, server: int, *flags: str) -> contextlib.AbstractContextManager[Listener]:
    port, url = free_port(), f"redis://{HOST}:{server}"
    return listening(port, verdis, "proxy", "--listen", str(port), "-u", url, *flags)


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

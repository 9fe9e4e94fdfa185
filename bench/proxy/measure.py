"""`measure.py VERDIS HAPROXY SERVER-FOLDER ROUNDS`: the proxy beside HAProxy in TCP mode, as a table."""

import contextlib
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

HAPROXY = """
global
    nbthread 1
    maxconn 2000
listen redis
    mode tcp
    timeout connect 5s
    timeout client 1m
    timeout server 1m
    bind 127.0.0.1:{port}
    server only 127.0.0.1:{server}
"""
IDLE_CLIENTS = 1000


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def listening(port: int, *command: str) -> Iterator[int]:
    """Runs a program until the block ends, and gives its process id once it listens."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None:
                    sys.exit(f"{command[0]} did not start")
                time.sleep(0.05)
            yield process.pid
        finally:
            process.kill()


def rate(folder: str, port: int, command: str, depth: int) -> float:
    requests = 40_000 if depth == 1 else 400_000
    flags = f"-h 127.0.0.1 -p {port} -c 50 -P {depth} -n {requests} -t {command} --csv".split()
    table = subprocess.check_output([f"{folder}/redis-benchmark", *flags], text=True)
    return float(table.splitlines()[-1].split(",")[1].strip('"'))


def idle_megabytes(port: int, process: int) -> float:
    """Each client has written once, so it has a session and a connection to the server."""
    with contextlib.ExitStack() as clients:
        for _ in range(IDLE_CLIENTS):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(b"SET idle 1\r\n")
            if client.recv(100) != b"+OK\r\n":
                sys.exit("a client was not served")
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process)])) * 1024 / 1e6


def main(verdis: str, haproxy: str, folder: str, rounds: str) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    server, ours, theirs = free_port(), free_port(), free_port()
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        config = Path(scratch, "haproxy.cfg")
        config.write_text(HAPROXY.format(port=theirs, server=server))
        flags = ["--port", str(server), "--bind", "127.0.0.1", "--save", "", "--dir", scratch]
        stack.enter_context(listening(server, f"{folder}/redis-server", *flags))
        stack.enter_context(listening(theirs, haproxy, "-db", "-f", str(config)))
        proxy = stack.enter_context(listening(ours, verdis, "proxy", "--listen", str(ours), "-p", str(server)))
        print(f"{IDLE_CLIENTS} idle clients: {idle_megabytes(ours, proxy):.0f} MB\n")
        print("| Command | `-P` | Proxy, per second | HAProxy | Ratio (range) |\n|---|---|---|---|---|")
        for command in "SET", "INCR", "GET":
            for depth in 1, 16:
                pairs = [[rate(folder, port, command, depth) for port in (ours, theirs)] for _ in range(int(rounds))]
                ratios = [own / other for own, other in pairs]
                own, other = (median(rates) for rates in zip(*pairs, strict=True))
                ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"| {command} | {depth} | {own:,.0f} | {other:,.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""`proxy_rates.py VERDIS HAPROXY SERVER-FOLDER ROUNDS`: the proxy beside HAProxy in TCP mode."""

import contextlib
import resource
import socket
import subprocess
import sys
from pathlib import Path
from statistics import median

import programs

IDLE_CLIENTS = 1000


def rate(folder: str, port: int, command: str, depth: int) -> float:
    requests = 40_000 if depth == 1 else 400_000
    return programs.benchmark(Path(folder), port, f"-c 50 -P {depth} -n {requests} -t {command}")


def idle_megabytes(proxy: programs.Listener) -> float:
    """Each client has written once, so it has a session and a connection to the server."""
    with contextlib.ExitStack() as clients:
        for _ in range(IDLE_CLIENTS):
            client = clients.enter_context(socket.create_connection((programs.HOST, proxy.port)))
            client.sendall(b"SET idle 1\r\n")
            if client.recv(100) != b"+OK\r\n":
                sys.exit("a client was not served")
        kibibytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(proxy.process_id)])
        return int(kibibytes) * 1024 / 1e6


def main(verdis: str, haproxy: str, folder: str, rounds: str) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, most_files))
    with (
        programs.server(Path(folder)) as server,
        programs.haproxy(Path(haproxy), server.port) as theirs,
        programs.proxy(Path(verdis), server.port) as ours,
    ):
        print(f"{IDLE_CLIENTS} idle clients: {idle_megabytes(ours):.0f} MB\n")
        print("| Command | `-P` | Proxy, per second | HAProxy | Ratio (range) |")
        print("|---|---|---|---|---|")
        for command in "SET", "INCR", "GET":
            for depth in 1, 16:
                pairs = [
                    [rate(folder, proxy.port, command, depth) for proxy in (ours, theirs)]
                    for _ in range(int(rounds))
                ]
                ratios = [own / other for own, other in pairs]
                own, other = (median(rates) for rates in zip(*pairs, strict=True))
                ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"| {command} | {depth} | {own:,.0f} | {other:,.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What sessions cost the server, beside the same client without them.

In the proxy-* and python-* rows, every turn has a new server and a new proxy, so no turn finds
another's keys or scripts. A replica changes the master's work, so the replicated bytes come from
one more turn, which alone has one. In the other rows a client keeps its server for all turns.
"""

import argparse
import contextlib
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import median
from typing import Any

import programs
import races
import redis
from rows import LARGE_BYTES, ROWS, Places, Row

COLUMNS = (
    "Client",
    "Server CPU, µs",
    "Ratio (range)",
    "Bytes in",
    "Bytes out",
    "Bytes replicated",
    "Verdis's keys",
    "Their bytes",
    "Per second",
    "Ratio (range)",
)


@dataclass(frozen=True)
class Turn:
    """The first four are per operation. The keys are all that are there when the work has ended."""

    cpu_microseconds: float
    bytes_in: float
    bytes_out: float
    bytes_replicated: float
    keys: int
    key_bytes: int
    rate: float


def own_keys(server: Any) -> list[int]:
    """The memory that each of Verdis's keys takes."""
    sizes = [server.memory_usage(key, samples=0) for key in server.keys("verdis:*")]
    return [size for size in sizes if size is not None]


def take_turn(places: Places, row: Row, contender: str, has_replica: bool = False) -> Turn:
    with contextlib.ExitStack() as stack:
        master = programs.server(places.server_folder, *programs.MASTER_OPTIONS)
        port = stack.enter_context(master).port
        server: Any = stack.enter_context(redis.Redis(programs.HOST, port))
        server.mset({"small": "x", "large": "x" * LARGE_BYTES})
        if has_replica:
            stack.enter_context(programs.replica(places.server_folder, server, port))
        if contender == "proxy":
            port = stack.enter_context(programs.proxy(places.verdis, port)).port
        elif contender == "haproxy":
            port = stack.enter_context(programs.haproxy(places.haproxy, port)).port
        work = stack.enter_context(row.client(places, port, contender))
        if row.warms_up:
            work(row.count // 10)

        done_before = row.done(server)
        before = server.info("cpu", "stats", "replication")
        rate = work(row.count)
        after = server.info("cpu", "stats", "replication")
        # A session may use the measured command for its own key too, so there can be more.
        if (done := row.done(server) - done_before) < row.count:
            sys.exit(f"{contender}: the server has done {done} of {row.count} operations")
        sizes = own_keys(server)

    def each(name: str) -> float:
        return float(after[name] - before[name]) / row.count

    return Turn(
        cpu_microseconds=1e6 * (each("used_cpu_sys") + each("used_cpu_user")),
        bytes_in=each("total_net_input_bytes"),
        bytes_out=each("total_net_output_bytes"),
        bytes_replicated=each("master_repl_offset"),
        keys=len(sizes),
        key_bytes=sum(sizes),
        rate=rate,
    )


def middle(turns: list[Turn], name: str) -> float:
    return float(median(getattr(turn, name) for turn in turns))


def spread(figures: list[float], others: list[float]) -> str:
    ratios = [own / other for own, other in zip(figures, others, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def ratio(turns: list[Turn], others: list[Turn], name: str) -> str:
    if turns is others:
        return ""
    return spread(*([getattr(turn, name) for turn in side] for side in (turns, others)))


def print_table(lines: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in [lines[0], tuple("-" * width for width in widths), *lines[1:]]:
        cells = (cell.rjust(width) for cell, width in zip(line, widths, strict=True))
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def measure(places: Places, name: str, rounds: int) -> None:
    row = ROWS[name]
    turns: dict[str, list[Turn]] = {contender: [] for contender in row.contenders}
    for _ in range(rounds):
        for contender in row.contenders:
            turns[contender].append(take_turn(places, row, contender))

    pacemaker = "haproxy" if "haproxy" in turns else "direct"
    lines: list[tuple[str, ...]] = [COLUMNS]
    for contender, own in turns.items():
        replicated = take_turn(places, row, contender, has_replica=True).bytes_replicated
        lines.append(
            (
                contender,
                f"{middle(own, 'cpu_microseconds'):,.1f}",
                ratio(own, turns["direct"], "cpu_microseconds"),
                f"{middle(own, 'bytes_in'):,.0f}",
                f"{middle(own, 'bytes_out'):,.0f}",
                f"{replicated:,.0f}",
                f"{middle(own, 'keys'):,.0f}",
                f"{middle(own, 'key_bytes'):,.0f}",
                f"{middle(own, 'rate'):,.0f}",
                ratio(own, turns[pacemaker], "rate"),
            )
        )
    print(f"{name}: {row.title}\n")
    print_table(lines)


def race(places: Places, name: str, rounds: int) -> None:
    row = races.RACES[name]
    with contextlib.ExitStack() as stack:
        turns = [row.prepare(races.enter(places, each, stack)) for each in row.contenders]
        _warm_up, *results = ([turn() for turn in turns] for _ in range(1 + rounds))
    sides = [list(figures) for figures in zip(*results, strict=True)]

    lines: list[tuple[str, ...]] = [("Client", row.figure, "Difference", "Ratio (range)")]
    for contender, own in zip(row.contenders, sides, strict=True):
        against = f"{median(own) - median(sides[0]):+,.0f}", spread(own, sides[0])
        lines.append(
            (contender, f"{median(own):,.0f}", *(("", "") if own is sides[0] else against))
        )
    print(f"{name}: {row.title}\n")
    print_table(lines)


def main() -> None:
    names = [*ROWS, *races.RACES]
    parser = argparse.ArgumentParser(prog="scripts/bench server", description=__doc__)
    for place in fields(Places):
        parser.add_argument(f"--{place.name.replace('_', '-')}", type=Path, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(names)}")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(names):
        parser.error(f"there is no row {min(unknown)}; the rows are {', '.join(names)}")
    places = Places(*(getattr(given, place.name).absolute() for place in fields(Places)))
    print("CPU and bytes are per operation. Verdis's keys are all that the work has left.\n")
    for name in given.rows or names:
        (measure if name in ROWS else race)(places, name, given.rounds)


if __name__ == "__main__":
    main()

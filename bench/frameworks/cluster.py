"""A Cluster of three masters. The first has all of an application's keys, and meets the faults."""

import contextlib
from pathlib import Path
from typing import Any

from processes import HOST, require, reserved_port
from servers import Server

TAG = "{jobs}"
_SLOTS = 16384


def start(program: Path, folder: Path, relay_port: int, cleanup: contextlib.ExitStack) -> Server:
    """Returns the first master, which names the relay's port as its own."""
    nodes: list[tuple[Server, int]] = []
    for name in ("master", "second", "third"):
        bus = cleanup.enter_context(reserved_port())
        options = ["--cluster-enabled", "yes", "--cluster-port", str(bus)]
        options += ["--cluster-announce-ip", HOST, "--cluster-node-timeout", "60000"]
        options += [] if nodes else ["--cluster-announce-port", str(relay_port)]
        nodes.append((Server(program, folder / name, cleanup, options), bus))
    master = nodes[0][0]
    tag_slot = master.client.execute_command("CLUSTER", "KEYSLOT", TAG)
    for place, (node, bus) in enumerate(nodes):
        client: Any = node.client
        owned = [s for s in range(_SLOTS) if (0 if s == tag_slot else s * 3 // _SLOTS) == place]
        client.execute_command("CLUSTER", "ADDSLOTS", *owned)
        for other, _ in nodes[:place]:
            other.client.execute_command("CLUSTER", "MEET", HOST, node.port, bus)
    require(lambda: all(node.takes_keys() for node, _ in nodes), "the Cluster")
    return master
